"""Triton kernels for few tokens. `linear_reference.serving_mm` has the same arithmetic."""

import triton
import triton.language as tl

from fp8_compile.lowerings.common.cast_kernels import _decode
from fp8_compile.lowerings.common.dot_kernels import _add_bias, _mx_dot, _precise_dot, _scale_values


@triton.jit
def _pick(part: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor):
    if second is not None:
        first = tl.where(part == 1, second, first)
    if third is not None:
        first = tl.where(part == 2, third, first)
    return first


@triton.jit
def _prefetch(pointers: tl.tensor):
    """Ask L2 for the lines at these addresses. It stays right if they are written afterwards."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1
    )


@triton.jit
def fp8_few_token_mm(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    weight0_ptr: tl.tensor,
    scale0_ptr: tl.tensor,
    bias0_ptr: tl.tensor,
    out0_ptr: tl.tensor,
    weight1_ptr: tl.tensor,
    scale1_ptr: tl.tensor,
    bias1_ptr: tl.tensor,
    out1_ptr: tl.tensor,
    weight2_ptr: tl.tensor,
    scale2_ptr: tl.tensor,
    bias2_ptr: tl.tensor,
    out2_ptr: tl.tensor,
    n_tokens: tl.tensor,
    x_scale_token_stride: tl.tensor,
    x_scale_step_stride: tl.tensor,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    K: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    E8M0: tl.constexpr,
    E4M3_BYTES: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAPS: tl.constexpr,
):
    """x [n_tokens, K] times each of up to three weights [N, K], all contiguous.

    With no `x_scale_ptr`, x is in high precision and the weights are decoded to its type in
    registers. A weight's scale covers SCALE_ROWS rows, and SCALE_COLUMNS columns or, at 0, all.
    A step takes several blocks only where the card's MXFP8 instructions apply their scales.
    RUN is how much of K one fast accumulation may cover: 0 for none, and -1 for all of it.
    With several SPLITS of K, each has its own n_tokens rows in the results, to be added up later.
    With OVERLAPS, it starts while the kernel before it still runs.

    It leaves the norm and the activation to other kernels. Here each program would repeat their
    reductions and casts, which is slower than an overlapped launch.
    """
    down = (n_tokens + BLOCK_M - 1) // BLOCK_M
    across0: tl.constexpr = (N0 + BLOCK_N - 1) // BLOCK_N
    across1: tl.constexpr = (N1 + BLOCK_N - 1) // BLOCK_N
    split, column = tl.program_id(0) // down % SPLITS, tl.program_id(0) // down // SPLITS
    # The weight is selected by pointer. With a branch for each, each would get its own shared
    # memory.
    part = (column >= across0).to(tl.int32) + (column >= across0 + across1).to(tl.int32)
    weight_ptr = _pick(part, weight0_ptr, weight1_ptr, weight2_ptr)
    scale_ptr = _pick(part, scale0_ptr, scale1_ptr, scale2_ptr)
    out_ptr = _pick(part, out0_ptr, out1_ptr, out2_ptr)
    N = _pick(part, N0, N1, N2)
    column -= _pick(part, 0, across0, across0 + across1)

    tokens = (tl.program_id(0) % down * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[None, :]
    rows = (column * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[:, None]
    ks = tl.arange(0, BLOCK_K)
    padded: tl.constexpr = (K + 15) // 16 * 16
    start = split * (K // SPLITS)
    weight_ptr += start
    x_ptr += start
    if OVERLAPS:
        lines = tl.minimum(tl.arange(0, 8) * 128, padded // SPLITS - 1)[None, :]
        _prefetch(weight_ptr + tl.minimum(rows, N - 1) * padded + lines)
        tl.extra.cuda.gdc_wait()
    weight_ptr += rows * padded + ks[None, :]
    x_ptr += tokens * K + ks[:, None]

    # The weight is the dot's left operand, since x has fewer rows than that operand's minimum.
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    total = tl.zeros_like(acc)
    for first in tl.range(0, K // SPLITS, BLOCK_K, num_stages=STAGES):
        w_mask, x_mask = rows < N, tokens < n_tokens
        if K % BLOCK_K != 0:
            w_mask &= first + ks[None, :] < padded
            x_mask &= first + ks[:, None] < K
        w = tl.load(weight_ptr + first, w_mask, 0.0)
        x = tl.load(x_ptr + first, x_mask, 0.0)
        if x_scale_ptr is not None and SCALE_COLUMNS == 0:
            acc = tl.dot(w, x, acc) if RUN != 0 else _precise_dot(w, x, acc)
            if RUN > 0 and first % RUN == RUN - BLOCK_K:
                total += acc
                acc = tl.zeros_like(acc)
        elif SCALE_COLUMNS == 0:
            acc = tl.dot(_decode(w, x.dtype, E4M3_BYTES), x, acc, input_precision="ieee")
        elif BLOCK_K > SCALE_COLUMNS:
            n_steps: tl.constexpr = (K + SCALE_COLUMNS - 1) // SCALE_COLUMNS
            step = (start + first) // SCALE_COLUMNS
            steps = step + tl.arange(0, BLOCK_K // SCALE_COLUMNS)[None, :]
            scale = tl.load(scale_ptr + rows * n_steps + steps, (rows < N) & (steps < n_steps), 0)
            at = tokens.T * x_scale_token_stride + steps * x_scale_step_stride
            x_scale = tl.load(x_scale_ptr + at, (n_tokens > tokens.T) & (steps < n_steps), 0)
            acc = _mx_dot(w, scale, x, x_scale, acc)
        else:
            across: tl.constexpr = (K + SCALE_COLUMNS - 1) // SCALE_COLUMNS
            step = (start + first) // SCALE_COLUMNS
            block = rows // SCALE_ROWS * across + step
            scale = _scale_values(tl.load(scale_ptr + block, rows < N, 0), E8M0)
            if x_scale_ptr is None:
                acc += tl.dot(_decode(w, x.dtype, E4M3_BYTES), x, input_precision="ieee") * scale
            else:
                at = tokens * x_scale_token_stride + step * x_scale_step_stride
                x_scale = _scale_values(tl.load(x_scale_ptr + at, tokens < n_tokens, 0), E8M0)
                acc += tl.dot(w, x) * (scale * x_scale)

    if OVERLAPS:
        # Any sooner, and the next matmul's prefetches would compete with this one's loads.
        tl.extra.cuda.gdc_launch_dependents()
    if RUN > 0:
        acc += total
    if SCALE_COLUMNS == 0:
        scale = tl.load(scale_ptr + rows // SCALE_ROWS, rows < N, 0.0)
        if x_scale_ptr is not None:
            scale *= tl.load(x_scale_ptr + tokens * x_scale_token_stride, tokens < n_tokens, 0.0)
        acc *= scale
    is_biased = (rows < N) & (split == 0)
    acc = _add_bias(acc, bias0_ptr, rows, is_biased & (part == 0))
    acc = _add_bias(acc, bias1_ptr, rows, is_biased & (part == 1))
    acc = _add_bias(acc, bias2_ptr, rows, is_biased & (part == 2))
    mask = (rows < N) & (tokens < n_tokens)
    tl.store(
        out_ptr + (split * n_tokens + tokens) * N + rows, acc.to(out_ptr.dtype.element_ty), mask
    )


@triton.jit
def fp8_dequantize(
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    K: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    E8M0: tl.constexpr,
    E4M3_BYTES: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`linear_reference.dequantize_weight`, for a call whose token count is dynamic."""
    steps: tl.constexpr = (K + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // steps).to(tl.int64)
    ks = tl.program_id(0) % steps * BLOCK + tl.arange(0, BLOCK)
    if SCALE_COLUMNS == 0:
        scale = tl.load(scale_ptr + row // SCALE_ROWS)
    else:
        across: tl.constexpr = (K + SCALE_COLUMNS - 1) // SCALE_COLUMNS
        scale = tl.load(scale_ptr + row // SCALE_ROWS * across + ks // SCALE_COLUMNS, ks < K)
    data = tl.load(data_ptr + row * ((K + 15) // 16 * 16) + ks, ks < K, 0.0)
    x = _decode(data, tl.float32, E4M3_BYTES) * _scale_values(scale, E8M0)
    x = tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))
    tl.store(out_ptr + row * K + ks, x.to(out_ptr.dtype.element_ty), ks < K)
