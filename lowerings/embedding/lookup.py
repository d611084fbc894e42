"""The lowering of a plain look-up: Inductor IR on packed bytes, which fuses into its reader."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from fp8_compile.compat import inductor
from fp8_compile.compat.inductor import TensorBox, scalar_ops
from fp8_compile.config.row_formats import RowLayout, layout_of
from fp8_compile.lowerings.quantize.inductor_ir import as_float, decode_e4m3, integer


def embedding(
    table: TensorBox, indices: TensorBox, format: str, dim: int, dtype: torch.dtype
) -> TensorBox:
    layout, load, load_index = layout_of(format, dim), table.make_loader(), indices.make_loader()

    def value(index: Sequence[Any]) -> Any:
        # Inductor multiplies a row number in its own type, and a table may exceed 2^31 bytes.
        number = scalar_ops.to_dtype(
            load_index(index[:-1]), torch.int64, src_dtype=indices.get_dtype()
        )
        row = scalar_ops.indirect_indexing(number, table.get_size()[0], wrap_neg=False)

        def byte(at: Any) -> Any:
            return scalar_ops.to_dtype(
                load([row, sympy.sympify(at)]), torch.int32, src_dtype=torch.uint8
            )

        return scalar_ops.to_dtype(_decode(byte, index[-1], layout), dtype, src_dtype=torch.float32)

    size = [*indices.get_size(), dim]
    return inductor.Pointwise.create(
        device=table.get_device(), dtype=dtype, inner_fn=value, ranges=size
    )


def _decode(byte: Callable[[Any], Any], column: Any, layout: RowLayout) -> Any:
    """`row_reference.decode` of one value."""
    codec, per_byte = layout.codec, 8 // layout.codec.bits
    code, scale_bytes = byte(inductor.FloorDiv(column, per_byte)), codec.scale_bits // 8
    scale = _float_at(byte, layout.scale_at, scale_bytes)
    if not codec.is_integer:
        return decode_e4m3(code) * scale
    if per_byte > 1:
        shift = scalar_ops.index_expr(column % per_byte * codec.bits, torch.int32)
        code = scalar_ops.bitwise_right_shift(code, shift) & integer(2**codec.bits - 1)
    bias = _float_at(byte, layout.scale_at + scale_bytes, scale_bytes)
    return scalar_ops.fma(
        scalar_ops.to_dtype(code, torch.float32, src_dtype=torch.int32), scale, bias
    )


def _float_at(byte: Callable[[Any], Any], at: int, count: int) -> Any:
    """Assemble a float from single bytes, since a row need not be aligned."""
    bits = byte(at)
    for place in range(1, count):
        bits = bits | (byte(at + place) << integer(8 * place))
    if count == 4:
        return as_float(bits)
    half = scalar_ops.to_dtype_bitcast(
        scalar_ops.to_dtype(bits, torch.int16), torch.float16, torch.int16
    )
    return scalar_ops.to_dtype(half, torch.float32)
