"""attention(q, k, v, (arange(n) >= 0).expand(...)) -> attention(q, k, v).

transformers 5.17 builds that mask for an encoder that is traced whole. It hides nothing, but no
fused kernel takes a mask that is broadcast along the keys, so attention would run as float32
matmuls. Torch chooses the kernel before there is a joint graph, so this runs on Dynamo's.
"""

import operator

import torch
import torch.nn.functional as F
from torch import fx

from fp8_compile.passes.family import Context


def drop_full_masks(graph: fx.Graph, context: Context) -> int:
    if not context.options.quantizes():
        return 0
    calls = graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    # Any other reader of a mask might write to it.
    found = [
        call
        for call in calls
        if _hides_nothing(mask := call.kwargs.get("attn_mask")) and set(mask.users) <= set(calls)
    ]
    for call in found:
        call.update_kwarg("attn_mask", None)
    if found and graph.owning_module:
        graph.owning_module.recompile()
    return len(found)


def _hides_nothing(mask: object) -> bool:
    match mask:
        case fx.Node(op="call_method", target="expand", args=(fx.Node() as test, *_)):
            if test.target is operator.ge and test.args[1] == 0:
                return len(test.users) == 1 and _holds_positions(test.args[0])
    return False


def _holds_positions(node: object) -> bool:
    """Whether a value with a single reader comes from `arange`, and so is nowhere negative."""
    if not isinstance(node, fx.Node) or len(node.users) > 1:
        return False
    if node.target is operator.getitem or (node.target is operator.add and node.args[1] == 0):
        return _holds_positions(node.args[0])
    return node.target is torch.arange and len(node.args) == 1 and set(node.kwargs) <= {"device"}
