"""attention(q, repeat(k), repeat(v)) -> attention(q, k, v), in a graph that is served.

transformers copies each head of its cache for every query of the head's group, as soon as there is
a mask. In a step of decoding after 2048 tokens, those copies take a quarter as long as the FP8
matmuls. Most of torch's attention kernels can share a head among its queries.
"""

from torch import fx

from fp8_compile.compat import aot
from fp8_compile.config import devices
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.nodes import argument, is_always, value
from fp8_compile.passes.graph.repeated_heads import unrepeated


def drop_repeated_heads(graph: fx.Graph, context: Context) -> int:
    count = 0
    for node in graph.nodes if context.is_served and context.options.quantizes() else ():
        if node.target not in aot.GROUPED_QUERY_ATTENTION:
            continue
        key, values = unrepeated(node)
        can_share = key is not argument(node, "key") and _is_aligned(key) and _is_aligned(values)
        if can_share and devices.facts(value(key).device).runs_triton:
            aot.set_arguments(node, key=key, value=values)
            count += 1
    if count:
        graph.eliminate_dead_code()
    return count


def _is_aligned(node: fx.Node) -> bool:
    """Whether the kernels can read it as it lies. They could always read its copy."""
    x = value(node)
    steps = [stride for stride in x.stride()[:-1] if not is_always(stride == 0)]
    is_dense = len(steps) == x.dim() - 1 and is_always(x.stride(-1) == 1)
    return is_dense and all(is_always(n % 8 == 0) for n in (*steps, x.storage_offset()))
