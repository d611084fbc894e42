"""Turn the scatters that route tokens to and from experts into gathers, in the joint graph.

A scatter has to be written to memory, over zeros and by atomics. A gather can be done by the kernel
that reads its result. Where `order` is known to be a permutation, because a sort has made it:

    zeros[order] += rows       ->  rows[inverse]
    zeros[order // k] += rows  ->  rows[inverse].view(-1, k, width).sum(1)
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from fp8_compile.compat import aot
from fp8_compile.ops import experts as expert_ops
from fp8_compile.passes.graph.nodes import (
    CAST,
    RESHAPES,
    argument,
    emit,
    is_always,
    is_derivative,
    is_view,
    size,
    value,
)
from fp8_compile.passes.graph.pointwise_chain import is_pointwise
from fp8_compile.passes.graph.recompute import copy_checkpoint_tags, never_save

aten, prims = torch.ops.aten, torch.ops.prims

# Between a product and its scatter there are only a bias, a mask and a routing weight.
_MOST_STEPS = 16
_INDICES = (torch.int32, torch.int64)
_SAME_ENTRIES = (*RESHAPES, aten.unsqueeze.default, aten.alias.default, aten.clone.default, CAST)


class Gather(NamedTuple):
    """`source[picks]`, for a list of rows."""

    source: fx.Node
    picks: fx.Node


class Scatter(NamedTuple):
    """`base[picks] = rows` or `base[picks] += rows`, for a list of rows."""

    base: fx.Node
    picks: fx.Node
    rows: fx.Node
    adds: bool


class Route(NamedTuple):
    """A scatter by `order // run`. Each row of its result gets `run` rows."""

    scatter: Scatter
    order: fx.Node
    run: int


def as_gather(node: fx.Node) -> Gather | None:
    picks = None
    if node.target is aten.index.Tensor:
        picks = _only(argument(node, "indices"))
    elif node.target is aten.gather.default and argument(node, "dim") == 0:
        picks = _for_whole_rows(argument(node, "index"), argument(node, "self"))
    return Gather(argument(node, "self"), picks) if picks and _is_list(picks) else None


def _as_scatter(node: fx.Node) -> Scatter | None:
    if node.target is aten.index_put.default:
        base, picks, rows, adds = aot.named_arguments(node).values()
        picks = _only(picks)
    elif node.target is aten.index_add.default and argument(node, "alpha") == 1:
        (base, dim, picks, rows), adds = (argument(node, i) for i in range(4)), True
        picks = picks if dim == 0 else None
    elif node.target in (aten.scatter.src, aten.scatter_add.default):
        base, dim, picks, rows = (argument(node, i) for i in range(4))
        adds = node.target is not aten.scatter.src
        picks = _for_whole_rows(picks, base) if dim == 0 else None
    else:
        return None
    if picks is None or not _is_list(picks) or value(rows).dtype != value(base).dtype:
        return None
    is_whole = _same(value(rows).shape, [*value(picks).shape, *value(base).shape[1:]])
    return Scatter(base, picks, rows, adds) if is_whole and value(base).dim() else None


def as_route(node: fx.Node) -> Route | None:
    scatter = _as_scatter(node)
    if scatter is None or not value(node).is_floating_point() or not value(node).is_contiguous():
        return None
    order, run = _in_runs(scatter.picks)
    is_complete = is_always(value(node).size(0) * run == value(order).size(0))
    if is_complete and _is_permutation(order) and (run == 1 or scatter.adds):
        return Route(scatter, _uncopied(order), run)
    return None


def _only(indices: list[fx.Node | None]) -> fx.Node | None:
    return indices[0] if all(x is None for x in indices[1:]) else None


def _is_list(picks: fx.Node) -> bool:
    return value(picks).dim() == 1 and value(picks).dtype in _INDICES


def _same(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(is_always(x == y) for x, y in zip(a, b, strict=True))


def _for_whole_rows(index: fx.Node, matrix: fx.Node) -> fx.Node | None:
    """The list behind an index that has the same entry for all the columns of a row."""
    if value(index).dim() == 1:
        return index
    if index.target is not aten.expand.default:
        return None
    picks, rows = argument(index, 0), value(index).size(0)
    is_whole = _same(value(index).shape[1:], value(matrix).shape[1:])
    if not (is_whole and _same(value(picks).shape, [rows, 1])):
        return None
    while picks.target in (*RESHAPES, aten.unsqueeze.default) and value(picks).dim() > 1:
        picks = argument(picks, 0)
    return picks if value(picks).dim() == 1 else None


def _uncopied(node: fx.Node) -> fx.Node:
    """The same integers in the same order, before any reshapes, copies and casts."""
    while node.target in _SAME_ENTRIES:
        if value(argument(node, 0)).dtype not in _INDICES:
            break
        node = argument(node, 0)
    return node


def _is_range(node: fx.Node) -> bool:
    node = _uncopied(node)
    is_iota = node.target is prims.iota.default
    return is_iota and (node.kwargs["start"], node.kwargs["step"]) == (0, 1)


def _in_runs(picks: fx.Node) -> tuple[fx.Node, int]:
    """(order, run) such that `picks` is `order // run`."""
    node = _uncopied(picks)
    if node.target is aten.div.Tensor_mode and node.kwargs.get("rounding_mode"):
        order, run = node.args
        if isinstance(order, fx.Node) and isinstance(run, int) and run > 0 and _is_list(order):
            return order, run
    # The same as `arange(tokens).repeat_interleave(run)[order]`.
    gather = as_gather(node)
    if gather and (tokens := _uncopied(gather.source)).target is aten.expand.default:
        column, shape = argument(tokens, 0), value(tokens).shape
        is_repeated = len(shape) == 2 and _same(value(column).shape, [shape[0], 1])
        is_all = value(gather.source).dim() == 1 and _same(*(value(x).shape for x in gather))
        if is_repeated and is_all and _is_range(column) and isinstance(shape[1], int):
            return gather.picks, shape[1]
    return picks, 1


def _is_permutation(node: fx.Node) -> bool:
    node = _uncopied(node)
    if (inverted := _inverted(node)) is not None:
        return _is_permutation(inverted)
    sort = node.args[0] if node.args else None
    is_sort = isinstance(sort, fx.Node) and sort.target in (aten.sort.default, aten.sort.stable)
    return is_sort and argument(node, 1) == 1 and value(node).dim() == 1


def _inverted(node: fx.Node) -> fx.Node | None:
    """`order`, if the node is `x[order] = arange(len(x))`."""
    scatter = _as_scatter(node)
    if scatter is None or scatter.adds or not (_is_list(node) and _is_range(scatter.rows)):
        return None
    is_complete = _same(value(node).shape, value(scatter.picks).shape)
    return _uncopied(scatter.picks) if is_complete else None


def is_routed(product: fx.Node) -> bool:
    """Whether a matmul's rows go back to their tokens in a way that a gather can take over."""
    found = [product]
    for node in found:
        for user in node.users:
            route = as_route(user)
            if (route and route.scatter.rows is node) or _reorders(user, node):
                return True
            is_step = is_view(user) or is_pointwise(user)
            is_near = len(found) < _MOST_STEPS and is_derivative(user) == is_derivative(product)
            if is_step and is_near and user not in found:
                found.append(user)
    return False


def gather_scatters(graph: fx.Graph) -> None:
    inverses: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if (order := _inverted(node)) and _is_permutation(order):
            inverses.setdefault(order, node)
            inverses[node] = order
        elif route := as_route(node):
            with graph.inserting_before(node):
                node.replace_all_uses_with(_gathered(node, route, inverses))
            graph.erase_node(node)


def _gathered(node: fx.Node, route: Route, inverses: dict[fx.Node, fx.Node]) -> fx.Node:
    def op(target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return copy_checkpoint_tags(emit(node, target, *args, **kwargs), node)

    (base, _, rows, adds), order, run = route
    if order not in inverses:
        length = size(node, order, 0)
        positions = copy_checkpoint_tags(positions_like(node, length, order), node)
        # Inductor writes in place, so what it overwrites must be another buffer.
        spare = op(aten.neg.default, positions)
        inverses[order] = op(aten.index_put.default, spare, [order], positions)
    result = op(aten.index.Tensor, rows, [inverses[order]])
    if not value(result).is_contiguous():
        result = op(aten.clone.default, result, memory_format=torch.contiguous_format)
    if run > 1:
        others = [size(node, rows, dim) for dim in range(1, value(rows).dim())]
        result = op(aten.view.default, result, [size(node, base, 0), run, *others])
        result = op(aten.sum.dim_IntList, result, [1])
    is_zero = base.target is aten.full.default and argument(base, "fill_value") == 0
    return op(aten.add.Tensor, base, result) if adds and not is_zero else result


def positions_like(beside: fx.Node, length: int | fx.Node, like: fx.Node) -> fx.Node:
    """`arange(length)` as int32, on the device of `like`."""
    settings = {"dtype": torch.int32, "device": value(like).device, "requires_grad": False}
    with aot.detect_fake_mode([value(like)]):  # type: ignore[union-attr]
        return emit(beside, prims.iota.default, length, start=0, step=1, **settings)


def save_only_products(graph: fx.Graph) -> None:
    """Have backward mask or reorder a product's rows again, so that forward writes no copy."""
    products = graph.find_nodes(op="call_function", target=expert_ops.grouped_mm)
    for node in (x for y in products if not is_derivative(y) for x in _copies(y, False)):
        if "recompute" not in node.meta and not is_derivative(node):
            never_save(node)


def _copies(node: fx.Node, is_copy: bool) -> Iterator[fx.Node]:
    for user in node.users:
        if (is_copy and is_view(user)) or _masks(user, node) or _reorders(user, node):
            yield user
            yield from _copies(user, True)


def _masks(user: fx.Node, node: fx.Node) -> bool:
    """Whether it fills whole rows of `node` with one value."""
    if user.target is not aten.where.self:
        return False
    mask, *sides = map(value, user.args)  # type: ignore[arg-type]
    is_by_rows = mask.dim() == value(node).dim() and is_always(mask.size(-1) == 1)
    return is_by_rows and any(x.dim() == 0 for x in sides)


def _reorders(user: fx.Node, node: fx.Node) -> bool:
    gather = as_gather(user)
    return gather is not None and gather.source is node and _is_permutation(gather.picks)
