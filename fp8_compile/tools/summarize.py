"""`summarize`: print rewritten graphs as short text that a test can compare."""

import operator
from collections import Counter
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, fx

from fp8_compile.compat import aot
from fp8_compile.passes.graph.nodes import CAST, is_fp8_op, is_matmul, is_view
from fp8_compile.report import Report

_SHORT_DTYPES = {"e4m3fn": "e4m3", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}
# An op whose name starts with one of these gives another form of its first argument.
_CONVERSIONS = ("amax", "quantize", "dequantize", "snapshot")
# The results of a quantize op, in order. An FP8 tensor gets its ".data" when it is printed.
_SUFFIXES = ("", ".scale", ".T", ".T.scale", ".amax")
# What a tensor is called, by the name of the argument that it is passed as. Any other argument of
# an FP8 op lends its own name. A plain matmul does not say which of its operands is the weight.
_FP8_NAMES = {"left": "input", "right": "weight", "tables": "table"}
_MATMUL_NAMES = {2: ("left", "right"), 3: ("bias", "left", "right")}


def summarize(*graphs: Report | fx.GraphModule | fx.Graph, all_ops: bool = False) -> str:
    """Return one line for each FP8 op and each matmul of the graphs, or of a report's graphs.

    Tensors are named for their part in a linear, such as `input`, `weight.scale` or `grad_output`.
    `.T` marks a transposed copy, and a second weight is `weight2`, and so on. A tensor's dtype
    and shape are given where it first appears. Give a backward graph after its forward graph, from
    which it takes its names.

    With `all_ops`, every other op but the views is listed too, which may vary with torch's version.
    """
    names, lines = _Names(), []
    for position, graph in enumerate(_plain_graphs(graphs)):
        is_backward = any(map(aot.is_tangent, graph.nodes))
        if position:
            lines.append("--- backward" if is_backward else "--- forward")
        names.add(graph, is_backward)
        for node in filter(_is_op, graph.nodes):
            if is_fp8_op(node) or is_matmul(node) or (all_ops and not is_view(node)):
                lines.append(_line(node, names))
    return "\n".join(lines)


def _plain_graphs(given: tuple[object, ...]) -> Iterator[fx.Graph]:
    for item in given:
        if not isinstance(item, Report | fx.GraphModule | fx.Graph):
            raise ValueError(
                "summarize takes a report or its graphs, as in summarize(*report.graphs), not a "
                f"{type(item).__name__}."
            )
        for graph in item.graphs if isinstance(item, Report) else [item]:
            yield graph if isinstance(graph, fx.Graph) else graph.graph


class _Names:
    """The names of tensors, by the identity of their example values.

    A tensor that forward saves has the same example value in the backward graph.
    """

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self.counts: Counter[str] = Counter()
        self.last_kinds: dict[str, str] = {}

    def add(self, graph: fx.Graph, is_backward: bool) -> None:
        """Name each tensor for the first op that reads it, and then all that is made from it."""
        gradients: set[fx.Node] = set()
        for node in graph.nodes:
            if aot.is_tangent(node) or gradients.intersection(node.all_input_nodes):
                gradients.add(node)
        for node, name in _operands(graph):
            source = self._source(node)
            if is_backward and name in ("input", "weight", "left", "right"):
                name = "grad_output" if source in gradients else _plain_name(source, is_backward)
            self._give(source, name)
        for data, scale in _scales(graph):
            if _key(self._source(scale)) not in self.names:
                self.names[_key(self._source(scale))] = f"{self._stem(data, is_backward)}.scale"
        for node in graph.nodes:
            if "val" in node.meta and _key(node) not in self.names:
                self.names[_key(node)] = self._derived(node, is_backward)

    def describe(self, node: fx.Node) -> str:
        """The name of a tensor, with its dtype and shape unless its last mention had the same."""
        name, kind = self.names[_key(node)], _text(node.meta["val"])
        name += ".data" if _is_fp8(node.meta["val"]) else ""
        is_new = self.last_kinds.get(name) != kind
        self.last_kinds[name] = kind
        return f"{name}: {kind}" if is_new else name

    def note_results(self, node: fx.Node) -> None:
        """The line of `node` shows the dtypes and shapes of its results."""
        for result in [node, *(x for x in node.users if x.target is operator.getitem)]:
            if _is_tensor(result):
                self.describe(result)

    def _source(self, node: fx.Node) -> fx.Node:
        while _key(node) not in self.names and _is_another_form(node):
            node = node.all_input_nodes[0]
        return node

    def _give(self, node: fx.Node, name: str) -> None:
        if _key(node) not in self.names:
            self.counts[name] += 1
            self.names[_key(node)] = name + str(self.counts[name] if self.counts[name] > 1 else "")

    def _stem(self, node: fx.Node, is_backward: bool) -> str:
        source = self._source(node)
        return self.names.get(_key(source), _plain_name(source, is_backward)).partition(".")[0]

    def _derived(self, node: fx.Node, is_backward: bool) -> str:
        if not _is_another_form(node):
            return _plain_name(node, is_backward)
        if not _is_conversion(node.all_input_nodes[0] if _is_item(node) else node):
            return self.names[_key(node.all_input_nodes[0])]
        stem = self._stem(node, is_backward)
        return stem + _suffix(node) if _is_item(node) else stem


def _operands(graph: fx.Graph) -> Iterator[tuple[fx.Node, str]]:
    """Each tensor that an FP8 op or a matmul reads, with the name that this reader suggests."""
    for node in filter(is_fp8_op, graph.nodes):
        for argument, given in _arguments(node)[1 if _is_conversion(node) else 0 :]:
            if not argument.name.endswith(("scale", "amax", "factor", "factors")):
                name = _FP8_NAMES.get(argument.name, argument.name)
                yield from ((x, name) for x in _listed(given) if _is_tensor(x))
    for node in filter(is_matmul, graph.nodes):
        yield from zip(node.args, _MATMUL_NAMES[len(node.args)], strict=True)


def _scales(graph: fx.Graph) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Each `data` and `scale` that an op reads together. A cached copy has them as two inputs."""
    for node in filter(is_fp8_op, graph.nodes):
        given = {argument.name: x for argument, x in _arguments(node) if _is_tensor(x)}
        for data, scale in (("left", "left_scale"), ("right", "right_scale"), ("data", "scale")):
            if data in given and scale in given:
                yield given[data], given[scale]


def _suffix(result: fx.Node) -> str:
    """What one result of a conversion adds to the name of the matrix that was converted."""
    op, index = result.all_input_nodes[0], cast(int, result.args[1])
    given = {argument.name: x for argument, x in _arguments(op)}
    if "over" in given:
        return ".T.amax" if given["over"][index] == "columns" else ".amax"
    is_transposed = given.get("transpose") or _op_name(op).endswith("_transposed")
    return (".T" if is_transposed else "") + _SUFFIXES[index]


def _plain_name(node: fx.Node, is_backward: bool) -> str:
    if node.op == "placeholder":
        return "grad_output" if aot.is_tangent(node) else "saved" if is_backward else "argument"
    node = node.all_input_nodes[0] if _is_item(node) else node
    if is_matmul(node) or (is_fp8_op(node) and _op_name(node).endswith("_mm")):
        return "gradient" if is_backward else "output"
    return _op_name(node) if _is_op(node) else "constant"


def _line(node: fx.Node, names: _Names) -> str:
    def show(given: Any) -> str:
        if isinstance(given, list | tuple):
            return show(given[0]) if len(given) == 1 else f"[{', '.join(map(show, given))}]"
        return names.describe(given) if _is_tensor(given) else _text(given)

    results = _listed(node.meta.get("val"))
    shown = []
    for argument, given in _arguments(node):
        # False is a choice of its own where the argument may also be None.
        is_off = given is None or (given is False and str(argument.type) == "bool")
        if is_off or (argument.name == "dtype" and given == getattr(results[0], "dtype", None)):
            continue
        is_operand = any(map(_is_tensor, _listed(given))) and not argument.has_default_value()
        shown.append(show(given) if is_operand else f"{argument.name}={show(given)}")
    names.note_results(node)
    return f"{_op_name(node)}({', '.join(shown)}) -> {', '.join(map(_text, results))}"


def _text(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{_text(value.dtype)}[{', '.join(map(_text, value.shape))}]"
    if isinstance(value, torch.dtype):
        name = str(value).removeprefix("torch.").removeprefix("float8_")
        return _SHORT_DTYPES.get(name, name)
    # The name of a dynamic size's symbol is not stable.
    return "?" if isinstance(value, torch.SymInt | fx.Node) else str(value)


def _arguments(node: fx.Node) -> list[tuple[Any, Any]]:
    """The entries of the op's schema that the node passes, each with its value."""
    schema = aot.schema_arguments(node.target)
    keywords = [(x, node.kwargs[x.name]) for x in schema if x.name in node.kwargs]
    return [*zip(schema, node.args, strict=False), *keywords]


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _key(node: fx.Node) -> int:
    return id(node.meta.get("val", node))


def _op_name(node: fx.Node) -> str:
    return str(node.target).split(".")[1]


def _is_op(node: fx.Node) -> bool:
    return isinstance(node.target, aot.OpOverload)


def _is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def _is_tensor(given: Any) -> bool:
    return isinstance(given, fx.Node) and isinstance(given.meta.get("val"), Tensor)


def _is_fp8(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.element_size() == 1


def _is_conversion(node: fx.Node) -> bool:
    return is_fp8_op(node) and _op_name(node).startswith(_CONVERSIONS)


def _is_another_form(node: fx.Node) -> bool:
    """Whether a node is a view, a cast or a quantized form of the first node that it reads."""
    if _is_item(node) and _is_conversion(node.all_input_nodes[0]):
        return True
    return _is_conversion(node) or is_view(node) or node.target is CAST
