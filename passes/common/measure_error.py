"""result -> compare(result, the op that it replaced), for `explain(accuracy=True)` alone.

It knows no recipe: whatever a rewrite puts in an op's place is run beside a copy of that op.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from fp8_compile.compat import aot
from fp8_compile.ops import measure_error as error_ops
from fp8_compile.passes.common.report_entries import in_report_order
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.nodes import argument, emit, results, value
from fp8_compile.passes.graph.recompute import copy_checkpoint_tags
from fp8_compile.report import OpReport

aten = torch.ops.aten


@fx.has_side_effect
def _hold(result: fx.Node, args: Any, kwargs: Any) -> None:
    """Keeps an op's arguments alive, and follows its result to the node that replaces it."""


def hold_originals(graph: fx.Graph, context: Context) -> int:
    """Keep the arguments of each op that will be rewritten, so that it can be run again later."""
    if not context.measures_error:
        return 0
    # The entries of fused heads come last, and those compare their own results.
    for (_, choice), entry in zip(in_report_order(context), context.entries or (), strict=False):
        for role, node in ((site.role, site.node) for site in choice.sites()):
            result = node if isinstance(value(node), Tensor) else results(node).get(0)
            if result is not None and result.users:
                with graph.inserting_after(result):
                    hold = graph.call_function(_hold, (result, node.args, node.kwargs))
                context.originals[node] = entry, role, hold
    context.nodes_before_rewrite = set(graph.nodes)
    return len(context.originals)


def measure_error(graph: fx.Graph, context: Context) -> int:
    old, originals = context.nodes_before_rewrite, context.originals
    for node, (entry, role, hold) in sorted(originals.items(), key=lambda item: item[1][2]):
        if argument(hold, 0) not in old:
            _compare(node, hold, entry.op, role, old)
        graph.erase_node(hold)
    if originals:
        graph.eliminate_dead_code()
    return len(originals)


def _compare(node: fx.Node, hold: fx.Node, op: OpReport, role: str, old: set[fx.Node]) -> None:
    result, args, kwargs = (argument(hold, index) for index in range(3))
    readers = set(result.users)
    with hold.graph.inserting_before(min(readers)):
        original = hold.graph.call_function(node.target, tuple(args), dict(kwargs))  # type: ignore[arg-type]
        original.meta.update(node.meta)
        if not isinstance(value(original), Tensor):
            original = emit(node, operator.getitem, original, 0)
        views: list[error_ops.View | None]
        if op.format:
            # No FP8 copy shows what a look-up has flushed to zero, but its result does.
            sources, copies, views, ends = [original], [result], [None], None
        else:
            copies, ends = _fp8_copies(result, old), _group_ends(original)
            sources = [_source(argument(copy, 0)) for copy in copies]
            views = [_view(argument(copy, 0)) for copy in copies]
        key = error_ops.watch(op, role, views)
        compared = emit(node, error_ops.compare, result, original, sources, copies, ends, key)
    result.replace_all_uses_with(copy_checkpoint_tags(compared, node), lambda x: x in readers)


def _fp8_copies(result: fx.Node, old: set[fx.Node]) -> list[fx.Node]:
    """The `data` that the rewrite has made for one matmul."""
    found, pending, seen = [], [result], {result}
    while pending:
        node = pending.pop()
        if node.target is operator.getitem and _is_fp8(value(node)):
            found.append(node)
            continue
        earlier = [x for x in node.all_input_nodes if x not in old and x not in seen]
        seen.update(earlier)
        pending += [x for x in earlier if x.target is not error_ops.compare]
    return found


def _source(quantize: fx.Node) -> fx.Node:
    """What a quantize reads, less the values whose factor is zero: flushing those loses nothing."""
    x, named = argument(quantize, 0), aot.named_arguments(quantize)
    if (factor := named.get("factor")) is None:
        return x
    counts = emit(quantize, aten.gt.Scalar, factor, torch.finfo(torch.float32).tiny)
    if not named["transpose"]:
        counts = emit(quantize, aten.permute.default, counts, [1, 0])
    return emit(quantize, aten.mul.Tensor, x, counts)


def _view(quantize: fx.Node) -> error_ops.View | None:
    """The part of a parameter that a cached copy is made from. None for any other copy."""
    given = aot.named_arguments(quantize)
    return (given["size"], given["stride"], given["offset"]) if "stride" in given else None


def _group_ends(matmul: fx.Node) -> fx.Node | None:
    """A grouped matmul's one argument of integers."""
    tensors = (x for x in matmul.all_input_nodes if isinstance(value(x), Tensor))
    return next((x for x in tensors if not value(x).is_floating_point()), None)


def _is_fp8(x: object) -> bool:
    """Whether it is FP8 data. A scale of one byte has no sign, and does not count."""
    dtype = x.dtype if isinstance(x, Tensor) else torch.bool
    return dtype.is_floating_point and dtype.itemsize == 1 and torch.finfo(dtype).min < 0
