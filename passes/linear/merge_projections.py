"""Run quantized projections of one input as one matmul, where their bytes lie together.

scaled_mm(x, q), scaled_mm(x, k) -> slices of scaled_mm(x, stacked([q, k]))
"""

from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import fx

from fp8_compile.compat import aot
from fp8_compile.config import devices
from fp8_compile.ops.stacked import stacked
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.nodes import argument, emit, is_always, value
from fp8_compile.passes.graph.shared_input import (
    has_aligned_rows,
    may_be_a_slice,
    run_as_one,
    sharing_an_input,
)

aten = torch.ops.aten


def merge_projections(graph: fx.Graph, context: Context) -> int:
    def rows(matmul: fx.Node) -> tuple[int, int, int] | None:
        data = argument(matmul, "right")
        index = aot.input_index(data) if aot.input_part(data) == "qdata" else None
        return context.inputs.weights[index].place if index in context.inputs.weights else None

    def kind(matmul: fx.Node) -> Hashable | None:
        place = rows(matmul)
        is_able = place and argument(matmul, "left_scale") and has_aligned_rows(matmul)
        return place[0] if place and is_able and may_be_a_slice(matmul) else None

    count = 0
    for group in list(sharing_an_input(graph, kind)) if context.is_inference else ():
        for run in _neighbours({place: x for x in group if (place := rows(x))}):
            if len(run) > 1 and not _has_few_tokens(run):
                with graph.inserting_before(first := min(run)):
                    data = emit(first, stacked, [argument(node, "right") for node in run])
                    scale = emit(first, aten.cat.default, [_scales(x) for x in run])
                run_as_one(run, data, scale)
                count += len(run)
    return count


def _neighbours(matmuls: dict[tuple[int, int, int], fx.Node]) -> Iterator[list[fx.Node]]:
    """The runs of matmuls whose weights follow one another, in that order."""
    run, end = list[fx.Node](), None
    for (_, start, stop), matmul in sorted(matmuls.items()):
        if start != end:
            yield run
            run = []
        run.append(matmul)
        end = stop
    yield run


def _has_few_tokens(run: Sequence[fx.Node]) -> bool:
    """Whether our own kernel takes them, which reads separate weights in one launch anyway."""
    facts, width = devices.facts(value(run[0]).device), sum(value(x).size(1) for x in run)
    most = facts.own_tokens(False, width, bool(argument(run[0], "format")))
    return is_always(value(run[0]).size(0) <= most)


def _scales(matmul: fx.Node) -> fx.Node:
    """A tensorwise scale is repeated for each of the weight's rows."""
    scale = argument(matmul, "right_scale")
    if value(scale).dim() == 2:
        return scale
    return emit(matmul, aten.expand.default, scale, [value(matmul).size(1), 1])
