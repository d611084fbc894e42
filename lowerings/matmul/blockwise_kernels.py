"""The block-scaled matmul for any card. `linear_reference.scaled_mm` has the same arithmetic."""

import triton
import triton.language as tl

from fp8_compile.lowerings.common.dot_kernels import (
    _add_bias,
    _in_bands,
    _mx_dot,
    _scale_values,
)


@triton.jit
def fp8_block_mm(
    left_ptr: tl.tensor,
    left_scale_ptr: tl.tensor,
    right_ptr: tl.tensor,
    right_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    left_row_stride: tl.tensor,
    left_step_stride: tl.tensor,
    right_row_stride: tl.tensor,
    right_step_stride: tl.tensor,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    E8M0: tl.constexpr,
    MX: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BAND: tl.constexpr,
):
    """left [M, K] @ right [N, K].T, both contiguous. The strides are those of their scales.

    A scale covers SCALE_COLUMNS columns, of one row on the left and of SCALE_ROWS on the right.
    With MX, the card's instructions apply the scales. Without it, each step along K is one block.
    """
    m, n = _in_bands(tl.program_id(0), tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N), BAND)
    rows = (m * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    columns = (n * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[:, None]

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, K, BLOCK_K):
        ks = first + tl.arange(0, BLOCK_K)[None, :]
        a = tl.load(left_ptr + rows * K + ks, (rows < M) & (ks < K), 0.0)
        b = tl.load(right_ptr + columns * K + ks, (columns < N) & (ks < K), 0.0)
        steps = (first // SCALE_COLUMNS + tl.arange(0, BLOCK_K // SCALE_COLUMNS)).to(tl.int64)[
            None, :
        ]
        live = steps * SCALE_COLUMNS < K
        a_at = rows * left_row_stride + steps * left_step_stride
        b_at = columns // SCALE_ROWS * right_row_stride + steps * right_step_stride
        a_scale = tl.load(left_scale_ptr + a_at, (rows < M) & live, 0)
        b_scale = tl.load(right_scale_ptr + b_at, (columns < N) & live, 0)
        if MX:
            acc = _mx_dot(a, a_scale, b.T, b_scale, acc)
        else:
            acc += tl.dot(a, b.T) * (_scale_values(a_scale, E8M0) * _scale_values(b_scale, E8M0).T)
    acc = _add_bias(acc, bias_ptr, columns.T, columns.T < N)
    tl.store(
        out_ptr + rows * N + columns.T,
        acc.to(out_ptr.dtype.element_ty),
        (rows < M) & (columns.T < N),
    )
