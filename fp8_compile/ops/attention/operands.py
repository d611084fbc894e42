"""The op `fp8.attention`, and the plain torch ops that make its operands.

The pass traces `quantized_attention` into the graph, where Inductor fuses those ops with the ones
that produce the keys and values. Real keys, values and queries each have a large common part, which
FP8 would round with them. So each is taken out, in a way that leaves the result the same:

    keys       less their centre, which moves all of a query's scores alike
    values     less their centre, which is added to the result
    queries    less their part along one direction, whose product with each key is not quantized
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.config import devices
from fp8_compile.ops.attention import reference
from fp8_compile.ops.attention.reference import KEYS, LOG2_E, LOWEST, in_column_order, in_two_parts
from fp8_compile.ops.library import define_from

SCHEMA = (
    "(Tensor query, Tensor direction, Tensor key, Tensor key_scale, Tensor along, Tensor value,"
    " Tensor value_scale, Tensor value_centre, Tensor? bias, SymInt n_keys, bool is_causal,"
    " int[] order) -> Tensor"
)
# A centre is taken from so many tokens.
_SAMPLES = 128
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
# A key whose mask is this far below the highest has no weight.
_HIDDEN = 1e4
# The values' scale leaves room for their centre to be rounded.
_ROOM = 1.125
_TINY = torch.finfo(torch.float32).tiny


@define_from(reference, SCHEMA)
def attention(query: Tensor, order: Sequence[int], **_: Any) -> Tensor:
    return reference.empty_result(query, order)


def quantized_attention(*tensors: Any, **settings: Any) -> Tensor:
    return attention(*operands(*tensors, **settings))


def operands(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    scale: float,
    is_causal: bool,
    order: Sequence[int],
) -> tuple[Any, ...]:
    """The arguments of `attention`, from tensors of `[batch, heads, tokens, width]`.

    `mask` is added to each query's scores.
    """
    (batch, n_heads, _, width), n_keys = query.shape, key.size(2)
    dtype, padding = devices.facts(query.device).e4m3, (n_keys + KEYS - 1) // KEYS * KEYS - n_keys
    bias = visible = None
    if mask is not None:
        bias = mask.expand(batch, n_heads, query.size(2), n_keys)[:, 0, 0].float()
        visible = (bias > -math.inf) & (bias >= bias.amax(1, keepdim=True) - _HIDDEN)
        visible = visible[:, None, :, None]
        bias = torch.where(bias == -math.inf, bias, bias.clamp_min(LOWEST) * LOG2_E)
        bias = in_column_order(F.pad(bias, (0, padding), value=-math.inf), 1)

    def centred(x: Tensor, centre: Tensor) -> Tensor:
        return x.float() - centre if visible is None else (x.float() - centre) * visible

    def cast(x: Tensor, scale: Tensor) -> Tensor:
        return F.pad(x * scale.reciprocal(), (0, 0, 0, padding))

    # One set of small kernels finds all three.
    samples = [_sample(query, None), _sample(key, visible), _sample(value, visible)]
    centres = _centre(torch.cat(samples, 1)).split([x.size(1) for x in samples], 1)
    direction = centres[0] / centres[0].abs().amax(3, keepdim=True).clamp_min(_TINY)
    key = centred(key, centres[1])
    key_scale = _scale(key.abs().amax(3, keepdim=True).amax(2, keepdim=True), dtype)
    value_scale = _scale(centred(value, centres[2]).abs().amax(2, keepdim=True) * _ROOM, dtype)
    value_centre = _on_grid(centres[2], value_scale, dtype)
    value = centred(value, value_centre)
    by_group = direction.view(batch, key.size(1), -1, 1, width)
    along = (key[:, :, None] * by_group).sum(4) / key_scale
    return (
        query,
        direction[:, :, 0],
        in_column_order(cast(key, key_scale), 2).to(dtype),
        key_scale[:, :, 0, 0] * (scale * LOG2_E),
        in_two_parts(in_column_order(F.pad(along.flatten(1, 2), (0, padding)), 2)),
        cast(value, value_scale).mT.contiguous().to(dtype),
        value_scale[:, :, 0],
        value_centre[:, :, 0],
        *(bias, n_keys, is_causal, order),
    )


def _scale(amax: Tensor, dtype: torch.dtype) -> Tensor:
    return (amax / torch.finfo(dtype).max).clamp_min(_TINY)


def _on_grid(centre: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest value that FP8 holds exactly, unless the centre is beyond all of those.

    A sink token has most of the weight and a value near zero, which then stays near zero.
    """
    steps = centre / scale
    bits = steps.view(torch.int32)
    rounded = ((bits + 0x80000) & -0x100000).view(torch.float32)
    return torch.where(steps.abs() <= torch.finfo(dtype).max, rounded * scale, centre)


def _sample(x: Tensor, visible: Tensor | None) -> Tensor:
    """Some of the tokens, with zeros for what is masked or not finite."""
    # The steps are uneven, so that they do not keep to one column of an image.
    steps = torch.arange(_SAMPLES, device=x.device, dtype=torch.float32) * _GOLDEN_RATIO
    picks = ((steps - steps.floor()) * x.size(2)).long()
    sample = x[:, :, picks].float()
    counts = sample.abs() < math.inf
    return sample.where(counts if visible is None else counts & visible[:, :, picks], 0)


def _centre(sample: Tensor) -> Tensor:
    """The mean of the tokens that are not zero, in which a huge one counts for little."""
    sizes = sample.abs().amax(3, keepdim=True)
    counts, logs = (sizes > 0).float(), sizes.clamp_min(_TINY).log2()
    usual = (logs * counts).sum(2, keepdim=True) / counts.sum(2, keepdim=True).clamp_min(1)
    weights = counts * (-2 * (logs - usual - 1).clamp_min(0)).exp2()
    return (sample * weights).sum(2, keepdim=True) / weights.sum(2, keepdim=True).clamp_min(_TINY)
