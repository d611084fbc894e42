"""A look-up of bags in plain torch. The CPU runs it, and the kernels must match it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.config.row_formats import RowLayout
from fp8_compile.ops.embedding import row_reference
from fp8_compile.ops.embedding.tbe_descriptors import Descriptor, Variant


class Repaired(NamedTuple):
    # For each index, the stored row or -1.
    rows: Tensor
    offsets: Tensor
    n_faults: int
    # The first fault in words, if there is one.
    fault: str


def repair(
    descriptors: Sequence[Descriptor], remappings: Tensor | None, indices: Tensor, offsets: Tensor
) -> Repaired:
    """Check and remap the input as FBGEMM does, without writing to it."""
    n_indices, batch = indices.numel(), (offsets.numel() - 1) // len(descriptors)
    faults = []

    bad = (offsets < 0) | (offsets > n_indices)
    bad[1:] |= offsets[1:] < offsets[:-1]
    bad[-1] |= offsets[-1] != n_indices
    n_faults = int(bad.sum())
    if n_faults:
        at = int(bad.nonzero()[0])
        faults.append(
            f"offsets[{at}] is {int(offsets[at])}, but offsets must not be negative or decrease, "
            f"and must end at the number of indices, {n_indices}"
        )
    offsets = offsets.long().clamp(0, n_indices).cummax(0).values
    offsets[-1] = n_indices

    def within(ids: Tensor, limit: int, feature: int, start: int, verb: str) -> Tensor:
        nonlocal n_faults
        bad = (ids < -1) | (ids >= limit)
        if not bad.any():
            return ids
        n_faults += int(bad.sum())
        at = int(bad.nonzero()[0])
        faults.append(
            f"indices[{start + at}] {verb} {int(ids[at])}, but feature {feature} has {limit} rows. "
            "An index must be below that, or -1 for a pruned row"
        )
        return ids.masked_fill(bad, 0 if limit else -1)

    rows = torch.full_like(indices, -1, dtype=torch.int64)
    for feature, descriptor in enumerate(descriptors):
        start, end = int(offsets[feature * batch]), int(offsets[(feature + 1) * batch])
        ids, verb = indices[start:end].long(), "is"
        if remappings is not None and descriptor.remapping_size:
            ids = within(ids, descriptor.remapping_size, feature, start, verb)
            mapped = remappings[descriptor.remapping_at + ids.clamp_min(0)]
            ids, verb = torch.where(ids < 0, ids, mapped), "is remapped to"
        rows[start:end] = within(ids, descriptor.rows, feature, start, verb)
    return Repaired(rows, offsets, n_faults, faults[0] if faults else "")


def look_up(
    tables: Sequence[Tensor],
    descriptors: Sequence[Descriptor],
    variants: Sequence[Variant],
    rows: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    out: Tensor,
    pooled: bool,
) -> None:
    """Fill `out` from each feature's `[rows, stride]` bytes, given input that `repair` passed."""
    batch = (offsets.numel() - 1) // len(descriptors)
    if not pooled:
        out.zero_()
    for feature, (table, descriptor) in enumerate(zip(tables, descriptors, strict=True)):
        variant, dim = variants[descriptor.variant], descriptor.dim
        layout = RowLayout(
            variant.codec, dim, descriptor.stride, descriptor.codes_at, descriptor.scale_at
        )
        bounds = offsets[feature * batch : (feature + 1) * batch + 1]
        start, end = int(bounds[0]), int(bounds[-1])
        own = rows[start:end]
        read = (own >= 0).nonzero().flatten() + start
        values = row_reference.decode(table.index_select(0, rows[read]), layout, torch.float32)
        if pooled:
            columns = slice(descriptor.first_column, descriptor.first_column + dim)
            out[:, columns] = _pool(values, read, bounds, weights, variant)
        else:
            out[read] = values.to(out.dtype)


def _pool(
    values: Tensor, read: Tensor, bounds: Tensor, weights: Tensor | None, variant: Variant
) -> Tensor:
    """Pool the rows that were read for the positions `read`, by the bags between `bounds`."""
    bounds_in_values = torch.searchsorted(read, bounds)
    pooled = F.embedding_bag(
        torch.arange(read.numel(), device=read.device),
        values,
        bounds_in_values[:-1],
        mode="sum",
        per_sample_weights=None if weights is None else weights[read],
    )
    if variant.mean:
        pooled *= bounds.diff().clamp_min(1).float().reciprocal()[:, None]
    return pooled
