"""Make one op of all the bags in a graph, apart from those that wait for another's result.

embedding_bags(a), embedding_bags(b)          -> embedding_bags(a, b)
cat([embedding_bags(a), embedding_bags(b)], 1) -> the same, writing both into one result
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import fx

from fp8_compile.compat import inductor
from fp8_compile.ops.embedding import lookup as lookup_ops
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.nodes import CAST, argument, emit, results, unpack, value

aten = torch.ops.aten

# What the `arange` that gives the offsets of a 2-D input is traced as.
_RANGE_STEPS = (torch.ops.prims.iota.default, aten.mul.Tensor, aten.add.Tensor, CAST)


def merge_bags(graph: fx.Graph, context: Context) -> int:
    if len(graph.find_nodes(op="call_function", target=lookup_ops.embedding_bags)) < 2:
        return 0
    _share_offsets(graph)
    waits: dict[fx.Node, int] = {}
    groups: dict[Hashable, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        waits[node] = max((waits[source] for source in node.all_input_nodes), default=0)
        if (
            node.target is lookup_ops.embedding_bags
            and len(argument(node, "tables")) == 1
            and results(node)
        ):
            waits[node] += 1
            groups[waits[node], value(node)[0].device, argument(node, "dtype")].append(node)
    for group in groups.values():
        _merge([results(node)[0] for node in group])
    inductor.stable_topological_sort(graph)
    graph.eliminate_dead_code()
    return sum(map(len, groups.values()))


def _share_offsets(graph: fx.Graph) -> None:
    """Equal ranges become one, since each would take a launch of its own."""
    first: dict[Hashable, fx.Node] = {}
    for node in graph.nodes:
        if node.target is lookup_ops.embedding_bags:
            (bag, *others) = lookup_ops.from_arguments(node.args)
            if not others and (key := _range_key(bag.offsets)) is not None:
                node.replace_input_with(bag.offsets, first.setdefault(key, bag.offsets))


def _range_key(x: Any) -> Hashable | None:
    """What a value is computed from, or None if that is anything but sizes."""
    if not isinstance(x, fx.Node):
        return str(x)
    if isinstance(value(x), int | torch.SymInt):
        return str(value(x))
    if x.target not in _RANGE_STEPS:
        return None
    parts = [_range_key(part) for part in (*x.args, *x.kwargs.values())]
    return None if None in parts else (x.target, *x.kwargs, *parts)


def _merge(pooled: Sequence[fx.Node]) -> None:
    first = argument(pooled[0], 0)
    cat_of = {result: _only_cat(result) for result in pooled}
    cats = dict.fromkeys(filter(None, cat_of.values()))
    parts = [list(run) for cat in cats for key, run in groupby(argument(cat, 0), cat_of.get) if key]
    parts += [[result] for result in pooled if cat_of[result] is None]
    bags = [lookup_ops.from_arguments(argument(x, 0).args)[0] for part in parts for x in part]
    with first.graph.inserting_before(first):
        arguments = *lookup_ops.as_arguments(bags), list(map(len, parts)), argument(first, "dtype")
        merged = unpack(emit(first, lookup_ops.embedding_bags, *arguments))
    for part, result in zip(parts, merged, strict=True):
        part[0].replace_all_uses_with(result)
    joined = {x for part in parts for x in part[1:]}
    for cat in cats:
        cat.update_arg(0, [x for x in argument(cat, 0) if x not in joined])
        if len(argument(cat, 0)) == 1:
            cat.replace_all_uses_with(argument(cat, 0)[0])


def _only_cat(result: fx.Node) -> fx.Node | None:
    """The `cat` along the columns that is all that reads a result, and reads it once."""
    (user, *others) = result.users
    if others or user.target is not aten.cat.default or argument(user, 0).count(result) != 1:
        return None
    is_side_by_side = argument(user, "dim") in (1, -1)
    return user if is_side_by_side and value(user).dtype == value(result).dtype else None
