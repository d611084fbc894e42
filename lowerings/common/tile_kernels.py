"""Triton functions that load, measure and quantize a tile, shared by all the quantize kernels.

They take a float32 tile, the indices of its rows and columns, and the matrix's sizes.
`ops.linear_reference` has the same arithmetic in torch.

Magnitudes are compared by their float32 bits, as integers. That order puts NaN above infinity, so
an integer maximum propagates both, and so does an atomic one.
"""

import triton
import triton.language as tl

from fp8_compile.lowerings.common.cast_kernels import _to_fp8


@triton.jit
def _magnitude_bits(x: tl.tensor):
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _raise_amax(amax_ptr: tl.tensor, bits: tl.tensor, mask: tl.tensor):
    tl.atomic_max(amax_ptr.to(tl.pointer_type(tl.int32)), bits, mask=mask, sem="relaxed")


@triton.jit
def _scale_and_inverse(amax: tl.tensor, FP8_MAX: tl.constexpr, POWER_OF_TWO: tl.constexpr):
    bits = _magnitude_bits(amax)
    if POWER_OF_TWO:
        max_bits = tl.full((), FP8_MAX, tl.float32).to(tl.int32, bitcast=True)
        scale_bits = (((bits - max_bits + 0x7FFFFF) >> 23) + 127) << 23
    else:
        scale_bits = _magnitude_bits(amax * (1.0 / FP8_MAX))
    scale_bits = tl.where(bits < 0x7F800000, tl.maximum(scale_bits, 0x800000), 0x7FC00000)
    scale = scale_bits.to(tl.float32, bitcast=True)
    if POWER_OF_TWO:
        inverse = (0x7F000000 - scale_bits).to(tl.float32, bitcast=True)
        return scale, tl.where(bits < 0x7F800000, inverse, scale)
    else:
        return scale, tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)


@triton.jit
def _inverse(scale: tl.tensor, POWER_OF_TWO: tl.constexpr):
    """The inverse that `_scale_and_inverse` gave with this scale. A masked zero stays finite."""
    bits = scale.to(tl.int32, bitcast=True)
    if POWER_OF_TWO:
        inverse = (0x7F000000 - bits).to(tl.float32, bitcast=True)
        return tl.where(bits < 0x7F800000, inverse, scale)
    else:
        return tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), tl.where(bits == 0, 1.0, scale))


@triton.jit
def _corner(tile: tl.tensor, n_columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    across = tl.maximum(tl.cdiv(n_columns, COLUMNS), 1)
    return tile // across * ROWS, tile % across * COLUMNS


@triton.jit
def _round_to_bfloat16(x: tl.tensor):
    """Round by NVIDIA's cast of a pair, which is four times as fast as its cast of one value."""
    rounding: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
    bits = tl.inline_asm_elementwise(rounding, "=r,f", [x], tl.int32, is_pure=True, pack=1)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _erf_beside_one(x: tl.tensor):
    """erf(x) as 1 - 2^(t * p(t)), with t = |x|. The minimax fit p keeps falling past its range."""
    t = tl.abs(x)
    p = t * -3.1037609e-05 + 0.000336447294
    p = ((p * t - 0.00116616813) * t - 0.00125116226) * t + 0.0286233705
    p = ((p * t - 0.148628131) * t - 0.918390155) * t - 1.62791014
    size = (1.0 - tl.exp2(p * t)).to(tl.int32, bitcast=True)
    return (size | (x.to(tl.int32, bitcast=True) & -0x80000000)).to(tl.float32, bitcast=True)


@triton.jit
def _addresses(
    x_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
):
    return x_ptr + (
        rows.to(tl.int64)[:, None] * row_stride + columns.to(tl.int64)[None, :] * column_stride
    )


@triton.jit
def _load_at(
    addresses: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
):
    mask = (rows < n_rows)[:, None] & (columns < n_columns)[None, :]
    return tl.load(addresses, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _load_tile(
    x_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
):
    addresses = _addresses(x_ptr, rows, columns, row_stride, column_stride)
    return _load_at(addresses, rows, columns, n_rows, n_columns)


@triton.jit
def _load_vector(x_ptr: tl.tensor, at: tl.tensor, length: tl.tensor, stride: tl.tensor):
    return tl.load(x_ptr + at.to(tl.int64) * stride, mask=at < length, other=0.0).to(tl.float32)


@triton.jit
def _zero_outside(
    x: tl.tensor, rows: tl.tensor, columns: tl.tensor, n_rows: tl.tensor, n_columns: tl.tensor
):
    return tl.where((rows < n_rows)[:, None] & (columns < n_columns)[None, :], x, 0.0)


@triton.jit
def _raise_amaxes(amax_ptr: tl.tensor, bits: tl.tensor, first: tl.tensor, length: tl.tensor):
    """Raise amaxes that started as zeros. Neighbouring threads take neighbouring entries."""
    at = first + tl.max_contiguous(tl.arange(0, bits.shape[0]), 1)
    _raise_amax(amax_ptr + at, bits, at < length)


@triton.jit
def _store_sums(
    x: tl.tensor, sums_ptr: tl.tensor, columns: tl.tensor, n_columns: tl.tensor, part: tl.tensor
):
    tl.store(
        sums_ptr + tl.cast(part, tl.int64) * n_columns + columns, tl.sum(x, 0), columns < n_columns
    )


@triton.jit
def _store_data(
    scaled: tl.tensor,
    data_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    TRUNCATES: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    E4M3_BYTES: tl.constexpr = False,
):
    data = _to_fp8(scaled, data_ptr.dtype.element_ty, TRUNCATES, E4M3_BYTES)
    if TRANSPOSE:
        data, down, across, height, width = tl.trans(data), columns, rows, n_columns, n_rows
    else:
        down, across, height, width = rows, columns, n_rows, n_columns
    padded = tl.cdiv(width, 16) * 16
    offsets = down.to(tl.int64)[:, None] * padded + across[None, :]
    tl.store(data_ptr + offsets, data, mask=(down < height)[:, None] & (across < padded)[None, :])


@triton.jit
def _store_scales(
    amax_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    at: tl.tensor,
    length: tl.tensor,
    FP8_MAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
):
    scale, _ = _scale_and_inverse(_load_vector(amax_ptr, at, length, 1), FP8_MAX, POWER_OF_TWO)
    tl.store(scale_ptr + at, scale, mask=at < length)


@triton.jit
def _exponent_and_inverse(amax: tl.tensor, FP8_MAX: tl.constexpr):
    """Return the e8m0 scale of `linear_reference.exponent_of`, and its inverse in float32."""
    bits = _magnitude_bits(amax)
    max_bits = tl.full((), FP8_MAX, tl.float32).to(tl.int32, bitcast=True)
    exponent = tl.maximum(((bits - max_bits + 0x7FFFFF) >> 23) + 127, 0)
    inverse = tl.where(exponent == 0, 127, 254 - exponent) << 23
    is_finite = bits < 0x7F800000
    inverse = tl.where(is_finite, inverse, 0x7FC00000).to(tl.float32, bitcast=True)
    return tl.where(is_finite, exponent, 255).to(tl.uint8), inverse


@triton.jit
def _store_blocks(
    x: tl.tensor,
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    FP8_MAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    TRUNCATES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    E8M0: tl.constexpr,
    COLUMN_MAJOR: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    E4M3_BYTES: tl.constexpr = False,
):
    """Quantize and store a tile of whole blocks. A block of several rows must fill the tile."""
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    if TRANSPOSE:
        blocks = tl.reshape(x, (ROWS // BLOCK_K, BLOCK_K, COLUMNS))
        height, width = n_columns, n_rows
        down = columns[None, None, :]
        steps = row // BLOCK_K + tl.arange(0, ROWS // BLOCK_K)[:, None, None]
    else:
        blocks = tl.reshape(x, (ROWS, COLUMNS // BLOCK_K, BLOCK_K))
        height, width = n_rows, n_columns
        down = rows[:, None, None]
        steps = column // BLOCK_K + tl.arange(0, COLUMNS // BLOCK_K)[None, :, None]
    if BLOCK_ROWS > 1:
        bits = tl.max(_magnitude_bits(x))
        down, steps = (
            (column // BLOCK_ROWS, row // BLOCK_K)
            if TRANSPOSE
            else (row // BLOCK_ROWS, column // BLOCK_K)
        )
    else:
        bits = tl.max(_magnitude_bits(blocks), 1 if TRANSPOSE else 2, keep_dims=True)
    amax = bits.to(tl.float32, bitcast=True)
    if E8M0:
        scale, inverse = _exponent_and_inverse(amax, FP8_MAX)
    else:
        scale, inverse = _scale_and_inverse(amax, FP8_MAX, POWER_OF_TWO)
    height, n_steps = tl.cdiv(height, BLOCK_ROWS), tl.cdiv(width, BLOCK_K)
    down, steps = tl.cast(down, tl.int64), tl.cast(steps, tl.int64)
    at = steps * height + down if COLUMN_MAJOR else down * n_steps + steps
    tl.store(scale_ptr + at, scale, mask=(down < height) & (steps < n_steps))
    scaled = tl.reshape(blocks * inverse, (ROWS, COLUMNS))
    _store_data(
        scaled, data_ptr, rows, columns, n_rows, n_columns, TRUNCATES, TRANSPOSE, E4M3_BYTES
    )
