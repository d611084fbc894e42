"""The zeroed buffers that amax kernels raise by atomics. One launch clears all of a graph's."""

from typing import Any

import torch

from fp8_compile.compat import aot, inductor
from fp8_compile.compat.inductor import TensorBox
from fp8_compile.lowerings.quantize.inductor_ir import padded, zeros
from fp8_compile.ops import fused_quantize
from fp8_compile.ops import linear_reference as reference


def columns_of_zeros(lengths: list[Any], device: torch.device) -> list[TensorBox]:
    """Return aligned float32 `[length, 1]` zeros for the amaxes of the node being lowered."""
    total = sum(map(padded, lengths))
    node = inductor.current_node()
    # A CUDA graph may cover only a part of the graph and would then write to a copy of a shared
    # buffer, so each node gets its own.
    if inductor.inductor_config.triton.cudagraphs or not _static_length(node):
        buffer, start = zeros([total, 1], device), 0
    else:
        state, key = inductor.graph_state(), f"zeros on {device}"
        if key not in state:
            nodes = node.graph.find_nodes(op="call_function", target=fused_quantize.fused)
            own = (x for x in nodes if x.meta["val"][0].device == device)
            state[key] = zeros([sum(map(_static_length, own)), 1], device), 0
        buffer, start = state[key]
        state[key] = buffer, start + total
    found = []
    for length in lengths:
        found.append(inductor.rows_of(buffer, start, length))
        start += padded(length)
    return found


def _static_length(node: Any) -> int:
    """The number of zeros that a `fused` node needs, or 0 if its sizes are dynamic."""
    jobs = fused_quantize.Program.parse(aot.named_arguments(node)["program"]).jobs
    results = node.meta["val"]
    n_amaxes = sum(job.op == "amax" for job in jobs)
    amaxes = results[2:] if jobs[0].op == "quantize_rows" else results[:n_amaxes]
    lengths = [x.numel() for x in amaxes]
    if not all(isinstance(length, int) for length in lengths):
        return 0
    return sum(map(reference.padded, lengths))
