"""Triton kernels for grouped matmuls. `experts_reference` has the same arithmetic in torch.

Every operand is contiguous, and its rows run along K. RUN is how much of K one fast accumulation
may cover: 0 for none, and -1 for all of it. With FLATTEN, the loads for a program's next tile start
while it stores the current one.
"""

import triton
import triton.language as tl

from fp8_compile.lowerings.common.cast_kernels import _decode
from fp8_compile.lowerings.common.dot_kernels import _in_bands, _precise_dot, _read, _reader
from fp8_compile.lowerings.experts.quantize_kernels import _locate_tile, _tiles_used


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
    width: tl.tensor,
    RUN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
):
    """The scaled product of `k_size` columns from `first`. With BLOCK_ROWS, a step is a block."""
    rows, columns = m + tl.arange(0, M), n + tl.arange(0, N)
    total = tl.zeros((M, N), tl.float32)
    if BLOCK_ROWS == 0 and RUN > 0:
        for run in tl.range(0, k_size, RUN, num_stages=1):
            acc = tl.zeros((M, N), tl.float32)
            for k in tl.range(run, tl.minimum(run + RUN, k_size), K, num_stages=STAGES):
                a = _read(left, m, m_end, first + k, width, M, K, TMA)
                b = _read(right, n, n_end, first + k, width, N, K, TMA)
                acc = tl.dot(a, b.T, acc)
            total += acc
    else:
        steps = tl.cast((k_size + K - 1) // K, tl.int32)
        if TMA:
            # Without this, flattening would copy the outer loop for the case of an empty sum.
            tl.assume(steps > 0)
        for step in tl.range(steps, num_stages=STAGES):
            k = step * K
            a = _read(left, m, m_end, first + k, width, M, K, TMA)
            b = _read(right, n, n_end, first + k, width, N, K, TMA)
            if BLOCK_ROWS > 0:
                block = tl.cast((first + k) // K, tl.int64)
                scale = tl.load(left_scale_ptr + block * left_rows + rows, rows < m_end, 0.0)
                step_ptr = right_scale_ptr + block * right_rows
                if BLOCK_ROWS == N:
                    total += tl.dot(a, b.T) * (scale * tl.load(step_ptr + n))[:, None]
                else:
                    other = tl.load(step_ptr + columns, columns < n_end, 0.0)
                    total += tl.dot(a, b.T) * (scale[:, None] * other[None, :])
            elif RUN == 0:
                total = _precise_dot(a, b.T, total)
            else:
                total = tl.dot(a, b.T, total)
    if BLOCK_ROWS == 0:
        left_scale = tl.load(left_scale_ptr + rows, rows < m_end, 0.0)
        right_scale = tl.load(right_scale_ptr + columns, columns < n_end, 0.0)
        total *= left_scale[:, None] * right_scale[None, :]
    return total


@triton.jit
def _store(
    out_ptr: tl.tensor,
    tile: tl.tensor,
    m: tl.tensor,
    m_end: tl.tensor,
    n: tl.tensor,
    n_columns: tl.tensor,
    IN_HALVES: tl.constexpr,
):
    """Store a tile. IN_HALVES leaves enough shared memory for the next tile's operands."""
    M: tl.constexpr = tile.shape[0]
    N: tl.constexpr = tile.shape[1] // 2 if IN_HALVES else tile.shape[1]
    rows, columns = m + tl.arange(0, M)[:, None], n + tl.arange(0, N)[None, :]
    out_ptr += rows.to(tl.int64) * n_columns + columns
    part = tile.to(out_ptr.dtype.element_ty)
    if IN_HALVES:
        part, second = tl.split(tl.permute(tl.reshape(part, (M, 2, N)), (0, 2, 1)))
        tl.store(out_ptr + N, second, (rows < m_end) & (columns + N < n_columns))
    tl.store(out_ptr, part, (rows < m_end) & (columns < n_columns))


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
    down, across = _tiles_used(starts_ptr, n_groups, group_rows, M), (n_columns + N - 1) // N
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
        product = _product(
            left, left_scale_ptr, start, end, n_rows,
            right, right_scale_ptr, own + tile_n * N, own + n_columns, right_rows,
            0, width, width, RUN, BLOCK_ROWS, M, N, K, STAGES, TMA,
        )  # fmt: skip
        _store(out_ptr, product, start, end, tile_n * N, n_columns, FLATTEN)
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
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
):
    """`fp8_grouped_mm` where reading the weights is the cost, with a program for each tile.

    With no `left_scale_ptr`, left is in high precision and right is decoded in registers. With
    `tiles_ptr` and no `starts_ptr`, each row is a tile, and `tiles_ptr` has its group.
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
        for k in tl.range(0, k_size, K, num_stages=STAGES):
            w = _read(right_ptr, own, own_end, k, width, N, K, False)
            x = _read(left_ptr, start, end, k, k_size, M, K, False)
            if left_scale_ptr is None:
                acc = tl.dot(_decode(w, x.dtype), x.T, acc, input_precision="ieee")
            elif RUN == 0:
                acc = _precise_dot(w, x.T, acc)
            else:
                acc = tl.dot(w, x.T, acc)
                if RUN > 0 and k % RUN + K >= RUN:
                    total += acc
                    acc = tl.zeros_like(acc)
        if RUN > 0:
            acc += total
        rows, columns = start + tl.arange(0, M)[None, :], column + tl.arange(0, N)[:, None]
        scale = tl.load(right_scale_ptr + group * n_columns + columns, columns < n_columns, 0.0)
        if left_scale_ptr is not None:
            scale *= tl.load(left_scale_ptr + rows, rows < end, 0.0)
        tl.store(
            out_ptr + rows.to(tl.int64) * n_columns + columns,
            (acc * scale).to(out_ptr.dtype.element_ty),
            (rows < end) & (columns < n_columns),
        )
    _zero_unplanned_rows(out_ptr, starts_ptr, n_groups, n_rows, n_columns)


@triton.jit
def _sum_groups(
    left_ptr: tl.tensor,
    left_scale_ptr: tl.tensor,
    right_ptr: tl.tensor,
    right_scale_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_groups: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    width: tl.tensor,
    ABOVE: tl.constexpr,
    UP_TO: tl.constexpr,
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
    """Compute this program's share of the groups whose K is above ABOVE and at most UP_TO."""
    left = _reader(left_ptr, n_rows, width, M, K, TMA)
    right = _reader(right_ptr, n_columns, width, N, K, TMA)
    down, across = (n_rows + M - 1) // M, (n_columns + N - 1) // N
    tiles, programs = tl.cast(down * across, tl.int32), tl.num_programs(0)
    # Triton flattens no loop that is inside a `for`.
    group, mine = tl.program_id(0) * 0, tl.program_id(0)
    while group < n_groups:
        first = tl.load(starts_ptr + 2 * group) * TILE
        k_size = tl.load(starts_ptr + 2 * group + 2) * TILE - first
        if (k_size > ABOVE) & (k_size <= UP_TO):
            own = group if BLOCK_ROWS == 0 else 0
            for tile in tl.range(
                mine, tiles, programs, num_stages=STAGES if FLATTEN else 1, flatten=FLATTEN
            ):
                tile_m, tile_n = _in_bands(tile, down, across, 8)
                m, n = tile_m * M, tile_n * N
                product = _product(
                    left, left_scale_ptr + own * n_rows, m, n_rows, n_rows,
                    right, right_scale_ptr + own * n_columns, n, n_columns, n_columns,
                    first, k_size, width, RUN, BLOCK_ROWS, M, N, K, STAGES, TMA,
                )  # fmt: skip
                own_ptr = out_ptr + group.to(tl.int64) * n_rows * n_columns
                _store(own_ptr, product, m, n_rows, n, n_columns, FLATTEN)
            # The next group's first tile goes to the program after the one that took the last.
            mine = (mine + programs - tiles % programs) % programs
        group += 1


@triton.jit
def fp8_grouped_sum_mm(
    left_ptr: tl.tensor,
    left_scale_ptr: tl.tensor,
    right_ptr: tl.tensor,
    right_scale_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_groups: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    n_tiles: tl.tensor,
    RUN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    TILE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    FAST_N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    FAST_STAGES: tl.constexpr,
    TMA: tl.constexpr,
    FLATTEN: tl.constexpr,
):
    """`left @ right.T` over each group's columns, or zeros for an empty group.

    A group that fits one RUN needs no second accumulator, which leaves room for a wider tile.
    """
    ANY: tl.constexpr = 2**31 - 1
    if RUN != 0:
        _sum_groups(
            left_ptr, left_scale_ptr, right_ptr, right_scale_ptr, starts_ptr, out_ptr,
            n_groups, n_rows, n_columns, n_tiles * TILE,
            0, ANY if RUN < 0 else RUN, -1, 0, TILE, M, FAST_N, K, FAST_STAGES, TMA, FLATTEN,
        )  # fmt: skip
    if RUN >= 0:
        _sum_groups(
            left_ptr, left_scale_ptr, right_ptr, right_scale_ptr, starts_ptr, out_ptr,
            n_groups, n_rows, n_columns, n_tiles * TILE,
            RUN, ANY, RUN, BLOCK_ROWS, TILE, M, N, K, STAGES, TMA, False,
        )  # fmt: skip
    size = tl.cast(n_rows, tl.int64) * n_columns
    for group in range(n_groups):
        if tl.load(starts_ptr + 2 * group + 2) <= tl.load(starts_ptr + 2 * group):
            for start in range(tl.program_id(0) * 4096, size, tl.num_programs(0) * 4096):
                elements = start + tl.arange(0, 4096)
                tl.store(out_ptr + group * size + elements, 0.0, elements < size)
