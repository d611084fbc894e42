"""Small models of many shapes, and their times, for `benchmarks.fit` and `benchmarks.shapes`."""

import copy
import math
import multiprocessing
import random
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp8_compile
from benchmarks import measure
from fp8_compile.passes import cost_model
from fp8_compile.passes.linear import profitability

PLAIN, DEFAULT, FORCED = "bf16", "default", "force"
# Served models take turns until they have read this much, so that no weight is still in L2.
_SERVED_BYTES = 2**28
_MOST_MODELS = 32
_ROUNDS = 48


class Case(NamedTuple):
    kind: str
    tokens: int
    in_features: int
    out_features: int
    recipe: str
    is_training: bool

    def __str__(self) -> str:
        shape = f"{self.tokens} x {self.in_features} x {self.out_features}"
        return f"{'train' if self.is_training else 'serve':7}{self.kind:8}{shape:22}{self.recipe}"


class Timing(NamedTuple):
    case: Case
    # The linears as the selection sees them, and how many it rewrites without `force`.
    groups: list[profitability.Group]
    rest: cost_model.Rest
    rewritten: int
    # Microseconds by contender, in a CUDA graph.
    captured: dict[str, float]
    # And for training, launched by the host.
    launched: dict[str, float]


class Projections(nn.ModuleList):
    def __init__(self, count: int, n_in: int, n_out: int) -> None:
        super().__init__(nn.Linear(n_in, n_out, bias=False) for _ in range(count))

    def forward(self, x: Tensor) -> list[Tensor]:
        return [layer(x) for layer in self]


class Gated(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm, self.up = nn.RMSNorm(width), Projections(2, width, hidden)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> list[Tensor]:
        gate, up = self.up(self.norm(x))
        return [x + self.down(F.silu(gate) * up)]


class Encoder(nn.Module):
    """A block as ViT and BERT have it, on sequences of up to 256 tokens."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        layers = nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *layers)

    def forward(self, x: Tensor) -> list[Tensor]:
        shape = -1, math.gcd(x.size(0), 256), x.size(1) // 64, 64
        normed = self.norm(x)
        q, k, v = (layer(normed).view(shape).transpose(1, 2) for layer in (self.q, self.k, self.v))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape))
        return [x + self.mlp(x)]


KINDS: dict[str, Callable[[int, int], nn.Module]] = {
    "linear": partial(Projections, 1),
    "shared": partial(Projections, 3),
    "gated": Gated,
    "encoder": Encoder,
}


def cases(count: int, seed: int, widths: Sequence[int], tokens: Sequence[int]) -> list[Case]:
    """Half train. Those have at least 256 tokens, but for every fourth."""
    rng, found = random.Random(seed), []
    for index in range(count):
        is_training = index % 2 == 0
        counts = [x for x in tokens if x >= 256 or not is_training or index % 8 == 0]
        others = ["tensorwise", "blockwise" if is_training else "weight_only"]
        shape = rng.choice(counts), rng.choice(widths), rng.choice(widths)
        recipe = rng.choice(["rowwise"] * 3 + others)
        found.append(
            Case(rng.choices(list(KINDS), weights=(3, 2, 2, 1))[0], *shape, recipe, is_training)
        )
    return found


def timings(chosen: Sequence[Case], contenders: Sequence[str], workers: int) -> list[Timing]:
    """The workers all compile at once. Then each has the card and the host to itself."""
    context, workers = multiprocessing.get_context("spawn"), min(workers, len(chosen))
    with context.Manager() as shared, ProcessPoolExecutor(workers, context) as pool:
        work = partial(_work, contenders, shared.Barrier(workers), shared.Lock())
        shares = list(pool.map(work, (chosen[first::workers] for first in range(workers))))
    return [shares[index % workers][index // workers] for index in range(len(chosen))]


def _work(contenders: Sequence[str], compiled: Any, turn: Any, own: Sequence[Case]) -> list[Timing]:
    torch._dynamo.config.recompile_limit = 256
    torch._inductor.config.compile_threads = 1
    try:
        seen = [_compile(case, contenders) for case in own]
    finally:
        compiled.wait()
    with turn:
        return [Timing(x, *more, *_time(x, contenders)) for x, more in zip(own, seen, strict=True)]


def _compile(
    case: Case, contenders: Sequence[str]
) -> tuple[list[profitability.Group], cost_model.Rest, int]:
    rewritten, device = 0, _device()
    speedups = profitability.Estimate.speedups
    with mock.patch.object(
        profitability.Estimate, "speedups", autospec=True, side_effect=speedups
    ) as seen:
        for name, step in _steps(case, contenders, device, 1).items():
            with fp8_compile.capture() as report:
                step()
            rewritten += sum(op.rewritten for op in report.ops if name == DEFAULT)
    torch.cuda.empty_cache()
    estimate, sizes = seen.call_args.args
    return estimate.groups(sizes), estimate.rest.at(sizes), rewritten


def _time(case: Case, contenders: Sequence[str]) -> tuple[dict[str, float], ...]:
    with torch.device("meta"):
        weights = KINDS[case.kind](case.in_features, case.out_features).parameters()
    size = sum(weight.numel() for weight in weights)
    count = 1 if case.is_training else max(1, min(_SERVED_BYTES // size, _MOST_MODELS))

    steps = _steps(case, contenders, _device(), count)
    # The host's times scatter more than the card's.
    launched = _microseconds(steps, 1, 400) if case.is_training else {}
    captured = _microseconds({name: measure.graphed(x) for name, x in steps.items()}, count, 60)
    del steps
    torch.cuda.empty_cache()
    return captured, launched


def _microseconds(steps: dict[str, measure.Step], models: int, ms_each: float) -> dict[str, float]:
    """For each model, from turns that add up to about `ms_each` for the slowest contender.

    The turns are short and in random order, since the host's speed and the card's clock drift.
    """
    longest = max(measure.interleaved_ms(steps, rounds=1, calls=1).values())
    calls = math.ceil(ms_each / _ROUNDS / longest)
    rng = random.Random(0)
    rounds = [
        measure.interleaved_ms(dict(rng.sample(list(steps.items()), len(steps))), 1, calls)
        for _ in range(max(9, round(ms_each / longest / (calls + 1))))
    ]
    plain = 1e3 * statistics.median(x[PLAIN] for x in rounds) / models
    return {name: plain * statistics.median(x[name] / x[PLAIN] for x in rounds) for name in steps}


def _device() -> torch.device:
    return torch.device("cuda")


def _steps(
    case: Case, contenders: Sequence[str], device: torch.device, count: int
) -> dict[str, measure.Step]:
    """Each runs `count` copies of the model. In training that must be one."""
    with device:
        model = KINDS[case.kind](case.in_features, case.out_features).bfloat16()
        x = torch.randn(case.tokens, case.in_features, dtype=torch.bfloat16)
    models = [model, *(copy.deepcopy(model) for _ in range(count - 1))]
    with torch.no_grad():
        gradients = list(map(torch.randn_like, model(x))) if case.is_training else []
    x.requires_grad_(case.is_training)
    leaves = [x, *model.parameters()]

    def step(compiled: Sequence[Any]) -> None:
        with torch.set_grad_enabled(case.is_training):
            outputs = [y for run in compiled for y in run(x)]
        if case.is_training:
            torch.autograd.grad(outputs, leaves, gradients)

    def compiled(name: str) -> list[Any]:
        options = {"recipe": case.recipe, "force": name == FORCED}
        options["cache_weights"] = not case.is_training
        ours: dict[str, Any] = {} if name == PLAIN else {"backend": "fp8", "options": options}
        return [torch.compile(own, dynamic=False, **ours) for own in models]

    return {name: partial(step, compiled(name)) for name in contenders}
