"""What `quantize_` did with each weight, as data and as a table."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fp8_compile.embeddings.stored_tables import PackedTable
from fp8_compile.report import aligned
from fp8_compile.stored.base import bytes_of
from fp8_compile.stored.head_weight import HeadWeight
from fp8_compile.stored.quantized_weight import QuantizedWeight


@dataclass(frozen=True, kw_only=True)
class WeightReport:
    """One parameter. A tied one is listed once, under its first name."""

    name: str
    shape: tuple[int, ...]
    # The recipe of a quantized weight or the format of a packed table. None is high precision.
    format: str | None
    # Why it stays in high precision.
    reason: str | None
    bytes_before: int
    bytes_after: int


def weight_report(name: str, weight: Tensor, bytes_before: int, reason: str | None) -> WeightReport:
    format = weight.format if isinstance(weight, PackedTable) else None
    if isinstance(weight, QuantizedWeight):
        format = str(weight.scheme).replace("'", "")
    if isinstance(weight, HeadWeight):
        format = "float, with an FP8 copy"
    return WeightReport(
        name=name,
        shape=tuple(weight.shape),
        format=format,
        reason=None if format else reason,
        bytes_before=bytes_before,
        bytes_after=bytes_of(weight),
    )


@dataclass(frozen=True, repr=False)
class QuantizeReport:
    """`weights` are the parameters with two or more dimensions. The totals count all parameters."""

    weights: tuple[WeightReport, ...]
    bytes_before: int
    bytes_after: int

    @classmethod
    def of(cls, parameters: Sequence[WeightReport]) -> "QuantizeReport":
        return cls(
            tuple(x for x in parameters if len(x.shape) > 1),
            sum(x.bytes_before for x in parameters),
            sum(x.bytes_after for x in parameters),
        )

    def __repr__(self) -> str:
        # The weights of numbered blocks and experts share a line.
        alike = defaultdict(list)
        for weight in self.weights:
            pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", weight.name)
            alike[pattern, weight.format or f"high precision: {weight.reason}"].append(weight)
        rows = [
            (
                f"{pattern} ({len(same)})" if len(same) > 1 else same[0].name,
                size_text(sum(x.bytes_before for x in same)),
                size_text(sum(x.bytes_after for x in same)),
                result,
            )
            for (pattern, result), same in alike.items()
        ]
        count = sum(x.format is not None for x in self.weights)
        total = (
            f"{count} of {len(self.weights)} weights are quantized. The parameters took "
            f"{size_text(self.bytes_before)}, and now take {size_text(self.bytes_after)}."
        )
        return "\n".join([*aligned([("weight", "before", "after", "held as"), *rows]), total])


def size_text(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
