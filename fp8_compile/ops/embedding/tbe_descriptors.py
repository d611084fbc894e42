"""The table of descriptors that tells one look-up what each of its features reads.

A look-up serves F features with B bags each. Their indices lie one after the other, and `offsets`
has F * B + 1 entries: bag b of feature f starts at `offsets[f * B + b]`. The result has the
features side by side, or with no pooling one row for each index. An index of -1 reads nothing.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from typing import Any, Literal, NamedTuple

from torch import Tensor

from fp8_compile.config import row_formats
from fp8_compile.config.row_formats import Codec, RowLayout


@dataclass(frozen=True, kw_only=True)
class Table:
    layout: RowLayout
    rows: int
    # Bytes from one row to the next.
    stride: int
    # Bytes from the start of the look-up's storage, which is on a word, to the first row.
    address: int

    def view(self, storage: Tensor) -> Tensor:
        """The rows, with their padding."""
        end = self.address + self.rows * self.stride
        return storage[self.address : end].view(self.rows, self.stride)


@dataclass(frozen=True, kw_only=True)
class Feature:
    table: Table
    pooling: Literal["sum", "mean"] = "sum"
    # The part of the look-up's remappings that turns this feature's indices into rows, if any.
    remapping: range = range(0)


@dataclass(frozen=True)
class Variant:
    """What the kernel must know of a feature when it is compiled."""

    codec: Codec
    aligned: bool
    mean: bool
    # Only torch's bags have the rest. A maximum applies no weights.
    max: bool = False
    # One row is skipped, and a mean divides by the rows read and not by the bag's length.
    skips_padding: bool = False
    # An index of -1 is a fault like any other.
    as_torch: bool = False


class Descriptor(NamedTuple):
    """What the kernel reads about a feature as it runs: one row of an int64 matrix."""

    variant: int
    address: int
    rows: int
    stride: int
    dim: int
    codes_at: int
    scale_at: int
    first_column: int
    remapping_at: int
    remapping_size: int


def describe(features: Sequence[Feature]) -> tuple[list[Descriptor], tuple[int, ...]]:
    """The descriptors, and the variants that they refer to as the integers that an op can take."""
    variants: dict[Variant, int] = {}
    descriptors = []
    first_column = 0
    for feature in features:
        table, layout = feature.table, feature.table.layout
        variant = Variant(
            codec=layout.codec,
            aligned=row_formats.is_aligned(layout, table.address, table.stride),
            mean=feature.pooling == "mean",
        )
        descriptors.append(
            Descriptor(
                variant=variants.setdefault(variant, len(variants)),
                address=table.address,
                rows=table.rows,
                stride=table.stride,
                dim=layout.dim,
                codes_at=layout.codes_at,
                scale_at=layout.scale_at,
                first_column=first_column,
                remapping_at=feature.remapping.start,
                remapping_size=len(feature.remapping),
            )
        )
        first_column += layout.dim
    numbers = (n for codec, *flags in map(astuple, variants) for n in (*codec, *flags))
    return descriptors, tuple(map(int, numbers))


@functools.cache
def variants_from(numbers: tuple[int, ...]) -> tuple[Variant, ...]:
    of_codec = len(fields(Codec))
    each = of_codec + len(fields(Variant)) - 1
    groups: Iterable[Any] = (numbers[at : at + each] for at in range(0, len(numbers), each))
    return tuple(Variant(Codec(*n[:of_codec]), *map(bool, n[of_codec:])) for n in groups)
