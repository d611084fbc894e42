"""`explain`: compile and run a model once, for the report alone."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from fp8_compile.backend import weight_cache
from fp8_compile.backend.capture import recording
from fp8_compile.backend.entry import Backend, compile_graph
from fp8_compile.compat import aot, dynamo
from fp8_compile.compat.modules import (
    autograd_history,
    drop_own_compile,
    tree_leaves,
    tree_map_only,
)
from fp8_compile.config.options import Options, parse_options
from fp8_compile.model import regions
from fp8_compile.ops.measure_error import with_figures
from fp8_compile.report import GraphOp, Report, exclude_patterns


def explain(
    model: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    backward: bool = False,
    accuracy: bool = False,
) -> Report:
    """Run `model(*args, **kwargs)` once under the fp8 backend, and say what was rewritten.

    It runs without gradients unless `backward` is set. The model's state and gradients, the
    arguments and the random generators are left as they were. With `accuracy`, each rewritten op is
    measured against the op that it replaced, and `report.exclude` names the inaccurate ones.
    """
    parsed = enabled_options(model) if options is None else parse_options(options)
    if accuracy:
        # A comparison reads its result on the host, which no CUDA graph can.
        parsed = replace(parsed, inductor={**parsed.inductor, "triton.cudagraphs": False})
    if isinstance(args, Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise ValueError(
            f"args must be a tuple of the model's arguments, not a {type(args).__name__}. "
            "Keyword arguments go in kwargs."
        )
    owner = getattr(model, "__self__", model)
    modules = list(owner.modules()) if isinstance(owner, nn.Module) else []
    parameters = {p for module in modules for p in module.parameters(recurse=False)}
    known, undo = set(modules), ExitStack()
    compiled_ops: list[GraphOp] = []

    class Explaining(Backend):
        def __call__(self, module: fx.GraphModule, inputs: Sequence[Any], **_: Any) -> Any:
            def inspect(joint: fx.Graph, found: Sequence[GraphOp]) -> None:
                written.extend(map(aot.input_index, aot.written_inputs(joint)))
                compiled_ops.extend(found)

            written: list[Any] = []
            # A function, such as one that adds a loss, shows its modules only now.
            roots = dynamo.frame_modules()
            reached = {part for root in roots for part in root.modules()} - known
            known.update(reached)
            recorder.know(roots)
            undo.enter_context(_state_kept(list(reached)))
            compiled = compile_graph(
                module, inputs, parsed, inspect=inspect, measures_error=accuracy
            )
            parameters.update(x for x in inputs if isinstance(x, nn.Parameter))
            changed = [inputs[index] for index in written if inputs[index] in parameters]
            undo.enter_context(_values_kept(changed))
            return compiled

    def run(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    with (
        dynamo.throwaway_compiles(),
        _state_kept(modules),
        undo,
        torch.set_grad_enabled(backward),
        recording() as recorder,
    ):
        recorder.know(modules[:1])
        undo.enter_context(weight_cache.CACHE.temporary_copies())
        # After a graph break, as at each of FSDP's blocks, a block would go to its own backend.
        for module in modules:
            drop_own_compile(module)
            vars(module).pop(regions.ATTRIBUTE, None)
        args, kwargs = _copies((args, dict(kwargs or {})), shared=[*modules, *parameters])
        try:
            outputs = torch.compile(run, backend=Explaining(), dynamic=False)(*args, **kwargs)
            if backward:
                _run_backward(outputs, parameters, accuracy)
        finally:
            measured = with_figures([x.op for x in compiled_ops])
        for compiled_op, op in zip(compiled_ops, measured, strict=True):
            compiled_op.op = op
    if accuracy:
        # Patterns match the names that a compile sees, which may be relative to a block.
        recorder.report.exclude = [*parsed.exclude, *exclude_patterns(measured)]
    return recorder.report


def enabled_options(model: object) -> Options:
    """The options that `enable` was given, relative to `model`, or else the defaults."""
    owner = getattr(model, "__self__", model)
    region = regions.region_of(owner) if isinstance(owner, nn.Module) else None
    if region is None:
        return parse_options()
    options: Options = region.compiler.options
    return options.relative_to(region.name) if region.name else options


def _copies(arguments: Any, shared: Sequence[object]) -> Any:
    """The arguments with their tensors and caches copied. One that is passed twice stays one."""
    copies: dict[int, Any] = {id(x): x for x in shared}

    def copied(x: Any) -> Any:
        if id(x) in copies or isinstance(x, nn.Parameter) or callable(x):
            return copies.get(id(x), x)
        if isinstance(x, Tensor):
            copies[id(x)] = x.detach().requires_grad_(x.requires_grad).clone()
        elif hasattr(x, "__dict__"):
            # An object that cannot be copied, such as one with a lock, is passed as it is.
            with suppress(TypeError, RuntimeError):
                copies[id(x)] = copy.deepcopy(x, dict(copies))
        return copies.get(id(x), x)

    return tree_map_only(object, copied, arguments)


def _tensors(outputs: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(outputs):
        if isinstance(leaf, Tensor):
            yield leaf
        elif is_dataclass(leaf):
            yield from _tensors([getattr(leaf, field.name) for field in fields(leaf)])


def _run_backward(outputs: Any, parameters: set[nn.Parameter], as_in_training: bool) -> None:
    """Backward to every leaf, with each `.grad` left as it was."""
    ends = [x for x in _tensors(outputs) if x.grad_fn]
    if not ends:
        raise ValueError(
            "backward=True, but no tensor that the model returned has a gradient. Unfreeze a "
            "parameter, give an input that requires grad, or leave backward=False."
        )
    if as_in_training:
        # A scalar is a loss. A gradient made up for the logits beside it would drown the real one.
        ends = [x for x in ends if x.dim() == 0] or ends
    steps = list(autograd_history(x.grad_fn for x in ends))
    leaves = [x.variable for x in steps if isinstance(getattr(x, "variable", None), Tensor)]
    # Accuracy is measured with random gradients, because FP8 holds ones without error.
    generator = torch.Generator().manual_seed(0)
    starts = [
        torch.randn(x.shape, generator=generator, device="cpu").to(x)
        if as_in_training and x.dim()
        else torch.ones_like(x)
        for x in ends
    ]
    if not any(step.name() == "CheckpointFunctionBackward" for step in steps):
        torch.autograd.grad(ends, leaves, starts, allow_unused=True)
        return
    # A reentrant checkpoint works only with a backward that writes `.grad`.
    gradients = {leaf: leaf.grad for leaf in (*leaves, *parameters)}
    try:
        for leaf in gradients:
            leaf.grad = None
        torch.autograd.backward(ends, starts)
    finally:
        for leaf, gradient in gradients.items():
            leaf.grad = gradient


@contextmanager
def _values_kept(tensors: Sequence[Tensor]) -> Iterator[None]:
    values = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data.copy_(value)


@contextmanager
def _state_kept(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Undo what a forward call does to modules' attributes and buffers, and to the generators."""
    attributes = [dict(vars(module)) for module in modules]
    buffers = [dict(module.named_buffers(recurse=False)) for module in modules]
    # An embedding with max_norm is the one layer of torch's that writes to its own weight.
    written: list[Any] = [module.weight for module in modules if getattr(module, "max_norm", None)]
    written += [buffer for own in buffers for buffer in own.values()]
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices=gpus), _values_kept(written):
            yield
    finally:
        for module, before, own in zip(modules, attributes, buffers, strict=True):
            vars(module).clear()
            vars(module).update(before)
            for name, buffer in own.items():
                setattr(module, name, buffer)
