"""Pick each matmul's kernel by its token count: in inference, and for a few in training.

few tokens, or a symbolic count    scaled_mm(x, q), scaled_mm(x, k) -> serving_mm(x, [q, k])
many tokens, weight-only           scaled_mm(x, w) -> mm(x, dequantize_weight(w).T)
"""

from collections.abc import Hashable

import torch
from torch import fx

from fp8_compile.config import devices
from fp8_compile.config.weight_format import Format
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops.linear_reference import ALIGNMENT
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.nodes import argument, arguments, emit, is_always, unpack, value
from fp8_compile.passes.graph.shared_input import sharing_an_input

aten = torch.ops.aten

_NEVER_REFUSED_TERMS = 4096


def small_batch(graph: fx.Graph, context: Context) -> int:
    def kind(node: fx.Node) -> Hashable | None:
        is_wanted = context.is_inference or _is_weight_only(node) or _may_be_refused(node)
        if not (is_wanted and _may_have_few_tokens(node)):
            return None
        return value(argument(node, "right")).dtype, value(argument(node, "right_scale")).dim()

    count = 0
    for group in list(sharing_an_input(graph, kind)):
        first = group[0]
        each = {x: [argument(node, x) for node in group] for x in ("right", "right_scale", "bias")}
        with graph.inserting_before(first):
            products = unpack(emit(first, linear_ops.serving_mm, *arguments(first, **each)))
        for node, product in zip(group, products, strict=True):
            node.replace_all_uses_with(product)
            graph.erase_node(node)
        count += len(group)
    for node in graph.find_nodes(op="call_function", target=linear_ops.scaled_mm):
        if _is_weight_only(node) and devices.facts(value(node).device).runs_triton:
            with graph.inserting_before(node):
                node.replace_all_uses_with(_dequantized_product(node))
            graph.erase_node(node)
            count += 1
    _read_as_bytes(graph)
    return count


def _read_as_bytes(graph: fx.Graph) -> None:
    """Keep FP8 out of every kernel of a card whose Triton lacks the type."""

    def is_lacking(node: fx.Node) -> bool:
        facts, dtype = devices.facts(value(node).device), value(node).dtype
        return facts.runs_triton and facts.in_kernels(dtype) != dtype

    for op in (linear_ops.serving_mm, linear_ops.dequantize, linear_ops.dequantize_weight):
        for node in graph.find_nodes(op="call_function", target=op):
            for data in node.all_input_nodes:
                if isinstance(value(data), torch.Tensor) and is_lacking(data):
                    with graph.inserting_before(node):
                        node.replace_input_with(
                            data, emit(node, aten.view.dtype, data, torch.uint8)
                        )
    # Inductor's own view would still give the kernel that reads it a pointer to FP8.
    for node in graph.find_nodes(op="call_function", target=aten.view.dtype):
        if is_lacking(node) or is_lacking(argument(node, 0)):
            node.meta["should_fallback"] = True


def _is_weight_only(matmul: fx.Node) -> bool:
    return argument(matmul, "left_scale") is None


def _may_be_refused(matmul: fx.Node) -> bool:
    """Whether a smaller token count could give the vendor a matmul that it has no kernel for.

    On Hopper, that happens to long fast sums with row scales and few results. `serving_mm` chooses
    in each call, and sums those precisely.
    """
    left, scale, right = (value(argument(matmul, name)) for name in ("left", "left_scale", "right"))
    facts = devices.facts(left.device)
    return (
        facts.wgmma
        and argument(matmul, "fast_accum") is None
        and not isinstance(left.size(0), int)
        and (value(matmul).dtype, scale.dim()) == (torch.bfloat16, 2)
        and left.dtype == right.dtype == facts.e4m3
        and is_always(right.size(0) % ALIGNMENT == 0)
        and is_always(right.size(1) > _NEVER_REFUSED_TERMS)
    )


def _may_have_few_tokens(matmul: fx.Node) -> bool:
    facts = devices.facts(value(matmul).device)
    block = Format.parse(argument(matmul, "format")).block
    tokens, weight = value(matmul).size(0), value(argument(matmul, "right"))
    has_kernel = facts.runs_triton if _is_weight_only(matmul) else facts.native
    if not has_kernel or not all(isinstance(size, int) for size in weight.shape):
        return False
    # The kernel's steps along K are multiples of 32 columns, and must not straddle blocks.
    if block and block[1] % 32:
        return False
    most = facts.own_tokens(_is_weight_only(matmul), weight.size(0), bool(block))
    return not isinstance(tokens, int) or tokens <= most


def _dequantized_product(matmul: fx.Node) -> fx.Node:
    names = "left", "right", "right_scale", "bias", "format", "dtype"
    x, data, scale, bias, *settings = (argument(matmul, name) for name in names)
    weight = emit(matmul, linear_ops.dequantize_weight, data, scale, value(x).size(1), *settings)
    weight = emit(matmul, aten.permute.default, weight, [1, 0])
    if bias is None:
        return emit(matmul, aten.mm.default, x, weight)
    return emit(matmul, aten.addmm.default, bias, x, weight)
