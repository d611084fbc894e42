"""Weights that need no quantize in the graph: quantized ones, and those with a cached FP8 copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from fp8_compile.compat import aot
from fp8_compile.config import devices, selection
from fp8_compile.config.weight_format import Scheme
from fp8_compile.model.graph_inputs import GraphInputs
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops import linear_reference as reference
from fp8_compile.passes.graph.nodes import argument, chain, emit, is_view, origin, value
from fp8_compile.passes.graph.recompute import never_save

aten = torch.ops.aten

_RESHAPES = (aten.view.default, aot.UNSAFE_VIEW)


@dataclass(frozen=True)
class Stored:
    """The graph's inputs for a quantized weight."""

    scheme: Scheme
    data: fx.Node
    scale: fx.Node
    input_scale: fx.Node | None
    # Which of its rows a matmul reads. None where it reads something other than whole rows.
    rows: range | None


class View(NamedTuple):
    """A matrix as a view of `base`, apart from casts."""

    base: fx.Node
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


def stored_scheme(dequantize: fx.Node, inputs: GraphInputs) -> Scheme | None:
    """The scheme of the graph's input that a `dequantize_weight` reads."""
    if not is_whole_weight(dequantize):
        return None
    index = aot.input_index(origin(argument(dequantize, "data")))
    return inputs.weights[index].scheme if index in inputs.weights else None


def find_stored(weight: fx.Node, side: int, inputs: GraphInputs) -> Stored | None:
    """The quantized weight behind `weight`, which is operand `side` of a forward matmul."""
    node = origin(weight)
    if node.target is not linear_ops.dequantize_weight or not is_whole_weight(node):
        return None
    data, scale = (origin(argument(node, name)) for name in ("data", "scale"))
    index, scheme = aot.input_index(data), stored_scheme(node, inputs)
    if scheme is None or value(data).device != value(weight).device:
        return None
    parts = (x for x in node.graph.find_nodes(op="placeholder") if aot.input_index(x) == index)
    input_scale = next((x for x in parts if aot.input_part(x) == "input_scale"), None)
    block = scheme.format.block
    rows = rows_read(weight, side, block)
    # FSDP gathers a weight as it lies, which for a Conv1D is `[in_features, out_features]`.
    is_symmetric = block[0] == block[1] if block else value(scale).dim() == 1
    lies_across = rows_read(weight, 1 - side, block) == range(value(data).size(0))
    if rows is None and is_symmetric and lies_across:
        with node.graph.inserting_before(node):
            data, scale = transposed_copy(node, data, scale, argument(node, "columns"))
        rows = range(value(data).size(0))
    return Stored(scheme, data, scale, input_scale, rows)


def transposed_copy(beside: fx.Node, data: fx.Node, scale: fx.Node, columns: int) -> list[fx.Node]:
    """`data` and `scale` of a weight's transpose. A scale covers the tensor or a square block."""

    def op(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        never_save(node := emit(beside, target, *args, **kwargs))
        return node

    def transposed(x: fx.Node) -> fx.Node:
        x = op(aten.permute.default, x, [1, 0])
        return op(aten.clone.default, x, memory_format=torch.contiguous_format)

    rows, dtype = value(data).size(0), value(data).dtype
    # As bytes, since Triton has no FP8 zero to pad with.
    data = op(aten.view.dtype, data, torch.uint8)
    if columns < value(data).size(1):
        data = op(aten.slice.Tensor, data, 1, 0, columns)
    if padding := reference.padded(rows) - rows:
        data = op(aten.constant_pad_nd.default, data, [0, 0, 0, padding])
    data = op(aten.view.dtype, transposed(data), dtype)
    return [data, transposed(scale) if value(scale).dim() == 2 else scale]


def is_whole_weight(dequantize: fx.Node) -> bool:
    """Whether it dequantizes a whole weight, and not the rows that an embedding has looked up."""
    return origin(argument(dequantize, "data")).op == "placeholder"


def rows_read(weight: fx.Node, side: int, block: Sequence[int] | None) -> range | None:
    """The rows of a quantized weight that are operand `side` of a matmul, if it is whole rows."""
    view = as_view(weight)
    if view is None:
        return None
    step = -1 if side else 1
    (count, columns), strides = view.size[-2:][::step], view.stride[-2:][::step]
    start, inside = divmod(view.offset, columns)
    if inside or columns != value(view.base).size(1):
        return None
    if (count > 1 and strides[0] != columns) or (columns > 1 and strides[1] != 1):
        return None
    return None if block and start % block[0] else range(start, start + count)


def as_view(node: fx.Node) -> View | None:
    """`node` as one view of its origin, skipping any casts. None if no single view gives it."""
    *steps, base = chain(node)
    x = value(base)
    for step in reversed(steps):
        if not is_view(step):
            # A copy is rounded through one dtype at most: the one that the matmul reads.
            if value(step).dtype not in (value(node).dtype, x.dtype):
                return None
        elif step.target is aten.view.dtype or (
            step.target is aten.as_strided.default
            and _layout(x) != _layout(value(argument(step, 0)))
        ):
            return None
        elif step.target in _RESHAPES and not x.is_contiguous():
            if _layout(x)[0] != _layout(value(argument(step, 0)))[0]:
                return None
            x = x.as_strided(value(step).shape, value(step).stride())
        else:
            args, kwargs = fx.map_arg((step.args[1:], step.kwargs), value)
            with aot.detect_fake_mode([value(base)]):  # type: ignore[union-attr]
                x = step.target(x, *args, **kwargs)  # type: ignore[operator]
    offset = x.storage_offset() - value(base).storage_offset()
    numbers = [*x.shape[-2:], *x.stride()[-2:], offset]
    if not all(isinstance(number, int) for number in numbers):
        return None
    return View(base, tuple(numbers[:2]), tuple(numbers[2:4]), offset)


def _layout(x: torch.Tensor) -> tuple[Any, Any]:
    return list(map(aot.size_key, x.stride())), aot.size_key(x.storage_offset())


def steady_inputs(graph: fx.Graph, inputs: GraphInputs) -> set[fx.Node]:
    """The inputs that nothing changes between forward and backward: the trained parameters."""
    nodes = graph.find_nodes(op="placeholder")
    trained = {node for node in nodes if aot.input_index(node) in inputs.trained}
    return trained - aot.written_inputs(graph)


def cacheable_inputs(graph: fx.Graph, inputs: GraphInputs) -> set[fx.Node]:
    """The inputs that can have a cached FP8 copy."""
    found = set()
    for node in graph.find_nodes(op="placeholder"):
        if aot.input_index(node) in inputs.lasting and not aot.is_tangent(node):
            x = value(node)
            # A GPU that we do not know has no kernel to keep a copy fresh without a host sync.
            facts = devices.facts(x.device)
            can_refresh = facts.runs_triton or facts.name == devices.CPU.name
            if can_refresh and x.dtype in selection.DTYPES:
                found.add(node)
    return found - aot.written_inputs(graph)
