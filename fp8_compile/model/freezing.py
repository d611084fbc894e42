"""Remembers whether a weight was trainable before it was quantized, which froze it."""

from collections.abc import Sequence

from torch import nn

from fp8_compile.model.parameters import TABLES, Slot
from fp8_compile.stored.base import StoredTensor

# Maps parameter names to `requires_grad`. It is on the module, so it survives copies and moves.
_REQUIRED_GRAD = "_fp8_compile_required_grad"


def remember(slots: Sequence[Slot]) -> None:
    """Call this just before a parameter is replaced by a quantized one, or after one is loaded."""
    for slot in slots:
        if _REQUIRED_GRAD not in vars(slot.module):
            slot.module.register_load_state_dict_post_hook(_after_load_state_dict)
        before = vars(slot.module).setdefault(_REQUIRED_GRAD, {})
        if isinstance(slot.get(), StoredTensor):
            before.setdefault(slot.name, True)
        else:
            before[slot.name] = slot.get().requires_grad


def _after_load_state_dict(module: nn.Module, _: object) -> None:
    """Unfreeze a float weight that `assign=True` has put in the place of a quantized one."""
    before = vars(module)[_REQUIRED_GRAD]
    for name, weight in module.named_parameters(recurse=False):
        if name in before and not isinstance(weight, StoredTensor):
            weight.requires_grad_(before.pop(name) and not _has_frozen_bias(module, name))


def is_frozen(model: nn.Module) -> bool:
    """Whether the user has frozen the model, as PEFT does with the one that it adapts."""
    if any("peft_config" in vars(module) for module in model.modules()):
        return True
    # Tables are often frozen in a model that is trained, so they are not counted.
    floats = [
        weight.requires_grad
        for module in model.modules()
        if not isinstance(module, TABLES)
        for weight in module.parameters(recurse=False)
        if weight.is_floating_point() and not isinstance(weight, StoredTensor)
    ]
    return bool(floats) and not any(floats)


def was_trainable(slot: Slot) -> bool:
    """Whether the float weight that takes the place of this quantized one should be trained."""
    before = vars(slot.module).get(_REQUIRED_GRAD, {}).get(slot.name, True)
    return before and not _has_frozen_bias(slot.module, slot.name)


def forget(slots: Sequence[Slot]) -> None:
    """Call this when a parameter is a float one again."""
    for slot in slots:
        vars(slot.module).get(_REQUIRED_GRAD, {}).pop(slot.name, None)


def _has_frozen_bias(module: nn.Module, name: str) -> bool:
    """If the user freezes a layer whose weight is quantized, only its bias shows that."""
    bias = getattr(module, "bias", None)
    return name == "weight" and isinstance(bias, nn.Parameter) and not bias.requires_grad
