"""What runs in FP8 depends on a batch's size, and not on which batches came before it."""

from dataclasses import replace

import pytest
import torch
from helpers import Model, fp8, mlp, reasons
from torch import nn
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.utils import fresh_cache

import fp8_compile
from fp8_compile.compat import aot, dynamo, inductor
from fp8_compile.config import devices
from fp8_compile.passes import cost_model, linear, pipeline, token_counts


class Runs:
    """Counts the FP8 matmuls that a call would run on an H100. No tensor is read or written."""

    def __init__(self, monkeypatch):
        self.matmuls = self.compiles = 0
        monkeypatch.setattr(devices, "_architecture", lambda _: "sm90")
        monkeypatch.setattr(inductor, "generate_code", self.generate_code)

    def generate_code(self, module, *_, is_backward=False, **__):
        if is_backward:
            return make_boxed_func(module)
        self.compiles += 1
        graph = module.graph
        matmuls = sum(
            str(x.target).startswith("fp8.") and "mm" in str(x.target) for x in graph.nodes
        )
        inputs = [x.meta["val"] for x in graph.find_nodes(op="placeholder")]
        outputs = [x.meta["val"] for x in graph.output_node().args[0]]

        def result(x, values):
            if not isinstance(x, torch.Tensor):
                return aot.size_at(x, values)
            shape = [aot.size_at(size, values) for size in x.shape]
            return torch.empty(shape, dtype=x.dtype)

        def run(*given):
            self.matmuls += matmuls
            pairs = zip(inputs, given, strict=True)
            values = {x.node.expr: size for x, size in pairs if isinstance(x, torch.SymInt)}
            return [result(x, values) for x in outputs]

        return make_boxed_func(run)

    def uses_fp8(self, compiled, *inputs):
        self.matmuls = 0
        compiled(*inputs)
        return self.matmuls > 0


@pytest.fixture
def runs(monkeypatch):
    with aot.rerun_joint_passes():
        yield Runs(monkeypatch)


def unwritten(make):
    with torch.device("meta"):
        model = make().bfloat16()
    return model.to_empty(device="cpu")


def batch(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)


def wide():
    return unwritten(lambda: mlp(4096, 14336, 4096, bias=False))


ORDERS = [
    (4096, 1200, 4104, 8192, 1, 300),
    (300, 1200, 1, 8192, 4104, 4096),
    (1, 8192, 300, 4096, 1200, 4104),
]


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("is_training", [False, True])
def test_the_order_of_batches_changes_nothing(runs, is_training, dynamic):
    """Each order is also what one rank of a job might see."""
    found = []
    for order in ORDERS:
        torch.compiler.reset()
        runs.compiles, compiled = 0, fp8(wide(), dynamic, force=False)
        with torch.set_grad_enabled(is_training):
            found.append({n for n in order * 2 if runs.uses_fp8(compiled, batch(n, 4096))})
        # The first batch, a single token, and the two sides of the threshold.
        assert runs.compiles <= 4
    assert found[0] == found[1] == found[2] and {4096, 4104, 8192} == found[0] - {1200}


@pytest.mark.parametrize("first", [(2, 16), (64, 3), (3, 5000)])
def test_the_threshold_is_the_same_whatever_is_seen_first(runs, monkeypatch, first):
    def attend(m, x):
        q, k = (layer(x).unflatten(-1, (-1, 128)).transpose(1, 2) for layer in (m.q, m.k))
        return nn.functional.scaled_dot_product_attention(q, k, k)

    model = unwritten(lambda: Model(attend, q=nn.Linear(4096, 4096), k=nn.Linear(4096, 4096)))
    thresholds, reaches = [], token_counts._MeanTokens.reaches
    monkeypatch.setattr(
        token_counts._MeanTokens, "reaches", lambda *x: thresholds.append(x[1]) or reaches(*x)
    )
    for shape in ((8, 1000), first):
        torch.compiler.reset()
        fp8(model, dynamic=True, force=False)(batch(*shape, 4096))
    assert thresholds == [thresholds[0]] * 2


def test_a_short_batch_is_told_from_where_fp8_runs(runs):
    with torch.no_grad(), fp8_compile.capture() as report:
        fp8(wide(), dynamic=True, force=False)(batch(7, 4096))
    assert len(reasons(report)) == 2
    for reason in reasons(report).values():
        assert "tokens or more" in reason and cost_model.QUANTIZE_FIRST in reason


@pytest.mark.parametrize("lengths", [(3, 600, 8192), (8192, 600, 3)])
def test_quantized_weights_serve_every_count_from_one_compile(runs, lengths):
    model = mlp(1024, 1024, bias=False).bfloat16()
    fp8_compile.quantize_(model)
    compiled = fp8(model, dynamic=True, force=False)
    with torch.no_grad():
        assert all(runs.uses_fp8(compiled, batch(n, 1024)) for n in lengths)
    assert runs.compiles == 1


def test_two_unrelated_lengths_share_one_guard(runs):
    model = Model(lambda m, x, y: (m.encoder(x), m.decoder(y)), encoder=wide(), decoder=wide())
    compiled, lengths = fp8(model, dynamic=True, force=False), (20, 9000)
    with torch.no_grad():
        found = [
            runs.uses_fp8(compiled, batch(a, 4096), batch(b + 1, 4096))
            for a in lengths
            for b in lengths
        ]
    assert found == [False, True, True, True] and runs.compiles == 2


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("order", [(64, 4096, 9, 3000), (4096, 64, 3000, 9)])
def test_experts_have_a_threshold_too(runs, order, is_training):
    model = unwritten(lambda: Model(lambda m, x: x @ m.w.mT, w=torch.empty(8, 8192, 4096)))
    compiled = fp8(model, force=False)
    with torch.set_grad_enabled(is_training):
        found = {n for n in order if runs.uses_fp8(compiled, batch(8, n, 4096))}
    assert found == {3000, 4096} and runs.compiles == 3


@pytest.mark.parametrize("first", [5, 500])
@pytest.mark.parametrize(("most", "expected"), [(512, False), (16384, True)])
def test_a_promised_range_gets_one_compile(runs, first, most, expected):
    compiled, x = fp8(wide(), force=False), batch(first, 4096)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=most)
    with torch.no_grad():
        assert [runs.uses_fp8(compiled, y) for y in (x, batch(most, 4096))] == [expected] * 2
    assert runs.compiles == 1


def test_the_pieces_of_a_graph_under_ddp_share_a_few_thresholds(runs, monkeypatch):
    monkeypatch.setattr(dynamo, "is_split_by_ddp", lambda: True)
    compiled = fp8(wide(), dynamic=True, force=False)
    assert [runs.uses_fp8(compiled, batch(n, 4096)) for n in (8191, 8192)] == [False, True]


def test_a_hit_in_the_disk_cache_brings_its_guard(monkeypatch):
    """The CPU runs generated code, with a stand-in for the estimate that pays from 64 tokens."""

    def review(choices, context):
        def choose(sizes):
            return frozenset([0] if sizes(choices[0].op.tokens) >= 64 else [])

        verdict = token_counts.decide([choices[0].op], choose, lambda *_: True, context, True)
        return choices if verdict.chosen else []

    monkeypatch.setattr(pipeline, "FAMILIES", [replace(linear.FAMILY, profitability=review)])
    model, inputs = mlp(32, 32, bias=False), {n: torch.randn(n, 32) for n in (5, 63, 64, 100)}
    counters.clear()
    with fresh_cache(), torch.no_grad():
        for order in ((5, 100, 63, 64), (63, 64, 100, 5), (100, 5, 64, 63)):
            torch.compiler.reset()
            compiled = fp8(model, dynamic=True)
            is_exact = {n: torch.equal(compiled(inputs[n]), model(inputs[n])) for n in order}
            assert is_exact == {n: n < 64 for n in order}
    assert counters["aot_autograd"]["autograd_cache_hit"] == 4
