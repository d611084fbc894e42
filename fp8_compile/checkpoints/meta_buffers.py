"""Values for the buffers that no checkpoint holds, such as a rotary embedding's frequencies."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile.checkpoints.model_state import Held, is_hugging_face
from fp8_compile.model.parameters import Slot, join

_WAY_OUT = (
    "Build the model under accelerate.init_empty_weights(), which puts only parameters on the "
    "meta device, or give it its values before the load."
)


def rebuild_buffers(model: nn.Module, state: Sequence[Held]) -> list[tuple[Held, Tensor]]:
    """Compute values for the non-persistent buffers that lack them, without changing the model.

    Those are the buffers on the meta device, and those that `to_empty` has left uninitialized.
    """
    for fqn, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise ValueError(
                    f"The attribute {join(fqn, name)!r} is on the meta device, and no checkpoint "
                    f"holds it. {_WAY_OUT}"
                )
    rebuilt, unlike = [], []
    for held in state:
        if held.names:
            continue
        slot, present = held.slots[0], held.get()
        name, values = join(slot.fqn, slot.name), _initial_values(model, slot)
        if present.is_meta and values is None:
            raise ValueError(
                f"The buffer {name!r} is on the meta device, no checkpoint holds it, and the "
                f"model has no code to rebuild it. {_WAY_OUT}"
            )
        if values is not None and present.is_meta:
            rebuilt.append((held, values))
        elif values is not None and not _has_values(slot, values):
            rebuilt.append((held, values))
            unlike.append(name)
    if unlike:
        warnings.warn(
            f"The buffers {unlike} differed from what the model's config gives, as they do after "
            "to_empty(), and were rebuilt from it. Set any other values after the load.",
            stacklevel=3,
        )
    return rebuilt


def _has_values(slot: Slot, values: Tensor) -> bool:
    """Whether a buffer holds its initial `values`, or values that its module derived from them."""
    present = slot.get()
    rope_type = str(getattr(slot.module, "rope_type", ""))
    original = getattr(slot.module, f"original_{slot.name}", None)
    # These rotary embeddings rewrite their frequencies for a long input, and keep the first ones.
    if ("dynamic" in rope_type or "longrope" in rope_type) and isinstance(original, Tensor):
        present = present if original.is_meta else original
    return torch.allclose(present.to(values), values, 1e-2, 1e-7)


def _initial_values(model: nn.Module, slot: Slot) -> Tensor | None:
    """What transformers' init code writes to a buffer, if it writes all of it."""
    path = slot.fqn.split(".")
    parents = (model.get_submodule(".".join(path[:n])) for n in range(len(path), -1, -1))
    parent: Any = next(filter(is_hugging_face, parents), None)
    if parent is None:
        return None
    results = []
    with torch.random.fork_rng(devices=[]):
        for fill in (0, 1):
            try:
                module = _copy_with_buffers_only(slot, fill)
                parent._init_weights(module)
            except Exception:  # The model's own code, which may need real weights.
                return None
            results.append(getattr(module, slot.name))
    first, second = results
    is_usable = not first.is_meta and first.shape == slot.get().shape
    return first.to(slot.get().dtype) if is_usable and torch.equal(first, second) else None


def _copy_with_buffers_only(slot: Slot, fill: int) -> nn.Module:
    """A copy of the module in which only its own buffers have memory."""
    module = slot.module
    memo: dict[int, Any] = {
        id(x): torch.empty(x.shape, dtype=x.dtype, device="meta")
        for x in (*module.parameters(), *module.buffers())
    }
    for x in module.buffers(recurse=False):
        memo[id(x)] = torch.full(x.shape, fill, dtype=x.dtype)
    return copy.deepcopy(module, memo)
