"""Recognize the ways in which a graph multiplies by the stacked weights of experts.

stacked  bmm(x, weights)               each expert has as many rows
grouped  grouped_mm(x, weights, ends)  the rows are sorted by expert
picked   bmm(x, weights[picks])        each row has a copy of its expert's weight
"""

from typing import NamedTuple

import torch
from torch import fx

from fp8_compile.compat import aot
from fp8_compile.ops import experts as expert_ops
from fp8_compile.passes.graph.nodes import (
    CAST,
    argument,
    chain,
    is_always,
    is_view,
    matrix_key,
    operands,
    stack_key,
    value,
)

aten = torch.ops.aten


class Picked(NamedTuple):
    """`stack[picks]`, or with `transposed` the transpose of each matrix of that."""

    stack: fx.Node
    picks: fx.Node
    transposed: bool


def is_grouped(node: fx.Node) -> bool:
    return node.target in (aot.GROUPED_MM, expert_ops.grouped_matmul)


def group_ends(matmul: fx.Node) -> fx.Node | None:
    if not is_grouped(matmul):
        return None
    return argument(matmul, "offs" if matmul.target is aot.GROUPED_MM else "ends")


def uncovered(node: fx.Node) -> tuple[fx.Node, bool]:
    """The same matrices before any views and one cast, and whether `node` is their transpose."""
    source, transposed = _unviewed(node)
    if source.target is not CAST:
        return source, transposed
    source, again = _unviewed(argument(source, 0))
    return source, transposed ^ again


def _unviewed(node: fx.Node) -> tuple[fx.Node, bool]:
    (key, transposed), source = stack_key(node), node
    for step in chain(node):
        if isinstance(value(step), torch.Tensor) and value(step).dim() == value(node).dim():
            source = step if stack_key(step)[0] == key else source
        if not is_view(step):
            break
    return source, transposed ^ matrix_key(source)[1]


def as_picked(node: fx.Node) -> Picked | None:
    if value(node).dim() != 3:
        return None
    source, transposed = uncovered(node)
    if source.target is not aten.index.Tensor or len(argument(source, "indices")) != 1:
        return None
    stack, (picks,) = argument(source, "self"), argument(source, "indices")
    is_list = value(picks).dim() == 1 and value(picks).dtype in (torch.int32, torch.int64)
    return Picked(stack, picks, transposed) if is_list else None


def is_one_row_each(matmul: fx.Node, weight_side: int) -> bool:
    return is_always(value(matmul).size(1 if weight_side else 2) == 1)


def sum_by_expert(matmul: fx.Node) -> fx.Node | None:
    """`zeros[picks] += matmul`, where that is all that reads the outer products of `matmul`."""
    node = matmul
    while len(node.users) == 1 and (node is matmul or is_view(node) or node.target is CAST):
        (node,) = node.users
    if node.target is not aten.index_put.default or not argument(node, "accumulate"):
        return None
    zeros, picks, products = (argument(node, name) for name in ("self", "indices", "values"))
    is_zero = zeros.target is aten.full.default and argument(zeros, "fill_value") == 0
    is_whole = value(node).dim() == value(products).dim() == 3 and uncovered(products)[0] is matmul
    is_outer = is_always(value(operands(matmul)[0]).size(-1) == 1)
    return node if is_zero and is_whole and is_outer and len(picks) == 1 else None
