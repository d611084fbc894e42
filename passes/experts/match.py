"""Find the matmuls by a stack of weight matrices."""

from dataclasses import dataclass

from torch import fx

from fp8_compile.ops import linear as linear_ops
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.candidates import Site, Size, WeightMatmul
from fp8_compile.passes.graph.matmuls import Matmuls, backward_readings
from fp8_compile.passes.graph.nodes import addend, operands, origin, stack_key, value
from fp8_compile.passes.graph.stacked_weights import (
    group_ends,
    is_grouped,
    is_one_row_each,
    sum_by_expert,
)
from fp8_compile.passes.graph.weight_views import stored_scheme


@dataclass(kw_only=True)
class Experts(WeightMatmul):
    """`tokens` are those of all the experts, and the features are one expert's."""

    count: Size
    # Whether each row is multiplied by its own copy of its expert's weight.
    is_picked: bool


def find_experts(graph: fx.Graph, context: Context) -> list[Experts]:
    matmuls, found = Matmuls(graph, context.inputs, context.cached, context.is_served), []
    for _, picked, fields in (x for x in matmuls.forward if x.is_stacked):
        stack = picked.stack if picked else fields["weight"]
        found.append(op := Experts(**fields, count=value(stack).size(0), is_picked=bool(picked)))
        if not op.obstacle and origin(stack).target is linear_ops.dequantize_weight:
            op.scheme = stored_scheme(origin(stack), context.inputs)
            op.is_ready, op.estimated_tokens = True, op.tokens
            if not (op.scheme and op.scheme.matrix_rows):
                op.obstacle = "its weight is stored in FP8 as one matrix, and is read as a stack"
    matmuls.add_backward(found, _backward_site)
    return found


def _backward_site(experts: Experts, node: fx.Node) -> Site | None:
    for site, known, operand in backward_readings(experts, node):
        if stack_key(operand)[0] == stack_key(known)[0] and _has_its_form(site, experts):
            return site
    return None


def _has_its_form(site: Site, experts: Experts) -> bool:
    """Whether a backward matmul is of the kind that these experts have for its role."""
    node, is_sum = site.node, site.role == "grad_weight"
    if experts.is_picked:
        is_plain = not is_grouped(node) and addend(node) is None
        return is_plain and bool(
            sum_by_expert(node) if is_sum else is_one_row_each(node, site.right)
        )
    right, left = (value(operands(node)[i]).dim() for i in (site.right, 1 - site.right))
    if group_ends(node) is None:
        return left == right == 3
    return (left, right) == (2, 2 if is_sum else 3)
