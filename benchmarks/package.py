"""The AOTInductor package of two Llama-3-8B blocks at 8192 tokens, beside the compiled model.

python -m benchmarks.package [--recipes ...] [--profile] [--json FILE]

Both hold quantized weights. The package takes any number of sequences, and is also run in a
process that never imports fp8_compile.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fp8_compile
from benchmarks import command, measure
from benchmarks.models import SEQUENCE_LENGTH, SIZES, blocks

SIZE = SIZES["llama3-8b"]
RECIPES = ("rowwise", "tensorwise")
WITH_TORCH_ALONE = """
import sys
sys.modules["fp8_compile"] = None
import torch
x, expected = torch.load(sys.argv[2])
torch.testing.assert_close(torch._inductor.aoti_load_package(sys.argv[1])(x), expected)
"""


@torch.no_grad()
def compare(model: nn.Module, x: Tensor, recipe: str, profile: bool) -> list[dict[str, Any]]:
    torch.compiler.reset()
    exact = model(x)
    fp8_compile.quantize_(model, {"recipe": recipe})
    program = fp8_compile.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    with tempfile.TemporaryDirectory() as folder:
        path, case = f"{folder}/blocks.pt2", f"{folder}/case.pt"
        torch._inductor.aoti_compile_and_package(program, package_path=path)
        load = partial(torch._inductor.aoti_load_package, path)
        # By default, a call of a package waits on the host until the one before it has ended.
        steps = {"package": partial(load(), x)}
        steps["package, one thread"] = partial(load(run_single_threaded=True), x)
        torch.save((x, steps["package"]()), case)
        # The other process runs while this one compiles, and ends before anything is timed.
        with subprocess.Popen([sys.executable, "-c", WITH_TORCH_ALONE, path, case]) as alone:
            steps["compiled"] = partial(torch.compile(model, backend="fp8", dynamic=False), x)
            db = {name: measure.sqnr(exact, step()) for name, step in steps.items()}
    ms = measure.interleaved_ms(steps)
    print(f"\n{recipe}: the package {'FAILS' if alone.returncode else 'runs'} with torch alone")
    for name, step in steps.items():
        print(f"{name:20}{ms[name]:8.3f} ms{ms['compiled'] / ms[name]:7.3f}x{db[name]:7.1f} dB")
        if profile:
            print(measure.kernel_profile(step))
    shared = {"recipe": recipe, "runs_with_torch_alone": not alone.returncode}
    return [shared | {"contender": name, "ms": ms[name], "output_db": db[name]} for name in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    args = command.parse(parser, peer=None)
    shape = SIZE.tokens // SEQUENCE_LENGTH, SEQUENCE_LENGTH, SIZE.width
    x = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    results = []
    for recipe in args.recipes:
        if command.recipe_runs(recipe, recipe):
            results += compare(blocks(SIZE).eval(), x, recipe, args.profile)
    command.write_json(args, results)


if __name__ == "__main__":
    main()
