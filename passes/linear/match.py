"""Find the matmuls by one weight matrix."""

from dataclasses import dataclass

from torch import fx

from fp8_compile.passes import family
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.candidates import Site, WeightMatmul
from fp8_compile.passes.graph.matmuls import Matmuls, backward_readings
from fp8_compile.passes.graph.nodes import is_one_matrix, matrix_key
from fp8_compile.passes.graph.stacked_weights import is_grouped
from fp8_compile.passes.graph.weight_views import Stored, find_stored


@dataclass(kw_only=True)
class Linear(WeightMatmul):
    # The graph's inputs for its weight, if that is a quantized one.
    stored: Stored | None = None
    # For a head that has an FP8 copy, the inputs for its parts and the most tokens that read them.
    head: tuple[list[fx.Node], int | None] | None = None


Choice = family.Choice[Linear]


def find_linears(graph: fx.Graph, context: Context) -> list[Linear]:
    matmuls = Matmuls(graph, context.inputs, context.cached, context.is_served)
    linears = [Linear(**x.fields) for x in matmuls.forward if not x.is_stacked]
    matmuls.add_backward(linears, _backward_site)
    for linear in (linear for linear in linears if not linear.obstacle):
        if stored := find_stored(linear.weight, linear.sites[0].right, context.inputs):
            linear.stored, linear.scheme, linear.is_ready = stored, stored.scheme, True
            linear.estimated_tokens = linear.tokens
            if stored.rows is None:
                linear.obstacle = "its weight is stored in FP8, and is not read by whole rows"
            if stored.scheme.block_inputs and not stored.scheme.has_recipes_block:
                blocks = "its inputs stay in high precision: blocks are not 128 x 128"
                linear.caveat = linear.caveat or blocks
    return linears


def _backward_site(linear: Linear, node: fx.Node) -> Site | None:
    for site, known, operand in () if is_grouped(node) else backward_readings(linear, node):
        are_matrices = is_one_matrix(known) and is_one_matrix(operand)
        if are_matrices and matrix_key(operand)[0] == matrix_key(known)[0]:
            return site
    return None
