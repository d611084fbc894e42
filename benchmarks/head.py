"""Forward and backward through a vocabulary head and its loss: bf16 Inductor and backend="fp8".

python -m benchmarks.head [--heads ...] [--tokens ...] [--json FILE]
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp8_compile  # noqa: F401  (registers the backend in a checkout that is not installed)
from benchmarks import command, measure

# Each model's width and vocabulary.
HEADS = {"llama3.2-1b": (2048, 128256), "qwen2.5-7b": (3584, 152064)}


@dataclass
class Result:
    head: str
    tokens: int
    bf16_ms: float
    ms: float
    speedup: float
    bf16_peak_mib: float
    peak_mib: float


class Head(nn.Module):
    def __init__(self, width: int, n_words: int) -> None:
        super().__init__()
        self.lm_head = nn.Linear(width, n_words, bias=False, dtype=torch.bfloat16)
        nn.init.normal_(self.lm_head.weight, std=0.04)

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(self.lm_head(x).float(), target)


def gradients(model: Any, x: Tensor, target: Tensor) -> Sequence[Tensor]:
    return torch.autograd.grad(model(x, target), [x, *model.parameters()])


def compare(name: str, tokens: int, profile: bool) -> Result:
    torch.compiler.reset()
    width, n_words = HEADS[name]
    with torch.device("cuda"):
        model, target = Head(width, n_words), torch.randint(n_words, (tokens,))
        x = torch.randn(tokens, width, dtype=torch.bfloat16, requires_grad=True)
    steps, peaks = {}, []
    for backend in ("inductor", "fp8"):
        compiled = torch.compile(model, backend=backend, dynamic=False)
        step = steps[backend] = partial(gradients, compiled, x, target)
        step()
        peaks.append(measure.peak_mib(step))
    plain, own = measure.interleaved_ms(steps, rounds=3, calls=3).values()
    if profile:
        print(measure.kernel_profile(steps["fp8"], calls=1))
    print(
        f"{name:14}{tokens:6} tokens  bf16 {plain:7.2f} ms {peaks[0]:6.0f} MiB"
        f"  fp8 {own:7.2f} ms {peaks[1]:6.0f} MiB {plain / own:6.2f}x"
    )
    return Result(name, tokens, plain, own, plain / own, *peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=list(HEADS))
    parser.add_argument("--tokens", nargs="+", type=command.positive, default=[8192, 32768])
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    args = command.parse(parser, peer=None)
    pairs = ((name, tokens) for name in args.heads for tokens in args.tokens)
    command.write_json(args, [compare(*pair, args.profile) for pair in pairs])


if __name__ == "__main__":
    main()
