"""Attention on FP8 keys and values. `ops.attention.reference` has the same arithmetic in torch.

A program takes some queries of one head through all of their keys. The functions that take no
pointer serve the kernel for Hopper too.
"""

import triton
import triton.language as tl

from fp8_compile.lowerings.common.cast_kernels import _to_fp8


@triton.jit
def _place(n_heads: tl.tensor, n_queries: tl.tensor, ROWS: tl.constexpr):
    """A program's sample, head and first query. The last queries see most keys, and start first."""
    down = (n_queries + ROWS - 1) // ROWS
    head = tl.program_id(0) // down
    return head // n_heads, head % n_heads, (down - 1 - tl.program_id(0) % down) * ROWS


@triton.jit
def _tile_counts(
    first: tl.tensor,
    n_keys: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    HAS_BIAS: tl.constexpr,
):
    """How many tiles of keys some queries see in full, and how many they see at all."""
    whole, some = n_keys // KEYS, (n_keys + KEYS - 1) // KEYS
    if IS_CAUSAL:
        whole = tl.minimum(whole, (first + 1) // KEYS)
        some = tl.minimum(some, (first + ROWS + KEYS - 1) // KEYS)
    if HAS_BIAS:
        whole = some * 0
    return whole, some


@triton.jit
def _key_at(column: tl.tensor):
    """The position of the key in a column of scores."""
    return (column & -15) + (column & 6) * 2 + (column & 8) // 4


@triton.jit
def _addresses(
    ptr: tl.tensor, strides: tl.tuple, sample: tl.tensor, head: tl.tensor, rows: tl.tensor
):
    ptr += sample.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    return ptr + rows.to(tl.int64) * strides[2]


@triton.jit
def fp8_attention(
    query_ptr: tl.tensor,
    direction_ptr: tl.tensor,
    key_ptr: tl.tensor,
    key_scale_ptr: tl.tensor,
    along_ptr: tl.tensor,
    value_ptr: tl.tensor,
    value_scale_ptr: tl.tensor,
    value_centre_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    query_strides: tl.tuple,
    out_strides: tl.tuple,
    n_heads: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    GROUP: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    FP8_MAX: tl.constexpr,
    UNIT: tl.constexpr,
    REACH: tl.constexpr,
    ROWS: tl.constexpr,
    ALONG_WIDTH: tl.constexpr,
    TRUNCATES: tl.constexpr,
):
    FP8: tl.constexpr = key_ptr.dtype.element_ty
    sample, head, first = _place(n_heads, n_queries, ROWS)
    own, length = (sample * n_heads + head).to(tl.int64), (n_keys + KEYS - 1) // KEYS * KEYS
    rows, features, shared = first + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :], own // GROUP
    is_query = (rows < n_queries)[:, None]
    at = _addresses(query_ptr, query_strides, sample, head, rows[:, None]) + features
    query = tl.load(at, is_query, 0.0).to(tl.float32)
    direction = tl.load(direction_ptr + own * WIDTH + features)
    share = tl.sum(query * direction, 1) / tl.maximum(tl.sum(direction * direction), 1.0)
    query -= share[:, None] * direction
    scale = tl.maximum(tl.max(tl.abs(query), 1), tl.abs(share) * 2.0**-16) * (1.0 / FP8_MAX)
    scale = tl.maximum(scale, 2.0**-126)
    data = _to_fp8(query * (1.0 / scale)[:, None], FP8, TRUNCATES)
    share, scale = share / scale, scale * tl.load(key_scale_ptr + shared)

    top = tl.full((ROWS,), -2e30, tl.float32)
    base, total, acc = top, tl.zeros_like(top), tl.zeros((ROWS, WIDTH), tl.float32)
    whole, some = _tile_counts(first, n_keys, ROWS, KEYS, IS_CAUSAL, bias_ptr is not None)
    for tile in range(some):
        columns = tile * KEYS + tl.arange(0, KEYS)
        keys = tl.load(key_ptr + (shared * length + columns[:, None]) * WIDTH + features)
        parts = along_ptr + (own * length + columns) * ALONG_WIDTH
        along = tl.load(parts).to(tl.float32) + tl.load(parts + 1).to(tl.float32)
        scores = (tl.dot(data, keys.T) + share[:, None] * along[None, :]) * scale[:, None]
        if bias_ptr is not None:
            scores += tl.load(bias_ptr + sample * length + columns)[None, :]
        elif tile >= whole:
            last = tl.minimum(rows, n_keys - 1)[:, None] if IS_CAUSAL else n_keys - 1
            scores = tl.where(_key_at(columns)[None, :] <= last, scores, -float("inf"))
        most = tl.max(scores, 1)
        top = tl.maximum(top, most)
        new = tl.maximum(most, top - REACH)
        weights, fade = tl.exp2(scores - (new - UNIT)[:, None]), tl.exp2(base - new)
        base, total = new, total * fade + tl.sum(weights, 1)
        weights = tl.reshape(_to_fp8(weights, FP8, TRUNCATES), (ROWS, KEYS // 16, 2, 4, 2))
        weights = tl.reshape(tl.permute(weights, (0, 1, 3, 2, 4)), (ROWS, KEYS))
        values = tl.load(value_ptr + (shared * WIDTH + features.T) * length + columns[None, :])
        acc = tl.fma(acc, fade[:, None], tl.dot(weights, values.T))

    acc *= (1.0 / total)[:, None] * tl.load(value_scale_ptr + shared * WIDTH + features)
    acc += tl.load(value_centre_ptr + shared * WIDTH + features)
    tl.store(
        _addresses(out_ptr, out_strides, sample, head, rows[:, None]) + features,
        tl.where((total == 0)[:, None], 0.0, acc).to(out_ptr.dtype.element_ty),
        is_query,
    )
