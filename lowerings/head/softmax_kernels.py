"""Triton kernels for the softmax of a chunk of logits, which has a column for each token.

`ops.head.reference` has the same arithmetic in torch. Here logits are in units of log 2.
"""

import triton
import triton.language as tl

from fp8_compile.lowerings.common.cast_kernels import _to_fp8


@triton.jit
def _logits(
    z: tl.tensor,
    bias_ptr: tl.tensor,
    words: tl.tensor,
    n_words: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
):
    """The logits, and the slope of the cap at each."""
    z = z.to(tl.float32)
    if bias_ptr is not None:
        z += tl.load(bias_ptr + words, words < n_words, 0.0).to(tl.float32)
    if CAP is None:
        logits, slopes = z * (SCALE * 1.4426950408889634), 1.0
    else:
        tanh = 1.0 - 2.0 / (1.0 + tl.exp2(z * (2 * SCALE * 1.4426950408889634)))
        logits, slopes = tanh * (CAP * 1.4426950408889634), 1.0 - tanh * tanh
    return logits, slopes


@triton.jit
def _other_logits(
    z_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    words: tl.tensor,
    tokens: tl.tensor,
    target: tl.tensor,
    n_words: tl.tensor,
    width: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
):
    """A tile of `_logits`, with minus infinity at each target and past the last word."""
    words = words[:, None]
    mask = (words < n_words) & (tokens < width)[None, :]
    z = tl.load(z_ptr + words.to(tl.int64) * width + tokens[None, :], mask, 0.0)
    logits, slopes = _logits(z, bias_ptr, words, n_words, SCALE, CAP)
    return tl.where((words < n_words) & (words != target[None, :]), logits, -float("inf")), slopes


@triton.jit
def fp8_softmax_parts(
    z_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    target_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    n_words: tl.tensor,
    n_tokens: tl.tensor,
    width: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    WORDS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """The largest logit besides the target's, and the sum of exponentials, for some of the words.

    Each thread keeps running figures of its own, and rescales them once for four tiles.
    """
    tokens, part = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1)
    target = tl.load(target_ptr + tokens, tokens < n_tokens, 0).to(tl.int32)
    top = tl.full((WORDS, TOKENS), -1e30, tl.float32)
    mass = tl.zeros((WORDS, TOKENS), tl.float32)
    for first in range(part * 4 * WORDS, n_words, tl.num_programs(1) * 4 * WORDS):
        at = first + tl.arange(0, WORDS)
        a, _ = _other_logits(z_ptr, bias_ptr, at, tokens, target, n_words, width, SCALE, CAP)
        at += WORDS
        b, _ = _other_logits(z_ptr, bias_ptr, at, tokens, target, n_words, width, SCALE, CAP)
        at += WORDS
        c, _ = _other_logits(z_ptr, bias_ptr, at, tokens, target, n_words, width, SCALE, CAP)
        at += WORDS
        d, _ = _other_logits(z_ptr, bias_ptr, at, tokens, target, n_words, width, SCALE, CAP)
        new = tl.maximum(tl.maximum(tl.maximum(a, b), tl.maximum(c, d)), top)
        mass *= tl.exp2(top - new)
        mass += tl.exp2(a - new) + tl.exp2(b - new) + tl.exp2(c - new) + tl.exp2(d - new)
        top = new
    most = tl.max(top, 0)
    total = tl.sum(mass * tl.exp2(top - most[None, :]), 0)
    tl.store(parts_ptr + 2 * part * width + tokens, most, tokens < width)
    tl.store(parts_ptr + (2 * part + 1) * width + tokens, total, tokens < width)


@triton.jit
def fp8_softmax_losses(
    z_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    target_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    own_ptr: tl.tensor,
    share_ptr: tl.tensor,
    top_ptr: tl.tensor,
    n_words: tl.tensor,
    n_tokens: tl.tensor,
    width: tl.tensor,
    n_parts: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    PARTS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """Put the parts and the target's logit together, into each token's figures."""
    tokens, parts = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.arange(0, PARTS)[:, None]
    is_token = tokens < n_tokens
    at, mask = (
        parts_ptr + 2 * parts * width + tokens[None, :],
        (parts < n_parts) & is_token[None, :],
    )
    tops = tl.load(at, mask, -1e30)
    top = tl.max(tops, 0)
    mass = tl.sum(tl.load(at + width, mask, 0.0) * tl.exp2(tops - top[None, :]), 0)
    target = tl.load(target_ptr + tokens, is_token, 0)
    # A target outside the vocabulary fails an assertion elsewhere, and must not be read meanwhile.
    target = tl.minimum(tl.maximum(target, 0), n_words - 1)
    z = tl.load(z_ptr + target * width + tokens, is_token, 0.0)
    chosen, slope = _logits(z, bias_ptr, target, n_words, SCALE, CAP)
    most = tl.maximum(top, chosen)
    total = mass * tl.exp2(top - most) + tl.exp2(chosen - most)
    share = tl.exp2(top - most) / total
    tl.store(losses_ptr + tokens, (tl.log2(total) + (most - chosen)) * 0.6931471805599453, is_token)
    tl.store(own_ptr + tokens, -mass * share * slope, is_token)
    tl.store(share_ptr + tokens, share, is_token)
    tl.store(top_ptr + tokens, top, is_token)


@triton.jit
def fp8_softmax_copies(
    z_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    target_ptr: tl.tensor,
    dither_ptr: tl.tensor,
    share_ptr: tl.tensor,
    top_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    n_words: tl.tensor,
    n_tokens: tl.tensor,
    width: tl.tensor,
    kept_stride: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    ROWS_UNIT: tl.constexpr,
    KEPT_UNIT: tl.constexpr,
    TRUNCATES: tl.constexpr,
    WORDS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """Store the probabilities besides the targets', with a row for each token and for each word."""
    across = tl.cdiv(width, TOKENS)
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    words = tile // across * WORDS + tl.arange(0, WORDS)
    tokens = tile % across * TOKENS + tl.arange(0, TOKENS)
    is_token = tokens < n_tokens
    target = tl.load(target_ptr + tokens, is_token, 0).to(tl.int32)
    # The tokens that pad the chunk get zeros.
    top = tl.load(top_ptr + tokens, is_token, 1e30)
    share = tl.load(share_ptr + tokens, is_token, 0.0) * tl.load(dither_ptr + tokens, is_token, 0.0)
    z, slopes = _other_logits(z_ptr, bias_ptr, words, tokens, target, n_words, width, SCALE, CAP)
    others = tl.exp2(z - top[None, :]) * slopes
    if kept_ptr is not None:
        KEPT: tl.constexpr = kept_ptr.dtype.element_ty
        kept = others * (share * KEPT_UNIT)[None, :]
        tl.store(
            kept_ptr + words.to(tl.int64)[:, None] * kept_stride + tokens[None, :],
            _to_fp8(kept, KEPT, TRUNCATES and KEPT_UNIT > 1),
            (words < n_words)[:, None] & (tokens < width)[None, :],
        )
    if rows_ptr is not None:
        length = tl.cdiv(n_words, 16) * 16
        tl.store(
            rows_ptr + tokens.to(tl.int64)[:, None] * length + words[None, :],
            tl.trans(_to_fp8(others * ROWS_UNIT, rows_ptr.dtype.element_ty, TRUNCATES)),
            (tokens < width)[:, None] & (words < length)[None, :],
        )
