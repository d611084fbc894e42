"""Triton kernels for grouped matmuls. `experts_reference` has the same arithmetic in torch.

Every operand is contiguous, and its rows run along K. RUN is how much of K one fast accumulation
may cover: 0 for none, and -1 for all of it. With FLATTEN, the loads for a program's next tile start
while TMA stores the current one.
"""

import triton
import triton.language as tl

from fp8_compile.lowerings.common.cast_kernels import _decode
from fp8_compile.lowerings.common.dot_kernels import _in_bands, _precise_dot, _read, _reader
from fp8_compile.lowerings.experts.quantize_kernels import _locate_tile, _tiles_used


@triton.jit
def _step(
    reader: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    n_rows: tl.tensor,
    k: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    K: tl.constexpr,
    TMA: tl.constexpr,
):
    """An operand's K columns from `k`. With TILE, it is a stack of matrices of so many columns."""
    if TILE > 0:
        above = k // TILE * n_rows
        part = _read(reader, above + row, above + end, k % TILE, TILE, ROWS, K, TMA)
    else:
        part = _read(reader, row, end, k, width, ROWS, K, TMA)
    return part


@triton.jit
def _product(
    left: tl.tensor,
    left_scale_ptr: tl.tensor,
    m: tl.tensor,
    m_end: tl.tensor,
    left_rows: tl.tensor,
    right: tl.tensor,
    right_scale_ptr: tl.tensor,
    n: tl.tensor,
    n_end: tl.tensor,
    right_rows: tl.tensor,
    first: tl.tensor,
    k_size: tl.tensor,
    run: tl.tensor,
    TILE: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
):
    """The scaled product of `k_size` columns from `first`. With BLOCK_ROWS, a step is a block.

    `run` is the fast accumulator of a sum in runs, and is zeros when it is given and returned. If
    it were cleared here too, Triton would wait for every dot of a flattened loop.
    """
    rows, columns = m + tl.arange(0, M), n + tl.arange(0, N)
    total = tl.zeros((M, N), tl.float32)
    steps = tl.cast((k_size + K - 1) // K, tl.int32)
    if TMA:
        # Without this, flattening would copy the outer loop for the case of an empty sum.
        tl.assume(steps > 0)
    for step in tl.range(steps, num_stages=STAGES):
        k = first + step * K
        a = _step(left, m, m_end, left_rows, k, k_size, TILE, M, K, TMA)
        b = _step(right, n, n_end, right_rows, k, k_size, TILE, N, K, TMA)
        if BLOCK_ROWS > 0:
            block = tl.cast(k // K, tl.int64)
            scale = tl.load(left_scale_ptr + block * left_rows + rows, rows < m_end, 0.0)
            step_ptr = right_scale_ptr + block * right_rows
            if BLOCK_ROWS == N:
                total += tl.dot(a, b.T) * (scale * tl.load(step_ptr + n))[:, None]
            else:
                other = tl.load(step_ptr + columns, columns < n_end, 0.0)
                total += tl.dot(a, b.T) * (scale[:, None] * other[None, :])
        elif RUN == 0:
            total = _precise_dot(a, b.T, total)
        elif RUN > 0:
            run = tl.dot(a, b.T, run)
            # Triton waits for the dot only in the first branch that reads it, so no other may.
            if ((step + 1) % (RUN // K) == 0) | (step + 1 == steps):
                total += run
                # These are zeros. Triton would move constant ones out of the branch and its wait.
                run = (run.to(tl.int32, bitcast=True) & (steps >> 31)).to(tl.float32, bitcast=True)
        else:
            total = tl.dot(a, b.T, total)
    if BLOCK_ROWS == 0:
        scale = tl.load(left_scale_ptr + rows, rows < m_end, 0.0)[:, None]
        if right_scale_ptr is not None:
            scale *= tl.load(right_scale_ptr + columns, columns < n_end, 0.0)[None, :]
        total *= scale
    return total, run


@triton.jit
def _writer(
    out_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    FLATTEN: tl.constexpr,
):
    """Return what `_store` takes for a contiguous matrix: a TMA descriptor, or its pointer.

    TMA clips a tile only at its tensor's edges. So the descriptor's matrix `i` is the M rows above
    row `i`, and a short tile is stored from part of the way down one of these.
    """
    if FLATTEN:
        width = tl.cast(n_columns, tl.int32)
        shape, above = [tl.cast(n_rows, tl.int32) + 1, M, width], out_ptr - width * M
        writer = tl.make_tensor_descriptor(above, shape, [width, width, 1], [1, M, N // 2])
    else:
        writer = out_ptr
    return writer


@triton.jit
def _store(
    writer: tl.tensor,
    tile: tl.tensor,
    m: tl.tensor,
    m_end: tl.tensor,
    n: tl.tensor,
    n_columns: tl.tensor,
    FLATTEN: tl.constexpr,
):
    """Store a tile. TMA takes it in halves, which leaves room for the next tile's operands."""
    M: tl.constexpr = tile.shape[0]
    N: tl.constexpr = tile.shape[1]
    if FLATTEN:
        end = tl.minimum(m + M, m_end).to(tl.int32)
        top = (m - end + M).to(tl.int32)
        halves = tl.reshape(tile.to(writer.dtype), (M, 2, N // 2))
        first, second = tl.split(tl.permute(halves, (0, 2, 1)))
        writer.store([end, top, n], tl.reshape(first, (1, M, N // 2)))
        writer.store([end, top, n + N // 2], tl.reshape(second, (1, M, N // 2)))
    else:
        rows, columns = m + tl.arange(0, M)[:, None], n + tl.arange(0, N)[None, :]
        addresses = writer + rows.to(tl.int64) * n_columns + columns
        tl.store(addresses, tile, (rows < m_end) & (columns < n_columns))


@triton.jit
def _zero_unplanned_rows(
    out_ptr: tl.tensor, starts_ptr: tl.tensor, n_groups: tl.tensor, n_rows: tl.tensor, n: tl.tensor
):
    if starts_ptr is not None:
        first = tl.load(starts_ptr + 2 * n_groups + 1)
        for row in range(first + tl.program_id(0), n_rows, tl.num_programs(0)):
            for column in range(0, n, 2048):
                columns = column + tl.arange(0, 2048)
                tl.store(out_ptr + tl.cast(row, tl.int64) * n + columns, 0.0, columns < n)


@triton.jit
def fp8_grouped_mm(
    left_ptr: tl.tensor,
    left_scale_ptr: tl.tensor,
    right_ptr: tl.tensor,
    right_scale_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_groups: tl.tensor,
    group_rows: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    k_size: tl.tensor,
    RUN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
    FLATTEN: tl.constexpr,
):
    """Multiply each tile of left's rows by its group's matrix in right. Programs are persistent."""
    width, right_rows = k_size // 16 * 16, n_groups * n_columns
    left = _reader(left_ptr, n_rows, width, M, K, TMA)
    right = _reader(right_ptr, right_rows, width, N, K, TMA)
    out = _writer(out_ptr, n_rows, n_columns, M, N, FLATTEN)
    down, across = _tiles_used(starts_ptr, n_groups, group_rows, M), (n_columns + N - 1) // N
    run = tl.zeros((M, N), tl.float32)
    for tile in tl.range(
        tl.program_id(0),
        down * across,
        tl.num_programs(0),
        num_stages=STAGES if FLATTEN else 1,
        flatten=FLATTEN,
    ):
        tile_m, tile_n = _in_bands(tile, down, across, 8)
        group, start, end = _locate_tile(tile_m, tiles_ptr, group_rows, M)
        own = group * n_columns
        product, run = _product(
            left, left_scale_ptr, start, end, n_rows,
            right, right_scale_ptr, own + tile_n * N, own + n_columns, right_rows,
            0, width, run, 0, RUN, BLOCK_ROWS, M, N, K, STAGES, TMA,
        )  # fmt: skip
        _store(out, product, start, end, tile_n * N, n_columns, FLATTEN)
    _zero_unplanned_rows(out_ptr, starts_ptr, n_groups, n_rows, n_columns)


@triton.jit
def fp8_few_row_grouped_mm(
    left_ptr: tl.tensor,
    left_scale_ptr: tl.tensor,
    right_ptr: tl.tensor,
    right_scale_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_groups: tl.tensor,
    group_rows: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    k_size: tl.tensor,
    RUN: tl.constexpr,
    BY_BLOCKS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
):
    """`fp8_grouped_mm` where reading the weights is the cost, with a program for each tile.

    With no `left_scale_ptr`, left is in high precision and right is decoded in registers. With
    `tiles_ptr` and no `starts_ptr`, each row is a tile, and `tiles_ptr` has its group. With
    BY_BLOCKS, each step of K columns has scales of its own.
    """
    across = (n_columns + N - 1) // N
    tile, column = (tl.program_id(0) // across).to(tl.int32), tl.program_id(0) % across * N
    if tiles_ptr is not None and starts_ptr is None:
        used = n_rows
    else:
        used = _tiles_used(starts_ptr, n_groups, group_rows, M)
    if tile < used:
        if tiles_ptr is not None and starts_ptr is None:
            group, start, end = tl.load(tiles_ptr + tile), tile, tile + 1
        else:
            group, start, end = _locate_tile(tile, tiles_ptr, group_rows, M)
        own, own_end = group * n_columns + column, (group + 1) * n_columns
        width = (k_size + 15) // 16 * 16
        # The weight is the dot's left operand, since x has fewer rows than that operand's minimum.
        acc, total = tl.zeros((N, M), tl.float32), tl.zeros((N, M), tl.float32)
        rows, columns = start + tl.arange(0, M)[None, :], column + tl.arange(0, N)[:, None]
        for k in tl.range(0, k_size, K, num_stages=STAGES):
            w = _read(right_ptr, own, own_end, k, width, N, K, False)
            x = _read(left_ptr, start, end, k, k_size, M, K, False)
            if left_scale_ptr is None:
                acc = tl.dot(_decode(w, x.dtype), x.T, acc, input_precision="ieee")
            elif BY_BLOCKS:
                block = tl.cast(k // K, tl.int64)
                step_ptr = right_scale_ptr + (block * n_groups + group) * n_columns
                w_scale = tl.load(step_ptr + columns, columns < n_columns, 0.0)
                x_scale = tl.load(left_scale_ptr + block * n_rows + rows, rows < end, 0.0)
                acc += tl.dot(w, x.T) * (w_scale * x_scale)
            elif RUN == 0:
                acc = _precise_dot(w, x.T, acc)
            else:
                acc = tl.dot(w, x.T, acc)
                if RUN > 0 and k % RUN + K >= RUN:
                    total += acc
                    acc = tl.zeros_like(acc)
        if RUN > 0:
            acc += total
        scale = 1.0
        if right_scale_ptr is not None and not BY_BLOCKS:
            scale = tl.load(right_scale_ptr + group * n_columns + columns, columns < n_columns, 0.0)
        if left_scale_ptr is not None and not BY_BLOCKS:
            scale *= tl.load(left_scale_ptr + rows, rows < end, 0.0)
        tl.store(
            out_ptr + rows.to(tl.int64) * n_columns + columns,
            (acc * scale).to(out_ptr.dtype.element_ty),
            (rows < end) & (columns < n_columns),
        )
    _zero_unplanned_rows(out_ptr, starts_ptr, n_groups, n_rows, n_columns)


@triton.jit
def fp8_list_groups(
    starts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    n_groups: tl.tensor,
    MOST_TILES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Three programs list the empty groups, those of up to MOST_TILES tiles, and the longer ones.

    A list is its length, and then each group with its first tile and its count of tiles.
    """
    list_ptr, length = lists_ptr + tl.program_id(0) * (1 + 3 * n_groups), 0
    for some in range(0, n_groups, BLOCK):
        groups = some + tl.arange(0, BLOCK)
        first = tl.load(starts_ptr + 2 * groups, groups < n_groups, 0)
        count = tl.load(starts_ptr + 2 * groups + 2, groups < n_groups, 0) - first
        kind = tl.where(count <= 0, 0, tl.where(count <= MOST_TILES, 1, 2))
        is_listed = (groups < n_groups) & (kind == tl.program_id(0))
        entry = list_ptr + 3 * (length + tl.cumsum(is_listed.to(tl.int32), 0)) - 2
        tl.store(entry, groups, is_listed)
        tl.store(entry + 1, first, is_listed)
        tl.store(entry + 2, count, is_listed)
        length += tl.sum(is_listed.to(tl.int32))
    tl.store(list_ptr, length)


@triton.jit
def fp8_grouped_sum_mm(
    left_ptr: tl.tensor,
    left_scale_ptr: tl.tensor,
    right_ptr: tl.tensor,
    right_scale_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_groups: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    n_tiles: tl.tensor,
    LIST: tl.constexpr,
    ZEROS: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    TILE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
    FLATTEN: tl.constexpr,
):
    """`left @ right.T` over the tiles of each group in one of `fp8_list_groups`' lists.

    With ZEROS, it also writes the empty groups' zeros. Programs are persistent.
    """
    left = _reader(left_ptr, n_tiles * n_rows, TILE, M, K, TMA)
    right = _reader(right_ptr, n_tiles * n_columns, TILE, N, K, TMA)
    out = _writer(out_ptr, n_groups * n_rows, n_columns, M, N, FLATTEN)
    down, across = (n_rows + M - 1) // M, (n_columns + N - 1) // N
    each, list_ptr = tl.cast(down * across, tl.int32), lists_ptr + LIST * (1 + 3 * n_groups)
    run = tl.zeros((M, N), tl.float32)
    for tile in tl.range(
        tl.program_id(0),
        tl.load(list_ptr) * each,
        tl.num_programs(0),
        num_stages=STAGES if FLATTEN else 1,
        flatten=FLATTEN,
    ):
        entry = list_ptr + 1 + tile // each * 3
        group, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        tile_m, tile_n = _in_bands(tile % each, down, across, 8)
        m, n, own = tile_m * M, tile_n * N, group if BLOCK_ROWS == 0 else 0
        scale_ptr = None if right_scale_ptr is None else right_scale_ptr + own * n_columns
        product, run = _product(
            left, left_scale_ptr + own * n_rows, m, n_rows, n_rows,
            right, scale_ptr, n, n_columns, n_columns,
            first * TILE, count * TILE, run, TILE, RUN, BLOCK_ROWS, M, N, K, STAGES, TMA,
        )  # fmt: skip
        _store(out, product, group * n_rows + m, (group + 1) * n_rows, n, n_columns, FLATTEN)
    if ZEROS:
        size = tl.cast(n_rows, tl.int64) * n_columns
        for index in range(tl.load(lists_ptr)):
            empty_ptr = out_ptr + tl.load(lists_ptr + 1 + 3 * index) * size
            for start in range(tl.program_id(0) * 4096, size, tl.num_programs(0) * 4096):
                elements = start + tl.arange(0, 4096)
                tl.store(empty_ptr + elements, 0.0, elements < size)
