"""Lowerings of the ops for experts. No launch needs the groups' sizes on the host."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from fp8_compile.compat import inductor
from fp8_compile.compat.inductor import TensorBox
from fp8_compile.compat.modules import tree_leaves
from fp8_compile.config import devices
from fp8_compile.config.recipes import SHORT_TERMS
from fp8_compile.lowerings.matmul import long_sums
from fp8_compile.lowerings.quantize import inductor_ir
from fp8_compile.ops import experts as expert_ops
from fp8_compile.ops.experts_reference import TILE
from fp8_compile.ops.linear_reference import MX_BLOCK

aten = torch.ops.aten

_PLAN_BLOCK = 128
# A program of the one-read quantize walks this many rows, and holds at least this many values.
_WALK, _HELD = 64, 8192
# A longer row does not fit a program's registers.
_LONGEST_HELD_ROW = 16384
# With no more stages, two programs for few rows fit a processor and hide each other's start.
_FEW_ROW_STAGES = 4


def plan_groups(ends: TensorBox, rows: Any, height: int) -> Sequence[TensorBox]:
    tiles, starts = _empty_results()
    inductor.launch(
        _quantize_kernels().fp8_plan_groups,
        ends.get_size()[0],
        4,
        ends_ptr=_whole(ends),
        tiles_ptr=tiles,
        starts_ptr=starts,
        n_rows=rows,
        n_tiles=tiles.get_size()[0],
        HEIGHT=height,
        BLOCK=_PLAN_BLOCK,
    )
    return tiles, starts


def quantize_groups(
    x: TensorBox,
    tiles: TensorBox | None,
    starts: TensorBox | None,
    amax: TensorBox | None,
    dtype: torch.dtype,
    power_of_two: bool,
    tensorwise: bool,
    block: Sequence[int] | None,
    plain_factor: TensorBox | None = None,
    transposed_factor: TensorBox | None = None,
    unscaled: str | None = None,
) -> Sequence[TensorBox]:
    """Of the results, only those that this graph reads are computed."""
    read = {user.args[1] for user in inductor.current_node().users if user.users}
    is_plain, is_transposed, keeps_amax = bool(read & {0, 1}), bool(read & {2, 3}), 4 in read
    results = _empty_results()
    n_rows, n_columns = results[1].get_size()[1], x.get_size()[-1]
    takes_only_rows = not (tensorwise or block or is_transposed) and amax is None
    takes_only_rows &= plain_factor is None and transposed_factor is None and unscaled != "plain"
    if takes_only_rows and not keeps_amax:
        # As Inductor IR, which fuses with whatever produces `x`.
        reshape = inductor.lowerings[aten.reshape]
        lines = reshape(x, [n_rows, n_columns])
        (row_amax,) = inductor_ir.amax(lines, ["rows"])
        data, scale = inductor_ir.quantize(lines, row_amax, dtype, power_of_two, False)
        return [reshape(data, results[0].get_size()), reshape(scale, [1, n_rows]), *results[2:]]

    device, x = x.get_device_or_error(), inductor.in_memory(x)
    facts, groups = devices.facts(device), _groups(x, tiles, starts)
    *group_stride, row_stride, column_stride = x.get_stride()
    gap = group_stride[0] - groups["group_rows"] * row_stride if group_stride else 0
    source = {"x_ptr": x, "n_columns": n_columns, "gap": gap, "row_stride": row_stride, **groups}
    arithmetic = {
        "FP8_MAX": torch.finfo(dtype).max,
        "POWER_OF_TWO": power_of_two,
        "TRUNCATES": facts.truncates,
    }
    is_known = amax is not None or block is not None
    if amax is not None:
        results[4] = _whole(amax)
    elif not block:
        full = inductor.lowerings[aten.full.default]
        zeros = full(results[4].get_size(), 0.0, dtype=torch.float32, device=device)
        results[4] = inductor.in_memory(zeros)

    is_short = sympy.sympify(n_columns).is_number and n_columns <= _LONGEST_HELD_ROW
    if takes_only_rows and is_plain and tiles is None and is_short and column_stride == 1:
        del source["tiles_ptr"], source["starts_ptr"]
        _quantize_in_one_read(source | arithmetic, results, facts)
        return results

    tile = facts.block_tiles[1] if block else facts.amax_tiles[0]
    tile = tile._replace(rows=TILE, columns=TILE if block else tile.columns)
    programs = _tile_count(groups, TILE) * inductor.ceil_div(n_columns, tile.columns)
    source |= {
        "amax_ptr": None if block else results[4],
        "column_stride": column_stride,
        "plain_factor_ptr": _whole(plain_factor),
        "transposed_factor_ptr": _whole(transposed_factor),
        "TENSORWISE": tensorwise,
        "BY_ROWS": unscaled != "plain",
        "BY_COLUMNS": unscaled != "transposed",
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
    }
    if not is_known:
        inductor.launch(_quantize_kernels().fp8_group_amax, programs, tile.warps, **source)
    if is_plain or is_transposed:
        inductor.launch(
            _quantize_kernels().fp8_group_cast,
            programs,
            tile.warps,
            **source,
            **arithmetic,
            row_data_ptr=results[0] if is_plain else None,
            row_scale_ptr=results[1] if is_plain else None,
            column_data_ptr=results[2] if is_transposed else None,
            column_scale_ptr=results[3] if is_transposed else None,
            n_rows=n_rows,
            column_terms=results[2].get_size()[-1],
            BLOCK_LINES=block[0] if block else 0,
            BLOCK_TERMS=block[1] if block else 0,
        )
    return results


def _quantize_in_one_read(
    source: dict[str, Any], results: Sequence[TensorBox], facts: devices.Device
) -> None:
    width = max(16, devices.next_power_of_two(int(source["n_columns"])))
    rows = min(_WALK, max(1, _HELD // width))
    # Rows loaded ahead wait in shared memory.
    ahead = facts.shared_memory // (rows * width * source["x_ptr"].get_dtype().itemsize)
    inductor.launch(
        _quantize_kernels().fp8_quantize_stack_rows,
        _tile_count(source, _WALK),
        facts.rows_tile.warps // (1 if width > _HELD else 2),
        **source,
        data_ptr=results[0],
        scale_ptr=results[1],
        amax_ptr=results[4],
        HEIGHT=_WALK,
        ROWS=rows,
        COLUMNS=width,
        STAGES=max(1, min(4, ahead)),
    )


def grouped_mm(
    left: TensorBox,
    left_scale: TensorBox | None,
    right: TensorBox,
    right_scale: TensorBox,
    tiles: TensorBox | None,
    starts: TensorBox | None,
    height: int,
    dtype: torch.dtype,
    fast_terms: int,
    blocks: Sequence[int] | None,
) -> TensorBox:
    (out,), device = _empty_results(), left.get_device_or_error()
    facts, (n_groups, n_lines, _) = devices.facts(device), right.get_size()
    groups, n_terms = _groups(left, tiles, starts) | {"n_groups": n_groups}, left.get_size()[-1]
    has_few_rows = height < TILE or left_scale is None
    operands, run = (
        _operands(left, left_scale, right, right_scale),
        _run(n_terms, fast_terms, blocks),
    )
    # By default, a long sum is fast only if it is corrected afterwards. Else it goes in short runs.
    is_corrected = False
    if run < 0 < fast_terms and left_scale is not None:
        fast_accum = long_sums.choose_for_node(None)
        is_corrected = fast_accum is None and not has_few_rows
        run = -1 if fast_accum or is_corrected else SHORT_TERMS
    arguments = {
        **operands,
        **groups,
        "out_ptr": out,
        "n_rows": sympy.prod(left.get_size()[:-1]),
        "n_lines": n_lines,
        "n_terms": n_terms,
        "RUN": run,
        "M": height,
    }
    # A count of terms that depends on data may be zero, which the accelerator cannot describe.
    is_persistent = facts.tma and not has_few_rows and inductor.known(n_terms > 0)
    if has_few_rows:
        offered = facts.tiles(weight_only=left_scale is None)
        tile = next((tile for tile in offered if tile.m == height), None)
        # With eight warps, Triton 3.8 cannot schedule the decoded weight's loop for gfx950.
        tile = tile or devices.MatmulTile(height, 64, 64, 4, facts.precise_matmul_tile.stages)
        if left.dtype == torch.float32:
            # It is multiplied outside the tensor cores, and all of a tile waits in registers.
            # Given more lines, Triton 3.6 would round it to TF32 on sm100.
            tile = tile._replace(n=min(tile.n, 32), k=min(tile.k, 64 if height < TILE else 16))
        arguments |= {"K": tile.k, "STAGES": min(tile.stages, _FEW_ROW_STAGES)}
    else:
        tile = _tile(facts, arguments["RUN"], blocks)
        arguments |= {"K": tile.k, "STAGES": tile.stages, "TMA": is_persistent}
        arguments["FLATTEN"] = is_persistent and arguments["RUN"] < 0 and _stores_quickly(out)
        arguments["BLOCK_LINES"] = blocks[0] if blocks else 0
    programs = _tile_count(groups, height) * inductor.ceil_div(n_lines, tile.n)
    kernels = _matmul_kernels()
    inductor.launch(
        kernels.fp8_few_row_grouped_mm if has_few_rows else kernels.fp8_grouped_mm,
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
    fast_terms: int,
    blocks: Sequence[int] | None,
) -> TensorBox:
    (out,), device = _empty_results(), left.get_device_or_error()
    facts, (n_groups, n_rows, n_columns) = devices.facts(device), out.get_size()
    run = _run(left.get_size()[1], fast_terms, blocks)
    fast, precise = _tile(facts, -1, None), _tile(facts, 0, blocks)
    inductor.launch(
        _matmul_kernels().fp8_grouped_sum_mm,
        # Without the accelerator's deep pipeline, two programs on a processor hide each other.
        devices.processor_count(device) * (1 if facts.tma else 2),
        precise.warps,
        **_operands(left, left_scale, right, right_scale),
        starts_ptr=_whole(starts),
        out_ptr=out,
        n_groups=n_groups,
        n_rows=n_rows,
        n_columns=n_columns,
        n_tiles=inductor.FloorDiv(left.get_size()[1], TILE),
        RUN=run,
        BLOCK_LINES=blocks[0] if blocks else 0,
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


LOWERINGS: dict[Any, Any] = {
    expert_ops.plan_groups: plan_groups,
    expert_ops.quantize_groups: quantize_groups,
    expert_ops.grouped_mm: grouped_mm,
    expert_ops.grouped_sum_mm: grouped_sum_mm,
}


def _run(terms: Any, fast_terms: int, blocks: Sequence[int] | None) -> int:
    """The kernels' RUN."""
    if blocks:
        return 0
    return (
        -1
        if fast_terms < 0 or inductor.known(terms <= fast_terms)
        else min(fast_terms, SHORT_TERMS)
    )


def _stores_quickly(out: TensorBox) -> bool:
    """Whether a tile of the result leaves the shared memory and registers for a flattened loop."""
    return out.get_dtype().itemsize == 2 and inductor.known(sympy.Eq(out.get_size()[-1] % 16, 0))


def _tile(facts: devices.Device, run: int, blocks: Sequence[int] | None) -> devices.MatmulTile:
    if blocks and blocks[1] == MX_BLOCK:
        # With eight warps, Triton 3.8 cannot schedule so short a step for gfx950.
        return facts.block_matmul_tile._replace(n=64, k=MX_BLOCK, warps=4)
    if blocks:
        return facts.block_matmul_tile._replace(k=blocks[1])
    return facts.fast_matmul_tile if run < 0 else facts.precise_matmul_tile


def _groups(x: TensorBox, tiles: TensorBox | None, starts: TensorBox | None) -> dict[str, Any]:
    return {
        "tiles_ptr": _whole(tiles),
        "starts_ptr": _whole(starts),
        "n_groups": x.get_size()[0] if starts is None else starts.get_size()[0] - 1,
        "group_rows": x.get_size()[1] if tiles is None else 0,
    }


def _tile_count(groups: dict[str, Any], height: int) -> Any:
    if groups.get("tiles_ptr") is not None:
        return groups["tiles_ptr"].get_size()[0]
    return groups["n_groups"] * inductor.at_least_one(
        inductor.ceil_div(groups["group_rows"], height)
    )


def _operands(*operands: TensorBox | None) -> dict[str, Any]:
    names = ("left_ptr", "left_scale_ptr", "right_ptr", "right_scale_ptr")
    return dict(zip(names, map(_whole, operands), strict=True))


def _whole(x: TensorBox | None) -> Any:
    return None if x is None else inductor.in_memory(inductor.contiguous(x))


def _empty_results() -> list[TensorBox]:
    """A buffer for each result of the node that is being lowered."""
    results = tree_leaves(inductor.current_node().meta["val"])
    return [inductor.empty(inductor.size_expressions(x.shape), x.dtype, x.device) for x in results]


def _quantize_kernels() -> Any:
    # Imported late, because the CPU path works where there is no Triton.
    from fp8_compile.lowerings.experts import quantize_kernels as expert_quantize_kernels

    return expert_quantize_kernels


def _matmul_kernels() -> Any:
    from fp8_compile.lowerings.experts import matmul_kernels as expert_matmul_kernels

    return expert_matmul_kernels
