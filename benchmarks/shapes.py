"""Whether the choice made without `force` is the faster one, on shapes that it was not fitted to.

python -m benchmarks.shapes [--cases N] [--workers N] [--json FILE]
"""

import argparse
from typing import Any

from benchmarks import command, layers
from benchmarks.layers import DEFAULT, FORCED, PLAIN

# But for the ends of each range, `benchmarks.fit` has none of these.
WIDTHS = (256, 384, 768, 1536, 2560, 3584, 5120, 8192)
TOKENS = (1, 8, 48, 200, 768, 3072, 6144, 12288, 32768)
# Change it once its shapes have informed a change to the choice.
SEED = 5


def ratios(timing: layers.Timing) -> dict[str, Any]:
    """Training is launched by the host, and serving runs in a CUDA graph."""
    times = timing.launched or timing.captured
    return {
        **timing.case._asdict(),
        "rewritten": timing.rewritten,
        "us": times[DEFAULT],
        "over_bf16": times[PLAIN] / times[DEFAULT],
        "over_force": times[FORCED] / times[DEFAULT],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=command.positive, default=64)
    parser.add_argument("--workers", type=command.positive, default=8, help="that compile at once")
    args = command.parse(parser, peer=None)
    cases = layers.cases(args.cases, SEED, WIDTHS, TOKENS)
    cases = [case for case in cases if command.recipe_runs(str(case), case.recipe)]
    found = list(map(ratios, layers.timings(cases, (PLAIN, DEFAULT, FORCED), args.workers)))
    print(f"{'':49}{'in FP8':>7}{'us':>10}{'over bf16':>11}{'over force':>12}")
    for case, row in zip(cases, found, strict=True):
        figures = f"{row['us']:10.1f}{row['over_bf16']:10.2f}x{row['over_force']:11.2f}x"
        print(f"{case!s:49}{row['rewritten']:7}{figures}")
    for key in ("over_bf16", "over_force"):
        print(f"The least {key.replace('_', ' ')} is {min(row[key] for row in found):.2f}x.")
    command.write_json(args, found)


if __name__ == "__main__":
    main()
