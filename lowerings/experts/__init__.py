"""Lowerings of the ops for experts. No launch needs the groups' sizes on the host."""

from fp8_compile.lowerings.common.launch import Lowering
from fp8_compile.lowerings.experts import matmul, quantize, sums
from fp8_compile.ops import experts as expert_ops

LOWERINGS = {
    expert_ops.plan_groups: Lowering(quantize.plan_groups),
    expert_ops.quantize_groups: Lowering(quantize.quantize_groups),
    expert_ops.quantize_produced: Lowering(quantize.quantize_produced),
    expert_ops.gather_groups: Lowering(quantize.gather_groups),
    expert_ops.sum_runs: Lowering(sums.sum_runs),
    expert_ops.sum_columns: Lowering(sums.sum_columns),
    expert_ops.grouped_mm: Lowering(matmul.grouped_mm),
    expert_ops.grouped_sum_mm: Lowering(matmul.grouped_sum_mm),
}
