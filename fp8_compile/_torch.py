"""Every private torch API that the package uses, and the differences between torch versions."""

import functools
import re
import sys
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType, FrameType
from typing import Any
from unittest import mock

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
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchSubclassWrapper
from torch._functorch._aot_autograd.schemas import SubclassCreationMeta
from torch._guards import TracingContext, detect_fake_mode
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import config as inductor_config
from torch._inductor import ir, list_mode_options
from torch._inductor.codecache import PyCodeCache, write_atomic
from torch._inductor.codegen.wrapper import AllocateLine, PythonWrapperCodegen
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.dependencies import Dep, ReadWrites, StarDep
from torch._inductor.ir import Pointwise, TensorBox
from torch._inductor.kernel.mm import aten__fp8_mm as vendor_scaled_mm
from torch._inductor.lowering import empty_strided, fallback_handler, lowerings, register_lowering
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.select_algorithm import (
    SymbolicGridFn,
    TritonTemplate,
    autotune_select_algorithm,
)
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch._inductor.virtualized import ops as scalar_ops
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._ordered_set import OrderedSet
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._python_dispatch import _disable_current_modes as untraced
from torch.utils._python_dispatch import (
    is_in_any_mode_without_ignore_compile_internals as _is_in_foreign_mode,
)
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.functions import FloorDiv, Max

__all__ = [
    "CustomGraphPass",
    "FloorDiv",
    "HigherOrderOperator",
    "OpOverload",
    "Pointwise",
    "SymbolicGridFn",
    "TensorBox",
    "TorchDispatchMode",
    "TritonTemplate",
    "cache_dir",
    "compile_fx",
    "detect_fake_mode",
    "fallback_handler",
    "inductor_config",
    "list_mode_options",
    "lowerings",
    "mark_static_address",
    "register_backend",
    "register_lowering",
    "return_and_correct_aliasing",
    "scalar_ops",
    "select_decomp_table",
    "statically_known_true",
    "tree_leaves",
    "tree_map_only",
    "untraced",
    "vendor_scaled_mm",
    "write_atomic",
]

FUSED_ATTENTION = torch._native_multi_head_attention
FUSED_ENCODER_LAYER = torch._transformer_encoder_layer_fwd
EMBEDDING_BAGS = (
    torch.ops.aten._embedding_bag.default,
    torch.ops.aten._embedding_bag_forward_only.default,
)
GROUPED_MM = torch.ops.aten._grouped_mm.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
PIN_MEMORY = torch.ops.aten._pin_memory.default
TO_COPY = torch.ops.aten._to_copy.default
PER_SAMPLE_WEIGHTS_BACKWARD = torch.ops.aten._embedding_bag_per_sample_weights_backward.default
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass = Tensor._make_wrapper_subclass
call_vendor_scaled_mm = torch._scaled_mm


# Tensors and modules.


def version(tensor: Tensor) -> int:
    """A count of the writes that autograd has seen. An inference tensor keeps none."""
    return -1 if tensor.is_inference() else tensor._version


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
    written = (x for x in op._schema.arguments if x.alias_info and x.alias_info.is_write)
    return tree_leaves([given.get(x.name) for x in written])


class hidden_from_module_conversion:
    """Decorates a subclass's `__tensor_unflatten__`, so that `Module.to` assigns to `.data`.

    It would otherwise swap the tensors, which fails halfway through the model while any result
    with a gradient is alive.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __get__(self, tensor: Any, kind: type) -> Any:
        # Torch looks for it in `is_traceable_wrapper_subclass`, or in a helper of that.
        caller = sys._getframe(1).f_back
        for frame in (caller, caller and caller.f_back):
            if frame and frame.f_code is _CONVERSION:
                raise AttributeError(self.method.__name__)
        return self.method


_CONVERSION = nn.Module._apply.__code__


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP gathers this module's weights for each call, and frees them after it."""
    return getattr(module, _SHARDED, False)


_SHARDED = "_is_fsdp_managed_module"
# The attributes under which torch's wrappers hold a module.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def in_sharded_module() -> bool:
    """Whether the call of any module on the stack has had FSDP gather its weights."""
    return any(map(is_sharded, called_modules()))


def called_modules() -> Iterator[nn.Module]:
    """The modules whose calls are running, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return (x.f_locals["self"] for x in frames if x.f_code is nn.Module._call_impl.__code__)


def gathered_weights(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """The parameters that FSDP2 puts in place of the shards during a call, and their places."""
    for unit in (x for x in model.modules() if hasattr(type(x), "_get_fsdp_state")):
        state = unit._get_fsdp_state()  # type: ignore[operator]
        # Torch 2.11 has at most one group.
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for x in (x for group in filter(None, groups) for x in group.fsdp_params):
            if hasattr(x, "_unsharded_param"):
                yield x._module_info.module, x._module_info.param_name, x._unsharded_param


def modules_on_stack() -> Iterator[nn.Module]:
    """The module of each method that is running, innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        owner: Any = frame.f_code.co_varnames[:1] == ("self",) and frame.f_locals.get("self")
        if issubclass(type(owner), nn.Module):
            yield owner


def viewed(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def refuse_replicas(module: nn.Module, refuse: Callable[[], None]) -> None:
    """Have `nn.DataParallel` call `refuse` where it would copy this module to another GPU."""
    vars(module)["_replicate_for_data_parallel"] = refuse


def drop_own_compile(module: Any) -> None:
    """Leave a module to whichever compile is running. Only `vars(module)` changes."""
    vars(module).pop("_compiled_call_impl", None)
    is_wrapper = isinstance(module, eval_frame.OptimizedModule)
    if is_wrapper and not isinstance(module.dynamo_ctx, eval_frame.DisableContext):
        vars(module)["forward"] = module._orig_mod.__call__


def local_part(x: Any) -> Any:
    """This rank's part of a DTensor, or anything else as it is."""
    return getattr(x, "_local_tensor", x)


def with_local_part(x: Any, part: Tensor) -> Tensor:
    """`part`, as a DTensor that is placed like `x` if that is one."""
    return part if local_part(x) is x else type(x)(part, x._spec, requires_grad=False)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_autograd_function() -> bool:
    """Whether gradients are off only because this is the forward of an `autograd.Function`."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class ModuleWithDerivedBuffers(nn.Module):
    """Works its buffers out again after `to`, `to_empty` or the like, on it or on a parent."""

    recompute_module_buffers: Any

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.recompute_module_buffers()
        return self


# Dynamo. The functions that read the current frame work only while a backend is being called.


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
                module = getattr(value, "_orig_mod", value)
                found[id(module)] = module, step
                break
    return list(found.values())


def _traced_frame() -> Any:
    """What Dynamo knows of the frame whose graph is being compiled."""
    if ahead := _ahead_of_time():
        return ahead["graph_capture_output"].output_graph
    return InstructionTranslator.current_tx().output


def _ahead_of_time() -> dict[str, Any]:
    """The variables of `aot_compile`, if that is the caller. It ends the trace before compiling."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return next((x.f_locals for x in frames if x.f_code.co_name == "aot_compile_fullgraph"), {})


def guard_on_attribute(owner: str, name: str) -> None:
    """Have the frame compiled again for a module with another `module.<owner>.<name>`."""
    for module, source in _frame_modules():
        if owner in vars(module):
            attribute = AttrSource(AttrSource(source, owner), name)
            install_guard(attribute.make_guard(GuardBuilder.CONSTANT_MATCH))


def guard_on_sharding() -> None:
    """Have the frame compiled again for a module of the same class that FSDP manages."""
    absent = functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=_SHARDED)
    for module, source in _frame_modules():
        if not is_sharded(module):
            install_guard(source.make_guard(absent))


def real_inputs(module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """The user's tensors, where DDP has split the graph and given its pieces fake ones.

    A result of an earlier piece stays fake, with the history that it had before the split.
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
    if _ahead_of_time():
        return
    module = InstructionTranslator.current_tx().import_source(__name__)
    answer = CallFunctionNoArgsSource(AttrSource(module, in_autograd_function.__name__))
    install_guard(answer.make_guard(GuardBuilder.CONSTANT_MATCH))


def running_modules() -> list[nn.Module]:
    """The modules of this `torch.compile` call that graph breaks have left on the stack."""
    calls = (x for x in _frames_of_call() if x.f_code is nn.Module._call_impl.__code__)
    return [frame.f_locals["self"] for frame in calls]


def backend_of_running_call() -> Any:
    """The backend of the innermost `torch.compile` call on the stack, or None."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    for frame in frames:
        if (frame.f_code.co_name, frame.f_code.co_filename) == _COMPILE_CALL:
            call = eval_frame.innermost_backend(frame.f_locals["callback"])
            return getattr(call, "compiler_fn", call)
    return None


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


def compiled_call_arguments() -> list[Any]:
    given = [(x.f_locals["args"], x.f_locals["kwargs"]) for x in _frames_of_call()[:1]]
    return tree_leaves(given)


def _frames_of_call() -> list[FrameType]:
    """The stack from the innermost call of a compiled function on."""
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
    backend = _ahead_of_time().get("backend") or _traced_frame().compiler_fn
    # Under DDP it is a method of an object that splits the graph, made anew for each frame.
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


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


# AOTAutograd's graphs.


def rerun_joint_passes() -> AbstractContextManager[Any]:
    """Skip the cache that holds whole compiles. The one for generated code still serves."""
    return functorch_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def quick_unwrapping(kind: type[Tensor]) -> AbstractContextManager[Any]:
    """Have a graph that is compiled within take inputs of this subclass apart with no checks.

    Torch 2.11 inspects each again on every call, which for a whole model takes about as long as
    the GPU does to decode a token. Dynamo has guarded on their parts. Later versions generate code.
    """
    if torch.__version__ >= "2.12.0.dev0":
        return nullcontext()
    theirs = AOTDispatchSubclassWrapper.post_compile

    def post_compile(wrapper: Any, compiled: Any, config: Any, *, runtime_metadata: Any) -> Any:
        given = dict(_subclasses(runtime_metadata.subclass_inp_meta))
        if (
            not given
            or not all(_is_only_parts(meta, kind) for meta in given.values())
            or _subclasses(runtime_metadata.subclass_fw_graph_out_meta)
        ):
            return theirs(wrapper, compiled, config, runtime_metadata=runtime_metadata)
        last_first = [(index, tuple(given[index].attrs)) for index in reversed(given)]

        @functools.wraps(compiled)
        def unwrapping(inputs: list[Any]) -> Any:
            for index, names in last_first:
                inputs[index : index + 1] = [getattr(inputs[index], name) for name in names]
            return tuple(compiled(inputs))

        return boxed(unwrapping)

    return mock.patch.object(AOTDispatchSubclassWrapper, "post_compile", post_compile)


def _subclasses(metas: Sequence[Any]) -> list[tuple[int, Any]]:
    return [(index, x) for index, x in enumerate(metas) if isinstance(x, SubclassCreationMeta)]


def _is_only_parts(meta: Any, kind: type[Tensor]) -> bool:
    """Whether the graph takes a `kind` as its plain tensors, with no size besides."""
    return (
        issubclass(meta.original_subclass_type or type(meta.original_subclass), kind)
        and meta.arg_count == len(meta.attrs)
        and not _subclasses(list(meta.attrs.values()))
    )


def input_index(placeholder: fx.Node) -> int | None:
    """Which of Dynamo's inputs a placeholder is, or is the local part of."""
    return _index(placeholder.meta.get("desc"))


def input_part(placeholder: fx.Node) -> str | None:
    """Which attribute of a tensor subclass a placeholder is, if it is one."""
    return getattr(placeholder.meta.get("desc"), "attr", None)


def written_inputs(graph: fx.Graph) -> set[fx.Node]:
    """The placeholders that the traced code changes in place."""
    writes = (torch.ops.aten.copy_.default, torch.ops.aten.set_.source_Tensor)
    results = graph.output_node().meta.get("desc") or ()
    returned = {_index(x.mutated_input) for x in results if hasattr(x, "mutated_input")}
    return {
        node
        for node in graph.find_nodes(op="placeholder")
        if input_index(node) in returned - {None}
        or any(user.target in writes and user.args[0] is node for user in node.users)
    }


def _index(description: Any) -> int | None:
    while hasattr(description, "base"):
        description = description.base
    return getattr(description, "idx", None)


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """All the arguments of an op's node, defaults included."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((x.name for x in schema), node.args, strict=False))
    return {x.name: x.default_value for x in schema} | given | node.kwargs


def is_tangent(node: fx.Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def is_subgraph(graph: fx.Graph) -> bool:
    """Whether this is the body of a `torch.cond`, a nested compile region or the like."""
    return not any("desc" in node.meta for node in graph.find_nodes(op="placeholder"))


def module_ids(node: fx.Node) -> list[int]:
    """The `id` of each module whose call made this node, outermost first."""
    keys = (key.partition("@")[0] for key in node.meta.get("nn_module_stack", {}))
    return [int(key) for key in keys if key.isdigit()]


def written_as(node: fx.Node) -> object:
    """The function or module class that the user called to make this node."""
    stack = node.meta.get("source_fn_stack")
    return stack[-1][1] if stack else None


def size_hint(size: int | torch.SymInt) -> int | None:
    """The size first seen, with no guard added. None where it depends on data."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    # The ragged size of a nested tensor is its own hint.
    return None if hint is None or isinstance(hint, torch.SymInt) else int(hint)


def size_symbols(size: int | torch.SymInt) -> set[Any]:
    """The dynamic sizes that a size is computed from. Empty too where it depends on data."""
    is_dynamic = isinstance(size, torch.SymInt) and size_hint(size) is not None
    return set(size.node.expr.free_symbols) if is_dynamic else set()  # type: ignore[union-attr]


def size_at(size: Any, values: dict[Any, int]) -> int | None:
    """A size where its symbols have these values, and any other is 2. No guard is added."""
    if not (symbols := size_symbols(size)):
        return size_hint(size)
    try:
        return max(1, int(size.node.expr.xreplace({x: values.get(x, 2) for x in symbols})))
    except ZeroDivisionError:  # The values are too small for the model, as for its patches.
        return 1


def promised_range(size: Any) -> tuple[float, float] | None:
    """The least and the most that a dynamic size can be, if no guard may narrow that.

    That is so after `mark_dynamic` with bounds, and for code that is compiled ahead of time.
    """
    from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint

    shapes = size.node.shape_env
    bounded = {
        symbol
        for x in shapes.tracked_fakes or ()
        for dim, limit in enumerate(getattr(x.symbolic_context, "constraint_sizes", None) or ())
        if isinstance(limit, StrictMinMaxConstraint)
        for symbol in size_symbols(x.fake.size(dim))
    }
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    if bounded & size_symbols(size) or "aot_compile_fullgraph" in callers:
        bounds = shapes.bound_sympy(size.node.expr)
        return float(bounds.lower), float(bounds.upper)
    return None


def is_split_by_ddp() -> bool:
    """Whether the graph that is being compiled is a piece that DDP has cut out of a frame's."""
    return getattr(torch._guards.TracingContext.try_get(), "ddp_optimizer_ctx", None) is not None


def with_static_sizes(kind: Any) -> Any:
    """Decorates a tensor subclass, whose sizes and offset Dynamo is then never to make dynamic."""
    kind._dynamo_static_indices = set(range(8))
    return kind


def size_key(size: int | torch.SymInt) -> Hashable:
    """Equal for sizes that are the same expression, with no guard added."""
    return str(size.node.expr if isinstance(size, torch.SymInt) else size)


# Inductor's IR.


def generate_code(graph: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
    # torch 2.14 passes our decompositions on, cannot hash them, and would then cache nothing.
    kwargs.pop("get_decomp_fn", None)
    with (
        mock.patch.object(PythonWrapperCodegen, "define_kernel", _define_for_static_launch),
        mock.patch.object(PythonWrapperCodegen, "generate_kernel_call", _call_with_allocator),
        mock.patch.object(AllocateLine, "should_reuse_buffer", _reuses_unless_large_copy),
    ):
        return compile_fx_inner(graph, inputs, **kwargs)


_should_reuse_buffer = AllocateLine.should_reuse_buffer
_LARGE_COPY_BYTES = 2**24


def _reuses_unless_large_copy(allocation: Any, freed: Any, size: int) -> bool:
    """Inductor holds a dead buffer for the next layer, even through attention's backward, whose own
    memory it does not see. That spares the host an allocation, which counts only for a small one.
    """
    dtype = allocation.node.get_dtype()
    is_large_copy = dtype.is_floating_point and dtype.itemsize == 1 and size >= _LARGE_COPY_BYTES
    return not is_large_copy and _should_reuse_buffer(allocation, freed, size)


_define_kernel = PythonWrapperCodegen.define_kernel
_QUANTIZE_KERNEL = re.compile(
    r"fp8_(amax|cast|cast_blocks|quantize_rows|row_leans|redo_leaning_mm)_\d+"
)
_AS_USER_KERNEL = re.compile(
    r"user_autotune\((\s+)configs=\[(\{[^{}]*\})?\],(.*?)\s+custom_kernel=True,", re.DOTALL
)


def _define_for_static_launch(wrapper: Any, name: str, body: str, *args: Any, **kwargs: Any) -> Any:
    """Declare a quantize kernel as Inductor declares one of its own that has a single config.

    For a user's kernel, Triton builds a launcher with the C compiler, which takes as long as the
    kernel itself and is slower to call. Inductor's setting against that does not reach its workers.
    """
    if _QUANTIZE_KERNEL.fullmatch(name):
        body = _AS_USER_KERNEL.sub(
            lambda x: f"fixed_config({x[1]}config={x[2] or {}},{x[3]}", body, count=1
        )
    if "make_tensor_descriptor" in body:
        graph_state().setdefault("with descriptors", set()).add(name)
    return _define_kernel(wrapper, name, body, *args, **kwargs)


_generate_kernel_call = PythonWrapperCodegen.generate_kernel_call


def _call_with_allocator(wrapper: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Give Triton its allocator before each launch of a kernel that builds TMA descriptors.

    Each thread and each asyncio task has an allocator of its own. Torch 2.11 sets it before every
    launch, and torch 2.14 only before a kernel's first.
    """
    is_python = not (V.graph.cpp_wrapper or V.graph.fx_wrapper)
    if is_python and name in graph_state().get("with descriptors", ()):
        device = V.graph.get_current_device_or_throw().type
        allocate = f"lambda size, *_: torch.empty(size, dtype=torch.int8, device={device!r})"
        wrapper.writeline(f"triton.set_allocator({allocate})")
    return _generate_kernel_call(wrapper, name, *args, **kwargs)


# In the `meta` of a node whose operands and result Inductor rounds under `emulate_precision_casts`.
ROUNDS = "low_precision_pointwise_barrier"


def write_out(node: fx.Node) -> None:
    """Have Inductor store a node's result, and not compute it again for each reader."""
    node.meta["inductor_realize_to_strides"] = True


def boxed(function: Callable[[list[Any]], Any]) -> Any:
    """Mark a compiled graph as taking one list of inputs, which it may empty."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def current_node() -> fx.Node:
    return V.graph.current_node


def graph_state() -> dict[str, Any]:
    """A dict that all the lowerings of one graph share."""
    return vars(V.graph).setdefault("_fp8_compile_state", {})


def known(claim: Any) -> bool:
    """Whether a claim about sizes holds for all of their values."""
    return V.graph.sizevars.statically_known_true(claim)


def size_expressions(sizes: Sequence[int | torch.SymInt]) -> list[Any]:
    return convert_shape_to_inductor(sizes)


def ceil_div(size: Any, divisor: int) -> Any:
    return FloorDiv(size + divisor - 1, divisor)


def at_least_one(size: Any) -> Any:
    return size if known(size >= 1) else Max(size, 1)


def empty(size: Sequence[Any], dtype: torch.dtype, device: torch.device) -> TensorBox:
    strides = ir.FlexibleLayout.contiguous_strides(size)
    return empty_strided(size, strides, dtype=dtype, device=device)


def in_memory(x: TensorBox) -> TensorBox:
    """`x` written out, if it is not yet, with strides that no longer change."""
    stored = ir.ExternKernel.realize_input(x)
    ir.as_storage_and_layout(stored, freeze=True)
    return TensorBox(stored)


def contiguous(x: TensorBox) -> Any:
    """`x` as a matmul's input: written out, contiguous, and at an aligned address."""
    stored = ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(x))
    if not V.graph.sizevars.statically_known_multiple_of(stored.get_layout().offset, 16):
        stored = ir.ExternKernel.require_contiguous(ir.ExternKernel.copy_input(stored))
    return ir.ExternKernel.realize_input(stored)


def rows_of(x: TensorBox, start: Any, count: Any) -> TensorBox:
    return TensorBox(ir.SliceView.create(x.data, 0, start, start + count, clamp=False))


def transposed(x: Any) -> Any:
    return ir.PermuteView.create(x, [1, 0])


def contiguous_layout(size: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Any:
    return ir.FixedLayout(device, dtype, size)


def fastest(name: str, choices: list[Any], inputs: list[Any], layout: Any) -> TensorBox:
    result = autotune_select_algorithm(name, choices, inputs, layout)
    return result[0] if isinstance(result, tuple) else result


def load_source(source: str) -> Any:
    """A module with a file in Inductor's cache, since Triton reads its functions from files.

    Do not keep it for another compile: the cache's folder may be gone by then.
    """
    return PyCodeCache.load(source)


def launch(
    kernel: Any, programs: Any, warps: int, written: Sequence[str] = (), /, **arguments: Any
) -> None:
    """Add a launch of a hand-written Triton kernel to the code that Inductor is generating.

    `written` names all the arguments that it stores to. Without them, they are worked out.
    """
    table = triton_kernel_wrap.kernel_side_table
    analysis = functools.partial(_declared, written) if written else _analyze_once
    with mock.patch.object(triton_kernel_wrap, _ANALYSIS, analysis):
        lowerings[triton_kernel_wrap.triton_kernel_wrapper_mutation](
            kernel_idx=table.add_kernel(_with_warps(kernel, warps)),
            constant_args_idx=table.add_constant_args({}),
            grid=[(programs, 1, 1)],
            tma_descriptor_metadata={},
            kwargs=arguments,
        )


# To learn which arguments a kernel writes, Inductor runs Triton's front end for every launch. Even
# once for each quantize kernel, that is a fifth of a compile.
_ANALYSIS = next(
    name
    for name in ("identify_accessed_tensors", "identify_mutated_tensors")
    if hasattr(triton_kernel_wrap, name)
)
_analyze = getattr(triton_kernel_wrap, _ANALYSIS)
_analyses: dict[Hashable, Any] = {}


def _declared(written: Sequence[str], kernel: Any, arguments: dict[str, Any], *_: Any) -> Any:
    accesses = getattr(triton_kernel_wrap, "TensorAccesses", None)
    if accesses is None:
        return list(written)
    tensors = [name for name, value in arguments.items() if isinstance(value, TensorBox)]
    reads, writes = (OrderedSet[Dep](map(StarDep, names)) for names in (tensors, written))
    return accesses(ReadWrites(reads, writes, OrderedSet()), can_fuse_epilogue=False)


def _analyze_once(kernel: Any, arguments: dict[str, Any], *rest: Any) -> Any:
    """For our kernels, the answer depends only on which pointers are None."""
    source = getattr(kernel, "src", None) or kernel.fn.src
    key = source, frozenset(name for name, value in arguments.items() if value is None)
    if key not in _analyses:
        _analyses[key] = _analyze(kernel, arguments, *rest)
    return _analyses[key]


@functools.cache
def _with_warps(kernel: Any, warps: int) -> Any:
    import triton

    # Inductor compiles a kernel with a config once per shape, and one without it once for all.
    if warps == triton.Config({}).num_warps:
        return kernel
    return triton.autotune([triton.Config({}, num_warps=warps)], key=[])(kernel)


def custom_passes(setting: Any) -> Iterable[Any]:
    """The passes in one of Inductor's custom pass settings: none, one or a list."""
    return setting if isinstance(setting, list | tuple) else filter(None, [setting])
