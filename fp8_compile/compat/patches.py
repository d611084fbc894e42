"""The patches of other libraries that last longer than one compile.

None of them changes what another backend does.
"""

import copy
import importlib.abc
import importlib.util
import re
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo.convert_frame import CatchErrorsWrapper
from torch._dynamo.eval_frame import (
    _debug_get_cache_entry_list,
    innermost_backend,
    set_code_exec_strategy,
)
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.utils.weak import WeakIdKeyDictionary

from fp8_compile.compat.modules import modules_on_stack


class TracedBackend:
    """A backend for which Dynamo traces frames with the settings below."""

    # How many versions of a frame each module may have, if the user's limit is lower.
    least_versions = 0
    # The names of integer attributes whose values must not be compiled into a graph.
    dynamic_attributes: Sequence[str] = ()
    # Whether Dynamo may cut a graph at DDP's buckets, so that gradients are sent during backward.
    splits_for_ddp = True


_tracing = threading.local()
# For each code object, the `id` of every module in whose call it has been compiled.
_callers = WeakIdKeyDictionary()
_skipped = WeakIdKeyDictionary()


def retry_skipped_frames() -> None:
    """Have Dynamo trace again the functions that it has decided to run eagerly for our backends."""
    for code in list(_skipped):
        set_code_exec_strategy(code, FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT))
    _skipped.clear()


def tracing_backend() -> TracedBackend | None:
    """The backend for which Dynamo is now tracing, if it is one of ours."""
    return getattr(_tracing, "backend", None)


class _FrameCallback(CatchErrorsWrapper):
    """What Dynamo calls with a frame that has no compiled code yet.

    Settings are changed here and not around each call, so that a compiled call pays nothing.
    """

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        backend = innermost_backend(self).compiler_fn  # type: ignore[attr-defined]
        # Dynamo counts a frame's versions over all modules of a class, and blocks that differ in
        # an attribute such as `layer_idx` each need their own. So the limits count per module.
        callers = _callers.setdefault(frame.f_code, set())
        callers.add(id(next(modules_on_stack(), None)))
        versions = len(callers) * max(dynamo_config.recompile_limit, backend.least_versions)
        settings: dict[str, Any] = {
            "recompile_limit": versions,
            "accumulated_recompile_limit": max(dynamo_config.accumulated_recompile_limit, versions),
            # Without this, a checkpointed block that writes to outside state runs eagerly, as those
            # of transformers do. The write happens in forward, and is not repeated in backward.
            "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
            # Without these guards, a block with a hook inside gets the graph of one without it.
            "skip_nnmodule_hook_guards": False,
        }
        if not backend.splits_for_ddp:
            settings["optimize_ddp"] = False
        sources = [rf".*\.{re.escape(name)}$" for name in backend.dynamic_attributes]
        dynamic = ",".join(filter(None, [torch.compiler.config.dynamic_sources, *sources]))
        outer, _tracing.backend = tracing_backend(), backend
        try:
            with (
                dynamo_config.patch(settings),
                torch.compiler.config.patch(dynamic_sources=dynamic),  # type: ignore[attr-defined]
            ):
                result = super().__call__(frame, *args, **kwargs)
        finally:
            _tracing.backend = outer
        if not result.guarded_code:
            _skipped[frame.f_code] = None
        elif torch._C._autograd._top_saved_tensors_default_hooks(True):
            _yield_to_earlier_versions(result.guarded_code.guard_manager, frame, self)
        return result


def _yield_to_earlier_versions(guards: Any, frame: Any, callback: Any) -> None:
    """Have a new version of a frame refuse the calls that an earlier version accepts.

    Inside a checkpoint, backward calls the frame again and must get the version that forward got,
    or other tensors are saved. Dynamo would try a later version for dynamic sizes first.
    """
    earlier = [
        entry.guard_manager
        for entry in _debug_get_cache_entry_list(frame.f_code)
        if entry.backend == innermost_backend(callback)
        and not entry.guard_manager.check(frame.f_locals)
    ]

    def none_accepts(variables: dict[str, Any]) -> bool:
        # Dynamo turns `__torch_function__` off while it checks guards, and guards on that too.
        with torch._C._EnableTorchFunction():  # type: ignore[attr-defined]
            return not any(version.check(variables) for version in earlier)

    if earlier:
        guards.root.add_epilogue_lambda_guard(none_accepts, ["an earlier version accepts it"], None)


def patch_dynamo() -> None:
    """Have `torch.compile` copy our options at once, and trace with `_FrameCallback`.

    Dynamo itself tells a backend nothing until it has traced the first graph.
    """
    original = CatchErrorsWrapper.__init__

    def initialize(self: Any, callback: Any, *args: Any, **kwargs: Any) -> None:
        original(self, callback, *args, **kwargs)
        call: Any = innermost_backend(callback)
        if isinstance(getattr(call, "compiler_fn", None), TracedBackend):
            self.__class__ = _FrameCallback
            if isinstance(options := call.kwargs.get("options"), dict):
                call.kwargs["options"] = dict(_copy_in_order(options))

    CatchErrorsWrapper.__init__ = initialize  # type: ignore[method-assign]


def _copy_in_order(value: Any) -> Any:
    """Dynamo shares code between calls with equal options, and the first of `overrides` wins.

    Two `OrderedDict`s are equal only if their orders are.
    """
    if isinstance(value, dict):
        return OrderedDict((key, _copy_in_order(item)) for key, item in value.items())
    return copy.copy(value) if isinstance(value, list | set) else value


def patch_accelerate() -> None:
    """Add "fp8" to the backend names that Accelerate, and so `Trainer`, accepts."""
    _after_import("accelerate.utils.dataclasses", _add_backend_name)


def _add_backend_name(module: ModuleType) -> None:
    names = module.DynamoBackend
    member: Any = str.__new__(names, "FP8")
    member._name_ = member._value_ = "FP8"
    names._value2member_map_.setdefault("FP8", member)


def _after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Run `action` on a module once something else has imported it, which takes seconds."""
    if name in sys.modules:
        action(sys.modules[name])
        return

    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(self, fullname: str, *_: Any, **__: Any) -> Any:
            if fullname != name:
                return None
            sys.meta_path.remove(self)
            spec: Any = importlib.util.find_spec(name)
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                action(module)

            spec.loader.exec_module = execute_then_act
            return spec

    sys.meta_path.insert(0, Finder())


# Each matmul op, and the positions of its two operands.
_MATMULS = {
    "mm": (0, 1),
    "bmm": (0, 1),
    "mv": (0, 1),
    "_grouped_mm": (0, 1),
    "addmm": (1, 2),
    "baddbmm": (1, 2),
    "addmv": (1, 2),
    "_addmm_activation": (1, 2),
}


@contextmanager
def watching_matmuls(note: Callable[[torch.Tensor, torch.Tensor], None]) -> Iterator[None]:
    """Call `note` with the operands of every high-precision matmul, in any thread.

    Dynamo guards on module hooks and on torch's modes, so watching through those would compile
    the model again. It does not see a kernel in the dispatcher.
    """
    key = torch._C.DispatchKey.BackendSelect
    later_keys = torch._C._dispatch_keyset_full_after(key)

    def watching(op: Any, left: int, right: int) -> Callable[..., Any]:
        @torch.compiler.disable
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            note(args[left], args[right])
            return op.redispatch(keys & later_keys, *args, **kwargs)

        return kernel

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, positions in _MATMULS.items():
            packet = getattr(torch.ops.aten, name)
            for op in (getattr(packet, x) for x in ("default", "out") if x in packet.overloads()):
                library.impl(op, watching(op, *positions), key.name, with_keyset=True)
        yield
