"""Have look-ups read packed rows.

    embedding(weight, ...)       -> fp8.embedding(pack_table(weight), ...)
    _embedding_bag(weight, ...)  -> fp8.embedding_bags([pack_table(weight)], ...)

Only under `cache_weights=True` does the packed table last. Otherwise `pack_looked_up` takes the
place of `pack_table`, and packs just the rows that the call reads.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from fp8_compile.compat import aot
from fp8_compile.ops.embedding import looked_up_rows
from fp8_compile.ops.embedding import lookup as lookup_ops
from fp8_compile.passes.family import Choice, Context
from fp8_compile.passes.graph.candidates import Candidate
from fp8_compile.passes.graph.nodes import CAST, argument, emit, results, unpack, value
from fp8_compile.passes.graph.recompute import follow_checkpoint, never_save
from fp8_compile.passes.graph.weight_views import as_view

aten = torch.ops.aten


def rewrite_look_ups(
    graph: fx.Graph, choices: Sequence[Choice[Candidate]], context: Context
) -> int:
    formats = {site.node: x.format for x in choices for site in x.sites() if x.format}
    tables: dict[Hashable, fx.Node] | None = {} if context.options.cache_weights is True else None
    for node in [node for node in graph.nodes if node in formats]:
        with graph.inserting_before(node):
            _replace(node, formats[node], tables)
    if choices:
        graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=aten.embedding.default):
        _widen_indices(node)
    return len(formats)


def _widen_indices(node: fx.Node) -> None:
    """Inductor works out a row's offset in the dtype of its index, which a huge table overflows."""
    table, indices = argument(node, "weight"), argument(node, "indices")
    if value(indices).dtype == torch.int32 and (aot.size_hint(value(table).numel()) or 0) >= 2**31:
        with node.graph.inserting_before(node):
            wide = emit(node, CAST, indices, torch.int64)
        node.replace_input_with(indices, follow_checkpoint(wide, node))


def _replace(node: fx.Node, format: str, tables: dict[Hashable, fx.Node] | None) -> None:
    """`tables` holds the graph's cached tables, and is None where none is cached."""

    def op(*args: Any) -> fx.Node:
        return follow_checkpoint(emit(node, *args), node)

    is_bag, given = node.target is not aten.embedding.default, aot.named_arguments(node)
    table, view = value(given["weight"]), as_view(given["weight"])
    assert view is not None
    indices, dim = given["indices"], table.size(1)
    padding = given["padding_idx"] if is_bag else -1
    if tables is not None:
        if (view, format) not in tables:
            tables[view, format] = emit(node, lookup_ops.pack_table, *view, format)
            never_save(tables[view, format])
        packed = tables[view, format]
    else:
        rows = op(looked_up_rows.pack_looked_up, *view, indices, format, padding)
        packed, indices = (follow_checkpoint(x, node) for x in unpack(rows))
        padding = looked_up_rows.PADDING if padding >= 0 else -1
    if not is_bag:
        found = op(lookup_ops.embedding, packed, indices, format, dim, table.dtype)
        node.replace_all_uses_with(found)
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
