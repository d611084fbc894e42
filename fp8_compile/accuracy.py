"""Measure each rewritten op against the op that it replaced, while `explain` runs a model."""

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fp8_compile import ops
from fp8_compile.reference import PIECE_ELEMENTS
from fp8_compile.report import Op, Report


@dataclass
class _Readings:
    """What was measured of one of an op's matmuls, once per call."""

    op: Op
    role: str
    sqnr: list[float] = field(default_factory=list)
    flushed: list[float] = field(default_factory=list)


# By the key in a `compare` node. Keys are used again, so that Inductor's cache knows the graphs.
_watched: dict[int, _Readings] = {}
_lock = threading.Lock()


def watch(op: Op, role: str) -> int:
    """The key for a new `compare` node."""
    with _lock:
        key = next(key for key in itertools.count() if key not in _watched)
        _watched[key] = _Readings(op, role)
    return key


@contextmanager
def measured(report: Report) -> Iterator[None]:
    """After the block, give each op of `report` the figures of its worst call."""
    try:
        yield
    finally:
        places = {id(op): index for index, op in enumerate(report.ops)}
        with _lock:
            own = [_watched.pop(key) for key, x in list(_watched.items()) if id(x.op) in places]
    for index, op in enumerate(report.ops):
        readings = [x for x in own if x.op is op and x.sqnr]
        sqnr, flushed = {}, {}
        for role in op.matmuls or ("output",):
            if calls := [x for x in readings if x.role == role]:
                numbers = [db for x in calls for db in x.sqnr if not math.isnan(db)]
                sqnr[role] = min(numbers, default=math.nan)
                flushed[role] = max(share for x in calls for share in x.flushed)
        report.ops[index] = replace(op, sqnr=sqnr, flushed=flushed)


def _compare(
    result: Tensor, original: Tensor, sources: Sequence[Tensor], copies: Sequence[Tensor], key: int
) -> Tensor:
    # A graph of the report may be run after `explain` has returned.
    if (readings := _watched.get(key)) and result.numel():
        readings.sqnr.append(_sqnr(original, result))
        readings.flushed.append(max(map(_flushed, sources, copies), default=0.0))
    return result.clone(memory_format=torch.contiguous_format)


compare = ops.define(
    "compare",
    "(Tensor result, Tensor original, Tensor[] sources, Tensor[] copies, int key) -> Tensor",
    _compare,
    lambda result, *_: result.new_empty(result.shape),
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
