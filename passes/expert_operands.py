"""Plans, sorted rows and FP8 copies for experts, each made once however many matmuls read it."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import fx

from fp8_compile import _torch, devices, expert_ops, ops
from fp8_compile.expert_reference import TILE
from fp8_compile.passes.nodes import (
    CAST,
    emit,
    matrix_key,
    never_save,
    size,
    stack_key,
    unpack,
    value,
)
from fp8_compile.passes.operands import follow_checkpoint, never_save_copies_of
from fp8_compile.passes.stacks import uncovered
from fp8_compile.passes.weights import as_view
from fp8_compile.recipes import Operand, block_of

aten = torch.ops.aten


class Sorting(NamedTuple):
    """`rows[order]` are sorted by expert, and `[inverse]` of those are as they were."""

    order: fx.Node
    inverse: fx.Node
    ends: fx.Node


class Operands:
    """Matmuls must come to it in the graph's order, each in turn set as `matmul`."""

    matmul: fx.Node
    is_backward: bool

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
            (ends, _torch.size_key(value(rows).size(0)), height),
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
        settings = {"dtype": torch.int32, "device": value(like).device, "requires_grad": False}
        with _torch.detect_fake_mode([value(like)]):  # type: ignore[union-attr]
            return self.op(torch.ops.prims.iota.default, length, start=0, step=1, **settings)

    def in_order(self, rows: fx.Node, order: fx.Node) -> fx.Node:
        return self._once(
            (matrix_key(rows), order), lambda: self.op(aten.index.Tensor, rows, [order])
        )

    def activation(
        self, x: fx.Node, ends: fx.Node | None, operand: Operand, transposed: bool = False
    ) -> list[fx.Node]:
        """`data` and `scale` of the groups of `x`, or of their transposes."""
        if ends is None and matrix_key(x)[1]:
            x, transposed = self.transpose(x), not transposed
        copies = self._once(
            (stack_key(x), ends, operand),
            lambda: self._quantize(x, self.plan(ends, x, TILE), None, operand),
        )
        return copies[2:4] if transposed else copies[:2]

    def weight(self, stack: fx.Node, read_as: torch.dtype, operand: Operand) -> list[fx.Node]:
        """`data` and `scale` of a stack whose rows run along the sum.

        Backward's copy is never saved. Forward takes its amax, so that backward only casts.
        """
        source, transposed = uncovered(stack)
        # A cast to float16 stays, since it may overflow and that must show.
        if (value(source).dtype, read_as) == (torch.float32, torch.bfloat16):
            read_as = torch.float32
        if matrix_key(source)[1]:
            source, transposed = self.transpose(source), not transposed
        key = stack_key(source), read_as, operand

        def quantize() -> list[fx.Node]:
            if kept := self._kept(self.transpose(source, transposed), read_as, operand):
                return kept
            x = source if value(source).dtype == read_as else self.op(CAST, source, read_as)
            never_save_copies_of(x)
            # For blocks it is empty, and still keeps the partitioner from merging the two nodes.
            amax = self._made.get(("amax", key))
            results = self._quantize(x, [None, None], amax, operand)
            copy = results[2:4] if transposed else results[:2]
            if self.is_backward or "recompute" in self.matmul.meta:
                never_save(*results[0].all_input_nodes, *copy)
            if not self.is_backward:
                self._made.setdefault(("amax", key), results[4])
            return copy

        return self._once((key, transposed, self.is_backward), quantize)

    def _quantize(
        self, x: fx.Node, plan: list[Any], amax: fx.Node | None, operand: Operand
    ) -> list[fx.Node]:
        dtype, block = devices.facts(value(x).device).dtype(operand.dtype), block_of(operand)
        extent = operand.granularity == "tensorwise", block and list(block)
        arithmetic = dtype, operand.power_of_two, *extent
        return self._results(expert_ops.quantize_groups, x, *plan, amax, *arithmetic)

    def _kept(self, stack: fx.Node, read_as: torch.dtype, operand: Operand) -> list[fx.Node] | None:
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
            target, shape, strides = ops.quantize_weight, [count * lines, terms], view.stride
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
