"""Whole training steps of unmodified Hugging Face models, with AdamW: bf16, torchao and fp8.

python -m benchmarks.steps [--models ...] [--recipes ...] [--json FILE]
"""

import argparse
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import nn

import fp8_compile  # noqa: F401  (registers the backend in a checkout that is not installed)
from benchmarks import command, measure
from benchmarks.contenders import trains_with_torchao

RECIPES = ("rowwise", "tensorwise")
BASELINE = "bf16 Inductor"
HEADS = ("lm_head", "classifier")

CONFIGS = {
    "llama3.2-1b": transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        tie_word_embeddings=True,
    ),
    "qwen2.5-7b-4-layers": transformers.Qwen2Config(
        hidden_size=3584,
        intermediate_size=18944,
        num_hidden_layers=4,
        num_attention_heads=28,
        num_key_value_heads=4,
        vocab_size=152064,
    ),
    "vit-large": transformers.ViTConfig(
        hidden_size=1024,
        intermediate_size=4096,
        num_hidden_layers=24,
        num_attention_heads=16,
        num_labels=1000,
    ),
}


def model_and_batch(config: Any) -> tuple[nn.Module, dict[str, Any]]:
    """With random weights, and 64 images or 8192 tokens."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        if isinstance(config, transformers.ViTConfig):
            images, labels = torch.randn(64, 3, 224, 224).bfloat16(), torch.randint(1000, (64,))
            model = transformers.ViTForImageClassification(config).bfloat16()
            return model, {"pixel_values": images, "labels": labels}
        ids = torch.randint(config.vocab_size, (4, 2048))
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return model, {"input_ids": ids, "labels": ids, "use_cache": False}


def contenders(
    model: nn.Module, recipes: Sequence[str], mode: str | None
) -> Iterator[tuple[str, Any, dict]]:
    """Each has a model of its own, and its arguments to `compile`."""
    for recipe in recipes:
        if trains_with_torchao(recipe):
            from torchao.float8 import Float8LinearConfig, convert_to_float8_training

            swapped = convert_to_float8_training(
                copy.deepcopy(model),
                config=Float8LinearConfig.from_recipe_name(recipe),
                module_filter_fn=lambda _, fqn: fqn not in HEADS,
            )
            yield f"torchao {recipe}", swapped, {"mode": mode}
        if command.recipe_runs(name := f"fp8 {recipe}", recipe):
            yield (
                name,
                copy.deepcopy(model),
                {"backend": "fp8", "options": {"recipe": recipe, "mode": mode}},
            )
    yield BASELINE, model, {"mode": mode}


def training_step(model: Any, batch: dict[str, Any], arguments: dict[str, Any]) -> measure.Step:
    """Each block is compiled, and so is the loss. The head stays in bf16."""
    for block in next(x for x in model.modules() if isinstance(x, nn.ModuleList)):
        block.compile(dynamic=False, **arguments)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    # A CUDA graph is recorded on the second call.
    step()
    step()
    return step


def compare(
    name: str, recipes: Sequence[str], mode: str | None, profile: bool
) -> list[dict[str, Any]]:
    torch.compiler.reset()
    model, batch = model_and_batch(CONFIGS[name])
    steps = {
        who: training_step(own, batch, arguments)
        for who, own, arguments in contenders(model, recipes, mode)
    }
    ms = measure.interleaved_ms(steps, rounds=5, calls=4)
    for who, step in steps.items():
        if profile:
            print(f"\n{name}, {who}\n{measure.kernel_profile(step, calls=1)}")
        print(f"{name:22}{who:20}{ms[who]:8.1f} ms{ms[BASELINE] / ms[who]:7.2f}x", flush=True)
    return [
        {"model": name, "contender": who, "ms": ms[who], "speedup": ms[BASELINE] / ms[who]}
        for who in steps
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES[:1])
    parser.add_argument("--mode", choices=["reduce-overhead"], help="for every contender's blocks")
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    args = command.parse(parser)
    results = [
        x for name in args.models for x in compare(name, args.recipes, args.mode, args.profile)
    ]
    command.write_json(args, results)


if __name__ == "__main__":
    main()
