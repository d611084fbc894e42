"""Lowerings of the scaled matmuls."""

from fp8_compile.lowerings.common.launch import Lowering
from fp8_compile.lowerings.matmul import eager, scaled_mm, small_batch
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops.library import launchers
from fp8_compile.ops.stacked import stacked

LOWERINGS = {
    linear_ops.scaled_mm: Lowering(scaled_mm.scaled_mm),
    linear_ops.serving_mm: Lowering(small_batch.serving_mm, needs_fp8=False),
    stacked: Lowering(scaled_mm.stacked_weights, needs_fp8=False),
}

launchers.plan_linear = eager.plan_linear
