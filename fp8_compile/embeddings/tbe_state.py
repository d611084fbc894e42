"""Reading a `TableBatchedEmbedding`'s `state_dict`.

Packed bytes do not say what they are, so each table's format is saved beside them. Row alignment
differs between devices, and is converted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, fields, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_compile.config.row_formats import Codec
from fp8_compile.ops.embedding.tbe_descriptors import Table

KEYS = ("weights", "table_formats", "index_remappings_array", "index_remappings_array_offsets")

# The first columns of `table_formats`. The last two, the stride and the address, may differ.
_MUST_MATCH = ("rows", "dim", *(field.name for field in fields(Codec)))


class Saved(NamedTuple):
    weights: Tensor
    remappings: Tensor
    remapping_bounds: list[int]


def formats(tables: Sequence[Table]) -> list[list[int]]:
    return [
        [t.rows, t.layout.dim, *map(int, astuple(t.layout.codec)), t.stride, t.address]
        for t in tables
    ]


def read(
    state: Mapping[str, Tensor], prefix: str, tables: Sequence[Table], size: int
) -> Saved | None:
    """The saved tensors, with the rows moved to the layout of `tables` in `size` bytes.

    The result is None if `state` has none of the module's keys.
    """
    missing = [prefix + key for key in KEYS if prefix + key not in state]
    if len(missing) == len(KEYS):
        return None
    if missing:
        raise RuntimeError(
            f"The state_dict lacks {missing}, so its tables cannot be read. FBGEMM saves no "
            "tables: pass its module's split_embedding_weights() to assign_embedding_weights."
        )
    weights, saved_formats, remappings, bounds = (state[prefix + key] for key in KEYS)

    own = formats(tables)
    if saved_formats.shape != (len(own), len(own[0])):
        raise _mismatch(f"it has {len(saved_formats)} tables and the module has {len(own)}")
    saved = []
    for index, row in enumerate(saved_formats.tolist()):
        for field, theirs, ours in zip(_MUST_MATCH, row, own[index], strict=False):
            if theirs != ours:
                raise _mismatch(f"table {index} has {field}={theirs} there and {ours} here")
        saved.append(replace(tables[index], stride=row[-2], address=row[-1]))

    edges = bounds.tolist()
    if not (
        (weights.dtype, weights.dim()) == (torch.uint8, 1)
        and all(t.address + t.rows * t.stride <= weights.numel() for t in saved)
        and remappings.dtype in (torch.int32, torch.int64)
        and len(edges) == len(tables) + 1
        and edges == sorted(edges)
        and (edges[0], edges[-1:]) == (0, list(remappings.shape))
    ):
        raise RuntimeError(
            f"The tensors {[prefix + key for key in KEYS]} do not fit each other: one was cast, "
            "cut short or replaced. Load them as state_dict() gave them."
        )

    if saved != list(tables) or weights.numel() != size:
        moved = weights.new_zeros(size)
        for source, target in zip(saved, tables, strict=True):
            width = target.layout.width
            target.view(moved)[:, :width] = source.view(weights)[:, :width]
        weights = moved
    return Saved(weights.contiguous(), remappings, edges)


def _mismatch(difference: str) -> RuntimeError:
    return RuntimeError(
        f"The state_dict is of other tables: {difference}. Build the module with the "
        "embedding_specs and fp8_exponent options that it was saved with."
    )
