"""The lowering of a plain look-up: Inductor IR on packed bytes, which fuses into its reader."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from fp8_compile import _torch
from fp8_compile._torch import TensorBox
from fp8_compile._torch import scalar_ops as op
from fp8_compile.embeddings.graph_ops import layout_of
from fp8_compile.embeddings.row_formats import RowLayout
from fp8_compile.lowerings.pointwise import as_float, decode_e4m3, integer


def embedding(
    table: TensorBox, indices: TensorBox, format: str, dim: int, dtype: torch.dtype
) -> TensorBox:
    layout, load, load_index = layout_of(format, dim), table.make_loader(), indices.make_loader()

    def value(index: Sequence[Any]) -> Any:
        # Inductor multiplies a row number in its own type, and a table may exceed 2^31 bytes.
        number = op.to_dtype(load_index(index[:-1]), torch.int64, src_dtype=indices.get_dtype())
        row = op.indirect_indexing(number, table.get_size()[0], wrap_neg=False)

        def byte(at: Any) -> Any:
            return op.to_dtype(load([row, sympy.sympify(at)]), torch.int32, src_dtype=torch.uint8)

        return op.to_dtype(_decode(byte, index[-1], layout), dtype, src_dtype=torch.float32)

    size = [*indices.get_size(), dim]
    return _torch.Pointwise.create(
        device=table.get_device(), dtype=dtype, inner_fn=value, ranges=size
    )


def _decode(byte: Callable[[Any], Any], column: Any, layout: RowLayout) -> Any:
    """`row_reference.decode` of one value."""
    codec, per_byte = layout.codec, 8 // layout.codec.bits
    code, scale_bytes = byte(_torch.FloorDiv(column, per_byte)), codec.scale_bits // 8
    scale = _float_at(byte, layout.scale_at, scale_bytes)
    if not codec.is_integer:
        return op.mul(decode_e4m3(code), scale)
    if per_byte > 1:
        shift = op.index_expr(column % per_byte * codec.bits, torch.int32)
        code = op.bitwise_and(op.bitwise_right_shift(code, shift), integer(2**codec.bits - 1))
    bias = _float_at(byte, layout.scale_at + scale_bytes, scale_bytes)
    return op.fma(op.to_dtype(code, torch.float32, src_dtype=torch.int32), scale, bias)


def _float_at(byte: Callable[[Any], Any], at: int, count: int) -> Any:
    """From single bytes, since a row need not be aligned."""
    bits = byte(at)
    for place in range(1, count):
        bits = op.bitwise_or(bits, op.bitwise_left_shift(byte(at + place), integer(8 * place)))
    if count == 4:
        return as_float(bits)
    half = op.to_dtype_bitcast(op.to_dtype(bits, torch.int16), torch.float16, torch.int16)
    return op.to_dtype(half, torch.float32)
