"""Serve images, video and a long prompt: bf16 Inductor, torchao, and fp8 after `quantize_`.

python -m benchmarks.long_inputs [--models ...] [--json FILE]
"""

import argparse
import copy
from functools import partial
from typing import Any

import torch
from torch import nn

import fp8_compile
from benchmarks import command, contenders, measure
from benchmarks.contenders import BASELINE, SAGE
from benchmarks.models import SIZES, blocks

Job = tuple[nn.Module, dict[str, Any]]
PEER = "torchao rowwise"


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def flux() -> Job:
    """One double and two single blocks of FLUX.1, at 1024 x 1024."""
    from diffusers import FluxTransformer2DModel

    return FluxTransformer2DModel(num_layers=1, num_single_layers=2), {
        "hidden_states": noise(1, 4096, 64),
        "encoder_hidden_states": noise(1, 512, 4096),
        "pooled_projections": noise(1, 768),
        "timestep": torch.tensor([0.5]).bfloat16(),
        "img_ids": torch.randint(64, (4096, 3)).bfloat16(),
        "txt_ids": torch.zeros(512, 3).bfloat16(),
    }


def wan() -> Job:
    """Two blocks of Wan 2.1 14B, on 81 frames of 480 x 832."""
    from diffusers import WanTransformer3DModel

    return WanTransformer3DModel(num_layers=2), {
        "hidden_states": noise(1, 16, 21, 60, 104),
        "encoder_hidden_states": noise(1, 512, 4096),
        "timestep": torch.tensor([500]),
    }


def prompt() -> Job:
    """Two Llama-3-8B blocks, on 32768 tokens."""
    return blocks(SIZES["llama3-8b"]), {"input": noise(1, 32768, 4096)}


JOBS = {"flux": flux, "wan": wan, "prompt": prompt}


@torch.no_grad()
def compare(name: str, profile: bool) -> list[dict[str, Any]]:
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, inputs = JOBS[name]()
    model, compile = model.bfloat16().eval(), partial(torch.compile, dynamic=False)
    compiled = {BASELINE: compile(model)}
    if command.HAS_TORCHAO and contenders.runs(PEER):
        contenders.prepare(PEER, converted := copy.deepcopy(model), least_side=512)
        compiled[PEER] = compile(converted)
        if contenders.sage_runs():
            backend = contenders.with_sage_attention
            compiled[f"torchao, {SAGE}"] = compile(converted, backend=backend)
    fp8_compile.quantize_(quantized := copy.deepcopy(model))
    for who, attention in (("fp8", False), ("fp8 with attention", True)):
        compiled[who] = compile(quantized, backend="fp8", options={"attention": attention})
    steps = {who: partial(own, **inputs) for who, own in compiled.items()}
    outputs = {who: step()[0] for who, step in steps.items()}
    ms, results = measure.interleaved_ms(steps, rounds=3, calls=3), []
    for who, step in steps.items():
        if profile:
            print(f"\n{name}, {who}\n{measure.kernel_profile(step, calls=1)}")
        speedup, db = ms[BASELINE] / ms[who], measure.sqnr(outputs[BASELINE], outputs[who])
        print(f"{name:8}{who:24}{ms[who]:8.2f} ms{speedup:7.2f}x{db:7.1f} dB", flush=True)
        results.append({"model": name, "contender": who, "ms": ms[who], "speedup": speedup})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    args = command.parse(parser)
    command.write_json(args, [x for name in args.models for x in compare(name, args.profile)])


if __name__ == "__main__":
    main()
