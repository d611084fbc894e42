"""Under `cache_weights=True` a weight is quantized once, and again after each write to it."""

import copy
import gc
import weakref

import helpers
import pytest
import torch
import torch.nn.functional as F
from helpers import ONE_CARD, Model, assert_close, mlp, nodes, randn, results, sqnr
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.utils.checkpoint import checkpoint

import fp8_compile
from fp8_compile.backend import weight_cache
from fp8_compile.lowerings.weight_cache import requantize
from fp8_compile.ops import linear_reference as ops_linear_reference


def fp8(model, dynamic=None, **options):
    return helpers.fp8(model, dynamic, **{"cache_weights": True, **options})


def cached_bytes():
    return sum(buffer.data.numel() for buffer in weight_cache.CACHE.buffers())


@pytest.fixture(autouse=True)
def empty_cache():
    gc.collect()
    weight_cache.CACHE.remove(weight_cache.CACHE.buffers())


def step(model, **kind):
    for p in model.parameters():
        p.grad = torch.randn_like(p)
    torch.optim.AdamW(model.parameters(), lr=0.01, **kind).step()


def load(model, **how):
    model.load_state_dict({k: torch.randn_like(v) for k, v in model.state_dict().items()}, **how)


def merge_an_adapter(model):
    weight = model[0].weight
    low_rank = torch.randn(weight.size(0), 4) @ torch.randn(4, weight.size(1))
    weight.data += 0.01 * low_rank.to(weight)


WRITES = {
    "AdamW": step,
    "fused AdamW": lambda m: step(m, fused=True),
    "load_state_dict": load,
    "assign": lambda m: load(m, assign=True),
    "mul_": lambda m: m[0].weight.mul_(4),
    "data.mul_": lambda m: m[0].weight.data.mul_(4),
    "one element": lambda m: m[0].weight[3, 5].fill_(9),
    "one row of data": lambda m: m[0].weight.data[7].fill_(1),
    "adapter": merge_an_adapter,
    "data =": lambda m: setattr(m[0].weight, "data", -m[0].weight.data),
    "new parameter": lambda m: setattr(m[0], "weight", nn.Parameter(m[0].weight * 3)),
}


def assert_follows_every_write(model, x, **options):
    compiled, uncached = fp8(model, **options), fp8(model, **{**options, "cache_weights": False})
    with torch.no_grad():
        before = compiled(x).clone()
        assert all(torch.equal(compiled(x), before) for _ in range(3))
        for name, write in WRITES.items():
            write(model)
            after = compiled(x).clone()
            assert torch.equal(after, uncached(x)) and not torch.equal(after, before), name
            before = after


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "weight_only"])
def test_each_call_sees_the_latest_weights(quick_device, recipe):
    model = mlp(256, 512).to(quick_device, torch.bfloat16)
    assert_follows_every_write(model, randn(64, 256, device=quick_device), recipe=recipe)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["rowwise", "weight_only"])
def test_so_does_each_call_under_reduce_overhead(recipe):
    counters.clear()
    model, x = mlp(256, 512).cuda().bfloat16(), randn(16, 256, device="cuda").detach()
    assert_follows_every_write(model, x, recipe=recipe, mode="reduce-overhead")
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "weight_only"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_users_cuda_graph(recipe, dynamic):
    model, x = mlp(256, 512).cuda().bfloat16(), randn(16, 256, device="cuda").detach()
    compiled = fp8(model, dynamic, recipe=recipe)
    uncached = fp8(model, dynamic, recipe=recipe, cache_weights=False)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        compiled(x)
        with torch.cuda.graph(graph):
            output = compiled(x)
    results(compiled, x)  # Training frees no copy that the graph reads.
    with torch.no_grad():
        for name in ("fused AdamW", "load_state_dict", "data.mul_", "one element"):
            WRITES[name](model)
            if name == "one element":
                fp8_compile.invalidate(model)
            graph.replay()
            assert torch.equal(output, uncached(x)), name
        model[0].weight.mul_(2)
        torch.cuda.set_sync_debug_mode("error")
        try:
            compiled(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("recipe", "shape", "transposed", "dtype"),
    [
        ("rowwise", (160, 272), False, torch.bfloat16),
        ("rowwise", (160, 272), True, torch.float32),
        ("tensorwise", (70, 133), False, torch.float16),
        ("weight_only", (2100, 20), True, torch.bfloat16),
    ],
    ids=str,
)
def test_the_refresh_kernels_give_the_references_bytes(
    kernel_device, recipe, shape, transposed, dtype
):
    weight = torch.randn(shape) * torch.logspace(-3, 3, shape[0])[:, None]
    weight = weight.T.contiguous() if transposed else weight
    model = Model(lambda m, x: x @ (m.w if transposed else m.w.T), w=weight)
    model.to(kernel_device, dtype)
    compiled = fp8(model, recipe=recipe)
    with torch.no_grad():
        for factor in (1, 0.3):
            model.w.data.mul_(factor)
            compiled(torch.ones(2, shape[1], device=kernel_device, dtype=dtype))
            (buffer,) = weight_cache.CACHE.buffers()
            lines = (model.w.T if transposed else model.w).cpu()
            data, scale = ops_linear_reference.quantize_matrix(
                lines, buffer.data.dtype, recipe != "tensorwise", recipe == "weight_only"
            )
            assert torch.equal(buffer.data.cpu().view(torch.int8), data.view(torch.int8))
            assert torch.equal(buffer.scale.cpu(), scale.expand(shape[0], 1))


@pytest.fixture
def quantizations(monkeypatch, no_codegen):
    """One entry for each time that a weight is quantized into the cache."""
    calls, original = [], ops_linear_reference.quantize_matrix
    monkeypatch.setattr(
        ops_linear_reference, "quantize_matrix", lambda *a: calls.append(1) or original(*a)
    )
    return calls


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_shapes_and_blocks_share_one_copy_that_goes_with_the_model(quantizations, context):
    blocks = [Model(lambda m, x: m.layer(x), layer=nn.Linear(32, 32)) for _ in range(3)]
    with context():
        for tokens in (1, 5, 9, 5):
            for block in blocks:
                fp8(block)(torch.ones(tokens, 32))
    assert len(quantizations) == 3 and cached_bytes() == 3 * 32 * 32
    copies = [weakref.ref(buffer.data.untyped_storage()) for buffer in weight_cache.CACHE.buffers()]
    del blocks, block
    gc.collect()
    assert not any(copy() is not None for copy in copies)


def test_a_replaced_weights_copy_is_freed(quantizations):
    model = mlp(32, 32)
    with torch.no_grad():
        for _ in range(3):
            fp8(model)(torch.ones(4, 32))
            WRITES["new parameter"](model)
    gc.collect()
    assert len(quantizations) == 3 and cached_bytes() == 0


REBINDS = {
    "data": lambda layer, values: setattr(layer.weight, "data", values),
    "parameter": lambda layer, values: setattr(layer, "weight", nn.Parameter(values)),
}


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize(
    ("how", "share_storage"), [("data", True), ("data", False), ("parameter", True)]
)
def test_a_weight_that_is_bound_to_many_tensors_in_turn_has_one_copy(how, share_storage):
    model, x = mlp(32, 32, bias=False), torch.randn(4, 32)
    compiled, uncached = fp8(model), helpers.fp8(model)
    all_values = [part if share_storage else part.clone() for part in torch.randn(100, 32, 32)]
    with torch.no_grad():
        for values in all_values:
            REBINDS[how](model[0], values)
            assert torch.equal(compiled(x), uncached(x))
    assert cached_bytes() == 32 * 32
    assert sum(len(graph.plans) for graph in weight_cache.CACHE.graphs) == 1


def test_weights_that_are_slices_of_one_tensor_each_keep_their_copy(quantizations):
    blocks = [Model(lambda m, x: F.linear(x, m.w), w=part) for part in torch.randn(3, 32, 32)]
    with torch.no_grad():
        for block in blocks * 2:
            fp8(block)(torch.ones(4, 32))
    assert len(quantizations) == 3 and cached_bytes() == 3 * 32 * 32


def test_weights_made_under_inference_mode(quantizations):
    with torch.inference_mode():
        model, x = mlp(32, 32, bias=False), torch.randn(4, 32)
        before = fp8(model)(x)
        model[0].weight.mul_(2)
        assert torch.equal(fp8(model)(x), 2 * before) and len(quantizations) == 2


def test_invalidate_covers_a_write_that_cannot_be_seen(quantizations):
    model, x = mlp(4096, 16, bias=False), torch.ones(1, 4096)
    compiled = fp8(model)
    with torch.no_grad():
        before = compiled(x)
        model[0].weight.numpy(force=True)[0, 1] = 100
        assert torch.equal(compiled(x), before)
        fp8_compile.invalidate(compiled)
        assert cached_bytes() == 0 and compiled(x)[0, 0] > 90
    with pytest.raises(ValueError, match=r"takes an nn\.Module"):
        fp8_compile.invalidate(model.forward)


def test_a_training_call_drops_its_own_copies_alone(quantizations):
    student, teacher, x = mlp(32, 32), mlp(32, 48), torch.ones(4, 32)
    with torch.no_grad():
        fp8(student)(x), fp8(teacher)(x)
    helpers.fp8(student)(x).sum().backward()
    assert cached_bytes() == 48 * 32


@pytest.mark.parametrize("setting", ["auto", False])
def test_nothing_is_cached_unless_that_is_asked_for(quantizations, setting):
    model, x = mlp(32, 32), randn(4, 32, dtype=torch.float32)
    with torch.no_grad():
        fp8(model, cache_weights=setting)(x)
    checkpoint(fp8(model, cache_weights=setting), x, use_reentrant=True)
    assert not quantizations and not weight_cache.CACHE.buffers()


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_copies_kept_between_micro_batches(quick_device, recipe):
    model, x = mlp(64, 96).to(quick_device, torch.bfloat16), randn(32, 64, device=quick_device)
    cached, plain = fp8(model, recipe=recipe), helpers.fp8(model, recipe=recipe)
    for _ in range(2):
        expected = results(plain, x)
        got = results(cached, x)
        kept = weight_cache.CACHE.buffers()
        torch.testing.assert_close([got, results(cached, x)], [expected] * 2, atol=0, rtol=0)
        # Under `rowwise`, backward transposes forward's copy.
        assert cached_bytes() == (1 + (recipe != "rowwise")) * 64 * 96
        assert weight_cache.CACHE.buffers() == kept
        step(model, fused=True)
        got = results(cached, x)
        torch.testing.assert_close(got, results(plain, x), atol=0, rtol=0)


def test_a_warm_disk_cache_still_follows_the_weights():
    model, x = mlp(32, 32, bias=False), torch.randn(4, 32)
    counters.clear()
    with fresh_cache(), torch.no_grad():
        first = fp8(model)(x)
        torch.compiler.reset()
        model[0].weight.data.mul_(2)
        assert torch.equal(fp8(model)(x), 2 * first)
    assert counters["inductor"]["fxgraph_cache_hit"] == 1


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.linear(x, w[32:96]),
        lambda x, w: x @ w[64:, 16:48],
        lambda x, w: x @ w.to(x.dtype)[32:96].T,
        lambda x, w: w @ x.mT,
        lambda x, w: torch.einsum("bti,hoi->btho", x, w.view(4, 32, 64)),
    ],
)
def test_views_and_casts_of_a_weight_are_cached(function, dtype):
    def forward(m, x):
        with torch.autocast("cpu", dtype):
            return function(x.to(dtype), m.w)

    # The parameter does not start where its storage does.
    model, x = Model(forward, w=torch.randn(130, 64)[2:]), torch.randn(2, 24, 64)
    with torch.no_grad(), fp8_compile.capture() as report:
        got, expected = fp8(model)(x), model(x)
    assert_close({"output": sqnr(expected, got)})
    assert got.stride() == expected.stride()
    assert cached_bytes() and len(nodes(report, torch.ops.fp8.quantize)) == 1


@pytest.mark.usefixtures("no_codegen")
def test_a_computed_or_sharded_weight_is_not_cached():
    normed, sharded = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)), nn.Linear(32, 32)
    sharded._is_fsdp_managed_module = True
    with torch.no_grad():
        fp8(nn.Sequential(normed, copy.deepcopy(sharded)))(torch.ones(4, 32))
    assert not weight_cache.CACHE.buffers()


@pytest.mark.usefixtures("no_codegen")
def test_projections_merged_in_one_graph_and_apart_in_another_have_one_copy():
    def forward(m, x, only_k):
        return m.k(x) * 2 if only_k else m.q(x) * m.k(x) * m.v(x)

    model = Model(forward, **{name: nn.Linear(32, 32) for name in "qkv"})
    compiled, x = fp8(model), torch.randn(4, 32)
    with torch.no_grad():
        first = compiled(x, True)
        compiled(x, False)
        assert torch.equal(compiled(x, True), first)
    assert len(weight_cache.CACHE.buffers()) == 1 and cached_bytes() == 3 * 32 * 32


@pytest.mark.usefixtures("no_codegen")
def test_a_fused_step_on_a_few_rows_is_seen():
    model, x = mlp(16, 4096, bias=False), torch.ones(1, 16)
    with torch.no_grad():
        before = fp8(model)(x)
        model[0].weight.grad = torch.zeros(4096, 16).index_fill(0, torch.tensor(1), 1)
        torch.optim.Adam(model.parameters(), lr=1, fused=True).step()
        assert (fp8(model)(x) - before)[0, 1] < -15


def test_a_model_that_has_trained_is_freed_with_its_copies(quantizations):
    model = mlp(32, 32)
    fp8(model)(torch.ones(4, 32)).sum().backward()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert quantizations and reference() is None and not weight_cache.CACHE.buffers()


def test_explain_keeps_no_copy(quantizations):
    model = mlp(32, 32)
    fp8_compile.explain(model, (torch.ones(4, 32),), options={"cache_weights": True})
    assert quantizations and not weight_cache.CACHE.buffers()


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize("train_first", [False, True])
def test_a_reentrant_checkpoint_and_an_evaluation_get_their_own_code(train_first):
    """Training's scales are powers of two, and those of an evaluation are exact."""
    model, x = Model(lambda m, x: x @ m.w, w=0.7 * torch.eye(16)), 1.3 * torch.eye(16)
    compiled = helpers.fp8(model)
    for is_training in (train_first, not train_first):
        if is_training:
            got = checkpoint(compiled, x.requires_grad_(), use_reentrant=True)
        else:
            with torch.no_grad():
                got = compiled(x)
        assert (sqnr(model(x), got) < 50) == is_training


def test_inductors_freezing_is_turned_off(quantizations):
    model, x = mlp(32, 32, bias=False), torch.ones(4, 32)
    with torch.no_grad(), pytest.warns(UserWarning, match="freezing is off"):
        before = fp8(model, freezing=True)(x)
        model[0].weight.mul_(2)
        assert torch.equal(fp8(model, freezing=True)(x), 2 * before) and quantizations


@ONE_CARD
def test_a_ticket_forces_one_refresh(kernel_device):
    x = torch.zeros(16, 512, device=kernel_device)
    data, scale = ops_linear_reference.quantize_matrix(x, torch.float8_e4m3fn, True, False)
    state, first, second = (
        requantize.new_state(x.device),
        requantize.new_ticket(),
        requantize.new_ticket(),
    )
    target = requantize.Target(data, scale, state, x.dtype, True, False)
    (launch,) = requantize.launches([x], [target])
    launch()
    seen = []
    for value, ticket in enumerate([0, first, first, second, first, 0, second], 1):
        x[0, 1] = value  # No sample is here.
        launch(ticket=ticket)
        seen.append(round(float(data[0, 1].float() * scale[0, 0])))
    assert seen == [0, 2, 2, 4, 4, 4, 4]


@pytest.mark.gpu
@pytest.mark.parametrize("is_called_first", [False, True])
def test_a_write_between_the_warm_up_and_the_capture_is_applied_once(is_called_first):
    model, x = mlp(4096, 16, bias=False).cuda(), torch.ones(1, 4096, device="cuda")
    compiled, graph = fp8(model), torch.cuda.CUDAGraph()
    with torch.no_grad():
        compiled(x)
        model[0].weight[0, 1] = 100
        with torch.cuda.graph(graph):
            output = compiled(x)
        assert not is_called_first or compiled(x)[0, 0] > 90
    graph.replay()
    assert output[0, 0] > 90
    model[0].weight.data[0, 1] = 0  # Unseen, unless every replay requantizes.
    graph.replay()
    assert output[0, 0] > 90
