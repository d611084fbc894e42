"""`DeferredLogits`: a head's logits, which are computed only if something reads them.

They have a real place in autograd's graph, so any use gives the usual values and gradients. Casts,
views, scales and a cap only add a step. A cross-entropy then runs fused with the head.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8_compile.compat import patches
from fp8_compile.compat.modules import (
    make_wrapper_subclass,
    refuse_raw_access,
    return_and_correct_aliasing,
    saved_tensor_hooks,
    tree_map_only,
    untraced,
    without_torch_function,
)
from fp8_compile.model.logits import LOSSES, STEPS, Logits, Loss, Step, name_of

# These go around torch's dispatcher, to a tensor's memory or its class.
_NEED_MEMORY = (
    *("data_ptr", "untyped_storage", "storage", "numpy", "tolist", "array", "dlpack", "repr"),
    *("reduce_ex", "deepcopy", "format", "share_memory", "record_stream"),
)
_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
# After these, a loss must send its gradient through the logits.
_WATCH_GRADIENT = ("register_hook", "retain_grad")


class _Values:
    """A tensor that is made when it is first asked for.

    It is apart from its `DeferredLogits`, which autograd may save: they would never be freed.
    """

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self._make: Callable[[], Tensor] | None = make

    def get(self) -> Tensor:
        if self._make is not None:
            self._tensor, self._make = self._make(), None
        return self._tensor


@dataclass(eq=False)
class Source:
    """One call of a head. Its tensors are copies, so no later write can change the logits."""

    # The input, the weight and the bias or None. It is empty once the logits are computed.
    operands: Sequence[Any]
    # Computes the logits from the operands.
    linear: Callable[..., Tensor]
    # Takes the operands and a `Loss`, if a loss may still be fused. It gives None to decline.
    fused_loss: Callable[..., Tensor | None] | None
    hooks: object = field(default_factory=saved_tensor_hooks)
    waiting: list[weakref.ref[_Values]] = field(default_factory=list)

    def compute(self) -> None:
        """Compute all that is made of the logits, before anything can write to one of them."""
        if self.operands:
            as_given = torch.autocast(self.operands[0].device.type, enabled=False)
            with untraced(), torch.inference_mode(False), torch.no_grad(), as_given:
                for values in filter(None, [reference() for reference in self.waiting]):
                    values.get()
            self.operands, self.fused_loss = (), None


class DeferredLogits(Tensor):
    source: Source
    # How it is made of the head's result, or None if a loss could not take it.
    form: Logits | None
    _lazy: _Values
    _plain: tuple[object, Tensor] | None = None

    @staticmethod
    def __new__(
        cls, like: Tensor, device: torch.device, source: Source, make: Callable[[], Tensor]
    ) -> "DeferredLogits":
        geometry = like.shape, like.stride(), like.storage_offset()
        with torch.inference_mode(False):
            self = make_wrapper_subclass(cls, *geometry, dtype=like.dtype, device=device)
        refuse_raw_access(self)
        self.source, self.form, self._lazy = source, None, _Values(make)
        source.waiting.append(weakref.ref(self._lazy))
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @property
    def computed(self) -> Tensor:
        """The values, outside of autograd."""
        self.source.compute()
        return self._lazy.get()

    @property
    def can_fuse(self) -> bool:
        return bool(self.source.fused_loss and self.form)

    @property
    @torch.compiler.disable
    def plain(self) -> Tensor:
        """The same values and gradient in a plain tensor, which is what compiled code reads."""
        # An op in place gives this tensor another `grad_fn`, and new data gives it other values.
        state = self.grad_fn, self._lazy
        if self._plain is None or self._plain[0] != state:
            with torch.inference_mode(False), torch.enable_grad():
                self._plain = state, _Plain.apply(self)
        return self._plain[1]

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            return _call(func, args, kwargs or {})

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(op, args, kwargs or {})


patches.patch_graph_inputs(DeferredLogits, "plain")


def defer(source: Source) -> Tensor:
    return _Linear.apply(source, *source.operands)


def _call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    self, name = args[0] if args else None, name_of(func)
    if func == _SET_DATA:
        return _set_data(*args)
    if not isinstance(self, DeferredLogits):
        return func(*args, **kwargs)
    if func in LOSSES and (loss := _fused_loss(self, Step(func, args[1:], kwargs))) is not None:
        return loss
    if name in _WATCH_GRADIENT:
        self.source.fused_loss = None
    # Whoever detaches logits is about to read them, and may keep the result for long.
    is_plain = name in (*_NEED_MEMORY, "detach") or func == _GET_DATA
    return func(_Plain.apply(self) if is_plain else self, *args[1:], **kwargs)


def _set_data(self: DeferredLogits, values: Tensor) -> None:
    if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
        raise RuntimeError(
            "The .data of a fused head's logits can only be given a tensor of the same shape, "
            "dtype and device. Make a new tensor instead, or set quantize_head to False."
        )
    self.source.compute()
    own = values.new_empty_strided(self.shape, self.stride()).copy_(values.detach())
    self._lazy = _Values(lambda: own)


def _fused_loss(logits: DeferredLogits, call: Step) -> Tensor | None:
    source, form = logits.source, logits.form
    # A checkpoint runs its loss again in backward, when the logits may have been read.
    is_repeated = saved_tensor_hooks() != source.hooks
    if not (source.fused_loss and form and torch.is_grad_enabled()) or is_repeated:
        return None
    if not isinstance(loss := form.into(call), Loss):
        return None
    x, *parameters = source.operands
    for step in form.slices:
        x = step(x)
    result = source.fused_loss(x, *parameters, loss)
    is_upcast = torch.is_autocast_enabled(x.device.type)
    return result if result is None or is_upcast else result.to(logits.dtype)


def _dispatch(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    self, step = args[0] if args else None, Step(op, args[1:], kwargs)
    if isinstance(self, DeferredLogits) and (later := _after(self, step)) is not None:
        return later
    plain = tree_map_only(DeferredLogits, lambda x: x.computed, (args, kwargs))
    result = op(*plain[0], **plain[1])
    if torch.Tag.inplace_view in op.tags:
        return return_and_correct_aliasing(op, args, kwargs, result)
    return result


def _after(logits: DeferredLogits, step: Step) -> DeferredLogits | None:
    """The result of a step that need not be computed yet."""
    is_step = name_of(step.target) in (*STEPS, "detach") and _reads_only(step, logits)
    if not (logits.source.operands and is_step):
        return None
    memory, values = torch.empty(2**56, dtype=logits.dtype, device="meta"), logits._lazy
    like = memory.as_strided(logits.shape, logits.stride(), logits.storage_offset())
    like = step._replace(kwargs={k: x for k, x in step.kwargs.items() if k != "device"})(like)
    if like.dim() < 2:
        return None
    result = DeferredLogits(like, logits.device, logits.source, lambda: step(values.get()))
    # Gradients are off inside an `autograd.Function`, whose backward a fused loss would skip.
    if logits.form and torch.is_grad_enabled():
        result.form = logits.form.after(step, result)
    return result


def _reads_only(step: Step, x: Tensor) -> bool:
    """Whether a step writes to nothing, reads no other tensor, and stays on the device."""
    if step.target.overloadpacket.__name__.endswith("_"):
        return False
    is_here = step.kwargs.get("device", x.device) == x.device
    return is_here and not any(isinstance(y, Tensor) for y in (*step.args, *step.kwargs.values()))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Source, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        like = torch.empty(*x.shape[:-1], len(weight), dtype=x.dtype, device="meta")
        logits = DeferredLogits(like, x.device, source, partial(source.linear, x, weight, bias))
        logits.form = Logits(like.shape, x.device)
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs, rows = ctx.needs_input_grad[1:], grad.flatten(0, -2)
        return (
            None,
            grad @ weight if needs[0] else None,
            rows.T @ x.flatten(0, -2) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DeferredLogits) -> Tensor:
        return x.computed.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
