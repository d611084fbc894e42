"""How long a linear is expected to take, in microseconds, with a recipe and without."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fp8_compile.devices import Device
from fp8_compile.recipes import Matmul, Operand, block_of, fast_terms, is_mx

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
    """A graph's other ops that take kernels of their own, and the bytes that they move."""

    kernels: int = 0
    moved: int = 0


def total(times: Iterable[Time]) -> Time:
    return Time(*map(sum, zip(*times, strict=True)))


@dataclass(frozen=True, kw_only=True)
class Work:
    """All that a linear's time depends on."""

    tokens: int
    in_features: int
    out_features: int
    # Of an element in high precision.
    size: int = 2
    # Each matmul that the graph has, by role. None keeps it in high precision.
    matmuls: tuple[tuple[str, Matmul | None], ...]
    is_served: bool = False
    # Whether its weight is quantized ahead of the call.
    is_ready: bool = False
    # Of "input" and "gradient", those that a quantize kernel can work out without reading them.
    fused: frozenset[str] = frozenset()
    # Where backward runs as one with its siblings', the outputs of them all.
    merged: int = 0

    def sides(self, role: str) -> tuple[int, int, int]:
        """The result's rows and columns, and the terms of each sum."""
        m, n, k = self.tokens, self.out_features, self.in_features
        return {"output": (m, n, k), "grad_input": (m, k, n), "grad_weight": (n, k, m)}[role]


def plain(work: Work, facts: Device) -> Time:
    return total(_plain_matmul(work, role, facts) for role, _ in work.matmuls)


def own(work: Work, facts: Device) -> Time:
    """With its recipe, less what is `shared`."""
    matmuls = total(_matmul(work, *item, facts) for item in work.matmuls)
    launch = Time(-facts.rates.launch * _is_merged(work))
    return total([matmuls, launch, *(_copies([work], x, facts) for x in ("weight", "gradient"))])


def shared(works: Sequence[Work], facts: Device) -> Time:
    """What linears with one input pay once between them."""
    launch = Time(facts.rates.launch * any(map(_is_merged, works)))
    return total([launch, _copies(works, "input", facts)])


def overhead(works: Iterable[Work], facts: Device) -> Time:
    """What a whole graph pays once: the two launches that keep its weights fresh."""
    return _launches(2 * any(work.is_ready for work in works), facts)


def beside(rest: Rest, facts: Device) -> Time:
    """What a step takes with no linears."""
    rates = facts.rates
    return Time(rest.moved / rates.bytes, rates.host_call + rest.kernels * rates.host_other)


def _is_merged(work: Work) -> bool:
    return work.is_served and work.is_ready


def _launches(count: int, facts: Device, moved: float = 0) -> Time:
    rates = facts.rates
    return Time(count * rates.launch + moved / rates.bytes, count * rates.host_kernel)


def _plain_matmul(work: Work, role: str, facts: Device) -> Time:
    (m, n, k), rates = work.sides(role), facts.rates
    # Float32 is taken to run as TF32, its fastest.
    arithmetic = max(m * n, rates.plain_results) * k / rates.plain * work.size / 2
    memory = (m * k + n * k + m * n) * work.size / rates.bytes
    return Time(rates.launch + max(arithmetic, memory), rates.host_plain)


def _matmul(work: Work, role: str, matmul: Matmul | None, facts: Device) -> Time:
    if matmul is None:
        return _plain_matmul(work, role, facts)
    (m, n, k), rates = work.sides(role), facts.rates
    is_weight_only = role == "output" and matmul.left is None
    memory = (m * k + n * k + m * n * work.size) / rates.bytes
    if (work.is_served or is_weight_only) and m <= facts.few_tokens(is_weight_only, n):
        arithmetic = m * n * k / rates.few_tokens * (2 if is_weight_only else 1)
        return Time(rates.launch + max(arithmetic, memory), rates.host_kernel)
    if matmul.left is None or matmul.right is None:
        decoding = _launches(1, facts, (m if matmul.left else n) * k * (1 + work.size))
        return total([decoding, _plain_matmul(work, role, facts)])
    if block_of(matmul.right) and not is_mx(matmul.right):
        rate = rates.blocks
    else:
        rate = rates.fast if k <= fast_terms(matmul, role) else rates.precise
    arithmetic = max(m * n, rates.fp8_results) * k / rate
    return Time(rates.launch + max(arithmetic, memory), rates.host_fp8)


def _copies(works: Sequence[Work], tensor: str, facts: Device) -> Time:
    """Making the FP8 copies of a tensor that all of `works` read."""
    copies: set[tuple[str, Operand]] = {
        (role, operand)
        for work in works
        for role, side in _READERS[tensor]
        if (operand := getattr(dict(work.matmuls).get(role), side, None))
    }
    if not copies or (tensor == "weight" and works[0].is_ready):
        return Time()
    work, count = works[0], len(copies)
    m, n, k = work.sides("output")
    elements = {"input": m * k, "weight": n * k, "gradient": m * n}[tensor]
    # Scales by lines take an amax, which goes with the first copy. Backward reads a weight again.
    by_blocks = all(block_of(operand) for _, operand in copies)
    reads = 1 if by_blocks and tensor != "weight" else count
    is_fused = tensor in work.fused
    launches = (reads if by_blocks else 2 * count - 1) - is_fused
    moved = (reads - is_fused * facts.rates.fused) * work.size + count
    return _launches(launches, facts, moved * elements)
