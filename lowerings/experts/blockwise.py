"""The experts' block-scaled matmul on Hopper. Inductor cannot launch Gluon, so it is an op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_compile.config import devices
from fp8_compile.lowerings.common.launch import kernels
from fp8_compile.lowerings.matmul.blockwise import aligned, hopper_can_store, tiles_of
from fp8_compile.ops.library import define
from fp8_compile.ops.linear_reference import BLOCK


def fits_hopper(
    facts: devices.Device, blocks: Sequence[int] | None, n_columns: Any, dtype: torch.dtype
) -> bool:
    return tuple(blocks or ()) == (BLOCK, BLOCK) and hopper_can_store(facts, n_columns, dtype)


def _empty(left: Tensor, right: Tensor, dtype: torch.dtype, **_: Any) -> Tensor:
    return left.new_empty(*left.shape[:-1], right.size(1), dtype=dtype)


def _run(*arguments: Any) -> Tensor:
    operands: Any = [x if x is None else aligned(x) for x in arguments[:-1]]
    out = _empty(operands[0], operands[2], arguments[-1])
    if out.numel():
        with torch.cuda.device_of(out):
            _launch_on_hopper(operands, out)
    return out


def _launch_on_hopper(operands: Sequence[Any], out: Tensor) -> None:
    left, left_scale, right, right_scale, tiles, starts = operands
    sm90, rows = kernels("experts.blockwise_sm90_kernels"), out.flatten(0, -2)
    height, width, depth, wave = (x.value for x in (sm90.HALF, sm90.WIDTH, sm90.DEPTH, sm90.WAVE))
    sm90.fp8_hopper_grouped_mm[(devices.processor_count(out.device),)](
        tiles_of(left.flatten(0, -2), height, depth),
        left_scale,
        tiles_of(right.flatten(0, 1), width, depth),
        right_scale,
        tiles,
        starts,
        tiles_of(rows, wave, width // 2),
        rows,
        len(right),
        left.size(-2),
        *rows.shape,
        left.size(-1),
        STAGES=4,
        num_warps=4,
    )


hopper_grouped_mm = define(
    "hopper_grouped_mm",
    "(Tensor left, Tensor left_scale, Tensor right, Tensor right_scale, Tensor? tiles,"
    " Tensor? starts, ScalarType dtype) -> Tensor",
    _run,
    _empty,
)
