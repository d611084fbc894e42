"""Find the look-ups in embedding tables.

A float table counts only under the option `embedding`. One that was packed or quantized before the
compile is traced as our ops already, and is only reported.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fp8_compile.compat import aot
from fp8_compile.config import devices
from fp8_compile.config.selection import DTYPES
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops.embedding import lookup as lookup_ops
from fp8_compile.ops.embedding import tbe as tbe_ops
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.candidates import Candidate, Site, Size
from fp8_compile.passes.graph.nodes import argument, bodies, is_derivative, origin, results, value
from fp8_compile.passes.graph.weight_views import as_view

aten = torch.ops.aten

_LOOK_UPS = (aten.embedding.default, *aot.EMBEDDING_BAGS)
_DEQUANTIZES = (linear_ops.dequantize_weight, tbe_ops.unpack_rows)


def find_look_ups(graph: fx.Graph, context: Context) -> list[Candidate]:
    found, written = [], aot.written_inputs(graph)
    for node in (node for node in graph.nodes if not is_derivative(node)):
        if node.target is lookup_ops.embedding:
            given = (argument(node, name) for name in ("table", "indices", "format", "dim"))
            found.append(_packed(node, context, *given))
        elif node.target is lookup_ops.embedding_bags:
            bag = lookup_ops.from_arguments(node.args)[0]
            found.append(_packed(node, context, bag.table, bag.indices, bag.format, bag.dim))
        elif node.target not in _LOOK_UPS:
            found += _nested(node, node, context) if context.options.embedding else []
        elif aot.input_part(base := origin(argument(node, "weight"))) == "qdata":
            found.append(_in_fp8_head(node, context))
        elif base.target in _DEQUANTIZES:
            caveat = (
                "each call dequantizes its table, an FP8 head's weight or a view of packed rows"
            )
            found.append(_in_float_table(node, context, caveat=caveat))
        elif context.options.embedding:
            found.append(_in_float_table(node, context, obstacle=_obstacle(node, written, context)))
    return found


def _candidate(
    node: fx.Node,
    context: Context,
    table: fx.Node,
    indices: fx.Node,
    shape: Sequence[Size],
    **fields: Any,
) -> Candidate:
    weight = context.inputs.weights.get(aot.input_index(origin(table)))  # type: ignore[arg-type]
    callers = [i for x in (fields.get("enclosing"), node) if x for i in aot.module_ids(x)]
    return Candidate(
        fqn=context.inputs.linear(callers, [weight] if weight else []),
        sites=[Site("output", node)],
        weight=table,
        input_shape=value(indices).shape,
        weight_shape=shape,
        is_table=True,
        scheme=weight.scheme if weight else None,
        **fields,
    )


def _packed(
    node: fx.Node, context: Context, table: fx.Node, indices: fx.Node, format: str, dim: int
) -> Candidate:
    return _candidate(node, context, table, indices, (value(table).size(0), dim), packed_as=format)


def _in_float_table(node: fx.Node, context: Context, **fields: Any) -> Candidate:
    table, indices = argument(node, "weight"), argument(node, "indices")
    return _candidate(node, context, table, indices, value(table).shape, **fields)


def _in_fp8_head(node: fx.Node, context: Context) -> Candidate:
    """A look-up in the quantized weight of the head that the table is tied to."""
    table = argument(node, "weight")
    # The data has padding, which the dequantize of the rows cuts off.
    dequantizes = node.graph.find_nodes(op="call_function", target=linear_ops.dequantize_weight)
    dims = (argument(x, "columns") for x in dequantizes if origin(argument(x, "data")) is node)
    dim = next(dims, value(table).size(1))
    return _packed(node, context, table, argument(node, "indices"), "fp8", dim)


def _nested(node: fx.Node, enclosing: fx.Node, context: Context) -> Iterator[Candidate]:
    """The look-ups in the bodies of a higher-order op, which are left alone."""
    for inner in (inner for body in bodies(node) for inner in body.nodes):
        if inner.target in _LOOK_UPS:
            caveat = f"it is inside the body of torch's {node.target} op"
            yield _in_float_table(inner, context, enclosing=enclosing, caveat=caveat)
        yield from _nested(inner, enclosing, context)


def _obstacle(node: fx.Node, written: set[fx.Node], context: Context) -> str | None:
    weight = argument(node, "weight")
    table, base = value(weight), origin(weight)
    index = aot.input_index(base) if base.op == "placeholder" else None
    if base.target is aten.embedding_renorm.default:
        return "max_norm changes its table on every call"
    if base in written:
        return "the same call changes its table in place"
    if index in context.inputs.trained and not context.is_served:
        return "its table is being trained; freeze it, or call without gradients"
    if index not in context.inputs.lasting or as_view(weight) is None:
        return "its table is not a whole parameter or buffer that lasts from call to call"
    if table.dtype not in DTYPES or value(base).dtype not in DTYPES:
        return f"its dtype is {table.dtype}; bfloat16, float16 and float32 can be rewritten"
    if table.numel() == 0:
        return "its table is empty"
    if table.device.type != "cpu" and not (facts := devices.facts(table.device)).runs_triton:
        return f"there are no kernels for {facts.name}"
    # Torch checks the next two only as it runs, and so gives its own error.
    if (dtype := value(argument(node, "indices")).dtype) not in (torch.int32, torch.int64):
        return f"its indices are {dtype}, not int32 or int64"
    if node.target is aten.embedding.default:
        return None
    weights = argument(node, "per_sample_weights")
    if weights is not None and value(weights).dtype != table.dtype:
        return f"its per-sample weights are {value(weights).dtype}, and its table {table.dtype}"
    if set(results(node)) - {0}:
        return "its per-sample weights need a gradient, or more than its first result is read"
    return None
