"""A model's tensor that transformers' conversions make out of several in a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8_compile.checkpoints.key_mapping import Conversion
from fp8_compile.checkpoints.reader import Saved


@dataclass(frozen=True)
class Converted:
    conversion: Conversion
    inputs: Mapping[str, Saved]
    name: str
    shape: tuple[int, ...]

    def load(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        cpu = torch.device("cpu")
        results = self.conversion.run(lambda key: self.inputs[key].load(cpu, dtype))
        return results[self.name].to(device)

    @property
    def first_input(self) -> Saved:
        return next(iter(self.inputs.values()))

    def __str__(self) -> str:
        return f"{self.name!r}, as it is made from {self.first_input} and the like,"


def converted(conversion: Conversion, saved: Mapping[str, Saved]) -> dict[str, Converted]:
    """The results of a conversion by name. No values are read."""
    inputs = {key: saved[key] for key in conversion.inputs}
    try:
        blanks = conversion.run(lambda key: torch.empty(inputs[key].shape, device="meta"))
    except RuntimeError as error:
        raise ValueError(
            f"{next(iter(inputs.values()))} and the like do not add up to "
            f"{conversion.first_result!r} ({error}). One is missing or has the wrong shape: "
            "download or save the checkpoint again."
        ) from None
    return {name: Converted(conversion, inputs, name, tuple(x.shape)) for name, x in blanks.items()}
