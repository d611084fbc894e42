"""The lowerings that plan the experts' groups of rows and quantize them."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from fp8_compile.compat import inductor
from fp8_compile.compat.inductor import TensorBox
from fp8_compile.config import devices
from fp8_compile.lowerings.common.launch import kernels
from fp8_compile.lowerings.experts.groups import (
    contiguous_buffer,
    empty_results,
    group_arguments,
    tile_count,
)
from fp8_compile.lowerings.quantize import inductor_ir
from fp8_compile.ops.experts_reference import TILE

aten = torch.ops.aten

_PLAN_BLOCK = 128
# A program of the one-read quantize takes this many rows, and holds at least this many values.
_ROWS_PER_PROGRAM, _HELD_VALUES = 64, 8192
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
    dtype: torch.dtype,
    power_of_two: bool,
    tensorwise: bool,
    block: Sequence[int] | None,
    plain_factor: TensorBox | None = None,
    transposed_factor: TensorBox | None = None,
    unscaled: str | None = None,
) -> Sequence[TensorBox]:
    """Compute only those of the op's results that this graph reads."""
    read = {user.args[1] for user in inductor.current_node().users if user.users}
    is_plain, is_transposed, keeps_amax = bool(read & {0, 1}), bool(read & {2, 3}), 4 in read
    results = empty_results()
    n_rows, n_columns = results[1].get_size()[1], x.get_size()[-1]
    takes_only_rows = not (tensorwise or block or is_transposed) and amax is None
    takes_only_rows &= plain_factor is None and transposed_factor is None and unscaled != "plain"
    if takes_only_rows and not keeps_amax:
        # This case becomes Inductor IR, which fuses with whatever produces `x`.
        reshape = inductor.lowerings[aten.reshape]
        matrix = reshape(x, [n_rows, n_columns])
        (row_amax,) = inductor_ir.amax(matrix, ["rows"])
        data, scale = inductor_ir.quantize(matrix, row_amax, dtype, power_of_two, False)
        return [reshape(data, results[0].get_size()), reshape(scale, [1, n_rows]), *results[2:]]

    device, x = x.get_device_or_error(), inductor.in_memory(x)
    facts, groups = devices.facts(device), group_arguments(x, tiles, starts)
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
        results[4] = contiguous_buffer(amax)
    elif not block:
        results[4] = inductor_ir.zeros(results[4].get_size(), device)

    is_short = sympy.sympify(n_columns).is_number and n_columns <= _LONGEST_HELD_ROW
    if takes_only_rows and is_plain and tiles is None and is_short and column_stride == 1:
        del source["tiles_ptr"], source["starts_ptr"]
        _quantize_in_one_read(source | arithmetic, results, facts)
        return results

    tile = facts.block_tiles[1] if block else facts.amax_tiles[0]
    tile = tile._replace(rows=TILE, columns=TILE if block else tile.columns)
    programs = tile_count(groups, TILE) * inductor.ceil_div(n_columns, tile.columns)
    source |= {
        "amax_ptr": None if block else results[4],
        "column_stride": column_stride,
        "plain_factor_ptr": contiguous_buffer(plain_factor),
        "transposed_factor_ptr": contiguous_buffer(transposed_factor),
        "TENSORWISE": tensorwise,
        "BY_ROWS": unscaled != "plain",
        "BY_COLUMNS": unscaled != "transposed",
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
    }
    if not is_known:
        inductor.launch(
            kernels("experts.quantize_kernels").fp8_group_amax, programs, tile.warps, **source
        )
    if is_plain or is_transposed:
        inductor.launch(
            kernels("experts.quantize_kernels").fp8_group_cast,
            programs,
            tile.warps,
            **source,
            **arithmetic,
            row_data_ptr=results[0] if is_plain else None,
            row_scale_ptr=results[1] if is_plain else None,
            column_data_ptr=results[2] if is_transposed else None,
            column_scale_ptr=results[3] if is_transposed else None,
            n_rows=n_rows,
            transposed_k=results[2].get_size()[-1],
            BLOCK_ROWS=block[0] if block else 0,
            BLOCK_K=block[1] if block else 0,
        )
    return results


def _quantize_in_one_read(
    source: dict[str, Any], results: Sequence[TensorBox], facts: devices.Device
) -> None:
    width = max(16, devices.next_power_of_two(int(source["n_columns"])))
    rows = min(_ROWS_PER_PROGRAM, max(1, _HELD_VALUES // width))
    # Rows loaded ahead wait in shared memory.
    ahead = facts.shared_memory // (rows * width * source["x_ptr"].get_dtype().itemsize)
    inductor.launch(
        kernels("experts.quantize_kernels").fp8_quantize_stack_rows,
        tile_count(source, _ROWS_PER_PROGRAM),
        facts.rows_tile.warps // (1 if width > _HELD_VALUES else 2),
        **source,
        data_ptr=results[0],
        scale_ptr=results[1],
        amax_ptr=results[4],
        HEIGHT=_ROWS_PER_PROGRAM,
        ROWS=rows,
        COLUMNS=width,
        STAGES=max(1, min(4, ahead)),
    )
