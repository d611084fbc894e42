"""Forward and backward through two transformer blocks: bf16 Inductor, torchao and backend="fp8".

python -m benchmarks.train [--sizes ...] [--recipes ...] [--json FILE]
"""

import argparse
import copy
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fp8_compile  # noqa: F401  (registers the backend in a checkout that is not installed)
from benchmarks import command, measure
from benchmarks.contenders import trains_with_torchao
from benchmarks.models import SEQUENCE_LENGTH, SIZES, blocks

RECIPES = ("rowwise", "tensorwise", "rowwise_with_gw_hp", "blockwise")
BASELINE = "bf16 Inductor"


@dataclass
class Result:
    size: str
    tokens: int
    contender: str
    ms: float
    speedup: float
    saved_mib: float
    peak_mib: float
    compile_s: float
    # Against the baseline's gradients. Of the weights: the last one's, and the worst.
    grad_input_db: float | None
    grad_weight_db: float | None
    worst_grad_weight_db: float | None


def contenders(model: nn.Module, recipes: Sequence[str]) -> Iterator[tuple[str, Any]]:
    yield BASELINE, torch.compile(model, dynamic=False)
    for recipe in recipes:
        if command.HAS_TORCHAO and recipe == "blockwise":
            print("torchao blockwise is left out: torchao.float8 has no such recipe.")
        elif trains_with_torchao(recipe):
            from torchao.float8 import Float8LinearConfig, convert_to_float8_training

            config = Float8LinearConfig.from_recipe_name(recipe)
            swapped = convert_to_float8_training(copy.deepcopy(model), config=config)
            yield f"torchao {recipe}", torch.compile(swapped, dynamic=False)
        options = {"recipe": recipe}
        if command.recipe_runs(name := f"fp8 {recipe}", recipe):
            yield name, torch.compile(model, backend="fp8", dynamic=False, options=options)


def gradients(model: Any, x: Tensor, grad_output: Tensor) -> Sequence[Tensor]:
    return torch.autograd.grad(model(x), [x, *model.parameters()], grad_output)


def accuracy(exact: Sequence[Tensor], got: Sequence[Tensor]) -> list[float]:
    pairs = zip(exact[1:], got[1:], strict=True)
    weights = [measure.sqnr(a, b) for a, b in pairs if a.dim() == 2]
    return [measure.sqnr(exact[0], got[0]), weights[-1], min(weights)]


def compare(
    size: str, tokens: int, recipes: Sequence[str], profile: bool, mean: float
) -> list[Result]:
    torch.compiler.reset()
    model = blocks(SIZES[size])
    shape = (tokens // SEQUENCE_LENGTH, SEQUENCE_LENGTH, SIZES[size].width)
    x, grad_output = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16) + mean for _ in range(2)
    )
    x.requires_grad_()

    steps: dict[str, Callable[[], Sequence[Tensor]]] = {}
    figures: dict[str, list[Any]] = {}
    exact = None
    for name, compiled in contenders(model, recipes):
        step = steps[name] = partial(gradients, compiled, x, grad_output)
        start = time.perf_counter()
        got = step()
        torch.cuda.synchronize()
        compile_s = time.perf_counter() - start
        decibels = accuracy(exact, got) if exact else [None] * 3
        exact = exact or got
        memory = measure.mib_held_by(partial(compiled, x)), measure.peak_mib(step)
        figures[name] = [*memory, compile_s, *decibels]
    ms = measure.interleaved_ms(steps)
    if profile:
        for name, step in steps.items():
            print(f"\n{size}, {name}\n{measure.kernel_profile(step)}")
    return [
        Result(size, tokens, name, ms[name], ms[BASELINE] / ms[name], *figures[name])
        for name in steps
    ]


def table(results: Sequence[Result]) -> str:
    lines = [
        f"\nTwo {results[0].size} blocks, {results[0].tokens} tokens, forward and backward",
        f"{'':27}{'ms':>7}{'speed':>8}{'saved MiB':>11}{'peak MiB':>10}{'compile s':>11}"
        "   SQNR dB: grad_input / last / worst grad_weight",
    ]
    for r in results:
        decibels = (r.grad_input_db, r.grad_weight_db, r.worst_grad_weight_db)
        lines.append(
            f"{r.contender:27}{r.ms:7.2f}{r.speedup:7.2f}x{r.saved_mib:11.0f}{r.peak_mib:10.0f}"
            f"{r.compile_s:11.1f}   " + " / ".join(f"{db:.1f}" for db in decibels if db is not None)
        )
    return "\n".join(lines)


def start_compiler() -> None:
    """Pay Inductor's start-up now, or it would count as the first contender's compile time."""
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()).cuda()
    torch.compile(model)(torch.randn(64, 64, device="cuda")).sum().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--tokens", type=int, help="a multiple of 2048 (default: by size)")
    parser.add_argument("--mean", type=float, default=0, help="of the input and of its gradient")
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    args = command.parse(parser)
    if args.tokens is not None and (args.tokens <= 0 or args.tokens % SEQUENCE_LENGTH):
        parser.error(f"--tokens must be a positive multiple of {SEQUENCE_LENGTH}")

    torch.compiler.config.force_disable_caches = True
    start_compiler()
    results = []
    for size in args.sizes:
        tokens = args.tokens or SIZES[size].tokens
        found = compare(size, tokens, args.recipes, args.profile, args.mean)
        print(table(found), flush=True)
        results += found
    command.write_json(args, results)


if __name__ == "__main__":
    main()
