"""Find the calls of `scaled_dot_product_attention`, whichever of its kernels torch has chosen."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fp8_compile.compat import aot
from fp8_compile.config.selection import DTYPES
from fp8_compile.ops.attention.reference import WIDTHS
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.candidates import Site, WeightMatmul
from fp8_compile.passes.graph.nodes import (
    argument,
    is_always,
    is_derivative,
    operands,
    results,
    value,
)
from fp8_compile.passes.graph.pointwise_chain import is_pointwise
from fp8_compile.passes.graph.repeated_heads import unrepeated

aten = torch.ops.aten

_OWN_STEPS = "torch computes it step by step, as it does for types and shapes with no kernel"


@dataclass(kw_only=True)
class Attention(WeightMatmul):
    """`weight` is its keys, and `tokens` counts the queries of a head."""

    scale: float = 1.0
    is_causal: bool = False

    def operands(self) -> tuple[fx.Node, fx.Node, fx.Node, fx.Node | None]:
        """The query, key, value and mask, as they are after any rewrite of what makes them."""
        return _operands(self.sites[0].node)


def _operands(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node, fx.Node | None]:
    given = aot.named_arguments(node)
    return given["query"], *unrepeated(node), given.get("attn_bias") or given.get("attn_mask")


def find_attention(graph: fx.Graph, context: Context) -> list[Attention]:
    found, calls = [], set()
    for node in (x for x in graph.nodes if not is_derivative(x)):
        if aot.is_attention(node):
            found.append(_describe(node, context))
        elif (
            node.target is aten.bmm.default
            and aot.written_as(node) is F.scaled_dot_product_attention
        ):
            if (call := str(node.meta.get("from_node"))) not in calls:
                found.append(_candidate(node, *operands(node), context))
                found[-1].obstacle = _OWN_STEPS
            calls.add(call)
    return found


def _candidate(node: fx.Node, query: fx.Node, key: fx.Node, context: Context) -> Attention:
    n_queries, (n_keys, width) = value(query).size(-2), value(key).shape[-2:]
    return Attention(
        fqn=context.inputs.caller(aot.module_ids(node)),
        sites=[Site("output", node)],
        weight=key,
        input_shape=tuple(value(query).shape),
        weight_shape=tuple(value(key).shape),
        is_served=context.is_served,
        tokens=n_queries,
        in_features=width,
        out_features=n_keys,
        estimated_tokens=torch.sym_min(n_queries, n_keys),
    )


def _describe(node: fx.Node, context: Context) -> Attention:
    given = aot.named_arguments(node)
    op = _candidate(node, *_operands(node)[:2], context)
    op.is_causal, op.obstacle = given["is_causal"], _obstacle(op, given)
    if not op.obstacle:
        op.scale = int(op.in_features) ** -0.5 if given["scale"] is None else given["scale"]
    return op


def _obstacle(op: Attention, given: dict[str, Any]) -> str | None:
    *tensors, mask = op.operands()
    query, key, values = map(value, tensors)  # type: ignore[arg-type]
    widths = {x.size(-1) if isinstance(x.size(-1), int) else None for x in (query, values)}
    if not op.is_served:
        return "attention with gradients has no FP8 kernel"
    if len(widths) > 1 or not widths <= set(WIDTHS):
        return f"its heads are not all {' or all '.join(map(str, WIDTHS))} wide, with a fixed width"
    if query.dtype not in DTYPES:
        return f"its dtype is {query.dtype}; bfloat16, float16 and float32 can be rewritten"
    if given["dropout_p"] or set(results(op.sites[0].node)) - {0}:
        return "it has dropout, or its log-sum-exp is read"
    if not (given["scale"] is None or (isinstance(given["scale"], float) and given["scale"] > 0)):
        return "its scale is not a constant above zero"
    if mask and (given["is_causal"] or not _is_padding(mask)):
        return "its mask may differ between queries or heads, as a padding mask does not"
    is_flash_causal = op.sites[0].node.target is aot.FLASH_ATTENTION and given["is_causal"]
    if is_flash_causal and not is_always(query.size(2) == key.size(2)):
        return "its causal mask ends at the last key, as that of causal_lower_right does"
    if not all(aot.size_hint(x.numel()) for x in (query, key)):
        return "it is empty, or its sizes depend on data"
    if not all(is_always(x.size(0) == query.size(0)) for x in (key, values)):
        return "its keys are shared by several samples"
    return None


def _is_padding(mask: fx.Node) -> bool:
    return all(_is_constant_along(mask, dim) for dim in (-3, -2))


def _is_constant_along(node: Any, dim: int, depth: int = 16) -> bool:
    """`dim` counts from the end, as broadcasting does, and is not the last dimension."""
    x = value(node) if isinstance(node, fx.Node) else None
    if not isinstance(x, torch.Tensor) or x.dim() < -dim:
        return True
    if is_always(x.size(dim) == 1) or is_always(x.stride(dim) == 0):
        return True
    keeps_places = node.target in (aten.expand.default, aten.slice.Tensor) or (
        node.target is aten.constant_pad_nd.default and len(argument(node, "pad")) == 2
    )
    if not depth or not (keeps_places or is_pointwise(node)):
        return False
    return all(_is_constant_along(source, dim, depth - 1) for source in node.all_input_nodes)
