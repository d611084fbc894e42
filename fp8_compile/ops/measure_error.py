"""Measure each rewritten op against the op that it replaced, while `explain` runs a model."""

import itertools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fp8_compile.ops.library import define
from fp8_compile.ops.linear_reference import PIECE_ELEMENTS
from fp8_compile.report import OpReport, least_sqnr

# Sizes, strides and an offset.
View = tuple[Sequence[int], Sequence[int], int]


@dataclass
class _Readings:
    """What was measured of one of an op's matmuls, once per call."""

    op: OpReport
    role: str
    # Which part of each source was quantized. None is all of it.
    views: Sequence[View | None]
    sqnr: list[float] = field(default_factory=list)
    flushed: list[float] = field(default_factory=list)


# By the key in a `compare` node. Keys are used again, so that Inductor's cache knows the graphs.
_watched: dict[int, _Readings] = {}
_lock = threading.Lock()


def watch(op: OpReport, role: str, views: Sequence[View | None]) -> int:
    """The key for a new `compare` node."""
    with _lock:
        key = next(key for key in itertools.count() if key not in _watched)
        _watched[key] = _Readings(op, role, views)
    return key


def with_figures(ops: Sequence[OpReport]) -> list[OpReport]:
    """The entries that were given to `watch`, each with the figures of its worst call."""
    wanted = set(map(id, ops))
    with _lock:
        own = [_watched.pop(key) for key, x in list(_watched.items()) if id(x.op) in wanted]
    measured = []
    for op in ops:
        readings = [x for x in own if x.op is op and x.sqnr]
        sqnr, flushed = {}, {}
        for role in op.matmuls or ("output",):
            if calls := [x for x in readings if x.role == role]:
                sqnr[role] = least_sqnr(db for x in calls for db in x.sqnr)
                flushed[role] = max(share for x in calls for share in x.flushed)
        measured.append(replace(op, sqnr=sqnr, flushed=flushed))
    return measured


def _compare(
    result: Tensor,
    original: Tensor,
    sources: Sequence[Tensor],
    copies: Sequence[Tensor],
    ends: Tensor | None,
    key: int,
) -> Tensor:
    """`result` again. Each of `copies` is its source after quantizing."""

    def used(x: Tensor, view: View | None = None) -> Tensor:
        if view is not None:
            return x.as_strided(view[0], view[1], x.storage_offset() + view[2])
        # In a grouped matmul, the rows after the last group hold anything.
        return x[: int(ends[-1])] if ends is not None and x.dim() == 2 else x

    # A graph of the report may be run after `explain` has returned.
    if (readings := _watched.get(key)) and used(result).numel():
        readings.sqnr.append(_sqnr(used(original), used(result)))
        shares = map(_flushed, map(used, sources, readings.views), copies)
        readings.flushed.append(max(shares, default=0.0))
    return _like(result).copy_(result)


def _like(result: Tensor, **_: object) -> Tensor:
    return result.new_empty(result.shape)


compare = define(
    "compare",
    "(Tensor result, Tensor original, Tensor[] sources, Tensor[] copies, Tensor? ends, int key)"
    " -> Tensor",
    _compare,
    _like,
    tags=(torch.Tag.flexible_layout, torch.Tag.cudagraph_unsafe),
)


def _pieces(x: Tensor) -> Sequence[Tensor]:
    return x.flatten().split(PIECE_ELEMENTS)


def _sqnr(original: Tensor, result: Tensor) -> float:
    """In dB, over the elements that are finite in `original`. NaN if there is none."""
    sums = original.new_zeros(3, dtype=torch.float64)
    for wanted, got in zip(_pieces(original), _pieces(result), strict=True):
        counts = wanted.isfinite()
        wanted, got = wanted.double().where(counts, 0), got.double().where(counts, 0)
        sums += torch.stack([counts.sum(), wanted.square().sum(), (got - wanted).square().sum()])
    count, signal, noise = sums.tolist()
    if noise == 0:
        return math.inf if count else math.nan
    return 10 * math.log10(signal / noise) if signal and math.isfinite(noise) else -math.inf


def _flushed(source: Tensor, copy: Tensor) -> float:
    """Zeros stay zeros and padding is zeros, so this holds for any layout of `copy`."""
    before, after = (
        sum(int(x.float().count_nonzero()) for x in _pieces(t)) for t in (source, copy)
    )
    return max(0.0, 1 - after / before) if before else 0.0
