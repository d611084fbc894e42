"""Have the kernels around experts work out the matrices that they read, after partitioning.

quantize_groups(x[rows])           ->  gather_groups(quantize(x), rows)
quantize_groups(f(x[rows]))        ->  quantize_produced(x, rows, f)
f(x[rows]).view(-1, k, n).sum(1)   ->  sum_runs(x, rows, f, k)
f(x[rows]).sum(-1)                 ->  sum_columns(x, rows, f)

The sums are those of routing: of each token's results, and for each routing weight's gradient.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from fp8_compile.compat import aot, inductor
from fp8_compile.config import devices
from fp8_compile.config.selection import DTYPES
from fp8_compile.ops import experts as expert_ops
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops.experts_producer import Producer
from fp8_compile.ops.fused_quantize import Step
from fp8_compile.passes.experts.producers import Produced, trace
from fp8_compile.passes.experts.routing import as_gather
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.nodes import (
    argument,
    arguments,
    chain,
    emit,
    is_always,
    is_view,
    operands,
    origin,
    results,
    size,
    unpack,
    value,
)
from fp8_compile.passes.graph.pointwise_chain import is_pointwise, is_written

aten = torch.ops.aten

# A kernel's source repeats its loads for each row of a run.
_LONGEST_RUN = 16
# How far a product is looked for, above a sum.
_MOST_NODES = 32
# With fewer, a served model is better off with Inductor's kernels, which need fewer launches.
_FEWEST_SERVED_ROWS = 1024
_GATHER = Producer([0], [], [0])
_MASKED_GATHER = Producer([0, -1], [Step("where", "float32", [1, 0.0, 0])], [2])


def fuse_producers(graph: fx.Graph, context: Context) -> int:
    def find(target: aot.OpOverload) -> list[fx.Node]:
        return graph.find_nodes(op="call_function", target=target)

    products = find(expert_ops.grouped_mm) + find(expert_ops.grouped_sum_mm)
    if products:
        _write_plain_operands(graph)
    if not any(devices.facts(value(node).device).native for node in products):
        return 0
    rows = (aot.size_hint(math.prod(value(node).shape[:-1])) for node in products)
    is_short = all(count is not None and count < _FEWEST_SERVED_ROWS for count in rows)
    quantizes = find(expert_ops.quantize_groups)
    fusions: list[tuple[fx.Node, Callable[[fx.Node], bool]]] = [
        (node, _fuse_blocks) for node in quantizes if argument(node, "block")
    ]
    if not (context.is_served and is_short):
        fuse_quantize = partial(_fuse_quantize, is_served=context.is_served)
        fusions += [(node, fuse_quantize) for node in quantizes if not argument(node, "block")]
        fusions += [(node, _fuse_sum) for node in find(aten.sum.dim_IntList)]
    count = 0
    for node, fuse in sorted(fusions, key=operator.itemgetter(0)):
        if node.users and devices.facts(value(argument(node, 0)).device).native:
            count += fuse(node)
    graph.eliminate_dead_code()
    return count


def _write_plain_operands(graph: fx.Graph) -> None:
    """Have the operands of a grouped matmul that stays in high precision keep their strides.

    Inductor would write a transposed one row by row, with a stride that the matmul may refuse.
    """
    for matmul in graph.find_nodes(op="call_function", target=aot.GROUPED_MM):
        for operand in operands(matmul):
            if not is_written(base := next(x for x in chain(operand) if not is_view(x))):
                inductor.write_out(base)


def _fuse_quantize(node: fx.Node, is_served: bool) -> bool:
    x, *rest = aot.named_arguments(node).values()
    groups = value(x).size(0) if value(x).dim() == 3 else 0
    if not isinstance(groups, int) or not results(node):
        return False
    # A weight has a kernel that reads it once.
    if origin(x).op == "placeholder":
        return False
    with node.graph.inserting_before(node):
        if (produced := trace(node, x, may_split=True)) is None:
            return False
        if _can_quantize_first(node, produced):
            _quantize_first(node, produced)
            return True
        # Inductor quantizes by rows with no plan, in the kernel that produces them.
        if is_served and not argument(node, "tensorwise"):
            return False
        new = emit(node, expert_ops.quantize_produced, *produced.arguments, groups, *rest)
        node.replace_all_uses_with(new)
    return True


def _fuse_blocks(node: fx.Node) -> bool:
    """Blocks that lie within rows need no plan, so all rows are quantized as one group."""
    given, read = aot.named_arguments(node), results(node)
    is_plain = set(read) == {0, 1} and given["block"][0] == 1 and not given["plain_factor"]
    if not (is_plain and given["tiles"]):
        return False
    with node.graph.inserting_before(node):
        if (produced := trace(node, given["x"])) is None:
            return False
        settings = arguments(node, tiles=None, starts=None, transposed_factor=None)[1:]
        new = emit(node, expert_ops.quantize_produced, *produced.arguments, 1, *settings)
        data, scale, *_ = unpack(new)
        read[0].replace_all_uses_with(emit(node, aten.select.int, data, 0, 0))
        read[1].replace_all_uses_with(scale)
    return True


def _can_quantize_first(node: fx.Node, produced: Produced) -> bool:
    """Whether only rows get scales, and they are repeats of a shorter matrix's, or else zeros."""
    given, read, inputs = aot.named_arguments(node), results(node), produced.inputs
    unused = ("amax", "tensorwise", "plain_factor", "transposed_factor")
    by_rows = given["unscaled"] == "transposed" or (not given["unscaled"] and max(read) < 2)
    if not by_rows or 4 in read or given["tiles"] is None or any(given[x] for x in unused):
        return False
    # As text, since the constant 0.0 equals the position 0.
    producer, mask = produced.producer.text(), value(inputs[-1])
    is_by_rows = mask.dtype == torch.bool and is_always(mask.size(1) == 1)
    is_masked = producer == _MASKED_GATHER.text() and is_by_rows
    is_shorter = not is_always(value(inputs[0]).size(0) >= value(given["x"]).size(0))
    return (producer == _GATHER.text() or is_masked) and is_shorter


def _quantize_first(node: fx.Node, produced: Produced) -> None:
    op = partial(emit, node)
    (tokens, *masks), (picks,), given = produced.inputs, produced.picks, aot.named_arguments(node)
    (amax,) = unpack(op(linear_ops.amax, tokens, ["rows"]))
    arithmetic = given["dtype"], given["power_of_two"]
    data, scale = unpack(op(linear_ops.quantize, tokens, amax, *arithmetic, False))
    scale = op(aten.index.Tensor, op(aten.reshape.default, scale, [-1]), [picks])
    for mask in (op(aten.reshape.default, x, [-1]) for x in masks):
        # Zeros have the smallest scale that there is.
        scale = op(aten.where.self, mask, _full(node, [], torch.finfo(torch.float32).tiny), scale)
        picks = op(aten.where.self, mask, _full(node, [], -1, value(picks).dtype), picks)
    plan, columns = (given["tiles"], given["starts"]), value(tokens).size(1)
    plain, transposed = unpack(op(expert_ops.gather_groups, data, picks, *plan, columns))
    ones = _full(node, [size(node, op(aten.slice.Tensor, plan[1], 0, 1), 0), columns], 1.0)
    copies = plain, op(aten.unsqueeze.default, scale, 0), transposed, ones
    for index, result in results(node).items():
        result.replace_all_uses_with(copies[index])


def _full(
    beside: fx.Node, sizes: list[Any], fill: float, dtype: torch.dtype = torch.float32
) -> fx.Node:
    like = value(beside)[0]
    with aot.detect_fake_mode([like]):  # type: ignore[union-attr]
        return emit(beside, aten.full.default, sizes, fill, dtype=dtype, device=like.device)


def _fuse_sum(node: fx.Node) -> bool:
    x, dims, result = argument(node, "self"), argument(node, "dim"), value(node)
    shape = value(x).shape
    if len(shape) < 2 or len(dims or ()) != 1 or not result.is_contiguous():
        return False
    if result.dtype != value(x).dtype or result.dtype not in DTYPES:
        return False
    after = len(shape) - 1 - dims[0] % len(shape)
    is_run = after == 1 and isinstance(shape[-2], int) and 1 < shape[-2] <= _LONGEST_RUN
    if not (is_run or after == 0) or not _follows_a_product(x):
        return False
    # A routing weight's gradient that is then put in the tokens' order is worked out in that order,
    # in which neighbours read the same token's gradient.
    old, rows = (node, None) if is_run else _reordered(node)
    sizes = [length if isinstance(length, int) else -1 for length in value(old).shape]
    if sizes.count(-1) > 1:
        return False
    with node.graph.inserting_before(old):
        produced = trace(old, x, rows)
        if produced is None or not produced.picks:
            return False
        if is_run:
            new = emit(node, expert_ops.sum_runs, *produced.arguments, shape[-2], result.dtype)
        else:
            new = emit(node, expert_ops.sum_columns, *produced.arguments, result.dtype)
        old.replace_all_uses_with(emit(node, aten.view.default, new, sizes))
    return True


def _reordered(total: fx.Node) -> tuple[fx.Node, fx.Node | None]:
    """The gather that alone reads some sums and its rows, or else the sums and None."""
    node = total
    while len(node.users) == 1 and (node is total or is_view(node)):
        (node,) = node.users
    gather = as_gather(node)
    if gather is None or origin(gather.source) is not total or value(total).dim() > 2:
        return total, None
    source, count = value(gather.source), value(total).size(0)
    is_all = source.dim() == 1 and is_always(source.size(0) == count) and source.stride(0) == 1
    is_all = is_all and is_always(value(node).size(0) == count)
    return (node, gather.picks) if is_all else (total, None)


def _follows_a_product(matrix: fx.Node) -> bool:
    """Whether a few cheap ops make it from the result of experts, which may be an input."""
    found = [matrix]
    for node in found:
        if node.meta.get("original_aten") in (expert_ops.grouped_mm, aot.GROUPED_MM):
            return True
        if len(found) < _MOST_NODES and (is_view(node) or is_pointwise(node) or as_gather(node)):
            found += [x for x in node.all_input_nodes if x not in found]
    return False
