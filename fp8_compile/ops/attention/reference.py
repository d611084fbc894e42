"""The arithmetic of FP8 attention in plain torch. The CPU runs it, and the kernels must match it.

Scores are in units of log 2. Keys come in tiles of `KEYS`, and each tile's weights are quantized
against that tile's largest, so a sink token does not flush the weights of the others. The tiles'
products are added in float32, so a long sum loses no accuracy.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8_compile.ops.linear_reference import (
    PIECE_ELEMENTS,
    saturating_cast,
    scale_of,
    unit_exponent,
)

KEYS = 128
WIDTHS = (64, 128)
LOG2_E = math.log2(math.e)
# A mask's lowest finite value. It hides a key, but leaves a row of such keys equal weights.
LOWEST = -1e30
# A tile is quantized against no less than the largest score so far, less this.
REACH = 40
# The least K of a bfloat16 matmul on the tensor cores.
ALONG_WIDTH = 16


def in_column_order(x: Tensor, dim: int) -> Tensor:
    """Reorder each 16 keys as the columns of a tile of scores have them.

    On NVIDIA's cards, each thread then holds the very weights that it multiplies by the values.
    """
    return x.unflatten(dim, (-1, 4, 2, 2)).transpose(dim + 1, dim + 2).flatten(dim, dim + 3)


def in_two_parts(x: Tensor) -> Tensor:
    """Each float32 as two bfloat16s that add up to it. They are repeated along a new dimension."""
    # Inductor would skip a cast to bfloat16 and back.
    high = (x.view(torch.int32) & -0x10000).view(torch.float32)[..., None]
    is_high = torch.arange(ALONG_WIDTH, device=x.device) % 2 == 0
    return torch.where(is_high, high, x[..., None] - high).bfloat16()


def empty_result(query: Tensor, order: Sequence[int]) -> Tensor:
    """`order` lists the dimensions from the outermost in memory."""
    places = [list(order).index(dim) for dim in range(len(order))]
    return query.new_empty([query.size(dim) for dim in order]).permute(places)


def attention(
    query: Tensor,
    direction: Tensor,
    key: Tensor,
    key_scale: Tensor,
    along: Tensor,
    value: Tensor,
    value_scale: Tensor,
    value_centre: Tensor,
    bias: Tensor | None,
    n_keys: int,
    is_causal: bool,
    order: Sequence[int],
) -> Tensor:
    """`query` is in high precision, and is quantized here, a token at a time.

    `key` is `[batch, heads, keys, width]` and `value` its transpose, padded to whole tiles. `along`
    has the unquantized product of each key with each query head's `direction`, `in_two_parts`. The
    keys of `key`, `along` and `bias` are `in_column_order`. A query with no key gives zeros.
    """
    result, dtype, length = empty_result(query, order), key.dtype, key.size(2)
    positions = in_column_order(torch.arange(length, device=query.device), 0)
    group, step = query.size(1) // key.size(1), max(KEYS, PIECE_ELEMENTS // length)
    queries = torch.arange(query.size(2), device=query.device)[:, None]
    along = along[..., :2].float().sum(3)
    heads = ((sample, head) for sample in range(len(query)) for head in range(query.size(1)))
    with torch.autocast(query.device.type, enabled=False):
        for sample, head in heads:
            own, shared = (sample, head), (sample, head // group)
            data, scale, share = _quantized_queries(query[own].float(), direction[own], dtype)
            keys, values = key[shared].float(), value[shared].float()[:, positions]
            for rows in (slice(start, start + step) for start in range(0, len(data), step)):
                scores = (data[rows] @ keys.T * scale[rows] + share[rows] * along[own]) * (
                    key_scale[shared]
                )
                is_seen = positions < n_keys
                if is_causal:
                    is_seen = is_seen & (positions <= queries[rows])
                scores = scores if bias is None else scores + bias[sample]
                weights, total = _weights(scores.where(is_seen, -math.inf), dtype)
                mean = weights @ values.T / total * value_scale[shared] + value_centre[shared]
                result[own][rows] = mean.where(total != 0, 0)
    return result


def _quantized_queries(
    query: Tensor, direction: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """`data`, `scale` and `share`, with query = data * scale + share * direction."""
    share = (query @ direction / direction.square().sum().clamp_min(1))[:, None]
    rest = query - share * direction
    # The floor keeps `share / scale` finite for a query that lies along the direction.
    amax = torch.maximum(rest.abs().amax(1, keepdim=True), share.abs() * 2**-16)
    scale = scale_of(amax, dtype, False)
    return saturating_cast(rest * scale.reciprocal(), dtype).float(), scale, share


def _weights(scores: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The exponentials as FP8 holds them, and their exact sum, both over the row's largest."""
    tiles = scores.unflatten(1, (-1, KEYS))
    most = tiles.amax(2, keepdim=True).clamp_min(2 * LOWEST)
    base = torch.maximum(most, most.cummax(1).values - REACH)
    exact = (tiles - (base - unit_exponent(dtype))).exp2()
    fade = (base - most.amax(1, keepdim=True)).exp2()
    total = (exact * fade).sum((1, 2))[:, None]
    return (saturating_cast(exact, dtype).float() * fade).flatten(1), total
