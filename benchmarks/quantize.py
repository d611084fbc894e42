"""The bytes per second of each quantize kernel on a large bfloat16 matrix, beside a plain copy.

python -m benchmarks.quantize [--columns ...] [--json FILE]
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import command, measure
from fp8_compile.config import devices
from fp8_compile.config.recipes import Operand
from fp8_compile.config.weight_format import format_of
from fp8_compile.ops import linear as linear_ops

ELEMENTS = 2**28
# Under a CUDA graph the driver may give a copy to a slower engine, so a kernel makes one too.
COPIES = {"copy": lambda x, out: out.copy_(x), "negated copy": lambda x, out: torch.neg(x, out=out)}


def kernels(e4m3: torch.dtype) -> dict[str, tuple[int, Callable[..., Any]]]:
    """The fewest bytes that each must move for an element, and its work on `x` and its amaxes."""

    def cast(x: Tensor, amax: Tensor, transpose: bool) -> Any:
        return linear_ops.quantize(x, amax, e4m3, True, transpose)

    def one_read(x: Tensor, *_: Tensor) -> Any:
        rows, columns = linear_ops.amax(x, ["rows", "columns"])
        return cast(x, rows, False), columns

    def blocks(block: tuple[int, int], *ways: bool) -> Callable[..., Any]:
        format = format_of(Operand(granularity=block, power_of_two=True)).text
        return lambda x, *_: [
            linear_ops.quantize_blocks(x, format, e4m3, True, way) for way in ways
        ]

    return {
        "amax of rows and columns": (2, lambda x, *_: linear_ops.amax(x, ["rows", "columns"])),
        "both copies": (4, lambda x, rows, columns: (cast(x, rows, False), cast(x, columns, True))),
        "transposed copy": (3, lambda x, _, columns: cast(x, columns, True)),
        "plain copy, with its amax": (
            3,
            lambda x, *_: cast(x, *linear_ops.amax(x, ["rows"]), False),
        ),
        "the same, and the columns' amax": (3, one_read),
        "1 x 128, both copies": (4, blocks((1, 128), False, True)),
        "128 x 128": (3, blocks((128, 128), False)),
        "128 x 128, transposed": (3, blocks((128, 128), True)),
        "1 x 32, both copies": (4, blocks((1, 32), False, True)),
    }


def steps(x: Tensor) -> dict[str, tuple[int, measure.Step]]:
    given = x, *(x.abs().amax(dim).float()[:, None] for dim in (1, 0))
    out = torch.empty_like(x)
    found: dict[str, tuple[int, measure.Step]] = {
        name: (4, partial(copy, x, out)) for name, copy in COPIES.items()
    }
    for name, (moved, function) in kernels(devices.facts(x.device).e4m3).items():
        compiled = torch.compile(function, backend="fp8", dynamic=False, fullgraph=True)
        found[name] = moved, partial(compiled, *given)
    return found


def compare(x: Tensor, work: dict[str, tuple[int, measure.Step]]) -> list[dict[str, Any]]:
    ms = measure.interleaved_ms({name: measure.graphed(step) for name, (_, step) in work.items()})
    speeds = {name: moved * x.numel() / ms[name] / 1e6 for name, (moved, _) in work.items()}
    best = max(speeds[name] for name in COPIES)
    return [
        {"columns": x.size(1), "kernel": name, "gb_per_s": speed, "share": speed / best}
        for name, speed in speeds.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--columns", nargs="+", type=command.positive, default=[4096, 14336])
    args = command.parse(parser, peer=None)
    if not command.recipe_runs("Every kernel", "rowwise"):
        return
    results = []
    for columns in args.columns:
        torch.compiler.reset()
        rows = max(1, ELEMENTS // columns // 128) * 128
        x = torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16)
        print(f"\n{rows} x {columns}")
        for row in compare(x, steps(x)):
            print(f"{row['kernel']:34}{row['gb_per_s']:6.0f} GB/s{row['share']:6.0%}", flush=True)
            results.append(row)
    command.write_json(args, results)


if __name__ == "__main__":
    main()
