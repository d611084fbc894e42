"""Merge the quantize work on one tensor, once the partitioner has settled which graph does what."""

from collections import defaultdict
from collections.abc import Sequence

from torch import fx

from fp8_compile import ops
from fp8_compile.passes.nodes import argument, emit, evaluate, results, unpack, value


def fuse_quantizes(module: fx.GraphModule) -> None:
    graph = module.graph
    if graph.find_nodes(op="call_function", target=ops.quantize):
        _drop_unread_amaxes(graph)
        _pair_copies(graph)
        _merge_row_amax(graph)
        graph.lint()
        module.recompile()


def _drop_unread_amaxes(graph: fx.Graph) -> None:
    """amax(x, [rows, columns]) -> amax(x, [rows]), where backward takes the other for itself."""
    for node in graph.find_nodes(op="call_function", target=ops.amax):
        read = sorted(results(node).items())
        node.update_arg(1, [argument(node, 1)[index] for index, _ in read])
        evaluate(node)
        for index, (_, result) in enumerate(read):
            result.update_arg(1, index)
            node.append(result)


def _pair_copies(graph: fx.Graph) -> None:
    """quantize(x), quantize(x, transpose) -> quantize_both(x)"""
    groups: dict[object, dict[bool, fx.Node]] = defaultdict(dict)
    for node in graph.find_nodes(op="call_function", target=ops.quantize):
        x, amax, dtype, power_of_two, transpose = node.args
        groups[x, value(amax).dim(), dtype, power_of_two][bool(transpose)] = node
    for group in groups.values():
        if len(group) == 2:
            rows, columns = group[False], group[True]
            x, row_amax, dtype, power_of_two, _ = rows.args
            first, last = sorted((rows, columns))
            if argument(last, 1) > first:
                continue
            with graph.inserting_before(first):
                both = emit(
                    rows, ops.quantize_both, x, row_amax, columns.args[1], dtype, power_of_two
                )
                parts = unpack(both)
            _replace(rows, parts[:2])
            _replace(columns, parts[2:])


def _merge_row_amax(graph: fx.Graph) -> None:
    """amax(x, [rows, columns]), quantize(x) -> quantize_rows(x)"""
    for amax in graph.find_nodes(op="call_function", target=ops.amax):
        x, extents = amax.args
        if sorted(extents) != ["columns", "rows"]:
            continue
        row_amax = results(amax)[extents.index("rows")]
        rows, *other_readers = row_amax.users
        if other_readers or rows.target is not ops.quantize or rows.args[0] is not x:
            continue
        with graph.inserting_before(amax):
            *parts, column_amax = unpack(emit(rows, ops.quantize_rows, x, *rows.args[2:4]))
        _replace(rows, parts)
        _replace(amax, [column_amax, column_amax])


def _replace(node: fx.Node, parts: Sequence[fx.Node]) -> None:
    """Erase an op with several results, giving their readers `parts` instead."""
    for result in list(node.users):
        result.replace_all_uses_with(parts[argument(result, 1)])
        node.graph.erase_node(result)
    node.graph.erase_node(node)
