"""The patches that compiling needs: of Dynamo, AOTAutograd, Inductor and Accelerate.

None of them changes what another backend does. Each has a test in tests/compat/test_patches.py that
shows the library's behaviour without it. When that test fails, the patch can be deleted.
"""

import copy
import functools
import importlib.abc
import importlib.util
import inspect
import math
import re
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import config as dynamo_config
from torch._dynamo.convert_frame import CatchErrorsWrapper
from torch._dynamo.eval_frame import (
    _debug_get_cache_entry_list,
    innermost_backend,
    set_code_exec_strategy,
)
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import LoggingLoggerVariable
from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchSubclassWrapper
from torch._functorch._aot_autograd.schemas import SubclassCreationMeta
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import config as inductor_config
from torch._inductor.choices import InductorChoices
from torch._inductor.codegen.wrapper import AllocateLine, PythonWrapperCodegen
from torch._inductor.dependencies import Dep, ReadWrites, StarDep
from torch._inductor.ir import TensorBox
from torch._inductor.ops_handler import OpCounterCSE
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet
from torch.utils.weak import WeakIdKeyDictionary

from fp8_compile.compat.aot import boxed
from fp8_compile.compat.modules import modules_on_stack, saved_tensor_hooks


@contextmanager
def _replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    original = inspect.getattr_static(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


# Dynamo: patched from the import of this package on.


class TracedBackend:
    """A backend for which Dynamo traces frames with the settings below."""

    # Each module may have at least this many compiled versions of a frame, whatever Dynamo's limit.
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
        # Dynamo counts a frame's versions over all modules of a class, but blocks that differ in
        # an attribute such as `layer_idx` each need a version. So each module adds to the limits.
        callers = _callers.setdefault(frame.f_code, set())
        callers.add(id(next(modules_on_stack(), None)))
        versions = len(callers) * max(dynamo_config.recompile_limit, backend.least_versions)
        settings: dict[str, Any] = {
            "recompile_limit": versions,
            "accumulated_recompile_limit": max(dynamo_config.accumulated_recompile_limit, versions),
            # A checkpointed block of transformers writes to outside state, and would run eagerly
            # without this. With it, the write happens in forward and is not repeated in backward.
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
        elif saved_tensor_hooks():
            _yield_to_earlier_versions(result.guarded_code.guard_manager, frame, self)
        return result


def _yield_to_earlier_versions(guards: Any, frame: Any, callback: Any) -> None:
    """Have a new version of a frame refuse the calls that an earlier version accepts.

    Under activation checkpointing, backward calls the frame again. It must get the version that
    forward got, or it saves other tensors. Dynamo tries the newest version first, and one that was
    compiled for dynamic sizes would accept the call.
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

    Dynamo calls a backend only after it has traced the first graph. By then the settings for
    tracing come too late, and the user may have edited the dict of options.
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


def patch_logging_once() -> None:
    """Have a logger's `warning_once` run while a frame is traced for us, and not break the graph.

    transformers gives one between GPT-2's head and its loss, which could then not be fused.
    """
    original = LoggingLoggerVariable.call_method

    def call_method(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        is_once = name in ("warning_once", "info_once") and not kwargs
        if not (is_once and tracing_backend() and all(x.is_python_constant() for x in args)):
            return original(self, tx, name, args, kwargs)
        getattr(self.value, name)(*(x.as_python_constant() for x in args))
        return ConstantVariable.create(None)

    LoggingLoggerVariable.call_method = call_method  # type: ignore[method-assign]


def patch_graph_inputs(kind: type[Tensor], attribute: str) -> None:
    """Have Dynamo read this attribute of a tensor of the class `kind`, and never that tensor.

    It would otherwise break the graph at each use of the tensor, which `fullgraph` refuses.
    """
    original = VariableBuilder._wrap

    def wrap(self: Any, value: Any) -> Any:
        if type(value) is not kind:
            return original(self, value)
        self.install_guards(GuardBuilder.TYPE_MATCH)
        builder = VariableBuilder(self.tx, AttrSource(self.source, attribute))
        return builder(getattr(value, attribute))

    VariableBuilder._wrap = wrap  # type: ignore[method-assign]


def _copy_in_order(value: Any) -> Any:
    """A copy of options that equals another only if their keys are in the same order.

    Dynamo shares code between calls with equal options, but the order of `overrides` matters.
    """
    if isinstance(value, dict):
        return OrderedDict((key, _copy_in_order(item)) for key, item in value.items())
    return copy.copy(value) if isinstance(value, list | set) else value


# AOTAutograd and Inductor: patched only while one of our graphs is compiled.


def patch_subclass_unwrapping(kind: type[Tensor]) -> AbstractContextManager[Any]:
    """Have graphs that are compiled in the block unwrap inputs of the class `kind` with no checks.

    This is for torch 2.11 only, which inspects each such input again on every call. For a whole
    model that takes about as long as the GPU needs to decode a token. The checks are redundant,
    because Dynamo has guarded on the inner tensors.
    """
    if torch.__version__ >= "2.12.0.dev0":
        return nullcontext()
    original = AOTDispatchSubclassWrapper.post_compile

    def post_compile(wrapper: Any, compiled: Any, config: Any, *, runtime_metadata: Any) -> Any:
        given = dict(_subclasses(runtime_metadata.subclass_inp_meta))
        if (
            not given
            or not all(_is_only_inner_tensors(meta, kind) for meta in given.values())
            or _subclasses(runtime_metadata.subclass_fw_graph_out_meta)
        ):
            return original(wrapper, compiled, config, runtime_metadata=runtime_metadata)
        last_first = [(index, tuple(given[index].attrs)) for index in reversed(given)]

        @functools.wraps(compiled)
        def unwrapping(inputs: list[Any]) -> Any:
            for index, names in last_first:
                inputs[index : index + 1] = [getattr(inputs[index], name) for name in names]
            return tuple(compiled(inputs))

        return boxed(unwrapping)

    return _replaced(AOTDispatchSubclassWrapper, "post_compile", post_compile)


def _subclasses(metas: Sequence[Any]) -> list[tuple[int, Any]]:
    return [(index, x) for index, x in enumerate(metas) if isinstance(x, SubclassCreationMeta)]


def _is_only_inner_tensors(meta: Any, kind: type[Tensor]) -> bool:
    """Whether an input is a `kind` that the graph takes as plain tensors, with no dynamic size."""
    return (
        issubclass(meta.original_subclass_type or type(meta.original_subclass), kind)
        and meta.arg_count == len(meta.attrs)
        and not _subclasses(list(meta.attrs.values()))
    )


@contextmanager
def patch_codegen() -> Iterator[None]:
    """Apply the next patches to Inductor's kernels, and to the code that it writes around them."""
    with (
        _replaced(InductorChoices, "should_use_persistent_reduction", staticmethod(_holds_rows)),
        _replaced(OpCounterCSE, "to_dtype", _count_unless_rounding),
        _replaced(AllocateLine, "should_reuse_buffer", _reuses_unless_large_copy),
        _replaced(PythonWrapperCodegen, "define_kernel", _define_for_static_launch),
        _replaced(PythonWrapperCodegen, "generate_kernel_call", _call_with_allocator),
    ):
        yield


_is_persistent = InductorChoices.should_use_persistent_reduction
_LONGEST_HELD_ROW = 8192
_FEW_ROWS = 128


def _holds_rows(features: Any, cooperative_reduction: bool) -> bool:
    """Have a kernel that quantizes by rows keep each row in its registers.

    From 1025 columns on, Inductor would load the row and work it out again for each reduction. A
    norm that quantizes would do that three times.
    """
    if _is_persistent(features, cooperative_reduction):
        return True
    known = V.graph.sizevars.statically_known_leq
    longest = _LONGEST_HELD_ROW * (2 if known(features.numel, _FEW_ROWS) else 1)
    results = (x for node in features.scheduler_nodes() for x in node.get_outputs())
    return (
        inductor_config.triton.persistent_reductions
        and features.get_reduction_hint() is ReductionHint.INNER
        and known(features.reduction_numel, longest)
        and any(_is_fp8(x.node.get_dtype()) for x in results)
    )


def _is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


_count_cast = OpCounterCSE.to_dtype


def _count_unless_rounding(counter: Any, x: Any, dtype: Any, *args: Any, **kwargs: Any) -> Any:
    """Leave out of a kernel's count of ops the two casts that round a value as eager code does.

    Inductor writes a value to memory once it takes 30 ops. The roundings would triple the count,
    and so add kernels to the parts of a model that we do not rewrite.
    """
    rounded = vars(counter).pop("rounded", None)
    if kwargs.get("use_compute_types") is False:
        counter.rounded = x, dtype
        return x
    return x if rounded == (x, dtype) else _count_cast(counter, x, dtype, *args, **kwargs)


_should_reuse_buffer = AllocateLine.should_reuse_buffer
_LARGE_COPY_BYTES = 2**24


def _reuses_unless_large_copy(allocation: Any, freed: Any, size: int) -> bool:
    """Have Inductor free a large FP8 buffer after its last use, and not hold it for reuse.

    Inductor would hold it even through attention's backward, whose memory it does not see, and so
    raise the peak. Reuse saves the host one allocation, which matters only for a small buffer.
    """
    is_large_copy = _is_fp8(allocation.node.get_dtype()) and size >= _LARGE_COPY_BYTES
    return not is_large_copy and _should_reuse_buffer(allocation, freed, size)


_define_kernel = PythonWrapperCodegen.define_kernel
_QUANTIZE_KERNEL = re.compile(
    r"fp8_(amax|cast|cast_blocks|quantize_rows|row_leans|redo_leaning_mm)_\d+"
)
_AS_USER_KERNEL = re.compile(
    r"user_autotune\((\s+)configs=\[(\{[^{}]*\})?\],(.*?)\s+custom_kernel=True,", re.DOTALL
)


def _define_for_static_launch(wrapper: Any, name: str, body: str, *args: Any, **kwargs: Any) -> Any:
    """Declare a quantize kernel as one of Inductor's own, so that it gets the static launcher.

    For a user's kernel, Triton builds a launcher with the C compiler. That takes as long as
    compiling the kernel, and the launcher is slower to call. Inductor has a setting against this,
    but the setting does not reach its compile workers.
    """
    if _QUANTIZE_KERNEL.fullmatch(name):
        body = _AS_USER_KERNEL.sub(
            lambda x: f"fixed_config({x[1]}config={x[2] or {}},{x[3]}", body, count=1
        )
    if OVERLAPS in graph_state():
        body = _overlapping(name, body)
    if "make_tensor_descriptor" in body:
        _kernels_with_descriptors().add(name)
    return _define_kernel(wrapper, name, body, *args, **kwargs)


OVERLAPS = "overlaps launches"
_SIGNATURE = re.compile(r"^\)\n@triton\.jit\ndef \w+\([^()#]*\):\n(?= {4}\S)", re.MULTILINE)
_FIRST_LINES = "    tl.extra.cuda.gdc_launch_dependents()\n    tl.extra.cuda.gdc_wait()\n"
_SIZE_HINTS = re.compile(r"size_hints=\{([^{}]*)\}")
_MOST_OVERLAPPED_ELEMENTS = 2**21


def _overlapping(name: str, body: str) -> str:
    """Have a kernel launched while the one before it still runs, and first wait for that one.

    This is CUDA's programmatic dependent launch. Inductor's own `enable_pdl` leaves out the
    hand-written kernels. It also lets a kernel touch memory before it waits, which is unsafe once
    three are in flight. Any kernel that is not changed here starts after the one before it ends.

    Each program pays for the two signals, so a large kernel is better off without them.
    """
    sizes = re.findall(r": (\d+)", hints[1]) if (hints := _SIZE_HINTS.search(body)) else ()
    if math.prod(map(int, sizes)) > _MOST_OVERLAPPED_ELEMENTS:
        return body
    if not _SIGNATURE.search(body) or "'launch_cooperative_grid': True" in body:
        return body
    # The matmul has chosen its own places for both lines.
    if not name.startswith("fp8_few_token_mm"):
        body = _SIGNATURE.sub(lambda x: x[0] + _FIRST_LINES, body, count=1)
    body = body.replace(", 'launch_pdl': False", "")
    return body.replace("triton_meta={", "triton_meta={'launch_pdl': True, ", 1)


def graph_state() -> dict[str, Any]:
    return vars(V.graph).setdefault("_fp8_compile_state", {})


def _kernels_with_descriptors() -> set[str]:
    return graph_state().setdefault("kernels with descriptors", set())


_generate_kernel_call = PythonWrapperCodegen.generate_kernel_call


def _call_with_allocator(wrapper: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Give Triton its allocator before each launch of a kernel that builds TMA descriptors.

    Each thread and each asyncio task has an allocator of its own. Torch 2.11 sets it before every
    launch, but torch 2.14 sets it only before a kernel's first launch.
    """
    is_python = not (V.graph.cpp_wrapper or V.graph.fx_wrapper)
    if is_python and name in _kernels_with_descriptors():
        device = V.graph.get_current_device_or_throw().type
        allocate = f"lambda size, *_: torch.empty(size, dtype=torch.int8, device={device!r})"
        wrapper.writeline(f"triton.set_allocator({allocate})")
    return _generate_kernel_call(wrapper, name, *args, **kwargs)


_ANALYSIS = next(
    name
    for name in ("identify_accessed_tensors", "identify_mutated_tensors")
    if hasattr(triton_kernel_wrap, name)
)
_analyze = getattr(triton_kernel_wrap, _ANALYSIS)
_analyses: dict[Hashable, Any] = {}


def patch_write_analysis(written: Sequence[str]) -> AbstractContextManager[None]:
    """Tell Inductor that a kernel writes the arguments `written`, or else analyze it only once.

    To learn which arguments a kernel writes, Inductor runs Triton's front end for every launch.
    Even one such run for each quantize kernel takes a fifth of a compile.
    """
    analysis = functools.partial(_declared, written) if written else _analyze_once
    return _replaced(triton_kernel_wrap, _ANALYSIS, analysis)


def _declared(written: Sequence[str], kernel: Any, arguments: dict[str, Any], *_: Any) -> Any:
    accesses = getattr(triton_kernel_wrap, "TensorAccesses", None)
    if accesses is None:
        return list(written)
    tensors = [name for name, value in arguments.items() if isinstance(value, TensorBox)]
    reads, writes = (OrderedSet[Dep](map(StarDep, names)) for names in (tensors, written))
    return accesses(ReadWrites(reads, writes, OrderedSet()), can_fuse_epilogue=False)


def _analyze_once(kernel: Any, arguments: dict[str, Any], *rest: Any) -> Any:
    """What one of our kernels writes depends only on its source and on which pointers are None."""
    source = getattr(kernel, "src", None) or kernel.fn.src
    key = source, frozenset(name for name, value in arguments.items() if value is None)
    if key not in _analyses:
        _analyses[key] = _analyze(kernel, arguments, *rest)
    return _analyses[key]


# Accelerate: patched until the process ends.


def patch_accelerate() -> None:
    """Add "fp8" to the backend names that Accelerate, and so `Trainer`, accepts."""
    after_import("accelerate.utils.dataclasses", _add_backend_name)


def _add_backend_name(module: ModuleType) -> None:
    names = module.DynamoBackend
    member: Any = str.__new__(names, "FP8")
    member._name_ = member._value_ = "FP8"
    names._value2member_map_.setdefault("FP8", member)


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Run `action` on a module once something else imports it, since importing takes seconds."""
    if name in sys.modules:
        action(sys.modules[name])
        return

    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(self, fullname: str, *_: Any, **__: Any) -> Any:
            if fullname != name:
                return None
            sys.meta_path.remove(self)
            spec: Any = importlib.util.find_spec(name)
            if spec is None:
                return None
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                action(module)

            spec.loader.exec_module = execute_then_act
            return spec

    sys.meta_path.insert(0, Finder())


# The dispatcher: patched while a report is open.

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
