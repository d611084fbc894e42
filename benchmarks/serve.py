"""Forward through two Llama-3-8B blocks under CUDA graphs: bf16 Inductor, torchao and fp8.

python -m benchmarks.serve [--tokens ...] [--recipes ...] [--ways ...] [--json FILE]
"""

import argparse
import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks import command, contenders, measure
from benchmarks.contenders import BASELINE
from benchmarks.models import SEQUENCE_LENGTH, SIZES, blocks

SIZE = SIZES["llama3-8b"]


@dataclass
class Result:
    tokens: int
    contender: str
    ms: float
    speedup: float
    weights_mib: float
    output_db: float


@torch.no_grad()
def compare(tokens: int, names: Sequence[str], profile: bool) -> list[Result]:
    """Under 2048, each token is a sequence of its own, as in a step of decoding."""
    torch.compiler.reset()
    original = blocks(SIZE).eval()
    shape = (
        (tokens, 1) if tokens < SEQUENCE_LENGTH else (tokens // SEQUENCE_LENGTH, SEQUENCE_LENGTH)
    )
    x = torch.randn(*shape, SIZE.width, device="cuda", dtype=torch.bfloat16)
    exact = original(x)

    models, steps, figures = [], {}, {}
    for name in names:
        before = torch.cuda.memory_allocated()
        model = copy.deepcopy(original)
        models.append(torch.compile(model, dynamic=False, **contenders.prepare(name, model)))
        weights_mib = (torch.cuda.memory_allocated() - before) / 2**20
        figures[name] = weights_mib, measure.sqnr(exact, models[-1](x))
        steps[name] = measure.graphed(partial(models[-1], x))
    ms = measure.interleaved_ms(steps, calls=20)
    if profile:
        for name, step in steps.items():
            print(f"\n{tokens} tokens, {name}\n{measure.kernel_profile(step)}")
    return [
        Result(tokens, name, ms[name], ms[BASELINE] / ms[name], *figures[name]) for name in names
    ]


def table(results: Sequence[Result]) -> str:
    lines = [
        f"\nTwo llama3-8b blocks, {results[0].tokens} tokens, forward",
        f"{'':24}{'ms':>8}{'speed':>8}{'weights MiB':>13}{'SQNR dB':>9}",
    ]
    lines += (
        f"{r.contender:24}{r.ms:8.3f}{r.speedup:7.2f}x{r.weights_mib:13.1f}{r.output_db:9.1f}"
        for r in results
    )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 8192])
    parser.add_argument(
        "--recipes", nargs="+", choices=contenders.RECIPES, default=contenders.RECIPES
    )
    parser.add_argument(
        "--ways",
        nargs="+",
        choices=contenders.WAYS,
        default=contenders.WAYS,
        help="fp8 has the default options, and cached adds cache_weights=True",
    )
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    args = command.parse(parser)
    if any(n <= 0 or (n > SEQUENCE_LENGTH and n % SEQUENCE_LENGTH) for n in args.tokens):
        parser.error(f"--tokens must be from 1 to {SEQUENCE_LENGTH}, or a multiple of that")

    # Every contender is a version of the same function.
    torch._dynamo.config.recompile_limit = 64
    names = contenders.names(args.recipes, args.ways)
    names = list(filter(contenders.runs, names))
    results = []
    for tokens in args.tokens:
        found = compare(tokens, names, args.profile)
        print(table(found), flush=True)
        results += found
    command.write_json(args, results)


if __name__ == "__main__":
    main()
