"""quantize(dequantize_weight(data, scale)) -> data, scale, where the same scales serve.

So `grad_input` reads the bytes of a quantized or gathered weight, transposed and not rounded again.
"""

from typing import Any

from torch import fx

from fp8_compile.compat import aot
from fp8_compile.config.weight_format import Format
from fp8_compile.ops import linear as linear_ops
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.nodes import argument, chain, origin, results, rows_of, value
from fp8_compile.passes.graph.recompute import never_save
from fp8_compile.passes.graph.weight_views import is_whole_weight, rows_read, transposed_copy

_QUANTIZES = (linear_ops.quantize, linear_ops.quantize_blocks)


def reuse_stored_bytes(graph: fx.Graph, context: Context) -> int:
    reused = 0
    for node in [node for node in graph.nodes if node.target in _QUANTIZES]:
        with graph.inserting_before(node):
            if parts := _stored_parts(node):
                for index, result in results(node).items():
                    result.replace_all_uses_with(parts[index])
                reused += 1
    if reused:
        graph.eliminate_dead_code()
    return reused


def _stored_parts(quantize: fx.Node) -> list[fx.Node] | None:
    given = aot.named_arguments(quantize)
    matrix, amax, dtype = given["x"], given.get("amax"), given["dtype"]
    weight = origin(matrix)
    if weight.target is not linear_ops.dequantize_weight or not is_whole_weight(weight):
        return None
    data, scale = (origin(argument(weight, name)) for name in ("data", "scale"))
    columns, format = argument(weight, "columns"), Format.parse(argument(weight, "format"))
    if (block := format.block) and amax is None:
        has_same_scales = format.text == given["format"] and block[0] == block[1]
    else:
        has_same_scales = amax is not None and value(amax).dim() == value(scale).dim() == 1
    rows = rows_read(matrix, 0, block)
    is_same_type = (value(data).dtype, value(data).device) == (dtype, value(matrix).device)
    if not (has_same_scales and is_same_type and rows):
        return None
    data = rows_of(quantize, data, rows.start, rows.stop)
    if block:
        scale = rows_of(quantize, scale, rows.start // block[0], -(-rows.stop // block[0]))
    never_save(*(part for part in (data, scale) if part.op != "placeholder"))
    return transposed_copy(quantize, data, scale, columns) if given["transpose"] else [data, scale]


def share_dequantizes(graph: fx.Graph, context: Context) -> int:
    """Leave one dequantize for each quantized weight, whose result is never saved for backward."""
    first: dict[Any, fx.Node] = {}
    nodes = graph.find_nodes(op="call_function", target=linear_ops.dequantize_weight)
    for node in nodes:
        if (same := first.setdefault(node.args, node)) is not node:
            node.replace_all_uses_with(same)
            graph.erase_node(node)
        elif is_whole_weight(node):
            copies = [x for part in node.all_input_nodes for x in list(chain(part))[:-1]]
            never_save(node, *copies)
    return len(nodes) - len(first)
