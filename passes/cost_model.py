"""How long matmuls by a weight are expected to take, in microseconds, in FP8 and without it."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from fp8_compile.config.devices import Device, fits_one_read
from fp8_compile.config.options import Options
from fp8_compile.config.recipes import SHORT_K, Matmul, Operand, block_of, fast_k
from fp8_compile.config.weight_format import format_of
from fp8_compile.ops.attention.reference import WIDTHS
from fp8_compile.ops.experts_reference import TILE
from fp8_compile.passes.family import Choice
from fp8_compile.passes.graph.candidates import WeightMatmul

# Ends the reason of each op that stays in high precision only because `cache_weights="auto"` would
# quantize its weight or its table in every call.
QUANTIZE_FIRST = (
    "It would gain if its weight were quantized ahead of the call, by fp8_compile.quantize_ or "
    "under cache_weights=True."
)

W = TypeVar("W", bound=WeightMatmul)

# The speed of a grouped matmul over that of a dense one: in high precision, in FP8, and in FP8 when
# it adds up short runs of a long sum.
_GROUPED_PLAIN, _GROUPED_FP8, _GROUPED_RUNS = 0.88, 0.96, 0.72
# The passes over a product that are spared if a gather takes its rows back to their tokens.
_ROUTED = 1.5
# The speed of a matmul with precise accumulation, over that with fast accumulation.
_PRECISE = 0.94
# A fused head moves so many bytes for each element of its input, and takes the host so long.
_HEAD_INPUT_BYTES, _HEAD_HOST = 40, 2000
# Quantizing keys and values takes so many launches, and so many bytes for each element of a key.
_ATTENTION_LAUNCHES, _ATTENTION_BYTES = 14, 15
# Quantizing a tile of queries, storing its result and waiting for the last tiles take as long as so
# many keys.
_ATTENTION_START = 1650
# The matmuls that read each tensor, and on which side.
_READERS = {
    "input": (("output", "left"), ("grad_weight", "right")),
    "weight": (("output", "right"), ("grad_input", "right")),
    "gradient": (("grad_input", "left"), ("grad_weight", "left")),
}


class Time(NamedTuple):
    gpu: float = 0
    # What it takes to launch the kernels, which the host does while the GPU runs earlier ones.
    host: float = 0


class Rest(NamedTuple):
    """A graph's other ops that take kernels of their own, with their bytes and multiplications."""

    kernels: int = 0
    moved: int = 0
    products: int = 0


def total(times: Iterable[Time]) -> Time:
    return Time(*map(sum, zip(*times, strict=True)))


@dataclass(frozen=True, kw_only=True)
class Work:
    """All that a linear's time depends on."""

    tokens: int
    in_features: int
    out_features: int
    # The bytes of an element in high precision.
    size: int = 2
    # Each matmul that the graph has, by role. None keeps it in high precision.
    matmuls: tuple[tuple[str, Matmul | None], ...]
    is_served: bool = False
    # Whether its weight is quantized ahead of the call.
    is_ready: bool = False
    # Holds "input" and "gradient" if the kernel that quantizes that tensor can also produce it.
    fused: frozenset[str] = frozenset()
    # If its backward is merged with that of other linears, the sum of their out_features.
    merged: int = 0
    # If its cached copy shares a buffer with other linears', the N of the matmul that runs it.
    joined: int = 0

    def sides(self, role: str) -> tuple[int, int, int]:
        """M, N and K of the matmul with this role."""
        m, n, k = self.tokens, self.out_features, self.in_features
        return {"output": (m, n, k), "grad_input": (m, k, n), "grad_weight": (n, k, m)}[role]


def plain(work: Work, facts: Device) -> Time:
    """The time of a linear in high precision."""
    # Siblings' input gradients are added up, which a merged matmul spares.
    size = work.tokens * work.in_features * work.size
    adding = work.merged and facts.rates.added * size * (1 - work.out_features / work.merged)
    matmuls = (_plain_matmul(work, role, facts) for role, _ in work.matmuls)
    return total([Time(adding / facts.rates.bytes), *matmuls])


def own(work: Work, facts: Device) -> Time:
    """The time of a linear in FP8, without what it shares with other linears."""
    forward, *backward = work.matmuls
    if not work.merged:
        matmuls = (_matmul(work, *item, facts) for item in work.matmuls)
        copies = (_copies([work], tensor, facts) for tensor in ("weight", "gradient"))
        return total(
            [*matmuls, *copies, Time(-facts.rates.few_token_launch * _is_one_launch(work))]
        )
    # It has its share of one wide linear's backward.
    wide = replace(work, out_features=work.merged, matmuls=tuple(backward), merged=0)
    share = Time(*(x * work.out_features / work.merged for x in own(wide, facts)))
    return total([own(replace(work, matmuls=(forward,), merged=0), facts), share])


def shared(works: Sequence[Work], facts: Device) -> Time:
    """The time that linears with one input spend once between them, mostly to quantize it."""
    launch = Time(facts.rates.few_token_launch * any(map(_is_one_launch, works)))
    return total([launch, _copies(works, "input", facts)])


def overhead(works: Sequence[Work], facts: Device) -> Time:
    """The time that a graph spends once, to check its cached copies and to clear its amaxes."""
    refresh = Time(facts.rates.refresh * any(x.is_ready for x in works))
    return total([refresh, _launches(2 * any(not x.is_served for x in works), facts)])


def beside(rest: Rest, facts: Device) -> Time:
    """The time of a graph without its linears."""
    rates = facts.rates
    gpu = rest.moved / rates.bytes + rest.products / rates.plain
    return Time(gpu, rates.host_call + rest.kernels * rates.host_other)


def experts(
    work: Work, count: int, is_grouped: bool, routed: Collection[str], facts: Device
) -> tuple[float, float]:
    """The GPU time of `count` experts that share `work.tokens`, in high precision and in FP8.

    `routed` has the roles whose results are scattered to their tokens.
    """
    rates, each = facts.rates, work.tokens / count
    # On average, half of a group's last tile is empty.
    rows = each + TILE / 2 if is_grouped else math.ceil(each / TILE) * TILE
    one, stack = replace(work, tokens=round(rows)), work.out_features * count
    before, after = 0.0, _copies([replace(work, out_features=stack)], "weight", facts).gpu
    after += sum(_copies([work], tensor, facts).gpu for tensor in ("input", "gradient"))
    for role, matmul in work.matmuls:
        m, n, k = one.sides(role)
        read, written = (m * k + n * k) / rates.bytes, m * n * work.size / rates.bytes
        rate = rates.plain * 2 / work.size * (_GROUPED_PLAIN if is_grouped else 1)
        time = count * _overlapped(m * n * k / rate, read * work.size + written)
        before += rates.plain_launch + time
        if role in routed:
            before += _ROUTED * work.tokens * n * work.size / rates.bytes
        if matmul is not None:
            in_runs = k > max(SHORT_K, fast_k(matmul, role))
            rate = rates.fp8 * (_GROUPED_RUNS if in_runs else _GROUPED_FP8)
            time = count * _overlapped(m * n * (k + rates.fp8_terms) / rate, read + written)
        after += rates.fp8_launch + time
    return before, after


def head_speedup(
    tokens: int, n_words: int, width: int, size: int, grad_weight: bool | None, facts: Device
) -> float:
    """The gain from fusing a head with its loss.

    `grad_weight` says whether that matmul is in FP8, and is None for a frozen weight.
    """
    rates, logits = facts.rates, tokens * n_words
    plain, fp8 = logits * width * size / 2 / rates.plain, logits * (width + rates.fp8_terms)
    fp8 /= rates.fp8 * _PRECISE
    before = (2 + (grad_weight is not None)) * plain + 3 * size * logits / rates.bytes
    after = plain + fp8 + {None: 0, True: fp8, False: plain}[grad_weight]
    moved = (2 * size + 1 + {None: 0, True: 1, False: size}[grad_weight]) * logits
    moved += (4 * size + 1) * n_words * width + _HEAD_INPUT_BYTES * tokens * width
    return before / max(after + moved / rates.bytes, _HEAD_HOST)


def attention_speedup(
    query: Sequence[int], key: Sequence[int], is_causal: bool, facts: Device
) -> float:
    """The gain from FP8 attention. Both shapes are `[batch, heads, tokens, width]`."""
    (*heads, n_queries, width), n_keys, rates = query, key[2], facts.rates
    side = facts.attention_tile.rows
    rows = math.prod(heads) * math.ceil(n_queries / side) * side
    columns = math.ceil((min(n_queries, n_keys) / 2 if is_causal else n_keys) / side) * side
    before = 2 * rows * columns * width / rates.attention
    # The exponentials take as long for a narrow head as for the widest.
    scores = rows * (columns + _ATTENTION_START)
    after = 2 * scores * (width + 2 * max(WIDTHS)) / 3 / rates.fp8_attention
    before *= (width + max(WIDTHS) / 4) / (1.25 * width)
    extra = _launches(_ATTENTION_LAUNCHES, facts, _ATTENTION_BYTES * math.prod(key))
    return before / max(after + extra.gpu + rates.fp8_launch * 2, extra.host / 2)


def is_quantized_in_each_call(op: WeightMatmul, options: Options) -> bool:
    """Whether it is served from a float weight to which the default gives no cached FP8 copy."""
    return options.cache_weights == "auto" and op.is_served and op.could_be_ready


def as_ready(choice: Choice[W]) -> Choice[W]:
    """The same op, with its weight quantized ahead of the call if that can be done."""
    op = choice.op
    return replace(choice, op=replace(op, is_ready=op.is_ready or op.could_be_ready))


def _is_one_launch(work: Work) -> bool:
    """Whether it shares its matmul's launch with the others that read its input."""
    return work.is_served and work.is_ready


def _launches(count: int, facts: Device, moved: float = 0) -> Time:
    rates = facts.rates
    return Time(count * rates.launch + moved / rates.bytes, count * rates.host_kernel)


def _overlapped(arithmetic: float, memory: float) -> float:
    """A smooth maximum, since a kernel reads memory while it computes."""
    return (arithmetic**4 + memory**4) ** 0.25


def _plain_matmul(work: Work, role: str, facts: Device) -> Time:
    (m, n, k), rates = work.sides(role), facts.rates
    # Float32 is taken to run as TF32, its fastest.
    arithmetic = max(m * n, rates.plain_results) * k / rates.plain * work.size / 2
    memory = (m * k + n * k + m * n) * work.size / rates.bytes
    return Time(rates.plain_launch + _overlapped(arithmetic, memory), rates.host_plain)


def _matmul(work: Work, role: str, matmul: Matmul | None, facts: Device) -> Time:
    if matmul is None:
        return _plain_matmul(work, role, facts)
    (m, n, k), rates = work.sides(role), facts.rates
    is_weight_only = role == "output" and matmul.left is None
    memory = (m * k + n * k + m * n * work.size) / rates.bytes
    if (work.is_served or is_weight_only) and m <= facts.few_tokens(is_weight_only, n):
        # A narrow weight leaves a part of the card idle, unless others are in its launch.
        rows = max(n, rates.few_token_rows * n / (work.joined or n))
        arithmetic = m * rows * k / (rates.weight_only if is_weight_only else rates.few_tokens)
        memory = max(memory, rows * k / rates.bytes)
        return Time(rates.few_token_launch + _overlapped(arithmetic, memory), rates.host_kernel)
    if matmul.left is None or matmul.right is None:
        decoding = _launches(1, facts, (m if matmul.left else n) * k * (1 + work.size))
        return total([decoding, _plain_matmul(work, role, facts)])
    columns = work.joined or n
    if block_of(matmul.right) and not format_of(matmul.right).is_mxfp8:
        rate, host = rates.blocks, rates.host_blocks
        results = max(m * columns, rates.blocks_results)
    else:
        rate = rates.fp8 * (1 if k <= fast_k(matmul, role) else _PRECISE)
        host, results = rates.host_fp8, max(m * columns, rates.fp8_results)
        # A shared buffer has a scale for each row, whatever the recipe.
        by_rows = work.joined or "rowwise" in (matmul.left.granularity, matmul.right.granularity)
        if by_rows and facts.row_scale_wave:
            results = _in_whole_waves(m, columns, *facts.row_scale_wave)
    arithmetic = n / columns * results * (k + rates.fp8_terms) / rate
    return Time(rates.fp8_launch + _overlapped(arithmetic, memory), host)


def _in_whole_waves(rows: int, columns: int, tiles: int, side: int) -> int:
    """How many results a matmul could have given in the same time."""
    needed = math.ceil(rows / side) * math.ceil(columns / side)
    return math.ceil(needed / tiles) * tiles * side**2


def _copies(works: Sequence[Work], tensor: str, facts: Device) -> Time:
    """The time to make the FP8 copies of a tensor that all of `works` read."""
    copies: set[tuple[str, Operand]] = {
        (role, operand)
        for work in works
        for role, side in _READERS[tensor]
        if (operand := getattr(dict(work.matmuls).get(role), side, None))
    }
    if not copies or (tensor == "weight" and works[0].is_ready):
        return Time()
    work, count, rates = works[0], len(copies), facts.rates
    m, n, k = work.sides("output")
    rows, columns = {"input": (m, k), "weight": (n, k), "gradient": (m, n)}[tensor]
    # Backward reads a weight again for its second copy, and an input that has scales by rows.
    by_blocks = all(block_of(operand) for _, operand in copies)
    casts = 1 if tensor == "gradient" or (by_blocks and tensor == "input") else count
    if by_blocks:
        has_amax = False
    elif any(operand.granularity == "tensorwise" for _, operand in copies):
        has_amax = True
    elif all(role == "output" for role, _ in copies):
        has_amax = False
    else:
        has_amax = tensor == "gradient" or count == 1 or not fits_one_read(rows, columns)
    size = rows * columns * work.size
    is_fused = tensor in work.fused
    moved = (casts + has_amax * rates.again - is_fused * rates.fused) * size
    return _launches(casts + has_amax, facts, moved + count * rows * columns)
