"""Give back the logits that the head's pass has taken out of a graph's results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_compile.backend import capture
from fp8_compile.backend.deferred_logits import DeferredLogits, Source, defer
from fp8_compile.compat import dynamo
from fp8_compile.model.logits import Loss
from fp8_compile.ops.head.loss import head_loss
from fp8_compile.passes.family import Deferral

# Each is a compile, so a loss whose temperature or smoothing follows a schedule is soon left alone.
_MOST_SETTINGS = 4


def with_logits(
    compiled: Callable[..., Any], deferrals: Sequence[Deferral], backend: Any
) -> Callable[..., Any]:
    """`backend` compiles a loss that follows the graph."""
    compiled_loss, seen = torch.compile(_head_loss, backend=backend), set[str]()

    def loss_for(settings: str) -> Callable[..., Tensor] | None:
        if len(seen) < _MOST_SETTINGS:
            seen.add(settings)
        return compiled_loss if settings in seen else None

    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        results = list(compiled(*inputs))
        for deferral in deferrals:
            with torch.enable_grad():
                logits = _logits(results[min(deferral.results)], inputs, deferral, loss_for)
                for index, steps in deferral.results.items():
                    results[index] = functools.reduce(lambda x, step: step(x), steps, logits)
        return tuple(results)

    return run


def with_plain_inputs(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """For a piece of a graph that DDP has cut, which is compiled for plain logits."""

    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        return compiled(*(x.plain if type(x) is DeferredLogits else x for x in inputs))

    return run


def _logits(
    x: Tensor, inputs: Sequence[Any], deferral: Deferral, loss_for: Callable[[str], Any]
) -> Tensor:
    parameter = inputs[deferral.weight]
    weight = (parameter.T if deferral.is_transposed else parameter).to(x.dtype, copy=True)
    bias = None if deferral.bias is None else inputs[deferral.bias].to(x.dtype, copy=True)
    # DDP runs a piece of a graph on fake tensors while it compiles the next.
    if dynamo.is_compiling():
        return _linear(x, weight, bias)
    if deferral.entries is None:
        return defer(Source((x, weight, bias), capture.reported(_linear, []), None))
    fused, unfused = deferral.entries
    is_unfused, inputs_by_index = True, {deferral.weight: parameter}

    def linear(*operands: Any) -> Tensor:
        with capture.running([unfused] if is_unfused else [], inputs_by_index):
            return _linear(*operands)

    def fused_loss(x: Tensor, weight: Tensor, bias: Tensor | None, given: Loss) -> Tensor | None:
        nonlocal is_unfused
        settings = given.settings.with_recipe_of(deferral.settings).text()
        if (loss := loss_for(settings)) is None:
            return None
        is_unfused = False
        with capture.running([fused], inputs_by_index):
            return loss(x, weight, bias, given.target, given.class_weights, settings)

    return defer(Source((x, weight, bias), linear, fused_loss))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The matmul that the graph would have called."""
    rows = x.flatten(0, -2)
    product = torch.mm(rows, weight.T) if bias is None else torch.addmm(bias, rows, weight.T)
    return product.unflatten(0, x.shape[:-1])


def _head_loss(*args: Any) -> Tensor:
    return head_loss(*args)
