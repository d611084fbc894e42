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

from fp8_compile import _torch, devices, ops
from fp8_compile.embeddings import embedding_ops, graph_ops
from fp8_compile.names import Names
from fp8_compile.options import Options
from fp8_compile.passes import looked_up_rows, select
from fp8_compile.passes.gains import QUANTIZE_FIRST
from fp8_compile.passes.nodes import (
    argument,
    emit,
    is_derivative,
    never_save,
    origin,
    results,
    unpack,
    value,
)
from fp8_compile.passes.operands import follow_checkpoint
from fp8_compile.passes.weights import as_view
from fp8_compile.report import Op

aten = torch.ops.aten

_LOOK_UPS = (aten.embedding.default, *_torch.EMBEDDING_BAGS)


def rewrite_look_ups(
    graph: fx.Graph, names: Names, options: Options, serving: bool
) -> dict[fx.Node, Op]:
    entries = {}
    rewriter = _Rewriter(graph, names, options, serving)
    for node in [node for node in graph.nodes if not is_derivative(node)]:
        if node.target in (graph_ops.embedding, graph_ops.embedding_bags):
            entries[node] = rewriter.stored_entry(node)
        elif node.target is aten.embedding.default and _is_fp8_data(argument(node, 0)):
            entries[node] = rewriter.tied_entry(node)
        elif node.target in _LOOK_UPS and (options.embedding or _is_dequantized(argument(node, 0))):
            entries[node] = rewriter.rewrite(node)
        elif options.embedding and isinstance(node.target, _torch.HigherOrderOperator):
            entries.update(rewriter.nested_entries(node))
    if entries:
        graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=aten.embedding.default):
        _widen_indices(node)
    return entries


def _widen_indices(node: fx.Node) -> None:
    """Inductor works out a row's offset in the dtype of its index, which a huge table overflows."""
    table, indices = argument(node, 0), argument(node, 1)
    if (
        value(indices).dtype == torch.int32
        and (_torch.size_hint(value(table).numel()) or 0) >= 2**31
    ):
        with node.graph.inserting_before(node):
            wide = emit(node, torch.ops.prims.convert_element_type.default, indices, torch.int64)
        node.replace_input_with(indices, follow_checkpoint(wide, node))


def _is_fp8_data(table: fx.Node) -> bool:
    return _torch.input_part(origin(table)) == "qdata"


def _is_dequantized(table: fx.Node) -> bool:
    return origin(table).target in (ops.dequantize_weight, embedding_ops.unpack_rows)


class _Rewriter:
    def __init__(self, graph: fx.Graph, names: Names, options: Options, serving: bool) -> None:
        self.names, self.options, self.serving = names, options, serving
        self.written = _torch.written_inputs(graph)
        self.packed: dict[Any, fx.Node] = {}

    def fqn(self, node: fx.Node, table: fx.Node) -> str:
        weight = self.names.weights.get(_torch.input_index(origin(table)))  # type: ignore[arg-type]
        return self.names.linear(_torch.module_ids(node), [weight] if weight else [])

    def stored_entry(self, node: fx.Node) -> Op:
        if node.target is graph_ops.embedding:
            table, indices, format, dim = (argument(node, index) for index in range(4))
        else:
            table, indices, _, _, format, dim, *_ = graph_ops.from_arguments(node.args)[0]
        fqn = self.fqn(node, table)
        if select.wanted_format(fqn, self.options)[0] not in (None, format):
            raise ValueError(
                f"The table of {fqn or 'the model'} is stored as {format!r}, which conflicts with "
                "the embedding option. Leave that out, or start again from the float table."
            )
        return _entry(fqn, indices, (value(table).size(0), dim), format, None)

    def tied_entry(self, node: fx.Node) -> Op:
        table, indices = argument(node, 0), argument(node, 1)
        # The data has padding, which the dequantize of the rows cuts off.
        dequantizes = node.graph.find_nodes(op="call_function", target=ops.dequantize_weight)
        dims = (argument(x, 2) for x in dequantizes if origin(argument(x, 0)) is node)
        shape = value(table).size(0), next(dims, value(table).size(1))
        return _entry(self.fqn(node, table), indices, shape, "fp8", None)

    def nested_entries(self, node: fx.Node) -> Iterator[tuple[fx.Node, Op]]:
        """The look-ups in the bodies of a higher-order op, which are left alone."""
        reason = f"it is inside the body of torch's {node.target} op"
        for x in node.all_input_nodes:
            body = getattr(node.graph.owning_module, str(x.target), None)
            if x.op != "get_attr" or not isinstance(body, fx.GraphModule):
                continue
            for inner in body.graph.nodes:
                if inner.target in _LOOK_UPS:
                    fqn = self.names.caller([*_torch.module_ids(node), *_torch.module_ids(inner)])
                    shape = value(argument(inner, 0)).shape
                    yield inner, _entry(fqn, argument(inner, 1), shape, None, reason)
                elif isinstance(inner.target, _torch.HigherOrderOperator):
                    yield from self.nested_entries(inner)

    def rewrite(self, node: fx.Node) -> Op:
        table, indices = argument(node, 0), argument(node, 1)
        fqn = self.fqn(node, table)
        format, reason = select.wanted_format(fqn, self.options)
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
        index = _torch.input_index(base) if base.op == "placeholder" else None
        if base.target is aten.embedding_renorm.default:
            return "max_norm changes its table on every call"
        if base in self.written:
            return "the same call changes its table in place"
        if index in self.names.trained and not self.serving:
            return "its table is being trained; freeze it, or call without gradients"
        if index not in self.names.lasting or as_view(argument(node, 0)) is None:
            return "its table is not a whole parameter or buffer that lasts from call to call"
        if table.dtype not in select.DTYPES or value(base).dtype not in select.DTYPES:
            return f"its dtype is {table.dtype}; bfloat16, float16 and float32 can be rewritten"
        if table.numel() == 0:
            return "its table is empty"
        if table.size(1) % (multiple := graph_ops.layout_of(format, 4).codec.dim_multiple):
            return f"{format} rows need a dimension that is a multiple of {multiple}"
        if table.device.type != "cpu" and not (facts := devices.facts(table.device)).runs_triton:
            return f"there are no kernels for {facts.name}"
        # Torch checks these two only as it runs, and so gives its own error.
        if (dtype := value(argument(node, 1)).dtype) not in (torch.int32, torch.int64):
            return f"its indices are {dtype}, not int32 or int64"
        if node.target is aten.embedding.default:
            return None
        weights = _torch.named_arguments(node)["per_sample_weights"]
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
        is_bag, given = node.target is not aten.embedding.default, _torch.named_arguments(node)
        indices, dim = given["indices"], table.size(1)
        padding = given["padding_idx"] if is_bag else -1
        if self.options.cache_weights is True:
            if (view, format) not in self.packed:
                self.packed[view, format] = emit(node, graph_ops.pack_table, *view, format)
                never_save(self.packed[view, format])
            packed = self.packed[view, format]
        else:
            rows = op(looked_up_rows.pack_looked_up, *view, indices, format, padding)
            packed, indices = (follow_checkpoint(x, node) for x in unpack(rows))
            padding = looked_up_rows.PADDING if padding >= 0 else -1
        if not is_bag:
            node.replace_all_uses_with(
                op(graph_ops.embedding, packed, indices, format, dim, table.dtype)
            )
            return
        bag = graph_ops.Bag(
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
        pooled = op(graph_ops.embedding_bags, *graph_ops.as_arguments([bag]), [1], table.dtype)
        for result in results(node).values():
            result.replace_all_uses_with(op(operator.getitem, pooled, 0))


def _entry(fqn: str, indices: fx.Node, shape: Any, format: str | None, reason: str | None) -> Op:
    return Op(
        fqn=fqn,
        kind="embedding",
        rewritten=format is not None,
        reason=reason,
        input_shape=tuple(map(_torch.size_hint, value(indices).shape)),
        weight_shape=tuple(map(_torch.size_hint, shape)),
        recipe=None,
        matmuls=(),
        format=format,
    )
