"""One graph per rewrite. Refresh with EXPECTTEST_ACCEPT=1, then read the diff."""

import pytest
import torch
from expecttest import assert_expected_inline
from helpers import Model, explain, randn
from torch import nn

from fp8_compile import quantize_, summarize

pytestmark = pytest.mark.usefixtures("no_codegen")


def summary(*graphs):
    return summarize(*graphs, all_ops=True)


def linear(n_in=32, n_out=48, bias=False):
    return nn.Linear(n_in, n_out, bias=bias).bfloat16()


def test_inference_with_bias_and_padding():
    report = explain(linear(20, bias=True), randn(7, 20), cache_weights=True)
    assert_expected_inline(
        summary(*report.graphs),
        """\
amax(input: bf16[7, 20], over=rows) -> f32[7, 1]
quantize(input, input.amax) -> e4m3[7, 32], f32[7, 1]
scaled_mm(input.data, input.scale, weight.data: e4m3[48, 32], weight.scale: f32[48, 1], bias: bf16[48], fast_accum=True) -> bf16[7, 48]""",
    )


def test_rowwise_training():
    report = explain(linear(), randn(7, 32), backward=True)
    assert_expected_inline(
        summary(*report.graphs),
        """\
amax(input: bf16[7, 32], over=rows) -> f32[7, 1]
quantize(input, input.amax, power_of_two=True) -> e4m3[7, 32], f32[7, 1]
amax(weight: bf16[48, 32], over=rows) -> f32[48, 1]
quantize(weight, weight.amax, power_of_two=True) -> e4m3[48, 32], f32[48, 1]
scaled_mm(input.data, input.scale, weight.data, weight.scale, fast_accum=True) -> bf16[7, 48]
--- backward
amax(grad_output: bf16[7, 48], over=[columns, rows], factors=[input.scale, weight.scale]) -> f32[48, 1], f32[7, 1]
quantize(grad_output, grad_output.amax, power_of_two=True, factor=weight.scale) -> e4m3[7, 48], f32[7, 1]
quantize(grad_output, grad_output.T.amax, power_of_two=True, transpose=True, factor=input.scale) -> e4m3[48, 16], f32[48, 1]
quantize_transposed(input, input.scale, power_of_two=True) -> e4m3[32, 16], f32[32, 1]
scaled_mm(grad_output.T.data, grad_output.T.scale, input.T.data, input.T.scale, fast_accum=False) -> bf16[48, 32]
quantize_transposed(weight, weight.scale, power_of_two=True) -> e4m3[32, 48], f32[32, 1]
scaled_mm(grad_output.data, grad_output.scale, weight.T.data, weight.T.scale, fast_accum=True) -> bf16[7, 32]""",
    )


def test_blockwise_training():
    graphs = explain(linear(200, 144), randn(7, 200), backward=True, recipe="blockwise").graphs
    assert_expected_inline(
        summary(*graphs),
        """\
quantize_blocks(input: bf16[7, 200], format=e4m3/1x128/float32, power_of_two=True) -> e4m3[7, 208], f32[7, 2]
amax(input.scale, dim=1, keepdim=True) -> f32[7, 1]
quantize_blocks(weight: bf16[144, 200], format=e4m3/128x128/float32, power_of_two=True) -> e4m3[144, 208], f32[2, 2]
scaled_mm(input.data, input.scale, weight.data, weight.scale, fast_accum=False, format=e4m3/128x128/float32) -> bf16[7, 144]
--- backward
quantize_blocks(grad_output: bf16[7, 144], format=e4m3/1x128/float32, power_of_two=True, transpose=True, factor=amax) -> e4m3[144, 16], f32[144, 1]
quantize_blocks(grad_output, format=e4m3/1x128/float32, power_of_two=True) -> e4m3[7, 144], f32[7, 2]
reciprocal(amax) -> f32[7, 1]
quantize_blocks(input, format=e4m3/1x128/float32, power_of_two=True, transpose=True, factor=reciprocal) -> e4m3[200, 16], f32[200, 1]
scaled_mm(grad_output.T.data, grad_output.T.scale, input.T.data, input.T.scale, fast_accum=False, format=e4m3/1x128/float32) -> bf16[144, 200]
quantize_blocks(weight, format=e4m3/128x128/float32, power_of_two=True, transpose=True) -> e4m3[200, 144], f32[2, 2]
scaled_mm(grad_output.data, grad_output.scale, weight.T.data, weight.T.scale, fast_accum=False, format=e4m3/128x128/float32) -> bf16[7, 200]""",
    )


def test_tensorwise_training():
    report = explain(linear(), randn(7, 32), backward=True, recipe="tensorwise")
    assert_expected_inline(
        summary(*report.graphs),
        """\
amax(input: bf16[7, 32], over=tensor) -> f32[1]
quantize(input, input.amax) -> e4m3[7, 32], f32[1]
amax(weight: bf16[48, 32], over=tensor) -> f32[1]
quantize(weight, weight.amax) -> e4m3[48, 32], f32[1]
scaled_mm(input.data, input.scale, weight.data, weight.scale, fast_accum=True) -> bf16[7, 48]
--- backward
amax(grad_output: bf16[7, 48], over=tensor) -> f32[1]
quantize(grad_output, grad_output.amax) -> e5m2[7, 48], f32[1]
quantize(grad_output, grad_output.amax, transpose=True) -> e5m2[48, 16], f32[1]
quantize(input, input.amax, transpose=True) -> e4m3[32, 16], f32[1]
scaled_mm(grad_output.T.data, grad_output.T.scale, input.T.data, input.T.scale, fast_accum=False) -> bf16[48, 32]
quantize(weight, weight.amax, transpose=True) -> e4m3[32, 48], f32[1]
scaled_mm(grad_output.data, grad_output.scale, weight.T.data, weight.T.scale, fast_accum=True) -> bf16[7, 32]""",
    )


def test_grad_weight_in_high_precision():
    report = explain(linear(), randn(7, 32), backward=True, recipe="rowwise_with_gw_hp")
    assert_expected_inline(
        summary(*report.graphs),
        """\
amax(input: bf16[7, 32], over=rows) -> f32[7, 1]
quantize(input, input.amax, power_of_two=True) -> e4m3[7, 32], f32[7, 1]
amax(weight: bf16[48, 32], over=rows) -> f32[48, 1]
quantize(weight, weight.amax, power_of_two=True) -> e4m3[48, 32], f32[48, 1]
scaled_mm(input.data, input.scale, weight.data, weight.scale, fast_accum=True) -> bf16[7, 48]
--- backward
mm(grad_output: bf16[48, 7], input) -> bf16[48, 32]
quantize_transposed(weight, weight.scale, power_of_two=True) -> e4m3[32, 48], f32[32, 1]
amax(grad_output: bf16[7, 48], over=rows, factors=weight.scale) -> f32[7, 1]
quantize(grad_output, grad_output.amax, power_of_two=True, factor=weight.scale) -> e4m3[7, 48], f32[7, 1]
scaled_mm(grad_output.data, grad_output.scale, weight.T.data, weight.T.scale, fast_accum=True) -> bf16[7, 32]""",
    )


def test_weight_only():
    report = explain(linear(), randn(7, 32), recipe="weight_only", cache_weights=False)
    assert_expected_inline(
        summary(*report.graphs),
        """\
amax(weight: bf16[48, 32], over=rows) -> f32[48, 1]
quantize(weight, weight.amax, power_of_two=True) -> e4m3[48, 32], f32[48, 1]
scaled_mm(input: bf16[7, 32], weight.data, weight.scale, fast_accum=True) -> bf16[7, 48]""",
    )


def test_a_stored_weight_under_an_adapter():
    model = linear()
    quantize_(model)
    assert_expected_inline(
        summary(*explain(model, randn(7, 32), backward=True).graphs),
        """\
amax(input: bf16[7, 32], over=rows) -> f32[7, 1]
quantize(input, input.amax, power_of_two=True) -> e4m3[7, 32], f32[7, 1]
scaled_mm(input.data, input.scale, weight.data: e4m3[48, 32], weight.scale: f32[48, 1], fast_accum=True) -> bf16[7, 48]
--- backward
dequantize_weight(weight.data, weight.scale, columns=32) -> bf16[48, 32]
amax(weight, over=rows) -> f32[48, 1]
quantize(weight, weight.amax, power_of_two=True) -> e4m3[48, 32], f32[48, 1]
amax(grad_output: bf16[7, 48], over=rows, factors=weight.scale) -> f32[7, 1]
quantize(grad_output, grad_output.amax, power_of_two=True, factor=weight.scale) -> e4m3[7, 48], f32[7, 1]
quantize_transposed(weight.data, power_of_two=True) -> e4m3[32, 48], f32[32, 1]
scaled_mm(grad_output.data, grad_output.scale, weight.T.data, weight.T.scale, fast_accum=True) -> bf16[7, 32]""",
    )


def test_one_operand_in_high_precision():
    report = explain(linear(), randn(7, 32), recipe={"base": "rowwise", "output": {"right": None}})
    assert_expected_inline(
        summary(*report.graphs),
        """\
amax(left: bf16[7, 32], over=rows) -> f32[7, 1]
quantize(left, left.amax, power_of_two=True) -> e4m3[7, 32], f32[7, 1]
dequantize(left.data, left.scale) -> bf16[7, 32]
mm(left, right: bf16[32, 48]) -> bf16[7, 48]""",
    )


def test_shared_input():
    model = Model(lambda m, x: (m.a(x) + 1, m.b(x) + 2), a=linear(), b=linear(n_out=16))
    assert_expected_inline(
        summary(*explain(model, randn(2, 4, 32), cache_weights=True).graphs),
        """\
amax(input: bf16[8, 32], over=rows) -> f32[8, 1]
quantize(input, input.amax) -> e4m3[8, 32], f32[8, 1]
scaled_mm(input.data, input.scale, weight.data: e4m3[64, 32], weight.scale: f32[64, 1], fast_accum=True) -> bf16[8, 64]
add(output: bf16[2, 4, 48], other=1) -> bf16[2, 4, 48]
add(output: bf16[2, 4, 16], other=2) -> bf16[2, 4, 16]""",
    )


def test_batch_folded_into_tokens():
    model = Model(lambda m, x: torch.bmm(x, m.w.expand(2, -1, -1)), w=randn(32, 48))
    assert_expected_inline(
        summary(*explain(model, randn(2, 4, 32), cache_weights=True).graphs),
        """\
amax(input: bf16[8, 32], over=rows) -> f32[8, 1]
quantize(input, input.amax) -> e4m3[8, 32], f32[8, 1]
scaled_mm(input.data, input.scale, weight.data: e4m3[48, 32], weight.scale: f32[48, 1], fast_accum=True) -> bf16[8, 48]""",
    )


def test_fnuz_types_on_gfx942(pretend_to_be):
    pretend_to_be("gfx942")
    report = explain(linear(), randn(7, 32), backward=True, recipe="tensorwise", force=True)
    assert_expected_inline(
        summary(*report.graphs),
        """\
amax(input: bf16[7, 32], over=tensor) -> f32[1]
quantize(input, input.amax) -> e4m3fnuz[7, 32], f32[1]
amax(weight: bf16[48, 32], over=tensor) -> f32[1]
quantize(weight, weight.amax) -> e4m3fnuz[48, 32], f32[1]
scaled_mm(input.data, input.scale, weight.data, weight.scale, fast_accum=True) -> bf16[7, 48]
--- backward
amax(grad_output: bf16[7, 48], over=tensor) -> f32[1]
quantize(grad_output, grad_output.amax) -> e5m2fnuz[7, 48], f32[1]
quantize(grad_output, grad_output.amax, transpose=True) -> e5m2fnuz[48, 16], f32[1]
quantize(input, input.amax, transpose=True) -> e4m3fnuz[32, 16], f32[1]
scaled_mm(grad_output.T.data, grad_output.T.scale, input.T.data, input.T.scale, fast_accum=False) -> bf16[48, 32]
quantize(weight, weight.amax, transpose=True) -> e4m3fnuz[32, 48], f32[1]
scaled_mm(grad_output.data, grad_output.scale, weight.T.data, weight.T.scale, fast_accum=True) -> bf16[7, 32]""",
    )
