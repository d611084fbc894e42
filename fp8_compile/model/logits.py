"""What a model does to its logits between the head and a cross-entropy, as far as that can fuse.

The steps come from Dynamo's graph or from eager calls, so they are known by their names.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.compat import aot
from fp8_compile.config.selection import DTYPES
from fp8_compile.ops.head.loss import Settings

LOSSES = (F.cross_entropy, F.nll_loss)
_COPIES = ("float", "half", "bfloat16", "to", "to_copy", "type", "contiguous", "clone", "alias")
_RESHAPES = ("view", "unsafe_view", "reshape", "flatten", "squeeze", "unsqueeze")
_TRANSPOSES = ("transpose", "permute", "movedim", "swapaxes")
_SLICES = ("getitem", "slice", "select", "narrow")
_SCALES = ("mul", "div", "truediv")
STEPS = (*_COPIES, *_RESHAPES, *_TRANSPOSES, *_SLICES, *_SCALES, "tanh", "log_softmax")


def name_of(target: Any) -> str:
    """One name for a method, a function and an ATen op that do the same."""
    return getattr(getattr(target, "overloadpacket", target), "__name__", str(target)).strip("_")


class Step(NamedTuple):
    """A call that takes the logits first. `target` is a function, or the name of a method."""

    target: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def __call__(self, x: Any) -> Any:
        if isinstance(self.target, str):
            return getattr(x, self.target)(*self.args, **self.kwargs)
        return self.target(x, *self.args, **self.kwargs)

    @property
    def dim(self) -> Any:
        return self.args[0] if self.args else self.kwargs.get("dim")


class Loss(NamedTuple):
    """The arguments of `head_loss` that come from the loss."""

    target: Any
    class_weights: Any
    settings: Settings


@dataclass(frozen=True)
class Logits:
    """`scale * head(x)` or `cap * tanh(scale * head(x))`, where x is the input after `slices`."""

    shape: Sequence[Any]
    device: torch.device
    slices: tuple[Step, ...] = ()
    scale: float = 1.0
    cap: float | None = None
    is_reshaped: bool = False
    # Whether the vocabulary has moved from the last dimension to the second.
    is_transposed: bool = False
    is_normalized: bool = False

    def after(self, step: Step, result: Tensor) -> "Logits | None":
        """None if the step cannot be fused. Only the shape, type and device of `result` count."""
        name, last = name_of(step.target), len(self.shape) - 1
        if name not in STEPS or str(step.target).endswith("_") or "out" in step.kwargs:
            return None
        if result.dtype not in DTYPES or result.device != self.device or result.dim() < 2:
            return None
        same = replace(self, shape=result.shape)
        if name in _COPIES:
            return same
        if name == "log_softmax":
            is_over_words = step.dim in ((1, -last) if self.is_transposed else (last, -1))
            return replace(same, is_normalized=True) if is_over_words else None
        if name in (*_SCALES, "tanh"):
            return None if self.is_normalized else same._scaled(name, step)
        if self.is_transposed:
            return None
        if name in _TRANSPOSES:
            return same._transposed(step)
        if not aot.statically_known_true(result.size(-1) == self.shape[-1]):
            return None
        if name in _RESHAPES:
            return replace(same, is_reshaped=True)
        if name != "getitem" and step.dim in (last, -1):
            return same if result.dim() == last + 1 else None
        if self.is_reshaped or (name == "getitem" and not _keeps_last(step.args[0], last + 1)):
            return None
        return replace(same, slices=(*self.slices, step))

    def _scaled(self, name: str, step: Step) -> "Logits | None":
        if name == "tanh":
            return replace(self, cap=1.0) if self.cap is None else None
        number = step.args[0] if len(step.args) == 1 and not step.kwargs else None
        if not isinstance(number, int | float) or not 0 < number < float("inf"):
            return None
        factor = number if name == "mul" else 1 / number
        if self.cap is None:
            return replace(self, scale=self.scale * factor)
        return replace(self, cap=self.cap * factor)

    def _transposed(self, step: Step) -> "Logits | None":
        # Each dimension has a size of its own, which shows where it goes.
        sizes = list(range(2, len(self.shape) + 2))
        moved = list(step(torch.empty(sizes, device="meta")).shape)
        is_second = moved == [sizes[0], sizes[-1], *sizes[1:-1]]
        return replace(self, is_transposed=len(sizes) > 2) if is_second else None

    def into(self, step: Step, value_of: Any = lambda x: x) -> Loss | str:
        """The call of one of `LOSSES` as a `Loss`, or why it cannot be fused.

        `value_of` gives the tensor that an argument stands for.
        """
        call = inspect.signature(step.target).bind(None, *step.args, **step.kwargs)
        call.apply_defaults()
        given, target = call.arguments, value_of(call.arguments["target"])
        smoothing, n_words = given.get("label_smoothing", 0.0), self.shape[1]
        settings = Settings(
            self.scale, self.cap, given["ignore_index"], given["reduction"], smoothing
        )
        token_sizes = (self.shape[0], *self.shape[2:])
        if step.target is F.nll_loss and not self.is_normalized:
            return "no log_softmax comes before its nll_loss"
        if not (len(self.shape) == 2 or self.is_transposed):
            return "its loss does not run over the vocabulary"
        if not (
            _is_like(target, token_sizes, self.device)
            and target.dtype == torch.int64
            and given["size_average"] is given["reduce"] is None
            and type(settings.ignore_index) is int
            and settings.reduction in ("none", "mean", "sum")
            and isinstance(smoothing, int | float)
            and 0 <= smoothing <= 1
        ):
            return "its loss does not take one word for each token, with constant arguments"
        if given["weight"] is not None:
            weights = value_of(given["weight"])
            if not _is_like(weights, [n_words], self.device) or weights.requires_grad:
                return "its class weights are not a constant for each word"
        if smoothing and (self.cap is not None or given["weight"] is not None):
            return "its loss has label smoothing together with a cap or with class weights"
        return Loss(given["target"], given["weight"], settings)


def _is_like(x: object, shape: Sequence[Any], device: torch.device) -> bool:
    if not isinstance(x, Tensor) or not aot.is_plain(x) or x.device != device:
        return False
    return x.dim() == len(shape) and all(
        aot.size_hint(a) == aot.size_hint(b) for a, b in zip(x.shape, shape, strict=True)
    )


def _keeps_last(index: Any, n_dimensions: int) -> bool:
    """Whether an index only picks tokens, by constant positions and by ranges."""
    entries = list(index) if isinstance(index, tuple) else [index]
    if not all(x is Ellipsis or type(x) in (int, slice) for x in entries):
        return False
    if entries[-1:] in ([Ellipsis], [slice(None)]):
        return True
    return Ellipsis not in entries and len(entries) < n_dimensions
