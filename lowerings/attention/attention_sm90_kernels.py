"""Attention for Hopper, with the arithmetic of `fp8_attention`.

In FP8 a tile's exponentials take as long as its two matmuls, and plain Triton runs them one after
the other. Here three groups of warps each own a third of the queries, so that one multiplies while
the others take exponentials. A fourth group loads the operands.

The instructions outside the tensor cores set the speed. Adding each query's share of `along` by a
matmul, and not element by element, makes the kernel a fifth faster.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fp8_compile.lowerings.attention.attention_kernels import (
    _addresses,
    _key_at,
    _place,
    _tile_counts,
)
from fp8_compile.lowerings.matmul.blockwise_sm90_kernels import WAVE, _advance, _allocate

GROUPS = gl.constexpr(3)


@gluon.jit
def _load(sources, stages, own, shared, length, n_tiles):
    key, along, value = sources
    keys, alongs, values, full, free = stages
    KEYS: gl.constexpr = keys.shape[1]
    WIDTH: gl.constexpr = keys.shape[2]
    stage, phase = 0, 1
    for tile in range(n_tiles):
        mbarrier.wait(free.index(stage), phase)
        done, column = full.index(stage), tile * KEYS
        mbarrier.expect(done, KEYS * 2 * (WIDTH + alongs.shape[2]))
        tma.async_copy_global_to_shared(key, [shared * length + column, 0], done, keys.index(stage))
        tma.async_copy_global_to_shared(
            along, [own * length + column, 0], done, alongs.index(stage)
        )
        tma.async_copy_global_to_shared(value, [shared * WIDTH, column], done, values.index(stage))
        stage, phase = _advance(stage, phase, keys.shape[0])


@gluon.jit
def _attend(
    state,
    queries,
    stages,
    bias_ptr,
    last,
    start,
    stop,
    IS_MASKED: gl.constexpr,
    UNIT: gl.constexpr,
    REACH: gl.constexpr,
):
    """Add the tiles from `start` to `stop`. `last` is the last key that each query sees."""
    acc, top, base, total, stage, phase = state
    data, shares, scale = queries
    keys, alongs, values, full, free = stages
    KEYS: gl.constexpr = keys.shape[1]
    SCORES: gl.constexpr = top.type.layout.parent
    SUMS: gl.constexpr = acc.type.layout
    IN_BF16: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    for tile in range(start, stop):
        mbarrier.wait(full.index(stage), phase)
        scores = hopper.warpgroup_mma(
            data, keys.index(stage).permute((1, 0)), gl.zeros((WAVE, KEYS), gl.float32, SCORES),
            use_acc=False,
        )  # fmt: skip
        # This product comes second, since the FP8 instructions would cut its low bits off.
        scores = gl.convert_layout(scores, IN_BF16, assert_trivial=True)
        scores = hopper.warpgroup_mma(shares, alongs.index(stage).permute((1, 0)), scores)
        scores = gl.convert_layout(scores, SCORES, assert_trivial=True)
        factor = scale
        if IS_MASKED:
            columns = tile * KEYS + gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))
            scores, factor = scores * scale[:, None], gl.full_like(scale, 1.0)
            if bias_ptr is not None:
                scores += gl.load(bias_ptr + columns)[None, :]
            else:
                scores = gl.where(_key_at(columns)[None, :] <= last[:, None], scores, -float("inf"))
        most = gl.max(scores, 1) * factor
        top = gl.maximum(top, most)
        new = gl.maximum(most, top - REACH)
        weights = gl.exp2(scores * factor[:, None] - (new - UNIT)[:, None])
        fade = gl.exp2(base - new)
        base, total = new, total * fade + gl.sum(weights, 1)
        ordered = gl.permute(gl.reshape(weights, (WAVE, KEYS // 16, 2, 4, 2)), (0, 1, 3, 2, 4))
        ordered = gl.convert_layout(
            gl.reshape(ordered, (WAVE, KEYS)), gl.DotOperandLayout(0, SUMS, 4), assert_trivial=True
        )
        product = hopper.warpgroup_mma(
            ordered.to(keys.dtype), values.index(stage).permute((1, 0)), gl.zeros_like(acc),
            use_acc=False,
        )  # fmt: skip
        mbarrier.arrive(free.index(stage))
        fade = gl.convert_layout(fade, gl.SliceLayout(1, SUMS), assert_trivial=True)
        acc = acc * fade[:, None] + product
        stage, phase = _advance(stage, phase, keys.shape[0])
    return acc, top, base, total, stage, phase


@gluon.jit
def _take_queries(
    pointers,
    bias_ptr,
    stages,
    rooms,
    strides,
    place,
    sizes,
    INDEX: gl.constexpr,
    IS_CAUSAL: gl.constexpr,
    FP8_MAX: gl.constexpr,
    UNIT: gl.constexpr,
    REACH: gl.constexpr,
):
    query_ptr, direction_ptr, key_scale_ptr, value_scale_ptr, value_centre_ptr, out_ptr = pointers
    sample, head, first = place
    n_queries, n_keys, whole, some = sizes
    KEYS: gl.constexpr = stages[0].shape[1]
    WIDTH: gl.constexpr = stages[0].shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 32])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 32])
    LOADED: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    EACH: gl.constexpr = gl.SliceLayout(1, SCORES)

    first += INDEX * WAVE
    rows = first + gl.arange(0, WAVE, gl.SliceLayout(1, LOADED))[:, None]
    features = gl.arange(0, WIDTH, gl.SliceLayout(0, LOADED))
    at = _addresses(query_ptr, strides[0], sample, head, rows) + features[None, :]
    query = gl.load(at, rows < n_queries, 0.0).to(gl.float32)
    direction = gl.load(direction_ptr + features)
    share = gl.sum(query * direction[None, :], 1)
    share /= gl.maximum(gl.sum(direction * direction, 0), 1.0)
    query -= share[:, None] * direction[None, :]
    amax = gl.maximum(gl.max(gl.abs(query), 1), gl.abs(share) * 2.0**-16)
    scale = gl.maximum(amax * (1.0 / FP8_MAX), 2.0**-126)
    # The queries wait in shared memory. If they stay in registers, the assembler of Triton 3.6 can
    # give the same registers to the weights, and every tile after the first is wrong.
    data, shares = rooms[0].index(INDEX), rooms[1].index(INDEX)
    data.store((query * (1.0 / scale)[:, None]).to(data.dtype))
    # Each of the share's two parts meets both parts of `along`.
    share = (share / scale)[:, None]
    high = share.to(gl.bfloat16).to(gl.float32)
    part = gl.arange(0, shares.shape[1], gl.SliceLayout(0, LOADED))[None, :] // 2
    shares.store(gl.where(part == 0, high, gl.where(part == 1, share - high, 0.0)).to(gl.bfloat16))
    hopper.fence_async_shared()
    queries = data, shares, gl.convert_layout(scale * gl.load(key_scale_ptr), EACH)

    top = gl.full((WAVE,), -2e30, gl.float32, EACH)
    last = gl.full((WAVE,), n_keys - 1, gl.int32, EACH)
    if IS_CAUSAL:
        last = gl.minimum(last, first + gl.arange(0, WAVE, EACH))
    zero = gl.to_tensor(0)
    state = gl.zeros((WAVE, WIDTH), gl.float32, SUMS), top, top, gl.zeros_like(top), zero, zero
    if bias_ptr is None:
        state = _attend(state, queries, stages, None, last, zero, whole, False, UNIT, REACH)
    state = _attend(state, queries, stages, bias_ptr, last, whole, some, True, UNIT, REACH)

    total = gl.convert_layout(state[3], gl.SliceLayout(1, SUMS))[:, None]
    rows = first + gl.arange(0, WAVE, gl.SliceLayout(1, SUMS))[:, None]
    features = gl.arange(0, WIDTH, gl.SliceLayout(0, SUMS))[None, :]
    mean = state[0] * (1.0 / total) * gl.load(value_scale_ptr + features)
    mean = gl.where(total == 0, 0.0, mean + gl.load(value_centre_ptr + features))
    at = _addresses(out_ptr, strides[1], sample, head, rows) + features
    gl.store(at, mean.to(out_ptr.dtype.element_ty), rows < n_queries)


@gluon.jit(do_not_specialize=["n_heads", "n_queries", "n_keys"])
def fp8_hopper_attention(
    query_ptr,
    direction_ptr,
    key,
    key_scale_ptr,
    along,
    value,
    value_scale_ptr,
    value_centre_ptr,
    bias_ptr,
    out_ptr,
    query_strides,
    out_strides,
    n_heads,
    n_queries,
    n_keys,
    GROUP: gl.constexpr,
    IS_CAUSAL: gl.constexpr,
    WIDTH: gl.constexpr,
    KEYS: gl.constexpr,
    FP8_MAX: gl.constexpr,
    UNIT: gl.constexpr,
    REACH: gl.constexpr,
    STAGES: gl.constexpr,
):
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(free.index(stage), count=GROUPS)
    hopper.fence_async_shared()
    stages = _allocate(key, STAGES), _allocate(along, STAGES), _allocate(value, STAGES), full, free
    rooms = (
        gl.allocate_shared_memory(key.dtype, [GROUPS, WAVE, WIDTH], key.layout),
        gl.allocate_shared_memory(along.dtype, [GROUPS, WAVE, along.block_shape[1]], along.layout),
    )

    place = _place(n_heads, n_queries, GROUPS * WAVE)
    own, length = place[0] * n_heads + place[1], gl.cdiv(n_keys, KEYS) * KEYS
    shared = own // GROUP
    whole, some = _tile_counts(
        place[2], n_keys, GROUPS * WAVE, KEYS, IS_CAUSAL, bias_ptr is not None
    )
    pointers = (
        query_ptr, direction_ptr + own * WIDTH, key_scale_ptr + shared,
        value_scale_ptr + shared * WIDTH, value_centre_ptr + shared * WIDTH, out_ptr,
    )  # fmt: skip
    if bias_ptr is not None:
        bias_ptr += place[0] * length
    strides, sizes = (query_strides, out_strides), (n_queries, n_keys, whole, some)
    gl.warp_specialize(
        [
            (_take_queries, (pointers, bias_ptr, stages, rooms, strides, place, sizes,
                             gl.constexpr(0), IS_CAUSAL, FP8_MAX, UNIT, REACH)),
            (_take_queries, (pointers, bias_ptr, stages, rooms, strides, place, sizes,
                             gl.constexpr(1), IS_CAUSAL, FP8_MAX, UNIT, REACH)),
            (_take_queries, (pointers, bias_ptr, stages, rooms, strides, place, sizes,
                             gl.constexpr(2), IS_CAUSAL, FP8_MAX, UNIT, REACH)),
            (_load, ((key, along, value), stages, own, shared, length, some)),
        ],
        [4, 4, 1],
        [160, 160, 24],
    )  # fmt: skip
