"""Matmuls that read one input, such as q, k and v, and what it takes to run them as one."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import fx

from fp8_compile.compat import aot
from fp8_compile.config.weight_format import Format
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops.linear_reference import ALIGNMENT
from fp8_compile.passes.graph.nodes import (
    argument,
    arguments,
    chain,
    emit,
    evaluate,
    evaluate_views,
    is_view,
    matrix_key,
    origin,
    value,
)

aten = torch.ops.aten

# Enough for q, k and v. With no limit, every expert's result would be in memory at once.
MOST_MERGED = 3


def sharing_an_input(
    graph: fx.Graph, kind: Callable[[fx.Node], Hashable | None]
) -> Iterator[list[fx.Node]]:
    """Each scaled_mm that has a `kind`, in groups with the same kind, input and arithmetic.

    The weights and biases of a group are all defined before its first matmul.
    """
    groups: dict[Hashable, list[fx.Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=linear_ops.scaled_mm):
        if (own := kind(node)) is not None:
            alone = None if all(map(_can_move, _weight_arguments(node))) else node
            left = matrix_key(argument(node, "left")), argument(node, "left_scale")
            arithmetic = tuple(argument(node, name) for name in ("dtype", "fast_accum", "format"))
            groups[own, alone, left, str(arithmetic)].append(node)
    for group in groups.values():
        for start in range(0, len(group), MOST_MERGED):
            first, *others = group[start : start + MOST_MERGED]
            for source in (x for node in others for x in _weight_arguments(node)):
                for step in reversed(list(chain(source))):
                    if step > first:
                        first.prepend(step)
            yield [first, *others]


def _weight_arguments(matmul: fx.Node) -> list[fx.Node]:
    """Its weight, scale and bias, if they are still in the graph after `hoist_weights`."""
    given = (argument(matmul, name) for name in ("right", "right_scale", "bias"))
    return [x for x in given if x is not None and cached_weight(x) is None]


def _can_move(node: fx.Node) -> bool:
    steps = list(chain(node))
    return origin(node).op == "placeholder" and all(len(x.all_input_nodes) <= 1 for x in steps)


def cached_weight(node: fx.Node) -> fx.Node | None:
    """The `quantize_weight` that `node` is a result of."""
    source = argument(node, 0) if node.target is operator.getitem else None
    return source if source is not None and source.target is linear_ops.quantize_weight else None


def block_height(matmul: fx.Node) -> int:
    return Format.parse(argument(matmul, "format")).block_rows


def has_aligned_rows(matmul: fx.Node) -> bool:
    """Whether a next part would start at an aligned address, in one weight and in one result."""
    return value(argument(matmul, "right")).size(0) % max(ALIGNMENT, block_height(matmul)) == 0


def spans(group: Sequence[fx.Node]) -> list[tuple[fx.Node, int, int]]:
    """Each matmul, and where its columns start and stop if the results lie side by side."""
    stops = list(accumulate(value(node).size(1) for node in group))
    return list(zip(group, [0, *stops], stops, strict=False))


def run_as_one(group: Sequence[fx.Node], data: fx.Node, scale: fx.Node) -> None:
    """Replace matmuls by slices of one. Its weight has their weights one below the other."""
    with (first := min(group)).graph.inserting_before(first):
        joined = arguments(first, right=data, right_scale=scale, bias=_joined_bias(group))
        merged = emit(first, linear_ops.scaled_mm, *joined)
    for node, start, stop in spans(group):
        with node.graph.inserting_before(node):
            columns = emit(node, aten.slice.Tensor, merged, 1, start, stop)
        node.replace_all_uses_with(columns)
        node.graph.erase_node(node)
        evaluate_views(columns)


def _joined_bias(group: Sequence[fx.Node]) -> fx.Node | None:
    if all(argument(node, "bias") is None for node in group):
        return None
    like = {"dtype": value(group[0]).dtype, "device": value(group[0]).device}
    with aot.detect_fake_mode([value(group[0])]):  # type: ignore[union-attr]
        biases = [
            argument(node, "bias")
            or emit(node, aten.full.default, [value(node).size(1)], 0, **like)
            for node in group
        ]
    return emit(group[0], aten.cat.default, biases)


def may_be_a_slice(matmul: fx.Node) -> bool:
    own = value(matmul)
    with aot.detect_fake_mode([own]):  # type: ignore[union-attr]
        matmul.meta["val"] = own.new_empty(own.size(0), 2 * own.size(1))[:, : own.size(1)]
    answer = _takes_any_strides(matmul)
    matmul.meta["val"] = own
    evaluate_views(matmul)
    return answer


def _takes_any_strides(node: fx.Node) -> bool:
    """Whether all that reads `node` is still right now that its strides have changed."""
    for user in node.users:
        if is_view(user) and user.target is not aten.as_strided.default:
            try:
                evaluate(user)
            except (RuntimeError, ValueError):  # A view that these strides do not allow.
                return False
            if not _takes_any_strides(user):
                return False
        elif _depends_on_strides(user, node):
            return False
    return True


def may_take_any_strides(node: fx.Node) -> bool:
    """A forecast of `may_be_a_slice`, which tries no view."""
    return all(
        not _depends_on_strides(user, node) and (not is_view(user) or may_take_any_strides(user))
        for user in node.users
    )


def _depends_on_strides(user: fx.Node, node: fx.Node) -> bool:
    if getattr(user.target, "namespace", None) not in ("aten", "prims", "fp8"):
        return True  # The graph's output, or an op that we know nothing of.
    # A scatter gives its result the strides of its first argument.
    reads_strides = "as_strided" in str(user.target) or "_scatter" in str(user.target)
    return reads_strides and user.args[0] is node
