"""In inference, write the residual stream to memory after each FP8 matmul that adds to it.

Inductor would sum it again from all the earlier terms in every norm that reads it, and a norm that
also quantizes goes over its input three times.
"""

from collections.abc import Callable

import torch
from torch import fx

from fp8_compile.compat import inductor
from fp8_compile.config import devices
from fp8_compile.ops import linear as linear_ops
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.nodes import origin, value

aten = torch.ops.aten


def realize_residuals(graph: fx.Graph, context: Context) -> int:
    count = 0
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        is_stream = is_residual_stream(node, lambda x: origin(x).target is linear_ops.scaled_mm)
        if context.is_inference and is_stream and devices.facts(value(node).device).native:
            inductor.write_out(node)
            count += 1
    return count


def is_residual_stream(add: fx.Node, is_product: Callable[[fx.Node], object]) -> bool:
    """Whether it adds an FP8 matmul's result, and both a later sum and another op read it."""
    is_added_to = any(user.target is aten.add.Tensor for user in add.users)
    return any(map(is_product, add.all_input_nodes)) and is_added_to and len(add.users) > 1
