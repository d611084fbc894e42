"""The experts' block-scaled matmul for Hopper. `experts_reference.grouped_mm` has its arithmetic.

It works like the one in `matmul.blockwise_sm90_kernels`. A plan's tiles are only HALF rows tall, so
the two groups of warps share the rows and each takes WIDTH of the columns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fp8_compile.lowerings.common.dot_kernels import _in_bands
from fp8_compile.lowerings.experts.quantize_kernels import _locate_tile, _tiles_used
from fp8_compile.lowerings.matmul.blockwise_sm90_kernels import (
    DEPTH,
    HALF,
    WAVE,
    WIDTH,
    _advance,
    _allocate,
    _barriers,
    _store,
    _wave,
)


@gluon.jit
def _place(tile, plan, N):
    """A tile's group, first row, end row and first column."""
    tiles_ptr, group_rows, down = plan
    m, n = _in_bands(tile, down, gl.cdiv(N, 2 * WIDTH), 8)
    group, start, end = _locate_tile(m, tiles_ptr, group_rows, HALF)
    return group, start, end, n * 2 * WIDTH


@gluon.jit
def _load(sources, halves, plan, M, N, K, right_rows):
    left, left_scale_ptr, right, right_scale_ptr = sources
    a, a_scale, _, _, full, free = halves[0]
    LANES: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    stage, phase = 0, 1
    for tile in range(gl.program_id(0), plan[2] * gl.cdiv(N, 2 * WIDTH), gl.num_programs(0)):
        group, start, end, n = _place(tile, plan, N)
        rows = gl.minimum(start + gl.arange(0, HALF, LANES), end - 1)
        row_scales, block_scales = left_scale_ptr, right_scale_ptr + group * N
        for k in range(0, K, DEPTH):
            mbarrier.wait(free.index(stage), phase)
            done = full.index(stage)
            # A group starts at any row, and TMA copies only from a multiple of 16 bytes.
            async_copy.async_copy_global_to_shared(a_scale.index(stage), row_scales + rows)
            for half in gl.static_range(2):
                column = gl.full((WAVE,), gl.minimum(n + half * WIDTH, N - 1), gl.int32, LANES)
                b_scale = halves[half][3].index(stage)
                async_copy.async_copy_global_to_shared(b_scale, block_scales + column)
            async_copy.mbarrier_arrive(done)
            mbarrier.expect(done, (HALF + 2 * WIDTH) * DEPTH)
            tma.async_copy_global_to_shared(left, [start, k], done, a.index(stage))
            for half in gl.static_range(2):
                b = halves[half][2].index(stage)
                tma.async_copy_global_to_shared(right, [group * N + n + half * WIDTH, k], done, b)
            row_scales += M
            block_scales += right_rows
            stage, phase = _advance(stage, phase, full.shape[0])


@gluon.jit
def _store_in_group(acc, outs, buffer, m, end, n, N):
    """TMA would also write the rows past `end`, which are the next group's."""
    out, out_ptr = outs
    if m + WAVE <= end:
        _store(acc, out, buffer, None, m, n, N)
    elif m < end:
        rows = m + gl.arange(0, WAVE, gl.SliceLayout(1, acc.type.layout))[:, None]
        columns = n + gl.arange(0, WIDTH, gl.SliceLayout(0, acc.type.layout))[None, :]
        addresses = out_ptr + rows.to(gl.int64) * N + columns
        gl.store(addresses, acc.to(out.dtype), (rows < end) & (columns < N))


@gluon.jit
def _multiply(stages, outs, buffer, plan, N, K, FIRST: gl.constexpr):
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 32])
    b_scale, full = stages[3], stages[4]
    stage, phase = 0, 0
    for tile in range(gl.program_id(0), plan[2] * gl.cdiv(N, 2 * WIDTH), gl.num_programs(0)):
        _group, start, end, n = _place(tile, plan, N)
        upper = gl.zeros((WAVE, WIDTH), gl.float32, LAYOUT)
        lower = gl.zeros((WAVE, WIDTH), gl.float32, LAYOUT)
        for _k in range(0, K, DEPTH):
            mbarrier.wait(full.index(stage), phase)
            scale = b_scale.index(stage).load(gl.SliceLayout(1, LAYOUT))
            upper, _ = _wave(upper, stages, stage, scale, 0, False)
            # As in the dense kernel, this only keeps the two products apart.
            mbarrier.wait(full.index(stage), phase)
            lower, _ = _wave(lower, stages, stage, scale, WAVE, False)
            stage, phase = _advance(stage, phase, full.shape[0])
        _store_in_group(upper, outs, buffer, start, end, n + FIRST, N)
        _store_in_group(lower, outs, buffer, start + WAVE, end, n + FIRST, N)
    tma.store_wait(0)


@gluon.jit
def _zero_rows(out_ptr, first, M, N):
    for row in range(first + gl.program_id(0), M, gl.num_programs(0)):
        for column in range(0, N, 1024):
            columns = column + gl.arange(0, 1024, gl.BlockedLayout([8], [32], [4], [0]))
            gl.store(out_ptr + row.to(gl.int64) * N + columns, 0.0, columns < N)


@gluon.jit
def _allocate_scales(STAGES: gl.constexpr, COUNT: gl.constexpr):
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.float32, [STAGES, COUNT], layout)


@gluon.jit(do_not_specialize=["n_groups", "group_rows", "M"])
def fp8_hopper_grouped_mm(
    left,
    left_scale_ptr,
    right,
    right_scale_ptr,
    tiles_ptr,
    starts_ptr,
    out,
    out_ptr,
    n_groups,
    group_rows,
    M,
    N,
    K,
    STAGES: gl.constexpr,
):
    if starts_ptr is not None:
        _zero_rows(out_ptr, gl.load(starts_ptr + 2 * n_groups + 1), M, N)
    plan = tiles_ptr, group_rows, _tiles_used(starts_ptr, n_groups, group_rows, HALF)
    a, a_scale = _allocate(left, STAGES), _allocate_scales(STAGES, HALF)
    full, free = _barriers(STAGES)
    # A block's scale is repeated, so that it is read like a wave's row scales.
    halves = (
        (a, a_scale, _allocate(right, STAGES), _allocate_scales(STAGES, WAVE), full, free),
        (a, a_scale, _allocate(right, STAGES), _allocate_scales(STAGES, WAVE), full, free),
    )
    first = gl.allocate_shared_memory(out.dtype, out.block_shape, out.layout)
    second = gl.allocate_shared_memory(out.dtype, out.block_shape, out.layout)
    sources = left, left_scale_ptr, right, right_scale_ptr
    gl.warp_specialize(
        [
            (_multiply, (halves[0], (out, out_ptr), first, plan, N, K, 0 * WIDTH)),
            (_multiply, (halves[1], (out, out_ptr), second, plan, N, K, WIDTH)),
            (_load, (sources, halves, plan, M, N, K, n_groups * N)),
        ],
        [4, 1],
        [232, 40],
    )
