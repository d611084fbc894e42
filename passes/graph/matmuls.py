"""Find the matmuls by a weight in a joint graph, and the backward matmuls that belong to each."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import fx, nn

from fp8_compile.compat import aot
from fp8_compile.compat.modules import tree_leaves
from fp8_compile.config.selection import DTYPES, HEAD, ROUTER
from fp8_compile.model.graph_inputs import GraphInputs, Weight
from fp8_compile.passes.graph.candidates import Site, Size, WeightMatmul
from fp8_compile.passes.graph.nodes import (
    argument,
    bodies,
    is_always,
    is_derivative,
    is_matmul,
    is_one_matrix,
    operands,
    origin,
    value,
)
from fp8_compile.passes.graph.routers import find_routers
from fp8_compile.passes.graph.stacked_weights import Picked, as_picked, is_grouped, is_one_row_each
from fp8_compile.passes.graph.weight_views import as_view, cacheable_inputs

aten = torch.ops.aten
W = TypeVar("W", bound=WeightMatmul)

# Ops whose result is still a weight where one argument is, as in a pruned or a sampled one.
_PICKS = (aten.mul, aten.where, aten.masked_fill, aten.index, aten.index_select)


class Forward(NamedTuple):
    """A forward matmul by a weight."""

    # Whether the weight is a stack of matrices, and whether each row picks one out of it.
    is_stacked: bool
    picked: Picked | None
    # The fields of a `WeightMatmul`.
    fields: dict[str, Any]


class _Kind(IntEnum):
    """What a value is computed from. A node is of the highest kind among its arguments."""

    CONSTANT = 0  # Sizes and buffers.
    WEIGHT = 1
    PRODUCT_OF_WEIGHTS = 2  # A learned query after its projection, or a low-rank update.
    ACTIVATION = 3
    GRADIENT = 4


class Matmuls:
    """The matmuls of a joint graph. `cached` are the inputs that get cached FP8 copies."""

    def __init__(
        self, graph: fx.Graph, inputs: GraphInputs, cached: set[fx.Node], is_served: bool
    ) -> None:
        self._inputs, self._cached, self._is_served = inputs, cached, is_served
        self._lasting, self._written = cacheable_inputs(graph, inputs), aot.written_inputs(graph)
        self._kinds: dict[fx.Node, _Kind] = {}
        self._weights: dict[fx.Node, Weight] = {}
        self._known_tokens: Size | None = None
        for node in graph.find_nodes(op="placeholder"):
            index = aot.input_index(node)
            if aot.is_tangent(node):
                self._kinds[node] = _Kind.GRADIENT
            elif not isinstance(node.meta.get("val"), torch.Tensor):
                self._kinds[node] = _Kind.CONSTANT
            elif index in inputs.weights:
                self._kinds[node], self._weights[node] = _Kind.WEIGHT, inputs.weights[index]
            else:
                is_buffer = index is not None and index not in inputs.activations
                self._kinds[node] = _Kind.CONSTANT if is_buffer else _Kind.ACTIVATION
        self._backward: list[fx.Node] = []
        self.forward = list(self._walk(graph, None))

    def add_backward(self, ops: Sequence[W], site_of: Callable[[W, fx.Node], Site | None]) -> None:
        """Give each op the backward matmuls that `site_of` accepts for it."""
        by_sequence = defaultdict(list)
        for op in ops:
            by_sequence[op.sites[0].node.meta.get("seq_nr")].append(op)
        for node in self._backward:
            # The hand-written backward of an autograd.Function is known by its operands alone.
            owners = by_sequence[node.meta.get("seq_nr")] if is_derivative(node) else ops
            for op in owners:
                if site := site_of(op, node):
                    op.sites.append(site)
                    break
            else:
                if is_derivative(node) and owners:
                    owners[0].caveat = "a batched backward matmul stays in high precision"

    def _walk(self, graph: fx.Graph, enclosing: fx.Node | None) -> Iterator[Forward]:
        for node in graph.nodes:
            if node not in self._kinds:
                self._kinds[node] = self._kind(node)
        look_ups = graph.find_nodes(op="call_function", target=aten.embedding.default)
        tables, routers = {origin(argument(x, "weight")) for x in look_ups}, find_routers(graph)
        for node in graph.nodes:
            if self._kinds[node] is _Kind.GRADIENT or is_derivative(node):
                self._backward += [node] if _is_product(node) and enclosing is None else []
            elif _is_product(node) and (side := self._weight_side(node)) is not None:
                yield self._describe(node, side, enclosing, tables, node in routers)
            else:
                for body in bodies(node):
                    self._enter(body, node)
                    yield from self._walk(body, enclosing or node)

    def _enter(self, body: fx.Graph, node: fx.Node) -> None:
        """The inputs of a higher-order op's body are that op's last arguments."""
        passed = [
            x for x in tree_leaves(node.args) if isinstance(x, fx.Node) and x.op != "get_attr"
        ]
        inner = body.find_nodes(op="placeholder")
        self._kinds.update(dict.fromkeys(inner, _Kind.ACTIVATION))
        for placeholder, outer in zip(reversed(inner), reversed(passed), strict=False):
            self._kinds[placeholder] = self._kinds[outer]
            if outer in self._weights:
                self._weights[placeholder] = self._weights[outer]

    def _kind(self, node: fx.Node) -> _Kind:
        if isinstance(node.meta.get("val"), torch.SymInt):
            return _Kind.CONSTANT
        kind = max((self._kinds[x] for x in node.all_input_nodes), default=_Kind.CONSTANT)
        return _Kind.PRODUCT_OF_WEIGHTS if kind is _Kind.WEIGHT and _is_product(node) else kind

    def _weight_side(self, node: fx.Node) -> int | None:
        """Which operand of a forward matmul is a weight, if one is."""
        right = operands(node)[1]
        # With F.linear the user has said which one is the weight, so it need not be a parameter.
        if _is_written_as_linear(node) and (
            self._kinds[right] < _Kind.ACTIVATION or self._may_be_weight(origin(right))
        ):
            return 1
        is_weight = [self._kinds[x] is _Kind.WEIGHT or self._is_picked(x) for x in operands(node)]
        return next((side for side in (1, 0) if is_weight[side]), None)

    def _is_picked(self, node: fx.Node) -> bool:
        """Whether these are whole matrices out of a stack of weights."""
        source = origin(node)
        if source.target is not aten.index.Tensor or len(argument(source, "indices")) != 1:
            return False
        stack = argument(source, "self")
        return self._kinds[stack] is _Kind.WEIGHT and value(stack).dim() >= 3

    def _may_be_weight(self, node: fx.Node) -> bool:
        if node.op == "placeholder":
            return aot.input_index(node) not in self._inputs.computed
        return getattr(node.target, "overloadpacket", None) in _PICKS and any(
            self._kinds[x] is _Kind.WEIGHT and value(x).dim() >= 2 for x in node.all_input_nodes
        )

    def _describe(
        self, node: fx.Node, side: int, enclosing: fx.Node | None, tables: set[fx.Node], picks: bool
    ) -> Forward:
        """`tables` are those of the graph's look-ups, and `picks` says that it feeds a top-k."""
        weight, in_features = operands(node)[side], value(operands(node)[0]).size(-1)
        *batch, rows, columns = value(node).shape
        tokens, out_features = (rows, columns) if side else (columns, rows)
        tokens = tokens * batch[0] if batch else tokens
        picked = as_picked(weight) if self._is_picked(weight) else None
        source = picked.stack if picked else weight
        if picked and not (is_one_row_each(node, side) and type(value(source).size(0)) is int):
            picked = None
        is_stacked = bool(picked) or is_grouped(node) or not is_one_matrix(weight)
        base, parameters = origin(source), list(self._parameters(source))
        own, view = self._weights.get(base), as_view(source if picked else weight)
        fqn = self._inputs.linear(aot.module_ids(node), parameters)
        is_head = base in tables or any(x.is_embedding for x in parameters)
        is_ready = view is not None and view.base in self._cached
        # An expert whose token count depends on data takes that of the linear before it, usually
        # its router. Judged as a long batch, it would be quantized in every step of decoding.
        estimated = tokens
        if aot.size_hint(tokens) is not None:
            self._known_tokens = tokens
        elif self._known_tokens is not None and self._is_served and not is_ready:
            estimated = self._known_tokens
        reads_stack = is_stacked or (own is not None and value(base).dim() > 2)
        fields = {
            "fqn": own.owners[0] if enclosing and own and len(own.owners) == 1 else fqn,
            "sites": [Site("output", node, side)],
            "weight": weight,
            "input_shape": (tokens, in_features),
            "weight_shape": (out_features, in_features),
            "enclosing": enclosing,
            "is_served": self._is_served,
            "role": HEAD if is_head else ROUTER if picks else None,
            "obstacle": self._obstacle(node, side, base, enclosing),
            "escapes_quantize": reads_stack and not (own and own.is_left_out),
            "tokens": tokens,
            "in_features": in_features,
            "out_features": out_features,
            "estimated_tokens": estimated,
            "is_ready": is_ready,
            "could_be_ready": view is not None and view.base in self._lasting,
        }
        return Forward(is_stacked, picked, fields)

    def _obstacle(
        self, node: fx.Node, side: int, base: fx.Node, enclosing: fx.Node | None
    ) -> str | None:
        weight, input = value(operands(node)[side]), operands(node)[1 - side]
        if enclosing is not None:
            # Several modules may share one body, so a choice by name could not be honoured there.
            return f"it is inside the body of torch's {enclosing.target} op"
        if self._kinds[input] < _Kind.ACTIVATION and not _is_written_as_linear(node):
            return "it multiplies weights, with no activation as an operand"
        if is_grouped(node) and weight.dim() == 2:
            return "it is a grouped matmul whose weight is not a stack"
        if base in self._written:
            # Backward would quantize it again, and get the changed values.
            return "the same call changes its weight in place"
        if weight.dtype not in DTYPES:
            return f"its dtype is {weight.dtype}; bfloat16, float16 and float32 can be rewritten"
        if any(is_always(size == 0) for size in (*weight.shape[-2:], *value(node).shape)):
            return "an operand is empty, so there is nothing to multiply"
        return None

    def _parameters(self, node: fx.Node) -> Iterator[Weight]:
        """The parameters that a weight is computed from."""
        pending, seen, base = [node], {node}, origin(node)
        while pending:
            node = pending.pop()
            if node in self._weights:
                yield self._weights[node]
            for source in node.all_input_nodes:
                is_weight = _Kind.CONSTANT < self._kinds[source] < _Kind.ACTIVATION
                if source not in seen and (is_weight or source is base):
                    seen.add(source)
                    pending.append(source)


def backward_readings(op: WeightMatmul, node: fx.Node) -> Iterator[tuple[Site, fx.Node, fx.Node]]:
    """Each role that a backward matmul might have, with the two operands that must then be equal.

    One that reads forward's weight is `grad_input`, and one that reads its input is `grad_weight`.
    """
    forward = op.sites[0]
    input = operands(forward.node)[1 - forward.right]
    for role, known in (("grad_input", op.weight), ("grad_weight", input)):
        for side, operand in enumerate(operands(node)):
            yield Site(role, node, side), known, operand


def _is_product(node: fx.Node) -> bool:
    return is_matmul(node) or is_grouped(node)


def _is_written_as_linear(node: fx.Node) -> bool:
    written = aot.written_as(node)
    # The matrix-vector products in a hook of nn.Linear, such as spectral_norm's, carry its name.
    with_vector = getattr(node.meta.get("original_aten"), "overloadpacket", None) is aten.mv
    return written is F.linear or (written is nn.Linear and not with_vector)
