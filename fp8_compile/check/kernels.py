"""What `check` runs: each kernel with each launch config of a card, beside its reference.

Called eagerly, the `fp8` ops are their references. Sizes are no multiple of any tile.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fp8_compile
from fp8_compile.compat.modules import tree_leaves
from fp8_compile.config import devices, row_formats
from fp8_compile.lowerings.matmul import blockwise, long_sums, small_batch
from fp8_compile.lowerings.weight_cache import requantize
from fp8_compile.ops import experts as expert_ops
from fp8_compile.ops import fused_quantize
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops import linear_reference as reference
from fp8_compile.ops.embedding import lookup as lookup_ops
from fp8_compile.ops.embedding import row_reference
from fp8_compile.ops.experts_reference import TILE

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
ROWS, BLOCKS, RUNS, MX = None, (128, 128), (1, 128), (1, 32)
# Of the largest result. Sums differ in their order, and the tensor cores drop low bits.
SUMS = 2**-6

# Whether only the weight is FP8, what a scale of it covers, and the result's type.
_FEW_TOKENS = {
    "few tokens by rows": (False, ROWS, BF16),
    "few tokens by blocks": (False, BLOCKS, BF16),
    "few tokens by MX blocks": (False, MX, BF16),
    "few tokens, weight-only": (True, ROWS, BF16),
    "few tokens, weight-only in float32": (True, BLOCKS, F32),
}


class Outcome(NamedTuple):
    got: Any
    expected: Callable[[], Any]
    # With none, every value must be equal.
    tolerance: float = 0

    def verify(self) -> None:
        pairs = zip(tree_leaves(self.got), tree_leaves(self.expected()), strict=True)
        for index, (got, expected) in enumerate(pairs):
            assert got.dtype == expected.dtype, f"Result {index} is {got.dtype}."
            got, expected = got.cpu().double(), expected.cpu().double()
            torch.testing.assert_close(
                got,
                expected,
                rtol=0,
                atol=self.tolerance and self.tolerance * expected.abs().max().item(),
                equal_nan=True,
                msg=lambda text, index=index: f"Result {index}: {text}",  # type: ignore[misc]
            )


Case = Callable[[torch.device], Iterator[Outcome]]


def cases(facts: devices.Device, thorough: bool = True) -> dict[str, Case]:
    """Those that a card has kernels for.

    Without `thorough`, each tile is launched with the types and scales that fill the most memory.
    """
    found: dict[str, Case] = {}
    formats = row_formats.FORMATS if thorough else row_formats.FORMATS[:1]
    if facts.native:
        lengths = (2048, 4096, 8192, 18944) if thorough else (18944,)
        found |= {
            "matmuls by tensor and by rows": matmuls,
            "long sums of one sign": long_sums_of_one_sign,
            "matmuls by blocks": partial(block_matmuls, BLOCKS),
            "matmuls by MX blocks": partial(block_matmuls, MX),
            "quantize along both sides": quantize_both_ways,
            "quantize by blocks": partial(quantize_blocks, thorough),
            "quantize in one read": partial(quantize_in_one_read, lengths, BF16),
            "quantize in Inductor's code": quantize_rows,
        }
        found["experts"] = partial(experts, ROWS, 256)
        for weight_only, name in ((False, "few tokens"), (True, "weight-only")):
            heights = [tile.m for tile in facts.tiles(weight_only) if tile.m < TILE]
            if thorough or not weight_only:
                heights = [*heights, *[TILE] * weight_only] if thorough else heights[-1:]
                found[f"experts, {name}"] = partial(few_row_experts, heights, weight_only)
        if thorough or facts.wgmma:
            found["matmuls by runs of 128"] = partial(block_matmuls, RUNS)
        if thorough:
            found["experts, precise sums"] = partial(experts, ROWS, 0)
            found["experts by blocks"] = partial(experts, RUNS, 0)
            found["quantize float32 in one read"] = partial(quantize_in_one_read, lengths, F32)
    if facts.runs_triton:
        for name, (weight_only, block, dtype) in _FEW_TOKENS.items():
            tiles = facts.tiles(weight_only)[0 if thorough or not block else -1 :]
            if facts.native or weight_only:
                found[name] = partial(few_tokens, tiles, weight_only, block, dtype)
        found["dequantize"] = dequantize
        found["refresh kept weights"] = refresh_weights
        for format in formats:
            found[f"nn.Embedding and bags, {format}"] = partial(look_ups, format)
        for format in (*formats, "fbgemm_fp8") if thorough else ("int4",):
            found[f"unpack and table-batched bags, {format}"] = partial(batched_bags, format)
    return found


def _compiled(function: Callable[..., Any], *args: Any, tolerance: float = 0) -> Outcome:
    torch.compiler.reset()
    options: dict[str, Any] = {"recipe": None}
    got = torch.compile(function, backend="fp8", dynamic=False, options=options)(*args)
    return Outcome(got, partial(function, *args), tolerance)


def _matrix(rows: int, columns: int, device: torch.device, dtype: torch.dtype = BF16) -> Tensor:
    """With rows of different sizes, so that a scale in the wrong place shows."""
    return (torch.randn(rows, columns) * 4 ** torch.rand(rows, 1)).to(device, dtype)


def _hard_matrix(rows: int, columns: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    x = _matrix(rows, columns, device, dtype)
    x[1], x[2, 2], x[3, -1] = 0, math.inf, math.nan
    x[4] *= 1e-15
    return x


def _operand(
    x: Tensor, block: Sequence[int] | None, name: str = "e4m3", rowwise: bool = True
) -> tuple[Tensor, Tensor]:
    dtype = devices.facts(x.device).dtype(name)
    return reference.quantize_matrix(x, dtype, rowwise, False, block)


def _factor(size: int, device: torch.device) -> Tensor:
    return (2 ** torch.randint(-9, 9, (size, 1)).float()).to(device)


def _job(op: str, value: int, device: torch.device, **fields: Any) -> fused_quantize.Job:
    return fused_quantize.Job(
        op, value, dtype=fused_quantize.type_name(devices.facts(device).e4m3), **fields
    )


# Two products of three matrices, as the gradients of a gate are. Its sigmoid is exactly a half.
_GATE = (
    fused_quantize.Step("mul", "float32", (0, 0.0)),
    fused_quantize.Step("exp", "float32", (3,)),
    fused_quantize.Step("add", "float32", (4, 1.0)),
    fused_quantize.Step("div", "bfloat16", (0, 5)),
    fused_quantize.Step("mul", "bfloat16", (6, 1)),
    fused_quantize.Step("mul", "bfloat16", (6, 2)),
)


def _programs(*calls: tuple[Sequence[Tensor], Sequence[Tensor], fused_quantize.Program]) -> Outcome:
    texts = [program.text() for *_, program in calls]

    def function(*tensors: Any) -> list[Any]:
        return [
            fused_quantize.fused(*pair, text) for pair, text in zip(tensors, texts, strict=True)
        ]

    return _compiled(function, *([list(inputs), list(amaxes)] for inputs, amaxes, _ in calls))


def _sources(device: torch.device) -> Iterator[tuple[list[Tensor], Any, tuple[int, ...]]]:
    """Inputs, steps and the values to quantize: of one matrix, and of several."""
    yield [_hard_matrix(272, 400, device, F32)], (), (0,)
    yield [_hard_matrix(272, 400, device, BF16) for _ in range(3)], _GATE, (7, 8)


def quantize_both_ways(device: torch.device) -> Iterator[Outcome]:
    calls: list[Any] = []
    for inputs, steps, values in _sources(device):
        # The factors of the plain and of the transposed copies, which are followed by the amaxes.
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
    # The first matrix again, from two parts.
    (whole,), amaxes, casting = calls[1]
    calls.append(
        ([x.contiguous() for x in whole.split(256, 1)], amaxes, casting._replace(joined=1))
    )
    # The transpose of a copy by rows: from the values and their scales, and from its bytes.
    data, scale = _operand(whole, ROWS)
    for x, given in ((whole, [scale]), (data, [])):
        job = _job("quantize_transposed", 0, device, transpose=True, amax=len(given) - 1)
        calls.append(([x], given, fused_quantize.Program((), [job])))
    yield _programs(*calls)


def quantize_blocks(thorough: bool, device: torch.device) -> Iterator[Outcome]:
    one, several = _sources(device)
    calls: list[Any] = []
    trials = [(one, BLOCKS), (several, RUNS), (one, MX)]
    if thorough:
        trials += [(several, BLOCKS), (one, RUNS), (several, MX)]
    for (inputs, steps, values), block in trials:
        jobs = [
            _job("quantize_blocks", value, device, block=block, transpose=way, factor=way - 1)
            for value in values
            for way in (False, True)
        ]
        calls.append((inputs, [_factor(272, device)], fused_quantize.Program(steps, jobs)))
    yield _programs(*calls)


def quantize_in_one_read(
    lengths: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Iterator[Outcome]:
    job = _job("quantize_rows", 0, device, power_of_two=True)
    calls: list[Any] = []
    for length, extent in [*((n, "columns") for n in lengths), (min(lengths), "")]:
        factors = [] if extent else [_factor(length, device)]
        program = fused_quantize.Program((), [job._replace(extent=extent, factor=len(factors) - 1)])
        calls.append(([_hard_matrix(21, length, device, dtype)], factors, program))
    yield _programs(*calls)


def quantize_rows(device: torch.device) -> Iterator[Outcome]:
    facts = devices.facts(device)

    def function(a: Tensor, b: Tensor) -> Any:
        return (
            linear_ops.quantize(a, *linear_ops.amax(a, ["rows"]), facts.e4m3, False, False),
            linear_ops.quantize(b, *linear_ops.amax(b, ["tensor"]), facts.e5m2, True, False),
        )

    yield _compiled(function, _hard_matrix(21, 4096, device, BF16), _matrix(21, 256, device))


def matmuls(device: torch.device) -> Iterator[Outcome]:
    """The vendor's twice, then ours. A wide epilogue, or one step, takes the most shared memory."""

    def function(rows: Any, tensors: Any, short: Any, bias: Tensor, residual: Tensor) -> Any:
        wide = linear_ops.scaled_mm(*rows, bias.float(), F32, True).double() + residual
        return (
            linear_ops.scaled_mm(*rows, bias, BF16, True),
            linear_ops.scaled_mm(*tensors, None, BF16, False),
            (wide, wide * 2),
            linear_ops.scaled_mm(*short, None, F32, False) + residual.float(),
        )

    x, weight = _matrix(272, 1040, device), _matrix(304, 1040, device)
    rows = *_operand(x, ROWS), *_operand(weight, ROWS)
    tensors = *_operand(x, None, "e5m2", False), *_operand(weight, None, rowwise=False)
    short = *_operand(x[:, :64], ROWS, "e5m2"), *_operand(weight[:, :64], ROWS)
    added = _matrix(1, 304, device)[0] * 50, _matrix(272, 304, device, torch.float64)
    yield _compiled(function, rows, tensors, short, *added, tolerance=SUMS)


def long_sums_of_one_sign(device: torch.device) -> Iterator[Outcome]:
    """The sums whose products have one sign are written again, and no others."""
    x, weight = _matrix(150, 4112, device), _matrix(80, 4112, device)
    x[5:140], weight[60:] = x[5:140].abs(), -weight[60:].abs()
    args = *_operand(x, ROWS), *_operand(weight, ROWS), 50 * _matrix(1, 80, device)[0]
    got, is_biased = x.new_zeros(150, 80), x.new_zeros(150, 80, dtype=torch.bool)
    is_biased[5:140, 60:] = True
    long_sums.correct(*args, got)
    yield Outcome(got, lambda: linear_ops.scaled_mm(*args, BF16, False) * is_biased, SUMS)


def block_matmuls(block: tuple[int, int], device: torch.device) -> Iterator[Outcome]:
    """A shape that the vendor may take, and one that it does not."""
    facts, trials = devices.facts(device), [(256, 384, 512, BF16), (272, 304, 400, BF16)]
    if facts.wgmma and block == BLOCKS:  # Only this result type takes the portable kernel there.
        trials.append((272, 304, 400, F32))
    for m, n, k, dtype in trials:
        left = linear_ops.quantize_blocks(
            _matrix(m, k, device), (1, block[1]), facts.e4m3, False, False
        )
        right = linear_ops.quantize_blocks(_matrix(n, k, device), block, facts.e4m3, False, False)
        args = *left, *right, 50 * _matrix(1, n, device, dtype)[0], dtype
        got = blockwise.block_mm(*args, block)
        yield Outcome(got, partial(linear_ops.scaled_mm, *args, False, block), SUMS)


def few_tokens(
    tiles: Sequence[devices.MatmulTile],
    weight_only: bool,
    block: tuple[int, int] | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Iterator[Outcome]:
    """Three projections that lie apart, which take the kernel's longest path."""
    weights = [_operand(_matrix(n, 1040, device), block) for n in (144, 80, 48)]
    rights = [data.view(devices.facts(device).in_kernels(data.dtype)) for data, _ in weights]
    biases = [50 * _matrix(1, 144, device, dtype)[0], None, None]
    for tile in tiles:
        x = _matrix(tile.m - 1, 1040, device, dtype)
        left = (x, None) if weight_only else _operand(x, block and (1, block[1]))
        args = *left, rights, [scale for _, scale in weights], biases, dtype, not block, block
        yield Outcome(
            small_batch.by_token_count(*args), partial(linear_ops.serving_mm, *args), SUMS
        )


def _routed(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, a stack of weights, and where each expert's tokens end."""
    ends = torch.tensor([300, 0, 5, 131], device=device).cumsum(0).int()
    return _matrix(436, 240, device), _matrix(4 * 272, 240, device).view(4, 272, 240), ends


def experts(
    block: Sequence[int] | None, fast_terms: int, device: torch.device
) -> Iterator[Outcome]:
    """The matmuls of training. One expert has more tokens than `fast_terms`."""
    settings, sums = (devices.facts(device).e4m3, True, False, block), (BF16, fast_terms, block)

    def function(x: Tensor, stack: Tensor, ends: Tensor) -> Any:
        tiles, starts = expert_ops.plan_groups(ends, len(x), TILE)
        left = expert_ops.quantize_groups(x, tiles, starts, None, *settings)
        right = expert_ops.quantize_groups(stack, None, None, None, *settings)
        # For the sum over tokens, one copy gives its rows' scales to the other.
        moved = (None, left[1][:1], None), (None, None, None if block else "transposed")
        a, b = (expert_ops.quantize_groups(x, tiles, starts, None, *settings, *y) for y in moved)
        return (
            expert_ops.grouped_mm(*left[:2], *right[:2], tiles, starts, TILE, *sums),
            expert_ops.grouped_sum_mm(*a[2:4], *b[2:4], starts, *sums),
            [] if block else right[4][: len(stack) * stack.size(2)],
        )

    yield _compiled(function, *_routed(device), tolerance=SUMS)


def few_row_experts(
    heights: Sequence[int], weight_only: bool, device: torch.device
) -> Iterator[Outcome]:
    x, stack, ends = _routed(device)
    (data, scale), (x_data, x_scale) = _operand(stack.flatten(0, 1), ROWS), _operand(x, ROWS)
    left = (x, None) if weight_only else (x_data, x_scale.view(1, -1))
    operands = *left, data.view(stack.shape), scale.view(1, -1)
    plans = [(*expert_ops.plan_groups(ends, len(x), height), height) for height in heights]

    def function(*operands: Any) -> list[Tensor]:
        return [expert_ops.grouped_mm(*operands, *plan, BF16, -1, None) for plan in plans]

    yield _compiled(function, *operands, tolerance=SUMS)


def dequantize(device: torch.device) -> Iterator[Outcome]:
    """Every byte, in Inductor's code, and in the kernel for a token count that is not known."""
    facts, every = devices.facts(device), torch.arange(256, dtype=torch.uint8, device=device)
    data = every.repeat(48, 2).view(facts.e4m3)
    scale = _matrix(48, 1, device, F32).abs()
    yield _compiled(lambda *args: linear_ops.dequantize_weight(*args, 512, None, BF16), data, scale)
    got = small_batch.dequantize(
        data.view(facts.in_kernels(data.dtype)), scale, data.to(BF16), None
    )
    yield Outcome(got, partial(linear_ops.dequantize_weight, data, scale, 512, None, BF16))


def refresh_weights(device: torch.device) -> Iterator[Outcome]:
    facts, x = devices.facts(device), _matrix(272, 400, device)
    kinds: list[Any] = [(True, ROWS)]
    if facts.native:
        kinds += [(False, None), (True, BLOCKS), (True, MX)]
    for rowwise, block in kinds:
        data, scale = _operand(x, block, rowwise=rowwise)
        expected = data, scale if rowwise else scale.expand(len(x), 1)
        got = [torch.zeros(part.shape, dtype=part.dtype, device=device) for part in expected]
        state = requantize.new_state(device)
        target = requantize.Target(got[0], got[1], state, BF16, rowwise, False, block, None)
        for launch in requantize.launches([x], [target]):
            launch()
        yield Outcome(got, partial(tuple, expected))


def _table(format: str, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """A table, its packed rows, and their values."""
    table = _matrix(50, 128, device)
    packed = fp8_compile.pack_rows(table, format)
    layout = row_formats.layout_for_width(format, "fused", packed.size(1), 128)
    return table, packed, row_reference.decode(packed, layout, F32)


def _bags(device: torch.device) -> tuple[Tensor, Tensor]:
    """Indices, and offsets with the last. Some bags are empty, and one is long."""
    offsets = torch.tensor([0, 3, 0, 1, 20, 0, 130, 7]).cumsum(0)
    return torch.randint(50, (int(offsets[-1]),)).to(device), offsets.to(device)


def _pooled(values: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    return F.embedding_bag(indices, values, offsets, mode="sum", include_last_offset=True)


def look_ups(format: str, device: torch.device) -> Iterator[Outcome]:
    (table, packed, values), (indices, offsets) = _table(format, device), _bags(device)
    got, state = torch.zeros_like(packed), requantize.new_state(device)
    target = requantize.Target(got, got, state, BF16, True, False, None, format)
    for launch in requantize.launches([table], [target]):
        launch()
    yield Outcome(got, partial(torch.clone, packed))
    yield _compiled(
        lambda *args: lookup_ops.embedding(*args, format, 128, F32), packed, indices, tolerance=1e-6
    )
    bag = lookup_ops.Bag(packed, indices, offsets, None, format, 128, 0, -1, True)
    pooled = lookup_ops.embedding_bags(*lookup_ops.as_arguments([bag]), [1], F32)
    yield Outcome(pooled, partial(_pooled, values, indices, offsets), 1e-5)


def batched_bags(format: str, device: torch.device) -> Iterator[Outcome]:
    (table, packed, values), (indices, offsets) = _table(format, device), _bags(device)
    got = fp8_compile.unpack_rows(packed, format, dim=128)
    yield Outcome(got, partial(torch.clone, values), 1e-6)
    if format in row_formats.FORMATS:
        specs = [("table", *table.shape, "fp8_rowwise" if format == "fp8" else format, "device")]
        module = fp8_compile.TableBatchedEmbedding(specs, device=device, output_dtype=F32)
        module.initialize_weights()
        rows = fp8_compile.pack_rows(table, format, layout="tbe")
        module.split_embedding_weights(False)[0][0][:, : rows.size(1)] = rows
        values = row_reference.decode(
            rows, row_formats.layout_for_width(format, "tbe", rows.size(1), 128), F32
        )
        yield Outcome(module(indices, offsets), partial(_pooled, values, indices, offsets), 1e-5)
