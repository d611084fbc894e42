"""Let a weight take the call in `nn.Linear.forward` whole, before it reaches the dispatcher.

An ordinary `__torch_function__` would do that, and more. Torch's attention layers leave their fast
paths for any tensor that has one, which changes their results' padding and strides, and an input's
own subclass can no longer defer to `Tensor`'s. So this one exists only during that call.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from fp8_compile.compat.dynamo import never_compile_within
from fp8_compile.compat.modules import NO_TORCH_FUNCTION, without_torch_function

_FORWARD = nn.Linear.forward.__code__


class PlainLinears:
    """A weight's `__torch_function__`. `run` takes `F.linear`'s arguments, and may give None."""

    def __init__(self, run: Callable[..., Tensor | None]) -> None:
        self.run = run

    @never_compile_within
    def __get__(self, weight: Any, kind: type) -> Any:
        caller = sys._getframe(1)
        is_plain = caller.f_code is _FORWARD and _only_computes(caller.f_locals["input"])
        return self.call if is_plain else NO_TORCH_FUNCTION

    @never_compile_within
    def call(self, function: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
        with without_torch_function():
            result = self.run(*args)
        return function(*args) if result is None else result


def _only_computes(x: Any) -> bool:
    """Whether an op on `x` would go straight to its kernel: nothing records, casts or maps it."""
    return type(x) is Tensor and not (
        torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
        or x.is_neg()
        or x._is_zerotensor()
    )
