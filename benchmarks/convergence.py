"""Train one Llama on real text in bf16 and under each FP8 training recipe, with several seeds.

python -m benchmarks.convergence --json convergence.json [--text reviews.csv]
python -m benchmarks.convergence_plot convergence.json convergence.svg
"""

import argparse
import math
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import fp8_compile
from benchmarks import command
from benchmarks.corpus import Corpus, make_corpus
from fp8_compile.config import devices
from fp8_compile.config.options import parse_options
from fp8_compile.config.recipes import RECIPES
from fp8_compile.model.caveats import device_caveat

BF16 = "bf16"
EVALUATIONS = 10
# Runs that train at once. One alone would leave the GPU waiting for Python.
AT_ONCE = 3


class Size(NamedTuple):
    width: int
    hidden: int
    layers: int
    vocabulary: int
    batch: int
    length: int
    steps: int
    held_out_steps: int
    learning_rate: float


SIZES = {
    "120m": Size(1024, 2816, 8, 8192, 32, 256, steps=1000, held_out_steps=24, learning_rate=3e-4),
    "toy": Size(128, 256, 2, 512, 8, 64, steps=100, held_out_steps=8, learning_rate=1e-3),
}


class Run(NamedTuple):
    recipe: str
    # Of the first weights and of the order of the text.
    seed: int

    def __str__(self) -> str:
        return f"{self.recipe} seed {self.seed}"


def training_recipes(device: torch.device) -> list[str]:
    """Those that the card does not merely emulate. A CPU emulates all, and gets all."""
    facts = devices.facts(device)
    names = [name for name, recipe in RECIPES.items() if recipe.grad_input is not None]
    if facts is devices.CPU:
        return names
    return [name for name in names if not device_caveat(facts, parse_options({"recipe": name}))]


def make_model(size: Size) -> Any:
    config = LlamaConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.width,
        intermediate_size=size.hidden,
        num_hidden_layers=size.layers,
        num_attention_heads=size.width // 64,
        max_position_embeddings=size.length,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def compiled_loss(model: Any, recipe: str, length: int) -> Callable[[Tensor], Tensor]:
    """All blocks share one compile. They are called from here: `model.forward` has a host sync."""
    body, device = model.model, model.device
    fp8: Any = {"backend": "fp8", "options": {"recipe": recipe, "force": True}}
    settings = {"fullgraph": True, **({} if recipe == BF16 else fp8)}
    for layer in body.layers:
        layer.compile(**settings)
    rotation = body.rotary_emb(body.norm.weight, torch.arange(length, device=device)[None])

    @torch.compile(**settings)
    def head(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = model.lm_head(body.norm(hidden))
        return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten())

    def loss_of(tokens: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            hidden = body.embed_tokens(tokens[:, :-1])
            for layer in body.layers:
                hidden = layer(hidden, position_embeddings=rotation)
            return head(hidden, tokens[:, 1:].contiguous())

    return loss_of


def rate(step: int, steps: int) -> float:
    """A warm-up over the first tenth, then a cosine down to zero."""
    return min(1, 10 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2


def train(
    run: Run, size: Size, corpus: Corpus, device: str, turn: AbstractContextManager[Any]
) -> dict[str, Any]:
    """Compiles at once, and trains when it gets its `turn`."""
    torch.manual_seed(run.seed)
    sequences = corpus.train.flatten(0, 1)
    batches = sequences[torch.randperm(len(sequences))].view_as(corpus.train).to(device).long()
    held_out = corpus.held_out.to(device).long()
    with torch.device(device):
        model = make_model(size)
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, size.learning_rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate(step, size.steps))

    loss_of = compiled_loss(model, run.recipe, size.length)
    with fp8_compile.capture() as report:
        loss_of(batches[0]).backward()
    optimizer.zero_grad()
    if run.recipe != BF16 and sum(op.rewritten for op in report.ops) != 7 * size.layers + 1:
        raise RuntimeError(f"{run} does not run all of its linears in FP8:\n{report}")

    losses, held_out_losses = [], {}
    stops = {math.ceil(size.steps * (n + 1) / EVALUATIONS) for n in range(EVALUATIONS)}
    with turn:
        start = time.perf_counter()
        for step, batch in enumerate(batches, 1):
            loss = loss_of(batch)
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            losses.append(loss.detach())
            if step in stops:
                # With gradients on, so that it is the forward that trains, and no second compile.
                held_out_losses[step] = torch.stack([loss_of(x).detach() for x in held_out]).mean()
        curve = [round(loss, 4) for loss in torch.stack(losses).tolist()]
        seconds = time.perf_counter() - start
    return {
        "name": str(run),
        **run._asdict(),
        "parameters": sum(p.numel() for p in parameters),
        "size": size._asdict(),
        "fp8_matmuls": sum(len(op.matmuls) for op in report.ops),
        "seconds": round(seconds, 1),
        "held_out_steps": list(held_out_losses),
        "held_out_losses": [round(loss.item(), 5) for loss in held_out_losses.values()],
        "losses": curve,
    }


def table(results: list[dict[str, Any]]) -> str:
    """Each recipe's final held-out loss over its seeds. The first recipe is the baseline."""
    final: dict[str, list[float]] = {}
    for result in results:
        final.setdefault(result["recipe"], []).append(result["held_out_losses"][-1])
    baseline = statistics.mean(final[first := results[0]["recipe"]])
    rows = (
        f"{name:22}{min(own):9.4f}{max(own):9.4f}{mean:9.4f}{mean / baseline - 1:+16.2%}"
        for name, own in final.items()
        for mean in [statistics.mean(own)]
    )
    header = f"{'held-out loss':22}{'lowest':>9}{'highest':>9}{'mean':>9}{'against ' + first:>16}"
    return "\n".join([header, *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=SIZES, help="default: 120m on a GPU, toy on the CPU")
    parser.add_argument("--steps", type=int, help="default: 1000, or 100 for toy")
    parser.add_argument(
        "--text",
        type=Path,
        help="a CSV file with a text column, or a folder of .txt and .py files; default: the "
        "sources of this Python and its packages",
    )
    trainable = training_recipes(torch.device("cpu"))
    parser.add_argument("--recipes", nargs="*", choices=trainable, help="default: the card's own")
    parser.add_argument("--seeds", type=command.positive, default=3, help="runs of each recipe")
    parser.add_argument("--jobs", type=int, help="runs that compile at once; default: by the cores")
    args = command.parse(parser, needs_gpu=False, peer=None)
    for name in ("steps", "jobs"):
        if (given := getattr(args, name)) is not None and given < 1:
            parser.error(f"--{name} must be at least 1")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = SIZES[args.size or ("120m" if device == "cuda" else "toy")]
    size = size._replace(steps=args.steps or size.steps)
    if args.recipes is None:
        args.recipes = training_recipes(torch.device(device))
        if emulated := [name for name in trainable if name not in args.recipes]:
            print(f"Left out, since this card only emulates them: {', '.join(emulated)}")
    runs = [
        Run(x, seed) for x in dict.fromkeys([BF16, *args.recipes]) for seed in range(args.seeds)
    ]

    try:
        corpus = make_corpus(
            args.text, size.vocabulary, size.steps, size.held_out_steps, size.batch, size.length
        )
    except ValueError as error:
        parser.error(str(error))
    text = args.text.name if args.text else "Python sources"
    print(f"{size.steps} steps of {size.batch * size.length} tokens of {text}", flush=True)

    cores = os.cpu_count() or 1
    jobs = min(len(runs), args.jobs or max(1, cores // 2))
    for variable in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ.setdefault(variable, str(max(1, cores // jobs)))
    done: dict[Run, dict[str, Any]] = {}
    spawn = multiprocessing.get_context("spawn")
    with (
        spawn.Manager() as manager,
        ProcessPoolExecutor(jobs, spawn, max_tasks_per_child=1) as pool,
    ):
        turn = manager.Semaphore(AT_ONCE)
        futures = {pool.submit(train, run, size, corpus, device, turn): run for run in runs}
        for future in as_completed(futures):
            run = futures[future]
            if error := future.exception():
                print(f"{run} failed:", *traceback.format_exception(error), flush=True)
                continue
            done[run] = {"text": text, **future.result()}
            command.write_json(args, [done[run] for run in runs if run in done])
            print(f"{run}: held-out loss {done[run]['held_out_losses'][-1]:.4f}", flush=True)
    if done:
        print(f"\n{next(iter(done.values()))['parameters'] / 1e6:.1f}M parameters")
        print(table([done[run] for run in runs if run in done]))
    if len(done) < len(runs):
        sys.exit(f"Failed: {', '.join(str(run) for run in runs if run not in done)}")


if __name__ == "__main__":
    main()
