"""Give back the logits that the head's pass has taken out of a graph's results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_compile.backend import capture
from fp8_compile.backend.deferred_logits import DeferredLogits, Source, as_plain, defer
from fp8_compile.compat import dynamo
from fp8_compile.model.logits import Loss
from fp8_compile.ops.head.loss import head_loss
from fp8_compile.passes.family import Deferral


def with_logits(
    compiled: Callable[..., Any], deferrals: Sequence[Deferral], backend: Any
) -> Callable[..., Any]:
    """`backend` compiles a loss that follows the graph."""
    loss = torch.compile(_head_loss, backend=backend)

    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        results = list(compiled(*inputs))
        for deferral in deferrals:
            with torch.enable_grad():
                logits = _logits(results[min(deferral.results)], inputs, deferral, loss)
                for index, steps in deferral.results.items():
                    results[index] = functools.reduce(lambda x, step: step(x), steps, logits)
        return tuple(results)

    return run


def with_plain_inputs(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """For a piece of a graph that DDP has cut, which is compiled for plain logits."""

    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        return compiled(*(as_plain(x) if type(x) is DeferredLogits else x for x in inputs))

    return run


def _logits(
    x: Tensor, inputs: Sequence[Any], deferral: Deferral, loss: Callable[..., Tensor]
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

    def fused_loss(x: Tensor, weight: Tensor, bias: Tensor | None, given: Loss) -> Tensor:
        nonlocal is_unfused
        is_unfused, settings = False, given.settings.with_recipe_of(deferral.settings)
        with capture.running([fused], inputs_by_index):
            return loss(x, weight, bias, given.target, given.class_weights, settings.text())

    return defer(Source((x, weight, bias), linear, fused_loss))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The matmul that the graph would have called."""
    rows = x.flatten(0, -2)
    product = torch.mm(rows, weight.T) if bias is None else torch.addmm(bias, rows, weight.T)
    return product.unflatten(0, x.shape[:-1])


def _head_loss(*args: Any) -> Tensor:
    return head_loss(*args)
