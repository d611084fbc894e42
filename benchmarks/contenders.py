"""The ways to serve a model that the benchmarks compare."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

import fp8_compile
from benchmarks import command
from fp8_compile.compat.inductor import compile_fx

BASELINE = "bf16 Inductor"
SAGE = "SageAttention"
RECIPES = ("rowwise", "tensorwise", "weight_only", "blockwise")
# "fp8" is the one-line call, "cached" adds cache_weights=True, and "quantize_" converts first.
WAYS = ("torchao", "fp8", "cached", "quantize_")


def names(recipes: list[str], ways: Sequence[str]) -> list[str]:
    offered = [way for way in ways if way != "torchao" or command.HAS_TORCHAO]
    found = (f"{way} {recipe}" for recipe in recipes for way in offered)
    # torchao's block-scaled matmul takes too long to give its first result.
    return [BASELINE, *(name for name in found if name != "torchao blockwise")]


def runs(name: str, device: str = "cuda") -> bool:
    """Whether the card can run a contender. If not, a line says why it is left out."""
    way, recipe = name.split()
    if way != "torchao":
        return name == BASELINE or command.recipe_runs(name, recipe, device)

    @torch.no_grad()
    def trial() -> None:
        model = nn.Sequential(nn.Linear(256, 256, device=device, dtype=torch.bfloat16))
        _convert_with_torchao(model, recipe)
        model(torch.ones(32, 256, device=device, dtype=torch.bfloat16))

    return command.peer_runs(name, trial)


def trains_with_torchao(recipe: str, device: str = "cuda") -> bool:
    """As `runs`, for torchao's training."""

    def trial() -> None:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        model = nn.Sequential(nn.Linear(256, 256, device=device, dtype=torch.bfloat16))
        convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name(recipe))
        x = torch.ones(32, 256, device=device, dtype=torch.bfloat16, requires_grad=True)
        model(x).backward(x.detach())

    return command.HAS_TORCHAO and command.peer_runs(f"torchao {recipe}", trial)


@torch.library.custom_op("benchmarks::sage_attention", mutates_args=())
def sage_attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> Tensor:
    from sageattention import sageattn

    # Its own smoothing would write to the keys.
    key = key - key.mean(2, keepdim=True)
    return sageattn(query, key, value, is_causal=is_causal, smooth_k=False)


sage_attention.register_fake(lambda query, *_: query.new_empty(query.shape))


def sage_runs(device: str = "cuda") -> bool:
    x = torch.ones(1, 1, 128, 128, device=device, dtype=torch.bfloat16)
    return command.peer_runs(SAGE, partial(sage_attention, x, x, x, False))


def with_sage_attention(module: fx.GraphModule, inputs: list[Any]) -> Any:
    """A backend: Inductor with SageAttention. Attention must have no mask and the usual scale."""
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        given = dict(zip(("query", "key", "value"), node.args, strict=False)) | node.kwargs
        node.target, node.kwargs = torch.ops.benchmarks.sage_attention.default, {}
        node.args = given["query"], given["key"], given["value"], given.get("is_causal", False)
    module.recompile()
    return compile_fx(module, inputs)


def prepare(
    name: str, model: nn.Module, mode: str | None = None, least_side: int = 0
) -> dict[str, Any]:
    """Convert `model` in place if this contender does, and give its arguments to torch.compile.

    torchao gets only the weights with no side under `least_side`, since it is slow on narrow ones.
    """
    way, recipe = name.split()
    if way == "fp8":
        return {"backend": "fp8", "options": {"recipe": recipe, "mode": mode}}
    if way == "cached":
        # Many tokens would otherwise be left in bf16, which is no slower than weight-only.
        options = {"recipe": recipe, "mode": mode, "force": recipe == "weight_only"}
        return {"backend": "fp8", "options": {**options, "cache_weights": True}}
    if way == "quantize_":
        fp8_compile.quantize_(model, {"recipe": recipe})
        return {"backend": "fp8", "mode": mode}
    if way == "torchao":
        _convert_with_torchao(model, recipe, least_side)
    return {"mode": mode}


def _convert_with_torchao(model: nn.Module, recipe: str, least_side: int = 0) -> None:
    from torchao import quantization as ao

    def is_selected(module: nn.Module, fqn: str) -> bool:
        is_wide = isinstance(module, nn.Linear) and min(module.weight.shape) >= least_side
        return is_wide and fqn != "lm_head"

    if recipe == "weight_only":
        config = ao.Float8WeightOnlyConfig(set_inductor_config=False)
    else:
        config = ao.Float8DynamicActivationFloat8WeightConfig(
            granularity=ao.PerRow() if recipe == "rowwise" else ao.PerTensor(),
            set_inductor_config=False,
        )
    ao.quantize_(model, config, is_selected)
