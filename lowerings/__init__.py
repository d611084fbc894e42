"""Inductor lowerings of the `fp8` ops, and their Triton kernels."""

import functools
from collections.abc import Callable
from typing import Any

from fp8_compile.compat import inductor
from fp8_compile.config import devices
from fp8_compile.lowerings.embedding import lookup
from fp8_compile.lowerings.experts import matmul
from fp8_compile.lowerings.matmul import scaled_mm, small_batch
from fp8_compile.lowerings.quantize import inductor_ir, tiled
from fp8_compile.ops import fused_quantize
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops.embedding import lookup as lookup_ops


@functools.cache
def register() -> None:
    lowering: Callable[..., Any]
    for op, lowering in (
        (linear_ops.amax, inductor_ir.amax),
        (linear_ops.quantize, inductor_ir.quantize),
        (linear_ops.snapshot, inductor_ir.snapshot),
        (fused_quantize.fused, tiled.lower),
        (linear_ops.scaled_mm, scaled_mm.scaled_mm),
    ):
        _register(op, lowering, lambda facts: facts.native)
    for op, for_experts in matmul.LOWERINGS.items():
        _register(op, for_experts, lambda facts: facts.native)
    for op, lowering in (
        (linear_ops.dequantize, inductor_ir.dequantize),
        (linear_ops.dequantize_weight, inductor_ir.dequantize_weight),
        (linear_ops.serving_mm, small_batch.serving_mm),
        (lookup_ops.embedding, lookup.embedding),
    ):
        _register(op, lowering, lambda facts: facts.runs_triton)


def _register(
    op: Any, lowering: Callable[..., Any], can_run: Callable[[devices.Device], bool]
) -> None:
    """Lower to Triton on a device that can run it, and to the op's reference elsewhere."""
    call_reference = inductor.fallback_handler(op, add_to_fallback_set=False)

    @inductor.register_lowering(op, type_promotion_kind=None)
    def lower(x: Any, *args: Any) -> Any:
        device = (x[0] if isinstance(x, list) else x).get_device()
        return (lowering if can_run(devices.facts(device)) else call_reference)(x, *args)
