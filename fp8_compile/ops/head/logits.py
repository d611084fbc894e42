"""`head_logits`: a head's logits from an FP8 copy of its weight, with the largest ones exact.

FP8 alone is too coarse for logits. The rows of a trained head share a large part, which would take
most of the precision, so the copy holds each row less a `centre`. What remains of the error matters
only for likely words. So word `i` belongs to group `i % group_count`, and each token's largest
logit in each group is computed again from the float weight. Frequent words have neighbouring
numbers, and so fall into different groups.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.config.devices import next_power_of_two
from fp8_compile.ops import linear_reference as reference
from fp8_compile.ops.library import define

SCHEMA = (
    "(Tensor x, Tensor weight, Tensor data, Tensor scale, Tensor centre, Tensor? bias,"
    " int? most_tokens) -> Tensor"
)
_FEWEST_GROUPS, _LARGEST_GROUP = 256, 1024
_SAMPLED_ROWS = 1024


def group_count(n_words: int) -> int:
    return max(_FEWEST_GROUPS, next_power_of_two(n_words) // _LARGEST_GROUP)


def centred_copy(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """`data`, `scale` and `centre`, where each row of `weight` is near data * scale + centre."""
    # Unlike a mean, a median is not moved by one huge row, which would coarsen all the others.
    sample = weight[:: max(1, len(weight) // _SAMPLED_ROWS)].float()
    centre = sample.sort(0).values[len(sample) // 2].nan_to_num(0, 0, 0)
    pieces = weight.split(max(1, reference.PIECE_ELEMENTS // weight.size(1)))
    parts = [reference.quantize_matrix(rows - centre, dtype, True, False) for rows in pieces]
    data, scale = (torch.cat(side) for side in zip(*parts, strict=True))
    return data, scale, centre


def in_high_precision(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x, weight.to(x.dtype), bias)


def _reference(
    x: Tensor,
    weight: Tensor,
    data: Tensor,
    scale: Tensor,
    centre: Tensor,
    bias: Tensor | None,
    most_tokens: int | None,
) -> Tensor:
    """x @ weight.T + bias. A call with more than `most_tokens` reads only the float weight."""
    if most_tokens is not None and len(x) > most_tokens:
        return in_high_precision(x, weight, bias)
    n_words, groups = len(weight), min(len(weight), group_count(len(weight)))
    logits = reference.scaled_mm(x, None, data, scale, bias, torch.float32, False, None)
    by_group = F.pad(logits, (0, -n_words % groups), value=-math.inf).unflatten(1, (-1, groups))
    largest = by_group.argmax(1) * groups + torch.arange(groups, device=x.device)
    for token, row, words in zip(x.float(), logits, largest, strict=True):
        row += (token * centre).sum()
        row[words] = (weight[words] * token).sum(1) + (0 if bias is None else bias[words])
    return logits.to(x.dtype)


def shapes(x: Tensor, weight: Tensor, **_: Any) -> Tensor:
    return x.new_empty(x.size(0), weight.size(0))


head_logits = define("head_logits", SCHEMA, _reference, shapes)
