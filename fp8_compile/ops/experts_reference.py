"""The arithmetic of the ops for experts in plain torch. The CPU runs it, and the kernels match it.

A *group* is one expert's matrix: an element of a stack `[groups, rows, columns]`, or a run of a
matrix's rows that a plan describes. Each is quantized alone, as in `linear_reference`.

A plan cuts every run into tiles of rows. `tiles[i]` is (group, first row, end row), and `starts[g]`
is a group's (first tile, first row), with one more entry for where the last group ends.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.config.weight_format import Format
from fp8_compile.ops import linear_reference as reference
from fp8_compile.ops.experts_producer import Producer

# The rows in a tile of a plan for quantizing. Each tile is one matrix of a transposed copy.
TILE = 128


def most_tiles(groups: Any, rows: Any, height: int) -> Any:
    """The length of `tiles`, which must suffice however the rows are split into groups."""
    return torch.sym_max(1, torch.sym_min(rows, (rows + groups * (height - 1)) // height))


def grouped_matmul(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """`F.grouped_mm` of a matrix with a stack or with a matrix, for any dtype."""
    runs = [slice(*run) for run in pairwise([0, *ends.tolist()])]
    with torch.autocast(left.device.type, enabled=False):
        if right.dim() == 2:
            return torch.stack([left[:, run] @ right[run] for run in runs])
        product = left.new_zeros(left.size(0), right.size(2))
        for run, matrix in zip(runs, right, strict=True):
            product[run] = left[run] @ matrix
    return product


def plan_groups(ends: Tensor, rows: int, height: int) -> tuple[Tensor, Tensor]:
    """`tiles` and `starts` for groups that end at these rows. Later rows belong to none."""
    tiles: list[tuple[int, int, int]] = []
    starts = [(0, 0)]
    for group, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if not start <= end <= rows:
            raise ValueError(
                f"Group {group} of a grouped matmul runs from row {start} to {end} of {rows}. "
                "Give as offsets the running sum of the groups' sizes."
            )
        tiles += [(group, row, min(row + height, end)) for row in range(start, end, height)]
        starts.append((len(tiles), end))
    tiles += [(0, 0, 0)] * (most_tiles(len(ends), rows, height) - len(tiles))
    return ends.new_tensor(tiles, dtype=torch.int32), ends.new_tensor(starts, dtype=torch.int32)


def empty_copies(
    x: Tensor,
    tiles: Tensor | None,
    starts: Tensor | None,
    dtype: torch.dtype,
    tensorwise: bool,
    block: Sequence[int] | None,
    **_: Any,
) -> tuple[Tensor, ...]:
    """The results of `quantize_groups`, not yet filled in."""

    def steps(k: Any) -> Any:
        return (k + block[1] - 1) // block[1] if block else 1

    *stack, height, columns = x.shape
    groups = x.size(0) if starts is None else starts.size(0) - 1
    rows = height * groups if stack else height
    if tiles is None:
        transposed = [groups, columns, reference.padded(height)], [steps(height), groups * columns]
    else:
        n_tiles = tiles.size(0)
        transposed = [n_tiles, columns, TILE], [steps(n_tiles * TILE) if block else groups, columns]
    amax = 0 if block else groups if tensorwise else groups * columns + rows
    plain = [*stack, height, reference.padded(columns)], [steps(columns), rows]
    shapes = *plain, *transposed, [amax]
    dtypes = (dtype, torch.float32, dtype, torch.float32, torch.float32)
    return tuple(x.new_empty(size, dtype=kind) for size, kind in zip(shapes, dtypes, strict=True))


def quantize_groups(
    x: Tensor,
    tiles: Tensor | None,
    starts: Tensor | None,
    amax: Tensor | None,
    dtype: torch.dtype,
    power_of_two: bool,
    tensorwise: bool,
    block: Sequence[int] | None,
    plain_factor: Tensor | None = None,
    transposed_factor: Tensor | None = None,
    unscaled: str | None = None,
) -> tuple[Tensor, ...]:
    """`data` and `scale` of each group, the same of its transpose, and the amax behind them.

    Every row of a copy has its scales, as `[blocks along K, rows]`. With a plan, the transposed
    copy holds the transpose of each tile, padded with zeros. The amax is each group's, or each
    group's columns' and then each row's. A call for a later copy may pass it back in.

    A copy's factor is as for a linear: `[1, groups * columns]` for the plain one, and `[1, rows]`
    for the transposed one. The copy that is `unscaled`, "plain" or "transposed", has the other's
    bytes and scales of one, as in `reference.quantize_transposed`. Its amax is not defined.
    """
    if starts is None:
        groups, bounds = list(x), [(0, group * x.size(1)) for group in range(len(x) + 1)]
    else:
        bounds = starts.tolist()
        groups = [x[start:end] for (_, start), (_, end) in pairwise(bounds)]
    results, columns = empty_copies(x, tiles, starts, dtype, tensorwise, block), x.size(-1)
    data, scale, data_t, scale_t, found = (result.zero_() for result in results)
    if amax is not None:
        found.copy_(amax)
    for index, (group, (tile, row)) in enumerate(zip(groups, bounds, strict=False)):
        rows, own = slice(row, row + len(group)), slice(index * columns, (index + 1) * columns)
        matrices = [
            y if factor is None else y.float() * factor[:, ks]
            for y, factor, ks in ((group, plain_factor, own), (group.T, transposed_factor, rows))
        ]
        if block:
            # Experts have float32 scales with every block, and each row holds its block's scale.
            settings = Format(block=(block[0], block[1])).text, dtype, power_of_two, False
            pairs = (reference.quantize_blocks(y, *settings) for y in matrices)
            copies = [(y, scales.repeat_interleave(block[0], 0)[: len(y)]) for y, scales in pairs]
        else:
            row_amax, column_amax = found[len(groups) * columns :][rows], found[own]
            if tensorwise:
                row_amax = column_amax = found[index : index + 1]
            if amax is None:
                over = ["tensor" if tensorwise else "rows"]
                row_amax[:], column_amax[:] = (
                    reference.amax(y, over)[0].flatten() for y in matrices
                )
            copies = [
                reference.quantize(y, known.view(-1, 1), dtype, power_of_two, False)
                for y, known in zip(matrices, (row_amax, column_amax), strict=True)
            ]
            if unscaled:
                side = unscaled == "transposed"
                given = matrices[not side], copies[not side][1]
                copies[side] = reference.quantize_transposed(*given, dtype, power_of_two)
        (plain, plain_scale), (turned, turned_scale) = copies
        data.flatten(0, -2)[rows], scale[:, rows] = plain, plain_scale.T
        if starts is None:
            data_t[index], scale_t[:, own] = turned, turned_scale.T
        else:
            step = tile * TILE // block[1] if block else index
            _put_tiles(data_t[tile:], turned)
            scale_t[step : step + turned_scale.size(1)] = turned_scale.T
    return results


def _put_tiles(tiles: Tensor, transposed: Tensor) -> None:
    for tile, piece in zip(tiles, transposed.split(TILE, 1), strict=False):
        tile[:, : piece.size(1)] = piece


def gather_groups(
    data: Tensor, picks: Tensor, tiles: Tensor, starts: Tensor, columns: int
) -> tuple[Tensor, Tensor]:
    """The plain and the transposed copy of `data[picks]`. A pick of -1 gives a row of zeros.

    Rows that have their own scales can be quantized before they are gathered, and so only once.
    """
    rows = F.pad(data.view(torch.uint8), (0, 0, 0, 1))[picks]
    rows[int(starts[-1, 1]) :] = 0
    transposed = rows.new_zeros(len(tiles), columns, TILE)
    for (tile, start), (_, end) in pairwise(starts.tolist()):
        _put_tiles(transposed[tile:], rows[start:end, :columns].T)
    return rows.view(data.dtype), transposed.view(data.dtype)


def quantize_produced(
    inputs: Sequence[Tensor], picks: Sequence[Tensor], producer: str, groups: int, *rest: Any
) -> tuple[Tensor, ...]:
    """`quantize_groups` of a produced matrix. With `groups`, it is a stack of so many."""
    x = Producer.parse(producer).matrix(inputs, picks)
    return quantize_groups(x.view(groups, len(x) // groups, x.size(1)) if groups else x, *rest)


def sum_runs(
    inputs: Sequence[Tensor], picks: Sequence[Tensor], producer: str, run: int, dtype: torch.dtype
) -> Tensor:
    """The sum of each `run` rows of a produced matrix, such as one token's from its experts."""
    x = Producer.parse(producer).matrix(inputs, picks)
    return x.view(len(x) // run, run, x.size(1)).sum(1).to(dtype)


def sum_columns(
    inputs: Sequence[Tensor], picks: Sequence[Tensor], producer: str, dtype: torch.dtype
) -> Tensor:
    """The sum of each row of a produced matrix, such as the gradient of a routing weight."""
    return Producer.parse(producer).matrix(inputs, picks).sum(1).to(dtype)


def quantize_stack(
    weight: Tensor, size: Sequence[int], stride: Sequence[int], offset: int, *arithmetic: Any
) -> tuple[Tensor, Tensor]:
    """`reference.quantize_weight` of each matrix of a stack, one below another."""
    copies = [
        reference.quantize_weight(weight, size[1:], stride[1:], offset + i * stride[0], *arithmetic)
        for i in range(size[0])
    ]
    scales = [scale.expand(size[1], 1) for _, scale in copies]
    return torch.cat([data for data, _ in copies]), torch.cat(scales)


def grouped_mm(
    left: Tensor,
    left_scale: Tensor | None,
    right: Tensor,
    right_scale: Tensor | None,
    tiles: Tensor | None,
    starts: Tensor | None,
    height: int,
    dtype: torch.dtype,
    fast_k: int,
    blocks: Sequence[int] | None,
) -> Tensor:
    """Each group of `left` times the transpose of its matrix in the stack `right`.

    With `tiles` and no `starts`, `tiles` is the group of each row. A row of no group gives zeros.
    `blocks` gives the rows and columns of `right` that one of its scales covers. With no
    `right_scale`, its scales are one.
    """
    rows, n = left.flatten(0, -2), right.size(1)
    if right_scale is None:
        right_scale = right.new_ones(1, len(right) * n, dtype=torch.float32)
    if tiles is None:
        runs = [(g, g * left.size(1), (g + 1) * left.size(1)) for g in range(len(left))]
    elif starts is None:
        runs = [(group, row, row + 1) for row, group in enumerate(tiles.tolist())]
    else:
        runs = [(g, *run) for g, run in enumerate(pairwise(starts[:, 1].tolist()))]
    product = left.new_zeros(len(rows), n, dtype=dtype)
    for group, start, end in runs:
        scale = None if left_scale is None else left_scale[:, start:end]
        own = right_scale[:, group * n : (group + 1) * n]
        product[start:end] = _product(rows[start:end], scale, right[group], own, blocks)
    return product.view(*left.shape[:-1], n)


def grouped_sum_mm(
    left: Tensor,
    left_scale: Tensor,
    right: Tensor,
    right_scale: Tensor | None,
    starts: Tensor,
    dtype: torch.dtype,
    fast_k: int,
    blocks: Sequence[int] | None,
) -> Tensor:
    """For each group of two transposed copies, `left @ right.T`. An empty group gives zeros."""
    if right_scale is None:
        right_scale = left_scale.new_ones(len(starts) - 1, right.size(1))
    product = left.new_zeros(len(starts) - 1, left.size(1), right.size(1), dtype=dtype)
    for group, (start, end) in enumerate(pairwise(starts[:, 0].tolist())):
        if start < end:
            each = TILE // blocks[1] if blocks else 0
            steps = slice(start * each, end * each) if blocks else [group]
            a, b = (x[start:end].transpose(0, 1).flatten(1) for x in (left, right))
            product[group] = _product(a, left_scale[steps], b, right_scale[steps], blocks)
    return product


def _product(
    left: Tensor,
    left_scale: Tensor | None,
    right: Tensor,
    right_scale: Tensor,
    blocks: Sequence[int] | None,
) -> Tensor:
    total = left.new_zeros(len(left), len(right), dtype=torch.float32)
    for step, scale in enumerate(right_scale):
        ks = slice(step * blocks[1], (step + 1) * blocks[1]) if blocks else slice(None)
        own = None if left_scale is None else left_scale[step, :, None]
        a, b = left[:, ks], right[:, ks]
        total += reference.scaled_mm(a, own, b, scale[:, None], None, torch.float32, False)
    return total
