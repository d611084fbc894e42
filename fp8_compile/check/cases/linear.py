"""The cases for the kernels of linears: quantize, matmul, and the weight cache's refresh."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8_compile.check.cases.common import (
    BF16,
    BLOCKS,
    F32,
    MX,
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
from fp8_compile.lowerings.matmul import blockwise, long_sums, small_batch
from fp8_compile.lowerings.weight_cache import requantize
from fp8_compile.ops import fused_quantize
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops.library import launchers

# For each case: whether only the weight is FP8, its format, and the output's dtype.
_FEW_TOKENS = {
    "few tokens by rows": (False, ROWS, BF16),
    "few tokens by blocks": (False, BLOCKS, BF16),
    "few tokens by MX blocks": (False, MX, BF16),
    "few tokens, weight-only": (True, ROWS, BF16),
    "few tokens, weight-only in float32": (True, BLOCKS, F32),
}


def cases(facts: devices.Device, thorough: bool) -> Iterator[tuple[str, Case]]:
    if facts.native:
        lengths = (2048, 4096, 8192, 18944) if thorough else (18944,)
        yield "matmuls by tensor and by rows", matmuls
        yield "long sums of one sign", long_sums_of_one_sign
        yield "matmuls by blocks", partial(block_matmuls, BLOCKS)
        yield "matmuls by MX blocks", partial(block_matmuls, MX)
        yield "quantize along both sides", quantize_both_ways
        yield "quantize by blocks", partial(quantize_blocks, thorough)
        yield "quantize in one read", partial(quantize_in_one_read, lengths, BF16)
        yield "quantize in Inductor's code", quantize_rows
        yield "eager linears", eager_linears
        if thorough or facts.wgmma:
            yield "matmuls by runs of 128", partial(block_matmuls, RUNS)
        if thorough:
            yield "quantize float32 in one read", partial(quantize_in_one_read, lengths, F32)
    if facts.runs_triton:
        for name, (weight_only, format, dtype) in _FEW_TOKENS.items():
            tiles = facts.tiles(weight_only)[0 if thorough or not format.block else -1 :]
            if facts.native or weight_only:
                yield name, partial(few_tokens, tiles, weight_only, format, dtype)
                case = partial(narrow_and_wide, thorough, weight_only, format, dtype)
                if thorough or not (weight_only or format.block):
                    yield f"{name}, narrow and wide", case
        yield "dequantize", dequantize
        yield "refresh kept weights", refresh_weights


def _edge_cases(rows: int, columns: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    x = random_matrix(rows, columns, device, dtype)
    x[1], x[2, 2], x[3, -1] = 0, math.inf, math.nan
    x[4] *= 1e-15
    return x


def _factor(size: int, device: torch.device) -> Tensor:
    return (2 ** torch.randint(-9, 9, (size, 1)).float()).to(device)


def _job(op: str, value: int, device: torch.device, **fields: Any) -> fused_quantize.Job:
    return fused_quantize.Job(
        op, value, dtype=fused_quantize.type_name(devices.facts(device).e4m3), **fields
    )


# These steps make two results from three matrices, as a gate's backward does. Their sigmoid is
# exactly 0.5, so that every device rounds alike.
_GATE = (
    fused_quantize.Step("mul", "float32", (0, 0.0)),
    fused_quantize.Step("exp", "float32", (3,)),
    fused_quantize.Step("add", "float32", (4, 1.0)),
    fused_quantize.Step("div", "bfloat16", (0, 5)),
    fused_quantize.Step("mul", "bfloat16", (6, 1)),
    fused_quantize.Step("mul", "bfloat16", (6, 2)),
)


def _run_programs(
    *calls: tuple[Sequence[Tensor], Sequence[Tensor], fused_quantize.Program],
) -> Outcome:
    texts = [program.text() for *_, program in calls]

    def function(*tensors: Any) -> list[Any]:
        return [
            fused_quantize.fused(*pair, text) for pair, text in zip(tensors, texts, strict=True)
        ]

    return compiled(function, *([list(inputs), list(amaxes)] for inputs, amaxes, _ in calls))


def _inputs_and_steps(device: torch.device) -> Iterator[tuple[list[Tensor], Any, tuple[int, ...]]]:
    """Two programs' inputs, steps and values to quantize: one of a plain matrix, one of a gate."""
    yield [_edge_cases(272, 400, device, F32)], (), (0,)
    yield [_edge_cases(272, 400, device, BF16) for _ in range(3)], _GATE, (7, 8)


def quantize_both_ways(device: torch.device) -> Iterator[Outcome]:
    calls: list[Any] = []
    for inputs, steps, values in _inputs_and_steps(device):
        # A program's vectors are the factors of the plain and transposed copies, then the amaxes.
        factors = [_factor(size, device) for size in (400, 272)]
        sides = [(value, way) for value in values for way in (0, 1)]
        extents = "rows", "columns"
        jobs = [fused_quantize.Job("amax", value, extents[way], factor=way) for value, way in sides]
        find, rounds = fused_quantize.Program(steps, jobs), {"power_of_two": True}
        casts = [
            _job("quantize", value, device, **rounds, transpose=bool(way), amax=at, factor=way)
            for at, (value, way) in enumerate(sides, 2)
        ]
        vectors = [*factors, *fused_quantize.fused(inputs, factors, find.text())]
        calls += [(inputs, factors, find), (inputs, vectors, fused_quantize.Program(steps, casts))]
    # Quantize the first matrix again, as the concatenation of two inputs.
    (whole,), amaxes, casting = calls[1]
    calls.append(
        ([x.contiguous() for x in whole.split(256, 1)], amaxes, casting._replace(joined=1))
    )
    # Transpose a rowwise copy, once from the float values and their scales and once from its bytes.
    data, scale = quantized(whole, ROWS)
    for x, given in ((whole, [scale]), (data, [])):
        job = _job("quantize_transposed", 0, device, transpose=True, amax=len(given) - 1)
        calls.append(([x], given, fused_quantize.Program((), [job])))
    yield _run_programs(*calls)


def quantize_blocks(thorough: bool, device: torch.device) -> Iterator[Outcome]:
    one, several = _inputs_and_steps(device)
    calls: list[Any] = []
    trials = [(one, BLOCKS), (several, RUNS), (one, MX)]
    if thorough:
        trials += [(several, BLOCKS), (one, RUNS), (several, MX)]
    for (inputs, steps, values), format in trials:
        jobs = [
            _job(
                "quantize_blocks", value, device, format=format.text, transpose=way, factor=way - 1
            )
            for value in values
            for way in (False, True)
        ]
        calls.append((inputs, [_factor(272, device)], fused_quantize.Program(steps, jobs)))
    yield _run_programs(*calls)


def quantize_in_one_read(
    lengths: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Iterator[Outcome]:
    job = _job("quantize_rows", 0, device, power_of_two=True)
    calls: list[Any] = []
    for length, extent in [*((n, "columns") for n in lengths), (min(lengths), "")]:
        factors = [] if extent else [_factor(length, device)]
        program = fused_quantize.Program((), [job._replace(extent=extent, factor=len(factors) - 1)])
        calls.append(([_edge_cases(21, length, device, dtype)], factors, program))
    yield _run_programs(*calls)


def quantize_rows(device: torch.device) -> Iterator[Outcome]:
    facts = devices.facts(device)

    def function(a: Tensor, b: Tensor) -> Any:
        return (
            linear_ops.quantize(a, *linear_ops.amax(a, ["rows"]), facts.e4m3, False, False),
            linear_ops.quantize(b, *linear_ops.amax(b, ["tensor"]), facts.e5m2, True, False),
        )

    yield compiled(function, _edge_cases(21, 4096, device, BF16), random_matrix(21, 256, device))


def eager_linears(device: torch.device) -> Iterator[Outcome]:
    """They have enough tokens for their inputs to be quantized."""
    x, weight = random_matrix(130, 200, device), random_matrix(48, 200, device)
    for format in (ROWS, BLOCKS):
        right, left = quantized(weight, format), quantized(x, format.by_single_rows())
        expected = partial(linear_ops.scaled_mm, *left, *right, None, BF16, None, format.text)
        linear = launchers.plan_linear(x, *right, None, format, False)
        yield Outcome(linear(x, *right, None), expected, SUMS)


def matmuls(device: torch.device) -> Iterator[Outcome]:
    """Two matmuls for the vendor, then ours with a wide epilogue and with a single step along K.

    Those last two take the most shared memory.
    """

    def function(rows: Any, tensors: Any, short: Any, bias: Tensor, residual: Tensor) -> Any:
        wide = linear_ops.scaled_mm(*rows, bias.float(), F32, True).double() + residual
        return (
            linear_ops.scaled_mm(*rows, bias, BF16, True),
            linear_ops.scaled_mm(*tensors, None, BF16, False),
            (wide, wide * 2),
            linear_ops.scaled_mm(*short, None, F32, False) + residual.float(),
        )

    x, weight = random_matrix(272, 1040, device), random_matrix(304, 1040, device)
    rows = *quantized(x, ROWS), *quantized(weight, ROWS)
    tensors = *quantized(x, ROWS, "e5m2", False), *quantized(weight, ROWS, rowwise=False)
    short = *quantized(x[:, :64], ROWS, "e5m2"), *quantized(weight[:, :64], ROWS)
    added = random_matrix(1, 304, device)[0] * 50, random_matrix(272, 304, device, torch.float64)
    yield compiled(function, rows, tensors, short, *added, tolerance=SUMS)


def long_sums_of_one_sign(device: torch.device) -> Iterator[Outcome]:
    """The kernel must recompute the outputs whose products all have one sign, and no others."""
    x, weight = random_matrix(150, 4112, device), random_matrix(80, 4112, device)
    x[5:140], weight[60:] = x[5:140].abs(), -weight[60:].abs()
    args = *quantized(x, ROWS), *quantized(weight, ROWS), 50 * random_matrix(1, 80, device)[0]
    got, is_biased = x.new_zeros(150, 80), x.new_zeros(150, 80, dtype=torch.bool)
    is_biased[5:140, 60:] = True
    long_sums.correct(*args, got)
    yield Outcome(got, lambda: linear_ops.scaled_mm(*args, BF16, False) * is_biased, SUMS)


def block_matmuls(format: Format, device: torch.device) -> Iterator[Outcome]:
    """Blockwise matmuls in a shape that the vendor's kernel may take, and in one that it cannot."""
    facts, trials = devices.facts(device), [(256, 384, 512, BF16), (272, 304, 400, BF16)]
    if facts.wgmma and format == BLOCKS:  # Only this result type takes the portable kernel there.
        trials.append((272, 304, 400, F32))
    for m, n, k, dtype in trials:
        left = linear_ops.quantize_blocks(
            random_matrix(m, k, device), format.by_single_rows().text, facts.e4m3, False, False
        )
        right = linear_ops.quantize_blocks(
            random_matrix(n, k, device), format.text, facts.e4m3, False, False
        )
        args = *left, *right, 50 * random_matrix(1, n, device, dtype)[0], dtype
        got = blockwise.block_mm(*args, format.text)
        yield Outcome(got, partial(linear_ops.scaled_mm, *args, False, format.text), SUMS)


def few_tokens(
    tiles: Sequence[devices.MatmulTile],
    weight_only: bool,
    format: Format,
    dtype: torch.dtype,
    device: torch.device,
) -> Iterator[Outcome]:
    """Three projections in separate buffers, which take the longest path through the kernel."""
    weights = [quantized(random_matrix(n, 1040, device), format) for n in (144, 80, 48)]
    rights = [data.view(devices.facts(device).in_kernels(data.dtype)) for data, _ in weights]
    scales = [scale for _, scale in weights]
    biases = [50 * random_matrix(1, 144, device, dtype)[0], None, None]
    for tile in tiles:
        x = random_matrix(tile.m - 1, 1040, device, dtype)
        left = (x, None) if weight_only else quantized(x, format.by_single_rows())
        args = *left, rights, scales, biases, dtype, not format.block, format.text
        yield Outcome(
            small_batch.by_token_count(*args), partial(linear_ops.serving_mm, *args), SUMS
        )


def narrow_and_wide(
    thorough: bool, weight_only: bool, format: Format, dtype: torch.dtype, device: torch.device
) -> Iterator[Outcome]:
    """A compiled call cuts the long K of a narrow weight. A wide one crowds the processors."""
    facts, processors = devices.facts(device), devices.processor_count(device)
    for tile in facts.tiles(weight_only)[0 if thorough and not format.block else -1 :]:
        for n, k in ((16, 8192), (tile.n * processors + 16, 1040)):
            data, scale = quantized(random_matrix(n, k, device), format)
            x = random_matrix(tile.m - 1, k, device, dtype)
            left = (x, None) if weight_only else quantized(x, format.by_single_rows())
            weight = [data.view(facts.in_kernels(data.dtype))], [scale]
            bias = 50 * random_matrix(1, n, device, dtype)[0]
            args = *left, *weight, [bias], dtype, None, format.text
            yield compiled(lambda *args: linear_ops.serving_mm(*args), *args, tolerance=SUMS)


def dequantize(device: torch.device) -> Iterator[Outcome]:
    """Dequantize all 256 bytes, in Inductor's code and in the kernel for a dynamic token count."""
    facts, every = devices.facts(device), torch.arange(256, dtype=torch.uint8, device=device)
    data = every.repeat(48, 2).view(facts.e4m3)
    scale = random_matrix(48, 1, device, F32).abs()
    yield compiled(lambda *args: linear_ops.dequantize_weight(*args, 512, None, BF16), data, scale)
    got = small_batch.dequantize(
        data.view(facts.in_kernels(data.dtype)), scale, data.to(BF16), None
    )
    yield Outcome(got, partial(linear_ops.dequantize_weight, data, scale, 512, None, BF16))


def refresh_weights(device: torch.device) -> Iterator[Outcome]:
    facts, x = devices.facts(device), random_matrix(272, 400, device)
    kinds: list[Any] = [(True, ROWS)]
    if facts.native:
        kinds += [(False, ROWS), (True, BLOCKS), (True, MX)]
    for rowwise, format in kinds:
        data, scale = quantized(x, format, rowwise=rowwise)
        expected = data, scale if rowwise else scale.expand(len(x), 1)
        got = [torch.zeros(part.shape, dtype=part.dtype, device=device) for part in expected]
        state = requantize.new_state(device)
        target = requantize.Target(got[0], got[1], state, BF16, rowwise, False, format)
        for launch in requantize.launches([x], [target]):
            launch()
        yield Outcome(got, partial(tuple, expected))
