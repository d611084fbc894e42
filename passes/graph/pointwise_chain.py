"""The pointwise ops that produce a matrix, as steps that a quantize kernel can run itself."""

import math
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import fx

from fp8_compile.compat import aot
from fp8_compile.config.selection import DTYPES
from fp8_compile.ops import fused_quantize
from fp8_compile.passes.graph.nodes import (
    CAST,
    RESHAPES,
    argument,
    is_always,
    is_derivative,
    is_fp8_op,
    is_matmul,
    is_view,
    origin,
    value,
)

aten = torch.ops.aten

_COMPARISONS = ("lt", "le", "gt", "ge")
_REDUCTIONS = (aten.sum, aten.mean, aten.var_mean, aten.var, aten.amax)
# A longer chain would make the kernel slower than the memory that it spares.
_MOST_OPS = 48
# Of a matrix that is read from its parts. Each costs a kernel a choice of address.
MOST_PARTS = 3


class Leaf(NamedTuple):
    """What a kernel loads: `node`, viewed as the whole matrix, one row, one column or a scalar."""

    node: fx.Node
    has_rows: bool
    has_columns: bool

    @property
    def is_whole(self) -> bool:
        return self.has_rows and self.has_columns


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    dtype: torch.dtype
    args: Sequence["Op | Leaf | float"]


@dataclass(frozen=True, eq=False)
class Joined:
    """A matrix that is `parts`, one after the other along `dim`."""

    parts: Sequence[fx.Node]
    dim: int
    # The steps that remain to be run on some of the columns, if a part is not yet activated.
    activation: Op | None = None


Expression = Op | Leaf


class Producers:
    """Traces matrices back to what is in memory anyway. `jobs` are the nodes that will be fused."""

    def __init__(self, jobs: Collection[fx.Node]) -> None:
        self._jobs = jobs
        self._traced: dict[tuple[fx.Node, int], Expression | None] = {}

    def of(self, matrix: fx.Node) -> Op | None:
        """None where the matrix is written in any case, or is better read than worked out."""
        columns = value(matrix).size(1)
        if not isinstance(columns, int) or any(
            x not in self._jobs for x in _readers(_base(matrix))
        ):
            return None
        found = self._trace(matrix, columns, 0)
        if not isinstance(found, Op) or len(in_order([found])) > _MOST_OPS:
            return None
        return found if any(leaf.is_whole for leaf in leaves([found])) else None

    def parts_of(self, matrix: fx.Node) -> Joined | None:
        """Where it is a `cat` that need not be written."""
        node = matrix
        while node.target in RESHAPES:
            node = argument(node, 0)
        if node.target is not aten.cat.default or any(x not in self._jobs for x in _readers(node)):
            return None
        whole, parts = value(node), argument(node, 0)
        dim = aot.named_arguments(node)["dim"] % whole.dim()
        is_across = dim == whole.dim() - 1
        if not (is_across or whole.dim() == 2) or not 1 < len(parts) <= MOST_PARTS:
            return None
        is_readable = is_always(whole.size(-1) == value(matrix).size(1)) and all(
            (x.dtype, x.dim()) == (whole.dtype, whole.dim())
            and isinstance(x.size(-1), int)
            and isinstance(x.size(dim), int)
            and min(x.size(-1), x.size(dim)) > 1
            and _leaf(part, x.shape, x.size(-1))
            for part, x in zip(parts, map(value, parts), strict=True)
        )
        return Joined(parts, int(is_across)) if is_readable else None

    def before_activation(self, matrix: fx.Node, names: Collection[str]) -> Joined | None:
        """`parts_of`, where one part is an activation with one of these steps, and is not written.

        The activation's input takes that part's place.
        """
        joined, start = self.parts_of(matrix), 0
        for index, part in enumerate(joined.parts if joined and joined.dim else ()):
            stop = start + value(part).size(-1)
            root = Producers({*self._jobs, *part.users})._trace(part, stop - start, 0)
            if len(part.users) == 1 and isinstance(root, Op) and has_costly_step(part, names):
                leaf, *others = leaves([root])
                given, made = value(leaf.node), value(part)
                if (
                    not others
                    and given.dtype == made.dtype
                    and is_always(given.size(-1) == made.size(-1))
                ):
                    assert joined
                    whole = Leaf(matrix, True, True)
                    args = [_with_leaf(root, whole), whole, float(start), float(stop)]
                    parts = [*joined.parts[:index], leaf.node, *joined.parts[index + 1 :]]
                    return Joined(parts, 1, Op("in_columns", made.dtype, args))
            start = stop
        return None

    def is_in_memory(self, node: fx.Node) -> bool:
        readers = _readers(_base(node))
        return is_written(node) or not all(x in self._jobs or _can_fuse(x) for x in readers)

    def _trace(self, node: fx.Node, columns: int, depth: int) -> Expression | None:
        """`node` has the matrix's elements, in their order."""
        if (node, columns) not in self._traced:
            found = None
            if depth < 2 * _MOST_OPS and not self.is_in_memory(node):
                found = self._inline(node, columns, depth + 1)
            self._traced[node, columns] = found or _leaf(node, value(node).shape, columns)
        return self._traced[node, columns]

    def _inline(self, node: fx.Node, columns: int, depth: int) -> Expression | None:
        if node.target in RESHAPES:
            return self._trace(argument(node, 0), columns, depth)
        if node.target is aten.expand.default:
            return self._operand(argument(node, 0), node, columns, depth)
        if (step := as_step(node)) is None:
            return None
        name, given = step
        args: list[Any] = [
            self._operand(x, node, columns, depth) if isinstance(x, fx.Node) else float(x)
            for x in given
        ]
        if any(x is None for x in args):
            return None
        if name == "pow":
            x, exponent = args
            args = [x, x if exponent == 2 else Op("mul", torch.float32, [x, x])]
        return Op("mul" if name == "pow" else name, value(node).dtype, args)

    def _operand(self, x: fx.Node, of: fx.Node, columns: int, depth: int) -> Expression | None:
        if is_always(value(x).numel() == value(of).numel()):
            return self._trace(x, columns, depth)
        return _leaf(x, value(of).shape, columns)


_LIBRARY_CALLS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution)


def is_written(node: fx.Node) -> bool:
    """Whether it is an input or a library's result, whatever reads it."""
    base = _base(node)
    if base.op == "placeholder" or base.target is operator.getitem:
        return True
    return is_fp8_op(base) or _packet(base) in _LIBRARY_CALLS


def matmuls_reading(node: fx.Node) -> list[fx.Node]:
    """The matmuls in high precision that read a node, a view of it or its multiple."""
    readers = list(_readers(_base(node)))
    multiples = [x for x in readers if _packet(x) is aten.mul and len(x.all_input_nodes) == 1]
    return [x for x in (*readers, *(y for x in multiples for y in _readers(x))) if is_matmul(x)]


def has_costly_step(node: fx.Node, names: Collection[str]) -> bool:
    """Whether one of these is among the pointwise ops that lead up to a node."""
    steps = [_base(node)]
    for step in steps:
        if is_pointwise(step) and len(steps) <= _MOST_OPS:
            if _packet(step).__name__ in names:
                return True
            steps += [x for x in dict.fromkeys(map(_base, step.all_input_nodes)) if x not in steps]
    return False


def in_order(roots: Sequence[Expression]) -> list[Expression]:
    """Each part of the expressions once, after its arguments."""
    found: dict[Expression, None] = {}

    def visit(x: Expression | float) -> None:
        if not isinstance(x, float) and x not in found:
            for arg in x.args if isinstance(x, Op) else ():
                visit(arg)
            found[x] = None

    for root in roots:
        visit(root)
    return list(found)


def _with_leaf(root: Op, leaf: Leaf) -> Expression:
    """An expression of one leaf, with another in its place."""
    made: dict[Any, Any] = {}
    for x in in_order([root]):
        made[x] = replace(x, args=[made.get(y, y) for y in x.args]) if isinstance(x, Op) else leaf
    return made[root]


def leaves(roots: Sequence[Expression]) -> list[Leaf]:
    """The whole matrices come first."""
    return sorted((x for x in in_order(roots) if isinstance(x, Leaf)), key=lambda x: not x.is_whole)


def follows_a_reduction(root: Expression) -> bool:
    """Whether a kernel, such as a norm's, goes over the same rows and could write the result."""
    return any(
        leaf.has_rows and not leaf.has_columns and origin(leaf.node).op != "placeholder"
        for leaf in leaves([root])
    )


def steps_from_saved(matrix: fx.Node, steady: Collection[fx.Node]) -> list[fx.Node]:
    """In a joint graph, the nodes that make `matrix` out of what backward reads in any case.

    Empty unless a kernel can run them all. They may also read the `steady` inputs.
    """
    elements, loads = value(matrix).numel(), set()
    found: dict[fx.Node, None] = {}

    def walk(node: fx.Node) -> bool:
        x = node.meta.get("val")
        if node in found or not isinstance(x, torch.Tensor):
            return True
        if not is_always(x.numel() == elements):
            return _outlasts_forward(node, steady)
        if _is_read_by_backward(node):
            loads.add(node)
            return True
        found[node] = None
        is_step = node.target in RESHAPES or as_step(node) is not None
        return is_step and len(found) <= _MOST_OPS and all(map(walk, node.all_input_nodes))

    return list(found) if walk(matrix) and 0 < len(loads) <= 2 else []


def _is_read_by_backward(node: fx.Node) -> bool:
    return any(is_derivative(x) and not is_matmul(x) for x in _readers(node))


def _outlasts_forward(operand: fx.Node, steady: Collection[fx.Node]) -> bool:
    """Whether backward gets the value that forward did, whatever the partitioner saves.

    It may work the value out again from an input, such as a running mean, that has since changed.
    """
    waiting, seen = [operand], set()
    while waiting:
        node = waiting.pop()
        if node in seen or node in steady or isinstance(node.meta.get("val"), torch.SymInt):
            continue
        seen.add(node)
        if _is_read_by_backward(node) or is_fp8_op(node) or _packet(node) in _LIBRARY_CALLS:
            continue
        if node.op == "placeholder":
            return False
        waiting += node.all_input_nodes
    return True


def as_step(node: fx.Node) -> tuple[str, Sequence[Any]] | None:
    """The name and operands of an op that `fused` can do as torch would."""
    if getattr(node.target, "namespace", None) != "aten" and node.target is not CAST:
        return None
    name, args = (
        ("clone", node.args[:1]) if node.target is CAST else (_packet(node).__name__, node.args)
    )
    if name not in (*fused_quantize.ARITHMETIC, "pow"):
        return None
    # Such as `alpha` and `rounding_mode`, which are not always passed by name.
    named = aot.named_arguments(node)
    if (
        named.get("alpha", 1) != 1
        or named.get("rounding_mode")
        or len(args) > 2 + (name == "where")
    ):
        return None
    result, tensors = value(node), [value(x) for x in args if isinstance(x, fx.Node)]
    numbers = [x for x in args if not isinstance(x, fx.Node)]
    if not all(isinstance(x, torch.Tensor) and x.device == result.device for x in tensors):
        return None
    if not all(isinstance(x, int | float) and math.isfinite(x) for x in numbers):
        return None
    if name == "pow" and (args[1] not in (2, 3) or result.dtype != torch.float32):
        return None
    dtypes = {x.dtype for x in tensors}
    if name in _COMPARISONS:
        # Any other number would first be rounded to the tensor's type.
        is_exact = (
            len(dtypes) == 1 and dtypes <= set(DTYPES) and all(x in (-1, 0, 1) for x in numbers)
        )
    else:
        is_exact = result.dtype in DTYPES and dtypes <= {*DTYPES, torch.bool}
        # So would a tensor with no dimensions.
        is_exact &= name == "clone" or all(
            torch.promote_types(x, result.dtype) == result.dtype for x in dtypes
        )
    return (name, args) if is_exact else None


def _leaf(node: fx.Node, shape: Sequence[Any], columns: int) -> Leaf | None:
    """`node`, which broadcasts to `shape`, if a matrix's two strides can reach its elements."""
    x = value(node)
    splits = (i for i in range(len(shape) + 1) if is_always(math.prod(shape[i:]) == columns))
    if (split := next(splits, None)) is None or not _can_load(x.dtype):
        return None
    extra = len(shape) - x.dim()
    dimensions = list(
        zip(shape, [1] * extra + [*x.shape], [0] * extra + [*x.stride()], strict=True)
    )
    has = []
    for part in (dimensions[:split], dimensions[split:]):
        own = [(size, stride) for _, size, stride in part if not is_always(size == 1)]
        is_broadcast = not all(is_always(whole == size) for whole, size, _ in part)
        is_even = all(is_always(a[1] == b[0] * b[1]) for a, b in pairwise(own))
        if own and (is_broadcast or not is_even):
            return None
        has.append(not is_broadcast)
    # A tile is read along its rows.
    return None if all(has) and own and not is_always(own[-1][1] == 1) else Leaf(node, *has)


def _can_load(dtype: torch.dtype) -> bool:
    return dtype in (*DTYPES, torch.bool) or (dtype.is_floating_point and dtype.itemsize == 1)


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _can_fuse(reader: fx.Node) -> bool:
    """Whether Inductor can give it a value that was never written."""
    return is_pointwise(reader) or _packet(reader) in _REDUCTIONS


def is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is CAST


def _base(node: fx.Node) -> fx.Node:
    while _is_view(node):
        node = argument(node, 0)
    return node


def _is_view(node: fx.Node) -> bool:
    return node.target in RESHAPES or is_view(node)


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        if _is_view(user):
            yield from _readers(user)
        elif _packet(user) not in (aten.sym_size, aten.sym_stride):
            yield user
