"""How memory and compile time grow with tokens and with layers, and what the disk cache saves.

python -m benchmarks.growth [--json FILE]
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

from benchmarks import command, measure, train
from benchmarks.models import SEQUENCE_LENGTH, SIZES, blocks

SIZE = SIZES["llama3.2-1b"]
# Layers and sequences.
MODELS = {"base": (2, 1), "10x tokens": (2, 10), "10x layers": (20, 1)}
CONTENDERS: dict[str, dict[str, Any]] = {
    train.BASELINE: {},
    "fp8 rowwise": {"backend": "fp8", "options": {"force": True}},
}


def figures(cache: str, layers: int, sequences: int, contender: str) -> dict[str, float]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    os.environ["TRITON_CACHE_DIR"] = os.path.join(cache, "triton")
    train.start_compiler()
    compiled = torch.compile(blocks(SIZE, layers), dynamic=False, **CONTENDERS[contender])
    shape = sequences, SEQUENCE_LENGTH, SIZE.width
    x = torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    step = partial(train.gradients, compiled, x, torch.randn_like(x))
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return {
        "compile_s": time.perf_counter() - start,
        "saved_mib": measure.mib_held_by(partial(compiled, x)),
        "peak_mib": measure.peak_mib(step),
    }


def apart(*arguments: Any) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(figures, *arguments).result()


def main() -> None:
    args = command.parse(argparse.ArgumentParser(description=__doc__.splitlines()[0]), peer=None)
    print(f"{'':30}{'compile s':>18}{'saved MiB':>18}{'peak MiB':>18}")
    results = []
    for contender in CONTENDERS:
        found = {}
        for name, model in MODELS.items():
            with tempfile.TemporaryDirectory() as cache:
                for run in (name, "base, cached") if name == "base" else (name,):
                    own = found[run] = apart(cache, *model, contender)
                    cells = (f"{x:9.1f} ({x / found['base'][key]:5.2f}x)" for key, x in own.items())
                    print(f"{contender:16}{run:14}{''.join(cells)}", flush=True)
                    results.append({"contender": contender, "model": run, **own})
    command.write_json(args, results)


if __name__ == "__main__":
    main()
