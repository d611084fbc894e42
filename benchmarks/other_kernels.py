"""Whether the ops that stay in bf16 train as fast as under plain Inductor, at real widths.

A small FP8 linear runs beside each model, so that the backend compiles as it does for FP8. All of
the model stays in bf16. The times are those of the kernels that Inductor generates.

python -m benchmarks.other_kernels [--models ...] [--json FILE]
"""

import argparse
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fp8_compile  # noqa: F401  (registers the backend in a checkout that is not installed)
from benchmarks import command, measure
from benchmarks.long_inputs import flux, noise

Job = tuple[nn.Module, dict[str, Any]]
TEXT = {"num_hidden_layers": 1, "vocab_size": 1024, "pad_token_id": 0}


def of_transformers(name: str, **settings: Any) -> nn.Module:
    """Each config's default widths are those of a published model."""
    kind = getattr(import_module("transformers"), name)
    return kind(kind.config_class(**settings))


def text(name: str, length: int = 2048, **settings: Any) -> Job:
    ids = torch.randint(1024, (8192 // length, length))
    return of_transformers(name, **TEXT, **settings), {"input_ids": ids, "use_cache": False}


def vit() -> Job:
    model = of_transformers("ViTModel", num_hidden_layers=1)
    return model, {"pixel_values": noise(64, 3, 224, 224)}


def dit() -> Job:
    model = import_module("diffusers").DiTTransformer2DModel(num_layers=1)
    steps, labels = torch.randint(1000, (2, 32))
    return model, {"hidden_states": noise(32, 4, 32, 32), "timestep": steps, "class_labels": labels}


JOBS = {
    "llama": partial(text, "LlamaModel"),
    "qwen3": partial(text, "Qwen3Model"),
    "gemma3": partial(text, "Gemma3TextModel"),
    "gpt2": partial(text, "GPT2Model", 1024),
    "bert": partial(text, "BertModel", 512),
    "t5": partial(text, "T5EncoderModel", 512, d_model=1024, d_ff=4096, num_heads=16),
    "qwen3-moe": partial(text, "Qwen3MoeModel", experts_implementation="grouped_mm"),
    "deepseek-v3": partial(text, "DeepseekV3Model", 1024),
    "vit": vit,
    "dit": dit,
    "flux": flux,
}


class WithLinear(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.beside = model, nn.Linear(16, 16, bias=False)

    def forward(self, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        return self.beside(torch.ones_like(self.beside.weight)), self.model(**inputs)[0]


def compare(name: str) -> dict[str, Any]:
    torch.compiler.reset()
    with torch.device("cuda"):
        inner, inputs = JOBS[name]()
        model = WithLinear(inner).bfloat16().eval()

    def step(compiled: Any) -> None:
        model.zero_grad()
        (output := compiled(inputs)[1]).backward(output.detach())

    ours: Any = {"backend": "fp8", "options": {"include": "beside", "force": True}}
    steps = [partial(step, torch.compile(model, dynamic=False, **x)) for x in ({}, ours)]
    # Before torch 2.14, cuDNN's backward reads out of bounds for Flux under plain Inductor.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if name == "flux" else nullcontext():
        for own in steps:
            own()
        plain, found = (
            sum(ms for kernel, (ms, _) in measure.kernel_ms(own).items() if "triton_" in kernel)
            for own in steps
        )
    print(f"{name:14}Inductor {plain:7.3f} ms, ours {found:7.3f} ms {plain / found:6.2f}x")
    return {"model": name, "inductor_ms": plain, "ms": found, "speedup": plain / found}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=JOBS, default=list(JOBS))
    args = command.parse(parser, peer=None)
    command.write_json(args, list(map(compare, args.models)))


if __name__ == "__main__":
    main()
