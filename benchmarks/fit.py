"""Fit the rates in `fp8_compile/config/rates.py` to this card. They decide what is rewritten.

python -m benchmarks.fit [--cases N] [--workers N] [--json FILE]
"""

import argparse
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from benchmarks import command, layers
from benchmarks.layers import FORCED, PLAIN, Timing
from fp8_compile.config import devices
from fp8_compile.config.rates import Rates
from fp8_compile.passes import cost_model

WIDTHS = (256, 512, 1024, 2048, 3072, 4096, 6144, 8192)
TOKENS = (1, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
# A rate that the cases say little about stays near its old value.
_STIFFNESS = 0.01


def expected(timing: Timing, facts: devices.Device) -> dict[str, cost_model.Time]:
    works = [work for group in timing.groups for work in group]
    forced = [cost_model.own(work, facts) for work in works]
    forced += [
        *(cost_model.shared(x, facts) for x in timing.groups),
        cost_model.overhead(works, facts),
    ]
    plain = cost_model.total(cost_model.plain(work, facts) for work in works)
    return {PLAIN: plain, FORCED: cost_model.total(forced)}


def errors(timing: Timing, facts: devices.Device) -> Iterator[float]:
    """Logarithms of an estimate over its measurement. The first is that of the gain."""
    times, measured = expected(timing, facts), timing.captured
    # The ops beside the linears take what bf16 has left over.
    others = max(0, measured[PLAIN] - times[PLAIN].gpu) if timing.rest.kernels else 0
    speedup = (others + times[PLAIN].gpu) / (others + times[FORCED].gpu)
    yield math.log(speedup / (measured[PLAIN] / measured[FORCED]))
    if not timing.rest.kernels:
        yield math.log(times[PLAIN].gpu / measured[PLAIN])
    beside = cost_model.beside(timing.rest, facts).host
    for name, launched in timing.launched.items():
        yield math.log(max(beside + times[name].host, measured[name]) / launched)


def weighed_errors(timing: Timing, facts: devices.Device) -> list[float]:
    """Those of a gain count most where it is near 1, since the choice then turns on it."""
    gain, *others = errors(timing, facts)
    distance = abs(math.log(timing.captured[PLAIN] / timing.captured[FORCED]))
    return [gain * max(0.4, 1 - distance), *(0.5 * x for x in others)]


def fit(timings: Sequence[Timing], facts: devices.Device) -> Rates:
    """Least squares, one rate at a time, in ever smaller steps."""

    def loss(rates: Rates) -> float:
        card = replace(facts, rates=rates)
        moves = (math.log(new / old) for new, old in zip(rates, facts.rates, strict=True))
        misses = (error for timing in timings for error in weighed_errors(timing, card))
        return sum(x * x for x in misses) + _STIFFNESS * sum(x * x for x in moves)

    best, least, step = facts.rates, loss(facts.rates), 0.4
    while step > 0.005:
        before = least
        for name in best._fields:
            for factor in (1 + step, 1 / (1 + step)):
                trial = best._replace(**{name: getattr(best, name) * factor})
                if (found := loss(trial)) < least:
                    best, least = trial, found
        step /= 2 if least > 0.99 * before else 1
    return Rates(*(float(f"{rate:.3g}") for rate in best))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=command.positive, default=112)
    parser.add_argument("--workers", type=command.positive, default=8, help="that compile at once")
    args = command.parse(parser, peer=None)
    cases = layers.cases(args.cases, 0, WIDTHS, TOKENS)
    cases = [case for case in cases if command.recipe_runs(str(case), case.recipe)]
    timings = layers.timings(cases, (PLAIN, FORCED), args.workers)
    rows = [{**x.case._asdict(), "captured": x.captured, "launched": x.launched} for x in timings]
    command.write_json(args, rows)
    facts = devices.facts(torch.device("cuda"))
    fitted = replace(facts, rates=fit(timings, facts))
    for title, card in (("present", facts), ("fitted", fitted)):
        misses = [math.expm1(abs(next(errors(timing, card)))) for timing in timings]
        median, worst = statistics.median(misses), max(misses)
        print(f"The {title} rates miss the gain by {median:.1%} (median), and {worst:.1%} at most.")
    print(f"For {facts.name}: rates={fitted.rates}")


if __name__ == "__main__":
    main()
