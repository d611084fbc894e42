"""Forward and backward through other people's architectures: how much runs in FP8, and how well.

python -m benchmarks.zoo [--models ...] [--recipe R] [--device D] [--codegen] [--json FILE]
"""

import argparse
import importlib.util
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn

from benchmarks import command, measure
from benchmarks.flops import Fp8Flops, WeightFlops
from benchmarks.zoo_models import ZOO, Architecture
from fp8_compile.backend.entry import backend
from fp8_compile.compat import aot, inductor
from fp8_compile.compat.modules import tree_map_only
from fp8_compile.config.recipes import RECIPES, ROLES

LEAST_SHARE = 0.99


@dataclass
class Result:
    model: str
    fp8_share: float
    graphs: int
    extra_breaks: int
    idle_experts: int
    output_db: float
    gradient_db: float
    bf16_output_db: float
    bf16_gradient_db: float


class Trial:
    """One model and its batch on one device."""

    def __init__(self, architecture: Architecture, device: str, exact: bool = False) -> None:
        self.device, self.autocast = torch.device(device), architecture.autocast and not exact
        dtype = torch.float32 if exact or architecture.autocast else torch.bfloat16
        # Every trial has weights and inputs that bfloat16 holds exactly.
        self.model = nn.Module.to(architecture.model().bfloat16(), device, dtype)
        self.inputs = tree_map_only(
            Tensor,
            lambda x: x.bfloat16().to(device, dtype) if x.is_floating_point() else x.to(device),
            architecture.inputs(),
        )

    def forward(self, model: Callable[..., Any]) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
            return model(**self.inputs)[0]

    def step(self, model: Callable[..., Any]) -> tuple[Tensor, Tensor]:
        """The output, and all the parameters' gradients end to end."""
        self.model.zero_grad()
        output = self.forward(model)
        seed = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
        output.backward(seed.to(output))
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.model.parameters()]
        return output.detach().cpu(), torch.cat([grad.flatten() for grad in grads]).cpu()

    def compiled_step(self, compile: Callable[..., Any]) -> tuple[tuple[Tensor, Tensor], int]:
        """`step`, and into how many graphs Dynamo cut the model."""
        graphs = []

        def counted(graph: fx.GraphModule, inputs: Any) -> Any:
            graphs.append(graph)
            return compile(graph, inputs)

        torch.compiler.reset()
        with aot.rerun_joint_passes():
            return self.step(torch.compile(self.model, backend=counted)), len(graphs)


def run(name: str, recipe: str = "rowwise", device: str = "cpu", codegen: bool = False) -> Result:
    architecture = ZOO[name]

    def fp8(graph: fx.GraphModule, inputs: Any) -> Any:
        return backend(graph, inputs, options={"recipe": recipe, "force": True})

    def under_inductor(graph: fx.GraphModule, inputs: Any) -> Any:
        return inductor.compile_fx(graph, inputs, inner_compile=Fp8Flops().compile)

    # FLOPs and breaks are counted on the CPU, where each of our matmuls stays one op.
    trial, flops = Trial(architecture, "cpu"), Fp8Flops()
    with WeightFlops(_counted_weights(trial.model, architecture.aside)) as wanted:
        trial.forward(trial.model)
    with mock.patch.object(inductor, "generate_code", flops.compile):
        got, graphs = trial.compiled_step(fp8)
        share = flops.total / wanted.total
        extra_breaks = graphs - trial.compiled_step(under_inductor)[1] if graphs > 1 else 0
        if device != "cpu":
            trial = Trial(architecture, device)
            got = got if codegen else trial.compiled_step(fp8)[0]
    if codegen:
        got, _ = trial.compiled_step(fp8)
    idle = _idle_experts(trial.model)
    reference = Trial(architecture, "cpu", exact=True)
    exact, plain = reference.step(reference.model), trial.step(trial.model)
    decibels = [measure.sqnr(*pair) for x in (got, plain) for pair in zip(exact, x, strict=True)]
    return Result(name, share, graphs, extra_breaks, idle, *decibels)


def _counted_weights(model: nn.Module, aside: tuple[str, ...]) -> set[Tensor]:
    named = list(model.named_parameters(remove_duplicate=False))
    left_out = {p for name, p in named if any(fnmatchcase(name, glob) for glob in aside)}
    return {p for _, p in named} - left_out


def _idle_experts(model: nn.Module) -> int:
    """The experts that the last step gave no gradient."""
    idle = set()
    for name, p in model.named_parameters():
        owner = name.partition("experts.")
        if owner[1] and p.dim() == 3:
            idle |= {(owner[0], i) for i, grad in enumerate(p.grad) if not grad.any()}
        elif owner[1] and p.grad is None:
            idle.add((owner[0], owner[2].partition(".")[0]))
    return len(idle)


def shortfall(result: Result, recipe: str) -> str | None:
    # A recipe that leaves matmuls in high precision has no figure to reach.
    is_whole = all(getattr(RECIPES[recipe], role) for role in ROLES)
    if is_whole and not LEAST_SHARE <= result.fp8_share <= 1:
        return f"{result.model}: {result.fp8_share:.1%} of its weight matmuls' FLOPs ran in FP8"
    if result.extra_breaks > 0:
        return f"{result.model}: it has graph breaks that Inductor has not"
    return None


HEADER = (
    f"{'':18}{'FLOPs':>7}{'':8}{'extra':>8}{'idle':>9}{'SQNR in dB (bf16)':>30}\n"
    f"{'model':18}{'in FP8':>7}{'graphs':>8}{'breaks':>8}{'experts':>9}"
    f"{'output':>15}{'gradients':>15}"
)


def row(x: Result) -> str:
    return (
        f"{x.model:18}{x.fp8_share:7.1%}{x.graphs:8}{x.extra_breaks:8}{x.idle_experts or '':9}"
        f"{x.output_db:8.1f} ({x.bf16_output_db:4.1f}){x.gradient_db:8.1f} "
        f"({x.bf16_gradient_db:4.1f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=ZOO, default=list(ZOO), metavar="NAME")
    parser.add_argument("--recipe", choices=RECIPES, default="rowwise")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--codegen",
        action=argparse.BooleanOptionalAction,
        help="run generated code, and not op by op; the default on a GPU",
    )
    args = command.parse(parser, needs_gpu=False, peer=None)
    codegen = args.device != "cpu" if args.codegen is None else args.codegen
    warnings.filterwarnings("ignore", "FP8 is emulated on the CPU|Dynamo detected a call")
    print(HEADER)
    results = []
    for name in args.models:
        if importlib.util.find_spec(ZOO[name].library) is None:
            print(f"{name:18}left out: pip install {ZOO[name].library}")
            continue
        results.append(run(name, args.recipe, args.device, codegen))
        print(row(results[-1]), flush=True)
    command.write_json(args, results)
    sys.exit("\n".join(filter(None, (shortfall(x, args.recipe) for x in results))) or None)


if __name__ == "__main__":
    main()
