"""In inference, write the residual stream to memory after each FP8 matmul that adds to it.

Inductor would sum it again from all the earlier terms in every norm that reads it, and a norm that
also quantizes goes over its input three times.
"""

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
        adds_product = any(origin(x).target is linear_ops.scaled_mm for x in node.all_input_nodes)
        is_added_to = any(user.target is aten.add.Tensor for user in node.users)
        is_stream = adds_product and is_added_to and len(node.users) > 1
        if context.is_inference and is_stream and devices.facts(value(node).device).native:
            inductor.write_out(node)
            count += 1
    return count
