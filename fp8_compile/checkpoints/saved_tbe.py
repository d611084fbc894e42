"""A `TableBatchedEmbedding` in a checkpoint. Only the module knows what its bytes are."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from fp8_compile.checkpoints.files import Entry
from fp8_compile.checkpoints.model_state import Held
from fp8_compile.checkpoints.reader import Contents
from fp8_compile.embeddings import tbe_state
from fp8_compile.embeddings.tbe import TableBatchedEmbedding
from fp8_compile.model.parameters import Slot


@dataclass(frozen=True)
class SavedModule:
    module: TableBatchedEmbedding
    # By the keys of its own `state_dict`.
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

    def load(self, home: torch.device) -> None:
        if self.module.weights.is_meta:
            self.module.to_empty(device=home)
        state = {name: entry.read() for name, entry in self.entries.items()}
        with torch.inference_mode(self.module.weights.is_inference()):
            self.module.load_state_dict(state)


def is_batched(held: Held) -> bool:
    """Whether it is one of the buffers that such a module has itself."""
    slot = held.slots[0]
    own = (*tbe_state.KEYS, "descriptors", "bounds_check_warning")
    return isinstance(slot.module, TableBatchedEmbedding) and slot.name in own


def take_modules(slots: Mapping[str, Slot], contents: Contents) -> list[SavedModule]:
    """The modules that own the slots for these keys of the file, each one checked."""
    found: dict[int, SavedModule] = {}
    for key, slot in slots.items():
        assert isinstance(slot.module, TableBatchedEmbedding)
        saved = found.setdefault(id(slot.module), SavedModule(slot.module, {}))
        saved.entries[slot.name] = contents.take(key)
    for saved in found.values():
        saved.check()
    return list(found.values())
