"""Qwen3-30B-A3B, cut to a few layers and loaded from block-scaled FP8, beside its bf16 original.

python -m benchmarks.pretrained [--tokens ...] [--layers 4] [--profile] [--json FILE]

The weights are random, and the folder has the layout of Qwen's own FP8 releases. A step runs every
layer's experts with their routing, under CUDA graphs, so that the L2 cache cannot hold the weights.
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import fp8_compile
from benchmarks import command, measure

QWEN3_30B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
SETTINGS = {"dtype": torch.bfloat16, "experts_implementation": "grouped_mm"}
BLOCK = 128


def by_blocks(key: str, matrix: Tensor) -> dict[str, Tensor]:
    blocks = matrix.float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scale = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    data = (blocks / scale).to(torch.float8_e4m3fn).view(matrix.shape)
    return {f"{key}.weight": data, f"{key}.weight_scale_inv": scale[:, 0, :, 0].contiguous()}


def write_fp8_folder(model: Any, folder: str) -> None:
    tensors = {}
    for key, x in model.state_dict().items():
        owner, _, name = key.rpartition(".")
        if owner.endswith("experts"):
            parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
            for number, expert in enumerate(x):
                for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                    tensors |= by_blocks(f"{owner}.{number}.{part}", matrix)
        else:
            tensors |= by_blocks(owner, x) if owner.endswith("_proj") else {key: x}
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    config = copy.deepcopy(model.config)
    config.quantization_config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
    }
    config.save_pretrained(folder)


def build(config: Qwen3MoeConfig, device: str = "cuda") -> tuple[dict[str, Any], dict[str, float]]:
    """Both models, and what they take in memory."""
    torch.manual_seed(0)
    with torch.device(device):
        original = AutoModelForCausalLM.from_config(config, **SETTINGS).eval()
    figures = {"bf16_mib": torch.cuda.memory_allocated() / 2**20}
    with tempfile.TemporaryDirectory() as folder:
        write_fp8_folder(original, folder)
        start = time.perf_counter()
        loaded = fp8_compile.from_pretrained(
            AutoModelForCausalLM, folder, device_map=device, **SETTINGS
        )
        figures["load_seconds"] = time.perf_counter() - start
    figures["fp8_mib"] = torch.cuda.memory_allocated() / 2**20 - figures["bf16_mib"]
    # These stay in bf16, and are a far larger share of a few layers than of all 48.
    figures["embedding_and_head_mib"] = 2 * original.lm_head.weight.nbytes / 2**20
    return {"bf16": original, "fp8": loaded}, figures


@torch.no_grad()
def compare(models: Mapping[str, Any], tokens: int, profile: bool) -> dict[str, float]:
    torch.compiler.reset()
    config = models["bf16"].config
    with torch.device(models["bf16"].device):
        x = torch.randn(tokens, config.hidden_size, dtype=torch.bfloat16)
        scores, picks = torch.randn(tokens, config.num_experts).topk(config.num_experts_per_tok)
    gates = scores.softmax(-1).bfloat16()

    def step(layers: Sequence[nn.Module]) -> list[Tensor]:
        return [experts(x, picks, gates) for experts in layers]

    steps = {}
    for name, backend in (("bf16", "inductor"), ("fp8", "fp8")):
        layers = [layer.mlp.experts for layer in models[name].model.layers]
        compile = partial(torch.compile, backend=backend, dynamic=False, fullgraph=True)
        steps[name] = partial(step, list(map(compile, layers)))
    db = min(map(measure.sqnr, steps["bf16"](), steps["fp8"]()))
    steps = {name: measure.graphed(run) for name, run in steps.items()}
    ms = measure.interleaved_ms(steps, rounds=5, calls=3 if tokens > 1024 else 20)
    if profile:
        for name, run in steps.items():
            print(f"\n{tokens} tokens, {name}\n{measure.kernel_profile(run, calls=2)}")
    times = {f"{name}_ms": each for name, each in ms.items()}
    return {"tokens": tokens, **times, "speedup": ms["bf16"] / ms["fp8"], "output_db": db}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", nargs="+", type=command.positive, default=[1, 16, 8192])
    parser.add_argument("--layers", type=command.positive, default=4)
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    args = command.parse(parser, peer=None)
    models, memory = build(Qwen3MoeConfig(**QWEN3_30B, num_hidden_layers=args.layers))
    bf16, fp8, floats = (memory[f"{x}_mib"] for x in ("bf16", "fp8", "embedding_and_head"))
    print(
        f"Loaded in {memory['load_seconds']:.1f} s. It takes {fp8:.0f} MiB against {bf16:.0f}: "
        f"{fp8 / bf16:.3f} of bf16, and {(fp8 - floats) / (bf16 - floats):.3f} in the layers."
    )
    print(f"{'tokens':>8}{'bf16 ms':>10}{'FP8 ms':>10}{'speed':>8}{'SQNR dB':>9}", flush=True)
    results = [memory]
    for tokens in args.tokens:
        results.append(compare(models, tokens, args.profile))
        row = "{tokens:8}{bf16_ms:10.3f}{fp8_ms:10.3f}{speedup:7.2f}x{output_db:9.1f}"
        print(row.format(**results[-1]), flush=True)
    command.write_json(args, results)


if __name__ == "__main__":
    main()
