"""Torch's private APIs for tensors and modules."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import eval_frame
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._python_dispatch import _disable_current_modes as untraced
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "TorchDispatchMode",
    "return_and_correct_aliasing",
    "tree_leaves",
    "tree_map_only",
    "untraced",
]

FUSED_ATTENTION = torch._native_multi_head_attention
FUSED_ENCODER_LAYER = torch._transformer_encoder_layer_fwd
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass = Tensor._make_wrapper_subclass
without_torch_function = torch._C.DisableTorchFunctionSubclass
# C++ code that asks for such a tensor's memory then gets an error, and not a null pointer.
refuse_raw_access = torch._C._set_throw_on_mutable_data_ptr
call_vendor_scaled_mm = torch._scaled_mm
# FSDP sets this attribute on each module whose weights it shards.
SHARDED = "_is_fsdp_managed_module"
# The attribute under which the result of `torch.compile` holds its module.
COMPILED = "_orig_mod"
# The attributes under which any of torch's wrappers holds a module.
WRAPPED = (COMPILED, "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def version(tensor: Tensor) -> int:
    """How many writes to a tensor autograd has seen, or -1 for an inference tensor."""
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
    return getattr(module, SHARDED, False)


def in_sharded_module() -> bool:
    """Whether the call of any module on the stack has had FSDP gather its weights."""
    return any(map(is_sharded, called_modules()))


def called_modules() -> Iterator[nn.Module]:
    """The modules whose calls are running, innermost first."""
    return modules_called_in(frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def modules_called_in(frames: Iterable[FrameType]) -> Iterator[nn.Module]:
    return (x.f_locals["self"] for x in frames if x.f_code is nn.Module._call_impl.__code__)


def gathered_weights(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """The module, name and value of each full weight that FSDP2 swaps in for a call."""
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


def own_parameter(module: nn.Module, name: str) -> Tensor | None:
    """A registered parameter, found without running a property or a parametrization."""
    return module._parameters.get(name)


def viewed(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def refuse_replicas(module: nn.Module, refuse: Callable[[], None]) -> None:
    """Have `nn.DataParallel` call `refuse` where it would copy this module to another GPU."""
    vars(module)["_replicate_for_data_parallel"] = refuse


def drop_own_compile(module: Any) -> None:
    """Undo a module's own `compile`, so that an outer one traces it. Only its `vars` change."""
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


def saved_tensor_hooks() -> object:
    """The hooks for saved tensors that are in force, as inside an activation checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def autograd_history(steps: Iterable[Any], known: Iterable[Any] = ()) -> Iterator[Any]:
    """These nodes of autograd's graph and those before them, without going past `known` ones."""
    seen, pending = {None, *known}, list(steps)
    while pending:
        if (step := pending.pop()) not in seen:
            seen.add(step)
            yield step
            pending += (before for before, _ in step.next_functions)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_autograd_function() -> bool:
    """Whether gradients are off only because this is the forward of an `autograd.Function`."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class ModuleWithDerivedBuffers(nn.Module):
    """A module that recomputes its buffers after `to` or `to_empty`, on it or on a parent."""

    recompute_module_buffers: Any

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.recompute_module_buffers()
        return self
