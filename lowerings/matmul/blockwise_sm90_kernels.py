"""The block-scaled matmul for Hopper. `linear_reference.scaled_mm` has the same arithmetic.

cuBLAS runs a blockwise grad_weight at half the speed of a rowwise one, and plain Triton is slower
still, so this kernel is in Gluon. Each 128 products along K are summed apart, then scaled and added
in float32, and Triton leaves the tensor cores idle meanwhile. Here two groups of warps each own
half of a tile, so one multiplies while the other scales. A third group loads the operands.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fp8_compile.lowerings.common.dot_kernels import _in_bands

# A tile is 2 * HALF by WIDTH, and a step takes DEPTH of K. One instruction multiplies WAVE rows.
HALF = gl.constexpr(128)
WIDTH = gl.constexpr(128)
DEPTH = gl.constexpr(128)
WAVE = gl.constexpr(64)


@gluon.jit
def _corner(tile, M, N, BAND: gl.constexpr):
    m, n = _in_bands(tile, gl.cdiv(M, 2 * HALF), gl.cdiv(N, WIDTH), BAND)
    return m * 2 * HALF, n * WIDTH


@gluon.jit
def _load(sources, stages, M, N, K, PER_ROW: gl.constexpr, BAND: gl.constexpr):
    left, left_scale, right, right_scale = sources
    a, a_scale, b, b_scale, full, free = stages
    STAGES: gl.constexpr = b.shape[0]
    BYTES: gl.constexpr = (2 * HALF + WIDTH) * DEPTH + 4 * (2 * HALF + PER_ROW * WIDTH)
    stage, phase = 0, 1
    for tile in range(
        gl.program_id(0), gl.cdiv(M, 2 * HALF) * gl.cdiv(N, WIDTH), gl.num_programs(0)
    ):
        m, n = _corner(tile, M, N, BAND)
        for step in range(gl.cdiv(K, DEPTH)):
            mbarrier.wait(free.index(stage), phase)
            done = full.index(stage)
            mbarrier.expect(done, BYTES)
            tma.async_copy_global_to_shared(left, [m, step * DEPTH], done, a.index(stage))
            tma.async_copy_global_to_shared(right, [n, step * DEPTH], done, b.index(stage))
            tma.async_copy_global_to_shared(left_scale, [step * M + m], done, a_scale.index(stage))
            if PER_ROW:
                tma.async_copy_global_to_shared(
                    right_scale, [step * N + n], done, b_scale.index(stage)
                )
            stage, phase = _advance(stage, phase, STAGES)


@gluon.jit
def _advance(stage, phase, STAGES: gl.constexpr):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _wave(acc, stages, stage, right_scale, FIRST: gl.constexpr, PER_ROW: gl.constexpr):
    a, a_scale, b, b_scale, _, free = stages
    LAYOUT: gl.constexpr = acc.type.layout
    product = hopper.warpgroup_mma(
        a.index(stage).slice(FIRST, WAVE), b.index(stage).permute((1, 0)), gl.zeros_like(acc),
        use_acc=False, is_async=True,
    )  # fmt: skip
    rows = a_scale.index(stage).slice(FIRST, WAVE).load(gl.SliceLayout(1, LAYOUT))
    if PER_ROW and FIRST % HALF == 0:
        right_scale = b_scale.index(stage).load(gl.SliceLayout(0, LAYOUT))
    product = hopper.warpgroup_mma_wait(0, deps=(product,))
    if FIRST % HALF == WAVE:
        mbarrier.arrive(free.index(stage))
    if PER_ROW:
        product *= right_scale[None, :]
    else:
        rows *= right_scale
    # This is marked impure, or the compiler would move it below the next multiplication.
    operands = [product, rows[:, None], acc]
    acc = gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, is_pure=False, pack=1
    )
    return acc, right_scale


@gluon.jit
def _store(acc, out, buffer, bias_ptr, m, n, N):
    if bias_ptr is not None:
        columns = n + gl.arange(0, WIDTH, gl.SliceLayout(0, acc.type.layout))
        acc += gl.load(bias_ptr + columns, columns < N, 0.0).to(gl.float32)[None, :]
    acc = acc.to(out.dtype)
    # The stages leave enough shared memory to store only half of the columns at a time.
    parts = gl.split(gl.permute(gl.reshape(acc, (WAVE, 2, WIDTH // 2)), (0, 2, 1)))
    for part in gl.static_range(len(parts)):
        tma.store_wait(0)
        buffer.store(parts[part])
        hopper.fence_async_shared()
        tma.async_copy_shared_to_global(out, [m, n + part * buffer.shape[1]], buffer)


@gluon.jit
def _multiply(
    stages,
    right_scale,
    bias_ptr,
    out,
    buffer,
    M,
    N,
    K,
    FIRST: gl.constexpr,
    PER_ROW: gl.constexpr,
    BAND: gl.constexpr,
):
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 32])
    full, steps = stages[4], gl.cdiv(K, DEPTH)
    stage, phase = 0, 0
    for tile in range(
        gl.program_id(0), gl.cdiv(M, 2 * HALF) * gl.cdiv(N, WIDTH), gl.num_programs(0)
    ):
        m, n = _corner(tile, M, N, BAND)
        upper = gl.zeros((WAVE, WIDTH), gl.float32, LAYOUT)
        lower = gl.zeros((WAVE, WIDTH), gl.float32, LAYOUT)
        following = 1.0 if PER_ROW else gl.load(right_scale + n // WIDTH * steps)
        for step in range(steps):
            block_scale = following
            if not PER_ROW:
                following = gl.load(
                    right_scale + n // WIDTH * steps + gl.minimum(step + 1, steps - 1)
                )
            mbarrier.wait(full.index(stage), phase)
            upper, scale = _wave(upper, stages, stage, block_scale, FIRST, PER_ROW)
            # This returns at once. It keeps the assembler from starting the second product before
            # the first is added, for which there are no registers.
            mbarrier.wait(full.index(stage), phase)
            lower, _ = _wave(lower, stages, stage, scale, FIRST + WAVE, PER_ROW)
            stage, phase = _advance(stage, phase, full.shape[0])
        _store(upper, out, buffer, bias_ptr, m + FIRST, n, N)
        _store(lower, out, buffer, bias_ptr, m + FIRST + WAVE, n, N)
    tma.store_wait(0)


@gluon.jit
def _allocate(source, COUNT: gl.constexpr):
    shape: gl.constexpr = [COUNT] + source.block_shape  # noqa: RUF005
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def _barriers(STAGES: gl.constexpr):
    """For each stage, one that the loader fills, and one that both groups of warps free."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(free.index(stage), count=2)
    hopper.fence_async_shared()
    return full, free


@gluon.jit
def fp8_hopper_block_mm(
    left,
    left_scale,
    right,
    right_scale,
    bias_ptr,
    out,
    M,
    N,
    K,
    PER_ROW: gl.constexpr,
    STAGES: gl.constexpr,
    BAND: gl.constexpr,
):
    a, b, a_scale = _allocate(left, STAGES), _allocate(right, STAGES), _allocate(left_scale, STAGES)
    b_scale = _allocate(right_scale, STAGES) if PER_ROW else a_scale
    full, free = _barriers(STAGES)
    stages = a, a_scale, b, b_scale, full, free
    first = gl.allocate_shared_memory(out.dtype, out.block_shape, out.layout)
    second = gl.allocate_shared_memory(out.dtype, out.block_shape, out.layout)
    gl.warp_specialize(
        [
            (
                _multiply,
                (stages, right_scale, bias_ptr, out, first, M, N, K, 0 * HALF, PER_ROW, BAND),
            ),
            (
                _multiply,
                (stages, right_scale, bias_ptr, out, second, M, N, K, HALF, PER_ROW, BAND),
            ),
            (_load, ((left, left_scale, right, right_scale), stages, M, N, K, PER_ROW, BAND)),
        ],
        [4, 1],
        [240, 24],
    )
