"""Checks each recipe on a card: which matmuls it uses, how accurate it is, and how fast."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile.config import devices
from fp8_compile.config.recipes import RECIPES, block_of
from fp8_compile.config.selection import lacks
from fp8_compile.config.weight_format import format_of

FEATURES = 8192
TOKENS = {"training": 16384, "decoding": 16}
# FP8's noise is from 24 to 32 dB below the signal. With less noise, FP8 did not run.
DECIBELS = 22, 35


def uses(name: str, facts: devices.Device) -> str:
    """A description of the matmuls that a recipe uses on a card."""
    recipe = RECIPES[name]
    if lack := lacks(facts, recipe):
        return f"not offered: {lack}"
    assert recipe.output is not None
    left = recipe.output.left
    most = facts.own_tokens(left is None, FEATURES, bool(block_of(left)))
    few = f"our kernel to serve up to {most} tokens"
    if left is None:
        return f"a plain matmul of the dequantized weight; {few}"
    has_vendor = not block_of(left) or (
        facts.has_vendor_blocks and (facts.mx if format_of(left).is_mxfp8 else facts.wgmma)
    )
    ours = "our Gluon matmul" if block_of(left) and facts.wgmma else "our Triton matmul"
    return f"torch._scaled_mm, else {ours}; {few}" if has_vendor else f"{ours}; {few}"


def trials(facts: devices.Device) -> list[tuple[str, str]]:
    """The recipes to run on a card, each with a phase: "training" or "decoding"."""
    offered = {name: recipe for name, recipe in RECIPES.items() if not lacks(facts, recipe)}
    training = [(name, "training") for name, recipe in offered.items() if recipe.grad_input]
    # Decoding runs only the first of the recipes that have the same forward.
    forwards = {recipe.output: name for name, recipe in reversed(offered.items())}
    return training + [(name, "decoding") for name in offered if name in forwards.values()]


def verify(name: str, phase: str, device: torch.device) -> str:
    plain, ours = _steps(name, phase, device)
    found = [_decibels(*pair) for pair in zip(plain(), ours(), strict=True)]
    shown = ", ".join(f"{x:.1f}" for x in found) + " dB"
    low, high = DECIBELS
    if not (all(x > low for x in found) and found[0] < high):
        raise AssertionError(f"Against bfloat16 it has {shown}. FP8 has from {low} to {high} dB.")
    return shown


def timing(name: str, phase: str, device: torch.device) -> str:
    from triton.testing import do_bench, do_bench_cudagraph

    steps, timer = _steps(name, phase, device), do_bench
    if phase == "decoding":
        timer = do_bench_cudagraph
        # This timer uses its own stream and waits for no other, so earlier work must finish first.
        for step in steps:
            step()[0].cpu()
        # Otherwise an earlier trial's kernels might be unloaded in the middle of the capture.
        gc.collect()
    plain, ours = (timer(step, return_mode="median") for step in steps)
    title = f"{name}, {phase}, {TOKENS[phase]} tokens"
    return f"{title:44}{ours:8.3f} ms, bfloat16 {plain:.3f} ms: {plain / ours:.2f}x"


def _steps(name: str, phase: str, device: torch.device) -> list[Callable[[], list[Tensor]]]:
    """Two functions that run one linear, in bfloat16 and in FP8, for its output and gradients."""
    torch.compiler.reset()
    like: dict[str, Any] = {"device": device, "dtype": torch.bfloat16}
    model = nn.Sequential(nn.Linear(FEATURES, FEATURES, bias=False, **like))
    x, grad_output = (torch.randn(TOKENS[phase], FEATURES, **like) for _ in range(2))
    leaves = x.requires_grad_(phase == "training"), *model.parameters()

    def step(run: Any) -> list[Tensor]:
        with torch.set_grad_enabled(x.requires_grad):
            output = run(x)
        gradients = torch.autograd.grad(output, leaves, grad_output) if x.requires_grad else ()
        return [output.detach(), *gradients]

    options: dict[str, Any] = {"recipe": name, "force": True, "cache_weights": phase == "decoding"}
    compiled = torch.compile(model, backend="fp8", dynamic=False, options=options)
    return [lambda: step(model), lambda: step(compiled)]


def _decibels(exact: Tensor, got: Tensor) -> float:
    return (20 * (exact.float().norm() / (got.float() - exact).norm()).log10()).item()
