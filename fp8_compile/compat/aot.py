"""The private APIs for AOTAutograd's graphs and their symbolic sizes."""

import traceback
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch._functorch import config as functorch_config
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint, statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["HigherOrderOperator", "OpOverload", "detect_fake_mode", "statically_known_true"]
EMBEDDING_BAGS = (
    torch.ops.aten._embedding_bag.default,
    torch.ops.aten._embedding_bag_forward_only.default,
)
assert_on_device = torch.ops.aten._assert_async.msg
FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention.default
# The kernels that take fewer heads of keys and values than of queries.
GROUPED_QUERY_ATTENTION = (
    FLASH_ATTENTION,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
)
# Those that may run with another call's strides for the gradient.
BACKWARD_WITH_SHARED_PLANS = (
    (torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default,)
    if torch.__version__ < "2.14"
    else ()
)
GROUPED_MM = torch.ops.aten._grouped_mm.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
PIN_MEMORY = torch.ops.aten._pin_memory.default
TO_COPY = torch.ops.aten._to_copy.default
PER_SAMPLE_WEIGHTS_BACKWARD = torch.ops.aten._embedding_bag_per_sample_weights_backward.default


def rerun_joint_passes() -> AbstractContextManager[Any]:
    """Skip AOTAutograd's cache, so that the joint passes run. Inductor's cache is still used."""
    return functorch_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def schema_arguments(op: Any) -> list[Any]:
    """The arguments in an op's schema. Each has a `name`, a `type` and `has_default_value()`."""
    return list(op._schema.arguments)


def input_index(placeholder: fx.Node) -> int | None:
    """The position among Dynamo's inputs of a placeholder, or of the subclass that holds it."""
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


def set_arguments(node: fx.Node, **changes: Any) -> None:
    """Change some arguments of an op's node, by name."""
    given = named_arguments(node) | changes
    by_name = [x.name for x in schema_arguments(node.target) if x.kwarg_only]
    node.kwargs = {name: given.pop(name) for name in by_name}
    node.args = tuple(given.values())


def real_tensors() -> AbstractContextManager[Any]:
    """Have ops compute values in the block, though a graph is being compiled."""
    return _disable_current_modes()


def is_plain(x: torch.Tensor) -> bool:
    """Whether a tensor, or the one that a fake tensor stands for, is dense and of no subclass."""
    is_dense = x.layout is torch.strided and not torch._C._functorch.is_functorch_wrapped_tensor(x)
    return is_dense and type(x) in (torch.Tensor, torch.nn.Parameter, FakeTensor)


def is_attention(node: fx.Node) -> bool:
    return str(node.target).startswith("aten._scaled_dot_product")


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
    """The value that a size had in the trace, or None if it depends on data. It adds no guard."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    # The ragged size of a nested tensor is its own hint.
    return None if hint is None or isinstance(hint, torch.SymInt) else int(hint)


def size_symbols(size: int | torch.SymInt) -> set[Any]:
    """The symbols that a size is computed from. It is empty for a static or data-dependent size."""
    is_dynamic = isinstance(size, torch.SymInt) and size_hint(size) is not None
    return set(size.node.expr.free_symbols) if is_dynamic else set()  # type: ignore[union-attr]


def size_at(size: Any, values: dict[Any, int]) -> int | None:
    """Evaluate a size with these values for its symbols, and 2 for any other. It adds no guard."""
    if not (symbols := size_symbols(size)):
        return size_hint(size)
    try:
        return max(1, int(size.node.expr.xreplace({x: values.get(x, 2) for x in symbols})))
    except ZeroDivisionError:  # An image that is smaller than one patch, for example.
        return 1


def promised_range(size: Any) -> tuple[float, float] | None:
    """The bounds of a dynamic size if no guard may narrow them, and otherwise None.

    They are fixed by `mark_dynamic` with bounds, and in code that is compiled ahead of time.
    """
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


def size_key(size: int | torch.SymInt) -> Hashable:
    """A value that is equal for sizes with the same expression. It adds no guard."""
    return str(size.node.expr if isinstance(size, torch.SymInt) else size)


def boxed(function: Callable[[list[Any]], Any]) -> Any:
    """Mark a compiled graph as taking one list of inputs, which it may empty."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function
