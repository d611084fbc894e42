"""Triton kernels that find the sums which fast accumulation has biased, and compute them again.

The tensor cores truncate each product, toward zero, to the last bit of the running sum. That error
cancels among products of mixed sign, and adds up where both operands' rows lean to one sign.

A row's *lean* is about how many more of its values have one sign than the other. It is estimated
from the first 128 of every 1024 columns. A run of one sign between two samples is too short to
matter.
"""

import triton
import triton.language as tl

from fp8_compile.lowerings.common.cast_kernels import _decode
from fp8_compile.lowerings.common.dot_kernels import _add_bias, _precise_dot


@triton.jit
def _lean(
    data_ptr: tl.tensor, rows: tl.tensor, end: tl.tensor, width: tl.tensor, STAGES: tl.constexpr
):
    """Each row's lean, and its number of nonzero values.

    The lean is the furthest that a running sum strays, of the signs or of the values over their
    root mean square. So it also shows a row whose halves cancel, or whose small values alone do.
    It is zero where chance explains it, at five standard deviations.
    """
    signs, values = tl.zeros(rows.shape, tl.float32), tl.zeros(rows.shape, tl.float32)
    most_signs, most_values, count, squares = signs, signs, signs, signs
    ks = tl.arange(0, 128)[None, :]
    data_ptr += rows.to(tl.int64)[:, None] * width + ks
    for first in tl.range(0, width, 1024, num_stages=STAGES):
        mask = (rows < end)[:, None] & (first + ks < width)
        x = _decode(tl.load(data_ptr + first, mask, 0.0), tl.float32)
        sign = tl.minimum(tl.maximum(x * 65536.0, -1.0), 1.0)
        signs += tl.sum(sign, 1)
        values += tl.sum(x, 1)
        count += tl.sum(tl.abs(sign), 1)
        squares += tl.sum(x * x, 1)
        most_signs = tl.maximum(most_signs, tl.abs(signs))
        most_values = tl.maximum(most_values, tl.abs(values))
    most = tl.maximum(most_signs, most_values * tl.sqrt(count / tl.maximum(squares, 1e-20)))
    return tl.where(most * most > 25 * count, 8 * most, 0.0), 8 * count


@triton.jit
def fp8_row_leans(
    data_ptr: tl.tensor,
    lean_ptr: tl.tensor,
    n_rows: tl.tensor,
    k_size: tl.tensor,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The lean of each row of a contiguous FP8 matrix."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    lean, _ = _lean(data_ptr, rows, n_rows, k_size // 16 * 16, STAGES)
    tl.store(lean_ptr + rows, lean, rows < n_rows)


@triton.jit
def fp8_redo_leaning_mm(
    left_ptr: tl.tensor,
    left_scale_ptr: tl.tensor,
    right_ptr: tl.tensor,
    right_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    lean_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    group_rows: tl.tensor,
    n_columns: tl.tensor,
    k_size: tl.tensor,
    n_shares: tl.tensor,
    LEFT_ROWWISE: tl.constexpr,
    RIGHT_ROWWISE: tl.constexpr,
    LIMIT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Overwrite with a precise sum each result whose products have a lean above LIMIT.

    A program has N rows of one group's weight, and one of `n_shares` shares of that group's tokens.
    It reads the weight only if one of those tokens leans. A dense matmul is a single group.
    """
    across, width = (n_columns + N - 1) // N, k_size // 16 * 16
    share, block = tl.program_id(0) % n_shares, tl.program_id(0) // n_shares
    group = block // across
    if starts_ptr is None:
        start, end = group * group_rows, (group + 1) * group_rows
    else:
        start, end = tl.load(starts_ptr + 2 * group + 1), tl.load(starts_ptr + 2 * group + 3)
    each = ((end - start + M - 1) // M + n_shares - 1) // n_shares * M
    start += share * each
    end = tl.minimum(start + each, end)

    most = tl.zeros((4096,), tl.float32)
    for first in range(start, end, 4096):
        some = first + tl.arange(0, 4096)
        most = tl.maximum(most, tl.load(lean_ptr + some, some < end, 0.0))
    most_lean = tl.max(most)
    if most_lean > LIMIT:
        columns = block % across * N + tl.arange(0, N)
        b_rows, is_column = group * n_columns + columns, columns < n_columns
        lean, count = _lean(right_ptr, b_rows, (group + 1) * n_columns, width, STAGES)
        # The fraction of a token's lean that carries into its products with each weight row.
        carried = tl.where(lean > LIMIT, lean / tl.maximum(count, 1.0), 0.0)
        most_carried = tl.max(carried)
        for first in range(start, tl.where(most_lean * most_carried > LIMIT, end, start), M):
            rows = first + tl.arange(0, M)
            row_lean = tl.load(lean_ptr + rows, rows < end, 0.0)
            if tl.max(row_lean) * most_carried > LIMIT:
                ks = tl.arange(0, K)[None, :]
                a_ptr = left_ptr + rows.to(tl.int64)[:, None] * width + ks
                b_ptr = right_ptr + b_rows.to(tl.int64)[:, None] * width + ks
                acc = tl.zeros((M, N), tl.float32)
                for k in tl.range(0, width, K, num_stages=STAGES):
                    a = tl.load(a_ptr + k, (rows < end)[:, None] & (k + ks < width), 0.0)
                    b = tl.load(b_ptr + k, is_column[:, None] & (k + ks < width), 0.0)
                    acc = _precise_dot(a, b.T, acc)
                row_scale = tl.load(left_scale_ptr + rows * LEFT_ROWWISE, rows < end, 0.0)
                column_scale = tl.load(right_scale_ptr + b_rows * RIGHT_ROWWISE, is_column, 0.0)
                acc *= row_scale[:, None] * column_scale[None, :]
                acc = _add_bias(acc, bias_ptr, columns[None, :], is_column[None, :])
                # Each result is judged alone, so that none depends on the other tokens of its tile.
                is_biased = row_lean[:, None] * carried[None, :] > LIMIT
                tl.store(
                    out_ptr + rows.to(tl.int64)[:, None] * n_columns + columns[None, :],
                    acc.to(out_ptr.dtype.element_ty),
                    is_biased & is_column[None, :],
                )
