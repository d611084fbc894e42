"""mm(a, b) -> scaled_mm(quantize(a), quantize(b.T)), for each matmul that has a recipe.

Where only the weight of `output` is quantized: scaled_mm(a, quantize(b.T)). In any other matmul
with one operand in high precision: mm(a, dequantize(quantize(b.T)).T).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fp8_compile import ops
from fp8_compile.passes.match import Linear, Site
from fp8_compile.passes.nodes import (
    CAST,
    addend,
    emit,
    is_always,
    is_one_matrix,
    never_save,
    operands,
    size,
    value,
)
from fp8_compile.passes.operands import (
    Quantizer,
    follow_checkpoint,
    never_save_copies_of,
    stored_copy,
    transpose,
)
from fp8_compile.passes.select import Choice
from fp8_compile.recipes import Matmul, Operand, block_of, fast_terms

aten = torch.ops.aten


def rewrite_linears(
    graph: fx.Graph, choices: Sequence[Choice], cached: set[fx.Node], steady: set[fx.Node]
) -> None:
    planned = {
        site.node: (choice.linear, site, matmul)
        for choice in choices
        for site, matmul in choice.matmuls()
    }
    for choice in choices:
        if choice.recipe is not None:
            forward = choice.linear.sites[0]
            never_save_copies_of(operands(forward.node)[forward.right])
    quantizer = Quantizer(cached, steady)
    for node in [node for node in graph.nodes if node in planned]:
        with graph.inserting_before(node):
            node.replace_all_uses_with(_Rewrite(*planned[node], quantizer).result())
        graph.erase_node(node)
    if planned:
        graph.eliminate_dead_code()


class _Rewrite:
    """The nodes that replace one mm, addmm, bmm or baddbmm."""

    def __init__(self, linear: Linear, site: Site, matmul: Matmul, quantizer: Quantizer) -> None:
        self.site, self.matmul, self.quantizer = site, matmul, quantizer
        is_output = site.role == "output"
        self.stored = linear.stored if is_output else None
        is_static = isinstance(linear.in_features, int) and isinstance(linear.out_features, int)
        self.is_weight_only = is_output and is_static and matmul.left is None
        # The kernels for these take the weight on the right.
        self.needs_weight_right = block_of(matmul.right) == (128, 128) or (
            is_output and bool(linear.is_served or self.stored or self.is_weight_only)
        )
        self.node = site.node
        self.alpha, self.beta = (self.node.kwargs.get(name, 1) for name in ("alpha", "beta"))

    def emit(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return follow_checkpoint(emit(self.node, target, *args, **kwargs), self.node)

    def result(self) -> fx.Node:
        left, right = operands(self.node)
        added = addend(self.node) if self.beta != 0 else None
        if value(self.node).dim() == 3:
            product = self.batched(left, right)
        elif added is not None and self.is_bias(added):
            return self.product(left, transpose(self.node, right), self.site.right, added)
        else:
            product = self.product(left, transpose(self.node, right), self.site.right)
        if self.alpha != 1:
            product = self.emit(aten.mul.Tensor, product, self.alpha)
        if added is not None:
            product = self.emit(aten.add.Tensor, product, added, alpha=self.beta)
        return product

    def is_bias(self, added: fx.Node) -> bool:
        return bool(
            self.alpha == self.beta == 1
            and (self.site.right or not self.needs_weight_right)
            and value(added).dim() == 1
            and value(added).dtype == value(self.node).dtype
            and is_always(value(added).size(0) == value(self.node).size(1))
        )

    def batched(self, left: fx.Node, right: fx.Node) -> fx.Node:
        """A bmm with the same matrix on one side throughout: the other side's batch is folded."""
        right = self.emit(aten.permute.default, right, [0, 2, 1])
        swap = not is_one_matrix(right)
        stack, matrix = (right, left) if swap else (left, right)
        batch, lines, terms = (size(self.node, stack, dim) for dim in range(3))
        if is_always(value(stack).size(0) == 1):
            folded = self.emit(aten.select.int, stack, 0, 0)
        else:
            stack = self.emit(aten.clone.default, stack, memory_format=torch.contiguous_format)
            folded = self.emit(aten.view.default, stack, [-1, terms])
        matrix = self.emit(aten.select.int, matrix, 0, 0)
        product = self.product(folded, matrix, self.site.right ^ swap)
        product = self.emit(aten.view.default, product, [batch, lines, size(self.node, matrix, 0)])
        if not swap:
            return product
        product = self.emit(aten.permute.default, product, [0, 2, 1])
        return self.emit(aten.clone.default, product, memory_format=torch.contiguous_format)

    def product(self, a: fx.Node, b: fx.Node, right: int, bias: fx.Node | None = None) -> fx.Node:
        """a @ b.T + bias. `right` is 0 where `a` is the recipe's right operand, and 1 for `b`."""
        if self.needs_weight_right and not right:
            product = transpose(self.node, self.product(b, a, 1))
            return self.emit(aten.clone.default, product, memory_format=torch.contiguous_format)
        recipe = [self.matmul.left, self.matmul.right]
        a_recipe, b_recipe = recipe if right else reversed(recipe)
        has_weight = self.site.role != "grad_weight"
        a_is_weight, b_is_weight = has_weight and not right, has_weight and bool(right)
        dtype = value(self.node).dtype
        if b_recipe is not None and (a_recipe is not None or self.is_weight_only):
            first: Sequence[fx.Node | None]
            if a_recipe is None:
                first = [self.rounded(a, None, False, dtype), None]
            elif self.stored:
                first = self.quantizer.quantize_input(self.node, a, a_recipe, self.stored)
            else:
                first = self.quantizer.quantize(self.node, a, a_recipe, a_is_weight)
            if self.stored:
                second = stored_copy(self.node, self.stored)
            else:
                second = self.quantizer.quantize(self.node, b, b_recipe, b_is_weight)
            fast_accum = self.fast_accum(value(a).size(1))
            block = self.stored.scheme.block if self.stored else block_of(b_recipe)
            settings = dtype, fast_accum and not block, *filter(None, [block])
            product = emit(self.node, ops.scaled_mm, *first, *second, bias, *settings)
        else:
            a = self.rounded(a, a_recipe, a_is_weight, dtype)
            b = transpose(self.node, self.rounded(b, b_recipe, b_is_weight, dtype))
            if bias is None:
                product = emit(self.node, aten.mm.default, a, b)
            else:
                product = emit(self.node, aten.addmm.default, bias, a, b)
        for key in ("recompute", "ac_graph_id"):
            if key in self.node.meta:
                product.meta[key] = self.node.meta[key]
        return product

    def fast_accum(self, terms: int | torch.SymInt) -> bool:
        most = fast_terms(self.matmul, self.site.role)
        return most == math.inf or (most > 0 and is_always(terms <= most))

    def rounded(
        self, lines: fx.Node, operand: Operand | None, is_weight: bool, dtype: torch.dtype
    ) -> fx.Node:
        """An operand of a high-precision matmul, with the values that it would have in FP8."""
        if operand is None:
            same = value(lines).dtype == dtype
            return lines if same else self.emit(CAST, lines, dtype)
        data_and_scale = self.quantizer.quantize(self.node, lines, operand, is_weight)
        if block := block_of(operand):
            columns = size(self.node, data_and_scale[0], 1)
            padded = self.emit(ops.dequantize_weight, *data_and_scale, columns, block, dtype)
        else:
            padded = self.emit(ops.dequantize, *data_and_scale, dtype)
        result = self.emit(aten.slice.Tensor, padded, 1, 0, size(self.node, lines, 1))
        if is_weight:
            never_save(padded, result)
        return result
