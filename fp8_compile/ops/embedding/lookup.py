"""The graph nodes that `nn.Embedding` and `nn.EmbeddingBag` become, on tables of fused rows.

They follow torch where `tbe` follows FBGEMM: any index out of range is an error.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.config import devices
from fp8_compile.config.row_formats import layout_of
from fp8_compile.ops.embedding import row_reference
from fp8_compile.ops.embedding.packing import pack_rows
from fp8_compile.ops.library import define, launchers

# In the order of torch's numbers for the modes.
MODES = ("sum", "mean", "max")


class Bag(NamedTuple):
    """One `F.embedding_bag`. `embedding_bags` takes a list for each field."""

    table: Any
    indices: Any
    offsets: Any
    weights: Any
    format: str
    dim: int
    mode: int
    # -1 where there is none.
    padding_index: int
    include_last_offset: bool

    def batch(self) -> Any:
        return self.offsets.size(0) - int(self.include_last_offset)


def as_arguments(bags: Sequence[Bag]) -> list[list[Any]]:
    return [list(field) for field in zip(*bags, strict=True)]


def from_arguments(arguments: Sequence[Any]) -> list[Bag]:
    return list(map(Bag, *arguments[: len(Bag._fields)]))


def _pack_table(
    weight: Tensor, size: Sequence[int], stride: Sequence[int], offset: int, format: str
) -> Tensor:
    return pack_rows(weight.as_strided(size, stride, weight.storage_offset() + offset), format)


def _packed(weight: Tensor, size: Sequence[int], format: str, **_: Any) -> Tensor:
    return weight.new_empty(size[0], layout_of(format, size[1]).width, dtype=torch.uint8)


def _embedding(table: Tensor, indices: Tensor, format: str, dim: int, dtype: torch.dtype) -> Tensor:
    rows = F.embedding(indices.flatten(), table)
    return row_reference.decode(rows, layout_of(format, dim), dtype).view(*indices.shape, dim)


def _embedded(table: Tensor, indices: Tensor, dim: int, dtype: torch.dtype, **_: Any) -> Tensor:
    return table.new_empty(*indices.shape, dim, dtype=dtype)


def _groups(bags: Sequence[Bag], bags_per_result: Sequence[int]) -> list[Sequence[Bag]]:
    """The bags of each result. Several that share one lie side by side in it."""
    return [bags[start:end] for start, end in pairwise([0, *accumulate(bags_per_result)])]


def _result_for(group: Sequence[Bag], dtype: torch.dtype) -> Tensor:
    return group[0].table.new_empty(group[0].batch(), sum(x.dim for x in group), dtype=dtype)


def _pooled(bags_per_result: Sequence[int], dtype: torch.dtype, **fields: Any) -> list[Tensor]:
    groups = _groups(from_arguments(list(fields.values())), bags_per_result)
    return [_result_for(group, dtype) for group in groups]


def _embedding_bags(*arguments: Any) -> list[Tensor]:
    *fields, bags_per_result, dtype = arguments
    bags, results, outs = from_arguments(fields), [], []
    for group in _groups(bags, bags_per_result):
        results.append(_result_for(group, dtype))
        outs += results[-1].split([bag.dim for bag in group], 1)
    facts = devices.facts(results[0].device)
    if facts.runs_triton:
        launchers.embedding_bags(bags, outs, facts)
    else:
        for bag, out in zip(bags, outs, strict=True):
            # With indices and no bags, torch's kernel may end the process.
            if len(out):
                out.copy_(_pool(bag))
    return results


def _pool(bag: Bag) -> Tensor:
    """Torch's own pooling, of the rows that the bags read."""
    try:
        values = _embedding(bag.table, bag.indices, bag.format, bag.dim, torch.float32)
    except IndexError:
        raise RuntimeError(
            f"embedding_bag: an index is outside the table's {bag.table.size(0)} rows."
        ) from None
    count, offsets = values.size(0), bag.offsets.long()
    # Torch's kernel gives arbitrary values for offsets that fall.
    if offsets[0] != 0 or offsets[-1] > count or (offsets.diff() < 0).any():
        raise RuntimeError(f"embedding_bag: offsets must rise from 0 within the {count} indices.")
    positions, padding = torch.arange(count, device=values.device), None
    # A padding index is passed only if the bag has one, since it changes whether torch reads past
    # the last offset.
    if bag.padding_index >= 0:
        # Every index of the padding row goes to one more row, which is then the padding.
        positions, padding = positions.where(bag.indices != bag.padding_index, count), count
    return F.embedding_bag(
        positions,
        F.pad(values, (0, 0, 0, 1)),
        offsets,
        mode=MODES[bag.mode],
        per_sample_weights=None if bag.weights is None else bag.weights.float(),
        include_last_offset=bag.include_last_offset,
        padding_idx=padding,
    )


pack_table = define(
    "pack_table",
    "(Tensor weight, int[] size, int[] stride, int offset, str format) -> Tensor",
    _pack_table,
    _packed,
)
embedding = define(
    "embedding",
    "(Tensor table, Tensor indices, str format, int dim, ScalarType dtype) -> Tensor",
    _embedding,
    _embedded,
)
embedding_bags = define(
    "embedding_bags",
    "(Tensor[] tables, Tensor[] indices, Tensor[] offsets, Tensor?[] weights, str[] formats,"
    " int[] dims, int[] modes, int[] padding_indices, bool[] include_last_offsets,"
    " int[] bags_per_result, ScalarType dtype) -> Tensor[]",
    _embedding_bags,
    _pooled,
)
