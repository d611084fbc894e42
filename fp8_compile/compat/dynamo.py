"""Dynamo's private APIs.

The functions that read the traced frame work only while a backend is being called.
"""

import functools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo import config as dynamo_config
from torch._dynamo import (
    convert_frame,
    eval_frame,
    mark_static_address,
    register_backend,
    reset_code,
)
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import (
    is_in_any_mode_without_ignore_compile_internals as _is_in_foreign_mode,
)
from torch.utils._pytree import tree_leaves

from fp8_compile.compat.modules import (
    COMPILED,
    SHARDED,
    in_autograd_function,
    is_sharded,
    modules_called_in,
)

__all__ = ["mark_static_address", "register_backend"]


def frame_modules() -> list[nn.Module]:
    """For each tensor that the frame reads, the outermost module on the way to it."""
    return [module for module, _ in _frame_modules()]


def _frame_modules() -> list[tuple[nn.Module, Any]]:
    frame = _traced_frame()
    scope = {"G": frame.global_scope, "L": frame.local_scope}
    values: Any = {}
    found = {}
    for source in getattr(frame, "input_source_to_var", frame.input_source_to_sizes_strides):
        path: list[Any] = [source]
        while hasattr(path[-1], "base"):
            path.append(path[-1].base)
        for step in reversed(path):
            try:
                value = step.get_value(scope, {}, values)
            except Exception:  # A value that Dynamo made up is in neither scope.
                break
            if isinstance(value, nn.Module):
                module = getattr(value, COMPILED, value)
                found[id(module)] = module, step
                break
    return list(found.values())


def _traced_frame() -> Any:
    """What Dynamo knows of the frame whose graph is being compiled."""
    if ahead := _aot_compile_variables():
        return ahead["graph_capture_output"].output_graph
    return InstructionTranslator.current_tx().output


def _aot_compile_variables() -> dict[str, Any]:
    """The local variables of `aot_compile` if that is the caller, and otherwise an empty dict.

    `aot_compile` ends the trace before it calls the backend, so only it still has the frame.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return next((x.f_locals for x in frames if x.f_code.co_name == "aot_compile_fullgraph"), {})


def as_backend_result(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """`aot_compile` needs a result that can be saved, and torch 2.11 wraps only Inductor's."""
    return (
        BundledAOTAutogradSerializableCallable(compiled) if _aot_compile_variables() else compiled
    )


def is_serialized() -> bool:
    """Whether torch may save what AOTAutograd compiles, and later run it without our wrappers."""
    return bool(_aot_compile_variables()) or dynamo_config.caching_precompile


def guard_on_attribute(owner: str, name: str) -> None:
    """Have the frame compiled again for a module with another `module.<owner>.<name>`."""
    for module, source in _frame_modules():
        if owner in vars(module):
            attribute = AttrSource(AttrSource(source, owner), name)
            install_guard(attribute.make_guard(GuardBuilder.CONSTANT_MATCH))


def guard_on_sharding() -> None:
    """Have the frame compiled again for a module of the same class that FSDP manages."""
    absent = functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=SHARDED)
    for module, source in _frame_modules():
        if not is_sharded(module):
            install_guard(source.make_guard(absent))


def real_inputs(module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """`inputs`, with the user's tensors in place of the fake ones that DDP gives a split graph.

    An input that an earlier piece of the graph computes stays fake, and keeps its `grad_fn`.
    """
    found = []
    for node, given in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if is_fake(given):
            argument = node.meta.get("grapharg")
            given = argument.example if argument else node.meta.get("example_value", given)
        found.append(given)
    return found


def guard_on_autograd_function() -> None:
    """Have the frame compiled again where `in_autograd_function` gives another answer."""
    if _aot_compile_variables():
        return
    module = InstructionTranslator.current_tx().import_source(__name__)
    answer = CallFunctionNoArgsSource(AttrSource(module, in_autograd_function.__name__))
    install_guard(answer.make_guard(GuardBuilder.CONSTANT_MATCH))


def running_modules() -> list[nn.Module]:
    """The modules that are running inside this `torch.compile` call, because of graph breaks."""
    return list(modules_called_in(_frames_of_call()))


def backend_of_running_call() -> Any:
    """The backend of the innermost `torch.compile` call on the stack, or None."""
    if not (frames := _frames_of_call()):
        return None
    call = eval_frame.innermost_backend(frames[0].f_locals["callback"])
    return getattr(call, "compiler_fn", call)


def is_compiling() -> bool:
    """Whether this thread is inside a compile, which runs matmuls of its own."""
    return TracingContext.try_get() is not None


def cannot_compile(arguments: Iterable[object]) -> bool:
    """Whether Dynamo would give up on a call with these arguments, and then on all later ones.

    It does under `torch.func`, under a mode such as a FLOP counter, and for some layouts.
    """
    if torch._C._functorch.peek_interpreter_stack() is not None or _is_in_foreign_mode():
        return True
    tensors = (x for x in arguments if isinstance(x, Tensor))
    return any(x.layout is not (torch.jagged if x.is_nested else torch.strided) for x in tensors)


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Have Dynamo start no graph at this function. It still traces through it."""
    eval_frame.skip_code(function.__code__)


def never_compile_within(function: Any) -> Any:
    """Have Dynamo start no graph at this function or at any that it calls, at no cost per call.

    Torch calls a tensor subclass's hooks from eager code too, such as that after a graph break.
    """
    skip = FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, FrameExecStrategy(skip, skip))
    return function


def compiled_call_arguments() -> list[Any]:
    """The leaves of the arguments of the innermost running call of a compiled function."""
    given = [(x.f_locals["args"], x.f_locals["kwargs"]) for x in _frames_of_call()[:1]]
    return tree_leaves(given)


def _frames_of_call() -> list[FrameType]:
    """The Python frames from the innermost call of a compiled function down to the caller."""
    frames = []
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        frames.append(frame)
        if (frame.f_code.co_name, frame.f_code.co_filename) == _COMPILE_CALL:
            return frames[::-1]
    return []


_COMPILE_CALL = "compile_wrapper", eval_frame.__file__


def compile_call_state() -> dict[str, Any]:
    """A dict that all the graphs of one `torch.compile` call share."""
    return vars(_backend_of_call()).setdefault("_fp8_compile_state", {})


def _backend_of_call() -> Any:
    backend = _aot_compile_variables().get("backend") or _traced_frame().compiler_fn
    # Under DDP, this is a method of the graph splitter, which is made anew for each frame.
    return getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)


@contextmanager
def throwaway_compiles() -> Iterator[None]:
    """Compile without spending the few recompiles that Dynamo allows each function.

    Functions that had no compiled code before the block have none after it.
    """
    before = _compiled_functions()
    try:
        with dynamo_config.patch(recompile_limit=dynamo_config.accumulated_recompile_limit):
            yield
    finally:
        for key, code in _compiled_functions().items():
            if key not in before:
                reset_code(code)


def _compiled_functions() -> dict[int, CodeType]:
    seen = filter(None, (reference() for reference in convert_frame.input_codes.seen))
    return {id(code): code for code in seen if eval_frame._debug_get_cache_entry_list(code)}


def is_split_by_ddp() -> bool:
    """Whether the graph that is being compiled is a piece that DDP has cut out of a frame's."""
    return getattr(TracingContext.try_get(), "ddp_optimizer_ctx", None) is not None


def with_static_sizes(kind: Any) -> Any:
    """Decorate a tensor subclass, so that Dynamo never makes its sizes or its offset dynamic."""
    kind._dynamo_static_indices = set(range(8))
    return kind
