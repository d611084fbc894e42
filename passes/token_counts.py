"""Choose for a dynamic token count in a way that does not depend on its first value.

One set of linears is chosen for short batches and one for long ones, from the graph and the card
alone. Where the sets differ, a guard on the count has Dynamo compile each side of one threshold.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fp8_compile.compat import aot
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.candidates import WeightMatmul

# The tokens of a long batch. It also stands in for a size that depends on data.
MANY = 8192
# The token counts that are tried run between these, with so many steps to each doubling of a size.
_FEWEST, _MOST, _STEPS = 16, 2**20, 8
# DDP cuts a graph into pieces, and each piece's threshold costs a compile of them all. So their
# thresholds are rounded up to one of these.
_SHARED_THRESHOLDS = (2048, 8192, 32768)

# Gives a size's value in some batch, or None where it depends on data.
Sizes = Callable[[int | torch.SymInt], int | None]


class Batch(NamedTuple):
    """A batch that the graph might get. `tokens` is the mean over its linears."""

    tokens: int
    sizes: Sizes


class Verdict(NamedTuple):
    """The linears to rewrite in this compile, by their positions."""

    chosen: frozenset[int]
    # The batch for which the others were turned down.
    sizes: Sizes = aot.size_hint
    # Those that are rewritten only on the other side of the threshold.
    elsewhere: frozenset[int] = frozenset()
    threshold: int = 0

    def below_threshold(self, index: int) -> str | None:
        """The reason for a linear that only longer batches get in FP8."""
        if index not in self.elsewhere:
            return None
        return f"it is rewritten for batches of {self.threshold} tokens or more; see force"


def decide(
    linears: Sequence[WeightMatmul],
    choose: Callable[[Sizes], frozenset[int]],
    may_switch: Callable[[Sizes, frozenset[int], frozenset[int]], bool],
    context: Context,
    keeps_short: bool,
) -> Verdict:
    """`choose` gives the linears that are worth rewriting for one batch.

    `may_switch(sizes, short, long)` says whether a batch loses nothing if it gets the choice for
    long batches in place of that for short ones. With `keeps_short`, what gains in a short batch is
    rewritten in a long one too, which spares a compile.
    """
    dynamic = [x for x in linears if aot.size_symbols(x.estimated_tokens)]
    if not dynamic:
        return Verdict(choose(aot.size_hint))
    mean = _MeanTokens(dynamic)
    batches = mean.batches()
    short = choose(batches[0].sizes)
    if keeps_short and len(short) == len(linears):
        return Verdict(short)
    kept = short if keeps_short else frozenset()
    turn = next((x for x in batches if choose(x.sizes) | kept != short), batches[0])
    # Well past the first batch that gains, the host's launches no longer hold any linear back.
    judged = next((x for x in batches if x.tokens >= max(MANY, 4 * turn.tokens)), batches[-1])
    long = choose(judged.sizes) | kept
    if long == short:
        return Verdict(short, judged.sizes)
    threshold = judged.tokens
    for batch in reversed([x for x in batches if turn.tokens <= x.tokens < judged.tokens]):
        if not may_switch(batch.sizes, short, long):
            break
        threshold = batch.tokens
    if context.is_split_by_ddp:
        threshold = next((x for x in _SHARED_THRESHOLDS if x >= threshold), _MOST)
    chosen, other = (long, short) if mean.reaches(threshold) else (short, long)
    return Verdict(chosen, judged.sizes, other - chosen, threshold)


class _MeanTokens:
    """The token count of some linears, each weighted by its weight's size.

    So one guard serves an encoder and a decoder, whose lengths have nothing to do with each other.
    """

    def __init__(self, linears: Sequence[WeightMatmul]) -> None:
        counts, elements = {}, Counter[Any]()
        for linear in linears:
            key, sides = (
                aot.size_key(linear.estimated_tokens),
                (linear.in_features, linear.out_features),
            )
            counts[key] = linear.estimated_tokens
            elements[key] += math.prod(aot.size_hint(side) or MANY for side in sides)
        # Small weights keep the guard's arithmetic far from overflow.
        weights = {key: math.ceil(64 * x / elements.total()) for key, x in elements.items()}
        common = math.gcd(*weights.values())
        self.divisor = sum(weights.values()) // common
        self.total = sum(counts[key] * (weight // common) for key, weight in weights.items())
        self.symbols = aot.size_symbols(self.total)

    def batches(self) -> list[Batch]:
        """Ever longer ones. In each, all the sizes that the token counts depend on are equal."""
        found: dict[int, Batch] = {}
        for side in sorted({round(2 ** (1 + step / _STEPS)) for step in range(24 * _STEPS)}):
            sizes = functools.partial(aot.size_at, values=dict.fromkeys(self.symbols, side))
            tokens = (sizes(self.total) or 0) // self.divisor
            found.setdefault(tokens, Batch(tokens, sizes))
            if tokens >= _MOST:
                break
        ordered = [found[tokens] for tokens in sorted(found)]
        return [x for x in ordered if x.tokens >= _FEWEST] or ordered[-1:]

    def reaches(self, threshold: int) -> bool:
        """Adds the guard. Where one compile must serve a whole range, its middle decides."""
        if (promised := aot.promised_range(self.total)) is None:
            return bool(self.total >= threshold * self.divisor)
        least, most = (x / self.divisor for x in promised)
        return (max(least, MANY) if most == math.inf else (least + most) / 2) >= threshold
