"""Lowerings of the amax and quantize ops.

Work along rows becomes Inductor IR, which fuses with whatever produces the tensor. Work along
columns goes to the tiled kernels, since the code that Inductor generates for it is slow.
"""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from fp8_compile import _torch, devices, ops
from fp8_compile._torch import TensorBox
from fp8_compile.lowerings import pointwise
from fp8_compile.lowerings.pointwise import is_rowwise, padded

aten = torch.ops.aten

# Where one read for `quantize_rows` beats two. A longer row does not fit a program's registers, and
# on a smaller matrix the atomics cost more than the second read.
ONE_READ_COLUMNS = range(2048, 16384 + 1)
ONE_READ_MIN_ROWS = 4096


def amax(x: TensorBox, over: Sequence[str]) -> list[TensorBox]:
    found = {}
    if "columns" in over:
        found = _tiled_amax(x, with_rows="rows" in over)
    elif _is_also_tiled():
        x.realize()
    if "rows" in over and "rows" not in found:
        found["rows"] = pointwise.row_amax(x)
    if "tensor" in over:
        found["tensor"] = pointwise.tensor_amax(next(iter(found.values()), x))
    return [found[extent] for extent in over]


def quantize(
    x: TensorBox, amax: TensorBox, dtype: torch.dtype, power_of_two: bool, transpose: bool
) -> Sequence[TensorBox]:
    if transpose:
        return _tiled_cast(x, {"column": amax}, dtype, power_of_two)
    return pointwise.quantize(x, amax, dtype, power_of_two)


def quantize_both(
    x: TensorBox,
    row_amax: TensorBox,
    column_amax: TensorBox,
    dtype: torch.dtype,
    power_of_two: bool,
) -> Sequence[TensorBox]:
    return _tiled_cast(x, {"row": row_amax, "column": column_amax}, dtype, power_of_two)


def quantize_rows(x: TensorBox, dtype: torch.dtype, power_of_two: bool) -> Sequence[TensorBox]:
    n_rows, n_columns = x.get_size()
    if not (
        sympy.sympify(n_columns).is_number
        and int(n_columns) in ONE_READ_COLUMNS
        and _torch.expected_size(n_rows) >= ONE_READ_MIN_ROWS
    ):
        found = _tiled_amax(x, with_rows=True)
        return (*_tiled_cast(x, {"row": found["rows"]}, dtype, power_of_two), found["columns"])

    device = x.get_device_or_error()
    facts = devices.facts(device)
    data = _torch.empty([n_rows, padded(n_columns)], dtype, device)
    scale = _torch.empty([n_rows, 1], torch.float32, device)
    column_amax = _zeros(n_columns, device)
    width = 1 << (int(n_columns) - 1).bit_length()
    _torch.launch(
        _kernels().fp8_quantize_rows,
        devices.processor_count(device),
        facts.row_warps,
        **_matrix(x),
        data_ptr=data,
        scale_ptr=scale,
        column_amax_ptr=column_amax,
        FP8_MAX=torch.finfo(dtype).max,
        POWER_OF_TWO=power_of_two,
        COLUMNS=width,
        # Rows loaded ahead wait in shared memory.
        STAGES=max(1, min(4, facts.shared_memory // (width * x.get_dtype().itemsize))),
    )
    return data, scale, column_amax


def _is_also_tiled() -> bool:
    """Whether a tiled cast will need this amax's tensor in memory anyway."""
    x: Any = _torch.current_node().args[0]
    return any(
        user.target is ops.quantize_both or (user.target is ops.quantize and user.args[-1])
        for user in x.users
    )


def _tiled_amax(x: TensorBox, with_rows: bool) -> dict[str, TensorBox]:
    n_rows, n_columns = x.get_size()
    device = x.get_device_or_error()
    matrix = _matrix(x)
    if with_rows:
        # One buffer, so that one launch clears both.
        zeros, start = _zeros(padded(n_columns) + n_rows, device), padded(n_columns)
        found = {
            "columns": _torch.rows_of(zeros, 0, n_columns),
            "rows": _torch.rows_of(zeros, start, n_rows),
        }
    else:
        found = {"columns": _zeros(n_columns, device)}
    _launch_tiles(
        _kernels().fp8_amax,
        devices.facts(device).amax_tile,
        **matrix,
        row_amax_ptr=found.get("rows"),
        column_amax_ptr=found["columns"],
    )
    return found


def _tiled_cast(
    x: TensorBox, amaxes: dict[str, TensorBox], dtype: torch.dtype, power_of_two: bool
) -> list[TensorBox]:
    """`data` and `scale` for each of "row" and "column" that has an amax."""
    n_rows, n_columns = x.get_size()
    device = x.get_device_or_error()
    matrix = _matrix(x)
    shapes = {"row": [n_rows, padded(n_columns)], "column": [n_columns, padded(n_rows)]}
    pointers: dict[str, TensorBox | None] = {}
    results = []
    for line, shape in shapes.items():
        amax = data = scale = None
        if line in amaxes:
            amax = _torch.in_memory(amaxes[line])
            data = _torch.empty(shape, dtype, device)
            scale = _torch.empty(amax.get_size(), torch.float32, device)
            results += [data, scale]
        pointers |= {f"{line}_amax_ptr": amax, f"{line}_data_ptr": data, f"{line}_scale_ptr": scale}
    _launch_tiles(
        _kernels().fp8_cast,
        devices.facts(device).cast_tile,
        **matrix,
        **pointers,
        FP8_MAX=torch.finfo(dtype).max,
        POWER_OF_TWO=power_of_two,
        TENSORWISE=not is_rowwise(results[1]),
    )
    return results


def _launch_tiles(kernel: Any, tile: devices.Tile, **arguments: Any) -> None:
    # A token count that depends on data may be zero, and the scales must be written even then.
    down = _torch.at_least_one(_torch.ceil_div(arguments["n_rows"], tile.rows))
    across = _torch.at_least_one(_torch.ceil_div(arguments["n_columns"], tile.columns))
    _torch.launch(
        kernel, down * across, tile.warps, **arguments, ROWS=tile.rows, COLUMNS=tile.columns
    )


def _matrix(x: TensorBox) -> dict[str, Any]:
    x = _torch.in_memory(x)
    (n_rows, n_columns), (row_stride, column_stride) = x.get_size(), x.get_stride()
    return {
        "x_ptr": x,
        "n_rows": n_rows,
        "n_columns": n_columns,
        "row_stride": row_stride,
        "column_stride": column_stride,
    }


def _zeros(lines: Any, device: torch.device) -> TensorBox:
    full = _torch.lowerings[aten.full.default]
    return _torch.in_memory(full([lines, 1], 0.0, dtype=torch.float32, device=device))


def _kernels() -> Any:
    # Imported late, because the CPU path works where there is no Triton.
    from fp8_compile.lowerings import quantize_kernels

    return quantize_kernels
