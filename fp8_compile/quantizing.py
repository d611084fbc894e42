"""`quantize_`: replace a model's linear weights by their FP8 form."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fp8_compile import _torch
from fp8_compile.layers import Slot, slots_by_parameter, unwrapped
from fp8_compile.names import Names
from fp8_compile.options import Options, parse_options
from fp8_compile.passes import select
from fp8_compile.recipes import Recipe
from fp8_compile.schemes import Scheme
from fp8_compile.stored import QuantizedWeight


def quantize_(model: nn.Module, options: Mapping[str, Any] | None = None) -> None:
    """Store the selected linears' weights in FP8, one at a time, which frees the float ones.

    `options` are those of the backend. The weights are frozen, and a later compile follows the
    recipe that they were stored with.
    """
    model, parsed = unwrapped(model, "quantize_"), parse_options(options)
    for message in select.idle_patterns(parsed, Names([model], [], [])):
        warnings.warn(message, stacklevel=2)
    # Every refusal comes before the first change.
    plan = [(slots, _scheme(model, slots, parsed)) for slots in slots_by_parameter(model)]
    for slots, scheme in plan:
        if scheme is not None:
            _store(slots, scheme)
    if not any(isinstance(weight, QuantizedWeight) for weight in model.parameters()):
        warnings.warn(
            "quantize_ changed nothing: the options select no weight of an nn.Linear, a Conv1D or "
            "an nn.MultiheadAttention.",
            stacklevel=2,
        )


def _store(slots: Sequence[Slot], scheme: Scheme) -> None:
    linear = next(slot for slot in slots if slot.is_linear())
    with torch.inference_mode(False), torch.no_grad():
        if linear.is_transposed():
            weight = QuantizedWeight.of(linear.get().T, scheme).T
        else:
            weight = QuantizedWeight.of(linear.get(), scheme)
        parameter = nn.Parameter(weight, requires_grad=False)
    for slot in slots:
        slot.put(parameter)


def _scheme(model: nn.Module, slots: Sequence[Slot], options: Options) -> Scheme | None:
    """What to store a parameter as. A tied one is stored only if all its linears are selected."""
    linears = [slot for slot in slots if slot.is_linear()]
    is_table = any(isinstance(slot.module, nn.Embedding) for slot in slots)
    recipes = {_recipe(model, slot, is_table, options) for slot in linears}
    if not recipes or None in recipes:
        return None
    recipe, fqn, weight = recipes.pop(), linears[0].fqn or "the model", linears[0].get()
    assert recipe is not None
    if recipes:
        names = [slot.fqn for slot in linears]
        raise ValueError(f"{names} share one weight and have different recipes. Give them one.")
    if isinstance(weight, QuantizedWeight):
        if options.has_recipe or select.override_for(fqn, options) is not None:
            select.check_stored(fqn, weight.scheme, recipe)
        return None
    if recipe.output is None or recipe.output.right is None:
        raise ValueError(
            f"The recipe for {fqn} keeps its weight in high precision, so there is nothing to "
            "store. Give output a right operand, or exclude it."
        )
    if weight.is_meta:
        raise ValueError(
            f"The weight of {fqn} is on the meta device and has no values. Load them first, or "
            "read an FP8 checkpoint with load_checkpoint."
        )
    if type(weight) is not nn.Parameter or _torch.is_sharded(linears[0].module):
        raise ValueError(
            f"The weight of {fqn} is sharded or of a special kind ({type(weight).__name__}). "
            "Quantize the model before it is converted, or exclude it."
        )
    if weight.dtype not in select.DTYPES:
        raise ValueError(
            f"The weight of {fqn} is {weight.dtype}. Convert the model to bfloat16, float16 or "
            "float32, or exclude it."
        )
    return Scheme(recipe=recipe) if weight.numel() else None


def _recipe(model: nn.Module, slot: Slot, is_table: bool, options: Options) -> Recipe | None:
    *path, name = slot.fqn.split(".")
    # PEFT's adapters are what is still trained.
    if any(part.startswith(("lora_", "modules_to_save")) for part in (*path, name)):
        return None
    parents = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1))
    is_router = any(
        part in ("gate", "router") and hasattr(parent, "experts")
        for parent, part in zip(parents, (*path, name), strict=True)
    )
    return select.wanted(slot.fqn, options, is_table, is_router)[0]
