"""A whole Hugging Face Llama-3-8B decoding at batch 1: bf16 Inductor, torchao and fp8.

python -m benchmarks.decode [--contenders ...] [--layers N] [--json FILE]

Each contender has a process of its own, so that they compile side by side. They are then timed in
turns. The default ones need 70 GB between them.
"""

import argparse
import multiprocessing
import statistics
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

from benchmarks import command, contenders, measure
from benchmarks.contenders import BASELINE
from benchmarks.models import SIZES

PROMPT_TOKENS = 128
NEW_TOKENS = 128
ROUNDS = 5
DEFAULT = ("torchao rowwise", "torchao tensorwise", "cached rowwise", "quantize_ weight_only")


@dataclass
class Result:
    contender: str
    tokens_per_s: float
    speedup: float
    memory_gib: float


def llama(layers: int) -> torch.nn.Module:
    size = SIZES["llama3-8b"]
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=size.width,
        intermediate_size=size.hidden,
        num_hidden_layers=layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


class Decoder:
    """Greedy decoding with a static cache. One step is one compiled graph, under CUDA graphs."""

    def __init__(self, name: str, model: torch.nn.Module) -> None:
        self.model = model
        self.cache = StaticCache(model.config, max_cache_len=PROMPT_TOKENS + NEW_TOKENS)
        self.prompt = torch.randint(
            model.config.vocab_size, (1, PROMPT_TOKENS), device=model.device
        )
        settings = contenders.prepare(name, model, mode="reduce-overhead")
        self.step = torch.compile(self.next_token, fullgraph=True, dynamic=False, **settings)

    def next_token(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, past_key_values=self.cache, logits_to_keep=1).logits.argmax(-1)

    def read_prompt(self) -> Tensor:
        self.cache.reset()
        return self.next_token(self.prompt)

    def tokens_per_second(self) -> float:
        token = self.read_prompt()
        token.item()
        start = time.perf_counter()
        for _ in range(NEW_TOKENS):
            token = self.step(token).clone()
        token.item()
        return NEW_TOKENS / (time.perf_counter() - start)


@torch.no_grad()
def serve(name: str, layers: int, parent: Connection) -> None:
    parent.recv()
    decoder = Decoder(name, llama(layers))
    torch.cuda.empty_cache()
    parent.send("built")
    start = time.perf_counter()
    decoder.tokens_per_second()
    print(f"{name} compiled in {time.perf_counter() - start:.0f} s", flush=True)
    parent.send(torch.cuda.memory_allocated() / 2**30)
    while (request := parent.recv()) == "time":
        parent.send(decoder.tokens_per_second())
    if request == "profile":
        token = decoder.read_prompt()
        print(f"\n{name}\n{measure.kernel_profile(lambda: decoder.step(token))}", flush=True)


def compare(names: list[str], layers: int, profile: bool) -> list[Result]:
    context = multiprocessing.get_context("spawn")
    workers, pipes = {}, {}
    for name in names:
        pipes[name], theirs = context.Pipe()
        workers[name] = context.Process(target=serve, args=(name, layers, theirs))
        workers[name].start()
        theirs.close()

    def ask(name: str, request: str) -> float:
        pipes[name].send(request)
        return pipes[name].recv()

    try:
        # One at a time, since each starts as a bf16 model.
        for name in names:
            ask(name, "build")
        memory = {name: pipes[name].recv() for name in names}
        rounds = [{name: ask(name, "time") for name in names} for _ in range(ROUNDS)]
        for name in names:
            pipes[name].send("profile" if profile else "stop")
            workers[name].join()
    finally:
        for worker in workers.values():
            worker.terminate()
    speed = {name: statistics.median(found[name] for found in rounds) for name in names}
    return [
        Result(name, speed[name], speed[name] / speed[BASELINE], memory[name]) for name in names
    ]


def main() -> None:
    offered = contenders.names(list(contenders.RECIPES), contenders.WAYS)[1:]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = [name for name in DEFAULT if name in offered]
    parser.add_argument("--contenders", nargs="+", choices=offered, default=default)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    args = command.parse(parser)

    results = compare(
        [BASELINE, *filter(contenders.runs, args.contenders)], args.layers, args.profile
    )
    print(f"\nLlama-3-8B, {args.layers} layers, batch 1\n{'':24}tokens/s   speed  memory GiB")
    for r in results:
        print(f"{r.contender:24}{r.tokens_per_s:8.1f}{r.speedup:7.2f}x{r.memory_gib:12.1f}")
    command.write_json(args, results)


if __name__ == "__main__":
    main()
