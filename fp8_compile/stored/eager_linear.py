"""Run a matmul by a quantized weight on its FP8 bytes, in a call that is not compiled.

Eager decoding is bound by the host. So all that sizes and types decide is worked out once for each
kind of call.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from fp8_compile.config import devices, selection
from fp8_compile.config.recipes import RECIPES, Recipe
from fp8_compile.ops.library import launchers

# An open report adds a function here, which gets the input, the weight and the recipe of each call.
watchers: list[Callable[[Tensor, Tensor, Recipe], None]] = []

Plan = tuple[Recipe, Callable[..., Tensor]]
_plans: dict[Hashable, Plan | None] = {}
# Each length of a prompt adds a few.
_MOST_PLANS = 4096


def run(x: Tensor, weight: Any, bias: Tensor | None, is_linear: bool) -> Tensor | None:
    """`F.linear`, or else x @ weight + bias, for any view of a quantized weight.

    It gives None where there is no kernel.
    """
    data, scale = weight.qdata, weight.scale
    if type(x) is not Tensor or type(data) is not Tensor or x.is_nested:
        return None
    if (device := x.device) != data.device:
        return None
    facts = devices.facts(device)
    # Schemes are shared and never freed, and hashing one is slow.
    key = (
        (device, facts.name, x.shape, x.dtype, x.layout, is_linear),
        (id(weight.scheme), weight.shape, weight.stride(), weight.storage_offset(), weight.dtype),
        (weight.columns, data.shape, data.dtype, scale.shape),
        bias is not None and (type(bias), bias.shape, bias.dtype, bias.device),
    )
    try:
        plan = _plans[key]
    except KeyError:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = _plan(x, weight, bias, is_linear, facts)
    if plan is None:
        return None
    for watcher in watchers:
        watcher(x, weight.t() if is_linear else weight, plan[0])
    return plan[1](x, data, scale, bias)


def _plan(
    x: Tensor, weight: Any, bias: Tensor | None, is_linear: bool, facts: devices.Device
) -> Plan | None:
    if weight.dim() != 2 or not (x.dim() >= 2 if is_linear else x.dim() == 2):
        return None
    weight = weight.t() if is_linear else weight
    scheme, data, format = weight.scheme, weight.qdata, weight.scheme.format
    if not (weight.is_transposed and weight._is_whole()):
        return None
    has_kernel = facts.runs_triton and not (format.block and format.block[1] % 32)
    if not has_kernel or scheme.matrix_rows or not (facts.native or data.dtype == facts.e4m3):
        return None
    if not (x.numel() and data.numel()) or x.layout != torch.strided:
        return None
    # Torch raises the error for operands that do not go together.
    if x.size(-1) != weight.size(0) or x.dtype != weight.dtype or x.dtype not in selection.DTYPES:
        return None
    if bias is not None and (
        type(bias) not in (Tensor, torch.nn.Parameter)
        or (bias.shape, bias.dtype, bias.device) != (weight.shape[1:], x.dtype, x.device)
    ):
        return None
    # With few tokens the host is the limit, so the input stays as it is, which spares a launch.
    is_weight_only = (
        x.shape[:-1].numel() <= facts.few_tokens(True, len(data))
        or scheme.recipe.output.left is None
        or not scheme.has_recipes_block
        or bool(selection.lacks(facts, scheme.recipe))
    )
    launch = launchers.plan_linear(x, data, weight.scale, bias, format, is_weight_only)
    return RECIPES["weight_only"] if is_weight_only else scheme.recipe, launch
