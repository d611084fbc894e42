"""One graph per rewrite. Refresh with EXPECTTEST_ACCEPT=1, then read the diff."""

import operator

import pytest
import torch
from expecttest import assert_expected_inline
from helpers import Model, explain, randn
from torch import nn

from fp8_compile import quantize_

pytestmark = pytest.mark.usefixtures("no_codegen")

SHORT = {"e4m3fn": "e4m3", "float32": "f32", "bfloat16": "bf16"}


def describe(value):
    if isinstance(value, torch.fx.Node):
        return describe(value.meta["val"])
    if isinstance(value, torch.Tensor):
        return f"{describe(value.dtype)}{list(value.shape)}"
    if isinstance(value, torch.dtype):
        name = str(value).removeprefix("torch.").removeprefix("float8_")
        return SHORT.get(name, name)
    if isinstance(value, list | tuple):
        return ", ".join(map(describe, value))
    return str(value)


def summary(*graphs):
    def lines(graph):
        for node in graph.graph.nodes:
            is_call = node.op == "call_function" and node.target is not operator.getitem
            if is_call and not node.target.is_view:
                yield f"{node.target.overloadpacket.__name__}({describe(node.args)}) -> {describe(node)}"

    return "\n--- backward\n".join("\n".join(lines(graph)) for graph in graphs)


def linear(n_in=32, n_out=48, bias=False):
    return nn.Linear(n_in, n_out, bias=bias).bfloat16()


def test_inference_with_bias_and_padding():
    report = explain(linear(20, bias=True), randn(7, 20), cache_weights=True)
    assert_expected_inline(
        summary(*report.graphs),
        """\
amax(bf16[7, 20], rows) -> f32[7, 1]
quantize(bf16[7, 20], f32[7, 1], e4m3, False, False) -> e4m3[7, 32], f32[7, 1]
scaled_mm(e4m3[7, 32], f32[7, 1], e4m3[48, 32], f32[48, 1], bf16[48], bf16, True) -> bf16[7, 48]""",
    )


def test_rowwise_training():
    report = explain(linear(), randn(7, 32), backward=True)
    assert_expected_inline(
        summary(*report.graphs),
        """\
amax(bf16[7, 32], rows) -> f32[7, 1]
quantize(bf16[7, 32], f32[7, 1], e4m3, True, False) -> e4m3[7, 32], f32[7, 1]
amax(bf16[48, 32], rows) -> f32[48, 1]
quantize(bf16[48, 32], f32[48, 1], e4m3, True, False) -> e4m3[48, 32], f32[48, 1]
scaled_mm(e4m3[7, 32], f32[7, 1], e4m3[48, 32], f32[48, 1], None, bf16, True) -> bf16[7, 48]
--- backward
amax(bf16[7, 48], columns, rows, f32[7, 1], f32[48, 1]) -> f32[48, 1], f32[7, 1]
quantize(bf16[7, 48], f32[7, 1], e4m3, True, False, f32[48, 1]) -> e4m3[7, 48], f32[7, 1]
quantize(bf16[7, 48], f32[48, 1], e4m3, True, True, f32[7, 1]) -> e4m3[48, 16], f32[48, 1]
quantize_transposed(bf16[7, 32], f32[7, 1], e4m3, True) -> e4m3[32, 16], f32[32, 1]
scaled_mm(e4m3[48, 16], f32[48, 1], e4m3[32, 16], f32[32, 1], None, bf16, False) -> bf16[48, 32]
quantize_transposed(bf16[48, 32], f32[48, 1], e4m3, True) -> e4m3[32, 48], f32[32, 1]
scaled_mm(e4m3[7, 48], f32[7, 1], e4m3[32, 48], f32[32, 1], None, bf16, True) -> bf16[7, 32]""",
    )


def test_blockwise_training():
    graphs = explain(linear(200, 144), randn(7, 200), backward=True, recipe="blockwise").graphs
    assert_expected_inline(
        summary(*graphs),
        """\
quantize_blocks(bf16[7, 200], 1, 128, e4m3, True, False) -> e4m3[7, 208], f32[7, 2]
amax(f32[7, 2], 1, True) -> f32[7, 1]
quantize_blocks(bf16[144, 200], 128, 128, e4m3, True, False) -> e4m3[144, 208], f32[2, 2]
scaled_mm(e4m3[7, 208], f32[7, 2], e4m3[144, 208], f32[2, 2], None, bf16, False, 128, 128) -> bf16[7, 144]
--- backward
quantize_blocks(bf16[7, 144], 1, 128, e4m3, True, True, f32[7, 1]) -> e4m3[144, 16], f32[144, 1]
quantize_blocks(bf16[7, 144], 1, 128, e4m3, True, False) -> e4m3[7, 144], f32[7, 2]
reciprocal(f32[7, 1]) -> f32[7, 1]
quantize_blocks(bf16[7, 200], 1, 128, e4m3, True, True, f32[7, 1]) -> e4m3[200, 16], f32[200, 1]
scaled_mm(e4m3[144, 16], f32[144, 1], e4m3[200, 16], f32[200, 1], None, bf16, False, 1, 128) -> bf16[144, 200]
quantize_blocks(bf16[144, 200], 128, 128, e4m3, True, True) -> e4m3[200, 144], f32[2, 2]
scaled_mm(e4m3[7, 144], f32[7, 2], e4m3[200, 144], f32[2, 2], None, bf16, False, 128, 128) -> bf16[7, 200]""",
    )


def test_tensorwise_training():
    report = explain(linear(), randn(7, 32), backward=True, recipe="tensorwise")
    assert_expected_inline(
        summary(*report.graphs),
        """\
amax(bf16[7, 32], tensor) -> f32[1]
quantize(bf16[7, 32], f32[1], e4m3, False, False) -> e4m3[7, 32], f32[1]
amax(bf16[48, 32], tensor) -> f32[1]
quantize(bf16[48, 32], f32[1], e4m3, False, False) -> e4m3[48, 32], f32[1]
scaled_mm(e4m3[7, 32], f32[1], e4m3[48, 32], f32[1], None, bf16, True) -> bf16[7, 48]
--- backward
amax(bf16[7, 48], tensor) -> f32[1]
quantize(bf16[7, 48], f32[1], e5m2, False, False) -> e5m2[7, 48], f32[1]
quantize(bf16[7, 48], f32[1], e5m2, False, True) -> e5m2[48, 16], f32[1]
quantize(bf16[7, 32], f32[1], e4m3, False, True) -> e4m3[32, 16], f32[1]
scaled_mm(e5m2[48, 16], f32[1], e4m3[32, 16], f32[1], None, bf16, False) -> bf16[48, 32]
quantize(bf16[48, 32], f32[1], e4m3, False, True) -> e4m3[32, 48], f32[1]
scaled_mm(e5m2[7, 48], f32[1], e4m3[32, 48], f32[1], None, bf16, True) -> bf16[7, 32]""",
    )


def test_grad_weight_in_high_precision():
    report = explain(linear(), randn(7, 32), backward=True, recipe="rowwise_with_gw_hp")
    assert_expected_inline(
        summary(report.graphs[1]),
        """\
mm(bf16[48, 7], bf16[7, 32]) -> bf16[48, 32]
quantize_transposed(bf16[48, 32], f32[48, 1], e4m3, True) -> e4m3[32, 48], f32[32, 1]
amax(bf16[7, 48], rows, f32[48, 1]) -> f32[7, 1]
quantize(bf16[7, 48], f32[7, 1], e4m3, True, False, f32[48, 1]) -> e4m3[7, 48], f32[7, 1]
scaled_mm(e4m3[7, 48], f32[7, 1], e4m3[32, 48], f32[32, 1], None, bf16, True) -> bf16[7, 32]""",
    )


def test_weight_only():
    report = explain(linear(), randn(7, 32), recipe="weight_only", cache_weights=False)
    assert_expected_inline(
        summary(*report.graphs),
        """\
amax(bf16[48, 32], rows) -> f32[48, 1]
quantize(bf16[48, 32], f32[48, 1], e4m3, True, False) -> e4m3[48, 32], f32[48, 1]
scaled_mm(bf16[7, 32], None, e4m3[48, 32], f32[48, 1], None, bf16, True) -> bf16[7, 48]""",
    )


def test_a_stored_weight_under_an_adapter():
    model = linear()
    quantize_(model)
    assert_expected_inline(
        summary(*explain(model, randn(7, 32), backward=True).graphs),
        """\
amax(bf16[7, 32], rows) -> f32[7, 1]
quantize(bf16[7, 32], f32[7, 1], e4m3, True, False) -> e4m3[7, 32], f32[7, 1]
scaled_mm(e4m3[7, 32], f32[7, 1], e4m3[48, 32], f32[48, 1], None, bf16, True) -> bf16[7, 48]
--- backward
dequantize_weight(e4m3[48, 32], f32[48, 1], 32, None, bf16) -> bf16[48, 32]
amax(bf16[48, 32], rows) -> f32[48, 1]
quantize(bf16[48, 32], f32[48, 1], e4m3, True, False) -> e4m3[48, 32], f32[48, 1]
amax(bf16[7, 48], rows, f32[48, 1]) -> f32[7, 1]
quantize(bf16[7, 48], f32[7, 1], e4m3, True, False, f32[48, 1]) -> e4m3[7, 48], f32[7, 1]
quantize_transposed(e4m3[48, 32], None, e4m3, True) -> e4m3[32, 48], f32[32, 1]
scaled_mm(e4m3[7, 48], f32[7, 1], e4m3[32, 48], f32[32, 1], None, bf16, True) -> bf16[7, 32]""",
    )


def test_one_operand_in_high_precision():
    report = explain(linear(), randn(7, 32), recipe={"base": "rowwise", "output": {"right": None}})
    assert_expected_inline(
        summary(*report.graphs),
        """\
amax(bf16[7, 32], rows) -> f32[7, 1]
quantize(bf16[7, 32], f32[7, 1], e4m3, True, False) -> e4m3[7, 32], f32[7, 1]
dequantize(e4m3[7, 32], f32[7, 1], bf16) -> bf16[7, 32]
mm(bf16[7, 32], bf16[32, 48]) -> bf16[7, 48]""",
    )


def test_shared_input():
    model = Model(lambda m, x: (m.a(x) + 1, m.b(x) + 2), a=linear(), b=linear(n_out=16))
    assert_expected_inline(
        summary(*explain(model, randn(2, 4, 32), cache_weights=True).graphs),
        """\
amax(bf16[8, 32], rows) -> f32[8, 1]
quantize(bf16[8, 32], f32[8, 1], e4m3, False, False) -> e4m3[8, 32], f32[8, 1]
scaled_mm(e4m3[8, 32], f32[8, 1], e4m3[64, 32], f32[64, 1], None, bf16, True) -> bf16[8, 64]
add(bf16[2, 4, 48], 1) -> bf16[2, 4, 48]
add(bf16[2, 4, 16], 2) -> bf16[2, 4, 16]""",
    )


def test_batch_folded_into_tokens():
    model = Model(lambda m, x: torch.bmm(x, m.w.expand(2, -1, -1)), w=randn(32, 48))
    assert_expected_inline(
        summary(*explain(model, randn(2, 4, 32), cache_weights=True).graphs),
        """\
amax(bf16[8, 32], rows) -> f32[8, 1]
quantize(bf16[8, 32], f32[8, 1], e4m3, False, False) -> e4m3[8, 32], f32[8, 1]
scaled_mm(e4m3[8, 32], f32[8, 1], e4m3[48, 32], f32[48, 1], None, bf16, True) -> bf16[8, 48]""",
    )


def test_fnuz_types_on_gfx942(pretend_to_be):
    pretend_to_be("gfx942")
    report = explain(linear(), randn(7, 32), backward=True, recipe="tensorwise", force=True)
    assert_expected_inline(
        summary(report.graphs[1]),
        """\
amax(bf16[7, 48], tensor) -> f32[1]
quantize(bf16[7, 48], f32[1], e5m2fnuz, False, False) -> e5m2fnuz[7, 48], f32[1]
quantize(bf16[7, 48], f32[1], e5m2fnuz, False, True) -> e5m2fnuz[48, 16], f32[1]
quantize(bf16[7, 32], f32[1], e4m3fnuz, False, True) -> e4m3fnuz[32, 16], f32[1]
scaled_mm(e5m2fnuz[48, 16], f32[1], e4m3fnuz[32, 16], f32[1], None, bf16, False) -> bf16[48, 32]
quantize(bf16[48, 32], f32[1], e4m3fnuz, False, True) -> e4m3fnuz[32, 48], f32[1]
scaled_mm(e5m2fnuz[7, 48], f32[1], e4m3fnuz[32, 48], f32[1], None, bf16, True) -> bf16[7, 32]""",
    )
