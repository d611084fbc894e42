"""result -> compare(result, the op that it replaced), for `explain(accuracy=True)` alone.

It knows no recipe: whatever a rewrite puts in an op's place is run beside a copy of that op.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fp8_compile import _torch, accuracy, ops
from fp8_compile.passes.nodes import argument, emit, is_one_matrix, operands, results, value
from fp8_compile.passes.select import Choice
from fp8_compile.report import Op

aten = torch.ops.aten


@fx.has_side_effect
def _hold(result: fx.Node, args: Any, kwargs: Any) -> None:
    """Keeps an op's arguments alive, and follows its result to the node that replaces it."""


class Comparisons:
    """Made before a graph's rewrites, and inserted after them."""

    def __init__(self, graph: fx.Graph, choices: Sequence[Choice]) -> None:
        self.graph, self.choices = graph, choices
        matmuls = {site.node for choice in choices for site, _ in choice.matmuls()}
        self.held = {}
        for node in list(graph.nodes):
            is_bag = node.target in _torch.EMBEDDING_BAGS
            if is_bag or node.target is aten.embedding.default or node in matmuls:
                result = results(node).get(0) if is_bag else node
                if result is not None and result.users:
                    with graph.inserting_after(result):
                        hold = graph.call_function(_hold, (result, node.args, node.kwargs))
                    self.held[node] = hold
        self.old = set(graph.nodes)

    def insert(self, linears: Sequence[Op], look_ups: Mapping[fx.Node, Op]) -> None:
        """`linears` are the report's entries for the choices."""
        places: dict[fx.Node, tuple[Op, str, int | None]] = {
            node: (op, "output", None) for node, op in look_ups.items()
        }
        for choice, op in zip(self.choices, linears, strict=True):
            places.update((site.node, (op, site.role, site.right)) for site, _ in choice.matmuls())
        for node, hold in self.held.items():
            # A stored table's look-up is reported, with nothing put in its place.
            if node in places and argument(hold, 0) not in self.old:
                self._compare(node, hold, *places[node])
            self.graph.erase_node(hold)
        self.graph.eliminate_dead_code()

    def _compare(self, node: fx.Node, hold: fx.Node, op: Op, role: str, right: int | None) -> None:
        result, args, kwargs = (argument(hold, index) for index in range(3))
        readers = set(result.users)
        with self.graph.inserting_before(min(readers)):
            original = self.graph.call_function(node.target, tuple(args), dict(kwargs))  # type: ignore[arg-type]
            original.meta.update(node.meta)
            if right is None:
                if node.target in _torch.EMBEDDING_BAGS:
                    original = emit(node, operator.getitem, original, 0)
                sources, copies = [original], [result]
            else:
                copies = self._fp8_copies(result)
                sources = [self._source(copy, operands(original)[right]) for copy in copies]
            key = accuracy.watch(op, role)
            compared = emit(node, accuracy.compare, result, original, sources, copies, key)
        compared.meta.update(
            (k, node.meta[k]) for k in ("recompute", "ac_graph_id") if k in node.meta
        )
        result.replace_all_uses_with(compared, lambda user: user in readers)

    def _fp8_copies(self, result: fx.Node) -> list[fx.Node]:
        """The `data` that the rewrite has made for one matmul."""
        found, pending, seen = [], [result], {result}
        while pending:
            node = pending.pop()
            if node.target is operator.getitem and _is_fp8(value(node)):
                found.append(node)
                continue
            earlier = [x for x in node.all_input_nodes if x not in self.old and x not in seen]
            seen.update(earlier)
            pending += [x for x in earlier if x.target is not accuracy.compare]
        return found

    def _source(self, copy: fx.Node, weight: fx.Node) -> fx.Node:
        """The values that `copy` was made from, in any order."""
        quantize = argument(copy, 0)
        if quantize.target is not ops.quantize_weight:
            return argument(quantize, 0)
        # That op takes a whole parameter, of which the matmul may read a part.
        if value(weight).dim() == 3 and is_one_matrix(weight):
            return emit(weight, aten.select.int, weight, 0, 0)
        return weight


def _is_fp8(x: object) -> bool:
    """A scale of one byte has no sign, and is left out."""
    dtype = x.dtype if isinstance(x, Tensor) else torch.bool
    return dtype.is_floating_point and dtype.itemsize == 1 and torch.finfo(dtype).min < 0
