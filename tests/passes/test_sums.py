"""No term that adds nothing to a sum spoils it, and no long sum is biased by its signs."""

import math

import pytest
import torch
import torch.nn.functional as F
from expert_helpers import decibels, exact, experts
from helpers import E4M3_DB, Model, exact_results, fp8, nodes, randn, results, sqnr
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_compile
from fp8_compile.compat import aot, inductor
from fp8_compile.lowerings.matmul import long_sums

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# Small matrices move FP8's own noise by a few tenths.
HEALTHY_DB = E4M3_DB - 1


def linear(n_in=64, n_out=96, bias=False):
    layer = nn.Linear(n_in, n_out, bias=bias)
    nn.init.normal_(layer.weight, std=n_in**-0.5)
    return layer


def side_by_side(m, x):
    return torch.cat([m.a(x), m.b(x)], -1)


MODELS = {
    "plain": lambda: linear(),
    "siblings": lambda: Model(side_by_side, a=linear(n_out=64), b=linear(n_out=32)),
    "by columns": lambda: Model(lambda m, x: x @ m.w, w=torch.randn(64, 96)),
    "weight first": lambda: Model(lambda m, x: (m.w @ x.T).T, w=torch.randn(96, 64)),
    "checkpointed": lambda: Model(
        lambda m, x: checkpoint(m.a, x, use_reentrant=False), a=linear(bias=True)
    ),
    "made again in backward": lambda: Model(lambda m, x: m.a(x.abs() * 2), a=linear()),
}


def assert_healthy(model, x, grad_output, names=None, **options):
    expected = exact_results(model, x, grad_output)
    got = results(fp8(model, **options), x, grad_output)
    found = {name: sqnr(expected[name], got[name]) for name in names or expected}
    assert min(found.values()) > HEALTHY_DB, found


def masked(device, fill=-1e9, dtype=BF16):
    """32 tokens, of which the last four are padding that the loss leaves out."""
    x, grad_output = randn(32, 64, device=device, dtype=dtype), torch.randn(32, 96)
    x.data[-4:], grad_output[-4:] = fill, 0
    return x, grad_output.bfloat16()


def trained(model):
    return [name for name, _ in model.named_parameters()]


@pytest.mark.parametrize("name", MODELS)
def test_masked_tokens_do_not_spoil_grad_weight(quick_device, name):
    model = MODELS[name]().to(quick_device, BF16)
    assert_healthy(model, *masked(quick_device), trained(model))


@pytest.mark.parametrize(
    ("recipe", "fill", "dtype"),
    [
        ("rowwise", 1e5, BF16),
        ("rowwise", torch.finfo(BF16).min, BF16),
        ("rowwise", torch.finfo(F16).min, F16),
        ("rowwise", torch.finfo(F32).min, F32),
        ("blockwise", -1e9, BF16),
        ("mxfp8", -1e9, BF16),
        ({"base": "rowwise", "output": None}, -1e9, BF16),
        ({"base": "rowwise", "grad_weight": {"left": None}}, -1e9, BF16),
        ({"base": "rowwise", "grad_weight": {"right": {"power_of_two": False}}}, -1e9, BF16),
    ],
    ids=str,
)
def test_masked_tokens_of_any_size_under_any_finer_recipe(quick_device, recipe, fill, dtype):
    model, (x, grad_output) = linear().to(quick_device, dtype), masked(quick_device, fill, dtype)
    assert_healthy(model, x, grad_output, ["weight"], recipe=recipe)


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_the_kernels_move_the_scales(kernel_device, recipe):
    model = MODELS["siblings"]().to(kernel_device, BF16)
    assert_healthy(model, *masked(kernel_device), trained(model), recipe=recipe)


@pytest.mark.parametrize("size", [0, 1e-12])
def test_tokens_of_nothing_with_large_gradients_do_not_spoil_it_either(quick_device, size):
    x, grad_output = randn(64, 64, device=quick_device), torch.randn(64, 96).bfloat16()
    x.data[::2] *= size
    grad_output[::2] *= 1e9
    assert_healthy(linear().to(quick_device, BF16), x, grad_output, ["weight"])


@pytest.mark.parametrize(("size", "gradient"), [(1e30, 1e5), (1e-30, 1e30), (1e-20, 1e-12)])
def test_a_gradient_times_a_scale_has_the_range_of_the_result(quick_device, size, gradient):
    x = (randn(64, 64, device=quick_device) * size).detach().requires_grad_()
    grad_output = (torch.randn(64, 96) * gradient).bfloat16()
    assert_healthy(linear().to(quick_device, BF16), x, grad_output)


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8"])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_masked_token_that_is_not_finite_shows_as_it_does_eagerly(quick_device, recipe, bad):
    x, grad_output = masked(quick_device)
    x.data[-1, 3] = bad
    got = results(fp8(linear().to(quick_device, BF16), recipe=recipe), x, grad_output)
    assert got["weight"][:, 3].isnan().all() and got["input"].isfinite().all()


@pytest.mark.parametrize(
    ("spelling", "by_columns", "options"),
    [
        ("F.grouped_mm", False, {}),
        ("F.grouped_mm", True, {}),
        ("F.grouped_mm", False, {"cache_weights": True}),
        ("bmm, weight first", False, {}),
        ("picked", False, {}),
    ],
    ids=str,
)
def test_experts_with_masked_tokens_and_zero_rows(quick_device, spelling, by_columns, options):
    model, x = experts(spelling, by_columns=by_columns, device=quick_device)
    grad_output = torch.randn(192, 96).bfloat16()
    x.data[::8], grad_output[::8] = -1e9, 0
    model.w.data[:, 1::2] = 0
    grad_output[:, 1::2] *= 1e6
    got = results(fp8(model, **options), x, grad_output)
    assert min(decibels(exact(model, x, grad_output), got).values()) > HEALTHY_DB - 1


def test_experts_by_blocks_with_masked_tokens(quick_device):
    model, x = experts("F.grouped_mm", device=quick_device)
    grad_output = torch.randn(192, 96).bfloat16()
    x.data[::8], grad_output[::8] = -1e9, 0
    got = results(fp8(model, recipe="blockwise"), x, grad_output)
    assert sqnr(exact(model, x, grad_output)["w"], got["w"]) > HEALTHY_DB


@pytest.mark.parametrize("size", [0, 1e-6])
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise", "mxfp8"])
def test_a_far_smaller_sibling_does_not_spoil_grad_input(quick_device, recipe, size):
    model = Model(side_by_side, a=linear(n_out=128), b=linear(n_out=128)).to(quick_device, BF16)
    model.a.weight.data *= size
    x, grad_output = randn(64, 64, device=quick_device), torch.randn(64, 256).bfloat16()
    grad_output[:, 128:] *= 1e-6
    with fp8_compile.capture() as report:
        got = results(fp8(model, recipe=recipe), x, grad_output)
    expected, is_apart = exact_results(model, x, grad_output), recipe == "tensorwise"
    assert all(sqnr(expected[name], got[name]) > (23.5 if is_apart else 27) for name in got)
    assert len(nodes(report, torch.ops.fp8.scaled_mm)) == (6 if is_apart else 4)


@pytest.mark.parametrize("size", [0, 1e-9])
@pytest.mark.parametrize("route", ["each call", "by columns", "cached", "frozen", "quantized"])
def test_rows_of_nothing_in_one_weight_do_not_spoil_grad_input(quick_device, route, size):
    model = linear().to(quick_device, BF16).requires_grad_(route != "frozen")
    model.weight.data[::2] *= size
    if route == "by columns":
        model.weight.data = model.weight.data.T.contiguous().T
    x, grad_output = randn(64, 64, device=quick_device), torch.randn(64, 96).bfloat16()
    grad_output[:, ::2] *= 1e6
    expected = exact_results(model, x, grad_output)["input"]
    if route == "quantized":
        fp8_compile.quantize_(model)
    got = results(fp8(model, cache_weights=route == "cached"), x, grad_output)["input"]
    # A quantized weight is rounded a second time for backward.
    assert sqnr(expected, got) > HEALTHY_DB - 2 * (route == "quantized")


def test_explain_does_not_blame_a_weight_of_zeros(no_codegen):
    model = linear().bfloat16()
    nn.init.zeros_(model.weight)
    x = randn(32, 64)
    report = fp8_compile.explain(model, (x,), backward=True, accuracy=True)
    assert report.ops[0].flushed["grad_input"] == 0 and report.exclude == []


@pytest.fixture
def every_sum_is_checked(monkeypatch):
    """Has a small matmul run fast and then be corrected, as a large one is."""
    monkeypatch.setattr(long_sums, "LEAST_PRODUCTS", 1)
    with aot.rerun_joint_passes(), inductor.inductor_config.patch(fx_graph_cache=False):
        yield


def alternating(x):
    return x.abs() * (-1) ** torch.arange(len(x), device=x.device)[:, None]


def halves(x):
    return torch.cat([x.abs()[:, : x.size(1) // 2], -x.abs()[:, x.size(1) // 2 :]], 1)


LEANING = {
    "positive": torch.abs,
    "each row its own sign": alternating,
    "shifted": lambda x: x + 0.5,
    "halves that cancel": halves,
    "tiny negatives": lambda x: x.where(x > 0, x / 256),
}


def written_again(x, weight):
    """Which results `correct` overwrites, and the largest error among those."""
    pytest.importorskip("triton")
    from simulator import simulate

    operands = [
        part
        for matrix in (x, weight)
        for part in fp8_compile.ops.linear_reference.quantize_matrix(
            matrix, torch.float8_e4m3fn, True, False
        )
    ]
    out = torch.full((len(x), len(weight)), math.nan)
    with simulate("sm90"):
        long_sums.correct(*operands, None, out)
    expected = fp8_compile.ops.linear_reference.scaled_mm(*operands, None, F32, False)
    is_written = ~out.isnan()
    torch.testing.assert_close(out[is_written], expected[is_written], rtol=1e-4, atol=1e-2)
    return is_written


@pytest.mark.parametrize("kind", LEANING)
def test_only_the_sums_whose_products_lean_are_done_again(kind):
    x, weight = torch.randn(20, 8192), torch.randn(70, 8192)
    x[3:9], weight[62:67] = x[3:9].abs(), LEANING[kind](weight[62:67])
    expected = torch.zeros(20, 70, dtype=torch.bool)
    expected[3:9, 62:67] = True
    assert torch.equal(written_again(x, weight), expected)


@pytest.mark.parametrize(
    ("card", "terms", "recipe", "is_checked"),
    [
        ("sm90", 2048, "rowwise", True),
        ("sm89", 2048, "tensorwise", True),
        ("sm90", 1024, "rowwise", False),
        ("sm90", 2048, {"base": "rowwise", "output": {"fast_accum": True}}, False),
        ("gfx942", 2048, "rowwise", False),
    ],
    ids=str,
)
@pytest.mark.usefixtures("every_sum_is_checked")
def test_which_sums_are_checked(card, terms, recipe, is_checked):
    simulator = pytest.importorskip("simulator")
    model = Model(side_by_side, a=linear(terms, 16), b=linear(terms, 16)).bfloat16()
    with simulator.simulate(card, run=False) as gpu, torch.no_grad():
        fp8(model, recipe=recipe)(randn(300, terms))
    counts = [gpu.names().count(name) for name in ("fp8_row_leans", "fp8_redo_leaning_mm")]
    assert counts == ([1, 2] if is_checked else [0, 0])


def test_a_short_batch_after_a_long_one_gets_a_precise_sum(monkeypatch):
    """cuBLAS has no fast kernel with row scales for some long sums that have few results."""
    simulator = pytest.importorskip("simulator")
    monkeypatch.setattr(long_sums, "LEAST_PRODUCTS", 400 * 8192 * 16)
    compiled, counts = fp8(linear(8192, 16).bfloat16()), []
    with simulator.simulate("sm90", run=False) as gpu:
        for tokens in (500, 300):
            x = randn(tokens, 8192)
            torch._dynamo.mark_dynamic(x, 0)
            compiled(x).sum().backward()
            counts.append(gpu.names().count("fp8_redo_leaning_mm"))
    assert counts == [1, 1]


def one_signed(tokens, dtype=BF16, n_out=256):
    model = nn.Linear(16384, n_out).to("cuda", dtype)
    model.weight.data.abs_()
    return model, randn(tokens, 16384, device="cuda", dtype=dtype).abs().detach()


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["each call", "cached", "quantized", "dynamic", "tensorwise"])
@pytest.mark.parametrize("tokens", [8, 256, 512, 9000])
def test_weights_of_one_sign_are_served_right(route, tokens):
    model, x = one_signed(tokens)
    expected = F.linear(x.float(), model.weight.float(), model.bias.float())
    if route == "quantized":
        fp8_compile.quantize_(model)
    if route == "dynamic":
        torch._dynamo.mark_dynamic(x, 0)
    options = {"recipe": route} if route == "tensorwise" else {}
    with torch.no_grad():
        got = fp8(model, cache_weights=route in ("cached", "dynamic"), **options)(x)
    assert sqnr(expected, got) > 32


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.usefixtures("every_sum_is_checked")
def test_weights_of_one_sign_are_trained_right(dtype):
    model, x = one_signed(300, dtype, n_out=8192)
    grad_output = torch.randn(300, 8192).abs().bfloat16()
    got = results(fp8(model), x.requires_grad_(), grad_output)
    expected = exact_results(model, x, grad_output)
    assert all(sqnr(expected[name], got[name]) > 32 for name in got)


@pytest.mark.gpu
@pytest.mark.parametrize("tunes", [False, True])
@pytest.mark.usefixtures("every_sum_is_checked")
def test_a_captured_graph_sees_a_weight_turn_to_one_sign(tunes):
    model, x = one_signed(300, n_out=8192)
    compiled = fp8(model, mode="reduce-overhead", max_autotune_gemm=tunes)
    with torch.no_grad():
        for change in [lambda w: w] * 3 + list(LEANING.values()):
            model.weight.copy_(change(torch.randn_like(model.weight)))
            expected = F.linear(x.float(), model.weight.float(), model.bias.float())
            # Where the halves cancel, precise sums give 26 dB.
            assert sqnr(expected, compiled(x)) > (25 if change is halves else HEALTHY_DB), change


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spelling", "sizes", "trains"),
    [
        ("F.grouped_mm", (700, 0, 4000, 9), True),
        ("bmm", (200,) * 4, True),
        ("F.grouped_mm", (5, 0, 3, 1), False),
    ],
)
@pytest.mark.parametrize("is_large", [False, True])
def test_experts_of_one_sign(request, spelling, sizes, trains, is_large):
    if is_large:
        request.getfixturevalue("every_sum_is_checked")
    model, x = experts(spelling, sizes, k=4096, n=4096 if is_large else 256, device="cuda")
    for tensor in (model.w, x):
        tensor.data.abs_()
    grad_output = torch.randn(len(x), model.w.size(1)).abs().bfloat16()
    expected, compiled = exact(model, x, grad_output), fp8(model)
    with torch.set_grad_enabled(trains):
        got = results(compiled, x, grad_output) if trains else {"output": compiled(x)}
    assert all(sqnr(expected[name], got[name]) > 32 for name in got)
