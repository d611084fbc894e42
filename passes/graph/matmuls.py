"""Find the linears of a joint graph, and the backward matmuls that belong to each."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import fx, nn

from fp8_compile.compat import aot
from fp8_compile.compat.modules import tree_leaves
from fp8_compile.config.recipes import Recipe
from fp8_compile.model.graph_inputs import GraphInputs, Weight
from fp8_compile.ops import linear as linear_ops
from fp8_compile.passes.graph.nodes import (
    addend,
    argument,
    is_derivative,
    is_matmul,
    is_one_matrix,
    matrix_key,
    operands,
    origin,
    stack_key,
    value,
)
from fp8_compile.passes.graph.routers import find_routers
from fp8_compile.passes.graph.stacked_weights import (
    Experts,
    as_picked,
    group_ends,
    is_grouped,
    is_one_row_each,
    sum_by_expert,
)
from fp8_compile.passes.graph.weight_views import Stored, as_view, cacheable_inputs, find_stored

aten = torch.ops.aten

# Ops whose result is still a weight where one argument is, as in a pruned or a sampled one.
_PICKS = (aten.mul, aten.where, aten.masked_fill, aten.index, aten.index_select)


@dataclass(frozen=True)
class Site:
    """One matmul node of a linear.

    `right` says which of its operands, 0 or 1, is the right one of the recipe's formula: the weight
    in `output` and `grad_input`, the input in `grad_weight`. A graph may compute the transpose.
    """

    role: str
    node: fx.Node
    right: int
    # For picked experts' `grad_weight`: the node that adds this one's products up by expert.
    total: fx.Node | None = None


@dataclass(kw_only=True)
class Linear:
    fqn: str
    tokens: int | torch.SymInt
    in_features: int | torch.SymInt
    out_features: int | torch.SymInt
    dtype: torch.dtype
    device: torch.device
    sites: list[Site]
    reads_embedding: bool
    picks_top_k: bool = False
    stored: Stored | None = None
    # Set where the weight is a stack. `tokens` are then those of all its matrices.
    experts: Experts | None = None
    # Whether it runs without gradients.
    is_served: bool = False
    # Whether its weight is quantized ahead of the call.
    is_ready: bool = False
    # Whether it could be: its weight is a view of a tensor that lasts from call to call.
    could_be_ready: bool = False
    # Whether its weight is read from a parameter that holds the matrices of several experts,
    # and that the options of `quantize_` did not leave out.
    reads_stack: bool = False
    # For such a linear, the recipe of the graph's quantized weights, if they all have the same.
    recipe_beside: Recipe | None = None
    # Why the whole op cannot be rewritten, whatever the options.
    obstacle: str | None = None
    # Backward matmuls that fit no formula.
    strays: list[fx.Node] = field(default_factory=list)


class _Kind(IntEnum):
    """What a value is computed from. A node is of the highest kind among its arguments."""

    CONSTANT = 0  # Sizes and buffers.
    WEIGHT = 1
    PRODUCT_OF_WEIGHTS = 2  # A learned query after its projection, or a low-rank update.
    ACTIVATION = 3
    GRADIENT = 4


def find_linears(
    graph: fx.Graph, names: GraphInputs, cached: set[fx.Node], serving: bool
) -> list[Linear]:
    """`cached` are the inputs whose FP8 copies are kept between calls."""
    kinds, weights = {}, {}
    for node in graph.find_nodes(op="placeholder"):
        index = aot.input_index(node)
        if aot.is_tangent(node):
            kinds[node] = _Kind.GRADIENT
        elif not isinstance(node.meta.get("val"), torch.Tensor):
            kinds[node] = _Kind.CONSTANT
        elif index in names.weights:
            kinds[node], weights[node] = _Kind.WEIGHT, names.weights[index]
        else:
            is_buffer = index is not None and index not in names.activations
            kinds[node] = _Kind.CONSTANT if is_buffer else _Kind.ACTIVATION
    linears = _Matcher(graph, names, kinds, weights).linears()
    lasting = cacheable_inputs(graph, names)
    recipes = {x.scheme.recipe for x in names.weights.values() if x.scheme}
    for linear in linears:
        if not linear.obstacle:
            site = linear.sites[0]
            weight = operands(site.node)[site.right]
            if linear.experts is None:
                linear.stored = find_stored(weight, site.right, names)
            elif linear.experts.is_picked:
                weight = argument(origin(weight), 0)
            view = as_view(weight)
            linear.is_served = serving
            linear.is_ready = bool(linear.stored or (view and view.base in cached))
            linear.could_be_ready = view is not None and view.base in lasting
            base = origin(weight)
            linear.reads_stack = bool(linear.experts or (base in weights and value(base).dim() > 2))
            if base in weights and weights[base].is_left_out:
                linear.reads_stack = False
            if linear.reads_stack and len(recipes) == 1:
                (linear.recipe_beside,) = recipes
            if linear.stored and linear.stored.rows is None:
                linear.obstacle = "its weight is stored in FP8, and is not read by whole rows"
    return linears


class _Matcher:
    def __init__(
        self,
        graph: fx.Graph,
        names: GraphInputs,
        kinds: dict[fx.Node, _Kind],
        weights: dict[fx.Node, Weight],
    ) -> None:
        self.graph, self.names, self.kinds, self.weights = graph, names, kinds, weights
        for node in graph.nodes:
            if node not in kinds:
                kinds[node] = self._kind(node)
        lookups = graph.find_nodes(op="call_function", target=aten.embedding.default)
        self.written = aot.written_inputs(graph)
        self.tables = {origin(argument(node, 0)) for node in lookups}

    def _kind(self, node: fx.Node) -> _Kind:
        if isinstance(node.meta.get("val"), torch.SymInt):
            return _Kind.CONSTANT
        kind = max((self.kinds[source] for source in node.all_input_nodes), default=_Kind.CONSTANT)
        return _Kind.PRODUCT_OF_WEIGHTS if kind is _Kind.WEIGHT and _is_product(node) else kind

    def _is_backward(self, node: fx.Node) -> bool:
        return self.kinds[node] is _Kind.GRADIENT or is_derivative(node)

    def linears(self) -> list[Linear]:
        linears, backward = [], []
        for node in self.graph.nodes:
            if self._is_backward(node):
                backward += [node] if _is_product(node) else []
            elif _is_product(node):
                side = self._weight_side(node)
                linears += [] if side is None else [self._linear(node, side)]
            elif isinstance(node.target, aot.HigherOrderOperator):
                linears += self._nested_linears(node)
        _assign_backward(linears, backward)
        routers = find_routers(self.graph)
        for linear in linears:
            linear.picks_top_k = linear.sites[0].node in routers
        return linears

    def _weight_side(self, node: fx.Node) -> int | None:
        """Which operand of a forward matmul is a weight, if one is."""
        kinds = [self.kinds[operand] for operand in operands(node)]
        # With F.linear the user has said which one is the weight, so it need not be a parameter.
        if _is_written_as_linear(node) and (
            kinds[1] < _Kind.ACTIVATION or self._may_be_weight(origin(operands(node)[1]))
        ):
            return 1
        is_weight = [self.kinds[x] is _Kind.WEIGHT or self._is_picked(x) for x in operands(node)]
        return next((side for side in (1, 0) if is_weight[side]), None)

    def _is_picked(self, node: fx.Node) -> bool:
        """Whether these are whole matrices out of a stack of weights."""
        source = origin(node)
        if source.target is not aten.index.Tensor or len(argument(source, 1)) != 1:
            return False
        stack = argument(source, 0)
        return self.kinds[stack] is _Kind.WEIGHT and value(stack).dim() >= 3

    def _may_be_weight(self, node: fx.Node) -> bool:
        if node.op == "placeholder":
            return aot.input_index(node) not in self.names.computed
        return getattr(node.target, "overloadpacket", None) in _PICKS and any(
            self.kinds[x] is _Kind.WEIGHT and value(x).dim() >= 2 for x in node.all_input_nodes
        )

    def _linear(self, node: fx.Node, side: int) -> Linear:
        weight, input = operands(node)[side], operands(node)[1 - side]
        *batch, rows, columns = value(node).shape
        tokens, out_features = (rows, columns) if side else (columns, rows)
        picked = as_picked(weight) if self._is_picked(weight) else None
        experts = None
        if picked and is_one_row_each(node, side) and isinstance(value(picked.stack).size(0), int):
            experts = Experts(value(picked.stack).size(0), is_picked=True)
        elif is_grouped(node) or not is_one_matrix(weight):
            experts = Experts(value(weight).size(0), is_picked=False)
        table, obstacle = origin(picked.stack if picked else weight), None
        parameters = list(self._parameters(picked.stack if picked else weight))
        if self.kinds[input] < _Kind.ACTIVATION and not _is_written_as_linear(node):
            obstacle = "it multiplies weights, with no activation as an operand"
        elif is_grouped(node) and value(weight).dim() == 2:
            obstacle = "it is a grouped matmul whose weight is not a stack"
        elif experts and table.target is linear_ops.dequantize_weight:
            obstacle = "its weight is stored in FP8 as one matrix, and is read as a stack"
        elif table in self.written:
            # Backward would quantize it again, and get the changed values.
            obstacle = "the same call changes its weight in place"
        return Linear(
            fqn=self.names.linear(aot.module_ids(node), parameters),
            tokens=tokens * batch[0] if batch else tokens,
            in_features=value(operands(node)[0]).size(-1),
            out_features=out_features,
            dtype=value(weight).dtype,
            device=value(weight).device,
            sites=[Site("output", node, side)],
            reads_embedding=table in self.tables or any(p.is_embedding for p in parameters),
            experts=experts,
            obstacle=obstacle,
        )

    def _parameters(self, node: fx.Node) -> Iterator[Weight]:
        """The parameters that a weight is computed from."""
        pending, seen, table = [node], {node}, origin(node)
        while pending:
            node = pending.pop()
            if node in self.weights:
                yield self.weights[node]
            for source in node.all_input_nodes:
                is_weight = _Kind.CONSTANT < self.kinds[source] < _Kind.ACTIVATION
                if source not in seen and (is_weight or source is table):
                    seen.add(source)
                    pending.append(source)

    def _nested_linears(self, node: fx.Node) -> Iterator[Linear]:
        """Linears in the bodies of a higher-order op. They are reported and left alone.

        Several modules may share one body, so a choice by name could not be honoured there.
        """
        arguments = [x for x in tree_leaves(node.args) if isinstance(x, fx.Node)]
        passed = [x for x in arguments if x.op != "get_attr"]
        for x in arguments:
            body = getattr(self.graph.owning_module, str(x.target), None)
            if x.op != "get_attr" or not isinstance(body, fx.GraphModule):
                continue
            inner = body.graph.find_nodes(op="placeholder")
            # A body's inputs are the op's last arguments.
            outer = dict(zip(reversed(inner), reversed(passed), strict=False))
            kinds = {p: self.kinds[outer[p]] if p in outer else _Kind.ACTIVATION for p in inner}
            weights = {p: self.weights[x] for p, x in outer.items() if x in self.weights}
            for linear in _Matcher(body.graph, self.names, kinds, weights).linears():
                site = linear.sites[0]
                weight = weights.get(origin(operands(site.node)[site.right]))
                if weight and len(weight.owners) == 1:
                    linear.fqn = weight.owners[0]
                linear.obstacle = f"it is inside the body of torch's {node.target} op"
                yield linear


def _is_product(node: fx.Node) -> bool:
    return is_matmul(node) or is_grouped(node)


def _is_written_as_linear(node: fx.Node) -> bool:
    written = aot.written_as(node)
    # The matrix-vector products in a hook of nn.Linear, such as spectral_norm's, carry its name.
    with_vector = getattr(node.meta.get("original_aten"), "overloadpacket", None) is aten.mv
    return written is F.linear or (written is nn.Linear and not with_vector)


def _assign_backward(linears: list[Linear], matmuls: list[fx.Node]) -> None:
    by_sequence = defaultdict(list)
    for linear in linears:
        by_sequence[linear.sites[0].node.meta.get("seq_nr")].append(linear)
    for node in matmuls:
        # The hand-written backward of an autograd.Function is known by its operands alone.
        candidates = by_sequence[node.meta.get("seq_nr")] if is_derivative(node) else linears
        for linear in candidates:
            if site := _backward_site(linear, node):
                linear.sites.append(site)
                break
        else:
            if is_derivative(node) and candidates:
                candidates[0].strays.append(node)


def _backward_site(linear: Linear, node: fx.Node) -> Site | None:
    """A matmul that reads the weight is grad_input, and one that reads the input grad_weight."""
    forward = linear.sites[0]
    weight, input = operands(forward.node)[forward.right], operands(forward.node)[1 - forward.right]
    for role, known in (("grad_input", weight), ("grad_weight", input)):
        for side, operand in enumerate(operands(node)):
            if linear.experts is None:
                are_matrices = is_one_matrix(known) and is_one_matrix(operand)
                is_same = matrix_key(operand)[0] == matrix_key(known)[0]
                if are_matrices and is_same and not is_grouped(node):
                    return Site(role, node, side)
            elif stack_key(operand)[0] == stack_key(known)[0]:
                site = Site(
                    role, node, side, sum_by_expert(node) if linear.experts.is_picked else None
                )
                if _has_its_form(site, linear.experts):
                    return site
    return None


def _has_its_form(site: Site, experts: Experts) -> bool:
    """Whether a backward matmul is of the kind that these experts have for its role."""
    is_sum = site.role == "grad_weight"
    if experts.is_picked:
        is_plain = not is_grouped(site.node) and addend(site.node) is None
        return is_plain and bool(site.total if is_sum else is_one_row_each(site.node, site.right))
    right, left = (value(operands(site.node)[i]).dim() for i in (site.right, 1 - site.right))
    if group_ends(site.node) is None:
        return left == right == 3
    return (left, right) == (2, 2 if is_sum else 3)
