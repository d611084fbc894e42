"""The parts from which `tiles` writes kernels, for the work that Inductor's own code does slowly.

They take a float32 tile, its rows and columns, and the matrix's sizes.
`fp8_compile.reference` has the same arithmetic in torch.

Magnitudes are compared as the integers that their float32 bits spell. That order puts NaN above
infinity, so a plain integer maximum carries both, and so does an atomic one.

Inductor copies these functions' source into the code that it generates, so they can name only
`tl` and each other.
"""

import triton
import triton.language as tl

from fp8_compile.lowerings.byte_kernels import _to_fp8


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
def _corner(tile: tl.tensor, n_columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    across = tl.maximum(tl.cdiv(n_columns, COLUMNS), 1)
    return tile // across * ROWS, tile % across * COLUMNS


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
    offsets = (
        rows.to(tl.int64)[:, None] * row_stride + columns.to(tl.int64)[None, :] * column_stride
    )
    mask = (rows < n_rows)[:, None] & (columns < n_columns)[None, :]
    return tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _load_line(x_ptr: tl.tensor, at: tl.tensor, length: tl.tensor, stride: tl.tensor):
    return tl.load(x_ptr + at.to(tl.int64) * stride, mask=at < length, other=0.0).to(tl.float32)


@triton.jit
def _zero_outside(
    x: tl.tensor, rows: tl.tensor, columns: tl.tensor, n_rows: tl.tensor, n_columns: tl.tensor
):
    return tl.where((rows < n_rows)[:, None] & (columns < n_columns)[None, :], x, 0.0)


@triton.jit
def _amax_of_tile(
    x: tl.tensor,
    amax_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    EXTENT: tl.constexpr,
):
    """Raises an amax that started as zeros."""
    bits = _magnitude_bits(x)
    if EXTENT == "rows":
        _raise_amax(amax_ptr + rows, tl.max(bits, 1), rows < n_rows)
    elif EXTENT == "columns":
        _raise_amax(amax_ptr + columns, tl.max(bits, 0), columns < n_columns)
    else:
        _raise_amax(amax_ptr, tl.max(bits), None)


@triton.jit
def _sums_of_tile(
    x: tl.tensor, sums_ptr: tl.tensor, columns: tl.tensor, n_columns: tl.tensor, row: tl.tensor
):
    sums_ptr += tl.cast(row // x.shape[0], tl.int64) * n_columns
    tl.store(sums_ptr + columns, tl.sum(x, 0), columns < n_columns)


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
):
    data = _to_fp8(scaled, data_ptr.dtype.element_ty, TRUNCATES)
    if TRANSPOSE:
        data, lines, terms, n_lines, n_terms = tl.trans(data), columns, rows, n_columns, n_rows
    else:
        lines, terms, n_lines, n_terms = rows, columns, n_rows, n_columns
    padded = tl.cdiv(n_terms, 16) * 16
    offsets = lines.to(tl.int64)[:, None] * padded + terms[None, :]
    tl.store(data_ptr + offsets, data, mask=(lines < n_lines)[:, None] & (terms < padded)[None, :])


@triton.jit
def _store_lines(
    x: tl.tensor,
    amax_ptr: tl.tensor,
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
    TENSORWISE: tl.constexpr,
    TRANSPOSE: tl.constexpr,
):
    """Quantize a tile whose corner is at `row` and `column`, with amaxes that are known."""
    if TENSORWISE:
        scale, inverse = _scale_and_inverse(tl.load(amax_ptr), FP8_MAX, POWER_OF_TWO)
        tl.store(scale_ptr, scale, mask=row + column == 0)
    else:
        lines, n_lines, term = (columns, n_columns, row) if TRANSPOSE else (rows, n_rows, column)
        amax = tl.load(amax_ptr + lines, mask=lines < n_lines, other=0.0)
        scale, inverse = _scale_and_inverse(amax, FP8_MAX, POWER_OF_TWO)
        tl.store(scale_ptr + lines, scale, mask=(term == 0) & (lines < n_lines))
        inverse = tl.expand_dims(inverse, 0 if TRANSPOSE else 1)
    _store_data(x * inverse, data_ptr, rows, columns, n_rows, n_columns, TRUNCATES, TRANSPOSE)


@triton.jit
def _store_whole_rows(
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
):
    """Quantize a tile as wide as the matrix, by rows. Returns its magnitudes' bits."""
    bits = _magnitude_bits(x)
    amax = tl.max(bits, 1, keep_dims=True).to(tl.float32, bitcast=True)
    scale, inverse = _scale_and_inverse(amax, FP8_MAX, POWER_OF_TWO)
    tl.store(scale_ptr + rows[:, None], scale, mask=rows[:, None] < n_rows)
    _store_data(x * inverse, data_ptr, rows, columns, n_rows, n_columns, TRUNCATES, False)
    return bits


@triton.jit
def _exponent_and_inverse(amax: tl.tensor, FP8_MAX: tl.constexpr):
    """`reference.exponent_of`, and what to multiply by."""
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
    LINES: tl.constexpr,
    TERMS: tl.constexpr,
    BY_STEPS: tl.constexpr,
    TRANSPOSE: tl.constexpr,
):
    """Quantize a tile of whole blocks. One with several lines is the tile."""
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    if TRANSPOSE:
        blocks = tl.reshape(x, (ROWS // TERMS, TERMS, COLUMNS))
        n_lines, n_terms = n_columns, n_rows
        lines = columns[None, None, :]
        steps = row // TERMS + tl.arange(0, ROWS // TERMS)[:, None, None]
    else:
        blocks = tl.reshape(x, (ROWS, COLUMNS // TERMS, TERMS))
        n_lines, n_terms = n_rows, n_columns
        lines = rows[:, None, None]
        steps = column // TERMS + tl.arange(0, COLUMNS // TERMS)[None, :, None]
    if LINES > 1:
        bits = tl.max(_magnitude_bits(x))
        lines, steps = (
            (column // LINES, row // TERMS) if TRANSPOSE else (row // LINES, column // TERMS)
        )
    else:
        bits = tl.max(_magnitude_bits(blocks), 1 if TRANSPOSE else 2, keep_dims=True)
    amax = bits.to(tl.float32, bitcast=True)
    if scale_ptr.dtype.element_ty == tl.uint8:
        scale, inverse = _exponent_and_inverse(amax, FP8_MAX)
    else:
        scale, inverse = _scale_and_inverse(amax, FP8_MAX, POWER_OF_TWO)
    n_lines, n_steps = tl.cdiv(n_lines, LINES), tl.cdiv(n_terms, TERMS)
    lines, steps = tl.cast(lines, tl.int64), tl.cast(steps, tl.int64)
    at = steps * n_lines + lines if BY_STEPS else lines * n_steps + steps
    tl.store(scale_ptr + at, scale, mask=(lines < n_lines) & (steps < n_steps))
    scaled = tl.reshape(blocks * inverse, (ROWS, COLUMNS))
    _store_data(scaled, data_ptr, rows, columns, n_rows, n_columns, TRUNCATES, TRANSPOSE)
