"""Loads a `TableBatchedEmbedding`, through its own `load_state_dict`, which checks its bytes."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from fp8_compile.checkpoints.files import Entry
from fp8_compile.checkpoints.model_state import Held
from fp8_compile.checkpoints.reader import Reader
from fp8_compile.embeddings import tbe_state
from fp8_compile.embeddings.tbe import TableBatchedEmbedding
from fp8_compile.model.parameters import Slot


@dataclass(frozen=True)
class SavedModule:
    module: TableBatchedEmbedding
    # The keys are those of the module's own `state_dict`.
    entries: dict[str, Entry]

    def check(self) -> None:
        rows, module = self.entries["weights"], self.module
        state = {name: entry.read() for name, entry in self.entries.items() if entry is not rows}
        dtype = rows.dtype if isinstance(rows.dtype, torch.dtype) else torch.float32
        state["weights"] = torch.empty(rows.shape, dtype=dtype, device="meta")
        try:
            tbe_state.read(state, "", module._tables, module.weights.numel())
        except RuntimeError as error:
            raise ValueError(f"{rows} cannot be loaded. {error}") from None

    def load(self, fallback: torch.device) -> None:
        if self.module.weights.is_meta:
            self.module.to_empty(device=fallback)
        state = {name: entry.read() for name, entry in self.entries.items()}
        with torch.inference_mode(self.module.weights.is_inference()):
            self.module.load_state_dict(state)


def is_batched(held: Held) -> bool:
    """Whether a tensor is one of the buffers of a `TableBatchedEmbedding`."""
    slot = held.slots[0]
    own = (*tbe_state.KEYS, "descriptors", "bounds_check_warning")
    return isinstance(slot.module, TableBatchedEmbedding) and slot.name in own


def take_modules(slots: Mapping[str, Slot], reader: Reader) -> list[SavedModule]:
    """The modules that own the slots for these keys of the file, each one checked."""
    found: dict[int, SavedModule] = {}
    for key, slot in slots.items():
        assert isinstance(slot.module, TableBatchedEmbedding)
        saved = found.setdefault(id(slot.module), SavedModule(slot.module, {}))
        saved.entries[slot.name] = reader.take(key)
    for saved in found.values():
        saved.check()
    return list(found.values())
