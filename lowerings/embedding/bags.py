"""One launch for all of a graph's bags. It reads their tensors by address, so none is copied."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8_compile.config import row_formats
from fp8_compile.config.devices import Device
from fp8_compile.config.row_formats import layout_of
from fp8_compile.lowerings.common.launch import kernels, triton_type
from fp8_compile.lowerings.embedding.tbe import blocks, pooling_settings
from fp8_compile.ops.embedding.lookup import MODES, Bag
from fp8_compile.ops.embedding.tbe_descriptors import Variant

# A kernel's arguments may take 4 KB. Each count compiles anew, so counts are rounded up.
_MOST_ARGUMENTS = 480
_ARGUMENT_STEP = 120
_ARGUMENTS_PER_PROGRAM = 15
# Triton specializes on an integer that is 1, a multiple of 16 or below 2^31. A field is doubled and
# added to this mark, so that it is none of those.
_MARK = 2**62 + 1


@dataclass(frozen=True)
class Kind:
    """What the kernel must know of a bag when it is compiled."""

    variant: Variant
    index: Any
    offset: Any
    weight: Any


def launch(bags: Sequence[Bag], outs: Sequence[Tensor], facts: Device) -> None:
    """Pool each bag into its `out`, whose rows are contiguous."""
    bags = [Bag._make(x.contiguous() if isinstance(x, Tensor) else x for x in bag) for bag in bags]
    batch, dims = max(map(len, outs)), [bag.dim for bag in bags]
    if batch == 0:
        return
    kinds: dict[Kind, int] = {}
    values = [x for bag, out in zip(bags, outs, strict=True) for x in _fields(bag, out, kinds)]
    settings = pooling_settings(facts, dims, [kind.variant for kind in kinds])
    side_by_side, columns = settings["BAGS"], settings["COLUMNS"]
    with torch.cuda.device_of(outs[0]):
        fields = _on_device(values, outs[0].device)
        kernels("embedding.bag_kernels").fp8_embedding_bags[
            blocks(batch, side_by_side), len(bags), blocks(max(dims), columns)
        ](
            fields,
            KINDS=tuple(kinds),
            FIELDS=len(values) // len(bags),
            OUT=triton_type(outs[0].dtype),
            **settings,
            # Keeps the kernel's assertions, and adds none of Triton's.
            debug=True,
            sanitize_overflow=False,
        )


def _fields(bag: Bag, out: Tensor, kinds: dict[Kind, int]) -> list[int]:
    layout, address = layout_of(bag.format, bag.dim), bag.table.data_ptr()
    variant = Variant(
        codec=layout.codec,
        aligned=row_formats.is_aligned(layout, address, layout.width),
        mean=MODES[bag.mode] == "mean",
        max=MODES[bag.mode] == "max",
        skips_padding=bag.padding_index >= 0,
        as_torch=True,
    )
    types = (None if x is None else triton_type(x.dtype) for x in bag[1:4])
    return [
        kinds.setdefault(Kind(variant, *types), len(kinds)),
        address,
        bag.table.size(0),
        layout.width,
        bag.dim,
        layout.scale_at,
        max(bag.padding_index, 0),
        *(0 if x is None else x.data_ptr() for x in bag[1:4]),
        bag.indices.numel(),
        bag.offsets.numel(),
        out.data_ptr(),
        out.size(0),
        out.stride(0),
    ]


def _on_device(values: Sequence[int], device: torch.device) -> Tensor:
    """Send integers as kernel arguments, which a CUDA graph records, unlike a host buffer."""
    count = row_formats.round_up(len(values), _ARGUMENT_STEP)
    marked = [2 * x + _MARK for x in values] + [_MARK] * (count - len(values))
    fields = torch.empty(count, dtype=torch.int64, device=device)
    write = kernels("embedding.bag_kernels").fp8_write_fields
    for start in range(0, count, _MOST_ARGUMENTS):
        own = tuple(marked[start : start + _MOST_ARGUMENTS])
        write[(len(own) // _ARGUMENTS_PER_PROGRAM,)](
            fields[start:], own, _ARGUMENTS_PER_PROGRAM, num_warps=1
        )
    return fields
