"""Quantized copies of matmul operands, each made once however many matmuls read it."""

import math
import operator
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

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
    is_derivative,
    matrix_key,
    never_save,
    origin,
    rows_of,
    unpack,
    value,
)
from fp8_compile.passes.producers import is_written, steps_from_saved
from fp8_compile.passes.weights import Stored, View, as_view
from fp8_compile.recipes import Operand, block_of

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
    copies: dict[tuple[Operand, bool], list[fx.Node]] = field(default_factory=dict)


class Quantizer:
    """Inserts `amax` and `quantize` nodes. Matmuls must come to it in the graph's order.

    A matrix gets one `amax` node for all its scales, so that forward takes them in one read and
    backward is left with only a cast. It gets one `quantize` node per FP8 copy, so that the
    partitioner can save or recompute each copy on its own.

    A view of one of the `cached` inputs gets a `quantize_weight` node instead, for `hoist` to take.
    The `steady` inputs are the same in backward as in forward.
    """

    def __init__(self, cached: set[fx.Node], steady: set[fx.Node]) -> None:
        self._cached, self._steady = cached, steady
        self._sources: dict[Hashable, _Source] = {}
        self._made: dict[Hashable, list[fx.Node]] = {}

    def quantize_input(
        self, matmul: fx.Node, lines: fx.Node, operand: Operand, stored: Stored
    ) -> list[fx.Node]:
        """`quantize`, within the static scale or the bound that a checkpoint may give."""
        if stored.input_scale is None and stored.scheme.input_bound is None:
            return self.quantize(matmul, lines, operand, is_weight=False)
        key = matrix_key(lines), operand, stored.input_scale, stored.scheme.input_bound
        if key not in self._made:
            self._made[key] = _clipped_copy(matmul, lines, operand, stored)
        return self._made[key]

    def quantize(
        self, matmul: fx.Node, lines: fx.Node, operand: Operand, is_weight: bool
    ) -> list[fx.Node]:
        """`data` and `scale` of a matrix whose rows run along the contraction dimension."""
        view = as_view(lines) if is_weight else None
        if view is not None and view.base in self._cached:
            made = view, value(lines).dtype, operand
            if made not in self._made:
                self._made[made] = _kept_copy(matmul, *made)
            return self._made[made]
        key, transposed = matrix_key(lines)
        if key not in self._sources:
            matrix = transpose(matmul, lines) if transposed else lines
            self._sources[key] = _Source(uncast(matrix) if is_weight else matrix, is_weight, matmul)
        source = self._sources[key]
        if (operand, transposed) not in source.copies:
            source.copies[operand, transposed] = _copy(source, operand, transposed, self._steady)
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


def never_save_copies_of(weight: fx.Node) -> None:
    """Unless the graph computes it: backward might too, from a buffer that has since changed."""
    *copies, first = chain(weight)
    if is_written(first) or first.meta.get("recompute") is CheckpointPolicy.MUST_RECOMPUTE:
        never_save(*copies)


def stored_copy(matmul: fx.Node, stored: Stored) -> list[fx.Node]:
    """`data` and `scale` of the rows of a stored weight that a matmul reads."""
    assert stored.rows is not None
    start, stop = stored.rows.start, stored.rows.stop
    height = stored.scheme.block[0] if stored.scheme.block else 1
    scale = stored.scale
    if value(scale).dim() == 2:
        scale = rows_of(matmul, scale, start // height, -(-stop // height))
    return [rows_of(matmul, stored.data, start, stop), scale]


def _kept_copy(
    matmul: fx.Node, view: View, read_as: torch.dtype, operand: Operand
) -> list[fx.Node]:
    weight = value(view.base)
    if (weight.dtype, read_as) == (torch.float32, torch.bfloat16):
        read_as = weight.dtype  # As in `uncast`.
    dtype = devices.facts(weight.device).dtype(operand.dtype)
    is_rowwise = operand.granularity == "rowwise"
    arithmetic = (
        read_as,
        dtype,
        is_rowwise,
        operand.power_of_two,
        *filter(None, [block_of(operand)]),
    )
    node = emit(matmul, ops.quantize_weight, *view, *arithmetic)
    data_and_scale = unpack(node)
    never_save(node, *data_and_scale)
    return data_and_scale


def _clipped_copy(
    matmul: fx.Node, lines: fx.Node, operand: Operand, stored: Stored
) -> list[fx.Node]:
    def op(target: Callable[..., Any], *args: Any) -> fx.Node:
        return follow_checkpoint(emit(matmul, target, *args), matmul)

    x = lines if value(lines).dtype == torch.float32 else op(CAST, lines, torch.float32)
    if stored.input_scale is not None:
        # A checkpoint's scale is for e4m3fn, whatever the device's own type.
        amax = op(aten.mul.Tensor, stored.input_scale, torch.finfo(torch.float8_e4m3fn).max)
        clipped = op(
            aten.maximum.default, op(aten.minimum.default, x, amax), op(aten.neg.default, amax)
        )
    else:
        bound: Any = stored.scheme.input_bound
        clipped = op(aten.clamp_max.default, op(aten.clamp_min.default, x, -bound), bound)
    # An infinity must not be clipped out of sight, and x - x is NaN there.
    is_infinite = op(aten.eq.Scalar, op(aten.abs.default, x), math.inf)
    clipped = op(aten.where.self, is_infinite, op(aten.sub.Tensor, x, x), clipped)
    if stored.input_scale is None:
        extent = "rows" if operand.granularity == "rowwise" else "tensor"
        amax = op(operator.getitem, op(ops.amax, clipped, [extent]), 0)
    dtype = devices.facts(value(x).device).dtype(operand.dtype)
    is_rounded = operand.power_of_two and stored.input_scale is None
    node = op(ops.quantize, clipped, amax, dtype, is_rounded, False)
    return [follow_checkpoint(part, matmul) for part in unpack(node)]


def uncast(weight: fx.Node) -> fx.Node:
    """The float32 weight under autocast's bfloat16 copy, which then need not be written.

    A cast to float16 stays, since it may overflow and that must show.
    """
    if weight.target is CAST and value(weight).dtype == torch.bfloat16:
        original = argument(weight, 0)
        if value(original).dtype == torch.float32:
            return original
    return weight


def _copy(
    source: _Source, operand: Operand, transposed: bool, steady: set[fx.Node]
) -> list[fx.Node]:
    dtype = devices.facts(value(source.matrix).device).dtype(operand.dtype)
    arguments = dtype, operand.power_of_two, transposed
    # Beside the other work on the matrix, so that it can be freed early wherever the copy ends up.
    if block := block_of(operand):
        others = [scale for _, scale in source.copies.values()]
        with source.matrix.graph.inserting_before(others[-1].next) if others else nullcontext():
            node = emit(source.reader, ops.quantize_blocks, source.matrix, list(block), *arguments)
            data_and_scale = unpack(node)
    else:
        along = "columns" if transposed else "rows"
        amax = _amax(source, "tensor" if operand.granularity == "tensorwise" else along)
        with amax.graph.inserting_before(amax.next):
            node = emit(source.reader, ops.quantize, source.matrix, amax, *arguments)
            data_and_scale = unpack(node)
    if source.is_weight:
        never_save(node, *data_and_scale)
        never_save_copies_of(source.matrix)
    elif transposed and (steps := _steps_to_recompute(source, operand, steady)):
        never_save(node, *data_and_scale, *steps)
    else:
        for part in (node, *data_and_scale):
            follow_checkpoint(part, source.reader)
    return data_and_scale


def _steps_to_recompute(source: _Source, operand: Operand, steady: set[fx.Node]) -> list[fx.Node]:
    """What backward is to run again for a transposed copy, so that forward need not save one.

    Forward then takes one read for its amax and its plain copy, which pays for backward's read.
    Blocks take one read anyway, and gain only where a gradient's kernel has the same inputs.
    """
    has_plain_copy = any(not transposed for _, transposed in source.copies)
    if is_derivative(source.reader) or "recompute" in source.reader.meta or not has_plain_copy:
        return []
    return steps_from_saved(source.matrix, may_broadcast=not block_of(operand), steady=steady)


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
    elif origin(source.matrix).target is ops.dequantize_weight:
        # Forward would have to dequantize the weight for nothing else.
        never_save(source.amax, amax)
    source.amaxes[extent] = amax
    return amax
