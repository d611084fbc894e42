"""Lowerings of the ops that find amaxes, quantize and dequantize."""

from fp8_compile.lowerings.common.launch import Lowering
from fp8_compile.lowerings.quantize import inductor_ir, tiled
from fp8_compile.ops import fused_quantize
from fp8_compile.ops import linear as linear_ops

LOWERINGS = {
    linear_ops.amax: Lowering(inductor_ir.amax),
    linear_ops.quantize: Lowering(inductor_ir.quantize),
    linear_ops.snapshot: Lowering(inductor_ir.snapshot),
    linear_ops.dequantize: Lowering(inductor_ir.dequantize, needs_fp8=False),
    linear_ops.dequantize_weight: Lowering(inductor_ir.dequantize_weight, needs_fp8=False),
    fused_quantize.fused: Lowering(tiled.lower),
}
