"""quantize_weight(parameter) -> new inputs of the graph, which the weight cache supplies.

Projections of one input get one FP8 buffer between them, and become one matmul:

    scaled_mm(x, q), scaled_mm(x, k) -> slices of scaled_mm(x, [q; k])
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from fp8_compile.compat import aot
from fp8_compile.config.weight_format import Format, Part
from fp8_compile.ops import experts as expert_ops
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops.embedding import lookup as lookup_ops
from fp8_compile.ops.linear_reference import scale_shape
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.nodes import (
    argument,
    arguments,
    results,
    rows_of,
    value,
)
from fp8_compile.passes.graph.shared_input import (
    block_height,
    cached_weight,
    has_aligned_rows,
    may_be_a_slice,
    run_as_one,
    sharing_an_input,
    spans,
)


def hoist_weights(graph: fx.Graph, context: Context) -> int:
    """Sets `context.hoisted` to what the graph now takes after its old inputs.

    That is `data` and `scale` for each group of weights, and the rows for each table.
    """
    context.hoisted = []
    targets = lookup_ops.pack_table, expert_ops.quantize_stack, linear_ops.quantize_weight
    tables, stacks, weights = (graph.find_nodes(op="call_function", target=x) for x in targets)
    if not (tables or stacks or weights):
        return 0
    inputs = _NewInputs(graph)
    for group in list(sharing_an_input(graph, _kind)) if context.is_inference else ():
        if len(group) > 1:
            _merge(group, inputs)
    for node in weights:
        for index, result in results(node).items():
            result.replace_all_uses_with(inputs.of([node])[index])
    for node in stacks:
        for index, result in results(node).items():
            result.replace_all_uses_with(inputs.stack(node)[index])
    for node in tables:
        node.replace_all_uses_with(inputs.table(node))
    graph.eliminate_dead_code()
    context.hoisted = list(inputs.groups)
    return len(context.hoisted)


class _NewInputs:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.old = {node: i for i, node in enumerate(graph.find_nodes(op="placeholder"))}
        self.last = list(self.old)[-1]
        self.groups: dict[tuple[Part, ...], list[fx.Node]] = {}

    def of(self, quantizes: Sequence[fx.Node]) -> list[fx.Node]:
        group = tuple(map(self._part, quantizes))
        if group not in self.groups:
            data, scale = value(quantizes[0])
            rows = sum(part.size[0] for part in group)
            is_rowwise = group[0].rowwise or len(group) > 1
            shape = scale_shape((rows, group[0].size[1]), is_rowwise, group[0].format)
            with aot.detect_fake_mode([data]):  # type: ignore[union-attr]
                self.groups[group] = [
                    self._add("weight", data.new_empty(rows, data.size(1))),
                    self._add("scale", scale.new_empty(shape)),
                ]
        return self.groups[group]

    def stack(self, node: fx.Node) -> list[fx.Node]:
        whole = self._part(node)
        one = whole._replace(size=whole.size[1:], stride=whole.stride[1:])
        offsets = (whole.offset + index * whole.stride[0] for index in range(whole.size[0]))
        group = tuple(one._replace(offset=offset) for offset in offsets)
        if group not in self.groups:
            self.groups[group] = list(map(self._add, ("weight", "scale"), value(node)))
        return self.groups[group]

    def table(self, pack: fx.Node) -> fx.Node:
        given = aot.named_arguments(pack)
        dtype = value(given["weight"]).dtype
        group = (
            Part(*self._view(given), dtype, torch.uint8, True, False, row_format=given["format"]),
        )
        if group not in self.groups:
            self.groups[group] = [self._add("table", value(pack))]
        return self.groups[group][0]

    def _part(self, node: fx.Node) -> Part:
        given = aot.named_arguments(node)
        arithmetic = (given[name] for name in ("read_as", "dtype", "rowwise", "power_of_two"))
        format = Format.parse(given.get("format"))
        return Part(*self._view(given), *arithmetic, format)  # type: ignore[call-arg]

    def _view(self, given: dict[str, Any]) -> tuple[int, tuple[int, ...], tuple[int, ...], int]:
        size, stride = tuple(given["size"]), tuple(given["stride"])
        return self.old[given["weight"]], size, stride, given["offset"]

    def _add(self, name: str, example: torch.Tensor) -> fx.Node:
        with self.graph.inserting_after(self.last):
            self.last = self.graph.placeholder(f"fp8_{name}_{len(self.groups)}")
        self.last.meta["val"] = example
        return self.last


def _kind(matmul: fx.Node) -> Hashable | None:
    weight = argument(matmul, "right")
    return value(weight).dtype if cached_weight(weight) and has_aligned_rows(matmul) else None


def _merge(group: Sequence[fx.Node], inputs: _NewInputs) -> None:
    quantizes: list[Any] = [cached_weight(argument(node, "right")) for node in group]
    if len(set(quantizes)) < len(quantizes):
        return
    data, scale = inputs.of(quantizes)
    if all(map(may_be_a_slice, group)):
        run_as_one(group, data, scale)
        return
    # Copies of the slices would cost more than one matmul saves. The buffer is still shared, so
    # that another graph with these weights finds it.
    height = block_height(group[0])
    for node, start, stop in spans(group):
        with node.graph.inserting_before(node):
            own = rows_of(node, data, start, stop)
            own_scale = rows_of(node, scale, start // height, stop // height)
        node.args = arguments(node, right=own, right_scale=own_scale)
