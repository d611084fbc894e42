"""Keep linears visible as matmuls where torch would hide them in another op."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fp8_compile.compat.modules import FUSED_ATTENTION, FUSED_ENCODER_LAYER
from fp8_compile.ops import experts as expert_ops
from fp8_compile.passes.family import Context

aten = torch.ops.aten


def keep_matmuls(decompositions: Mapping[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """Inductor's decompositions, less those that turn a thin matmul into a multiply and a sum."""
    kept = {
        op: decomposition
        for op, decomposition in decompositions.items()
        if getattr(op, "overloadpacket", op) not in (aten.mm, aten.addmm, aten.bmm)
    }
    return {**kept, aten.mv.default: _mv}


def _mv(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.mm(matrix, vector.unsqueeze(1)).squeeze(1)


def decompose(graph: fx.Graph, context: Context) -> int:
    """Spell out the single ops that torch's attention and encoder layers become in inference.

    The same goes for the opaque op that the experts of transformers use, except in bfloat16.
    """
    spelled_out: dict[Any, Any] = {
        FUSED_ATTENTION: _attention,
        FUSED_ENCODER_LAYER: _encoder_layer,
    }
    if hasattr(torch.ops.transformers, "grouped_mm_fallback"):
        spelled_out[torch.ops.transformers.grouped_mm_fallback] = _grouped
    count = 0
    modules = graph.owning_module.modules() if graph.owning_module else ()
    for part in (x for x in modules if isinstance(x, fx.GraphModule)):
        for fused, replacement in spelled_out.items():
            for node in part.graph.find_nodes(op="call_function", target=fused):
                with part.graph.inserting_before(node):
                    call = part.graph.call_function(replacement, node.args, node.kwargs)
                node.replace_all_uses_with(call, propagate_meta=True)
                part.graph.erase_node(node)
                part.recompile()
                count += 1
    return count


def _grouped(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    return expert_ops.grouped_matmul(input, weight, offs)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    if query is key and key is value:
        projected = list(F.linear(query, qkv_weight, qkv_bias).chunk(3, -1))
    else:
        projected = list(map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3)))
    q, k, v = (x.unflatten(-1, (num_head, -1)).transpose(1, 2) for x in projected)
    # The fused op hides a position wherever the mask is not zero. Type 1 is a padding mask.
    visible = None if mask is None else (mask[:, None, None] if mask_type == 1 else mask) == 0
    weights = None
    if need_weights:
        scores = q @ k.mT * (embed_dim // num_head) ** -0.5
        weights = (scores if visible is None else scores.where(visible, -torch.inf)).softmax(-1)
        attended = weights @ v
        weights = weights.mean(1) if average_attn_weights else weights
    else:
        attended = F.scaled_dot_product_attention(q, k, v, visible)
    return F.linear(attended.transpose(1, 2).flatten(2), proj_weight, proj_bias), weights


def _encoder_layer(
    src: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return _attention(x, x, x, embed_dim, num_heads, *weights, mask, False, True, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, ffn_weight_1, ffn_bias_1)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), ffn_weight_2, ffn_bias_2)

    x = src
    for layer, weight, bias in (
        (attend, norm_weight_1, norm_bias_1),
        (feed_forward, norm_weight_2, norm_bias_2),
    ):
        if norm_first:
            x = x + layer(F.layer_norm(x, [embed_dim], weight, bias, eps))
        else:
            x = F.layer_norm(x + layer(x), [embed_dim], weight, bias, eps)
    return x
