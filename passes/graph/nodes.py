"""Reading and making the nodes of an ATen graph."""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fp8_compile.compat import aot, inductor
from fp8_compile.config.selection import DTYPES

aten = torch.ops.aten

CAST = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.view.default, aten.reshape.default, aot.UNSAFE_VIEW)
_COPIES = (CAST, aten.clone.default)

# The position of each matmul op's left operand. The right one follows it.
_LEFT = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1}

# In the `meta` of a `quantize` whose bytes backward may work out again, to transpose them.
REPEATED = "fp8_is_repeated"

# Where a node came from, which profiles and the partitioner read.
_ORIGIN = ("stack_trace", "nn_module_stack", "seq_nr", "partitioner_tag", "custom", "from_node")


def value(node: fx.Node) -> Any:
    return node.meta["val"]


def argument(node: fx.Node, which: str | int) -> Any:
    """An op's argument by its name in the schema. A position serves for a view or a `getitem`."""
    return node.args[which] if isinstance(which, int) else aot.named_arguments(node)[which]


def arguments(node: fx.Node, **changes: Any) -> tuple[Any, ...]:
    """The positional arguments for an op like this one, with some of them changed by name."""
    return tuple((aot.named_arguments(node) | changes).values())


def bodies(node: fx.Node) -> Iterator[fx.Graph]:
    """The graphs that a node runs, if it is a higher-order op such as `torch.cond`."""
    if isinstance(node.target, aot.HigherOrderOperator):
        for x in (x for x in node.all_input_nodes if x.op == "get_attr"):
            body = getattr(node.graph.owning_module, str(x.target), None)
            if isinstance(body, fx.GraphModule):
                yield body.graph


def is_always(claim: Any) -> bool:
    """Whether a claim about sizes holds for all of their values. It adds no guard."""
    return aot.statically_known_true(claim)


def is_fp8_op(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "fp8"


def is_matmul(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _LEFT


def operands(node: fx.Node) -> tuple[fx.Node, fx.Node]:
    first = _LEFT.get(node.target.overloadpacket, 0)  # type: ignore[union-attr]
    return argument(node, first), argument(node, first + 1)


def addend(node: fx.Node) -> fx.Node | None:
    return argument(node, 0) if _LEFT[node.target.overloadpacket] else None  # type: ignore[union-attr]


def is_derivative(node: fx.Node) -> bool:
    """Whether autograd made this node. It then has the `seq_nr` of the op that it derives."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(argument(node, 0))
    return node.target is aot.UNSAFE_VIEW or getattr(node.target, "is_view", False)


def is_column_sum(node: fx.Node) -> bool:
    """Whether it is written as a bias's gradient is."""
    is_sum = node.target is aten.sum.dim_IntList and node.args[1:] == ([0], True)
    return is_sum and value(node).dtype in DTYPES


def dependents(nodes: Sequence[fx.Node], last: fx.Node) -> dict[fx.Node, None]:
    """`nodes` and all that is computed from them, in the graph's order and as far as `last`."""
    found: dict[fx.Node, None] = {}
    node = min(nodes)
    while node < last or node is last:
        if node in nodes or any(x in found for x in node.all_input_nodes):
            found[node] = None
        if node is last:
            break
        node = node.next
    return found


def chain(node: fx.Node) -> Iterator[fx.Node]:
    """A node, then the node that it is a view, a copy or a cast of, and so on."""
    yield node
    while is_view(node) or node.target in _COPIES:
        node = argument(node, 0)
        yield node


def origin(node: fx.Node) -> fx.Node:
    """The end of `chain`: the node whose values this one holds."""
    return list(chain(node))[-1]


def memory_order(x: torch.Tensor) -> list[int]:
    """A tensor's dimensions from the outermost in memory. The last one is taken to be innermost."""
    strides = [aot.size_hint(stride) or 0 for stride in x.stride()]
    return [*sorted(range(x.dim() - 1), key=lambda dim: -strides[dim]), x.dim() - 1]


def is_one_matrix(node: fx.Node) -> bool:
    """Whether a matmul's operand is a matrix, or a batch that repeats one."""
    x = value(node)
    return x.dim() == 2 or is_always(x.size(0) == 1) or is_always(x.stride(0) == 0)


def matrix_key(node: fx.Node) -> tuple[Hashable, bool]:
    """(key, transposed) of the last two dimensions of a node.

    Nodes with equal keys hold the same matrix or its transpose, by whatever views and casts they
    were reached. Of those two, `transposed` marks the one whose rows are not contiguous.
    """
    storage, offset, dimensions = _elements(node)
    x = value(node)
    rows, columns = (aot.size_hint(stride) for stride in x.stride()[-2:])
    if is_always(x.size(-2) == 1):
        transposed = False
    elif is_always(x.size(-1) == 1):
        transposed = True
    else:
        transposed = rows is not None and (columns is None or rows < columns)
    matrix = dimensions[-2:]
    return (storage, offset, matrix[::-1] if transposed else matrix), transposed


def stack_key(node: fx.Node) -> tuple[Hashable, bool]:
    """`matrix_key` of all the matrices that a node holds."""
    key, transposed = matrix_key(node)
    return (key, _dimensions(value(node))[:-2]), transposed


def _elements(node: fx.Node) -> tuple[Hashable, Hashable, tuple[Hashable, ...]]:
    """(storage, offset, each dimension's size and stride): which values a node holds."""
    x = value(node)
    base = node
    while is_view(base):
        base = argument(base, 0)
    storage: Hashable = base
    if base.target in _COPIES:
        storage = _elements(argument(base, 0)), value(base).dtype, _dimensions(value(base))
    return (storage, x.dtype), aot.size_key(x.storage_offset()), _dimensions(x)


def _dimensions(x: torch.Tensor) -> tuple[Hashable, ...]:
    sizes, strides = map(aot.size_key, x.shape), map(aot.size_key, x.stride())
    return tuple(
        (size, None if size == "1" else stride) for size, stride in zip(sizes, strides, strict=True)
    )


def emit(beside: fx.Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """A new node at the graph's insertion point, which stands in for a part of `beside`."""
    node = beside.graph.call_function(target, args, kwargs)
    node.meta.update((key, beside.meta[key]) for key in _ORIGIN if key in beside.meta)
    if isinstance(target, aot.OpOverload):
        node.meta["original_aten"] = target
    evaluate(node)
    return node


def emit_traced(beside: fx.Node, function: Callable[..., Any], *args: fx.Node | None) -> fx.Node:
    """`emit` for each op of a function that returns one tensor."""
    traced = inductor.trace(function, [x and value(x) for x in args])
    given = zip(traced.find_nodes(op="placeholder"), args, strict=True)
    made: dict[fx.Node, Any] = dict(given)
    for node in (x for x in traced.nodes if x.op == "call_function"):
        made[node] = beside.graph.node_copy(node, made.__getitem__)
        made[node].meta.update((key, beside.meta[key]) for key in _ORIGIN if key in beside.meta)
    return made[argument(traced.output_node(), 0)]


def evaluate(node: fx.Node) -> None:
    """Work out a node's shape, strides and dtype from its arguments'."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), value)
    with aot.detect_fake_mode([args, kwargs]):  # type: ignore[union-attr]
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]


def evaluate_views(node: fx.Node) -> None:
    """Work out the strides of all views of a node again, after its own have changed."""
    for user in filter(is_view, node.users):
        evaluate(user)
        evaluate_views(user)


def unpack(node: fx.Node) -> list[fx.Node]:
    return [emit(node, operator.getitem, node, index) for index in range(len(value(node)))]


def results(node: fx.Node) -> dict[int, fx.Node]:
    """Those results of an op with several that something reads, by position."""
    return {argument(user, 1): user for user in node.users if user.users}


def rows_of(beside: fx.Node, matrix: fx.Node, start: int, stop: int) -> fx.Node:
    if (start, stop) == (0, value(matrix).size(0)):
        return matrix
    return emit(beside, aten.slice.Tensor, matrix, 0, start, stop)


def unpadded(beside: fx.Node, data: fx.Node, like: fx.Node) -> fx.Node:
    """The columns of `data` that hold the values of the matrix `like`."""
    if is_always(value(data).size(1) == value(like).size(1)):
        return data
    return emit(beside, aten.slice.Tensor, data, 1, 0, size(beside, like, 1))


def size(beside: fx.Node, node: fx.Node, dim: int) -> int | fx.Node:
    """A size of `node`, as another node's argument."""
    length = value(node).size(dim)
    return length if isinstance(length, int) else emit(beside, aten.sym_size.int, node, dim)
