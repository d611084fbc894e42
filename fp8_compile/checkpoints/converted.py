"""A model's tensor that transformers' conversions make out of several in a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8_compile.checkpoints.files import Entry
from fp8_compile.checkpoints.key_mapping import Conversion
from fp8_compile.checkpoints.saved_table import SavedTable
from fp8_compile.checkpoints.saved_weight import FLOATS, SavedWeight

Saved = Entry | SavedWeight | SavedTable


def read(saved: "Saved | Converted", device: torch.device, dtype: torch.dtype) -> Tensor:
    """Any tensor of a checkpoint. A float one, quantized or not, gets `dtype`."""
    if not isinstance(saved, Entry):
        return saved.read(device, dtype)
    return saved.read().to(device, dtype if saved.dtype in FLOATS else None)


@dataclass(frozen=True)
class Converted:
    conversion: Conversion
    inputs: Mapping[str, Saved]
    name: str
    shape: tuple[int, ...]

    def read(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        cpu = torch.device("cpu")
        results = self.conversion.run(lambda key: read(self.inputs[key], cpu, dtype))
        return results[self.name].to(device)

    @property
    def first_input(self) -> Saved:
        return next(iter(self.inputs.values()))

    def __str__(self) -> str:
        return f"{self.name!r}, as it is made from {self.first_input} and the like,"


def converted(conversion: Conversion, inputs: Mapping[str, Saved]) -> dict[str, Converted]:
    """The results of a conversion by name. No values are read."""
    try:
        blanks = conversion.run(lambda key: torch.empty(inputs[key].shape, device="meta"))
    except RuntimeError as error:
        raise ValueError(
            f"{next(iter(inputs.values()))} and the like do not add up to "
            f"{conversion.first_result!r} ({error}). One is missing or has the wrong shape: "
            "download or save the checkpoint again."
        ) from None
    return {name: Converted(conversion, inputs, name, tuple(x.shape)) for name, x in blanks.items()}
