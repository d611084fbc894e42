"""Triton kernels for the quantize work that Inductor's own code generation does slowly.

They all read a matrix with any strides. `fp8_compile.reference` has the same arithmetic in torch.

Magnitudes are compared as the integers that their float32 bits spell. That order puts NaN above
infinity, so a plain integer maximum carries both, and so does an atomic one.

Inductor copies these functions' source into the code that it generates, so they can name only
`tl` and each other.
"""

import triton
import triton.language as tl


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
def _tile_indices(tile: tl.tensor, n_columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    across = tl.maximum(tl.cdiv(n_columns, COLUMNS), 1)
    rows = tile // across * ROWS + tl.arange(0, ROWS)
    columns = tile % across * COLUMNS + tl.arange(0, COLUMNS)
    return rows, columns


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
def _store_lines(
    x: tl.tensor,
    amax_ptr: tl.tensor,
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    lines: tl.tensor,
    terms: tl.tensor,
    n_lines: tl.tensor,
    n_terms: tl.tensor,
    first_in_line: tl.tensor,
    FP8_MAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    TENSORWISE: tl.constexpr,
    TRANSPOSE: tl.constexpr,
):
    """Quantize a tile into `data[lines, terms]`. With TRANSPOSE the tile is `[terms, lines]`."""
    if TENSORWISE:
        scale, inverse = _scale_and_inverse(tl.load(amax_ptr), FP8_MAX, POWER_OF_TWO)
        tl.store(scale_ptr, scale, mask=tl.program_id(0) == 0)
    else:
        amax = tl.load(amax_ptr + lines, mask=lines < n_lines, other=0.0)
        scale, inverse = _scale_and_inverse(amax, FP8_MAX, POWER_OF_TWO)
        tl.store(scale_ptr + lines, scale, mask=first_in_line & (lines < n_lines))
        inverse = tl.expand_dims(inverse, 0 if TRANSPOSE else 1)
    data = (x * inverse).to(data_ptr.dtype.element_ty)
    if TRANSPOSE:
        data = tl.trans(data)
    padded = tl.cdiv(n_terms, 16) * 16
    offsets = lines.to(tl.int64)[:, None] * padded + terms[None, :]
    tl.store(data_ptr + offsets, data, mask=(lines < n_lines)[:, None] & (terms < padded)[None, :])


@triton.jit
def fp8_amax(
    x_ptr: tl.tensor,
    row_amax_ptr: tl.tensor,
    column_amax_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The amax of each column and, unless its pointer is None, each row. Both start as zeros."""
    # Last tile first: the producer's last writes are still in L2, and what this kernel reads
    # last is what `fp8_cast` reads first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    rows, columns = _tile_indices(tile, n_columns, ROWS, COLUMNS)
    x = _load_tile(x_ptr, rows, columns, n_rows, n_columns, row_stride, column_stride)
    bits = _magnitude_bits(x)
    if row_amax_ptr is not None:
        _raise_amax(row_amax_ptr + rows, tl.max(bits, 1), rows < n_rows)
    _raise_amax(column_amax_ptr + columns, tl.max(bits, 0), columns < n_columns)


@triton.jit
def fp8_cast(
    x_ptr: tl.tensor,
    row_amax_ptr: tl.tensor,
    row_data_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    column_amax_ptr: tl.tensor,
    column_data_ptr: tl.tensor,
    column_scale_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    FP8_MAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    TENSORWISE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The plain and the transposed FP8 copy from one read. None for its pointers leaves one out."""
    tile, across = tl.program_id(0), tl.maximum(tl.cdiv(n_columns, COLUMNS), 1)
    rows, columns = _tile_indices(tile, n_columns, ROWS, COLUMNS)
    x = _load_tile(x_ptr, rows, columns, n_rows, n_columns, row_stride, column_stride)
    if row_data_ptr is not None:
        _store_lines(
            x, row_amax_ptr, row_data_ptr, row_scale_ptr, rows, columns, n_rows, n_columns,
            tile % across == 0, FP8_MAX, POWER_OF_TWO, TENSORWISE, False,
        )  # fmt: skip
    if column_data_ptr is not None:
        _store_lines(
            x, column_amax_ptr, column_data_ptr, column_scale_ptr, columns, rows, n_columns, n_rows,
            tile < across, FP8_MAX, POWER_OF_TWO, TENSORWISE, True,
        )  # fmt: skip


@triton.jit
def fp8_quantize_rows(
    x_ptr: tl.tensor,
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    column_amax_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    FP8_MAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The row-scaled FP8 copy and each column's amax (which starts as zeros), from one read.

    A program holds a whole row at a time, and walks many rows so that its atomics are few.
    """
    columns = tl.arange(0, COLUMNS)
    padded = tl.cdiv(n_columns, 16) * 16
    column_bits = tl.zeros((COLUMNS,), tl.int32)
    for row in tl.range(tl.program_id(0), n_rows, tl.num_programs(0), num_stages=STAGES):
        offsets = tl.cast(row, tl.int64) * row_stride + columns.to(tl.int64) * column_stride
        x = tl.load(x_ptr + offsets, mask=columns < n_columns, other=0.0).to(tl.float32)
        bits = _magnitude_bits(x)
        column_bits = tl.maximum(column_bits, bits)
        amax = tl.max(bits, 0).to(tl.float32, bitcast=True)
        scale, inverse = _scale_and_inverse(amax, FP8_MAX, POWER_OF_TWO)
        tl.store(scale_ptr + row, scale)
        data = (x * inverse).to(data_ptr.dtype.element_ty)
        tl.store(data_ptr + tl.cast(row, tl.int64) * padded + columns, data, mask=columns < padded)
    _raise_amax(column_amax_ptr + columns, column_bits, columns < n_columns)
