"""The softmax of a head's logits in plain torch. The CPU runs it, and the kernels must match it.

The gradient of a token's logits is its probabilities, less one at its target. The target's entry is
by far the largest, so it is kept apart in float32, as `own`. Only the other entries are quantized,
and the softmax bounds them, so they need no amax:

    for grad_input     over the token's largest, in the recipe's type
    for grad_weight    as they are and transposed, in e5m2, whose range keeps those down to 5e-10
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.ops.linear_reference import PIECE_ELEMENTS, padded, saturating_cast, unit_exponent

# The most tokens whose probabilities are held at once, where the caller only needs their sum.
GROUP = 8192
_FEWEST_AT_ONCE = 256
# Stands for the logarithm of zero, and leaves room to subtract a logit from it.
LOWEST = -1e30


def unit(dtype: torch.dtype) -> float:
    """How a probability of one is stored: in FP8, as the type's largest power of two."""
    return 2.0 ** unit_exponent(dtype) if dtype.itemsize == 1 else 1.0


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type for a weight's gradient before it is scaled, which could overflow a float16."""
    return torch.float32 if dtype == torch.float16 else dtype


def head_softmax(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offset: Tensor,
    target: Tensor,
    dither: Tensor,
    scale: float,
    cap: float | None,
    weight_t: Tensor | None,
    rows_dtype: torch.dtype,
    kept_dtype: torch.dtype | None,
    input_t: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return `losses`, `own`, `share`, `product` and `kept`, for logits that are never all held.

    A logit is `scale * z`, or `cap * tanh(scale * z)`, with z = x @ weight.T + offset + bias.
    `offset` has an entry for each token, and is added before z is rounded to the type of `x`.

    With g the other entries of the gradient of z, `share * product` is g @ weight_t.T, and `kept`
    is g.T * dither in `kept_dtype`, times that type's `unit`. Given `input_t`, `kept` is instead
    (g.T * dither) @ input_t.T. Both leave out `scale` and `cap`. One that is not wanted is empty.
    """
    step = max(_FEWEST_AT_ONCE, PIECE_ELEMENTS // len(weight))
    found: list[tuple[Tensor, ...]] = []
    total = x.new_zeros(weight.shape if input_t is not None else 0, dtype=torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        weight, right = weight.float(), None if weight_t is None else weight_t.float()
        for start in range(0, max(1, len(x)), step):
            rows = slice(start, start + step)
            z = torch.addmm(offset[rows, None].float(), x[rows].float(), weight.T).to(x.dtype)
            losses, own, share, others = _softmax(z.float(), bias, target[rows], scale, cap)
            product = kept = x.new_empty(0, dtype=torch.float32)
            if right is not None:
                left = _stored(others, rows_dtype).float()
                product = left @ right[:, : len(weight)].T / unit(rows_dtype)
            if kept_dtype is not None:
                kept = _stored(others * (share * dither[rows])[:, None], kept_dtype)
            if input_t is not None:
                total.addmm_(kept.T.float(), input_t[:, start : start + len(z)].T.float())
                kept = kept[:0]
            found.append((losses, own, share, product, kept.view(torch.uint8)))
    losses, own, share, product, kept = map(torch.cat, zip(*found, strict=True))
    if kept_dtype is None:
        kept = x.new_empty(0)
    elif input_t is not None:
        kept = (total / unit(kept_dtype)).to(sum_dtype(x.dtype))
    else:
        kept = F.pad(kept, (0, 0, 0, padded(len(x)) - len(x))).view(kept_dtype).T.contiguous()
    return losses, own, share, product, kept


def _stored(probabilities: Tensor, dtype: torch.dtype) -> Tensor:
    return saturating_cast(probabilities * unit(dtype), dtype)


def _softmax(
    z: Tensor, bias: Tensor | None, target: Tensor, scale: float, cap: float | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The losses, `own`, the largest of the other probabilities, and all of them over that one."""
    logits = scale * (z if bias is None else z + bias.float())
    slopes = torch.ones_like(logits[:, :1]).expand_as(logits)
    if cap is not None:
        logits = logits.tanh()
        logits, slopes = cap * logits, 1 - logits.square()
    at = target[:, None]
    chosen, rest = logits.gather(1, at), logits.scatter(1, at, -math.inf)
    top = rest.amax(1, keepdim=True).clamp_min(LOWEST)
    others = (rest - top).exp()
    mass, most = others.sum(1, keepdim=True), torch.maximum(top, chosen)
    total = mass * (top - most).exp() + (chosen - most).exp()
    share = (top - most).exp() / total
    own = -mass * share * slopes.gather(1, at)
    return (total.log() + (most - chosen))[:, 0], own[:, 0], share[:, 0], others * slopes
