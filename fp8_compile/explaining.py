"""`explain`: compile and run a model once, for the report alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from fp8_compile import _torch
from fp8_compile.backend import compile_graph
from fp8_compile.options import parse_options
from fp8_compile.report import Report, open_reports


def explain(
    model: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    backward: bool = False,
) -> Report:
    """Run `model(*args, **kwargs)` once under the fp8 backend, and say what was rewritten.

    It runs without gradients unless `backward` is set. The model's state and gradients, the tensors
    among the arguments and the random generators are left as they were.
    """
    parsed = parse_options(options)
    if isinstance(args, Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise ValueError(
            f"args must be a tuple of the model's arguments, not a {type(args).__name__}. "
            "Keyword arguments go in kwargs."
        )
    report = Report()

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return compile_graph(module, inputs, parsed, [report, *open_reports()])

    def run(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    with (
        _torch.throwaway_compiles(),
        _state_kept(getattr(model, "__self__", model)),
        torch.set_grad_enabled(backward),
    ):
        args, kwargs = _copies((args, dict(kwargs or {})))
        outputs = torch.compile(run, backend=backend, dynamic=False)(*args, **kwargs)
        if backward:
            _run_backward(outputs)
    return report


def _copies(arguments: Any) -> Any:
    """The arguments with their tensors copied. One that is passed twice stays one."""
    copies: dict[int, Tensor] = {}

    def copy(x: Tensor) -> Tensor:
        if id(x) not in copies and not isinstance(x, nn.Parameter):
            copies[id(x)] = x.detach().requires_grad_(x.requires_grad).clone()
        return copies.get(id(x), x)

    return _torch.tree_map_only(Tensor, copy, arguments)


def _run_backward(outputs: Any) -> None:
    """Backward to every leaf, with nothing written to `.grad`."""
    ends = [x for x in _torch.tree_leaves(outputs) if isinstance(x, Tensor) and x.grad_fn]
    if not ends:
        raise ValueError(
            "backward=True, but no tensor that the model returned has a gradient. Unfreeze a "
            "parameter, give an input that requires grad, or leave backward=False."
        )
    pending: list[Any] = [x.grad_fn for x in ends]
    seen, leaves = set(pending), []
    while pending:
        function = pending.pop()
        if isinstance(getattr(function, "variable", None), Tensor):
            leaves.append(function.variable)
        earlier = {before for before, _ in function.next_functions if before} - seen
        seen |= earlier
        pending += earlier
    torch.autograd.grad(ends, leaves, [torch.ones_like(x) for x in ends], allow_unused=True)


@contextmanager
def _state_kept(model: object) -> Iterator[None]:
    """Undo what a forward call does to modules' attributes and buffers, and to the generators."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    attributes = [dict(vars(module)) for module in modules]
    buffers = [dict(module.named_buffers(recurse=False)) for module in modules]
    # An embedding with max_norm is the one layer of torch's that writes to its own weight.
    written: list[Any] = [module.weight for module in modules if getattr(module, "max_norm", None)]
    written += [buffer for own in buffers for buffer in own.values()]
    values = [tensor.detach().clone() for tensor in written]
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        for tensor, value in zip(written, values, strict=True):
            tensor.data.copy_(value)
        for module, before, own in zip(modules, attributes, buffers, strict=True):
            vars(module).clear()
            vars(module).update(before)
            for name, buffer in own.items():
                setattr(module, name, buffer)
