"""Backward of linears that read one input, such as q, k and v, as that of a single linear.

Their gradients go side by side and their weights one below the other. One matmul then sums all
their input gradients, and one gives all their weights'. `fuse_quantize` reads such a
matrix from its parts, so the `cat` is never written.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import fx

from fp8_compile.config.recipes import FAST_K, ROLES, block_of
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.candidates import Site
from fp8_compile.passes.graph.nodes import (
    CAST,
    RESHAPES,
    argument,
    dependents,
    emit,
    evaluate_views,
    is_always,
    is_column_sum,
    is_matmul,
    is_view,
    matrix_key,
    origin,
    value,
)
from fp8_compile.passes.graph.pointwise_chain import MOST_PARTS, Producers
from fp8_compile.passes.linear.match import Choice, Linear
from fp8_compile.passes.linear.operands import JOINED, transpose

aten = torch.ops.aten


def find(choices: Sequence[Choice]) -> list[list[Choice]]:
    """The runs of two or more linears whose backward matmuls follow one another."""
    able = sorted(filter(_can_merge, choices), key=lambda x: _node(x, "grad_input"))
    runs: list[list[Choice]] = []
    for choice in able:
        if runs and _go_together([*runs[-1], choice]):
            runs[-1].append(choice)
        else:
            runs.append([choice])
    return [run for run in runs if len(run) > 1]


def merge_backward(graph: fx.Graph, context: Context) -> int:
    """Afterwards the first linear of each run has the merged matmuls, and the others have none."""
    choices = [x for own in context.choices.values() for x in own if isinstance(x.op, Linear)]
    # Each linear's error is measured by itself.
    runs = [] if context.measures_error else find(choices)
    for run in runs:
        backward = _merge(run)
        for choice in run:
            choice.op.sites[1:] = backward if choice is run[0] else ()
    return len(runs)


def _node(choice: Choice, role: str) -> fx.Node:
    return next(site.node for site in choice.op.sites if site.role == role)


def _sums(choice: Choice) -> list[fx.Node]:
    """The sums of its gradient's columns, such as a bias's gradient."""
    return list(filter(is_column_sum, argument(_node(choice, "grad_input"), 0).users))


def _can_merge(choice: Choice) -> bool:
    linear, matmuls = choice.op, {site.role: matmul for site, matmul in choice.matmuls()}
    if linear.is_ready or len(linear.sites) != 3 or set(matmuls) != set(ROLES):
        return False
    if not all(x.node.target is aten.mm.default and x.right for x in linear.sites[1:]):
        return False
    operands = [x for role in ROLES[1:] for x in (matmuls[role].left, matmuls[role].right)]
    if not isinstance(linear.out_features, int) or not all(operands):
        return False
    if any(linear.out_features % max(block_of(x) or [1]) for x in operands):
        return False
    # Under one scale for them all, the smaller gradients or the smaller weights would be lost.
    if any(x and x.granularity == "tensorwise" for x in operands):
        return False
    grad_input, grad_weight = _node(choice, "grad_input"), _node(choice, "grad_weight")
    gradient = argument(grad_input, 0)
    jobs = {grad_input, grad_weight, *_sums(choice)}
    key, is_transposed = matrix_key(gradient)
    return (
        # A backward that the user wrote may give each matmul a gradient of its own.
        matrix_key(argument(grad_weight, 0)) == (key, not is_transposed)
        # Two parameters would get one slice of the merged sum, and so share a `.grad`.
        and len(_sums(choice)) <= 1
        and origin(argument(grad_input, 1)).op == "placeholder"
        # A kernel that produces a gradient as it quantizes it saves more.
        and Producers(jobs).of(gradient) is None
        and not any("as_strided" in str(x.target) for x in _views(grad_weight))
    )


def _go_together(run: Sequence[Choice]) -> bool:
    first, last = run[0], run[-1]
    inputs = (matrix_key(argument(_node(x, "grad_weight"), 1)) for x in (first, last))
    totals = [_total(_node(x, "grad_input")) for x in (first, last)]
    if not (
        len(run) <= MOST_PARTS
        and first.recipe == last.recipe
        and next(inputs) == next(inputs)
        and totals[0] is totals[1] is not None
        and sum(x.op.out_features for x in run) <= FAST_K
    ):
        return False
    matmuls = [site.node for x in run for site in x.op.sites[1:]]
    node, end = min(matmuls), max(matmuls)
    # Across another matmul, the first gradients would be held through other layers' backward.
    while (node := node.next) is not end:
        if (is_matmul(node) and node not in matmuls) or node.is_impure():
            return False
    sums = [x for choice in run for x in _sums(choice)]
    waiting = dependents([*matmuls, *sums], end)
    return not any(x in waiting for node in matmuls for x in node.all_input_nodes)


def _term(product: fx.Node) -> fx.Node:
    """The product as its only reader gets it, after any reshapes and casts."""
    while len(product.users) == 1 and _reader(product).target in (*RESHAPES, CAST):
        product = _reader(product)
    return product


def _total(product: fx.Node) -> fx.Node | None:
    """The sum of which it is a term, where nothing else reads it or a partial sum."""
    term = total = _term(product)
    while len(total.users) == 1 and _adds_likes(_reader(total)):
        total = _reader(total)
    return None if total is term else total


def _reader(node: fx.Node) -> fx.Node:
    return next(iter(node.users))


def _adds_likes(node: fx.Node) -> bool:
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return False
    return all(
        getattr(x, "dtype", None) == value(node).dtype
        and x.dim() == value(node).dim()
        and is_always(x.numel() == value(node).numel())
        and x.is_contiguous()
        for x in map(value, node.all_input_nodes)
    )


def _merge(run: Sequence[Choice]) -> list[Site]:
    by_inputs, by_weights = ([_node(x, role) for x in run] for role in ROLES[1:])
    kept, last = by_inputs[-1], max(*by_inputs, *by_weights)
    gradients = [argument(node, 0) for node in by_inputs]
    sums = list(map(_sums, run))
    waiting = dependents([*by_inputs, *by_weights, *(x for own in sums for x in own)], last)
    place = last.next
    with kept.graph.inserting_before(place):
        gradient = emit(kept, aten.cat.default, gradients, 1)
        grad_input = emit(kept, aten.mm.default, gradient, _joined_weights(by_inputs))
        x = argument(by_weights[-1], 1)
        grad_weight = emit(by_weights[-1], aten.mm.default, transpose(kept, gradient), x)
        totals = emit(kept, aten.sum.dim_IntList, gradient, [0], True) if any(sums) else None
        start = 0
        for node, own in zip(by_weights, sums, strict=True):
            span = start, (start := start + value(node).size(0))
            _replace(node, emit(node, aten.slice.Tensor, grad_weight, 0, *span))
            for total in own:
                _replace(total, emit(total, aten.slice.Tensor, totals, 1, *span))
    for node in waiting:
        place.prepend(node)
    for term in map(_term, by_inputs[:-1]):
        add = _reader(term)
        add.replace_all_uses_with(next(x for x in add.all_input_nodes if x is not term))
        add.graph.erase_node(add)
    kept.replace_all_uses_with(grad_input)
    return [Site("grad_input", grad_input, 1), Site("grad_weight", grad_weight, 1)]


def _joined_weights(matmuls: Sequence[fx.Node]) -> fx.Node:
    beside = matmuls[-1]
    weights = [transpose(beside, transpose(beside, argument(node, 1))) for node in matmuls]
    joined = emit(beside, aten.cat.default, weights, 0)
    joined.meta[JOINED] = True
    return joined


def _replace(node: fx.Node, part: fx.Node) -> None:
    node.replace_all_uses_with(part)
    evaluate_views(part)


def _views(node: fx.Node) -> Iterator[fx.Node]:
    for user in filter(is_view, node.users):
        yield user
        yield from _views(user)
