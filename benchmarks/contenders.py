"""The ways to serve a model that the benchmarks compare."""

from typing import Any

from torch import nn

import fp8_compile
from benchmarks.command import HAS_TORCHAO

BASELINE = "bf16 Inductor"
RECIPES = ("rowwise", "tensorwise", "weight_only")


def names(recipes: list[str], ways: tuple[str, ...]) -> list[str]:
    """`ways` are among "torchao", "fp8" for the one-line call, and "quantize_"."""
    offered = [way for way in ways if way != "torchao" or HAS_TORCHAO]
    return [BASELINE, *(f"{way} {recipe}" for recipe in recipes for way in offered)]


def prepare(name: str, model: nn.Module, mode: str | None = None) -> dict[str, Any]:
    """Convert `model` in place if this contender does, and give its arguments to torch.compile."""
    way, recipe = name.split()
    if way == "fp8":
        return {"backend": "fp8", "options": {"recipe": recipe, "mode": mode}}
    if way == "quantize_":
        fp8_compile.quantize_(model, {"recipe": recipe})
        return {"backend": "fp8", "mode": mode}
    if way == "torchao":
        _convert_with_torchao(model, recipe)
    return {"mode": mode}


def _convert_with_torchao(model: nn.Module, recipe: str) -> None:
    from torchao import quantization as ao

    def is_selected(module: nn.Module, fqn: str) -> bool:
        return isinstance(module, nn.Linear) and fqn != "lm_head"

    if recipe == "weight_only":
        config = ao.Float8WeightOnlyConfig(set_inductor_config=False)
    else:
        config = ao.Float8DynamicActivationFloat8WeightConfig(
            granularity=ao.PerRow() if recipe == "rowwise" else ao.PerTensor(),
            set_inductor_config=False,
        )
    ao.quantize_(model, config, is_selected)
