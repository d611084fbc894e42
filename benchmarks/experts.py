"""One layer's experts as two grouped matmuls around a SwiGLU, beside bf16 Inductor.

python -m benchmarks.experts [--cases ...] [--recipes ...] [--profile] [--json FILE]

They are rewritten with `force`, and served under CUDA graphs. A routed case also sorts the tokens
by expert and adds up each token's results, as transformers does.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import command, measure
from benchmarks.contenders import BASELINE
from fp8_compile.config.recipes import RECIPES


class Case(NamedTuple):
    experts: int
    width: int
    hidden: int
    # Tokens times the experts that each goes to.
    rows: int
    trains: bool
    # If it is routed, the experts that each token goes to.
    picks: int = 0


CASES = {
    "mixtral-train": Case(8, 4096, 14336, 16384, trains=True),
    # One GPU's share of the 256 experts.
    "deepseek-train": Case(8, 7168, 2048, 65536, trains=True),
    "qwen3-30b-train": Case(128, 2048, 768, 131072, trains=True),
    "qwen3-30b-routed": Case(128, 2048, 768, 131072, trains=True, picks=8),
    "mixtral-prefill": Case(8, 4096, 14336, 16384, trains=False),
    "mixtral-decode": Case(8, 4096, 14336, 32, trains=False),
    "qwen3-30b-decode": Case(128, 2048, 768, 128, trains=False),
}
DEFAULT_CASES = ("mixtral-train", "qwen3-30b-routed", "mixtral-prefill", "qwen3-30b-decode")


@dataclass
class Result:
    case: str
    contender: str
    ms: float
    speedup: float
    # Of the output and, in training, of the input's and the first weight's gradients.
    db: list[float]


class Experts(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        shapes = (2 * case.hidden, case.width), (case.width, case.hidden)
        self.gate_up, self.down = (
            nn.Parameter(torch.empty(case.experts, *shape, dtype=torch.bfloat16).normal_(std=0.02))
            for shape in shapes
        )

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        gate, up = F.grouped_mm(x, self.gate_up.mT, offs=ends).chunk(2, -1)
        return F.grouped_mm(F.silu(gate) * up, self.down.mT, offs=ends)


class RoutedExperts(Experts):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.gates = nn.Parameter(torch.rand(case.rows // case.picks, case.picks).bfloat16())

    def forward(self, x: Tensor, picks: Tensor) -> Tensor:
        experts, order = picks.flatten().sort()
        counts = torch.histc(experts.float(), len(self.down), 0, len(self.down) - 1)
        rows = super().forward(x[order // picks.size(1)], counts.cumsum(0, dtype=torch.int32))
        rows = torch.empty_like(rows).index_copy_(0, order, rows)
        return (rows.view(*picks.shape, -1) * self.gates.unsqueeze(-1)).sum(1)


def compare(name: str, recipes: Sequence[str], profile: bool, device: str = "cuda") -> list[Result]:
    case = CASES[name]
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device(device):
        model, tokens = (
            (RoutedExperts if case.picks else Experts)(case),
            case.rows // (case.picks or 1),
        )
        x = torch.randn(tokens, case.width, dtype=torch.bfloat16, requires_grad=True)
        grad_output = torch.randn_like(x)
        # The busiest expert gets about three times the tokens of the idlest.
        shares = 0.5 + torch.rand(case.experts)
        if case.picks:
            routing = torch.multinomial(shares.expand(tokens, -1), case.picks)
        else:
            picks = torch.multinomial(shares, case.rows, replacement=True)
            routing = picks.bincount(minlength=case.experts).cumsum(0, dtype=torch.int32)

    def step(compiled: nn.Module) -> list[Tensor]:
        with torch.set_grad_enabled(case.trains):
            output = compiled(x, routing)
        leaves = x, *model.parameters()
        return [output, *(torch.autograd.grad(output, leaves, grad_output) if case.trains else ())]

    def samples(results: list[Tensor]) -> list[Tensor]:
        return [y.detach().flatten(0, -2)[::7].clone() for y in results[:3]]

    exact = samples(step(model))
    compiled = {BASELINE: torch.compile(model, dynamic=False)}
    for recipe in recipes:
        options = {"recipe": recipe, "force": True, "cache_weights": not case.trains}
        compiled[recipe] = torch.compile(model, backend="fp8", dynamic=False, options=options)
    steps = {key: partial(step, module) for key, module in compiled.items()}
    db = {key: list(map(measure.sqnr, exact, samples(run()))) for key, run in steps.items()}
    if not case.trains:
        steps = {key: measure.graphed(run) for key, run in steps.items()}
    ms = measure.interleaved_ms(steps, rounds=5, calls=3 if case.rows > 1024 else 20)
    if profile:
        for key, run in steps.items():
            print(f"\n{name}, {key}\n{measure.kernel_profile(run, calls=2)}")
    return [Result(name, key, ms[key], ms[BASELINE] / ms[key], db[key]) for key in steps]


def row(x: Result) -> str:
    db = "" if x.contender == BASELINE else " / ".join(f"{value:.1f}" for value in x.db)
    return f"{x.case:18}{x.contender:20}{x.ms:9.3f}{x.speedup:8.2f}x  {db}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=DEFAULT_CASES)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["rowwise"])
    parser.add_argument("--profile", action="store_true", help="print each kernel's time")
    args = command.parse(parser, peer=None)
    recipes = [name for name in args.recipes if command.recipe_runs(name, name)]
    print(f"{'case':18}{'contender':20}{'ms':>9}{'speed':>9}  SQNR in dB")
    results = []
    for name in args.cases:
        found = compare(name, recipes, args.profile)
        print("\n".join(map(row, found)), flush=True)
        results += found
    command.write_json(args, results)


if __name__ == "__main__":
    main()
