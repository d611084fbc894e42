"""The arithmetic of the linears' ops in plain torch. The CPU runs it, and kernels must match it.

A quantized matrix is `data` and `scale`, with value = data * scale. Each row of `data` runs along a
matmul's K and is zero-padded to a multiple of 16. `scale` is `[rows, 1]`, `[1]` for the whole
tensor, or a matrix with an entry for each block. An op's `format` is a `Format.text`.

A `factor` is float32 `[K, 1]`. It multiplies each column before the rows are measured or cast. That
is how a gradient takes over the scales of a matmul's other operand.
"""

import math
import struct
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.config.weight_format import PLAIN_FP8, Format

ALIGNMENT = 16
# The columns that one scale covers under `blockwise`.
BLOCK = 128
# How much of a weight is held in float32 at a time.
PIECE_ELEMENTS = 2**22
# On the CPU, pieces that fit its cache are three times as fast and leave fewer holes in the heap.
CPU_PIECE_ELEMENTS = 2**18

# float32 bit patterns.
MAGNITUDE_MASK = 0x7FFFFFFF
MANTISSA_MASK = 0x007FFFFF
SMALLEST_NORMAL = 0x00800000
INFINITY = 0x7F800000
NAN = 0x7FC00000


def padded(size: int) -> int:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def unit_exponent(dtype: torch.dtype) -> int:
    """A softmax stores its largest term as 2 to this power, the highest that the type holds."""
    return math.floor(math.log2(torch.finfo(dtype).max))


def scale_shape(size: Sequence[Any], rowwise: bool, format: Format) -> tuple[Any, ...]:
    if format.block:
        return tuple((n + side - 1) // side for n, side in zip(size, format.block, strict=True))
    return (size[0], 1) if rowwise else (1,)


def has_column_major_scales(format: Format) -> bool:
    """Whether `quantize_blocks` lays its scales out so that a tile writes neighbouring ones."""
    return format.block_rows == 1


def scale_values(scale: Tensor, format: Format) -> Tensor:
    """Scales as float32. An e8m0 exponent of 0 covers only zeros, and one of 255 only NaN."""
    return (scale.int() << 23).view(torch.float32) if format.scale == "e8m0" else scale


def _oriented(x: Tensor, transpose: bool, factor: Tensor | None) -> Tensor:
    matrix = x.T if transpose else x
    return matrix if factor is None else matrix.float() * factor.T


def amax(
    x: Tensor, over: Sequence[str], factors: Sequence[Tensor | None] | None = None
) -> list[Tensor]:
    """The largest magnitude in each of the "rows", in each of the "columns", or in the "tensor".

    `factors` has an entry for each of `over`.
    """

    def reduce(matrix: Tensor) -> Tensor:
        if matrix.size(1) == 0:
            return matrix.new_zeros(matrix.size(0), 1, dtype=torch.float32)
        return matrix.abs().amax(1).float().view(-1, 1)

    return [
        reduce(x.reshape(1, x.numel())).view(1)
        if extent == "tensor"
        else reduce(_oriented(x, extent == "columns", factor))
        for extent, factor in zip_longest(over, factors or ())
    ]


def scale_of(amax: Tensor, dtype: torch.dtype, power_of_two: bool) -> Tensor:
    """The scale that brings `amax` within `dtype`, or NaN where `amax` is not finite.

    The FP8 cast saturates, so it is the scale that keeps an infinity from being hidden. Its floor,
    the smallest normal float32, gives zeros a finite reciprocal and costs no other input accuracy.
    """
    largest = torch.finfo(dtype).max
    if power_of_two:
        # Exact, where a logarithm or a division would round at the boundaries.
        excess = amax.view(torch.int32) - float_bits(largest)
        bits = (((excess + MANTISSA_MASK) >> 23) + 127) << 23
    else:
        bits = (amax * (1.0 / largest)).view(torch.int32)
    return torch.where(amax.isfinite(), bits.clamp_min(SMALLEST_NORMAL), NAN).view(torch.float32)


def exponent_of(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """`scale_of` as e8m0, which goes down to 2^-127."""
    excess = amax.view(torch.int32) - float_bits(torch.finfo(dtype).max)
    exponent = (((excess + MANTISSA_MASK) >> 23) + 127).clamp_min(0)
    return torch.where(amax.isfinite(), exponent, 255).to(torch.uint8)


def quantize(
    x: Tensor,
    amax: Tensor,
    dtype: torch.dtype,
    power_of_two: bool,
    transpose: bool,
    factor: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`x`, or its transpose, as `data` and `scale`."""
    scale = scale_of(amax, dtype, power_of_two)
    return saturating_cast(
        padded_floats(_oriented(x, transpose, factor)) * scale.reciprocal(), dtype
    ), scale


def quantize_transposed(
    x: Tensor, scale: Tensor | None, dtype: torch.dtype, power_of_two: bool
) -> tuple[Tensor, Tensor]:
    """Quantize `x` with its rows' `scale`, and return the transposed data with scales of one.

    The other operand takes `scale` as its `factor`. With no `scale`, `x` is the data already.
    """
    matrix = _oriented(x, True, None if scale is None else scale.reciprocal())
    return saturating_cast(padded_floats(matrix), dtype), x.new_ones(
        x.size(1), 1, dtype=torch.float32
    )


def padded_floats(matrix: Tensor) -> Tensor:
    return F.pad(matrix.float(), (0, padded(matrix.size(1)) - matrix.size(1)))


def saturating_cast(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return matrix.clamp_(-largest, largest).to(dtype, memory_format=torch.contiguous_format)


def snapshot(x: Tensor) -> Tensor:
    """A copy that no pass takes for `x` itself, so that backward can have forward's values."""
    return x.clone()


def quantize_blocks(
    x: Tensor,
    format: str | None,
    dtype: torch.dtype,
    power_of_two: bool,
    transpose: bool,
    factor: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize `x`, or its transpose, with a scale for each block of the format."""
    matrix, parsed = _oriented(x, transpose, factor), Format.parse(format)
    assert parsed.block
    (n_rows, n_columns), (height, width) = matrix.shape, parsed.block
    down, across = scale_shape(matrix.shape, True, parsed)
    matrix = F.pad(matrix.float(), (0, -n_columns % width, 0, -n_rows % height))
    blocks = matrix.reshape(down, height, across, width)
    found = blocks.abs().amax((1, 3))
    if parsed.scale == "e8m0":
        scale = exponent_of(found, dtype)
        # As in torchao, the smallest scale leaves its block unscaled, which rounds it to zero.
        inverse = scale_values(scale, parsed).reciprocal()
        inverse = inverse.where(scale > 0, 1).where(scale < 255, torch.nan)
    else:
        scale = scale_of(found, dtype, power_of_two)
        inverse = scale.reciprocal()
    scaled = (blocks * inverse[:, None, :, None]).reshape(matrix.shape)
    data = saturating_cast(scaled[:n_rows, : padded(n_columns)], dtype)
    return data, scale.T.contiguous().T if has_column_major_scales(parsed) else scale.contiguous()


def quantize_matrix(
    x: Tensor,
    dtype: torch.dtype,
    rowwise: bool,
    power_of_two: bool,
    format: Format = PLAIN_FP8,
) -> tuple[Tensor, Tensor]:
    """`quantize` of `x` with its own amax, a few rows at a time so that little memory is needed."""
    pieces = _pieces(x, format.block_rows)
    if format.block:
        parts = [
            quantize_blocks(x[rows], format.text, dtype, power_of_two, False) for rows in pieces
        ]
        data, scale = (torch.cat(side).contiguous() for side in zip(*parts, strict=True))
        return data, scale
    amaxes = torch.cat([amax(x[rows], ["rows"])[0] for rows in pieces])
    if not rowwise:
        (amaxes,) = amax(amaxes, ["tensor"])
    data = x.new_empty(x.size(0), padded(x.size(1)), dtype=dtype)
    for rows in pieces:
        own = amaxes[rows] if rowwise else amaxes
        data[rows] = quantize(x[rows], own, dtype, power_of_two, transpose=False)[0]
    return data, scale_of(amaxes, dtype, power_of_two)


def quantize_weight(
    weight: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int,
    read_as: torch.dtype,
    dtype: torch.dtype,
    rowwise: bool,
    power_of_two: bool,
    format: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`quantize_matrix` of a view of `weight` that starts `offset` elements after it."""
    matrix = weight.as_strided(size, stride, weight.storage_offset() + offset)
    return quantize_matrix(matrix.to(read_as), dtype, rowwise, power_of_two, Format.parse(format))


def _pieces(matrix: Tensor, multiple: int = 1) -> list[slice]:
    elements = CPU_PIECE_ELEMENTS if matrix.is_cpu else PIECE_ELEMENTS
    step = max(1, elements // max(1, matrix.size(1)) // multiple) * multiple
    return [slice(start, start + step) for start in range(0, max(1, matrix.size(0)), step)]


def dequantize(
    data: Tensor, scale: Tensor, dtype: torch.dtype, format: Format = PLAIN_FP8
) -> Tensor:
    """data * scale, padding included. A value that was rounded up past `dtype` stays finite."""
    if format.is_e4m3_bytes(data.dtype):
        data = data.view(torch.float8_e4m3fn)
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    return (data.float() * scale).clamp_(-largest, largest).to(dtype)


def dequantize_weight(
    data: Tensor, scale: Tensor, columns: int, format: str | None, dtype: torch.dtype
) -> Tensor:
    """`dequantize` for any format, without the padding after `columns`."""
    result, parsed = data.new_empty(data.size(0), columns, dtype=dtype), Format.parse(format)
    if block := parsed.block:
        scale = scale_values(scale, parsed).repeat_interleave(block[0], 0)[: data.size(0)]
    for rows in _pieces(data):
        own = scale[rows] if scale.dim() == 2 else scale
        if block:
            own = own.repeat_interleave(block[1], 1)[:, :columns]
        result[rows] = dequantize(data[rows, :columns], own, dtype, parsed)
    return result


def scaled_mm(
    left: Tensor,
    left_scale: Tensor | None,
    right: Tensor,
    right_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast_accum: bool | None,
    format: str | None = None,
) -> Tensor:
    """(left * left_scale) @ (right * right_scale).T + bias, summed in float32 and rounded once.

    With no `left_scale`, `left` is in high precision and unpadded. `format` is that of
    `right`. The blocks of `left` are as wide as its blocks, and one row high.

    `fast_accum` is for the kernels. None allows it wherever the operands' signs make it harmless.
    """
    with torch.autocast(left.device.type, enabled=False):
        if left_scale is None:
            right = dequantize_weight(right, right_scale, left.size(1), format, torch.float32)
            product = left.float() @ right.T
        elif format:
            k, left_format = left.size(1), Format.parse(format).by_single_rows().text
            left = dequantize_weight(left, left_scale, k, left_format, torch.float32)
            product = left @ dequantize_weight(right, right_scale, k, format, torch.float32).T
        else:
            product = left.float() @ right.float().T
            product *= left_scale * right_scale.view(1, -1)
    if bias is not None:
        product += bias
    return product.to(dtype)


def serving_mm(
    left: Tensor,
    left_scale: Tensor | None,
    rights: Sequence[Tensor],
    right_scales: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    dtype: torch.dtype,
    fast_accum: bool | None,
    format: str | None,
) -> list[Tensor]:
    """`scaled_mm` of one input with each of several weights."""
    return [
        scaled_mm(left, left_scale, *weight, dtype, fast_accum, format)
        for weight in zip(rights, right_scales, biases, strict=True)
    ]


def float_bits(value: float) -> int:
    return int.from_bytes(struct.pack(">f", value), "big")
