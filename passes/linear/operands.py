"""Quantized copies of matmul operands, each made once however many matmuls read it.

Backward sums over the rows of the input and of the weight, where forward had a scale for each row.
Those scales move onto the gradient, as its `factor`, and the bytes stay forward's:

    grad.T @ (data * scale) = (grad * scale).T @ data

A row that adds nothing to the sum, because it or its gradient is zero, then spoils no other row.
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fp8_compile.compat import aot
from fp8_compile.config import devices
from fp8_compile.config.recipes import Operand, block_of
from fp8_compile.config.weight_format import format_of
from fp8_compile.ops import linear as linear_ops
from fp8_compile.passes.graph.nodes import (
    CAST,
    REPEATED,
    argument,
    emit,
    evaluate,
    is_derivative,
    matrix_key,
    origin,
    rows_of,
    unpack,
    unpadded,
    value,
)
from fp8_compile.passes.graph.pointwise_chain import steps_from_saved
from fp8_compile.passes.graph.recompute import (
    follow_checkpoint,
    is_recomputed,
    is_saved,
    never_save,
    never_save_copies_of,
    snapshot_parameters,
)
from fp8_compile.passes.graph.token_sizes import token_sizes
from fp8_compile.passes.graph.weight_views import Stored, View, as_view

aten = torch.ops.aten

# In the `meta` of the `cat` that holds the weights of merged linears.
JOINED = "fp8_joined_weights"


@dataclass
class _Source:
    """A matrix with contiguous rows, and what has been made of it."""

    matrix: fx.Node
    is_weight: bool
    # The first matmul to read it, whose checkpointing the copies follow.
    reader: fx.Node
    amax: fx.Node | None = None
    # By extent and factor.
    amaxes: dict[tuple[str, fx.Node | None], fx.Node] = field(default_factory=dict)
    # By operand, whether it is transposed, and factor.
    copies: dict[tuple[Operand, bool, fx.Node | None], list[fx.Node]] = field(default_factory=dict)


class Quantizer:
    """Inserts `amax` and `quantize` nodes. Matmuls must come to it in the graph's order.

    A matrix gets one `amax` node for all its scales, so that forward takes them in one read and
    backward is left with only a cast. It gets one `quantize` node per FP8 copy, so that the
    partitioner can save or recompute each copy on its own.

    A view of one of the `cached` inputs gets a `quantize_weight` node instead, which
    `hoist_weights` makes an input.
    The `steady` inputs are the trained parameters. With `snapshots`, an optimizer may change them
    before backward.
    """

    def __init__(self, cached: set[fx.Node], steady: set[fx.Node], snapshots: bool) -> None:
        self._cached, self._steady, self._snapshots = cached, steady, snapshots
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
        self,
        matmul: fx.Node,
        lines: fx.Node,
        operand: Operand,
        is_weight: bool,
        factor: fx.Node | None = None,
    ) -> list[fx.Node]:
        """`data` and `scale` of a matrix whose rows run along the contraction dimension."""
        if view := self._cached_view(lines, is_weight):
            made = view, value(lines).dtype, operand
            if made not in self._made:
                self._made[made] = _cached_copy(matmul, *made)
            return self._made[made]
        source, transposed = self._source(matmul, lines, is_weight)
        key = operand, transposed, factor
        if key not in source.copies:
            copy = source.copies[key] = _copy(source, *key)
            if not source.is_weight:
                may_recompute = transposed and not is_weight
                self._plan_saving(source, copy, may_recompute)
        copy = source.copies[key]
        # Backward reads the scales of forward's copy by rows, so that one is left free to be saved.
        is_read_by_backward = is_derivative(matmul) or "recompute" in matmul.meta
        if source.is_weight and (is_read_by_backward or operand.granularity != "rowwise"):
            never_save(argument(copy[0], 0), *copy)
            never_save_copies_of(source.matrix)
        return copy

    def quantize_without_scales(
        self, matmul: fx.Node, lines: fx.Node, operand: Operand, is_weight: bool
    ) -> tuple[list[fx.Node], fx.Node]:
        """(`data` and `scale` of `lines` with each term's size taken out, those sizes).

        `lines` is the transpose of what forward read. The other operand takes the sizes.
        """
        key = matrix_key(lines), operand, is_weight
        if key not in self._made:
            rows = transpose(matmul, lines)
            if block_of(operand):
                self._made[key] = self._blocks_without_scales(matmul, lines, rows, operand)
            elif is_weight:
                self._made[key] = self._weight_without_scales(matmul, rows, operand)
            else:
                self._made[key] = self._input_without_scales(matmul, rows, operand)
        *copy, factor = self._made[key]
        return copy, factor

    def _input_without_scales(
        self, matmul: fx.Node, rows: fx.Node, operand: Operand
    ) -> list[fx.Node]:
        _, scale = self.quantize(matmul, rows, operand, is_weight=False)
        argument(scale, 0).meta[REPEATED] = True
        source, transposed = self._source(matmul, rows, is_weight=False)
        with scale.graph.inserting_before(scale.next):
            matrix = transpose(source.reader, source.matrix) if transposed else source.matrix
            copy = _transposed_copy(source.reader, matrix, scale, operand)
        self._plan_saving(source, copy, may_recompute=not transposed)
        return [*copy, scale]

    def _weight_without_scales(
        self, matmul: fx.Node, rows: fx.Node, operand: Operand
    ) -> list[fx.Node]:
        """From forward's bytes where backward has them, and else from the weight and its scales."""

        def joined(parts: Sequence[fx.Node]) -> fx.Node:
            if len(parts) == 1:
                return parts[0]
            never_save(whole := emit(matmul, aten.cat.default, list(parts), 0))
            return whole

        parts = siblings_of(rows)
        copies = [self._forward_copy(matmul, part, operand) for part in parts]
        factor = joined([scale for _, scale in copies])
        has_bytes = (
            is_saved(part) or is_recomputed(data)
            for part, (data, _) in zip(parts, copies, strict=True)
        )
        if any(has_bytes):
            pairs = zip(copies, parts, strict=True)
            matrix = joined([unpadded(matmul, data, part) for (data, _), part in pairs])
            copy = _transposed_copy(matmul, matrix, None, operand)
        else:
            weights = [self._uncast_rows(matmul, part) for part in parts]
            if len({value(x).dtype for x in weights}) > 1:
                weights = [emit(matmul, CAST, x, torch.float32) for x in weights]
            for weight in weights:
                never_save_copies_of(weight)
            copy = _transposed_copy(matmul, joined(weights), factor, operand)
        never_save(argument(copy[0], 0), *copy)
        return [*copy, factor]

    def _forward_copy(self, matmul: fx.Node, weight: fx.Node, operand: Operand) -> list[fx.Node]:
        """The copy by rows that forward made, or else a new one for backward."""
        if not self._cached_view(weight, True):
            source, transposed = self._source(matmul, weight, True)
            if copy := source.copies.get((operand, transposed, None)):
                return copy
        return self.quantize(matmul, weight, operand, is_weight=True)

    def _uncast_rows(self, matmul: fx.Node, weight: fx.Node) -> fx.Node:
        source, transposed = self._source(matmul, weight, True)
        return transpose(matmul, source.matrix) if transposed else source.matrix

    def _blocks_without_scales(
        self, matmul: fx.Node, lines: fx.Node, rows: fx.Node, operand: Operand
    ) -> list[fx.Node]:
        """A token's size is the largest scale of its blocks."""
        _, scales = self.quantize(matmul, rows, operand, is_weight=False)
        reader = self._source(matmul, rows, is_weight=False)[0].reader
        with scales.graph.inserting_before(scales.next):
            factor, inverse = token_sizes(reader, scales, 1)
        return [*self.quantize(matmul, lines, operand, False, inverse), factor]

    def _cached_view(self, lines: fx.Node, is_weight: bool) -> View | None:
        view = as_view(lines) if is_weight else None
        return view if view is not None and view.base in self._cached else None

    def _source(self, matmul: fx.Node, lines: fx.Node, is_weight: bool) -> tuple[_Source, bool]:
        """The source of `lines`, and whether they are its transpose."""
        key, transposed = matrix_key(lines)
        if (key, is_weight) not in self._sources:
            matrix = transpose(matmul, lines) if transposed else lines
            # The copies of a weight that is saved are treated as those of an activation.
            is_remade = is_weight and not any(map(is_saved, siblings_of(lines)))
            matrix = _as_weight(matrix, is_remade) if is_weight else matrix
            self._sources[key, is_weight] = _Source(matrix, is_remade, matmul)
        return self._sources[key, is_weight], transposed

    def _plan_saving(self, source: _Source, copy: Sequence[fx.Node], may_recompute: bool) -> None:
        """Have backward make an activation's transposed copy, where it can do so from what it reads
        anyway. Forward then need not save one.
        """
        nodes, reader = (argument(copy[0], 0), *copy), source.reader
        has_plain_copy = any(not transposed for _, transposed, _ in source.copies)
        is_plain_forward = not is_derivative(reader) and "recompute" not in reader.meta
        may_recompute &= has_plain_copy and is_plain_forward
        if may_recompute and (steps := steps_from_saved(source.matrix, self._steady)):
            never_save(*nodes, *steps)
            if self._snapshots:
                snapshot_parameters(steps, self._steady)
            return
        for node in nodes:
            follow_checkpoint(node, reader)


def siblings_of(weight: fx.Node) -> Sequence[fx.Node]:
    """The weights that `merge_backward` has put one below the other, or else `weight` alone."""
    return argument(whole, 0) if (whole := origin(weight)).meta.get(JOINED) else [weight]


def transpose(beside: fx.Node, matrix: fx.Node) -> fx.Node:
    if matrix.target is aten.permute.default and list(argument(matrix, "dims")) == [1, 0]:
        return argument(matrix, 0)
    return follow_checkpoint(emit(beside, aten.permute.default, matrix, [1, 0]), beside)


def stored_copy(matmul: fx.Node, stored: Stored) -> list[fx.Node]:
    """`data` and `scale` of the rows of a quantized weight that a matmul reads."""
    assert stored.rows is not None
    start, stop = stored.rows.start, stored.rows.stop
    height = stored.scheme.format.block_rows
    scale = stored.scale
    if value(scale).dim() == 2:
        scale = rows_of(matmul, scale, start // height, -(-stop // height))
    return [rows_of(matmul, stored.data, start, stop), scale]


def _cached_copy(
    matmul: fx.Node, view: View, read_as: torch.dtype, operand: Operand
) -> list[fx.Node]:
    weight = value(view.base)
    if (weight.dtype, read_as) == (torch.float32, torch.bfloat16):
        read_as = weight.dtype  # As in `uncast`.
    dtype = devices.facts(weight.device).dtype(operand.dtype)
    is_rowwise = operand.granularity == "rowwise"
    format = filter(None, [format_of(operand).text])
    arithmetic = read_as, dtype, is_rowwise, operand.power_of_two, *format
    node = emit(matmul, linear_ops.quantize_weight, *view, *arithmetic)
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
        amax = op(operator.getitem, op(linear_ops.amax, clipped, [extent]), 0)
    dtype = devices.facts(value(x).device).dtype(operand.dtype)
    is_rounded = operand.power_of_two and stored.input_scale is None
    node = op(linear_ops.quantize, clipped, amax, dtype, is_rounded, False)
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


def _as_weight(matrix: fx.Node, is_remade: bool) -> fx.Node:
    """`uncast`, also of the weights of merged linears, which backward puts together again."""
    if not matrix.meta.get(JOINED):
        return uncast(matrix)
    parts = argument(matrix, 0)
    if all(uncast(part) is not part for part in parts):
        matrix = emit(matrix, aten.cat.default, list(map(uncast, parts)), 0)
    if is_remade:
        never_save(matrix)
    return matrix


def _copy(
    source: _Source, operand: Operand, transposed: bool, factor: fx.Node | None
) -> list[fx.Node]:
    dtype = devices.facts(value(source.matrix).device).dtype(operand.dtype)
    arguments = dtype, operand.power_of_two, transposed, *filter(None, [factor])
    graph = source.matrix.graph
    # Beside the other work on the matrix, so that it can be freed early wherever the copy ends up.
    if block_of(operand):
        others = [scale for _, scale in source.copies.values()]
        last = max([*others, *filter(None, [factor])]) if others else None
        with graph.inserting_before(last.next) if last else nullcontext():
            given = source.matrix, format_of(operand).text, *arguments
            return unpack(emit(source.reader, linear_ops.quantize_blocks, *given))
    along = "columns" if transposed else "rows"
    amax = _amax(source, "tensor" if operand.granularity == "tensorwise" else along, factor)
    with graph.inserting_before(amax.next):
        return unpack(emit(source.reader, linear_ops.quantize, source.matrix, amax, *arguments))


def _transposed_copy(
    beside: fx.Node, matrix: fx.Node, scale: fx.Node | None, operand: Operand
) -> list[fx.Node]:
    dtype = devices.facts(value(matrix).device).dtype(operand.dtype)
    return unpack(
        emit(beside, linear_ops.quantize_transposed, matrix, scale, dtype, operand.power_of_two)
    )


def _amax(source: _Source, extent: str, factor: fx.Node | None) -> fx.Node:
    if (extent, factor) in source.amaxes:
        return source.amaxes[extent, factor]
    if source.amax is None or (factor is not None and factor > source.amax):
        source.amax = emit(source.reader, linear_ops.amax, source.matrix, [])
    named = aot.named_arguments(source.amax)
    extents = [*named["over"], extent]
    factors = [*(named["factors"] or [None] * len(named["over"])), factor]
    source.amax.args = source.matrix, extents, *[factors] * any(factors)
    evaluate(source.amax)
    with source.amax.graph.inserting_after(source.amax):
        amax = emit(source.amax, operator.getitem, source.amax, len(extents) - 1)
    # A weight's amax may always be saved: it is small, and spares backward a read of the weight.
    if not source.is_weight:
        follow_checkpoint(source.amax, source.reader)
        follow_checkpoint(amax, source.reader)
    elif origin(source.matrix).target is linear_ops.dequantize_weight:
        # Forward would have to dequantize the weight for nothing else.
        never_save(source.amax, amax)
    source.amaxes[extent, factor] = amax
    return amax
