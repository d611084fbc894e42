"""`enable_fp8_all_gather_`: have FSDP2 send a model's linear weights in FP8."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fp8_compile.compat.modules import is_sharded, local_part, with_local_part
from fp8_compile.config.options import Options, parse_options
from fp8_compile.config.recipes import Recipe
from fp8_compile.config.weight_format import Scheme
from fp8_compile.model import caveats
from fp8_compile.model.graph_inputs import GraphInputs
from fp8_compile.model.parameters import Slot, slots_by_parameter, unwrapped
from fp8_compile.model.quantize import check_dtype, recipe_of
from fp8_compile.model.roles import find_roles
from fp8_compile.stored import fsdp_weight
from fp8_compile.stored.fsdp_weight import ShardedWeight

# This attribute of a module maps the name of each parameter that is gathered in FP8 to its scheme.
_SCHEMES = "_fp8_compile_gathered"
# The granularities whose scales are the same for a weight and its transpose.
_TRANSPOSABLE = ("tensorwise", (128, 128))


def enable_fp8_all_gather_(model: nn.Module, options: Mapping[str, Any] | None = None) -> None:
    """Have `fully_shard`, which comes after this, gather the selected linears' weights in FP8.

    `options` are those of the backend. The parameters, their gradients and the `state_dict` stay
    in high precision. A later compile follows the recipe that is given here.
    """
    model, parsed = unwrapped(model, "enable_fp8_all_gather_"), parse_options(options)
    # All errors and warnings come before the first change, since a warning may be set to raise.
    notes = list(caveats.idle_patterns(parsed, GraphInputs([model], [], [])))
    roles = find_roles(model)
    plan = [(slots, _scheme(roles, slots, parsed, notes)) for slots in slots_by_parameter(model)]
    if not any(scheme for _, scheme in plan):
        notes.append(
            "enable_fp8_all_gather_ changed nothing: the options select no weight of an nn.Linear, "
            "a Conv1D or an nn.MultiheadAttention."
        )
    for note in notes:
        warnings.warn(note, stacklevel=2)
    for slots, scheme in plan:
        if scheme is not None:
            _wrap(slots, scheme)


def _scheme(
    roles: Mapping[int, str], slots: Sequence[Slot], options: Options, notes: list[str]
) -> Scheme | None:
    is_table = any(slot.is_table() for slot in slots)
    recipes = [recipe_of(roles, x, is_table, options) if x.is_linear() else None for x in slots]
    selected = [(slot, recipe) for slot, recipe in zip(slots, recipes, strict=True) if recipe]
    if not selected or not slots[0].get().numel():
        return None
    slot, recipe = selected[0]
    fqn = slot.fqn or "the model"
    _check_recipe(fqn, recipe)
    _check_weight(fqn, slot)
    if others := [x.fqn for x, theirs in zip(slots, recipes, strict=True) if theirs != recipe]:
        notes.append(
            f"The weight of {fqn} is gathered in high precision: it is tied to "
            f"{others[0] or 'the model'}, which does not read the same FP8 copy."
        )
        return None
    return Scheme(recipe=recipe)


def _check_recipe(fqn: str, recipe: Recipe) -> None:
    forward, backward = (x.right if x else None for x in (recipe.output, recipe.grad_input))
    if forward is None or forward != backward or forward.granularity not in _TRANSPOSABLE:
        raise ValueError(
            f"The weight of {fqn} cannot be gathered in FP8 under the recipe {recipe}. That needs "
            "one FP8 copy to serve both forward and backward, as under 'tensorwise' and "
            "'blockwise'. Give one of those as the recipe, or exclude it here."
        )


def _check_weight(fqn: str, slot: Slot) -> None:
    weight = local_part(slot.get())
    if is_sharded(slot.module):
        raise ValueError(
            f"The weight of {fqn} is sharded already. Call enable_fp8_all_gather_ before "
            "fully_shard."
        )
    if type(weight) not in (Tensor, nn.Parameter, ShardedWeight):
        raise ValueError(
            f"The weight of {fqn} is of a special kind ({type(weight).__name__}). Start from float "
            "weights, or exclude it."
        )
    check_dtype(fqn, weight)


def _wrap(slots: Sequence[Slot], scheme: Scheme) -> None:
    weight = slots[0].get()
    parameter = nn.Parameter(_wrapped(weight, scheme), weight.requires_grad)
    for slot in slots:
        slot.put(parameter)
        if _SCHEMES not in vars(slot.module):
            slot.module.register_state_dict_post_hook(_save_floats)
            slot.module.register_load_state_dict_pre_hook(_load_floats)
        vars(slot.module).setdefault(_SCHEMES, {})[slot.name] = scheme


def _wrapped(weight: Tensor, scheme: Scheme) -> Tensor:
    floats = fsdp_weight.unwrapped(local_part(weight)).detach()
    return with_local_part(weight, ShardedWeight(floats, scheme))


def _save_floats(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Put plain views of the weights in a `state_dict`, so that it is like a float model's."""
    for key in (prefix + name for name in vars(module)[_SCHEMES]):
        # With `keep_vars`, the caller has asked for the parameters themselves.
        if key in state and not isinstance(state[key], nn.Parameter):
            floats = fsdp_weight.unwrapped(local_part(state[key]))
            state[key] = with_local_part(state[key], floats)


def _load_floats(
    module: nn.Module, state: dict[str, Any], prefix: str, settings: dict[str, Any], *_: object
) -> None:
    """Wrap the loaded tensors under `assign=True`, where they become the parameters."""
    if settings.get("assign_to_params_buffers"):
        for name, scheme in vars(module)[_SCHEMES].items():
            if isinstance(state.get(prefix + name), Tensor):
                state[prefix + name] = _wrapped(state[prefix + name], scheme)
