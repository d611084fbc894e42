"""scaled_dot_product_attention(q, k, v) -> attention(q, quantized k, quantized v)."""

from collections.abc import Sequence
from functools import partial

from torch import fx

from fp8_compile.ops.attention.operands import quantized_attention
from fp8_compile.passes.attention.match import Attention
from fp8_compile.passes.family import Choice, Context
from fp8_compile.passes.graph.nodes import emit_traced, memory_order, results, value


def rewrite_attention(
    graph: fx.Graph, choices: Sequence[Choice[Attention]], context: Context
) -> int:
    chosen = [choice.op for choice in choices if choice.recipe]
    for op in chosen:
        node = op.sites[0].node
        for result in results(node).values():
            order = memory_order(value(result))
            function = partial(
                quantized_attention, scale=op.scale, is_causal=op.is_causal, order=order
            )
            with graph.inserting_before(node):
                result.replace_all_uses_with(emit_traced(node, function, *op.operands()))
    if chosen:
        graph.eliminate_dead_code()
    return len(chosen)
