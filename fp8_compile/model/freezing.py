"""A quantized weight is frozen. This remembers whether the float weight before it was trainable."""

from collections.abc import Sequence

from torch import nn

from fp8_compile.model.parameters import Slot
from fp8_compile.stored.base import StoredTensor

# On a module, where it lasts through copies and moves: `requires_grad` by parameter name.
_BEFORE = "_fp8_compile_required_grad"


def remember(slots: Sequence[Slot]) -> None:
    """Call this just before a parameter is replaced by a quantized one."""
    for slot in slots:
        if isinstance(slot.get(), StoredTensor):
            continue
        if _BEFORE not in vars(slot.module):
            slot.module.register_load_state_dict_post_hook(_after_load_state_dict)
        vars(slot.module).setdefault(_BEFORE, {})[slot.name] = slot.get().requires_grad


def _after_load_state_dict(module: nn.Module, _: object) -> None:
    """Under `assign=True`, torch gives a float weight the frozen state of the one it replaces."""
    before = vars(module)[_BEFORE]
    for name, weight in module.named_parameters(recurse=False):
        if name in before and not isinstance(weight, StoredTensor):
            weight.requires_grad_(before.pop(name) and not _has_frozen_bias(module, name))


def is_frozen(model: nn.Module) -> bool:
    """Whether the user has frozen the model, as PEFT does with the one that it adapts."""
    if any("peft_config" in vars(module) for module in model.modules()):
        return True
    # Tables are often frozen alone, so they do not speak for the model.
    floats = [
        weight.requires_grad
        for module in model.modules()
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag)
        for weight in module.parameters(recurse=False)
        if weight.is_floating_point() and not isinstance(weight, StoredTensor)
    ]
    return bool(floats) and not any(floats)


def was_trainable(slot: Slot) -> bool:
    """Whether the float weight that takes the place of this quantized one should be trained."""
    before = vars(slot.module).get(_BEFORE, {}).get(slot.name, True)
    return before and not _has_frozen_bias(slot.module, slot.name)


def forget(slots: Sequence[Slot]) -> None:
    """Call this when a parameter is a float one again."""
    for slot in slots:
        vars(slot.module).get(_BEFORE, {}).pop(slot.name, None)


def _has_frozen_bias(module: nn.Module, name: str) -> bool:
    """A layer that is frozen while its weight is quantized shows that only in its bias."""
    bias = getattr(module, "bias", None)
    return name == "weight" and isinstance(bias, nn.Parameter) and not bias.requires_grad
