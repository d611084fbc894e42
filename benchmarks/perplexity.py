"""Perplexity of pretrained models under each serving recipe, beside bf16 and torchao.

python -m benchmarks.perplexity [--models ...] [--windows N] [--head] [--json FILE]

It runs on the CPU, on the prose of Python's language reference. torchao's FP8 matmuls need a GPU,
so its own quantizer rounds each operand and the product is taken in float32, as ours is there.
With --head, only the head is quantized, and its logits are compared with those of float32.
"""

import argparse
import copy
import math
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import fp8_compile
from benchmarks import command, contenders

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
RECIPES = ("rowwise", "tensorwise", "weight_only")
WINDOW = 512
# The dtype of each head, which is that of its logits too, and its `quantize_head`.
HEADS = {
    "float32, True": (torch.float32, True),
    "float32, plain": (torch.float32, "plain"),
    "bf16": (torch.bfloat16, False),
    "bf16, True": (torch.bfloat16, True),
}


@dataclass
class Result:
    model: str
    contender: str
    perplexity: float
    # Over bf16, with its standard error across windows.
    change_percent: float
    error_percent: float


@dataclass
class HeadResult:
    model: str
    head: str
    kl: float
    same_top_percent: float


def round_with_torchao(x: Tensor, recipe: str) -> Tensor:
    from torchao.quantization import Float8Tensor, PerRow, PerTensor

    granularity = PerTensor() if recipe == "tensorwise" else PerRow()
    return Float8Tensor.from_hp(x.contiguous(), granularity=granularity).dequantize(torch.float32)


def torchao_linear(weight: Tensor, bias: Tensor | None, recipe: str, x: Tensor) -> Tensor:
    rounded = x.float() if recipe == "weight_only" else round_with_torchao(x, recipe)
    return F.linear(rounded, weight, None if bias is None else bias.float()).to(x.dtype)


def convert(name: str, model: nn.Module) -> nn.Module:
    way, recipe = name.split()
    torch.compiler.reset()
    for block in next(part for part in model.modules() if isinstance(part, nn.ModuleList)):
        if way == "fp8":
            block.compile(**contenders.prepare(name, block))
        for layer in block.modules() if way == "torchao" else ():
            if isinstance(layer, nn.Linear | Conv1D):
                weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
                weight = round_with_torchao(weight, recipe)
                layer.forward = partial(torchao_linear, weight, layer.bias, recipe)
    return model


def read_windows(model_name: str, count: int) -> Tensor:
    text = "\n".join(topics[key] for key in sorted(topics))
    ids = AutoTokenizer.from_pretrained(model_name)(text, return_tensors="pt", verbose=False)
    windows = ids.input_ids[0].unfold(0, WINDOW, WINDOW)
    return windows[:: max(1, len(windows) // count)][:count, None]


@torch.no_grad()
def compare_heads(model_name: str, count: int) -> list[HeadResult]:
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).eval()
    windows = read_windows(model_name, count)
    hidden = [model.base_model(x, use_cache=False).last_hidden_state[0] for x in windows]
    results = []
    for name, (dtype, option) in HEADS.items():
        head = nn.Sequential(OrderedDict(lm_head=copy.deepcopy(model.lm_head))).to(dtype)
        if option:
            fp8_compile.quantize_(head, {"quantize_head": option})
            torch.compiler.reset()
            # Each token gets the logits that it would get in a step of decoding.
            head.compile(backend="fp8", options={"force": True})
        kl, same = 0.0, 0.0
        for x in hidden:
            exact, got = model.lm_head(x).log_softmax(1), head(x.to(dtype)).float().log_softmax(1)
            kl += float(F.kl_div(got, exact, log_target=True, reduction="batchmean"))
            same += float((got.argmax(1) == exact.argmax(1)).float().mean())
        results.append(HeadResult(model_name, name, kl / len(hidden), 100 * same / len(hidden)))
        print(f"{name:24}KL {results[-1].kl:.5f}, same top {results[-1].same_top_percent:.2f}%")
    return results


@torch.no_grad()
def compare(model_name: str, recipes: list[str], count: int) -> list[Result]:
    windows = read_windows(model_name, count)
    original = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16).eval()
    # Rounding the logits to bfloat16 would add more noise than FP8 does.
    head = original.lm_head.weight.float()

    results, exact = [], None
    for name in contenders.names(recipes, ("torchao", "fp8")):
        body = convert(name, copy.deepcopy(original.base_model))
        hidden = (body(window, use_cache=False).last_hidden_state[0, :-1] for window in windows)
        pairs = zip(hidden, windows, strict=True)
        losses = torch.stack([F.cross_entropy(h.float() @ head.T, w[0, 1:]) for h, w in pairs])
        exact = losses if exact is None else exact
        change = losses - exact
        figures = 100 * math.expm1(change.mean()), 100 * float(change.std()) / len(change) ** 0.5
        label = "bf16" if name == contenders.BASELINE else name
        results.append(Result(model_name, label, math.exp(losses.mean()), *figures))
        print(
            f"{label:24}{results[-1].perplexity:8.3f}  {figures[0]:+.2f}% +- {figures[1]:.2f}",
            flush=True,
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=MODELS, help="hub names or folders")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--windows", type=int, default=24, help=f"of {WINDOW} tokens each")
    parser.add_argument("--head", action="store_true", help="measure quantize_head instead")
    args = command.parse(parser, needs_gpu=False)
    if args.windows < 2:
        parser.error("--windows must be at least 2")
    results: list[Result | HeadResult] = []
    for model_name in args.models:
        print(f"\n{model_name}")
        if args.head:
            results += compare_heads(model_name, args.windows)
        else:
            results += compare(model_name, args.recipes, args.windows)
    command.write_json(args, results)


if __name__ == "__main__":
    main()
