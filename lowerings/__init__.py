"""Inductor lowerings of the `fp8` ops, and their Triton kernels."""

import functools
from collections.abc import Callable
from typing import Any

from fp8_compile import _torch, devices, fused, ops
from fp8_compile.embeddings import graph_ops
from fp8_compile.lowerings import experts, gather, matmul, pointwise, serving, tiles


@functools.cache
def register() -> None:
    lowering: Callable[..., Any]
    for op, lowering in (
        (ops.amax, pointwise.amax),
        (ops.quantize, pointwise.quantize),
        (ops.snapshot, pointwise.snapshot),
        (fused.fused, tiles.lower),
        (ops.scaled_mm, matmul.scaled_mm),
    ):
        _register(op, lowering, lambda facts: facts.native)
    for op, for_experts in experts.LOWERINGS.items():
        _register(op, for_experts, lambda facts: facts.native)
    for op, lowering in (
        (ops.dequantize, pointwise.dequantize),
        (ops.dequantize_weight, pointwise.dequantize_weight),
        (ops.serving_mm, serving.serving_mm),
        (graph_ops.embedding, gather.embedding),
    ):
        _register(op, lowering, lambda facts: facts.runs_triton)


def _register(
    op: Any, lowering: Callable[..., Any], can_run: Callable[[devices.Device], bool]
) -> None:
    """Lower to Triton on a device that can run it, and to the op's reference elsewhere."""
    call_reference = _torch.fallback_handler(op, add_to_fallback_set=False)

    @_torch.register_lowering(op, type_promotion_kind=None)
    def lower(x: Any, *args: Any) -> Any:
        device = (x[0] if isinstance(x, list) else x).get_device()
        return (lowering if can_run(devices.facts(device)) else call_reference)(x, *args)
