"""The cases for the kernels of stacked experts."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8_compile.check.cases.common import (
    BF16,
    BLOCKS,
    ROWS,
    RUNS,
    SUMS,
    Case,
    Outcome,
    compiled,
    quantized,
    random_matrix,
)
from fp8_compile.config import devices
from fp8_compile.config.weight_format import Format
from fp8_compile.ops import experts as expert_ops
from fp8_compile.ops.experts_producer import Producer
from fp8_compile.ops.experts_reference import TILE
from fp8_compile.ops.fused_quantize import Step


def cases(facts: devices.Device, thorough: bool) -> Iterator[tuple[str, Case]]:
    if not facts.native:
        return
    yield "experts", partial(training, ROWS, 256)
    yield "experts, routing", routing
    few, weight_only = ([x.m for x in facts.tiles(flag) if x.m < TILE] for flag in (False, True))
    yield "experts, few tokens", partial(few_rows, few if thorough else few[-1:], ROWS, False)
    if thorough:
        yield "experts, weight-only", partial(few_rows, [*weight_only, TILE], ROWS, True)
        yield "experts, precise sums", partial(training, ROWS, 0)
        yield "experts by blocks", partial(training, RUNS, 0)
        yield "experts by square blocks", square_blocks
        yield "experts by blocks, few tokens", partial(few_rows, few, RUNS, False)


def _routed_tokens(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, a stack of weights, and the row at which each expert's tokens end."""
    ends = torch.tensor([300, 0, 5, 131], device=device).cumsum(0).int()
    return (
        random_matrix(436, 240, device),
        random_matrix(4 * 272, 240, device).view(4, 272, 240),
        ends,
    )


def training(format: Format, fast_k: int, device: torch.device) -> Iterator[Outcome]:
    """The matmuls of training. One expert has more tokens than `fast_k`."""
    block = format.block
    settings, sums = (devices.facts(device).e4m3, True, False, block), (BF16, fast_k, block)

    def function(x: Tensor, stack: Tensor, ends: Tensor) -> Any:
        tiles, starts = expert_ops.plan_groups(ends, len(x), TILE)
        left = expert_ops.quantize_groups(x, tiles, starts, None, *settings)
        right = expert_ops.quantize_groups(stack, None, None, None, *settings)
        # For the sum over tokens, one operand's row scales are moved into the other operand.
        moved = (None, left[1][:1], None), (None, None, None if block else "transposed")
        a, b = (expert_ops.quantize_groups(x, tiles, starts, None, *settings, *y) for y in moved)
        return (
            expert_ops.grouped_mm(*left[:2], *right[:2], tiles, starts, TILE, *sums),
            expert_ops.grouped_sum_mm(*a[2:4], *b[2:4], starts, *sums),
            [] if block else right[4][: len(stack) * stack.size(2)],
        )

    yield compiled(function, *_routed_tokens(device), tolerance=SUMS)


def square_blocks(device: torch.device) -> Iterator[Outcome]:
    """The weights of published experts, by a plan that leaves the last rows out, and as a stack."""
    x, stack, ends = _routed_tokens(device)
    settings, sums = (devices.facts(device).e4m3, True, False), (TILE, BF16, 0, BLOCKS.block)

    def function(x: Tensor, stack: Tensor, ends: Tensor) -> Iterator[Tensor]:
        right = expert_ops.quantize_groups(stack, None, None, None, *settings, BLOCKS.block)
        plan = expert_ops.plan_groups(ends.clamp_max(len(x) - 3), len(x), TILE)
        for rows, own in ((x, plan), (x.unflatten(0, (len(stack), -1)), (None, None))):
            left = expert_ops.quantize_groups(rows, *own, None, *settings, RUNS.block)
            yield expert_ops.grouped_mm(*left[:2], *right[:2], *own, *sums)

    yield compiled(lambda *args: list(function(*args)), x, stack, ends, tolerance=SUMS)


def routing(device: torch.device) -> Iterator[Outcome]:
    """The kernels that gather rows and work out a matrix as they read it."""
    x, _, ends = _routed_tokens(device)
    picks, gates = torch.randint(len(x), (len(x),)).to(device), random_matrix(len(x), 1, device)
    steps = [Step("mul", "bfloat16", [0, 1]), Step("relu", "bfloat16", [2])]
    whole, halves = (Producer([0, -1], steps, parts).text() for parts in ([2], [2, 3]))
    settings = devices.facts(device).e4m3, True, False, None
    data, _ = quantized(x, ROWS)

    def copies(x: Tensor, gates: Tensor, picks: Tensor, data: Tensor, ends: Tensor) -> Any:
        plan = expert_ops.plan_groups(ends, len(x), TILE)
        given = [x, gates], [picks]
        by_rows = expert_ops.quantize_produced(
            *given, whole, 0, *plan, None, *settings, None, None, "transposed"
        )
        both = expert_ops.quantize_produced(
            *given, halves, 0, *plan, None, *settings, None, by_rows[1]
        )
        blocks = expert_ops.quantize_produced(
            *given, whole, 1, None, None, None, *settings[:3], RUNS.block
        )
        gathered = expert_ops.gather_groups(data, picks - 1, *plan, x.size(1))
        return by_rows[:3], both[:3], blocks[:2], gathered

    def sums(x: Tensor, gates: Tensor, picks: Tensor) -> Any:
        given = [x, gates], [picks], whole
        return expert_ops.sum_runs(*given, 4, BF16), expert_ops.sum_columns(*given, BF16)

    yield compiled(copies, x, gates, picks, data, ends)
    yield compiled(sums, x, gates, picks, tolerance=SUMS)


def few_rows(
    heights: Sequence[int], format: Format, weight_only: bool, device: torch.device
) -> Iterator[Outcome]:
    x, stack, ends = _routed_tokens(device)
    (data, scale), (x_data, x_scale) = quantized(stack.flatten(0, 1), format), quantized(x, format)
    left = (x, None) if weight_only else (x_data, x_scale.T.contiguous())
    operands = *left, data.view(stack.shape), scale.T.contiguous()
    plans = [(*expert_ops.plan_groups(ends, len(x), height), height) for height in heights]
    sums = BF16, 0 if format.block else -1, format.block

    def function(*operands: Any) -> list[Tensor]:
        return [expert_ops.grouped_mm(*operands, *plan, *sums) for plan in plans]

    yield compiled(function, *operands, tolerance=SUMS)
