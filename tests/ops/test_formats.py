"""The ops read a matrix by the format that they are given, whatever its dtypes and its block."""

from dataclasses import replace

import pytest
import torch
from helpers import sqnr

from fp8_compile.config.recipes import RECIPES
from fp8_compile.config.weight_format import Format, Scheme
from fp8_compile.ops import linear as linear_ops
from fp8_compile.stored.quantized_weight import QuantizedWeight

MXFP8 = Scheme(recipe=RECIPES["mxfp8"]).format


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_format_survives_as_an_ops_argument(recipe):
    format = Scheme(recipe=RECIPES[recipe]).format
    assert Format.parse(format.text) == format and format.is_mxfp8 == (recipe == "mxfp8")


def test_four_bit_weights_are_not_taken_for_mxfp8():
    format = replace(MXFP8, element="e2m1", packing=2)
    assert not format.is_mxfp8 and not format.is_e4m3_bytes(torch.uint8)
    data, scale = torch.zeros(4, 16, dtype=torch.uint8), torch.zeros(4, 1, dtype=torch.uint8)
    with pytest.raises(ValueError, match=r"no decoder for the format 'e2m1\*2/1x32/e8m0'"):
        linear_ops.dequantize_weight(data, scale, 32, format.text, torch.float32)


def test_blocks_of_32_may_have_float_scales():
    matrix, scheme = torch.randn(8, 64), Scheme(recipe=RECIPES["weight_only"], block=(1, 32))
    weight = QuantizedWeight.of(matrix, scheme)
    assert not scheme.format.is_mxfp8 and weight.scale.dtype == torch.float32
    assert sqnr(matrix, weight.dequantize()) > 30
