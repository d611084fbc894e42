"""Write a table of sines or cosines to memory, where a much larger op reads it.

Inductor decides that by counting ops, and does not see that each head would work the table out
again. Our casts and quantizes change those counts. In Flux, whose table is in float64, that made
the rotary embedding's kernels three times slower than under plain Inductor.
"""

import torch
from torch import Tensor, fx

from fp8_compile.compat import aot, inductor
from fp8_compile.config import devices
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.nodes import argument, is_fp8_op, is_view, value
from fp8_compile.passes.graph.pointwise_chain import is_pointwise

aten = torch.ops.aten

_LEAST_READS = 4


def realize_tables(graph: fx.Graph, context: Context) -> int:
    tables: set[fx.Node] = set()
    written: set[fx.Node] = set()
    for node in graph.nodes if any(map(is_fp8_op, graph.nodes)) else ():
        if not (is_pointwise(node) or node.target is aten.cat.default):
            continue
        sources = tables.intersection(map(_unviewed, node.all_input_nodes))
        small = {x for x in sources if 0 < _LEAST_READS * _elements(x) <= _elements(node)}
        written |= small
        if sources - small or node.target in (aten.cos.default, aten.sin.default):
            tables.add(node)
    written = {node for node in written if devices.facts(value(node).device).runs_triton}
    for node in written:
        inductor.write_out(node)
    return len(written)


def _unviewed(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = argument(node, 0)
    return node


def _elements(node: fx.Node) -> int:
    return (aot.size_hint(value(node).numel()) or 0) if isinstance(value(node), Tensor) else 0
