"""Run a matmul by a quantized weight on its FP8 bytes, in a call that is not compiled."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_compile.config import devices, selection
from fp8_compile.config.recipes import RECIPES, Recipe
from fp8_compile.ops.library import launchers

aten = torch.ops.aten

MATMULS = (aten.mm.default, aten.addmm.default)
# An open report adds a function here, which gets the input, the weight and the recipe of each call.
watchers: list[Callable[[Tensor, Tensor, Recipe], None]] = []


def run(args: Sequence[Any]) -> Tensor | None:
    """`args` end with a whole quantized weight, transposed. None where there is no kernel."""
    *bias, x, weight = args
    scheme, data = weight.scheme, weight.qdata
    if type(x) is not Tensor or type(data) is not Tensor or not (x.numel() and data.numel()):
        return None
    facts, format = devices.facts(x.device), scheme.format
    has_kernel = facts.runs_triton and not (format.block and format.block[1] % 32)
    if not has_kernel or scheme.matrix_rows or not (facts.native or data.dtype == facts.e4m3):
        return None
    # Torch raises the error for operands that do not go together.
    if x.shape[1:] != weight.shape[:1] or x.dtype not in selection.DTYPES:
        return None
    if any(y.dtype != weight.dtype or y.device != data.device for y in (x, *bias)):
        return None
    if any(
        type(y) not in (Tensor, torch.nn.Parameter) or y.shape != weight.shape[1:] for y in bias
    ):
        return None
    # With few tokens the host is the limit, so the input stays as it is, which spares a launch.
    is_weight_only = (
        len(x) <= facts.few_tokens(True, len(data))
        or scheme.recipe.output.left is None
        or not scheme.has_recipes_block
        or bool(selection.lacks(facts, scheme.recipe))
    )
    for watcher in watchers:
        watcher(x, weight, RECIPES["weight_only"] if is_weight_only else scheme.recipe)
    return launchers.linear(x, data, weight.scale, *(bias or [None]), format, is_weight_only)
