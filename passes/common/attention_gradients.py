"""Keep cuDNN from reading the gradient of one attention with the strides of another's.

Before 2.14, torch keeps one plan for all backward calls whose queries, keys and values are laid out
alike, and that plan has the first call's strides for the gradient. In Flux, that of a single block
is a slice of a wider matrix and that of a double block is not. The result is a wrong gradient, or a
read out of bounds.

So an unusual gradient is copied to the usual layout. Its queries get a layout that nothing else
has, and with that a plan of their own, since eager code may have made one for the original call.
"""

from torch import Tensor, fx

from fp8_compile.compat import aot
from fp8_compile.ops.layout import laid_out
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.nodes import argument, emit, is_always, memory_order, value

# The orders of the dimensions in which the linear after attention lays out its gradient.
_SAMPLES_FIRST, _TOKENS_FIRST = [0, 2, 1, 3], [2, 0, 1, 3]
_GAP = 64


def separate_attention_plans(graph: fx.Graph, context: Context) -> int:
    count = 0
    for node in (x for x in graph.nodes if x.target in aot.BACKWARD_WITH_SHARED_PLANS):
        gradient, query = argument(node, "grad_out"), argument(node, "query")
        if not _is_dense(value(gradient), _usual_order(value(query))):
            with graph.inserting_before(node):
                gradient = emit(node, laid_out, gradient, _usual_order(value(query)), 0)
                query = emit(node, laid_out, query, memory_order(value(query)), _GAP)
            aot.set_arguments(node, grad_out=gradient, query=query)
            count += 1
    return count


def _usual_order(query: Tensor) -> list[int]:
    """It depends on the queries alone, so that calls which share a plan agree on it."""
    return _TOKENS_FIRST if memory_order(query) == _TOKENS_FIRST else _SAMPLES_FIRST


def _is_dense(x: Tensor, order: list[int]) -> bool:
    step = 1
    for dim in reversed(order):
        if not (is_always(x.size(dim) == 1) or is_always(x.stride(dim) == step)):
            return False
        step *= x.size(dim)
    return True
