"""Find the matmuls that score experts, where FP8's noise would change which ones are picked."""

import torch
from torch import fx

from fp8_compile.passes.graph.nodes import argument, is_derivative, is_matmul, results, value
from fp8_compile.passes.graph.stacked_weights import is_grouped

aten = torch.ops.aten


def find_routers(graph: fx.Graph) -> set[fx.Node]:
    """The matmuls whose result reaches a top-k with no other matmul between."""
    routers = set()
    for pick in filter(_is_pick, graph.nodes):
        scores = _since_last_matmuls(argument(pick, 0))
        if not _is_residual_stream(scores):
            routers |= set(filter(is_matmul, scores))
    return routers


def _is_pick(node: fx.Node) -> bool:
    if node.target is aten.topk.default:
        return True
    if node.target not in (aten.argmax.default, aten.max.dim, aten.sort.default, aten.sort.stable):
        return False
    dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", -1)
    if dim not in (-1, value(argument(node, 0)).dim() - 1):
        return False
    indices = node if node.target is aten.argmax.default else results(node).get(1)
    return indices is not None and not all(map(is_derivative, indices.users))


def _since_last_matmuls(node: fx.Node) -> set[fx.Node]:
    """The floating-point values that `node` is computed from, back to the nearest matmuls."""
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        if not (is_matmul(node) or is_grouped(node)):
            earlier = set(filter(_holds_floats, node.all_input_nodes)) - seen
            seen |= earlier
            pending += earlier
    return seen


def _holds_floats(node: fx.Node) -> bool:
    x = node.meta.get("val")
    return isinstance(x, tuple | list) or (isinstance(x, torch.Tensor) and x.is_floating_point())


def _is_residual_stream(scores: set[fx.Node]) -> bool:
    """Whether one of these values also feeds one of these matmuls, and so goes around it."""
    last = max(filter(is_matmul, scores), default=None)
    pending = [] if last is None else [last]
    seen: set[fx.Node] = set()
    while pending:
        earlier = set(filter(_holds_floats, pending.pop().all_input_nodes)) - seen
        if earlier & scores:
            return True
        seen |= earlier
        pending += earlier
    return False
