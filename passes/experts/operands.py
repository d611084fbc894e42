"""Plans, sorted rows and FP8 copies for experts, each made once however many matmuls read it."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import fx

from fp8_compile.compat import aot
from fp8_compile.config import devices
from fp8_compile.config.recipes import Operand, block_of
from fp8_compile.config.weight_format import Format
from fp8_compile.ops import experts as expert_ops
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops.experts_reference import TILE
from fp8_compile.ops.linear_reference import padded
from fp8_compile.passes.experts.routing import positions_like
from fp8_compile.passes.graph.nodes import (
    CAST,
    argument,
    arguments,
    emit,
    matrix_key,
    size,
    stack_key,
    unpack,
    value,
)
from fp8_compile.passes.graph.recompute import follow_checkpoint, never_save, never_save_copies_of
from fp8_compile.passes.graph.stacked_weights import uncovered
from fp8_compile.passes.graph.token_sizes import token_sizes
from fp8_compile.passes.graph.weight_views import as_view

aten = torch.ops.aten

# In place of a factor: the copy is to have the other copy's bytes, and scales of one.
_UNSCALED = object()


class Sorting(NamedTuple):
    """`rows[order]` are sorted by expert, and `[inverse]` of those are as they were."""

    order: fx.Node
    inverse: fx.Node
    ends: fx.Node


class Operands:
    """Matmuls must come to it in the graph's order, each in turn set as `matmul`."""

    matmul: fx.Node
    is_backward: bool
    # Whether autograd would save a copy of this matmul's weight. See `recompute`.
    is_saved: bool

    def __init__(self, cached: set[fx.Node]) -> None:
        self._cached = cached
        self._made: dict[Hashable, Any] = {}

    def op(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return follow_checkpoint(emit(self.matmul, target, *args, **kwargs), self.matmul)

    def _results(self, target: Callable[..., Any], *args: Any) -> list[fx.Node]:
        return [follow_checkpoint(part, self.matmul) for part in unpack(self.op(target, *args))]

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def transpose(self, x: fx.Node, is_wanted: bool = True) -> fx.Node:
        order = [1, 0] if value(x).dim() == 2 else [0, 2, 1]
        return self.op(aten.permute.default, x, order) if is_wanted else x

    def plan(self, ends: fx.Node | None, rows: fx.Node, height: int) -> list[Any]:
        """`tiles` and `starts`. A stack needs none."""
        if ends is None:
            return [None, None]
        return self._once(
            (ends, aot.size_key(value(rows).size(0)), height),
            lambda: self._results(expert_ops.plan_groups, ends, size(self.matmul, rows, 0), height),
        )

    def checked(self, picks: fx.Node, count: int) -> fx.Node:
        """The picks, counted from the first expert. One out of range fails as it would have."""
        return self._once(
            ("checked", picks, count),
            lambda: self.op(aten.index.Tensor, self._range(count, picks), [picks]),
        )

    def sorting(self, picks: fx.Node, count: int) -> Sorting:
        def sort() -> Sorting:
            experts = self.checked(picks, count)
            _, order = unpack(self.op(aten.sort.default, experts))
            positions = self._range(size(self.matmul, picks, 0), picks)
            inverse = self.op(aten.scatter.src, positions, 0, order, positions)
            column = self.op(aten.unsqueeze.default, self._range(count, picks), 1)
            ends = self.op(aten.sum.dim_IntList, self.op(aten.le.Tensor, experts, column), [1])
            return Sorting(follow_checkpoint(order, self.matmul), inverse, ends)

        return self._once(("sorting", picks, count), sort)

    def _range(self, length: int | fx.Node, like: fx.Node) -> fx.Node:
        return follow_checkpoint(positions_like(self.matmul, length, like), self.matmul)

    def in_order(self, rows: fx.Node, order: fx.Node) -> fx.Node:
        return self._once(
            (matrix_key(rows), order), lambda: self.op(aten.index.Tensor, rows, [order])
        )

    def activation(
        self,
        x: fx.Node,
        ends: fx.Node | None,
        operand: Operand,
        transposed: bool = False,
        factor: fx.Node | None = None,
    ) -> list[fx.Node]:
        """`data` and `scale` of the groups of `x`, or of their transposes."""
        x, transposed = self._as_laid_out(x, ends, transposed)
        return self._copies(x, ends, operand, {transposed: factor})[transposed]

    def activation_without_scales(
        self, x: fx.Node, ends: fx.Node | None, operand: Operand, transposed: bool = False
    ) -> tuple[list[fx.Node], fx.Node]:
        """(`activation` with each term's size taken out, those sizes), as for linears."""
        if block_of(operand):
            _, scales = self.activation(x, ends, operand, not transposed)
            with scales.graph.inserting_before(scales.next):
                factor, inverse = self._once(
                    ("sizes", scales), lambda: token_sizes(scales, scales, 0)
                )
            return self.activation(x, ends, operand, transposed, inverse), factor
        x, transposed = self._as_laid_out(x, ends, transposed)
        copies = self._copies(x, ends, operand, {transposed: _UNSCALED, not transposed: None})
        return copies[transposed], copies[not transposed][1]

    def _as_laid_out(
        self, x: fx.Node, ends: fx.Node | None, transposed: bool
    ) -> tuple[fx.Node, bool]:
        """The same copy, as one of a stack whose rows are contiguous."""
        is_turned = ends is None and matrix_key(x)[1]
        return self.transpose(x, is_turned), transposed ^ is_turned

    def _copies(
        self, x: fx.Node, ends: fx.Node | None, operand: Operand, wanted: dict[bool, Any]
    ) -> list[list[fx.Node]]:
        """The plain and the transposed copy, from a node that makes those `wanted` as they say.

        `wanted` has a factor, None or `_UNSCALED`, by whether the copy is the transposed one. One
        node makes both copies in one read, so one that has a copy to spare is given the new one.
        """
        made = self._once((stack_key(x), ends, operand), list)
        for results, given in made:
            node = argument(results[0], 0)
            is_early = all(y < node for y in wanted.values() if isinstance(y, fx.Node))
            if is_early and all(given.get(side, how) is how for side, how in wanted.items()):
                break
        else:
            results, given = self._quantize(x, self.plan(ends, x, TILE), None, operand), {}
            made.append((results, given))
        given.update(wanted)
        _move_scales(results, given)
        return [results[:2], results[2:4]]

    def weight(self, stack: fx.Node, read_as: torch.dtype, operand: Operand) -> list[fx.Node]:
        """`data` and `scale` of a stack whose rows run along the sum."""
        if self.is_saved:
            return self.activation(self._saved(stack, read_as), None, operand)
        return self._weight(stack, read_as, operand, False)[0]

    def stored(self, stack: fx.Node) -> list[fx.Node] | None:
        """`data` and `scale` of quantized experts, if `stack` is all of them, row by row."""
        view, (count, lines, terms) = as_view(stack), value(stack).shape
        if view is None or (view.stride, view.offset) != ((terms, 1), 0):
            return None
        second = as_view(self.op(aten.select.int, stack, 0, 1)) if count > 1 else None
        is_dense = count == 1 or (second is not None and second.offset == lines * terms)
        if not is_dense or value(view.base).shape != (count * lines, terms):
            return None
        data, scale = (argument(view.base, name) for name in ("data", "scale"))
        scale = self.op(aten.permute.default, scale, [1, 0])
        if Format.parse(argument(view.base, "format")).scale == "e8m0":
            bits = self.op(aten.mul.Tensor, self.op(CAST, scale, torch.int32), 2**23)
            scale = self.op(aten.view.dtype, bits, torch.float32)
        return [self.op(aten.view.default, data, [count, lines, -1]), scale]

    def weight_without_scales(
        self, stack: fx.Node, read_as: torch.dtype, operand: Operand
    ) -> tuple[list[fx.Node], fx.Node]:
        """(`weight` with each term's size taken out, those sizes), as for linears."""
        if self.is_saved:
            return self.activation_without_scales(self._saved(stack, read_as), None, operand)
        copy, factor = self._weight(stack, read_as, operand, True)
        return copy, factor

    def _saved(self, stack: fx.Node, read_as: torch.dtype) -> fx.Node:
        """A weight that backward may not read again. Forward makes both its copies."""
        source, transposed = uncovered(stack)
        read_as = _read_as(source, read_as)
        if value(source).dtype != read_as:
            source = self._once((source, read_as), lambda: self.op(CAST, source, read_as))
        return self.transpose(source, transposed)

    def _weight(
        self, stack: fx.Node, read_as: torch.dtype, operand: Operand, is_unscaled: bool
    ) -> tuple[list[fx.Node], Any]:
        """A copy, and if it `is_unscaled` the scales that it lacks.

        Backward's copy is never saved. Forward takes its amax, so that backward only casts.
        """
        source, transposed = uncovered(stack)
        read_as = _read_as(source, read_as)
        if matrix_key(source)[1]:
            source, transposed = self.transpose(source), not transposed
        key = stack_key(source), read_as, operand

        def quantize() -> tuple[list[fx.Node], Any]:
            cached = self.transpose(source, transposed ^ is_unscaled)
            own = "cached", key, transposed ^ is_unscaled
            if copy := self._once(own, lambda: self._cached_copy(cached, read_as, operand)):
                return (self._transposed_bytes(copy[0], cached) if is_unscaled else copy), copy[1]
            x = source if value(source).dtype == read_as else self.op(CAST, source, read_as)
            never_save_copies_of(x)
            forward = self._made.get(("forward", key, not transposed))
            # For blocks the amax is empty, and still keeps the partitioner from merging two nodes.
            first, side = self._made.get(("amax", key)), transposed ^ is_unscaled
            results = self._quantize(x, [None, None], first, operand)
            copy, other = (results[2:4], results[:2])[:: 1 if transposed else -1]
            if is_unscaled:
                _move_scales(results, {transposed: _UNSCALED})
            if operand.granularity == "rowwise" and not self.is_backward and first is None:
                # Until a later copy needs them, it takes no amaxes for the other direction.
                _move_scales(results, {not side: _UNSCALED})
                self._made["side", key] = side
            elif first is not None and self._made.get(("side", key), side) != side:
                argument(first, 0).args = arguments(argument(first, 0), unscaled=None)
            if self.is_backward or "recompute" in self.matmul.meta:
                never_save(*results[0].all_input_nodes, *copy, *other)
            if not self.is_backward:
                self._made.setdefault(("amax", key), results[4])
                self._made.setdefault(("forward", key, transposed), copy)
            return copy, (forward or other)[1]

        return self._once((key, transposed, self.is_backward, is_unscaled), quantize)

    def _transposed_bytes(self, data: fx.Node, like: fx.Node) -> list[fx.Node]:
        """`data` of the transposes of a cached copy's matrices, and scales of one."""

        def op(target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
            never_save(node := emit(self.matmul, target, *args, **kwargs))
            return node

        (count, lines, terms), dtype = value(like).shape, value(data).dtype
        # As bytes, since Triton has no FP8 zero to pad with.
        data = op(aten.slice.Tensor, op(aten.view.dtype, data, torch.uint8), 2, 0, terms)
        data = op(aten.constant_pad_nd.default, data, [0, 0, 0, padded(lines) - lines])
        data = op(aten.permute.default, data, [0, 2, 1])
        data = op(aten.clone.default, data, memory_format=torch.contiguous_format)
        with aot.detect_fake_mode([value(data)]):  # type: ignore[union-attr]
            settings = {"dtype": torch.float32, "device": value(data).device}
            ones = op(aten.full.default, [1, count * terms], 1.0, **settings)
        return [op(aten.view.dtype, data, dtype), ones]

    def _quantize(
        self, x: fx.Node, plan: list[Any], amax: fx.Node | None, operand: Operand
    ) -> list[fx.Node]:
        dtype, block = devices.facts(value(x).device).dtype(operand.dtype), block_of(operand)
        extent = operand.granularity == "tensorwise", block and list(block)
        arithmetic = dtype, operand.power_of_two, *extent
        return self._results(expert_ops.quantize_groups, x, *plan, amax, *arithmetic)

    def _cached_copy(
        self, stack: fx.Node, read_as: torch.dtype, operand: Operand
    ) -> list[fx.Node] | None:
        """A copy that the weight cache supplies, where it can."""
        count, view = value(stack).size(0), as_view(stack)
        if view is None or view.base not in self._cached or block_of(operand):
            return None
        if not isinstance(count, int) or count == 1:
            return None
        second = as_view(self.op(aten.select.int, stack, 0, 1))
        if second is None:
            return None
        (lines, terms), step = view.size, second.offset - view.offset
        is_rowwise = operand.granularity == "rowwise"
        if is_rowwise and step == lines * view.stride[0]:
            target, shape, strides = linear_ops.quantize_weight, [count * lines, terms], view.stride
        else:
            target, shape = expert_ops.quantize_stack, [count, lines, terms]
            strides = step, *view.stride
        dtype = devices.facts(value(stack).device).dtype(operand.dtype)
        arithmetic = read_as, dtype, is_rowwise, operand.power_of_two
        node = self.op(target, view.base, shape, list(strides), view.offset, *arithmetic)
        data, scale = unpack(node)
        copy = [
            self.op(aten.view.default, data, [count, lines, -1]),
            self.op(aten.view.default, scale, [1, -1]),
        ]
        never_save(node, data, scale, *copy)
        return copy


def _read_as(source: fx.Node, dtype: torch.dtype) -> torch.dtype:
    """A cast to bfloat16 is skipped. One to float16 stays, since it may overflow."""
    is_skipped = (value(source).dtype, dtype) == (torch.float32, torch.bfloat16)
    return torch.float32 if is_skipped else dtype


def _move_scales(results: list[fx.Node], given: dict[bool, Any]) -> None:
    """Give a `quantize_groups` node the factors of its copies, and the one that is unscaled."""
    node, sides = argument(results[0], 0), [given.get(False), given.get(True)]
    if any(sides):
        unscaled = ("plain", "transposed")[sides.index(_UNSCALED)] if _UNSCALED in sides else None
        plain, transposed = (None if x is _UNSCALED else x for x in sides)
        node.args = arguments(
            node, plain_factor=plain, transposed_factor=transposed, unscaled=unscaled
        )
