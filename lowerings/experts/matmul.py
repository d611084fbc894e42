"""The lowerings of the experts' grouped matmuls."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from fp8_compile.compat import inductor
from fp8_compile.compat.inductor import TensorBox
from fp8_compile.config import devices
from fp8_compile.config.recipes import SHORT_K
from fp8_compile.lowerings.common.launch import kernels
from fp8_compile.lowerings.experts import blockwise
from fp8_compile.lowerings.experts.groups import (
    contiguous_buffer,
    empty_results,
    group_arguments,
    tile_count,
)
from fp8_compile.lowerings.matmul import long_sums
from fp8_compile.ops.experts_reference import TILE

aten = torch.ops.aten

# With at most this many stages, two few-row programs fit a processor and overlap their starts.
_FEW_ROW_STAGES = 4
_LIST_BLOCK = 128


def grouped_mm(
    left: TensorBox,
    left_scale: TensorBox | None,
    right: TensorBox,
    right_scale: TensorBox | None,
    tiles: TensorBox | None,
    starts: TensorBox | None,
    height: int,
    dtype: torch.dtype,
    fast_k: int,
    blocks: Sequence[int] | None,
) -> TensorBox:
    device, k_size = left.get_device_or_error(), left.get_size()[-1]
    facts, (n_groups, n_columns, _) = devices.facts(device), right.get_size()
    has_few_rows = height < TILE or left_scale is None
    # A K that depends on data may be zero, which a TMA descriptor cannot describe.
    is_persistent = facts.tma and not has_few_rows and inductor.known(k_size > 0)
    if is_persistent and blockwise.fits_hopper(facts, blocks, n_columns, dtype):
        call = inductor.fallback_handler(blockwise.hopper_grouped_mm, add_to_fallback_set=False)
        return call(left, left_scale, right, right_scale, tiles, starts, dtype)
    (out,) = empty_results()
    groups = group_arguments(left.get_size(), tiles, starts) | {"n_groups": n_groups}
    operands = _operands(left, left_scale, right, right_scale)
    run = _fast_run(k_size, fast_k, blocks)
    # By default a long sum is fast only if it is corrected afterwards, and else uses short runs.
    is_corrected = False
    if run < 0 < fast_k and left_scale is not None:
        fast_accum = long_sums.choose_for_node(None)
        is_corrected = fast_accum is None and not has_few_rows
        run = -1 if fast_accum or is_corrected else SHORT_K
    arguments = {
        **operands,
        **groups,
        "out_ptr": out,
        "n_rows": sympy.prod(left.get_size()[:-1]),
        "n_columns": n_columns,
        "k_size": k_size,
        "RUN": run,
        "M": height,
    }
    if has_few_rows:
        offered = facts.tiles(weight_only=left_scale is None)
        tile = next((tile for tile in offered if tile.m == height), None)
        # With eight warps, Triton 3.8 cannot schedule the decoded weight's loop for gfx950.
        tile = tile or devices.MatmulTile(height, 64, 64, 4, facts.precise_matmul_tile.stages)
        if left.dtype == torch.float32:
            # Float32 is multiplied outside the tensor cores, with the whole tile in registers. With
            # a larger N, Triton 3.6 would round it to TF32 on sm100.
            tile = tile._replace(n=min(tile.n, 32), k=min(tile.k, 64 if height < TILE else 16))
        arguments |= {"K": blocks[1] if blocks else tile.k, "BY_BLOCKS": bool(blocks)}
        arguments["STAGES"] = min(tile.stages, _FEW_ROW_STAGES)
    else:
        tile = _tile(facts, run, blocks)
        arguments |= {"K": tile.k, "STAGES": tile.stages, "TMA": is_persistent}
        arguments["FLATTEN"] = is_persistent and _can_flatten(facts, run, out)
        arguments["BLOCK_ROWS"] = blocks[0] if blocks else 0
    programs = tile_count(groups, height) * inductor.ceil_div(n_columns, tile.n)
    module = kernels("experts.matmul_kernels")
    inductor.launch(
        module.fp8_few_row_grouped_mm if has_few_rows else module.fp8_grouped_mm,
        devices.processor_count(device) if is_persistent else programs,
        tile.warps,
        ["out_ptr"],
        **arguments,
        N=tile.n,
    )
    if is_corrected:
        left, left_scale, right, right_scale = operands.values()
        if right_scale is None:
            right_scale = inductor.in_memory(
                inductor.lowerings[aten.full.default]([1], 1.0, dtype=torch.float32, device=device)
            )
        long_sums.correct(left, left_scale, right, right_scale, None, out, groups["starts_ptr"])
    return out


def grouped_sum_mm(
    left: TensorBox,
    left_scale: TensorBox,
    right: TensorBox,
    right_scale: TensorBox | None,
    starts: TensorBox,
    dtype: torch.dtype,
    fast_k: int,
    blocks: Sequence[int] | None,
) -> TensorBox:
    (out,), device = empty_results(), left.get_device_or_error()
    facts, (n_groups, n_rows, n_columns) = devices.facts(device), out.get_size()
    n_tiles, module = left.get_size()[0], kernels("experts.matmul_kernels")
    run = _fast_run(n_tiles * TILE, fast_k, blocks)
    lists = inductor.empty([3 * (1 + 3 * n_groups)], torch.int32, device)
    inductor.launch(
        module.fp8_list_groups,
        3,
        4,
        ["lists_ptr"],
        starts_ptr=contiguous_buffer(starts),
        lists_ptr=lists,
        n_groups=n_groups,
        MOST_TILES=run // TILE if run > 0 else 2**30,
        BLOCK=_LIST_BLOCK,
    )
    operands = _operands(left, left_scale, right, right_scale)
    # A group that fits one run needs no second accumulator, which leaves room for a wider tile.
    for index, own_run in enumerate([-1, run] if run > 0 else [run], 1):
        tile = _tile(facts, own_run, blocks)
        inductor.launch(
            module.fp8_grouped_sum_mm,
            # Without TMA's deep pipeline, two programs on a processor hide each other's waits.
            devices.processor_count(device) * (1 if facts.tma else 2),
            tile.warps,
            ["out_ptr"],
            **operands,
            lists_ptr=lists,
            out_ptr=out,
            n_groups=n_groups,
            n_rows=n_rows,
            n_columns=n_columns,
            n_tiles=n_tiles,
            LIST=index,
            ZEROS=index == 1,
            RUN=own_run,
            BLOCK_ROWS=blocks[0] if blocks else 0,
            TILE=TILE,
            M=tile.m,
            N=tile.n,
            K=tile.k,
            STAGES=tile.stages,
            TMA=facts.tma,
            FLATTEN=_can_flatten(facts, own_run, out),
        )
    return out


def _fast_run(k_size: Any, fast_k: int, blocks: Sequence[int] | None) -> int:
    """The kernels' RUN argument, which `matmul_kernels` explains."""
    if blocks:
        return 0
    is_all_fast = fast_k < 0 or inductor.known(k_size <= fast_k)
    return -1 if is_all_fast else min(fast_k, SHORT_K)


def _can_flatten(facts: devices.Device, run: int, out: TensorBox) -> bool:
    """Whether TMA can store half a tile from the shared memory that the operands leave free."""
    is_aligned = inductor.known(sympy.Eq(out.get_size()[-1] % 16, 0))
    return facts.wgmma and run != 0 and out.get_dtype().itemsize == 2 and is_aligned


def _tile(facts: devices.Device, run: int, blocks: Sequence[int] | None) -> devices.MatmulTile:
    if blocks and blocks[1] < 64:
        # With eight warps, Triton 3.8 cannot schedule so short a step for gfx950.
        return facts.block_matmul_tile._replace(n=64, k=blocks[1], warps=4)
    if blocks:
        return facts.block_matmul_tile._replace(k=blocks[1])
    return facts.fast_matmul_tile if run < 0 else facts.precise_matmul_tile


def _operands(*operands: TensorBox | None) -> dict[str, Any]:
    names = ("left_ptr", "left_scale_ptr", "right_ptr", "right_scale_ptr")
    return dict(zip(names, map(contiguous_buffer, operands), strict=True))
