"""`fp8.head_loss`: the cross-entropy of a head's logits, with its derivative in FP8.

It stands in Dynamo's graph, and AOTAutograd traces it into `head_softmax` and the ops around that.
"""

import json
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.compat import aot
from fp8_compile.config import devices
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops import measure_error as error_ops
from fp8_compile.ops.head import reference
from fp8_compile.ops.library import define_differentiable, define_from
from fp8_compile.ops.linear_reference import padded

# So many of a weight's rows give a mean that is close enough to centre it.
_SAMPLED_ROWS = 512
# Neighbouring Fibonacci numbers, which spread the factors of any run of tokens evenly.
_DITHER_STEP, _DITHER_PERIOD = 610, 987
SOFTMAX_SCHEMA = (
    "(Tensor x, Tensor weight, Tensor? bias, Tensor offset, Tensor target, Tensor dither,"
    " float scale, float? cap, Tensor? weight_t, ScalarType rows_dtype, ScalarType? kept_dtype,"
    " Tensor? input_t) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)


@define_from(reference, SOFTMAX_SCHEMA)
def head_softmax(
    x: Tensor,
    weight: Tensor,
    weight_t: Tensor | None,
    kept_dtype: torch.dtype | None,
    input_t: Tensor | None,
    **_: Any,
) -> tuple[Tensor, ...]:
    vectors = (x.new_empty(x.size(0), dtype=torch.float32) for _ in range(3))
    product = x.new_empty(0 if weight_t is None else x.shape, dtype=torch.float32)
    if kept_dtype is None:
        kept = x.new_empty(0)
    elif input_t is None:
        kept = x.new_empty(weight.size(0), padded(x.size(0)), dtype=kept_dtype)
    else:
        kept = x.new_empty(weight.shape, dtype=reference.sum_dtype(x.dtype))
    return *vectors, product, kept


class Settings(NamedTuple):
    """What `head_loss` takes besides tensors. `scale` and `cap` are those of `head_softmax`."""

    scale: float = 1.0
    cap: float | None = None
    # As in `F.cross_entropy`.
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    # The type of the gradient in grad_input, and whether grad_weight is in FP8 too.
    gradient: str = "e4m3"
    quantizes_grad_weight: bool = True
    # For `explain(accuracy=True)`: the keys under which to compare grad_input and grad_weight.
    watched: tuple[int, int] | None = None

    def text(self) -> str:
        return json.dumps(self)

    def with_recipe_of(self, other: "Settings") -> "Settings":
        names = "gradient", "quantizes_grad_weight", "watched"
        return self._replace(**{name: getattr(other, name) for name in names})

    @property
    def slope(self) -> float:
        """The constant factor in the derivative of a logit."""
        return self.scale * (self.cap or 1.0)


@define_differentiable(
    "(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weights, str settings)"
    " -> Tensor"
)
def head_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weights: Tensor | None,
    settings: str,
) -> Tensor:
    """The loss in float32. `x` has a row for each of `target`, in any shape."""
    parsed = Settings(*json.loads(settings))
    is_counted = target.flatten() != parsed.ignore_index
    classes = torch.where(is_counted, target.flatten(), 0)
    aot.assert_on_device(
        ((classes >= 0) & (classes < weight.size(0))).all(),
        "A target of cross_entropy is neither a row of the head nor ignore_index.",
    )
    counts = is_counted.float()
    if class_weights is not None:
        counts = counts * class_weights[classes].float()
    # A single gradient for the whole loss lets forward add up grad_weight, a group at a time.
    is_short = aot.statically_known_true(target.numel() <= reference.GROUP)
    adds_early = parsed.reduction != "none" and not is_short and bias is None
    rows = x.reshape(-1, x.size(-1))
    loss = _HeadLoss.apply(rows, weight, bias, classes, counts, parsed, adds_early)
    if parsed.reduction == "none":
        return loss.view(target.shape)
    return loss.sum() / counts.sum() if parsed.reduction == "mean" else loss.sum()


class _HeadLoss(torch.autograd.Function):
    """Each token's loss times its count. With `adds_early`, it is the sum of those."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        x, weight, bias, target, counts, settings, adds_early = args
        facts, needs = devices.facts(x.device), ctx.needs_input_grad
        mean, smoothing = _mean_row(weight, settings), settings.label_smoothing * settings.scale
        # GPT-2's logits are all near -100, where bfloat16 has steps of 0.5. The softmax does not
        # depend on that offset, so it is taken out before they are rounded.
        offset = -(x.float() * mean).sum(1).to(x.dtype)
        weight_t = input_t = kept_dtype = None
        if needs[0]:
            weight_t, weight_scale = _transposed(weight.float() - mean, "columns")
        if needs[1] or needs[2]:
            kept_dtype = facts.e5m2 if settings.quantizes_grad_weight else x.dtype
        input_scale, dither = None, _dither(target)
        if needs[1] and adds_early:
            input_t, input_scale = _input_operand(x, counts / dither, settings)
        losses, own, share, product, kept = head_softmax(
            *(x, weight, bias, offset, target, dither, settings.scale, settings.cap),
            *(weight_t, facts.dtype(settings.gradient), kept_dtype, input_t),
        )
        own, centred = own * settings.slope + smoothing, weight[target].float() - mean
        if smoothing:
            # Smoothing adds its share of the target's logit, less the mean logit.
            lead = 0.0 if bias is None else bias[target].float() - bias.float().mean()
            losses = losses + smoothing * ((x.float() * centred).sum(1) + lead)
        grad_input = None
        if needs[0]:
            # A token's gradients sum to zero over the vocabulary, so the mean row adds nothing.
            others = product * (share * settings.slope)[:, None] * weight_scale.T
            # The target's row is rounded like the others, so that a perfect prediction has no
            # gradient on average. The weight's rounding errors would push the same way each step.
            rounded = (centred / weight_scale.T).to(facts.e4m3).float() * weight_scale.T
            grad_input = linear_ops.snapshot((others + own[:, None] * rounded).to(x.dtype))
        ctx.settings, ctx.adds_early = settings, adds_early
        compared = (weight, bias) if settings.watched else ()
        ctx.save_for_backward(x, target, counts, own, grad_input, kept, input_scale, *compared)
        losses = torch.where(counts == 0, 0.0, losses * counts)
        return losses.sum() if adds_early else losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, target, counts, own, grad_input, kept, input_scale, *compared = ctx.saved_tensors
        # Where no token counts, a mean's gradient is infinite, and torch still gives zeros.
        grads = torch.where(counts == 0, 0.0, grad * counts)
        settings, needs, undithered = ctx.settings, ctx.needs_input_grad, grads / _dither(target)
        grad_weight = grad_bias = None
        evenly = settings.label_smoothing * settings.scale / max(1, kept.size(0))
        if needs[0]:
            grad_input = (grad_input * grads[:, None]).to(x.dtype)
        if needs[1]:
            if ctx.adds_early:
                factor = torch.where((counts != 0).any(), grad, 0.0) * input_scale
                grad_weight = (kept.float() * factor).to(x.dtype)
            else:
                grad_weight = _weight_product(kept, x, undithered, settings)
            weighted = x.float() * grads[:, None]
            if evenly:
                grad_weight = (grad_weight - evenly * weighted.sum(0)).to(x.dtype)
            grad_weight = _add_rows(grad_weight, target, weighted * own[:, None])
        if needs[2]:
            sums = (kept[:, : x.size(0)].float() * undithered).sum(1)
            sums = sums * (settings.slope / reference.unit(kept.dtype)) - evenly * grads.sum()
            grad_bias = sums.index_add(0, target, own * grads).to(x.dtype)
        if settings.watched:
            exact = _exact_gradients(x, *compared, target=target, grads=grads, settings=settings)
            grad_input, grad_weight = (
                None if got is None else error_ops.compare(got, wanted, [], [], None, key)
                for got, wanted, key in zip(
                    (grad_input, grad_weight), exact, settings.watched, strict=True
                )
            )
        return grad_input, grad_weight, grad_bias, None, None, None, None


def _dither(target: Tensor) -> Tensor:
    """A factor for each token's probabilities, spread evenly over one power of two.

    A new head gives all tokens nearly the same ones. They would all be rounded the same way, in a
    sum that nearly cancels against the targets.
    """
    places = torch.arange(target.size(0), device=target.device) % _DITHER_PERIOD
    return ((places * _DITHER_STEP % _DITHER_PERIOD).float() / -_DITHER_PERIOD).exp2()


def _mean_row(weight: Tensor, settings: Settings) -> Tensor:
    """What can be taken from every row of the weight without changing the probabilities."""
    if settings.cap is not None:
        return weight.new_zeros(1, weight.size(1), dtype=torch.float32)
    step = 1 if settings.label_smoothing else max(1, weight.size(0) // _SAMPLED_ROWS)
    return weight[::step].float().mean(0, keepdim=True)


def _transposed(matrix: Tensor, extent: str) -> tuple[Tensor, Tensor]:
    (amax,) = linear_ops.amax(matrix, [extent])
    return linear_ops.quantize(matrix, amax, devices.facts(matrix.device).e4m3, False, True)


def _input_operand(x: Tensor, factors: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """`data` and `scale` of the right operand of grad_weight. Each token has its factor in it."""
    weighted = x.float() * factors[:, None]
    if settings.quantizes_grad_weight:
        data, scale = _transposed(weighted, "tensor")
    else:
        data = F.pad(weighted.T, (0, padded(x.size(0)) - x.size(0))).to(x.dtype)
        scale = weighted.new_ones(1)
    return data, scale * settings.slope


def _weight_product(kept: Tensor, x: Tensor, grads: Tensor, settings: Settings) -> Tensor:
    input_t, scale = _input_operand(x, grads, settings)
    if not settings.quantizes_grad_weight:
        product = kept @ input_t.T
        return product if settings.slope == 1 else product * settings.slope
    kept_scale = scale.new_full((1,), 1 / reference.unit(kept.dtype))
    return linear_ops.scaled_mm(kept, kept_scale, input_t, scale, None, x.dtype, False)


def _add_rows(matrix: Tensor, at: Tensor, rows: Tensor) -> Tensor:
    """`index_add` that sums in float32, since a frequent word is the target of many tokens."""
    order = torch.arange(at.size(0), device=at.device)
    first = order.new_full(matrix.shape[:1], at.size(0)).scatter_reduce(0, at, order, "amin")[at]
    sums = torch.zeros_like(rows).index_add(0, first, rows)
    return matrix.index_put((at,), (matrix[at] + sums[first]).to(matrix.dtype))


def _exact_gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, target: Tensor, grads: Tensor, settings: Any
) -> tuple[Tensor, Tensor]:
    x, weight, slopes = x.float(), weight.float(), settings.slope
    logits = settings.scale * F.linear(x, weight, None if bias is None else bias.float())
    if settings.cap is not None:
        logits, slopes = settings.cap * logits.tanh(), slopes * (1 - logits.tanh().square())
    smoothing, words = settings.label_smoothing, torch.arange(weight.size(0), device=x.device)
    wanted = (target[:, None] == words) * (1 - smoothing) + smoothing / weight.size(0)
    gradient = (logits.softmax(1) - wanted) * slopes * grads[:, None]
    return gradient @ weight, gradient.T @ x
