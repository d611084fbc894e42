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

import fp8_compile
from benchmarks import command, measure
from benchmarks.contenders import trains_with_torchao

RECIPES = ("rowwise", "tensorwise")
BASELINE = "bf16 Inductor"
HEADS = ("lm_head", "classifier")

LLAMA_8B: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
Batch = dict[str, Any]


def language_model(config: Any, shape: tuple[int, int], **settings: Any) -> tuple[Any, Batch]:
    settings.setdefault("dtype", torch.bfloat16)
    ids = torch.randint(config.vocab_size, shape)
    model = transformers.AutoModelForCausalLM.from_config(config, **settings)
    return model, {"input_ids": ids, "labels": ids, "use_cache": False}


def llama() -> tuple[Any, Batch]:
    sizes = {**LLAMA_8B, "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=16, tie_word_embeddings=True)
    return language_model(config, (4, 2048))


def qwen() -> tuple[Any, Batch]:
    config = transformers.Qwen2Config(
        hidden_size=3584,
        intermediate_size=18944,
        num_hidden_layers=4,
        num_attention_heads=28,
        num_key_value_heads=4,
        vocab_size=152064,
    )
    return language_model(config, (4, 2048))


def vit() -> tuple[Any, Batch]:
    config = transformers.ViTConfig(
        hidden_size=1024,
        intermediate_size=4096,
        num_hidden_layers=24,
        num_attention_heads=16,
        num_labels=1000,
    )
    images, labels = torch.randn(64, 3, 224, 224).bfloat16(), torch.randint(1000, (64,))
    model = transformers.ViTForImageClassification(config).bfloat16()
    return model, {"pixel_values": images, "labels": labels}


def gpt2() -> tuple[Any, Batch]:
    config = transformers.GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    return language_model(config, (16, 1024), dtype=torch.float32)


def lora() -> tuple[Any, Batch]:
    """An eighth of Llama-3-8B, in blocks and in vocabulary, with checkpointing."""
    import peft

    config = transformers.LlamaConfig(**LLAMA_8B, num_hidden_layers=4, vocab_size=16032)
    model, batch = language_model(config, (4, 2048))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    adapters = peft.LoraConfig(r=16, target_modules="all-linear")
    return peft.get_peft_model(model, adapters, autocast_adapter_dtype=False), batch


def moe() -> tuple[Any, Batch]:
    """Two blocks of Qwen3-30B-A3B, with a small vocabulary."""
    config = transformers.Qwen3MoeConfig(
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        head_dim=128,
        num_attention_heads=32,
        num_key_value_heads=4,
        num_hidden_layers=2,
        vocab_size=6400,
    )
    return language_model(config, (8, 2048), experts_implementation="grouped_mm")


# These are compiled block by block, and the others as a whole. torchao runs beside the first kind.
BY_BLOCKS = {"llama3.2-1b": llama, "qwen2.5-7b-4-layers": qwen, "vit-large": vit}
MODELS = {**BY_BLOCKS, "gpt2": gpt2, "lora": lora, "moe": moe}


def contenders(
    model: nn.Module, recipes: Sequence[str], mode: str | None, has_peer: bool
) -> Iterator[tuple[str, Any, dict]]:
    """Each has a model of its own, and its arguments to `compile`."""
    for recipe in recipes:
        if has_peer and trains_with_torchao(recipe):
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


def compiled(model: Any, arguments: dict[str, Any], by_blocks: bool) -> Any:
    """`enable` compiles each block and the loss, so the other contenders do that too."""
    if not by_blocks:
        return torch.compile(model, dynamic=False, **arguments)
    if "options" in arguments:
        return fp8_compile.enable(model, arguments["options"])
    for block in next(x for x in model.modules() if isinstance(x, nn.ModuleList)):
        block.compile(dynamic=False, **arguments)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return model


def training_step(model: Any, batch: Batch) -> measure.Step:
    """A model with float32 weights runs under autocast."""
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=trained[0].dtype == torch.float32):
            loss = model(**batch).loss
        loss.backward()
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
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, batch = MODELS[name]()
    steps = {
        who: training_step(compiled(own, arguments, name in BY_BLOCKS), batch)
        for who, own, arguments in contenders(model, recipes, mode, name in BY_BLOCKS)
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
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES[:1])
    parser.add_argument("--mode", choices=["reduce-overhead"], help="for every contender")
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    args = command.parse(parser)
    results = [
        x for name in args.models for x in compare(name, args.recipes, args.mode, args.profile)
    ]
    command.write_json(args, results)


if __name__ == "__main__":
    main()
