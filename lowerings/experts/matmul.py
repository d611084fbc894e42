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
from fp8_compile.lowerings.experts.groups import (
    contiguous_buffer,
    empty_results,
    group_arguments,
    tile_count,
)
from fp8_compile.lowerings.matmul import long_sums
from fp8_compile.ops.experts_reference import TILE

# With at most this many stages, two few-row programs fit a processor and overlap their starts.
_FEW_ROW_STAGES = 4


def grouped_mm(
    left: TensorBox,
    left_scale: TensorBox | None,
    right: TensorBox,
    right_scale: TensorBox,
    tiles: TensorBox | None,
    starts: TensorBox | None,
    height: int,
    dtype: torch.dtype,
    fast_k: int,
    blocks: Sequence[int] | None,
) -> TensorBox:
    (out,), device = empty_results(), left.get_device_or_error()
    facts, (n_groups, n_columns, _) = devices.facts(device), right.get_size()
    groups, k_size = (
        group_arguments(left, tiles, starts) | {"n_groups": n_groups},
        left.get_size()[-1],
    )
    has_few_rows = height < TILE or left_scale is None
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
    # A K that depends on data may be zero, which a TMA descriptor cannot describe.
    is_persistent = facts.tma and not has_few_rows and inductor.known(k_size > 0)
    if has_few_rows:
        offered = facts.tiles(weight_only=left_scale is None)
        tile = next((tile for tile in offered if tile.m == height), None)
        # With eight warps, Triton 3.8 cannot schedule the decoded weight's loop for gfx950.
        tile = tile or devices.MatmulTile(height, 64, 64, 4, facts.precise_matmul_tile.stages)
        if left.dtype == torch.float32:
            # Float32 is multiplied outside the tensor cores, with the whole tile in registers. With
            # a larger N, Triton 3.6 would round it to TF32 on sm100.
            tile = tile._replace(n=min(tile.n, 32), k=min(tile.k, 64 if height < TILE else 16))
        arguments |= {"K": tile.k, "STAGES": min(tile.stages, _FEW_ROW_STAGES)}
    else:
        tile = _tile(facts, run, blocks)
        arguments |= {"K": tile.k, "STAGES": tile.stages, "TMA": is_persistent}
        arguments["FLATTEN"] = is_persistent and run < 0 and _stores_quickly(out)
        arguments["BLOCK_ROWS"] = blocks[0] if blocks else 0
    programs = tile_count(groups, height) * inductor.ceil_div(n_columns, tile.n)
    module = kernels("experts.matmul_kernels")
    inductor.launch(
        module.fp8_few_row_grouped_mm if has_few_rows else module.fp8_grouped_mm,
        devices.processor_count(device) if is_persistent else programs,
        tile.warps,
        **arguments,
        N=tile.n,
    )
    if is_corrected:
        left, left_scale, right, right_scale = operands.values()
        long_sums.correct(left, left_scale, right, right_scale, None, out, groups["starts_ptr"])
    return out


def grouped_sum_mm(
    left: TensorBox,
    left_scale: TensorBox,
    right: TensorBox,
    right_scale: TensorBox,
    starts: TensorBox,
    dtype: torch.dtype,
    fast_k: int,
    blocks: Sequence[int] | None,
) -> TensorBox:
    (out,), device = empty_results(), left.get_device_or_error()
    facts, (n_groups, n_rows, n_columns) = devices.facts(device), out.get_size()
    run = _fast_run(left.get_size()[1], fast_k, blocks)
    fast, precise = _tile(facts, -1, None), _tile(facts, 0, blocks)
    inductor.launch(
        kernels("experts.matmul_kernels").fp8_grouped_sum_mm,
        # Without TMA's deep pipeline, two programs on a processor hide each other's waits.
        devices.processor_count(device) * (1 if facts.tma else 2),
        precise.warps,
        **_operands(left, left_scale, right, right_scale),
        starts_ptr=contiguous_buffer(starts),
        out_ptr=out,
        n_groups=n_groups,
        n_rows=n_rows,
        n_columns=n_columns,
        n_tiles=inductor.FloorDiv(left.get_size()[1], TILE),
        RUN=run,
        BLOCK_ROWS=blocks[0] if blocks else 0,
        TILE=TILE,
        M=precise.m,
        N=precise.n,
        FAST_N=fast.n,
        K=precise.k,
        STAGES=precise.stages,
        FAST_STAGES=fast.stages,
        TMA=facts.tma,
        FLATTEN=facts.tma and _stores_quickly(out),
    )
    return out


def _fast_run(k_size: Any, fast_k: int, blocks: Sequence[int] | None) -> int:
    """The kernels' RUN argument, which `matmul_kernels` explains."""
    if blocks:
        return 0
    is_all_fast = fast_k < 0 or inductor.known(k_size <= fast_k)
    return -1 if is_all_fast else min(fast_k, SHORT_K)


def _stores_quickly(out: TensorBox) -> bool:
    """Whether storing a tile leaves enough shared memory and registers for a flattened loop."""
    return out.get_dtype().itemsize == 2 and inductor.known(sympy.Eq(out.get_size()[-1] % 16, 0))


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
