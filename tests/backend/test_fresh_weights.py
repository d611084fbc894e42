"""By default no weight or table is ever stale, however it was written to."""

import copy

import pytest
import torch
from expert_helpers import experts
from helpers import Model, fp8, mlp, nodes, randn, rewritten, sqnr
from torch import nn
from torch._dynamo.utils import counters

import fp8_compile
from fp8_compile.backend import weight_cache


def fused_step(weight):
    weight.grad = torch.zeros_like(weight)
    weight.grad[..., 1, 1] = 1
    torch.optim.AdamW([weight], lr=8, weight_decay=0, fused=True).step()


def through_numpy(weight):
    weight.detach().view(torch.int16).numpy()[..., 1, 2] = 0x4200


# Each changes few values, or goes around autograd, or both.
WRITES = {
    "odd rows of data": lambda weight: weight.data[..., 1::2, :].mul_(-1),
    "one element of data": lambda weight: weight.data[..., 1, 3].fill_(9),
    "one row": lambda weight: weight[..., 1, :].add_(5),
    "fused AdamW": fused_step,
    "NumPy": through_numpy,
}


def build(kind, device):
    """A model with one weight, its input and its options."""
    if kind in ("rowwise", "tensorwise", "weight_only"):
        model, x = mlp(64, 4096, bias=False), randn(4, 64, device=device).detach()
        return model.to(device, torch.bfloat16), x, {"recipe": kind}
    if kind == "experts":
        model, x = experts("F.grouped_mm", device=device)
        return model, x.detach(), {}
    table = nn.Embedding(32000, 8) if kind == "table" else nn.EmbeddingBag(32000, 8)
    model = Model(lambda m, ids: m.table(ids), table=table).to(device, torch.bfloat16)
    return model, torch.tensor([[1, 31999], [7, 1]], device=device), {"embedding": "int8"}


KINDS = ["rowwise", "tensorwise", "weight_only", "experts", "table", "bag"]


def assert_follows(model, x, run, writes, options):
    """A copy of the model is the reference, since nothing can have been kept for its weights."""
    (weight,), before = model.parameters(), run().clone()
    for name, write in writes.items():
        if name != "NumPy" or weight.is_cpu:
            write(weight)
            after = run().clone()
            assert torch.equal(after, fp8(copy.deepcopy(model), **options)(x)), name
            assert not torch.equal(after, before) and sqnr(model(x), after) > 20, name
            before = after


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", KINDS)
def test_each_call_sees_every_write(quick_device, kind, context):
    with context(), fp8_compile.capture() as report:
        model, x, options = build(kind, quick_device)
        compiled = fp8(model, **options)

        def load(weight):
            (name,) = dict(model.named_parameters())
            model.load_state_dict({name: weight.roll(1, -1)}, strict=False)

        assert_follows(model, x, lambda: compiled(x), {**WRITES, "load": load}, options)
    assert rewritten(report) and not weight_cache.CACHE.buffers_of(model.parameters())


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize("setting", ["auto", False])
@pytest.mark.parametrize("kind", ["table", "bag"])
def test_only_the_rows_that_are_read_are_packed(kind, setting):
    model, ids, options = build(kind, "cpu")
    with torch.no_grad(), fp8_compile.capture() as report:
        fp8(model, cache_weights=setting, **options)(ids)
    (pack,) = nodes(report, torch.ops.fp8.pack_looked_up)
    assert len(pack.meta["val"][0]) == ids.numel() + 1
    assert not nodes(report, torch.ops.fp8.pack_table)


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("format", ["fp8", "int8", "int4"])
def test_a_row_that_is_not_finite_shows_and_spoils_no_other(quick_device, format, bad):
    model, ids, _ = build("table", quick_device)
    with torch.no_grad():
        model.table.weight[7, 3] = bad
        got = fp8(model, embedding=format)(ids)
    assert torch.equal(got.isfinite().all(2), ids != 7)


@pytest.mark.gpu
@pytest.mark.parametrize("is_users_graph", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_each_replay_of_a_cuda_graph_sees_every_write(kind, is_users_graph):
    model, x, options = build(kind, "cuda")
    compiled = fp8(model, mode=None if is_users_graph else "reduce-overhead", **options)
    counters.clear()
    with torch.no_grad():
        for _ in range(3):
            compiled(x)
        if is_users_graph:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                output = compiled(x)

        def run():
            return (graph.replay() or output) if is_users_graph else compiled(x)

        assert_follows(model, x, run, WRITES, options)
    assert not counters["inductor"]["cudagraph_skips"]
