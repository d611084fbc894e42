"""Trace a matrix back through pointwise ops, gathers, slices and a `cat`, to what is in memory.

A node stands for the matrix whose columns are its last dimension. The trace carries which of that
matrix's rows and columns are wanted, so that a kernel can load just those.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from fp8_compile.config.selection import DTYPES
from fp8_compile.ops import experts as expert_ops
from fp8_compile.ops.experts_producer import Producer
from fp8_compile.ops.fused_quantize import Step, type_name
from fp8_compile.ops.linear_reference import ALIGNMENT
from fp8_compile.passes.experts.routing import as_gather, as_route, positions_like
from fp8_compile.passes.graph.nodes import RESHAPES, argument, emit, is_always, is_view, size, value
from fp8_compile.passes.graph.pointwise_chain import MOST_PARTS, as_step, is_pointwise, is_written
from fp8_compile.passes.graph.stacked_weights import is_grouped

aten = torch.ops.aten

# What a kernel has the registers and the time for.
_MOST_LOADS, _MOST_STEPS = 4, 64
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
_SAME_ROWS = (
    *RESHAPES,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.alias.default,
    aten.clone.default,
)
# Besides the pointwise ops, those whose results need not be written, and the readers that can take
# such a result.
_LAZY = (aten.cat.default, aten.clone.default, aten.index.Tensor, aten.gather.default)
_FUSING = (*_LAZY, aten.sum.dim_IntList, aten.sym_size.int, expert_ops.quantize_groups)


class Produced(NamedTuple):
    """The first arguments of an op that works out its matrix."""

    inputs: list[fx.Node]
    picks: list[fx.Node]
    producer: Producer

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.inputs, self.picks, self.producer.text()


class _Place(NamedTuple):
    """Some rows of a node's matrix, or all if None, and every `step` column from `first`."""

    rows: fx.Node | None
    first: int = 0
    step: int = 1


class _Load(NamedTuple):
    node: fx.Node
    rows: fx.Node | None = None
    is_whole: bool = False


class _Op(NamedTuple):
    name: str
    dtype: torch.dtype
    # Constants, and positions among the values.
    args: tuple[int | float, ...]


def looks_traceable(matrix: fx.Node) -> bool:
    """Whether `trace` is likely to succeed for a matrix of the joint graph. It makes no nodes."""
    waiting, seen, steps = [matrix], set(), 0
    while waiting:
        node = waiting.pop()
        x = node.meta.get("val")
        is_smaller = isinstance(x, torch.Tensor) and not is_always(_height(node) == _height(matrix))
        if node in seen or is_smaller or isinstance(x, torch.SymInt):
            continue
        seen.add(node)
        if is_view(node):
            waiting.append(argument(node, 0))
        elif route := as_route(node):
            waiting.append(route.scatter.rows)
            steps += 1
        elif node.target in _LAZY or as_step(node):
            waiting += [y for y in node.all_input_nodes if _is_matrix(y)]
            steps += 1
        elif not (is_written(node) or is_grouped(node)):
            return False
    return 0 < steps <= _MOST_STEPS


def _is_matrix(node: fx.Node) -> bool:
    x = value(node)
    return isinstance(x, torch.Tensor) and x.dim() > 1 and not is_always(x.size(-1) == 1)


def trace(
    reader: fx.Node, matrix: fx.Node, rows: fx.Node | None = None, may_split: bool = False
) -> Produced | None:
    """How `reader` can work out these rows of `matrix`. None if it had better read the matrix.

    With `may_split`, the matrix may be a `cat` of equal parts. This leaves some dead nodes.
    """
    columns = value(matrix).size(-1)
    if not isinstance(columns, int) or columns < 2:
        return None
    found = _Trace(reader, matrix, rows, 1)
    if may_split and found.joins > 1 and columns % (found.joins * ALIGNMENT) == 0:
        found = _Trace(reader, matrix, rows, found.joins)
    return found.produced()


class _Trace:
    def __init__(self, reader: fx.Node, matrix: fx.Node, rows: fx.Node | None, parts: int) -> None:
        self.reader, self.height = reader, _height(matrix)
        self.width = value(matrix).size(-1) // parts
        # The count of parts in a `cat` that was met, and that is as wide as the matrix.
        self.joins = 1
        # Whether Inductor would have to write a matrix only for it to be loaded.
        self.is_costly = False
        self.values: list[_Load | _Op] = []
        self._traced: dict[tuple[fx.Node, _Place], int] = {}
        self._made: dict[Any, fx.Node] = {}
        rows = rows and self._checked(rows, matrix)
        self.parts = [self._value(matrix, _Place(rows, i * self.width), 0) for i in range(parts)]

    def produced(self) -> Produced | None:
        loads = {i: x for i, x in enumerate(self.values) if isinstance(x, _Load)}
        ops = {i: x for i, x in enumerate(self.values) if isinstance(x, _Op)}
        order = [*sorted(loads, key=lambda i: not loads[i].is_whole), *ops]
        inputs = [loads[i] for i in order[: len(loads)]]
        picks = list(dict.fromkeys(x.rows for x in inputs if x.rows))
        can_load = all(value(x.node).dtype in (*DTYPES, torch.bool) for x in inputs)
        fits = 0 < sum(x.is_whole for x in inputs) <= _MOST_LOADS and len(ops) <= _MOST_STEPS
        if not (can_load and fits and not self.is_costly and (ops or picks or len(self.parts) > 1)):
            return None
        steps = [
            Step(name, type_name(dtype), [order.index(x) if type(x) is int else x for x in args])
            for name, dtype, args in ops.values()
        ]
        gathers = [picks.index(x.rows) if x.rows else -1 for x in inputs]
        producer = Producer(gathers, steps, [order.index(part) for part in self.parts])
        return Produced([x.node for x in inputs], picks, producer)

    def _op(self, target: Callable[..., Any], *args: Any) -> fx.Node:
        if (key := (target, repr(args))) not in self._made:
            self._made[key] = emit(self.reader, target, *args)
        return self._made[key]

    def _add(self, new: _Load | _Op) -> int:
        # By their text, since the constant 1.0 equals the position 1.
        known = (i for i, x in enumerate(self.values) if repr(x) == repr(new))
        if (found := next(known, None)) is None:
            found = len(self.values)
            self.values.append(new)
        return found

    def _value(self, node: fx.Node, place: _Place, depth: int) -> int:
        if (node, place) not in self._traced:
            found = None
            if depth < 2 * _MOST_STEPS and len(self.values) < 2 * _MOST_STEPS:
                found = self._through(node, place, depth + 1)
            if found is None:
                is_whole = is_always(_height(node) == self.height)
                self.is_costly |= is_whole and not _is_in_memory(node)
                matrix = self._op(aten.reshape.default, node, [-1, value(node).size(-1)])
                found = self._add(_Load(self._columns(matrix, place), place.rows, True))
            self._traced[node, place] = found
        return self._traced[node, place]

    def _through(self, node: fx.Node, place: _Place, depth: int) -> int | None:
        """The node's value in terms of its operands', or None if it is to be loaded."""
        # With fewer rows than the matrix, it is better worked out once.
        if not is_always(_height(node) == self.height) or _is_kept(node):
            return None
        if node.target in _SAME_ROWS:
            source = argument(node, 0)
            keeps_rows = value(source).dim() and _has_columns_of(source, node)
            return self._value(source, place, depth) if keeps_rows else None
        if node.target is aten.expand.default:
            found = self._operand(argument(node, 0), node, place, depth)
            return found if isinstance(found, int) else None
        if (gather := as_gather(node)) and value(node).dim() == 2:
            own = self._checked(gather.picks, gather.source)
            return self._value(gather.source, place._replace(rows=self._at(own, place)), depth)
        if sliced := _as_slice(node):
            source, first, step = sliced
            inner = _Place(place.rows, first + place.first * step, place.step * step)
            return self._value(source, inner, depth)
        if node.target is aten.cat.default:
            return self._part(node, place, depth)
        return self._step(node, place, depth)

    def _step(self, node: fx.Node, place: _Place, depth: int) -> int | None:
        if (step := as_step(node)) is None:
            return None
        (name, given), dtype = step, value(node).dtype
        args = [
            self._operand(x, node, place, depth) if isinstance(x, fx.Node) else float(x)
            for x in given
        ]
        if name == "pow":
            x, exponent = args
            name, args = "mul", [x, x if exponent == 2 else self._add(_Op("mul", dtype, (x, x)))]
        if name in ("where", "clone"):
            # These only move values, so they need no rounding unless they narrow them.
            dtypes = {value(x).dtype for x in given[name == "where" :]}
            dtype = torch.float32 if dtypes == {dtype} else dtype
        if name == "clone" and dtype == torch.float32 and isinstance(args[0], int):
            return args[0]
        return self._add(_Op(name, dtype, tuple(args)))

    def _operand(self, x: fx.Node, of: fx.Node, place: _Place, depth: int) -> int | float:
        """An operand, which broadcasts to the shape of `of`."""
        own, whole = value(x), value(of)
        if own.dim() == 0 and x.target in (aten.full.default, aten.scalar_tensor.default):
            fill = x.args[x.target is aten.full.default]
            if isinstance(fill, int | float) and fill in (0, 1):
                return float(fill)
        if is_always(own.numel() == 1):
            return self._add(_Load(self._op(aten.reshape.default, x, [1, 1])))
        if not _has_columns_of(x, of):
            column = self._spread(x, of)
            return self._add(_Load(self._op(aten.unsqueeze.default, self._at(column, place), 1)))
        if is_always(_height(x) == _height(of)):
            return self._value(x, place, depth)
        if is_always(_height(x) == 1):
            row = self._op(aten.reshape.default, x, [1, whole.size(-1)])
            return self._add(_Load(self._columns(row, place)))
        positions = self._op(aten.reshape.default, self._positions(x), [*self._leading(x), 1])
        rows = self._at(self._spread(positions, of), place)
        return self._value(x, place._replace(rows=rows), depth)

    def _part(self, cat: fx.Node, place: _Place, depth: int) -> int | None:
        """The value of the one part that has all the wanted columns."""
        parts = argument(cat, "tensors")
        if argument(cat, "dim") not in (-1, value(cat).dim() - 1):
            return None
        if any(
            (x.dtype, x.dim()) != (value(cat).dtype, value(cat).dim()) for x in map(value, parts)
        ):
            return None
        widths, first = [value(x).size(-1) for x in parts], place.first
        if not all(isinstance(width, int) for width in widths):
            return None
        for part, width in zip(parts, widths, strict=True):
            if first >= 0 and first + (self.width - 1) * place.step < width:
                return self._value(part, place._replace(first=first), depth)
            first -= width
        if len(parts) <= MOST_PARTS and widths == [self.width // len(parts)] * len(parts):
            self.joins = len(parts)
        return None

    def _columns(self, matrix: fx.Node, place: _Place) -> fx.Node:
        if value(matrix).size(1) == self.width:
            return matrix
        end = place.first + (self.width - 1) * place.step + 1
        return self._op(aten.slice.Tensor, matrix, 1, place.first, end, place.step)

    def _at(self, column: fx.Node, place: _Place) -> fx.Node:
        """The wanted entries of a vector that has one for each row."""
        return column if place.rows is None else self._op(aten.index.Tensor, column, [place.rows])

    def _spread(self, column: fx.Node, of: fx.Node) -> fx.Node:
        """A vector with an entry for each row of `of`, from a node whose last size is 1."""
        spread = self._op(aten.expand.default, column, [*self._leading(of), 1])
        return self._op(aten.reshape.default, spread, [-1])

    def _leading(self, node: fx.Node) -> list[int | fx.Node]:
        return [self._size(node, dim) for dim in range(value(node).dim() - 1)]

    def _size(self, node: fx.Node, dim: int) -> int | fx.Node:
        length = value(node).size(dim)
        return length if isinstance(length, int) else self._op(aten.sym_size.int, node, dim)

    def _checked(self, picks: fx.Node, node: fx.Node) -> fx.Node:
        """The picks, counted from the node's first row. One out of range fails as it would have."""
        return self._op(aten.index.Tensor, self._positions(node), [picks])

    def _positions(self, node: fx.Node) -> fx.Node:
        if (key := ("positions", node)) not in self._made:
            matrix = self._op(aten.reshape.default, node, [-1, value(node).size(-1)])
            self._made[key] = positions_like(self.reader, size(self.reader, matrix, 0), node)
        return self._made[key]


def _height(node: fx.Node) -> Any:
    return math.prod(value(node).shape[:-1])


def _has_columns_of(x: fx.Node, other: fx.Node) -> bool:
    return is_always(value(x).size(-1) == value(other).size(-1))


def _as_slice(node: fx.Node) -> tuple[fx.Node, int, int] | None:
    """(source, first, step), if the node holds some columns of another."""
    if node.target is operator.getitem and (split := argument(node, 0)).target in _SPLITS:
        source, dim = argument(split, "self"), argument(split, "dim")
        first, step = sum(x.size(dim) for x in value(split)[: argument(node, 1)]), 1
    elif node.target is aten.slice.Tensor:
        source, dim, first, step = (argument(node, x) for x in ("self", "dim", "start", "step"))
    else:
        return None
    width, first = value(source).size(-1), first or 0
    if dim not in (-1, value(source).dim() - 1):
        return None
    if not all(isinstance(x, int) for x in (width, first, step)):
        return None
    return source, max(0, first + width) if first < 0 else first, step


def _is_kept(node: fx.Node) -> bool:
    """Whether it is written in any case, for a reader that cannot work it out."""
    if is_view(node):
        return False
    return not all(is_pointwise(x) or x.target in _FUSING for x in _readers(node))


def _is_in_memory(node: fx.Node) -> bool:
    while is_view(node):
        node = argument(node, 0)
    return is_written(node) or is_grouped(node) or _is_kept(node)


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        if is_view(user):
            yield from _readers(user)
        else:
            yield user
