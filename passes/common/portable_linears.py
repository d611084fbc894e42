"""linear(x, dequantize_weight(data, scale)) -> portable_linear(x, data, scale), for `export`.

It runs on an exported graph, which has no backward and is not lowered by this package.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fp8_compile.config.weight_format import Scheme
from fp8_compile.ops import linear as linear_ops
from fp8_compile.passes.common.realize_residuals import is_residual_stream
from fp8_compile.passes.graph.nodes import value
from fp8_compile.stored.portable_linear import portable_linear, quantize_input

aten = torch.ops.aten

_COPIES = ("to", "_to_copy", "clone", "contiguous", "alias", "detach")
_VIEWS = ("t", "numpy_T", "mT", "permute", "transpose", "slice", "narrow")
_SPLITS = ("split", "split_with_sizes", "chunk")
# For each matmul, the positions of its input and its weight.
_MATMULS = {"linear": (0, 1), "mm": (0, 1), "matmul": (0, 1), "addmm": (1, 2)}
_QUANTIZES, _IS_PRODUCT = "fp8_quantizes", "fp8_is_product"


@dataclass(frozen=True)
class PortableWeight:
    """A quantized weight whose parts are inputs of the graph."""

    fqn: str
    scheme: Scheme
    fast_accum: bool
    input_scale: fx.Node | None = None


def rewrite_portable_linears(graph: fx.Graph, weights: Mapping[fx.Node, PortableWeight]) -> int:
    """`weights` are by the input that holds their data. A use that is no linear is an error."""
    count = 0
    for node in graph.find_nodes(op="call_function", target=linear_ops.dequantize_weight):
        weight, data = weights[node.args[0]], value(node)  # type: ignore[index]
        if weight.scheme.recipe.output and weight.scheme.recipe.output.left:
            count += _follow(node, torch.empty(data.shape, device="meta"), node, weight)
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        is_stream = is_residual_stream(node, lambda x: x.meta.get(_IS_PRODUCT))
        if is_stream and value(node).is_contiguous():
            node.target = _written_sum
    return count


def _written_sum(*args: Any, **kwargs: Any) -> Tensor:
    """Inductor writes out what `as_strided` reads. On a vector, that op changes nothing."""
    # A call may bring other strides than the example had. If not, Inductor drops this copy.
    total = aten.add.Tensor(*args, **kwargs).clone(memory_format=torch.contiguous_format)
    return total.view(-1).as_strided([total.numel()], [1]).view(total.shape)


def _follow(node: fx.Node, view: Any, source: fx.Node, weight: PortableWeight) -> int:
    """Rewrite the matmuls that read `node`. `view` is laid out in the weight as `node` is."""
    count = 0
    for user in list(node.users):
        target: Any = user.target
        name = getattr(target, "overloadpacket", target).__name__ if callable(target) else target
        if name in _COPIES:
            count += _follow(user, view, source, weight)
        elif name in _VIEWS + _SPLITS or target is operator.getitem:
            count += _follow(user, target(view, *user.args[1:], **user.kwargs), source, weight)
        elif name == "_assert_tensor_metadata":
            user.graph.erase_node(user)
        elif name in _MATMULS and (rows := _rows_read(user, name, node, view, source)):
            _rewrite(user, name, source, weight, rows)
            count += 1
        elif name != "embedding":
            raise ValueError(
                f"export cannot run {weight.fqn} in FP8: its weight is read by {target}, and not "
                "as whole rows by a linear. Exclude it, or give it the recipe 'weight_only'."
            )
    return count


def _rows_read(
    matmul: fx.Node, name: str, node: fx.Node, view: Tensor, source: fx.Node
) -> range | None:
    input, weight = (matmul.args[position] for position in _MATMULS[name])
    view, columns = view if name == "linear" else view.T, value(source).size(1)
    start, inside = divmod(int(view.storage_offset()), columns)
    is_whole_rows = not inside and view.size(1) == columns and view.is_contiguous()
    is_plain = weight is node and input is not node and not matmul.kwargs
    return range(start, start + len(view)) if is_whole_rows and is_plain else None


def _rewrite(
    matmul: fx.Node, name: str, source: fx.Node, weight: PortableWeight, rows: range
) -> None:
    dtype, input = value(matmul).dtype, matmul.args[_MATMULS[name][0]]
    bias = matmul.args[0] if name == "addmm" else (*matmul.args, None)[2]

    def linear(x: Tensor, bias: Tensor | None, *operands: Any) -> Tensor:
        quantized, data, scale = operands
        product = portable_linear(quantized, data, scale, dtype, rows, weight.fast_accum)
        product = product.view(*x.shape[:-1], len(rows))
        return product if bias is None else product + bias.to(dtype)

    quantized = _quantized(input, weight, dtype)  # type: ignore[arg-type]
    matmul.target, matmul.args = linear, (input, bias, quantized, *source.args[:2])
    matmul.meta[_IS_PRODUCT] = True


def _quantized(input: fx.Node, weight: PortableWeight, dtype: torch.dtype) -> fx.Node:
    """The node that quantizes an input. Its linears share it, since Inductor would not."""
    key = weight.scheme, weight.input_scale, dtype
    for user in input.users:
        if user.meta.get(_QUANTIZES) == key:
            return user

    def quantize(x: Tensor, input_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        return quantize_input(x.to(dtype), input_scale, weight.scheme)

    with input.graph.inserting_before(min(input.users)):
        node = input.graph.call_function(quantize, (input, weight.input_scale))
    node.meta[_QUANTIZES] = key
    return node
