"""Launches of the kernels that read packed rows. None of them waits for the GPU."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_compile.config import row_formats
from fp8_compile.config.devices import Device, next_power_of_two
from fp8_compile.config.row_formats import RowLayout
from fp8_compile.lowerings.common.launch import kernels
from fp8_compile.ops.embedding.tbe_descriptors import Variant

# Offsets are repaired in at most this many spans, each by one program that takes a block at a
# time. Every bag looks at the end of each span before its own, so they must stay few.
SPANS = 64
OFFSETS_BLOCK = 2048
OFFSETS_WARPS = 16

# Output values that one store can take: 16 bytes of bfloat16.
WIDEST_STORE = 8


def unpack_rows(packed: Tensor, layout: RowLayout, dtype: torch.dtype, facts: Device) -> Tensor:
    """`[rows, width]` bytes as `[rows, dim]` values."""
    if packed.stride(1) != 1:
        packed = packed.contiguous()
    n_rows, stride, tile = packed.size(0), packed.stride(0), facts.unpack_tile
    out = packed.new_empty(n_rows, layout.dim, dtype=dtype)
    per_word = 32 // layout.codec.bits
    n_words, block = n_rows * blocks(layout.dim, per_word), tile.values // per_word
    # The last word of codes is read whole, so the row has to end on a word too.
    aligned = row_formats.is_aligned(layout, packed.data_ptr(), stride)
    aligned &= layout.width % row_formats.WORD == 0
    with torch.cuda.device_of(packed):
        kernels("embedding.row_kernels").fp8_unpack_rows[(blocks(n_words, block),)](
            packed,
            out,
            n_rows,
            stride,
            DIM=layout.dim,
            CODES_AT=layout.codes_at,
            SCALE_AT=layout.scale_at,
            CODEC=layout.codec,
            ALIGNED=aligned,
            CONVERTS_E4M3=converts_e4m3(facts),
            BLOCK=block,
            num_warps=tile.warps,
        )
    return out


def look_up(
    inputs: Sequence[Any],
    out: Tensor,
    n_faults: Tensor | None,
    fault_flag: Tensor | None,
    variants: tuple[Variant, ...],
    dims: Sequence[int],
    pooled: bool,
    repair_offsets: bool,
    facts: Device,
) -> None:
    """Fill the contiguous `out` with the look-up that `tbe_descriptors` describes.

    Only the address of `storage` is used, so a table may lie in another tensor that is kept alive.
    Faults in the input are added to `n_faults` and set `fault_flag`, where those are given.
    """
    storage, descriptors, remappings, indices, offsets, weights = inputs
    if storage.data_ptr() % row_formats.WORD:
        raise ValueError("Packed tables must start on a multiple of 4 bytes. Clone their tensor.")
    tile, offsets = facts.bag_tile, offsets.contiguous()
    n_indices, n_offsets = indices.numel(), offsets.numel()
    batch = (n_offsets - 1) // len(dims)
    span = max(next_power_of_two(blocks(n_offsets, SPANS)), OFFSETS_BLOCK)
    settings = pooling_settings(facts, dims, variants)
    bags, columns = settings["BAGS"], settings["COLUMNS"]
    if pooled:
        per_feature = blocks(batch, bags)
    else:
        # The host does not know each feature's share of the indices. Its programs loop over it.
        per_feature = blocks(n_indices, len(dims) * bags * tile.ahead)

    with torch.cuda.device_of(storage):
        if repair_offsets:
            given, offsets = offsets, torch.empty_like(offsets)
            kernels("embedding.tbe_kernels").fp8_repair_offsets[(blocks(n_offsets, span),)](
                given,
                offsets,
                n_faults,
                fault_flag,
                n_offsets,
                n_indices,
                span,
                BLOCK=OFFSETS_BLOCK,
                num_warps=OFFSETS_WARPS,
            )
        kernels("embedding.tbe_kernels").fp8_look_up[
            (len(dims) * per_feature, blocks(max(dims), columns))
        ](
            storage,
            descriptors,
            remappings,
            indices.contiguous(),
            offsets,
            None if weights is None else weights.contiguous(),
            out,
            n_faults,
            fault_flag,
            n_indices,
            batch,
            per_feature,
            span,
            out.size(1),
            VARIANTS=variants,
            FIELDS=descriptors.size(1),
            POOLED=pooled,
            SPANS=SPANS if repair_offsets else 0,
            **settings,
        )


def pooling_settings(
    facts: Device, dims: Sequence[int], variants: Sequence[Variant]
) -> dict[str, Any]:
    """The tile and launch options of a kernel that pools bags of these dimensions."""
    tile = facts.bag_tile
    is_light = all(variant.aligned and variant.codec.bits <= 8 for variant in variants)
    return {
        **({"maxnreg": tile.registers} if tile.registers and is_light else {}),
        "CONVERTS_E4M3": converts_e4m3(facts),
        "DIM_MULTIPLE": math.gcd(WIDEST_STORE, *dims),
        "BAGS": tile.warps * facts.warp_size // tile.lanes,
        "LANES": tile.lanes,
        "COLUMNS": min(tile.columns, next_power_of_two(max(dims))),
        "AHEAD": tile.ahead,
        "LONG": tile.long,
        "num_warps": tile.warps,
        "num_stages": 1,
    }


def converts_e4m3(facts: Device) -> bool:
    return facts.native and facts.e4m3 == torch.float8_e4m3fn


def blocks(size: int, block: int) -> int:
    return (size + block - 1) // block
