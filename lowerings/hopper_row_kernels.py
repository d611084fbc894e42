"""The row-scaled matmul of long sums for Hopper, in Gluon.

The tensor cores drop the bits that lie far below their accumulator, which biases a long sum. So
every RUN steps its upper bits move to a second accumulator, and the exact remainder stays. That
one is bfloat16: a tile as large as the fastest kernels' leaves no registers for float32. The
remainder is at most 1/256 of the sum.

Two groups of warps each own half of a tile, and one multiplies while the other moves its bits. A
third loads the operands.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fp8_compile.lowerings.hopper_kernels import TERMS, WAVE, _advance, _allocate, _corner, _store

HEIGHT = gl.constexpr(128)
WIDTH = gl.constexpr(256)

# Two neighbouring sums, $1 and $2, and their upper parts, which share $0.
_MOVE = gl.constexpr("""{
    .reg .f32 a, b;
    .reg .b32 low, high;
    shl.b32 low, $3, 16;
    and.b32 high, $3, 0xFFFF0000;
    add.rn.f32 a, $4, low;
    add.rn.f32 b, $5, high;
    cvt.rn.bf16x2.f32 $0, b, a;
    shl.b32 low, $0, 16;
    and.b32 high, $0, 0xFFFF0000;
    sub.rn.f32 $1, a, low;
    sub.rn.f32 $2, b, high;
}""")


@gluon.jit
def _load(left, right, stages, M, N, K, BAND: gl.constexpr):
    a, b, full, free = stages
    stage, phase = 0, 1
    for tile in range(gl.program_id(0), gl.cdiv(M, HEIGHT) * gl.cdiv(N, WIDTH), gl.num_programs(0)):
        m, n = _corner(tile, M, N, HEIGHT, WIDTH, BAND)
        for term in range(0, K, TERMS):
            mbarrier.wait(free.index(stage), phase)
            done = full.index(stage)
            mbarrier.expect(done, (HEIGHT + WIDTH) * TERMS)
            tma.async_copy_global_to_shared(left, [m, term], done, a.index(stage))
            tma.async_copy_global_to_shared(right, [n, term], done, b.index(stage))
            stage, phase = _advance(stage, phase, full.shape[0])


@gluon.jit
def _pairs(acc):
    return gl.split(gl.reshape(acc, (WAVE, WIDTH // 2, 2)))


@gluon.jit
def _joined(even, odd, LAYOUT: gl.constexpr):
    whole = gl.reshape(gl.join(even, odd), (WAVE, WIDTH))
    return gl.convert_layout(whole, LAYOUT, assert_trivial=True)


@gluon.jit
def _scales(scale_ptr, first, length, COUNT: gl.constexpr):
    at = first + gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [4], [0]))
    return gl.load(scale_ptr + at, at < length, 0.0)


@gluon.jit
def _multiply(
    stages,
    scales,
    bias_ptr,
    out,
    buffer,
    M,
    N,
    K,
    FIRST: gl.constexpr,
    RUN: gl.constexpr,
    BAND: gl.constexpr,
):
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 32])
    a, b, full, free = stages
    left_scale_ptr, right_scale_ptr = scales
    steps = gl.cdiv(K, TERMS)
    stage, phase = 0, 0
    for tile in range(gl.program_id(0), gl.cdiv(M, HEIGHT) * gl.cdiv(N, WIDTH), gl.num_programs(0)):
        m, n = _corner(tile, M, N, HEIGHT, WIDTH, BAND)
        rows = _scales(left_scale_ptr, m + FIRST, M, WAVE)
        columns = _scales(right_scale_ptr, n, N, WIDTH)
        acc = gl.zeros((WAVE, WIDTH), gl.float32, LAYOUT)
        upper = gl.zeros_like(_pairs(acc)[0], dtype=gl.int32)
        # The groups' runs end at different steps.
        for start in range(-FIRST * RUN // HEIGHT, steps, RUN):
            if start > -FIRST * RUN // HEIGHT:
                even, odd = _pairs(acc)
                upper, even, odd = gl.inline_asm_elementwise(
                    _MOVE,
                    "=r,=f,=f,r,f,f",
                    [upper, even, odd],
                    (gl.int32, gl.float32, gl.float32),
                    is_pure=False,
                    pack=1,
                )
                acc = _joined(even, odd, LAYOUT)
            for _ in range(gl.maximum(start, 0), gl.minimum(start + RUN, steps)):
                mbarrier.wait(full.index(stage), phase)
                acc = hopper.warpgroup_mma(
                    a.index(stage).slice(FIRST, WAVE), b.index(stage).permute((1, 0)), acc
                )
                mbarrier.arrive(free.index(stage))
                stage, phase = _advance(stage, phase, full.shape[0])
        even, odd = upper << 16, upper >> 16 << 16
        acc += _joined(even, odd, LAYOUT).to(gl.float32, bitcast=True)
        rows = gl.convert_layout(rows, gl.SliceLayout(1, LAYOUT))
        columns = gl.convert_layout(columns, gl.SliceLayout(0, LAYOUT))
        _store(acc * (rows[:, None] * columns[None, :]), out, buffer, bias_ptr, m + FIRST, n, N)
    tma.store_wait(0)


@gluon.jit
def fp8_hopper_row_mm(
    left,
    left_scale_ptr,
    right,
    right_scale_ptr,
    bias_ptr,
    out,
    M,
    N,
    K,
    RUN: gl.constexpr,
    STAGES: gl.constexpr,
    BAND: gl.constexpr,
):
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(free.index(stage), count=2)
    hopper.fence_async_shared()
    stages = _allocate(left, STAGES), _allocate(right, STAGES), full, free
    first = gl.allocate_shared_memory(out.dtype, out.block_shape, out.layout)
    second = gl.allocate_shared_memory(out.dtype, out.block_shape, out.layout)
    scales = left_scale_ptr, right_scale_ptr
    gl.warp_specialize(
        [
            (_multiply, (stages, scales, bias_ptr, out, first, M, N, K, 0 * WAVE, RUN, BAND)),
            (_multiply, (stages, scales, bias_ptr, out, second, M, N, K, WAVE, RUN, BAND)),
            (_load, (left, right, stages, M, N, K, BAND)),
        ],
        [4, 1],
        [240, 24],
    )
