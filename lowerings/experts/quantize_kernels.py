"""Triton kernels that plan and quantize groups. `experts_reference` has the same arithmetic.

With no `tiles_ptr`, `x` is a stack whose matrices have `group_rows` rows each. Rows are numbered
through the whole stack, and `gap` is what a step to the next matrix adds to their stride.
"""

import triton
import triton.language as tl

from fp8_compile.lowerings.common.cast_kernels import _to_fp8
from fp8_compile.lowerings.common.dot_kernels import _in_bands
from fp8_compile.lowerings.common.tile_kernels import (
    _load_tile,
    _magnitude_bits,
    _raise_amax,
    _scale_and_inverse,
    _store_data,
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
def _size_bits(x: tl.tensor, factor: tl.tensor):
    """The magnitude of a product, as unsigned bits. Only a NaN may keep its sign, and stays on top.

    A multiplication takes its operands' magnitudes for nothing, unlike `_magnitude_bits`.
    """
    return (tl.abs(x) * tl.abs(factor)).to(tl.uint32, bitcast=True)


@triton.jit
def _largest(bits: tl.tensor, AXIS: tl.constexpr):
    """The largest of `_size_bits`, in the form that `_magnitude_bits` gives."""
    return _magnitude_bits(tl.max(bits, AXIS))


@triton.jit
def _store_part(
    scaled: tl.tensor,
    data_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    end: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    TRUNCATES: tl.constexpr,
):
    """Store a tile of `width` columns of a plain copy, whose rows are `pitch` apart."""
    tl.store(
        data_ptr + rows.to(tl.int64)[:, None] * pitch + columns[None, :],
        _to_fp8(scaled, data_ptr.dtype.element_ty, TRUNCATES),
        (rows < end)[:, None] & (columns < (width + 15) // 16 * 16)[None, :],
    )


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
def fp8_group_cast_blocks(
    x_ptr: tl.tensor,
    plain_factor_ptr: tl.tensor,
    transposed_factor_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    starts_ptr: tl.tensor,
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
    FP8_MAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    TRUNCATES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SIDE: tl.constexpr,
):
    """Write the plain and the transposed copy from one read, less one whose pointers are None."""
    across = (n_columns + SIDE - 1) // SIDE
    tile, first_column = (tl.program_id(0) // across).to(tl.int32), tl.program_id(0) % across * SIDE
    lanes = tl.arange(0, SIDE)
    columns = first_column + lanes
    if tile < _tiles_used(starts_ptr, n_groups, group_rows, SIDE):
        group, start, end = _locate_tile(tile, tiles_ptr, group_rows, SIDE)
        rows, own_ptr = start + lanes, x_ptr + group.to(tl.int64) * gap
        x = _load_tile(own_ptr, rows, columns, end, n_columns, row_stride, column_stride)
        own, is_column = group * n_columns + columns, columns < n_columns

        if row_data_ptr is not None:
            plain = _scaled_blocks(
                _times(x, plain_factor_ptr, own, is_column, 1),
                row_scale_ptr + rows, rows < end, first_column, n_columns, n_rows,
                FP8_MAX, POWER_OF_TWO, BLOCK_ROWS, BLOCK_K, 1,
            )  # fmt: skip
            pitch = (n_columns + 15) // 16 * 16
            _store_part(plain, row_data_ptr, rows, columns, end, n_columns, pitch, TRUNCATES)

        if column_data_ptr is not None:
            if tiles_ptr is None:
                first_k = tile % _tiles_in_group(group_rows, SIDE) * SIDE
                scale_ptr, height, k_size = column_scale_ptr + own, n_groups * n_columns, group_rows
                matrix, ks, length = group, first_k + lanes, group_rows
            else:
                first_k = tile * SIDE
                scale_ptr, height, k_size = column_scale_ptr + columns, n_columns, first_k + SIDE
                matrix, ks, length = tile, lanes, SIDE
            turned = _scaled_blocks(
                _times(x, transposed_factor_ptr, rows, rows < end, 0),
                scale_ptr, is_column, first_k, k_size, height,
                FP8_MAX, POWER_OF_TWO, BLOCK_ROWS, BLOCK_K, 0,
            )  # fmt: skip
            data_ptr = column_data_ptr + matrix.to(tl.int64) * n_columns * (
                (length + 15) // 16 * 16
            )
            _store_data(turned, data_ptr, ks, columns, length, n_columns, TRUNCATES, True)
    elif column_data_ptr is not None:
        # A tile that no group needs is padding, and padding is zeros.
        spare = (tile.to(tl.int64) * n_columns + columns)[:, None] * SIDE + lanes[None, :]
        tl.store(column_data_ptr + spare, 0.0, (columns < n_columns)[:, None])


@triton.jit
def fp8_gather_groups(
    data_ptr: tl.tensor,
    picks_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    plain_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    n_groups: tl.tensor,
    n_tiles: tl.tensor,
    n_columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BAND: tl.constexpr,
):
    """Copy the picked rows' bytes to both copies, less one whose pointer is None."""
    across, pitch = (n_columns + COLUMNS - 1) // COLUMNS, (n_columns + 15) // 16 * 16
    column, tile = _in_bands(tl.program_id(0), across, n_tiles, BAND)
    _, start, end = _locate_tile(tile, tiles_ptr, 0, ROWS)
    # The entries of a tile that no group needs are not written. It is padding, and so zeros.
    end = tl.where(tile < _tiles_used(starts_ptr, n_groups, 0, ROWS), end, start)
    lanes, columns = tl.arange(0, ROWS)[:, None], column * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_row = lanes < end - start
    picks = tl.load(picks_ptr + start + lanes, is_row, -1)
    x = tl.load(
        data_ptr + picks.to(tl.int64) * pitch + columns, (picks >= 0) & (columns < pitch), 0.0
    )
    if plain_ptr is not None:
        rows = start.to(tl.int64) + lanes
        tl.store(plain_ptr + rows * pitch + columns, x, is_row & (columns < pitch))
    if transposed_ptr is not None:
        own = tl.trans(columns)
        place = (tile.to(tl.int64) * n_columns + own) * ROWS + tl.trans(lanes)
        tl.store(transposed_ptr + place, tl.trans(x), own < n_columns)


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
    BY_COLUMNS: tl.constexpr,
):
    """Write a stack's plain copy and its rows' amax in one read. BY_COLUMNS raises theirs too.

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
    if BY_COLUMNS:
        _raise_amax(amax_ptr + group * n_columns + columns, tl.max(largest, 0), columns < n_columns)
