"""The lowerings that plan the experts' groups of rows and quantize them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import sympy
import torch

from fp8_compile.compat import inductor
from fp8_compile.compat.inductor import TensorBox
from fp8_compile.config import devices
from fp8_compile.lowerings.common.launch import kernels
from fp8_compile.lowerings.experts import tiled
from fp8_compile.lowerings.experts.groups import (
    contiguous_buffer,
    empty_results,
    group_arguments,
    read_results,
    tile_count,
)
from fp8_compile.lowerings.experts.source_builder import Source
from fp8_compile.lowerings.quantize import inductor_ir
from fp8_compile.ops.experts_producer import Producer
from fp8_compile.ops.experts_reference import TILE

aten = torch.ops.aten

_PLAN_BLOCK = 128
# A program of the one-read quantize holds at least this many values at a time. It takes this many
# rows, or more if it has to raise the columns' amax.
_HELD_VALUES, _ROWS_PER_PROGRAM, _ROWS_PER_ATOMIC = 4096, 32, 128
# A longer row does not fit a program's registers.
_LONGEST_HELD_ROW = 16384


def plan_groups(ends: TensorBox, rows: Any, height: int) -> Sequence[TensorBox]:
    tiles, starts = empty_results()
    inductor.launch(
        kernels("experts.quantize_kernels").fp8_plan_groups,
        ends.get_size()[0],
        4,
        ends_ptr=contiguous_buffer(ends),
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
    *settings: Any,
) -> Sequence[TensorBox]:
    """Compute only those of the op's results that this graph reads."""
    results, groups = empty_results(), group_arguments(x.get_size(), tiles, starts)
    work = tiled.Work(groups, *settings)
    if work.block:
        _quantize_blocks(x, work, work.block, results)
        return results
    n_rows, n_columns = results[1].get_size()[1], x.get_size()[-1]
    takes_only_rows = not (work.tensorwise or work.is_transposed) and amax is None
    takes_only_rows &= work.plain_factor is work.transposed_factor is None
    takes_only_rows &= work.unscaled != "plain"
    if takes_only_rows and not work.keeps_amax:
        # This case becomes Inductor IR, which fuses with whatever produces `x`.
        reshape = inductor.lowerings[aten.reshape]
        matrix = reshape(x, [n_rows, n_columns])
        (row_amax,) = inductor_ir.amax(matrix, ["rows"])
        data, scale = inductor_ir.quantize(matrix, row_amax, work.dtype, work.power_of_two, False)
        return [reshape(data, results[0].get_size()), reshape(scale, [1, n_rows]), *results[2:]]
    x = inductor.in_memory(x)
    is_short = sympy.sympify(n_columns).is_number and n_columns <= _LONGEST_HELD_ROW
    if takes_only_rows and work.is_plain and tiles is None and is_short and x.get_stride()[-1] == 1:
        if work.by_columns:
            results[4] = inductor_ir.zeros(results[4].get_size(), x.get_device_or_error())
        _quantize_in_one_read(x, work, results)
        return results
    return tiled.quantize(partial(Source, [x], [], Producer()), work, results, amax)


def quantize_produced(
    inputs: Sequence[TensorBox],
    picks: Sequence[TensorBox],
    producer: str,
    groups: int,
    tiles: TensorBox | None,
    starts: TensorBox | None,
    amax: TensorBox | None,
    *settings: Any,
) -> Sequence[TensorBox]:
    results = empty_results()
    work = tiled.Work(group_arguments(results[0].get_size(), tiles, starts), *settings)
    source = partial(Source, inputs, picks, Producer.parse(producer))
    return tiled.quantize(source, work, results, amax)


def gather_groups(
    data: TensorBox, picks: TensorBox, tiles: TensorBox, starts: TensorBox, columns: int
) -> Sequence[TensorBox]:
    results, read = empty_results(), read_results()
    tile, n_tiles = devices.facts(data.get_device_or_error()).group_gather_tile, tiles.get_size()[0]
    inductor.launch(
        kernels("experts.quantize_kernels").fp8_gather_groups,
        n_tiles * -(-columns // tile.columns),
        tile.warps,
        data_ptr=contiguous_buffer(data),
        picks_ptr=contiguous_buffer(picks),
        tiles_ptr=contiguous_buffer(tiles),
        starts_ptr=contiguous_buffer(starts),
        plain_ptr=results[0] if 0 in read else None,
        transposed_ptr=results[1] if 1 in read else None,
        n_groups=starts.get_size()[0] - 1,
        n_tiles=n_tiles,
        n_columns=columns,
        ROWS=TILE,
        COLUMNS=tile.columns,
        BAND=max(1, tiled.GATHERED_COLUMNS // tile.columns),
    )
    return results


def _arguments(x: TensorBox, work: tiled.Work) -> dict[str, Any]:
    """The arguments that both of the hand-written kernels take. `x` is in memory."""
    *group_stride, row_stride, _ = x.get_stride()
    return {
        "x_ptr": x,
        "n_groups": work.groups["n_groups"],
        "group_rows": work.groups["group_rows"],
        "n_columns": x.get_size()[-1],
        "gap": group_stride[0] - work.groups["group_rows"] * row_stride if group_stride else 0,
        "row_stride": row_stride,
        "FP8_MAX": torch.finfo(work.dtype).max,
        "POWER_OF_TWO": work.power_of_two,
        "TRUNCATES": devices.facts(x.get_device_or_error()).truncates,
    }


def _quantize_blocks(
    x: TensorBox, work: tiled.Work, block: Sequence[int], results: Sequence[TensorBox]
) -> None:
    if not (work.is_plain or work.is_transposed):
        return
    x = inductor.in_memory(x)
    inductor.launch(
        kernels("experts.quantize_kernels").fp8_group_cast_blocks,
        tile_count(work.groups, TILE) * inductor.ceil_div(x.get_size()[-1], TILE),
        devices.facts(x.get_device_or_error()).block_tiles[1].warps,
        **_arguments(x, work) | work.groups,
        plain_factor_ptr=contiguous_buffer(work.plain_factor),
        transposed_factor_ptr=contiguous_buffer(work.transposed_factor),
        row_data_ptr=results[0] if work.is_plain else None,
        row_scale_ptr=results[1] if work.is_plain else None,
        column_data_ptr=results[2] if work.is_transposed else None,
        column_scale_ptr=results[3] if work.is_transposed else None,
        n_rows=results[1].get_size()[1],
        column_stride=x.get_stride()[-1],
        BLOCK_ROWS=block[0],
        BLOCK_K=block[1],
        SIDE=TILE,
    )


def _quantize_in_one_read(x: TensorBox, work: tiled.Work, results: Sequence[TensorBox]) -> None:
    facts = devices.facts(x.get_device_or_error())
    width = max(16, devices.next_power_of_two(int(x.get_size()[-1])))
    height = _ROWS_PER_ATOMIC if work.by_columns else _ROWS_PER_PROGRAM
    rows = min(height, max(1, _HELD_VALUES // width))
    # Rows loaded ahead wait in shared memory.
    ahead = facts.shared_memory // (rows * width * x.get_dtype().itemsize)
    inductor.launch(
        kernels("experts.quantize_kernels").fp8_quantize_stack_rows,
        tile_count(work.groups, height),
        facts.rows_tile.warps // (1 if width == _LONGEST_HELD_ROW else 2),
        **_arguments(x, work),
        data_ptr=results[0],
        scale_ptr=results[1],
        amax_ptr=results[4],
        HEIGHT=height,
        ROWS=rows,
        COLUMNS=width,
        STAGES=max(1, min(4, ahead)),
        BY_COLUMNS=work.by_columns,
    )
