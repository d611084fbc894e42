"""The Triton kernel that makes a head's largest logits exact. See `ops/head/logits.py`."""

import triton
import triton.language as tl


@triton.jit
def fp8_correct_logits(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    centre_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    rough_ptr: tl.tensor,
    out_ptr: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUPS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """A program takes some groups of one token's words, each with up to DEPTH words.

    `rough` [tokens, N] has the bias, and lacks the product of x with the centre.
    """
    across: tl.constexpr = GROUPS // BLOCK_GROUPS
    token = (tl.program_id(0) // across).to(tl.int64)
    groups = tl.program_id(0) % across * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    words = tl.arange(0, DEPTH)[:, None] * GROUPS + groups[None, :]
    rough = tl.load(rough_ptr + token * N + words, words < N, float("-inf"))
    # A NaN counts as the largest, so that all threads agree on the word.
    largest = tl.argmax(tl.where(rough == rough, rough, float("inf")), 0) * GROUPS + groups

    rows_ptr = weight_ptr + largest.to(tl.int64)[:, None] * K
    exact, shared = tl.zeros((BLOCK_GROUPS,), tl.float32), tl.zeros((BLOCK_K,), tl.float32)
    for first in range(0, K, BLOCK_K):
        ks = first + tl.arange(0, BLOCK_K)
        rows = tl.load(rows_ptr + ks[None, :], (largest < N)[:, None] & (ks < K)[None, :], 0.0)
        x = tl.load(x_ptr + token * K + ks, ks < K, 0.0).to(tl.float32)
        shared += x * tl.load(centre_ptr + ks, ks < K, 0.0)
        exact += tl.sum(rows.to(tl.float32) * x[None, :], 1)
    if bias_ptr is not None:
        exact += tl.load(bias_ptr + largest, largest < N, 0.0).to(tl.float32)
    out = tl.where(words == largest[None, :], exact[None, :], rough + tl.sum(shared))
    tl.store(out_ptr + token * N + words, out.to(out_ptr.dtype.element_ty), words < N)
