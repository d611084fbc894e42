"""The rules for numbers, on the plain-torch reference that every kernel is compared with."""

import math

import pytest
import torch
from helpers import ONE_OPERAND_DB, block_format, sqnr

from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops import linear_reference as reference

FORMATS = {
    torch.float8_e4m3fn: 448,
    torch.float8_e4m3fnuz: 240,
    torch.float8_e5m2: 57344,
    torch.float8_e5m2fnuz: 57344,
}


def quantize(x, dtype=torch.float8_e4m3fn, power_of_two=True):
    return reference.quantize(x, *reference.amax(x, ["rows"]), dtype, power_of_two, False)


@pytest.mark.parametrize(("dtype", "largest"), FORMATS.items())
def test_the_amax_lands_on_the_largest_value(dtype, largest):
    x = torch.randn(500, 16) * torch.logspace(-25, 30, 500)[:, None]
    data, scale = quantize(x, dtype, power_of_two=False)
    assert data.float().abs().amax(1).eq(largest).all()
    torch.testing.assert_close(scale * largest, x.abs().amax(1, keepdim=True), atol=0, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "largest"), FORMATS.items())
def test_a_power_of_two_scale_is_the_smallest_that_fits(dtype, largest):
    edges = largest * 2.0 ** torch.arange(-100.0, 100.0)
    amax = torch.cat([edges, edges.nextafter(2 * edges), edges * (1 + torch.rand(200))])
    expected = [2.0 ** math.ceil(math.log2(a / largest)) for a in amax.tolist()]
    assert reference.scale_of(amax, dtype, True).tolist() == expected


def test_ties_round_to_even():
    data, scale = quantize(torch.tensor([[448.0, 17, 19, -21, 23]]))
    assert data.float()[0, :5].tolist() == [448, 16, 20, -20, 24] and scale.item() == 1


@pytest.mark.parametrize("size", [1e-30, 1e-20, 1, 1e20, 1e30])
@pytest.mark.parametrize("power_of_two", [False, True])
def test_accuracy_does_not_depend_on_size(size, power_of_two):
    x = torch.randn(64, 256) * size
    restored = reference.dequantize(*quantize(x, power_of_two=power_of_two), torch.float32)
    assert abs(sqnr(x, restored) - ONE_OPERAND_DB) < 0.5


@pytest.mark.parametrize("fp8_dtype", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("power_of_two", [False, True])
def test_finite_values_stay_finite_and_others_show(fp8_dtype, dtype, power_of_two):
    info = torch.finfo(dtype)
    firsts = [0, info.tiny / 4, info.max, -info.max, math.inf, -math.inf, math.nan]
    x = torch.tensor(firsts, dtype=dtype)[:, None].repeat(1, 16)
    restored = reference.dequantize(*quantize(x, fp8_dtype, power_of_two), dtype)
    assert restored.isfinite().tolist() == x.isfinite().tolist()
    assert not restored[0].any()


@pytest.mark.parametrize("shape", [(5, 20), (1, 16), (16, 1), (0, 3)])
def test_ops_give_the_shapes_that_they_promise(shape):
    x, e4m3 = torch.randn(shape).T.contiguous().T, torch.float8_e4m3fn
    rows, columns, tensor = linear_ops.amax(x, ["rows", "columns", "tensor"])
    quantized = linear_ops.quantize(x, rows, e4m3, True, False)
    for op, args in (
        (linear_ops.amax, (x, ["rows", "columns", "tensor"])),
        (linear_ops.quantize, (x, tensor, e4m3, False, True)),
        (linear_ops.quantize, (x, columns, e4m3, True, True)),
        (linear_ops.quantize_blocks, (x, block_format((1, 128)), e4m3, False, True)),
        (linear_ops.quantize_blocks, (x, block_format((128, 128)), e4m3, False, False)),
        (linear_ops.quantize_blocks, (x, block_format((1, 32)), e4m3, True, False)),
        (linear_ops.dequantize, (*quantized, torch.bfloat16)),
        (linear_ops.scaled_mm, (*quantized, *quantized, None, torch.float16, True)),
    ):
        outcome = torch.library.opcheck(op, args, test_utils="test_faketensor")
        assert outcome == {"test_faketensor": "SUCCESS"}
