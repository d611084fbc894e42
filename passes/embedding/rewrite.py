"""Match, select and rewrite the look-ups in embedding tables.

    embedding(weight, ...)       -> fp8.embedding(pack_table(weight), ...)
    _embedding_bag(weight, ...)  -> fp8.embedding_bags([pack_table(weight)], ...)

Only under `cache_weights=True` does the packed table last. Otherwise it would cost far more than
the look-up, so a GPU leaves the look-up alone. With `force` and on the CPU, which both show the
format's accuracy, `pack_looked_up` packs just the rows that the call reads.

A table that `quantize_` has packed is traced as those ops already, and is only reported. So is
one that is the FP8 weight of a head.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fp8_compile.compat import aot
from fp8_compile.config import devices, row_formats, selection
from fp8_compile.config.options import Options
from fp8_compile.model.graph_inputs import GraphInputs
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops.embedding import looked_up_rows
from fp8_compile.ops.embedding import lookup as lookup_ops
from fp8_compile.ops.embedding import tbe as tbe_ops
from fp8_compile.passes.graph.nodes import (
    argument,
    emit,
    is_derivative,
    origin,
    results,
    unpack,
    value,
)
from fp8_compile.passes.graph.recompute import follow_checkpoint, never_save
from fp8_compile.passes.graph.weight_views import as_view
from fp8_compile.passes.linear.profitability import QUANTIZE_FIRST
from fp8_compile.report import OpReport

aten = torch.ops.aten

_LOOK_UPS = (aten.embedding.default, *aot.EMBEDDING_BAGS)


def rewrite_look_ups(
    graph: fx.Graph, names: GraphInputs, options: Options, serving: bool
) -> dict[fx.Node, OpReport]:
    entries = {}
    rewriter = _Rewriter(graph, names, options, serving)
    for node in [node for node in graph.nodes if not is_derivative(node)]:
        if node.target in (lookup_ops.embedding, lookup_ops.embedding_bags):
            entries[node] = rewriter.stored_entry(node)
        elif node.target is aten.embedding.default and _is_fp8_data(argument(node, 0)):
            entries[node] = rewriter.tied_entry(node)
        elif node.target in _LOOK_UPS and (options.embedding or _is_dequantized(argument(node, 0))):
            entries[node] = rewriter.rewrite(node)
        elif options.embedding and isinstance(node.target, aot.HigherOrderOperator):
            entries.update(rewriter.nested_entries(node))
    if entries:
        graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=aten.embedding.default):
        _widen_indices(node)
    return entries


def _widen_indices(node: fx.Node) -> None:
    """Inductor works out a row's offset in the dtype of its index, which a huge table overflows."""
    table, indices = argument(node, 0), argument(node, 1)
    if value(indices).dtype == torch.int32 and (aot.size_hint(value(table).numel()) or 0) >= 2**31:
        with node.graph.inserting_before(node):
            wide = emit(node, torch.ops.prims.convert_element_type.default, indices, torch.int64)
        node.replace_input_with(indices, follow_checkpoint(wide, node))


def _is_fp8_data(table: fx.Node) -> bool:
    return aot.input_part(origin(table)) == "qdata"


def _is_dequantized(table: fx.Node) -> bool:
    return origin(table).target in (linear_ops.dequantize_weight, tbe_ops.unpack_rows)


class _Rewriter:
    def __init__(
        self, graph: fx.Graph, names: GraphInputs, options: Options, serving: bool
    ) -> None:
        self.names, self.options, self.serving = names, options, serving
        self.written = aot.written_inputs(graph)
        self.packed: dict[Any, fx.Node] = {}

    def fqn(self, node: fx.Node, table: fx.Node) -> str:
        weight = self.names.weights.get(aot.input_index(origin(table)))  # type: ignore[arg-type]
        return self.names.linear(aot.module_ids(node), [weight] if weight else [])

    def stored_entry(self, node: fx.Node) -> OpReport:
        if node.target is lookup_ops.embedding:
            table, indices, format, dim = (argument(node, index) for index in range(4))
        else:
            table, indices, _, _, format, dim, *_ = lookup_ops.from_arguments(node.args)[0]
        fqn = self.fqn(node, table)
        if selection.wanted_format(fqn, self.options)[0] not in (None, format):
            raise ValueError(
                f"The table of {fqn or 'the model'} is stored as {format!r}, which conflicts with "
                "the embedding option. Leave that out, or start again from the float table."
            )
        return _entry(fqn, indices, (value(table).size(0), dim), format, None)

    def tied_entry(self, node: fx.Node) -> OpReport:
        table, indices = argument(node, 0), argument(node, 1)
        # The data has padding, which the dequantize of the rows cuts off.
        dequantizes = node.graph.find_nodes(op="call_function", target=linear_ops.dequantize_weight)
        dims = (argument(x, 2) for x in dequantizes if origin(argument(x, 0)) is node)
        shape = value(table).size(0), next(dims, value(table).size(1))
        return _entry(self.fqn(node, table), indices, shape, "fp8", None)

    def nested_entries(self, node: fx.Node) -> Iterator[tuple[fx.Node, OpReport]]:
        """The look-ups in the bodies of a higher-order op, which are left alone."""
        reason = f"it is inside the body of torch's {node.target} op"
        for x in node.all_input_nodes:
            body = getattr(node.graph.owning_module, str(x.target), None)
            if x.op != "get_attr" or not isinstance(body, fx.GraphModule):
                continue
            for inner in body.graph.nodes:
                if inner.target in _LOOK_UPS:
                    fqn = self.names.caller([*aot.module_ids(node), *aot.module_ids(inner)])
                    shape = value(argument(inner, 0)).shape
                    yield inner, _entry(fqn, argument(inner, 1), shape, None, reason)
                elif isinstance(inner.target, aot.HigherOrderOperator):
                    yield from self.nested_entries(inner)

    def rewrite(self, node: fx.Node) -> OpReport:
        table, indices = argument(node, 0), argument(node, 1)
        fqn = self.fqn(node, table)
        format, reason = selection.wanted_format(fqn, self.options)
        if _is_dequantized(table):
            reason = (
                "each call dequantizes its table, an FP8 head's weight or a view of packed rows"
            )
        elif format is not None and not (
            reason := self.obstacle(node, format) or self.no_gain(node)
        ):
            with node.graph.inserting_before(node):
                self.replace(node, format)
        return _entry(fqn, indices, value(table).shape, None if reason else format, reason)

    def obstacle(self, node: fx.Node, format: str) -> str | None:
        table, base = value(argument(node, 0)), origin(argument(node, 0))
        index = aot.input_index(base) if base.op == "placeholder" else None
        if base.target is aten.embedding_renorm.default:
            return "max_norm changes its table on every call"
        if base in self.written:
            return "the same call changes its table in place"
        if index in self.names.trained and not self.serving:
            return "its table is being trained; freeze it, or call without gradients"
        if index not in self.names.lasting or as_view(argument(node, 0)) is None:
            return "its table is not a whole parameter or buffer that lasts from call to call"
        if table.dtype not in selection.DTYPES or value(base).dtype not in selection.DTYPES:
            return f"its dtype is {table.dtype}; bfloat16, float16 and float32 can be rewritten"
        if table.numel() == 0:
            return "its table is empty"
        if table.size(1) % (multiple := row_formats.layout_of(format, 4).codec.dim_multiple):
            return f"{format} rows need a dimension that is a multiple of {multiple}"
        if table.device.type != "cpu" and not (facts := devices.facts(table.device)).runs_triton:
            return f"there are no kernels for {facts.name}"
        # Torch checks these two only as it runs, and so gives its own error.
        if (dtype := value(argument(node, 1)).dtype) not in (torch.int32, torch.int64):
            return f"its indices are {dtype}, not int32 or int64"
        if node.target is aten.embedding.default:
            return None
        weights = aot.named_arguments(node)["per_sample_weights"]
        if weights is not None and value(weights).dtype != table.dtype:
            return f"its per-sample weights are {value(weights).dtype}, and its table {table.dtype}"
        if set(results(node)) - {0}:
            return "its per-sample weights need a gradient, or more than its first result is read"
        return None

    def no_gain(self, node: fx.Node) -> str | None:
        options, facts = self.options, devices.facts(value(argument(node, 0)).device)
        if options.cache_weights is True or options.force or not facts.runs_triton:
            return None
        reason = "packing its rows in each call is slower than reading the float ones; see force"
        return f"{reason}. {QUANTIZE_FIRST}" if options.cache_weights == "auto" else reason

    def replace(self, node: fx.Node, format: str) -> None:
        def op(*args: Any) -> fx.Node:
            return follow_checkpoint(emit(node, *args), node)

        table, view = value(argument(node, 0)), as_view(argument(node, 0))
        assert view is not None
        is_bag, given = node.target is not aten.embedding.default, aot.named_arguments(node)
        indices, dim = given["indices"], table.size(1)
        padding = given["padding_idx"] if is_bag else -1
        if self.options.cache_weights is True:
            if (view, format) not in self.packed:
                self.packed[view, format] = emit(node, lookup_ops.pack_table, *view, format)
                never_save(self.packed[view, format])
            packed = self.packed[view, format]
        else:
            rows = op(looked_up_rows.pack_looked_up, *view, indices, format, padding)
            packed, indices = (follow_checkpoint(x, node) for x in unpack(rows))
            padding = looked_up_rows.PADDING if padding >= 0 else -1
        if not is_bag:
            node.replace_all_uses_with(
                op(lookup_ops.embedding, packed, indices, format, dim, table.dtype)
            )
            return
        bag = lookup_ops.Bag(
            table=packed,
            indices=indices,
            offsets=given["offsets"],
            weights=given["per_sample_weights"],
            format=format,
            dim=dim,
            mode=given["mode"],
            padding_index=padding,
            include_last_offset=given["include_last_offset"],
        )
        pooled = op(lookup_ops.embedding_bags, *lookup_ops.as_arguments([bag]), [1], table.dtype)
        for result in results(node).values():
            result.replace_all_uses_with(op(operator.getitem, pooled, 0))


def _entry(
    fqn: str, indices: fx.Node, shape: Any, format: str | None, reason: str | None
) -> OpReport:
    return OpReport(
        fqn=fqn,
        kind="embedding",
        rewritten=format is not None,
        reason=reason,
        input_shape=tuple(map(aot.size_hint, value(indices).shape)),
        weight_shape=tuple(map(aot.size_hint, shape)),
        recipe=None,
        matmuls=(),
        format=format,
    )
