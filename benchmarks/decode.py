"""A whole Hugging Face Llama-3-8B decoding at batch 1: bf16, torchao and fp8.

python -m benchmarks.decode [--job JOB] [--contenders ...] [--head] [--layers N] [--json FILE]

step      A loop of our own around one compiled step, with a static cache. The prompt runs eagerly.
generate  `generate` with a static cache and a long prompt. It compiles bf16's step with Inductor.
eager     `generate` with a long prompt, where nothing is compiled.

Each contender has a process of its own, so that they compile side by side. They are then timed in
turns. The default ones of `step` need 70 GB between them.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

import fp8_compile
from benchmarks import command, contenders, measure
from benchmarks.contenders import BASELINE
from benchmarks.models import SIZES

ROUNDS = 5
DEFAULT = ("torchao rowwise", "torchao tensorwise", "cached rowwise", "quantize_ weight_only")

# Reads the prompt, adds so many tokens, and returns the last one.
Run = Callable[[int], int]


@dataclass
class Result:
    contender: str
    tokens_per_s: float
    speedup: float
    first_token_ms: float
    first_token_speedup: float
    memory_gib: float


def by_steps(model: Any, prompt: Tensor, most: int, settings: dict[str, Any]) -> Run:
    cache = StaticCache(model.config, max_cache_len=prompt.size(1) + most)

    def next_token(tokens: Tensor) -> Tensor:
        return model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

    step = torch.compile(next_token, fullgraph=True, dynamic=False, **settings)

    def run(count: int) -> int:
        cache.reset()
        token = next_token(prompt)
        for _ in range(count - 1):
            token = step(token).clone()
        return int(token)

    return run


def by_generate(model: Any, prompt: Tensor, most: int, settings: dict[str, Any]) -> Run:
    if settings.get("backend") == "fp8":
        # The model's own mode is for the prompt. `generate` gives its step a CUDA graph.
        fp8_compile.enable(model, settings.get("options", {}) | {"mode": None})
    model.generation_config.cache_implementation = "static"
    return eagerly(model, prompt, most, settings)


def eagerly(model: Any, prompt: Tensor, most: int, settings: dict[str, Any]) -> Run:
    return lambda count: int(model.generate(prompt, max_new_tokens=count, do_sample=False)[0, -1])


class Job(NamedTuple):
    start: Callable[[Any, Tensor, int, dict[str, Any]], Run]
    prompt_tokens: int
    new_tokens: int


JOBS = {
    "step": Job(by_steps, 128, 128),
    "generate": Job(by_generate, 2048, 128),
    "eager": Job(eagerly, 2048, 24),
}


def llama(layers: int) -> LlamaConfig:
    size = SIZES["llama3-8b"]
    return LlamaConfig(
        vocab_size=128256,
        hidden_size=size.width,
        intermediate_size=size.hidden,
        num_hidden_layers=layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        max_position_embeddings=8192,
        eos_token_id=None,
    )


def build(name: str, job: Job, config: LlamaConfig, head: bool, device: str) -> Run:
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (1, job.prompt_tokens))
    settings = contenders.prepare(name, model, mode="reduce-overhead")
    if head and name.startswith("quantize_"):
        fp8_compile.quantize_(model, {"quantize_head": True, "include": "lm_head"})
    return job.start(model, prompt, job.new_tokens, settings)


@torch.no_grad()
def serve(parent: Connection, name: str, job: Job, *model: Any) -> None:
    parent.recv()
    run = build(name, job, *model)
    torch.cuda.empty_cache()
    parent.send("built")
    start = time.perf_counter()
    # The longest call sets the cache's size. A cache that is used again may cost one more compile.
    for count in (job.new_tokens, 4):
        run(count)
    print(f"{name} was ready in {time.perf_counter() - start:.0f} s", flush=True)
    parent.send(torch.cuda.memory_allocated() / 2**30)
    while isinstance(request := parent.recv(), int):
        parent.send(run(request))
    for count in (1, job.new_tokens) if request == "profile" else ():
        print(f"\n{name}, {count} tokens\n{measure.kernel_profile(partial(run, count), 1)}")


def compare(names: list[str], job: Job, profile: bool, *model: Any) -> list[Result]:
    """`model` are the last arguments of `build`."""
    context = multiprocessing.get_context("spawn")
    workers, pipes = {}, {}
    for name in names:
        pipes[name], theirs = context.Pipe()
        workers[name] = context.Process(target=serve, args=(theirs, name, job, *model))
        workers[name].start()
        theirs.close()

    def ask(name: str, request: int | str) -> object:
        pipes[name].send(request)
        return pipes[name].recv()

    try:
        # One at a time, since each starts as a bf16 model.
        for name in names:
            ask(name, "build")
        memory = {name: pipes[name].recv() for name in names}
        first, whole = (
            measure.interleaved_ms({x: partial(ask, x, count) for x in names}, ROUNDS, calls)
            for count, calls in ((1, 3), (job.new_tokens, 1))
        )
        for name in names:
            pipes[name].send("profile" if profile else "stop")
            workers[name].join()
    finally:
        for worker in workers.values():
            worker.terminate()
    speed = {name: 1000 * (job.new_tokens - 1) / (whole[name] - first[name]) for name in names}
    return [
        Result(
            contender="bf16" if name == BASELINE else name,
            tokens_per_s=speed[name],
            speedup=speed[name] / speed[BASELINE],
            first_token_ms=first[name],
            first_token_speedup=first[BASELINE] / first[name],
            memory_gib=memory[name],
        )
        for name in names
    ]


def main() -> None:
    offered = contenders.names(list(contenders.RECIPES), contenders.WAYS)[1:]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--job", choices=JOBS, default="step")
    parser.add_argument("--contenders", nargs="+", choices=offered)
    parser.add_argument("--head", action="store_true", help="give quantize_head=True to quantize_")
    parser.add_argument("--layers", type=command.positive, default=32)
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    args = command.parse(parser)
    default = DEFAULT if args.job == "step" else ["quantize_ rowwise"]
    names = args.contenders or [name for name in default if name in offered]
    if args.job == "eager" and any(name.startswith(("fp8", "cached")) for name in names):
        parser.error("only quantize_ and torchao run in FP8 without a compile")

    names = [BASELINE, *filter(contenders.runs, names)]
    results = compare(names, JOBS[args.job], args.profile, llama(args.layers), args.head, "cuda")
    print(f"\nLlama-3-8B, {args.layers} layers, batch 1, {args.job}{', FP8 head' * args.head}")
    print(f"{'':24}tokens/s   speed  first token ms   speed  memory GiB")
    for r in results:
        print(
            f"{r.contender:24}{r.tokens_per_s:8.1f}{r.speedup:7.2f}x{r.first_token_ms:16.1f}"
            f"{r.first_token_speedup:7.2f}x{r.memory_gib:12.1f}"
        )
    command.write_json(args, results)


if __name__ == "__main__":
    main()
