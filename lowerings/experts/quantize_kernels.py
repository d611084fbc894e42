"""Triton kernels that plan and quantize groups. `experts_reference` has the same arithmetic.

With no `tiles_ptr`, `x` is a stack whose matrices have `group_rows` rows each. Rows are numbered
through the whole stack, and `gap` is what a step to the next matrix adds to their stride.

Without BY_COLUMNS, the transposed copy has the plain one's bytes, and without BY_ROWS the reverse.
"""

import triton
import triton.language as tl

from fp8_compile.lowerings.common.cast_kernels import _to_fp8
from fp8_compile.lowerings.common.tile_kernels import (
    _load_tile,
    _magnitude_bits,
    _raise_amax,
    _scale_and_inverse,
)


@triton.jit
def _group_bounds(ends_ptr: tl.tensor, groups: tl.tensor, mask: tl.tensor, n_rows: tl.tensor):
    """The rows at which groups start and end, clamped so that bad offsets stay in bounds."""
    start = tl.load(ends_ptr + groups - 1, mask & (groups > 0), 0)
    start = tl.minimum(tl.maximum(start, 0), n_rows)
    end = tl.minimum(tl.maximum(tl.load(ends_ptr + groups, mask, 0), start), n_rows)
    return start.to(tl.int32), end.to(tl.int32)


@triton.jit
def fp8_plan_groups(
    ends_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_tiles: tl.tensor,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Write the plan of `experts_reference.plan_groups`, with one program for each group."""
    group, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for other in range(0, group, BLOCK):
        starts, ends = _group_bounds(ends_ptr, other + lanes, other + lanes < group, n_rows)
        earlier += tl.cdiv(ends - starts, HEIGHT)
    start, end = _group_bounds(ends_ptr, group, group >= 0, n_rows)
    first = tl.minimum(tl.sum(earlier), n_tiles).to(tl.int32)
    last = tl.minimum(first + tl.cdiv(end - start, HEIGHT), n_tiles).to(tl.int32)
    for tile in range(first, last, BLOCK):
        entry, mask = tiles_ptr + 3 * (tile + lanes), tile + lanes < last
        rows = start + (tile + lanes - first) * HEIGHT
        tl.store(entry, group, mask)
        tl.store(entry + 1, rows, mask)
        tl.store(entry + 2, tl.minimum(rows + HEIGHT, end), mask)
    tl.store(starts_ptr + tl.arange(0, 2), 0, group == 0)
    tl.store(starts_ptr + 2 * group + 2, last)
    tl.store(starts_ptr + 2 * group + 3, end)


@triton.jit
def _tiles_in_group(group_rows: tl.tensor, HEIGHT: tl.constexpr):
    return tl.maximum((group_rows + HEIGHT - 1) // HEIGHT, 1).to(tl.int32)


@triton.jit
def _tiles_used(
    starts_ptr: tl.tensor, n_groups: tl.tensor, group_rows: tl.tensor, HEIGHT: tl.constexpr
):
    if starts_ptr is None:
        used = (n_groups * _tiles_in_group(group_rows, HEIGHT)).to(tl.int32)
    else:
        used = tl.load(starts_ptr + 2 * n_groups)
    return used


@triton.jit
def _locate_tile(
    tile: tl.tensor, tiles_ptr: tl.tensor, group_rows: tl.tensor, HEIGHT: tl.constexpr
):
    """A tile's group, first row and end row."""
    if tiles_ptr is None:
        down = _tiles_in_group(group_rows, HEIGHT)
        group = tile // down
        start = (group * group_rows + tile % down * HEIGHT).to(tl.int32)
        end = tl.minimum(start + HEIGHT, (group + 1) * group_rows).to(tl.int32)
    else:
        group = tl.load(tiles_ptr + 3 * tile)
        start = tl.load(tiles_ptr + 3 * tile + 1)
        end = tl.load(tiles_ptr + 3 * tile + 2)
    return group, start, end


@triton.jit
def _times(x: tl.tensor, factor_ptr: tl.tensor, at: tl.tensor, mask: tl.tensor, AXIS: tl.constexpr):
    """Multiply `x` by its factors, if it has any. AXIS is the tile's axis that runs along K."""
    if factor_ptr is not None:
        x *= tl.expand_dims(tl.load(factor_ptr + at, mask, 0.0), 1 - AXIS)
    return x


@triton.jit
def fp8_group_amax(
    x_ptr: tl.tensor,
    plain_factor_ptr: tl.tensor,
    transposed_factor_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    n_groups: tl.tensor,
    group_rows: tl.tensor,
    n_columns: tl.tensor,
    gap: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    TENSORWISE: tl.constexpr,
    BY_ROWS: tl.constexpr,
    BY_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Raise `amax`, which starts as zeros. Like `fp8_amax`, it goes backwards to hit L2."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    across = (n_columns + COLUMNS - 1) // COLUMNS
    tile = (program // across).to(tl.int32)
    if tile < _tiles_used(starts_ptr, n_groups, group_rows, ROWS):
        group, start, end = _locate_tile(tile, tiles_ptr, group_rows, ROWS)
        rows = start + tl.arange(0, ROWS)
        columns = program % across * COLUMNS + tl.arange(0, COLUMNS)
        own_ptr = x_ptr + group.to(tl.int64) * gap
        x = _load_tile(own_ptr, rows, columns, end, n_columns, row_stride, column_stride)
        own, is_column = group * n_columns + columns, columns < n_columns
        if TENSORWISE:
            _raise_amax(amax_ptr + group, tl.max(tl.max(_magnitude_bits(x), 1), 0), start < end)
        else:
            if BY_ROWS:
                bits = _magnitude_bits(_times(x, plain_factor_ptr, own, is_column, 1))
                _raise_amax(amax_ptr + n_groups * n_columns + rows, tl.max(bits, 1), rows < end)
            if BY_COLUMNS:
                bits = _magnitude_bits(_times(x, transposed_factor_ptr, rows, rows < end, 0))
                _raise_amax(amax_ptr + own, tl.max(bits, 0), is_column)


@triton.jit
def _scaled_rows(
    x: tl.tensor,
    amax_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    mask: tl.tensor,
    is_first: tl.tensor,
    FP8_MAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    AXIS: tl.constexpr,
):
    """Divide each row of a copy by its scale, which its first tile stores. K is along AXIS."""
    scale, inverse = _scale_and_inverse(tl.load(amax_ptr, mask, 0.0), FP8_MAX, POWER_OF_TWO)
    tl.store(scale_ptr, scale, mask & is_first)
    return x * tl.expand_dims(inverse, AXIS)


@triton.jit
def _scaled_columns(
    x: tl.tensor,
    amax_ptr: tl.tensor,
    mask: tl.tensor,
    FP8_MAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    AXIS: tl.constexpr,
):
    """Divide each column of a copy by the other copy's scale for it. K is along AXIS."""
    _, inverse = _scale_and_inverse(tl.load(amax_ptr, mask, 0.0), FP8_MAX, POWER_OF_TWO)
    return x * tl.expand_dims(inverse, 1 - AXIS)


@triton.jit
def _scaled_blocks(
    x: tl.tensor,
    scale_ptr: tl.tensor,
    mask: tl.tensor,
    first_k: tl.tensor,
    k_size: tl.tensor,
    height: tl.tensor,
    FP8_MAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    AXIS: tl.constexpr,
):
    """Divide a square tile by the scales of its blocks, and store those. K is along AXIS."""
    SIDE: tl.constexpr = x.shape[0]
    STEPS: tl.constexpr = SIDE // BLOCK_K
    if AXIS == 1:
        blocks = tl.reshape(x, (SIDE, STEPS, BLOCK_K))
    else:
        blocks = tl.reshape(x, (STEPS, BLOCK_K, SIDE))
    bits = tl.max(_magnitude_bits(blocks), AXIS + 1)
    if BLOCK_ROWS > 1:
        bits = tl.broadcast_to(tl.max(bits, 1 - AXIS, keep_dims=True), bits.shape)
    scale, inverse = _scale_and_inverse(bits.to(tl.float32, bitcast=True), FP8_MAX, POWER_OF_TWO)
    steps = tl.expand_dims(first_k // BLOCK_K + tl.arange(0, STEPS), 1 - AXIS)
    is_inside = tl.expand_dims(mask, AXIS) & (steps * BLOCK_K < k_size)
    tl.store(tl.expand_dims(scale_ptr, AXIS) + steps.to(tl.int64) * height, scale, is_inside)
    return tl.reshape(blocks * tl.expand_dims(inverse, AXIS + 1), (SIDE, SIDE))


@triton.jit
def fp8_group_cast(
    x_ptr: tl.tensor,
    plain_factor_ptr: tl.tensor,
    transposed_factor_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    row_data_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    column_data_ptr: tl.tensor,
    column_scale_ptr: tl.tensor,
    n_groups: tl.tensor,
    group_rows: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    gap: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    transposed_k: tl.tensor,
    FP8_MAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    TRUNCATES: tl.constexpr,
    TENSORWISE: tl.constexpr,
    BY_ROWS: tl.constexpr,
    BY_COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Write the plain and the transposed copy from one read, or skip one whose pointers are None.

    With no `amax_ptr`, scales cover blocks. `transposed_k` is the transposed copy's width.
    """
    across = (n_columns + COLUMNS - 1) // COLUMNS
    tile = (tl.program_id(0) // across).to(tl.int32)
    if tile < _tiles_used(starts_ptr, n_groups, group_rows, ROWS):
        group, start, end = _locate_tile(tile, tiles_ptr, group_rows, ROWS)
        first_column = tl.program_id(0) % across * COLUMNS
        rows, columns = start + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
        own_ptr = x_ptr + group.to(tl.int64) * gap
        x = _load_tile(own_ptr, rows, columns, end, n_columns, row_stride, column_stride)
        own, is_column = group * n_columns + columns, columns < n_columns

        if row_data_ptr is not None:
            plain = _times(x, plain_factor_ptr, own, is_column, 1)
            if amax_ptr is None:
                plain = _scaled_blocks(
                    plain, row_scale_ptr + rows, rows < end, first_column, n_columns, n_rows,
                    FP8_MAX, POWER_OF_TWO, BLOCK_ROWS, BLOCK_K, 1,
                )  # fmt: skip
            elif not BY_ROWS:
                plain = _scaled_columns(plain, amax_ptr + own, is_column, FP8_MAX, POWER_OF_TWO, 1)
                tl.store(row_scale_ptr + rows, 1.0, (rows < end) & (first_column == 0))
            else:
                row_amax = group + 0 * rows if TENSORWISE else n_groups * n_columns + rows
                plain = _scaled_rows(
                    plain, amax_ptr + row_amax, row_scale_ptr + rows, rows < end, first_column == 0,
                    FP8_MAX, POWER_OF_TWO, 1,
                )  # fmt: skip
            # `_store_data` does the same, but in this file's kernels it takes more registers.
            padded = (n_columns + 15) // 16 * 16
            tl.store(
                row_data_ptr + rows.to(tl.int64)[:, None] * padded + columns[None, :],
                _to_fp8(plain, row_data_ptr.dtype.element_ty, TRUNCATES),
                (rows < end)[:, None] & (columns < padded)[None, :],
            )

        if column_data_ptr is not None:
            turned = _times(x, transposed_factor_ptr, rows, rows < end, 0)
            if tiles_ptr is None:
                first_k = tile % _tiles_in_group(group_rows, ROWS) * ROWS
                out_rows, height, is_first = own, n_groups * n_columns, first_k == 0
            else:
                first_k = tile * ROWS
                out_rows, height = columns, n_columns
                is_first = tile == tl.load(starts_ptr + 2 * group)
            if amax_ptr is None:
                turned = _scaled_blocks(
                    turned, column_scale_ptr + out_rows, is_column, first_k, transposed_k, height,
                    FP8_MAX, POWER_OF_TWO, BLOCK_ROWS, BLOCK_K, 0,
                )  # fmt: skip
            elif not BY_COLUMNS:
                row_amax_ptr = amax_ptr + n_groups * n_columns + rows
                turned = _scaled_columns(turned, row_amax_ptr, rows < end, FP8_MAX, POWER_OF_TWO, 0)
                tl.store(column_scale_ptr + own, 1.0, is_column & is_first)
            else:
                column_amax = group + 0 * own if TENSORWISE else own
                turned = _scaled_rows(
                    turned, amax_ptr + column_amax, column_scale_ptr + own, is_column, is_first,
                    FP8_MAX, POWER_OF_TWO, 0,
                )  # fmt: skip
            # The same width, in a form from which Triton can tell that wide stores are safe.
            ks, width = first_k + tl.arange(0, ROWS), transposed_k // 16 * 16
            tl.store(
                column_data_ptr + out_rows.to(tl.int64)[:, None] * width + ks[None, :],
                tl.trans(_to_fp8(turned, column_data_ptr.dtype.element_ty, TRUNCATES)),
                is_column[:, None] & (ks < width)[None, :],
            )
    elif column_data_ptr is not None:
        # A tile that no group needs is padding, and padding is zeros.
        spare = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[:, None]
        start_of_row = spare.to(tl.int64) * (transposed_k // 16 * 16)
        place = start_of_row + tile * ROWS + tl.arange(0, ROWS)[None, :]
        tl.store(column_data_ptr + place, 0.0, spare < n_columns)


@triton.jit
def fp8_quantize_stack_rows(
    x_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    n_groups: tl.tensor,
    group_rows: tl.tensor,
    n_columns: tl.tensor,
    gap: tl.tensor,
    row_stride: tl.tensor,
    FP8_MAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    TRUNCATES: tl.constexpr,
    HEIGHT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Write a stack's plain copy and raise all its amaxes, which start as zeros, in one read.

    A program holds ROWS whole rows at a time, and takes HEIGHT in all so that its atomics are few.
    """
    group, start, end = _locate_tile(tl.program_id(0), None, group_rows, HEIGHT)
    own_ptr = x_ptr + group.to(tl.int64) * gap
    columns, padded = tl.arange(0, COLUMNS), (n_columns + 15) // 16 * 16
    largest = tl.zeros((ROWS, COLUMNS), tl.int32)
    for first in tl.range(start, end, ROWS, num_stages=STAGES):
        rows = first + tl.arange(0, ROWS)
        x = _load_tile(own_ptr, rows, columns, end, n_columns, row_stride, 1)
        bits = _magnitude_bits(x)
        largest = tl.maximum(largest, bits)
        amax = tl.max(bits, 1).to(tl.float32, bitcast=True)
        scale, inverse = _scale_and_inverse(amax, FP8_MAX, POWER_OF_TWO)
        tl.store(amax_ptr + n_groups * n_columns + rows, amax, rows < end)
        tl.store(scale_ptr + rows, scale, rows < end)
        tl.store(
            data_ptr + rows.to(tl.int64)[:, None] * padded + columns[None, :],
            _to_fp8(x * inverse[:, None], data_ptr.dtype.element_ty, TRUNCATES),
            (rows < end)[:, None] & (columns < padded)[None, :],
        )
    _raise_amax(amax_ptr + group * n_columns + columns, tl.max(largest, 0), columns < n_columns)
