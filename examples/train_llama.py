"""Train an unmodified Hugging Face Llama on Python's own library sources, in bf16 and in FP8.

python examples/train_llama.py [--recipe rowwise] [--steps N]
"""

import argparse
import copy
import math
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import LlamaConfig, LlamaForCausalLM

import fp8_compile

HELD_OUT_BATCHES = 8
UNTIMED_STEPS = 3


class Size(NamedTuple):
    width: int
    layers: int
    batch: int
    length: int
    steps: int
    learning_rate: float


SIZES = {
    "cuda": Size(width=2048, layers=4, batch=16, length=1024, steps=300, learning_rate=1e-4),
    "cpu": Size(width=128, layers=2, batch=8, length=128, steps=100, learning_rate=1e-3),
}


class Run(NamedTuple):
    losses: list[float]
    held_out_loss: float
    tokens_per_second: float


def read_text() -> Tensor:
    """The standard library's top-level modules. Each byte is a token."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return torch.frombuffer(bytearray(b"".join(f.read_bytes() for f in files)), dtype=torch.uint8)


def make_batches(text: Tensor, size: Size, count: int) -> Tensor:
    windows = text.unfold(0, size.length, 1)
    starts = torch.randint(len(windows), (count, size.batch))
    return windows[starts].long()


def make_model(size: Size) -> nn.Module:
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=size.width,
        intermediate_size=4 * size.width,
        num_hidden_layers=size.layers,
        num_attention_heads=size.width // 64,
        num_key_value_heads=max(1, size.width // 256),
        max_position_embeddings=size.length,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def train(name: str, model: Any, batches: Tensor, held_out: Tensor, learning_rate: float) -> Run:
    """Mixed-precision AdamW with a warm-up and a cosine decay."""
    steps, device = len(batches), batches.device.type
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_and_decay(steps))

    def loss_of(batch: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16):
            return model(input_ids=batch, labels=batch).loss

    losses = []
    for step, batch in enumerate(tqdm(batches, desc=name, unit="step")):
        if step == UNTIMED_STEPS:  # The first steps compile.
            start = now(device)
        loss = loss_of(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    speed = batches[UNTIMED_STEPS:].numel() / (now(device) - start)
    # With gradients on, which spares a second compile.
    held_out_loss = sum(loss_of(batch).item() for batch in held_out) / len(held_out)
    return Run(torch.stack(losses).tolist(), held_out_loss, speed)


def warm_up_and_decay(steps: int) -> Callable[[int], float]:
    return lambda step: min(1, 10 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2


def now(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    recipes = ("rowwise", "tensorwise", "rowwise_with_gw_hp")
    parser.add_argument("--recipe", choices=recipes, default="rowwise")
    parser.add_argument("--steps", type=int, help="default: 300 on a GPU, 100 on the CPU")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = SIZES[device]
    steps = size.steps if args.steps is None else args.steps
    if steps <= UNTIMED_STEPS:
        parser.error(f"--steps must be more than {UNTIMED_STEPS}")

    torch.manual_seed(0)
    text = read_text()
    cut = len(text) * 19 // 20
    batches = make_batches(text[:cut], size, steps).to(device)
    held_out = make_batches(text[cut:], size, HELD_OUT_BATCHES).to(device)
    with torch.device(device):
        model = make_model(size)
    parameters = sum(p.numel() for p in model.parameters())
    print(f"{parameters / 1e6:.1f}M parameters, {batches[0].numel()} tokens a step, on {device}")

    data = batches, held_out, size.learning_rate
    bf16 = train("bf16", torch.compile(copy.deepcopy(model)), *data)
    with fp8_compile.capture() as report:
        fast = torch.compile(model, backend="fp8", options={"recipe": args.recipe})
        fp8 = train("fp8", fast, *data)

    print(f"\n{report}\n")
    print(f"{'':6}{'first losses':22}{'last losses':22}{'held out':>8}{'tokens/s':>12}")
    for name, run in (("bf16", bf16), ("fp8", fp8)):
        first, last = (" ".join(f"{x:.3f}" for x in e) for e in (run.losses[:3], run.losses[-3:]))
        print(f"{name:6}{first:22}{last:22}{run.held_out_loss:8.4f}{run.tokens_per_second:12,.0f}")
    print(
        f"\nFP8 against bf16: {fp8.tokens_per_second / bf16.tokens_per_second:.2f}x the speed, "
        f"held-out loss {fp8.held_out_loss / bf16.held_out_loss - 1:+.2%}"
    )


if __name__ == "__main__":
    main()
