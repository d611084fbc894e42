"""`ops.linear_reference` as Inductor IR, which fuses with the ops around it."""

import functools
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import sympy
import torch

from fp8_compile.compat import inductor
from fp8_compile.compat.inductor import TensorBox, scalar_ops
from fp8_compile.config import devices
from fp8_compile.config.weight_format import Format
from fp8_compile.ops import fused_quantize
from fp8_compile.ops import linear_reference as reference

aten = torch.ops.aten

_LONGEST_UNSPLIT_ROW = 32768


def padded(size: Any) -> Any:
    """`reference.padded`, for Inductor's sizes."""
    return inductor.ceil_div(size, reference.ALIGNMENT) * reference.ALIGNMENT


def is_rowwise(scale: Any) -> bool:
    return len(scale.shape) == 2


def zeros(size: Sequence[Any], device: torch.device) -> TensorBox:
    full = inductor.lowerings[aten.full.default]
    return inductor.in_memory(full(size, 0.0, dtype=torch.float32, device=device))


def amax(
    x: TensorBox, over: Sequence[str], factors: Sequence[TensorBox | None] | None = None
) -> list[TensorBox]:
    """Find amaxes by rows or of the tensor. `fuse_quantize` has taken those by columns."""
    node: Any = inductor.current_node().args[0]
    if any(user.target is fused_quantize.fused for user in node.users):
        x.realize()
    # A tensor's amax is reduced by rows first, so that it fuses with a preceding norm.
    plain = functools.cache(lambda: _row_bits(x))
    found = []
    for extent, factor in zip_longest(over, factors or ()):
        bits = plain() if factor is None else _row_bits(_times(x, factor))
        found.append(bits if extent == "rows" else inductor.lowerings[aten.amax](bits, [0], False))
    return list(map(_floats, found))


def snapshot(x: TensorBox) -> TensorBox:
    copy = _pointwise(x, x.get_dtype(), x.make_loader())
    copy.realize()
    return copy


def column_sums(parts: TensorBox, dtype: torch.dtype) -> TensorBox:
    with inductor.inductor_config.patch(split_reductions=False):
        total = inductor.lowerings[aten.sum](parts, [0], True)
    return inductor.lowerings[torch.ops.prims.convert_element_type](total, dtype)


def quantize(
    x: TensorBox,
    amax: TensorBox,
    dtype: torch.dtype,
    power_of_two: bool,
    transpose: bool,
    factor: TensorBox | None = None,
) -> tuple[TensorBox, TensorBox]:
    assert not transpose
    if factor is not None:
        x = _times(x, factor)
    n_columns = x.get_size()[1]
    if not inductor.known(sympy.Eq(n_columns % reference.ALIGNMENT, 0)):
        padding = padded(n_columns) - n_columns
        x = inductor.lowerings[aten.constant_pad_nd](x, [0, padding], 0.0)
    load, load_amax = _rounded_values(x), _per_row(amax)
    truncates = devices.facts(x.get_device_or_error()).truncates

    def scale(index: Sequence[Any]) -> Any:
        return _scale(load_amax(index), dtype, power_of_two)

    def data(index: Sequence[Any]) -> Any:
        inverse = _reciprocal(scale(index), power_of_two)
        scaled = load(index) * inverse
        return scalar_ops.to_dtype(
            _with_sticky_bit(scaled) if truncates else scaled, dtype, src_dtype=torch.float32
        )

    return _pointwise(x, dtype, data), _pointwise(amax, torch.float32, scale)


def dequantize(data: TensorBox, scale: TensorBox, dtype: torch.dtype) -> TensorBox:
    return dequantize_weight(data, scale, data.get_size()[1], None, dtype)


def dequantize_weight(
    data: TensorBox, scale: TensorBox, columns: Any, format: str | None, dtype: torch.dtype
) -> TensorBox:
    # Fused with the cast that makes it, `data` would be read before it has been rounded.
    data.realize()
    load, largest = data.make_loader(), min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    parsed = Format.parse(format)
    load_scale = _per_block(scale, parsed) if parsed.block else _per_row(scale)

    def value(index: Sequence[Any]) -> Any:
        if parsed.is_e4m3_bytes(data.get_dtype()):
            x = decode_e4m3(scalar_ops.to_dtype(load(index), torch.int32, src_dtype=torch.uint8))
        else:
            x = scalar_ops.to_dtype(load(index), torch.float32, src_dtype=data.get_dtype())
        x = scalar_ops.minimum(x * load_scale(index), _float(largest))
        return scalar_ops.to_dtype(scalar_ops.maximum(x, _float(-largest)), dtype)

    return inductor.Pointwise.create(
        device=data.get_device(), dtype=dtype, inner_fn=value, ranges=[data.get_size()[0], columns]
    )


def decode_e4m3(code: Any) -> Any:
    """The float32 value of an e4m3fn byte, which is given as an int32."""
    magnitude = code & integer(0x7F)
    normal = (magnitude + integer(120 << 3)) << integer(20)
    normal = scalar_ops.where(
        scalar_ops.eq(magnitude, integer(0x7F)), integer(reference.NAN), normal
    )
    subnormal = scalar_ops.to_dtype(magnitude, torch.float32) * _float(2**-9)
    size = scalar_ops.where(magnitude < integer(8), subnormal, as_float(normal))
    return scalar_ops.where(code < integer(0x80), size, -size)


def _pointwise(like: TensorBox, dtype: torch.dtype, element: Callable[..., Any]) -> Any:
    return inductor.Pointwise.create(
        device=like.get_device(), dtype=dtype, inner_fn=element, ranges=list(like.get_size())
    )


def _rounded_values(x: TensorBox) -> Callable[[Sequence[Any]], Any]:
    """Load `x` as float32, rounded to its own dtype.

    Inductor skips that rounding inside a fused kernel. The bytes would then depend on what is
    fused, and a float16 overflow could be missing from an amax while it is in the data.
    """
    load, dtype = x.make_loader(), x.get_dtype()
    if dtype == torch.float32:
        return load
    return lambda index: scalar_ops.to_dtype(
        scalar_ops.to_dtype(load(index), dtype, use_compute_types=False), torch.float32
    )


def _times(x: TensorBox, factor: TensorBox) -> TensorBox:
    """`x` in float32, with each column multiplied by its entry of `factor`."""
    load, load_factor = _rounded_values(x), _per_row(factor)
    return _pointwise(x, torch.float32, lambda index: load(index) * load_factor(index[1:]))


def _per_row(x: TensorBox) -> Callable[[Sequence[Any]], Any]:
    """Return a loader of the amax or scale that covers an index: its row's or the tensor's."""
    load, zero = x.make_loader(), sympy.S.Zero
    return lambda index: load([index[0], zero] if is_rowwise(x) else [zero])


def _per_block(x: TensorBox, format: Format) -> Callable[[Sequence[Any]], Any]:
    load = x.make_loader()

    def scale(index: Sequence[Any]) -> Any:
        found = load(
            [inductor.FloorDiv(*pair) for pair in zip(index, format.block or (), strict=True)]
        )
        if format.scale != "e8m0":
            return found
        exponent = scalar_ops.to_dtype(found, torch.int32, src_dtype=torch.uint8)
        return as_float(exponent << integer(23))

    return scale


def _row_bits(x: TensorBox) -> TensorBox:
    """Each row's amax, as bits. Their order as integers puts NaN above infinity."""
    load = _rounded_values(x)
    bits = _pointwise(x, torch.int32, lambda index: _magnitude_bits(load(index)))
    # Inductor would split a few long rows over two launches, and the cast would be a third.
    is_short = inductor.known(x.get_size()[1] <= _LONGEST_UNSPLIT_ROW)
    with inductor.inductor_config.patch({"split_reductions": False} if is_short else {}):
        return inductor.lowerings[aten.amax](bits, [1], True)


def _floats(bits: TensorBox) -> TensorBox:
    load = bits.make_loader()
    return _pointwise(bits, torch.float32, lambda index: as_float(load(index)))


def _scale(amax: Any, dtype: torch.dtype, power_of_two: bool) -> Any:
    largest, amax_bits = torch.finfo(dtype).max, _magnitude_bits(amax)
    if power_of_two:
        excess = amax_bits + integer(reference.MANTISSA_MASK - reference.float_bits(largest))
        exponent = scalar_ops.bitwise_right_shift(excess, integer(23)) + integer(127)
        bits = exponent << integer(23)
    else:
        bits = _magnitude_bits(amax * _float(1.0 / largest))
    is_finite = amax_bits < integer(reference.INFINITY)
    bits = scalar_ops.maximum(bits, integer(reference.SMALLEST_NORMAL))
    return as_float(scalar_ops.where(is_finite, bits, integer(reference.NAN)))


def _reciprocal(scale: Any, power_of_two: bool) -> Any:
    """1 / scale, rounded correctly unlike Triton's division, unless the mantissa is all ones."""
    if power_of_two:
        bits = _magnitude_bits(scale)
        inverse = as_float(integer(2 * reference.float_bits(1.0)) - bits)
        return scalar_ops.where(bits < integer(reference.INFINITY), inverse, scale)
    # The compiler lifts these Newton steps out of a loop. It would not lift a float64 division.
    one = _float(1.0)
    inverse = scalar_ops.truediv(one, scale)
    for _ in range(2):
        inverse = scalar_ops.fma(inverse, scalar_ops.fma(-scale, inverse, one), inverse)
    return inverse


def _with_sticky_bit(x: Any) -> Any:
    """Prepare a float32 for a cast that truncates, as `cast_kernels._to_fp8` does."""
    bits, low = scalar_ops.to_dtype_bitcast(x, torch.int32, torch.float32), integer(0xFFFF)
    mark = ((bits & low) + low) & integer(0x10000)
    return as_float(bits | mark)


def _magnitude_bits(x: Any) -> Any:
    bits = scalar_ops.to_dtype_bitcast(x, torch.int32, torch.float32)
    return bits & integer(reference.MAGNITUDE_MASK)


def as_float(bits: Any) -> Any:
    return scalar_ops.to_dtype_bitcast(bits, torch.float32, torch.int32)


def integer(value: int) -> Any:
    return scalar_ops.constant(value, torch.int32)


def _float(value: float) -> Any:
    return scalar_ops.constant(value, torch.float32)
