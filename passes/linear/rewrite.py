"""mm(a, b) -> scaled_mm(quantize(a), quantize(b.T)), for each matmul that has a recipe.

Where only the weight of `output` is quantized: scaled_mm(a, quantize(b.T)). In any other matmul
with one operand in high precision: mm(a, dequantize(quantize(b.T)).T).
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fp8_compile.config.recipes import (
    SHORT_K,
    Matmul,
    Operand,
    block_of,
    fast_k,
    moves_scales,
)
from fp8_compile.config.weight_format import format_of
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops.head.logits import head_logits
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.candidates import Site
from fp8_compile.passes.graph.nodes import (
    CAST,
    addend,
    emit,
    is_always,
    is_one_matrix,
    operands,
    size,
    value,
)
from fp8_compile.passes.graph.recompute import (
    copy_checkpoint_tags,
    follow_checkpoint,
    never_save,
    never_save_copies_of,
    private_copy,
    snapshot_weights,
)
from fp8_compile.passes.graph.weight_views import steady_inputs
from fp8_compile.passes.linear.match import Choice, Linear
from fp8_compile.passes.linear.operands import Quantizer, stored_copy, transpose

aten = torch.ops.aten


def rewrite_linears(graph: fx.Graph, choices: Sequence[Choice], context: Context) -> int:
    planned = {
        site.node: (choice.op, site, matmul)
        for choice in choices
        for site, matmul in choice.matmuls()
    }
    weights = [choice.op.weight for choice in choices if choice.recipe]
    snapshots = not context.in_sharded_module and any(map(private_copy, weights))
    snapshot_weights(weights if snapshots else [])
    for weight in weights:
        never_save_copies_of(weight)
    quantizer = Quantizer(context.cached, steady_inputs(graph, context.inputs), snapshots)
    for node in [node for node in graph.nodes if node in planned]:
        with graph.inserting_before(node):
            node.replace_all_uses_with(_Rewrite(*planned[node], quantizer).result())
        graph.erase_node(node)
    if planned:
        graph.eliminate_dead_code()
    return len(planned)


class _Rewrite:
    """The nodes that replace one mm, addmm, bmm or baddbmm."""

    def __init__(self, linear: Linear, site: Site, matmul: Matmul, quantizer: Quantizer) -> None:
        self.site, self.matmul, self.quantizer = site, matmul, quantizer
        is_output = site.role == "output"
        self.stored, self.head = linear.stored if is_output else None, linear.head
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
        if self.head:
            return self.emit(head_logits, a, *self.head[0], bias, self.head[1])
        recipe = [self.matmul.left, self.matmul.right]
        a_recipe, b_recipe = recipe if right else reversed(recipe)
        has_weight = self.site.role != "grad_weight"
        a_is_weight, b_is_weight = has_weight and not right, has_weight and bool(right)
        dtype = value(self.node).dtype
        if b_recipe is not None and (a_recipe is not None or self.is_weight_only):
            first, second = self.copies(a, b, right)
            format = self.stored.scheme.format if self.stored else format_of(b_recipe)
            fast_accum = False if format.block else self.fast_accum(value(a).size(1))
            settings = dtype, fast_accum, *filter(None, [format.text])
            product = emit(self.node, linear_ops.scaled_mm, *first, *second, bias, *settings)
        else:
            rounded = self.rounded_as_in_forward if self.matmul.left is None else self.rounded
            a = rounded(a, a_recipe, a_is_weight, dtype)
            b = transpose(self.node, rounded(b, b_recipe, b_is_weight, dtype))
            if bias is None:
                product = emit(self.node, aten.mm.default, a, b)
            else:
                product = emit(self.node, aten.addmm.default, bias, a, b)
        return copy_checkpoint_tags(product, self.node)

    def copies(self, a: fx.Node, b: fx.Node, right: int) -> list[Sequence[fx.Node | None]]:
        """`data` and `scale` of `a` and of `b`. One in high precision has no scale."""
        x, other = (a, b) if right else (b, a)
        node, quantizer, is_weight = self.node, self.quantizer, self.site.role != "grad_weight"
        recipe: Any = self.matmul
        first: Sequence[fx.Node | None]
        if moves_scales(recipe, self.site.role):
            second, factor = quantizer.quantize_without_scales(node, other, recipe.right, is_weight)
            first = quantizer.quantize(node, x, recipe.left, False, factor)
            return [first, second] if right else [second, first]
        if recipe.left is None:
            first = [self.rounded(x, None, False, value(node).dtype), None]
        elif self.stored:
            first = quantizer.quantize_input(node, x, recipe.left, self.stored)
        else:
            first = quantizer.quantize(node, x, recipe.left, is_weight=False)
        if self.stored:
            second = stored_copy(node, self.stored)
        else:
            second = quantizer.quantize(node, other, recipe.right, is_weight)
        return [first, second] if right else [second, first]

    def fast_accum(self, terms: int | torch.SymInt) -> bool | None:
        """None leaves a long sum to the device, which looks at the signs of both operands."""
        if self.matmul.fast_accum is not None:
            return self.matmul.fast_accum
        most = fast_k(self.matmul, self.site.role)
        if most == 0 or not is_always(terms <= most):
            return False
        return True if is_always(terms <= SHORT_K) else None

    def rounded_as_in_forward(
        self, lines: fx.Node, operand: Operand | None, is_weight: bool, dtype: torch.dtype
    ) -> fx.Node:
        """`rounded`, where backward's operand by rows keeps the rows that it had in forward."""
        if self.site.role == "output" or operand is None or operand.granularity != "rowwise":
            return self.rounded(lines, operand, is_weight, dtype)
        rows = self.rounded(transpose(self.node, lines), operand, is_weight, dtype)
        return transpose(self.node, rows)

    def rounded(
        self, lines: fx.Node, operand: Operand | None, is_weight: bool, dtype: torch.dtype
    ) -> fx.Node:
        """An operand of a high-precision matmul, with the values that it would have in FP8."""
        if operand is None:
            same = value(lines).dtype == dtype
            return lines if same else self.emit(CAST, lines, dtype)
        data_and_scale = self.quantizer.quantize(self.node, lines, operand, is_weight)
        if format := format_of(operand).text:
            columns = size(self.node, data_and_scale[0], 1)
            padded = self.emit(
                linear_ops.dequantize_weight, *data_and_scale, columns, format, dtype
            )
        else:
            padded = self.emit(linear_ops.dequantize, *data_and_scale, dtype)
        result = self.emit(aten.slice.Tensor, padded, 1, 0, size(self.node, lines, 1))
        if is_weight:
            never_save(padded, result)
        return result
