"""The ops `torch.ops.fp8.*` for linears: their schemas and result shapes.

Each op runs as its namesake in `linear_reference` unless a lowering replaces it. They are inserted
below autograd, so none has a derivative.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8_compile.config.weight_format import Format
from fp8_compile.ops import linear_reference as reference
from fp8_compile.ops.library import define, define_from

_define = partial(define_from, reference)


@_define("(Tensor x, str[] over, Tensor?[]? factors=None) -> Tensor[]")
def amax(x: Tensor, over: Sequence[str], **_: Any) -> list[Tensor]:
    shapes = {"rows": (x.size(0), 1), "columns": (x.size(1), 1), "tensor": (1,)}
    return [x.new_empty(shapes[extent], dtype=torch.float32) for extent in over]


@_define(
    "(Tensor x, Tensor amax, ScalarType dtype, bool power_of_two, bool transpose,"
    " Tensor? factor=None) -> (Tensor, Tensor)"
)
def quantize(
    x: Tensor, amax: Tensor, dtype: torch.dtype, transpose: bool, **_: Any
) -> tuple[Tensor, Tensor]:
    return _data(x.T if transpose else x, dtype), amax.new_empty(amax.shape)


@_define("(Tensor x, Tensor? scale, ScalarType dtype, bool power_of_two) -> (Tensor, Tensor)")
def quantize_transposed(x: Tensor, dtype: torch.dtype, **_: Any) -> tuple[Tensor, Tensor]:
    return _data(x.T, dtype), x.new_empty(x.size(1), 1, dtype=torch.float32)


@_define("(Tensor x) -> Tensor")
def snapshot(x: Tensor) -> Tensor:
    return torch.empty_like(x)


@_define(
    "(Tensor x, str format, ScalarType dtype, bool power_of_two, bool transpose,"
    " Tensor? factor=None) -> (Tensor, Tensor)"
)
def quantize_blocks(
    x: Tensor, format: str, dtype: torch.dtype, transpose: bool, **_: Any
) -> tuple[Tensor, Tensor]:
    matrix, parsed = x.T if transpose else x, Format.parse(format)
    size = reference.scale_shape(matrix.shape, True, parsed)
    strides = (1, size[0]) if reference.has_column_major_scales(parsed) else (size[1], 1)
    scale = x.new_empty_strided(size, strides, dtype=parsed.scale_dtype)
    return _data(matrix, dtype), scale


@_define(
    "(Tensor weight, int[] size, int[] stride, int offset, ScalarType read_as, ScalarType dtype,"
    " bool rowwise, bool power_of_two, str? format=None) -> (Tensor, Tensor)"
)
def quantize_weight(
    weight: Tensor,
    size: Sequence[int],
    dtype: torch.dtype,
    rowwise: bool,
    format: str | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    parsed = Format.parse(format)
    scale = weight.new_empty(reference.scale_shape(size, rowwise, parsed), dtype=parsed.scale_dtype)
    return _data(weight.new_empty(size), dtype), scale


@_define("(Tensor data, Tensor scale, SymInt columns, str? format, ScalarType dtype) -> Tensor")
def dequantize_weight(data: Tensor, columns: int, dtype: torch.dtype, **_: Any) -> Tensor:
    return data.new_empty(data.size(0), columns, dtype=dtype)


@_define("(Tensor data, Tensor scale, ScalarType dtype) -> Tensor")
def dequantize(data: Tensor, dtype: torch.dtype, **_: Any) -> Tensor:
    return data.new_empty(data.shape, dtype=dtype)


@_define(
    "(Tensor left, Tensor? left_scale, Tensor right, Tensor right_scale, Tensor? bias,"
    " ScalarType dtype, bool? fast_accum, str? format=None) -> Tensor"
)
def scaled_mm(left: Tensor, right: Tensor, dtype: torch.dtype, **_: Any) -> Tensor:
    return left.new_empty(left.size(0), right.size(0), dtype=dtype)


SERVING_SCHEMA = (
    "(Tensor left, Tensor? left_scale, Tensor[] rights, Tensor[] right_scales, Tensor?[] biases,"
    " ScalarType dtype, bool? fast_accum, str? format) -> Tensor[]"
)


def serving_shapes(
    left: Tensor, rights: Sequence[Tensor], dtype: torch.dtype, **_: Any
) -> list[Tensor]:
    return [left.new_empty(left.size(0), right.size(0), dtype=dtype) for right in rights]


serving_mm = define("serving_mm", SERVING_SCHEMA, reference.serving_mm, serving_shapes)


def _data(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    return matrix.new_empty(matrix.size(0), reference.padded(matrix.size(1)), dtype=dtype)
