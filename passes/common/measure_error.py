"""result -> compare(result, the op that it replaced), for `explain(accuracy=True)` alone.

It knows no recipe: whatever a rewrite puts in an op's place is run beside a copy of that op.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fp8_compile.compat import aot
from fp8_compile.ops import measure_error
from fp8_compile.passes.family import Choice
from fp8_compile.passes.graph.nodes import argument, emit, results, value
from fp8_compile.report import OpReport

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
            is_bag = node.target in aot.EMBEDDING_BAGS
            if is_bag or node.target is aten.embedding.default or node in matmuls:
                result = results(node).get(0) if is_bag else node
                if result is not None and result.users:
                    with graph.inserting_after(result):
                        hold = graph.call_function(_hold, (result, node.args, node.kwargs))
                    self.held[node] = hold
        self.old = set(graph.nodes)

    def insert(self, linears: Sequence[OpReport], look_ups: Mapping[fx.Node, OpReport]) -> None:
        """`linears` are the report's entries for the choices."""
        places = {node: (op, "output") for node, op in look_ups.items()}
        for choice, op in zip(self.choices, linears, strict=True):
            places.update((site.node, (op, site.role)) for site, _ in choice.matmuls())
        for node, hold in self.held.items():
            # A stored table's look-up is reported, with nothing put in its place.
            if node in places and argument(hold, 0) not in self.old:
                self._compare(node, hold, *places[node])
            self.graph.erase_node(hold)
        self.graph.eliminate_dead_code()

    def _compare(self, node: fx.Node, hold: fx.Node, op: OpReport, role: str) -> None:
        result, args, kwargs = (argument(hold, index) for index in range(3))
        readers = set(result.users)
        with self.graph.inserting_before(min(readers)):
            original = self.graph.call_function(node.target, tuple(args), dict(kwargs))  # type: ignore[arg-type]
            original.meta.update(node.meta)
            views: list[measure_error.View | None]
            if op.kind == "embedding":
                if node.target in aot.EMBEDDING_BAGS:
                    original = emit(node, operator.getitem, original, 0)
                sources, copies, views, ends = [original], [result], [None], None
            else:
                copies, ends = self._fp8_copies(result), _group_ends(original)
                sources = [_source(argument(copy, 0)) for copy in copies]
                views = [_view(argument(copy, 0)) for copy in copies]
            key = measure_error.watch(op, role, views)
            compared = emit(
                node, measure_error.compare, result, original, sources, copies, ends, key
            )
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
            pending += [x for x in earlier if x.target is not measure_error.compare]
        return found


def _source(quantize: fx.Node) -> fx.Node:
    """What it reads, less the terms that only meet zeros. Those are flushed at no loss."""
    x, named = argument(quantize, 0), aot.named_arguments(quantize)
    if (factor := named.get("factor")) is None:
        return x
    counts = emit(quantize, aten.gt.Scalar, factor, torch.finfo(torch.float32).tiny)
    if not named["transpose"]:
        counts = emit(quantize, aten.permute.default, counts, [1, 0])
    return emit(quantize, aten.mul.Tensor, x, counts)


def _view(quantize: fx.Node) -> measure_error.View | None:
    """The op for a kept copy takes a whole parameter, and the part of it that is read."""
    given = aot.named_arguments(quantize)
    return (given["size"], given["stride"], given["offset"]) if "stride" in given else None


def _group_ends(matmul: fx.Node) -> fx.Node | None:
    """A grouped matmul's one argument of integers."""
    tensors = (x for x in matmul.all_input_nodes if isinstance(value(x), Tensor))
    return next((x for x in tensors if not value(x).is_floating_point()), None)


def _is_fp8(x: object) -> bool:
    """A scale of one byte has no sign, and is left out."""
    dtype = x.dtype if isinstance(x, Tensor) else torch.bool
    return dtype.is_floating_point and dtype.itemsize == 1 and torch.finfo(dtype).min < 0
