"""bmm or grouped_mm(x, weights) -> grouped_mm(quantize_groups(x), quantize_groups(weights)).

A weight's gradient over groups of rows becomes `grouped_sum_mm`. Where a weight was picked for
each row, the rows are sorted by expert instead, and no weight is copied.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fp8_compile.config import devices
from fp8_compile.config.recipes import FAST_K, SHORT_K, Matmul, block_of, moves_scales
from fp8_compile.ops import experts as expert_ops
from fp8_compile.ops.experts_reference import TILE
from fp8_compile.ops.linear_reference import BLOCK
from fp8_compile.passes.experts import routing
from fp8_compile.passes.experts.match import Experts
from fp8_compile.passes.experts.operands import Operands
from fp8_compile.passes.experts.profitability import rows_each
from fp8_compile.passes.family import Choice, Context
from fp8_compile.passes.graph.candidates import Site
from fp8_compile.passes.graph.nodes import CAST, addend, argument, emit, operands, origin, value
from fp8_compile.passes.graph.recompute import (
    copy_checkpoint_tags,
    is_recomputed,
    is_saved,
    snapshot_weights,
)
from fp8_compile.passes.graph.stacked_weights import (
    as_picked,
    group_ends,
    is_grouped,
    sum_by_expert,
    uncovered,
)

aten = torch.ops.aten


def rewrite_experts(graph: fx.Graph, choices: Sequence[Choice[Experts]], context: Context) -> int:
    planned = {site.node: (x.op, site, matmul) for x in choices for site, matmul in x.matmuls()}
    made = Operands(context.cached)
    may_save = [x.op for x in choices if x.recipe and not context.in_sharded_module]
    snapshot_weights([_weight(experts) for experts in may_save])
    saved = {id(experts) for experts in may_save if _is_saved(experts)}
    for node in [node for node in graph.nodes if node in planned]:
        with graph.inserting_before(node):
            made.is_saved = id(planned[node][0]) in saved
            old, new = _Rewrite(*planned[node], made).replacement()
        old.replace_all_uses_with(new)
    if planned:
        graph.eliminate_dead_code()
        routing.gather_scatters(graph)
        routing.save_only_products(graph)
        graph.eliminate_dead_code()
    return len(planned)


def _weight(experts: Experts) -> fx.Node:
    return operands(experts.sites[0].node)[experts.sites[0].right]


def _is_saved(experts: Experts) -> bool:
    """Whether backward must have forward's weight, because autograd would save a copy of it."""
    if experts.is_picked:
        has_grad_input = any(site.role == "grad_input" for site in experts.sites)
        return has_grad_input and not is_recomputed(origin(_weight(experts)))
    return is_saved(_weight(experts))


class _Rewrite:
    """The nodes that replace one matmul of experts."""

    def __init__(self, experts: Experts, site: Site, matmul: Matmul, made: Operands) -> None:
        self.experts, self.site, self.matmul, self.made = experts, site, matmul, made
        self.node, self.dtype = site.node, value(site.node).dtype
        made.matmul, made.is_backward = site.node, site.role != "output"
        left, right = operands(self.node)
        # Each has its rows along the sum: the product is a @ b.T.
        self.lines = left, made.transpose(right)

    def replacement(self) -> tuple[fx.Node, fx.Node]:
        """The node that goes, and the one that takes its place."""
        ends, side = group_ends(self.node), self.site.right
        if self.experts.is_picked:
            if self.site.role == "grad_weight":
                return self.picked_sum()
            product = self.picked(self.lines[1 - side], self.lines[side])
        elif ends is not None and self.site.role == "grad_weight":
            product = self.sum(
                self.made.transpose(self.lines[0]), operands(self.node)[1], ends, side
            )
        elif ends is None and self.matmul.left is not None and not self.experts.is_served:
            product = self.product(*self.lines, None, side)
        else:
            product = self.product(self.lines[1 - side], self.lines[side], ends, 1)
            if not side:
                layout = {"memory_format": torch.contiguous_format}
                product = self.made.op(aten.clone.default, self.made.transpose(product), **layout)
        return self.node, self.as_grouped(product) if is_grouped(self.node) else self.added(product)

    def product(
        self, a: fx.Node, b: fx.Node, ends: fx.Node | None, right: int, picks: fx.Node | None = None
    ) -> fx.Node:
        """Each group of `a` times its matrix of `b`. `right` is 1 where `b` is the recipe's."""
        x, other = (a, b) if right else (b, a)
        other_copy, factor = self.right_copy(other, ends)
        copy: list[Any]
        if self.matmul.left is None:
            copy = [x, None]
        elif picks is not None:
            stack = self.made.op(aten.unsqueeze.default, x, 0)
            data, scale = self.made.activation(stack, None, self.matmul.left)
            copy = [self.made.op(aten.select.int, data, 0, 0), scale]
        else:
            copy = self.made.activation(x, ends, self.matmul.left, factor=factor)
        copies = self.in_order(copy, other_copy, right, factor)
        height = self.height()
        plan = self.made.plan(ends, a, height) if picks is None else [picks, None]
        return self.multiply(expert_ops.grouped_mm, right, *copies, *plan, height)

    def sum(self, a: fx.Node, b: fx.Node, ends: fx.Node, right: int) -> fx.Node:
        """a.T @ b over each group of their rows."""
        assert self.matmul.left is not None
        gradient, x = (a, b) if right else (b, a)
        second, factor = self.right_copy(x, ends, transposed=True)
        first = self.made.activation(gradient, ends, self.matmul.left, True, factor)
        _, starts = self.made.plan(ends, a, TILE)
        copies = self.in_order(first, second, right, factor)
        return self.multiply(expert_ops.grouped_sum_mm, right, *copies, starts)

    def in_order(
        self, copy: list[Any], other: list[Any], right: int, factor: fx.Node | None
    ) -> list[Any]:
        """The copies of the recipe's two operands, as the op takes them."""
        if not right:
            return [*other, *copy]
        is_unscaled = factor is not None and not block_of(self.matmul.right)
        return [*copy, other[0], None if is_unscaled else other[1]]

    def right_copy(
        self, lines: fx.Node, ends: fx.Node | None, transposed: bool = False
    ) -> tuple[list[fx.Node], fx.Node | None]:
        """The copy of the recipe's right operand, and the factor that it gives the left one."""
        operand, moves = self.matmul.right, moves_scales(self.matmul, self.site.role)
        assert operand is not None
        if self.site.role == "output" and self.experts.scheme and (copy := self.made.stored(lines)):
            return copy, None
        if self.site.role != "grad_weight":
            if moves:
                return self.made.weight_without_scales(lines, self.dtype, operand)
            return self.made.weight(lines, self.dtype, operand), None
        if moves:
            return self.made.activation_without_scales(lines, ends, operand, transposed)
        return self.made.activation(lines, ends, operand, transposed), None

    def multiply(self, target: Any, right: int, *arguments: Any) -> fx.Node:
        default = SHORT_K if self.site.role == "grad_weight" else FAST_K
        fast_k = {None: default, True: -1, False: 0}[self.matmul.fast_accum]
        block = block_of(self.matmul.right if right else self.matmul.left)
        # In quantized experts, blocks start anew in each matrix. A ragged one shifts the next's.
        if block and (scheme := self.experts.scheme) and (scheme.matrix_rows or 1) % block[0]:
            block = 1, block[1]
        product = emit(self.node, target, *arguments, self.dtype, fast_k, block and list(block))
        return copy_checkpoint_tags(product, self.node)

    def height(self) -> int:
        """The rows of a tile, with room for an expert that gets twice its share of few tokens."""
        is_weight_only, block = self.matmul.left is None, block_of(self.matmul.right)
        rows = rows_each(self.experts, self.experts.tokens)
        if rows is None or (block and (block[1] != BLOCK or not self.experts.scheme)):
            return TILE
        if not (self.experts.is_served or is_weight_only):
            return TILE
        heights = [tile.m for tile in devices.facts(self.experts.device).tiles(is_weight_only)]
        return next((height for height in heights if 2 * rows <= height), TILE)

    def picked(self, x: fx.Node, weights: fx.Node) -> fx.Node:
        picked = as_picked(weights)
        assert picked is not None
        stack = self.made.transpose(picked.stack, picked.transposed)
        count = value(picked.stack).size(0)
        rows = self.made.op(aten.select.int, x, 1, 0)
        by_row = self.matmul.left is None or self.matmul.left.granularity == "rowwise"
        # The kernel for single rows takes blocks too, at the heights that it has tiles for.
        by_row = by_row or (bool(block_of(self.matmul.right)) and self.height() < TILE)
        has_few_rows = (rows_each(self.experts, self.experts.tokens) or TILE) <= 1
        if self.experts.is_served and by_row and has_few_rows:
            # So few rows seldom share an expert, and sorting them would cost more than it saves.
            product = self.product(rows, stack, None, 1, self.made.checked(picked.picks, count))
        else:
            order, inverse, ends = self.made.sorting(picked.picks, count)
            product = self.product(self.made.in_order(rows, order), stack, ends, 1)
            product = self.made.op(aten.index.Tensor, product, [inverse])
        return self.made.op(aten.unsqueeze.default, product, 1 if self.site.right else 2)

    def picked_sum(self) -> tuple[fx.Node, fx.Node]:
        """zeros[picks] += bmm(a, b) -> the sum of each expert's rows, with no outer products."""
        total = sum_by_expert(self.node)
        assert total is not None
        order, _, ends = self.made.sorting(argument(total, "indices")[0], value(total).size(0))
        rows = [self.made.op(aten.select.int, lines, 2, 0) for lines in self.lines]
        a, b = (self.made.in_order(x, order) for x in rows)
        _, transposed = uncovered(argument(total, "values"))
        a, b = (b, a) if transposed else (a, b)
        product = self.sum(a, b, ends, self.site.right ^ transposed)
        if value(total).dtype != self.dtype:
            product = self.made.op(CAST, product, value(total).dtype)
        return total, product

    def added(self, product: fx.Node) -> fx.Node:
        alpha, beta = (self.node.kwargs.get(name, 1) for name in ("alpha", "beta"))
        if alpha != 1:
            product = self.made.op(aten.mul.Tensor, product, alpha)
        if beta != 0 and addend(self.node) is not None:
            product = self.made.op(aten.add.Tensor, product, addend(self.node), alpha=beta)
        return product

    def as_grouped(self, product: fx.Node) -> fx.Node:
        """With the padded rows that torch's grouped matmul gives, and that another one needs."""
        width, pitch = value(self.node).size(-1), value(self.node).stride(-2)
        if not isinstance(width, int) or pitch == width:
            return product
        padded = self.made.op(aten.constant_pad_nd.default, product, [0, pitch - width])
        return self.made.op(aten.slice.Tensor, padded, -1, 0, width)
