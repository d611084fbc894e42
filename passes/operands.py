"""Quantized copies of matmul operands, each made once however many matmuls read it."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8_compile import devices, ops
from fp8_compile.passes.nodes import (
    CAST,
    argument,
    chain,
    emit,
    evaluate,
    matrix_key,
    unpack,
    value,
)
from fp8_compile.recipes import Operand

aten = torch.ops.aten


@dataclass
class _Source:
    """A matrix with contiguous rows, and what has been made of it."""

    matrix: fx.Node
    is_weight: bool
    # The first matmul to read it, whose checkpointing the copies follow.
    reader: fx.Node
    amax: fx.Node | None = None
    amaxes: dict[str, fx.Node] = field(default_factory=dict)
    copies: dict[Hashable, list[fx.Node]] = field(default_factory=dict)


class Quantizer:
    """Inserts `amax` and `quantize` nodes. Matmuls must come to it in the graph's order.

    A matrix gets one `amax` node for all its scales, so that forward takes them in one read and
    backward is left with only a cast. It gets one `quantize` node per FP8 copy, so that the
    partitioner can save or recompute each copy on its own.
    """

    def __init__(self) -> None:
        self._sources: dict[Hashable, _Source] = {}

    def quantize(
        self, matmul: fx.Node, lines: fx.Node, operand: Operand, is_weight: bool
    ) -> list[fx.Node]:
        """`data` and `scale` of a matrix whose rows run along the contraction dimension."""
        key, transposed = matrix_key(lines)
        if key not in self._sources:
            matrix = transpose(matmul, lines) if transposed else lines
            self._sources[key] = _Source(
                _uncast(matrix) if is_weight else matrix, is_weight, matmul
            )
        source = self._sources[key]
        if (operand, transposed) not in source.copies:
            source.copies[operand, transposed] = _copy(source, operand, transposed)
        return source.copies[operand, transposed]


def transpose(beside: fx.Node, matrix: fx.Node) -> fx.Node:
    if matrix.target is aten.permute.default and list(argument(matrix, 1)) == [1, 0]:
        return argument(matrix, 0)
    return follow_checkpoint(emit(beside, aten.permute.default, matrix, [1, 0]), beside)


def follow_checkpoint(node: fx.Node, matmul: fx.Node) -> fx.Node:
    """Recompute `node` if `matmul` is checkpointed, even under a policy that saves matmuls."""
    if "recompute" in matmul.meta:
        node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
        if "ac_graph_id" in matmul.meta:
            node.meta["ac_graph_id"] = matmul.meta["ac_graph_id"]
    return node


def never_save(*nodes: fx.Node) -> None:
    for node in nodes:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        # With it, a weight that two checkpointed blocks share would be saved between them.
        node.meta.pop("ac_graph_id", None)


def never_save_copies_of(weight: fx.Node) -> None:
    never_save(*list(chain(weight))[:-1])


def _uncast(weight: fx.Node) -> fx.Node:
    """The float32 weight under autocast's bfloat16 copy, which then need not be written.

    A cast to float16 stays, since it may overflow and that must show.
    """
    if weight.target is CAST and value(weight).dtype == torch.bfloat16:
        original = argument(weight, 0)
        if value(original).dtype == torch.float32:
            return original
    return weight


def _copy(source: _Source, operand: Operand, transposed: bool) -> list[fx.Node]:
    along = "columns" if transposed else "rows"
    amax = _amax(source, "tensor" if operand.granularity == "tensorwise" else along)
    dtype = devices.facts(value(source.matrix).device).dtype(operand.dtype)
    # Beside the amax, so that the matrix can be freed early wherever the copy ends up.
    with amax.graph.inserting_before(amax.next):
        arguments = source.matrix, amax, dtype, operand.power_of_two, transposed
        node = emit(source.reader, ops.quantize, *arguments)
        data_and_scale = unpack(node)
    if source.is_weight:
        never_save(node, *data_and_scale)
        never_save_copies_of(source.matrix)
    else:
        for part in (node, *data_and_scale):
            follow_checkpoint(part, source.reader)
    return data_and_scale


def _amax(source: _Source, extent: str) -> fx.Node:
    if extent in source.amaxes:
        return source.amaxes[extent]
    extents = [*source.amaxes, extent]
    if source.amax is None:
        source.amax = emit(source.reader, ops.amax, source.matrix, extents)
    else:
        source.amax.update_arg(1, extents)
        evaluate(source.amax)
    with source.amax.graph.inserting_after(source.amax):
        amax = emit(source.amax, operator.getitem, source.amax, len(extents) - 1)
    # A weight's amax is always saved: it is small, and spares backward a read of the weight.
    if not source.is_weight:
        follow_checkpoint(source.amax, source.reader)
        follow_checkpoint(amax, source.reader)
    source.amaxes[extent] = amax
    return amax
