"""Tell AOTAutograd's partitioner which nodes to save for backward, and which to compute again.

Backward normally makes a weight's FP8 copies again from the parameter. But where autocast has
copied a weight, autograd saves that copy, so a program may step its optimizer before backward. A
`snapshot` node marks such a weight, and backward then gets what forward made of it.
"""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8_compile.ops import linear as linear_ops
from fp8_compile.passes.graph.nodes import argument, chain, emit, is_derivative, is_view, origin
from fp8_compile.passes.graph.pointwise_chain import is_written

_TAGS = ("recompute", "ac_graph_id")


def private_copy(weight: fx.Node) -> fx.Node | None:
    """The cast or the clone of a graph's input that `weight` is, outside of any checkpoint.

    A checkpoint makes its copies again, also eagerly.
    """
    *steps, first = chain(weight)
    copy = next((x for x in steps if not is_view(x)), None)
    return copy if copy and first.op == "placeholder" and not is_recomputed(copy) else None


def snapshot_weights(weights: Sequence[fx.Node]) -> None:
    """cast(parameter) -> cast(snapshot(parameter)), where backward reads that cast.

    The partitioner never runs a snapshot again, so it saves the smallest thing that is made of it:
    the FP8 copy. `drop_unsaved_snapshots` then takes the snapshot out. Do not call this for weights
    that FSDP has gathered, since a saved copy would undo its freeing them after forward.
    """
    made: dict[fx.Node, fx.Node] = {}
    for copy in sorted(set(filter(None, map(private_copy, weights)))):
        if any(map(is_derivative, _views_and_readers(copy))):
            source = argument(copy, 0)
            if source not in made:
                with copy.graph.inserting_before(copy):
                    made[source] = emit(copy, linear_ops.snapshot, source)
            copy.update_arg(0, made[source])


def is_saved(weight: fx.Node) -> bool:
    """Whether backward may not make copies of `weight` again."""
    return origin(weight).target is linear_ops.snapshot


def drop_unsaved_snapshots(graph: fx.Graph) -> None:
    """snapshot(x) -> x, after partitioning."""
    snapshots = graph.find_nodes(op="call_function", target=linear_ops.snapshot)
    unsaved = [x for x in snapshots if all(y.op != "output" for y in _views_and_readers(x))]
    for node in unsaved:
        node.replace_all_uses_with(argument(node, 0))
        graph.erase_node(node)


def snapshot_parameters(steps: Sequence[fx.Node], parameters: Collection[fx.Node]) -> None:
    """Have the ops that backward runs again read a copy of each vector, such as a norm's weight."""
    for step in steps:
        for operand in step.all_input_nodes:
            is_tensor = isinstance(operand.meta.get("val"), torch.Tensor)
            if is_tensor and operand not in steps and _comes_from(operand, parameters):
                with step.graph.inserting_before(step):
                    step.replace_input_with(operand, emit(step, linear_ops.snapshot, operand))


def _comes_from(node: fx.Node, parameters: Collection[fx.Node]) -> bool:
    """Whether it is one of `parameters`, or is worked out from them alone."""
    waiting, seen = [node], {node}
    while waiting:
        node = waiting.pop()
        if node.target is linear_ops.snapshot or (
            node.op == "placeholder" and node not in parameters
        ):
            return False
        waiting += [x for x in node.all_input_nodes if x not in seen]
        seen.update(node.all_input_nodes)
    return True


def _views_and_readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield user
        if is_view(user):
            yield from _views_and_readers(user)


def never_save(*nodes: fx.Node) -> None:
    for node in nodes:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        # With it, a weight that two checkpointed blocks share would be saved between them.
        node.meta.pop("ac_graph_id", None)


def is_recomputed(node: fx.Node) -> bool:
    """Whether backward runs it again, if it needs it."""
    policies = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE
    return node.meta.get("recompute") in policies


def copy_checkpoint_tags(node: fx.Node, original: fx.Node) -> fx.Node:
    """Have `node` saved or recomputed as the node that it replaces would have been."""
    node.meta.update((key, original.meta[key]) for key in _TAGS if key in original.meta)
    return node


def follow_checkpoint(node: fx.Node, matmul: fx.Node) -> fx.Node:
    """Recompute `node` if `matmul` is checkpointed, even under a policy that saves matmuls."""
    if "recompute" in matmul.meta:
        copy_checkpoint_tags(node, matmul).meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
    return node


def never_save_copies_of(weight: fx.Node) -> None:
    """Have backward make the views and casts of a weight again.

    A weight that the graph computes is left alone, since backward might compute it from a buffer
    that has changed since forward.
    """
    *copies, first = chain(weight)
    if is_saved(weight):
        return
    if is_written(first) or first.meta.get("recompute") is CheckpointPolicy.MUST_RECOMPUTE:
        never_save(*copies)
