"""Matrices that lie one below the other in memory, so that one matmul can read them as one.

Each has a storage of its own, which covers only its bytes. So whatever saves or moves them sees
separate tensors.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_compile.ops.library import define

_PLACE = "_fp8_compile_place"


class Place(NamedTuple):
    """A matrix is the rows of `whole` from `start` to `stop`."""

    whole: Tensor
    start: int
    stop: int


def laid_together(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Copies of FP8 matrices of one type and width, in one piece of memory."""
    whole = torch.cat([x.view(torch.uint8) for x in matrices]).view(matrices[0].dtype)
    stops, width, copies = list(accumulate(map(len, matrices))), whole.size(1), []
    for start, stop in zip([0, *stops], stops, strict=False):
        storage = whole.untyped_storage()[start * width : stop * width]
        setattr(storage, _PLACE, Place(whole, start, stop))
        copies.append(whole.new_empty(0).set_(storage, 0, (stop - start, width), (width, 1)))
    return copies


def place_of(x: Tensor) -> Place | None:
    """Where it lies, if it is a result of `laid_together`."""
    place = getattr(x.untyped_storage(), _PLACE, None)
    is_all = place and x.shape == (place.stop - place.start, place.whole.size(1))
    return place if is_all and x.is_contiguous() else None


def _stacked(matrices: Sequence[Tensor]) -> Tensor:
    """`cat`, with no copy for neighbours. Nothing may write to the result."""
    places = list(filter(None, map(place_of, matrices)))
    if len(places) == len(matrices) and all(map(follows, places[1:], places)):
        return places[0].whole[places[0].start : places[-1].stop].view(matrices[0].dtype)
    return torch.cat([x.view(torch.uint8) for x in matrices]).view(matrices[0].dtype)


def follows(place: Place, before: Place) -> bool:
    return place.whole is before.whole and place.start == before.stop


stacked = define(
    "stacked",
    "(Tensor[] matrices) -> Tensor",
    _stacked,
    lambda matrices: matrices[0].new_empty(sum(map(len, matrices)), matrices[0].size(1)),
)
