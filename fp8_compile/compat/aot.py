"""The private APIs for AOTAutograd's graphs and their symbolic sizes."""

import functools
import traceback
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchSubclassWrapper
from torch._functorch._aot_autograd.schemas import SubclassCreationMeta
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

__all__ = ["HigherOrderOperator", "OpOverload", "detect_fake_mode", "statically_known_true"]
EMBEDDING_BAGS = (
    torch.ops.aten._embedding_bag.default,
    torch.ops.aten._embedding_bag_forward_only.default,
)
GROUPED_MM = torch.ops.aten._grouped_mm.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
PIN_MEMORY = torch.ops.aten._pin_memory.default
TO_COPY = torch.ops.aten._to_copy.default
PER_SAMPLE_WEIGHTS_BACKWARD = torch.ops.aten._embedding_bag_per_sample_weights_backward.default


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


def size_key(size: int | torch.SymInt) -> Hashable:
    """Equal for sizes that are the same expression, with no guard added."""
    return str(size.node.expr if isinstance(size, torch.SymInt) else size)


def boxed(function: Callable[[list[Any]], Any]) -> Any:
    """Mark a compiled graph as taking one list of inputs, which it may empty."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function
