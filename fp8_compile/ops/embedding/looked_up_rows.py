"""The op `pack_looked_up`, which packs the rows that one look-up reads as a small table."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.config.row_formats import layout_of
from fp8_compile.ops.embedding import row_reference
from fp8_compile.ops.library import define

# The small table's first row holds zeros, and every index of a bag's padding row goes to it.
PADDING = 0


def _results(
    weight: Tensor, size: Sequence[int], indices: Tensor, format: str, **_: Any
) -> tuple[Tensor, Tensor]:
    width = layout_of(format, size[1]).width
    packed = weight.new_zeros(indices.numel() + 1, width, dtype=torch.uint8)
    return packed, indices.new_empty(indices.shape)


def _pack_looked_up(
    weight: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int,
    indices: Tensor,
    format: str,
    padding_index: int,
) -> tuple[Tensor, Tensor]:
    """A packed row for each index, and the indices that read those rows.

    It never waits for the GPU, so a row that the format cannot hold decodes to NaN or infinity.
    """
    packed, positions = _results(weight, size, indices, format)
    table = weight.detach().as_strided(size, stride, weight.storage_offset() + offset)
    layout, wanted = layout_of(format, size[1]), indices.flatten()
    for chunk in row_reference.chunks(len(wanted), size[1], weight.device):
        try:
            rows = F.embedding(wanted[chunk], table)
        except IndexError:
            message = f"index out of range: an index is outside the table's {size[0]} rows."
            raise IndexError(message) from None
        packed[1:][chunk] = row_reference.encode(rows.float(), layout, size[0])[0]
    torch.arange(1, len(wanted) + 1, out=positions.view(-1))
    if padding_index >= 0:
        positions.masked_fill_(indices == padding_index, PADDING)
    return packed, positions


pack_looked_up = define(
    "pack_looked_up",
    "(Tensor weight, int[] size, int[] stride, int offset, Tensor indices, str format,"
    " int padding_index) -> (Tensor, Tensor)",
    _pack_looked_up,
    _results,
    # `size` and `stride` assume the weight's original strides.
    tags=(torch.Tag.needs_exact_strides,),
)
