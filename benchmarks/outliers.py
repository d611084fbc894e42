"""The accuracy of each recipe on one linear whose inputs have outlier channels. Needs no GPU.

python -m benchmarks.outliers [--json FILE]
"""

import argparse
import warnings

import torch
from torch import Tensor, nn

from benchmarks import command, measure
from fp8_compile.config.recipes import RECIPES

TOKENS, FEATURES, OUTLIERS = 1024, 2048, 4
# How much larger the outlier channels are than the rest.
FACTORS = (1, 1e3, 1e5)


def results(model: nn.Module, x: Tensor, grad_output: Tensor) -> list[Tensor]:
    output = model(x)
    return [output.detach(), *torch.autograd.grad(output, [x, *model.parameters()], grad_output)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    args = command.parse(parser, needs_gpu=False, peer=None)
    warnings.filterwarnings("ignore", "FP8 is emulated")
    torch.manual_seed(0)
    model, channels = nn.Linear(FEATURES, FEATURES, bias=False), torch.randperm(FEATURES)[:OUTLIERS]
    usual = torch.ones(FEATURES, dtype=torch.bool).index_fill(0, channels, False)
    # Nothing reads the outliers, or their own rounding would hide what they do to the others.
    model.weight.data[:, channels] = 0
    given, grad_output = torch.randn(2, TOKENS, FEATURES)
    found = []
    print(f"{'SQNR dB of output / grad_input / grad_weight, outliers':56}{FACTORS}")
    for recipe in RECIPES:
        torch.compiler.reset()
        compiled = torch.compile(model, backend="fp8", options={"recipe": recipe, "force": True})
        cells = []
        for factor in FACTORS:
            x = given.where(usual, given * factor).requires_grad_()
            exact, got = (results(run, x, grad_output) for run in (model, compiled))
            exact[2], got[2] = exact[2][:, usual], got[2][:, usual]
            decibels = list(map(measure.sqnr, exact, got))
            found.append({"recipe": recipe, "factor": factor, "dB": decibels})
            cells.append(" / ".join(f"{db:5.1f}" for db in decibels))
        print(f"{recipe:20}", *cells, sep="    ", flush=True)
    command.write_json(args, found)


if __name__ == "__main__":
    main()
