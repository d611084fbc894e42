"""The table of descriptors that tells one look-up what each of its features reads.

A look-up serves F features with B bags each. Their indices lie one after the other, and `offsets`
has F * B + 1 entries: bag b of feature f starts at `offsets[f * B + b]`. The result has the
features side by side, or with no pooling one row for each index. An index of -1 reads nothing.
"""

import functools
from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields
from typing import Any, NamedTuple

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


def describe(
    features: Iterable[tuple[Table, range]], mean: bool
) -> tuple[list[Descriptor], tuple[int, ...]]:
    """The descriptors, and the variants that they refer to as the integers that an op can take.

    A feature is its table, and the part of the remappings that turns its indices into rows, if any.
    """
    variants: dict[Variant, int] = {}
    descriptors = []
    first_column = 0
    for table, remapping in features:
        layout = table.layout
        aligned = row_formats.is_aligned(layout, table.address, table.stride)
        variant = Variant(layout.codec, aligned, mean)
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
                remapping_at=remapping.start,
                remapping_size=len(remapping),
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
