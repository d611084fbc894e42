"""Bring cached FP8 copies up to date: by kernels on a GPU, and in plain torch on the CPU.

Fused optimizers and writes through `.data` leave no trace on the host. So each call compares some
elements of every weight with those seen when it was last quantized.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8_compile.config import devices
from fp8_compile.config.row_formats import RowLayout, layout_of
from fp8_compile.config.weight_format import PLAIN_FP8, Format
from fp8_compile.lowerings.common.launch import kernels, triton_type
from fp8_compile.ops import linear_reference as reference
from fp8_compile.ops.embedding.packing import pack_rows

# The samples are spread over the rows. A write to 1% of the elements is missed once in 30,000.
SAMPLES = 1024
# A prime, so that the samples fall in different columns.
_SAMPLE_STEP = 1_000_003
# The programs for each weight. Every call launches them, and they usually exit at once.
_PROGRAMS = 32
# The values that a program packs at a time.
_TABLE_TILE = 2048

# A new state's ticket is 1.
_tickets = itertools.count(2)


class Target(NamedTuple):
    """Where an FP8 copy goes. `scale` has an entry for each row or block, even if all are equal."""

    data: Tensor
    scale: Tensor
    state: Tensor
    read_as: torch.dtype
    rowwise: bool
    power_of_two: bool
    format: Format = PLAIN_FP8
    # Set where `data` is a packed embedding table, which has no `scale`.
    row_format: str | None = None


def new_state(device: torch.device) -> Tensor:
    """The state of a copy that is yet to be made."""
    return torch.ones(SAMPLES + 3, dtype=torch.int32, device=device)


def mark_stale(state: Tensor) -> None:
    state[SAMPLES].fill_(1)


def new_ticket() -> int:
    """Return a number that forces a refresh in the first launch to see it, but not in replays."""
    return next(_tickets)


def launches(matrices: Sequence[Tensor], targets: Sequence[Target]) -> list[Callable[..., None]]:
    """Return the functions that refresh the targets, to be called in order.

    Each takes an optional `ticket`. They hold the matrices' addresses, and do not keep them alive.
    """
    groups: dict[Any, list[list[int]]] = defaultdict(list)
    for x, target in zip(matrices, targets, strict=True):
        addresses = [tensor.data_ptr() for tensor in (x, target.state, target.data, target.scale)]
        entry = [*addresses[:2], *x.stride(), *x.shape, *addresses[2:]]
        if target.row_format:
            kind: Any = _repack, layout_of(target.row_format, x.size(1))
        else:
            settings = target.read_as, target.rowwise, target.power_of_two, target.format
            kind = _requantize, _unit_stride(x), target.data.dtype, *settings
        groups[x.device, x.dtype, *kind].append(entry)
    return [
        functools.partial(_launch, *_tables(rows, key[0]), *key) for key, rows in groups.items()
    ]


def refresh_on_host(x: Tensor, target: Target) -> None:
    sample = torch.arange(SAMPLES, device=x.device)
    now = x[sample * x.size(0) // SAMPLES, sample * _SAMPLE_STEP % x.size(1)]
    bits = now.float().view(torch.int32)
    if target.state[SAMPLES] or not torch.equal(bits, target.state[:SAMPLES]):
        if target.row_format:
            data = pack_rows(x, target.row_format)
        else:
            data, scale = reference.quantize_matrix(
                x.to(target.read_as),
                target.data.dtype,
                target.rowwise,
                target.power_of_two,
                target.format,
            )
            target.scale.copy_(scale)
        target.data.copy_(data)
        target.state[:SAMPLES], target.state[SAMPLES:] = bits, 0


def _unit_stride(x: Tensor) -> int:
    for dim in (1, 0):
        others = x.data_ptr(), x.stride(1 - dim), *x.shape
        if x.stride(dim) == 1 and all(number % 16 == 0 for number in others):
            return dim
    return -1


def _tables(rows: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    table = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    stale = torch.empty(len(rows), dtype=torch.int32, device=device)
    return table.to(device, non_blocking=True), stale


def _launch(
    table: Tensor,
    stale: Tensor,
    device: torch.device,
    dtype: torch.dtype,
    refresh: Callable[..., None],
    *kind: Any,
    ticket: int = 0,
) -> None:
    count, fields = table.shape
    shared: dict[str, Any] = {"table_ptr": table, "stale_ptr": stale}
    shared |= {"WEIGHT": triton_type(dtype), "FIELDS": fields}
    with torch.cuda.device_of(table):
        kernels("weight_cache.requantize_kernels").fp8_check_weights[(count,)](
            **shared, ticket=ticket, SAMPLES=SAMPLES, SAMPLE_STEP=_SAMPLE_STEP
        )
        refresh((count, _PROGRAMS), devices.facts(device).cast_tiles[0], shared, *kind)


def _requantize(
    grid: tuple[int, int],
    tile: devices.Tile,
    shared: dict[str, Any],
    unit_stride: int,
    fp8_dtype: torch.dtype,
    read_as: torch.dtype,
    rowwise: bool,
    power_of_two: bool,
    format: Format,
) -> None:
    facts = devices.facts(shared["table_ptr"].device)
    held_as = facts.in_kernels(fp8_dtype)
    if block := format.block:
        tile = tile._replace(rows=max(tile.rows, block[0]), columns=reference.BLOCK)
    for step in ("blocks",) if block else ("rowwise",) if rowwise else ("amax", "tensorwise"):
        kernels("weight_cache.requantize_kernels").fp8_refresh_weights[grid](
            **shared,
            READ_AS=triton_type(read_as),
            FP8=triton_type(held_as),
            SAMPLES=SAMPLES,
            FP8_MAX=torch.finfo(fp8_dtype).max,
            POWER_OF_TWO=power_of_two,
            TRUNCATES=facts.truncates,
            E4M3_BYTES=held_as != fp8_dtype,
            STEP=step,
            BLOCK=block,
            SCALE=triton_type(format.scale_dtype),
            E8M0=format.scale == "e8m0",
            UNIT_STRIDE=unit_stride,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            num_warps=tile.warps,
        )


def _repack(
    grid: tuple[int, int], tile: devices.Tile, shared: dict[str, Any], layout: RowLayout
) -> None:
    columns = max(4, devices.next_power_of_two(layout.dim))
    kernels("weight_cache.requantize_kernels").fp8_refresh_tables[grid](
        **shared,
        CODEC=layout.codec,
        DIM=layout.dim,
        WIDTH=layout.width,
        SCALE_AT=layout.scale_at,
        ROWS=max(1, _TABLE_TILE // columns),
        COLUMNS=columns,
        num_warps=tile.warps,
    )
