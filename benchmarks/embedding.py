"""Pooled look-ups and unpacking, to bf16: ours, FBGEMM, Inductor and a plain copy.

python -m benchmarks.embedding [--fbgemm FOLDER] [--json FILE]
"""

import argparse
import importlib.util
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import command, measure
from fp8_compile import TableBatchedEmbedding, pack_rows, unpack_rows

TABLES, ROWS, DIM, BATCH, MEAN_LENGTH = 32, 1_000_000, 128, 2048, 20
UNPACKED_ROWS = 4_000_000

ROW_TYPES = ("int8", "int4", "int2", "fp8_rowwise")
FORMATS = ("int8", "int4", "int2", "fp8", "fbgemm_fp8")

FBGEMM_LIBRARIES = (
    "asmjit",
    "fbgemm",
    "fbgemm_gpu_config",
    "fbgemm_gpu_tbe_cache",
    "fbgemm_gpu_tbe_inference",
)
# The numbers by which its op knows types and modes.
FBGEMM_ROW_TYPES = {"int8": 2, "int4": 3, "int2": 4}
FBGEMM_BF16, FBGEMM_SUM, FBGEMM_ON_DEVICE = 5, 0, 0


def batches() -> dict[str, tuple[Tensor, Tensor]]:
    """Indices and offsets, for bags of one length and of log-normal lengths with that mean."""
    torch.manual_seed(0)
    shares = torch.randn(TABLES * BATCH).mul(1.2).exp()
    found = {}
    for name, share in (("equal", torch.ones_like(shares)), ("skewed", shares / shares.mean())):
        offsets = torch.tensor([0, *accumulate((share * MEAN_LENGTH).round().int().tolist())])
        found[name] = torch.randint(ROWS, (int(offsets[-1]),)).int().cuda(), offsets.int().cuda()
    return found


def tables(
    row_type: str, bounds_check_mode: str = "warning", rows: int = ROWS
) -> TableBatchedEmbedding:
    module = TableBatchedEmbedding(
        [(f"table{index}", rows, DIM, row_type, "device") for index in range(TABLES)],
        bounds_check_mode=bounds_check_mode,
        output_dtype=torch.bfloat16,
    )
    module.fill_random_weights()
    return module


def fbgemm_look_up(module: TableBatchedEmbedding, row_type: str) -> Any:
    """FBGEMM's kernel on the same bytes, without its bounds check, which is another launch."""
    on_gpu = partial(torch.tensor, device="cuda")
    starts = [rows.storage_offset() for rows, _ in module.split_embedding_weights(False)]
    fixed = (
        module.weights,
        on_gpu([], dtype=torch.uint8),
        on_gpu([FBGEMM_ON_DEVICE] * TABLES, dtype=torch.int32),
        on_gpu(starts),
        on_gpu([FBGEMM_ROW_TYPES[row_type]] * TABLES, dtype=torch.uint8),
        on_gpu(range(0, module.total_D + 1, DIM), dtype=torch.int32),
        module.total_D,
        # The widest table of each type.
        *(DIM if row_type == name else 0 for name in ("int2", "int4", "int8", "fp16", "fp32")),
    )
    op = torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function
    return lambda indices, offsets: op(
        *fixed, indices, offsets, FBGEMM_SUM, None, FBGEMM_BF16, None, None, module.row_alignment
    )


def try_fbgemm(libraries: list[Path]) -> None:
    for library in libraries:
        torch.ops.load_library(library)
    if not libraries:
        importlib.import_module("fbgemm_gpu")
    offsets = torch.arange(TABLES + 1, dtype=torch.int32, device="cuda")
    fbgemm_look_up(tables("int8", rows=TABLES), "int8")(offsets[:-1], offsets)


def time_look_ups(row_type: str, with_fbgemm: bool) -> list[dict[str, Any]]:
    module, unchecked = tables(row_type), tables(row_type, "none")
    results = []
    for bags, inputs in batches().items():
        ours = partial(module, *inputs)
        steps = {
            "ours": measure.graphed(ours),
            "unchecked": measure.graphed(partial(unchecked, *inputs)),
        }
        steps["eager"] = ours
        result: dict[str, Any] = {"type": row_type, "bags": bags}
        if with_fbgemm and row_type in FBGEMM_ROW_TYPES:
            theirs = partial(fbgemm_look_up(module, row_type), *inputs)
            steps["fbgemm"] = measure.graphed(theirs)
            result["dB from fbgemm"] = measure.sqnr(theirs(), ours())
        ms = measure.interleaved_ms(steps)
        result |= {f"{name} us": 1e3 * time for name, time in ms.items()}
        if "fbgemm" in ms:
            result["speedup"] = ms["fbgemm"] / ms["ours"]
        results.append(result | {"repeats": torch.equal(ours(), ours())})
    return results


class Bags(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        like = {"device": "cuda", "dtype": torch.bfloat16}
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(ROWS, DIM, mode="sum", **like) for _ in range(TABLES)
        )

    def forward(self, indices: list[Tensor], offsets: list[Tensor]) -> Tensor:
        bags = zip(self.tables, indices, offsets, strict=True)
        return torch.cat([table(*bag) for table, *bag in bags], 1)


@torch.no_grad()
def time_compiled_bags() -> list[dict[str, Any]]:
    """Plain `nn.EmbeddingBag`s through torch.compile, beside bf16 Inductor."""
    model, count = Bags(), BATCH * MEAN_LENGTH
    indices = [torch.randint(ROWS, (count,), device="cuda") for _ in range(TABLES)]
    offsets = [torch.arange(0, count, MEAN_LENGTH, device="cuda") for _ in range(TABLES)]
    compiled = {"bf16": torch.compile(model)}
    for format in ("fp8", "int8"):
        options = {"embedding": format, "cache_weights": True}
        compiled[format] = torch.compile(model, backend="fp8", options=options)
    steps = {name: partial(run, indices, offsets) for name, run in compiled.items()}
    ms = measure.interleaved_ms({name: measure.graphed(step) for name, step in steps.items()})
    return [
        {
            "nn.EmbeddingBag": name,
            "us": 1e3 * ms[name],
            "speedup": ms["bf16"] / ms[name],
            "dB": measure.sqnr(model(indices, offsets), step()),
        }
        for name, step in steps.items()
    ]


def time_unpacking(format: str) -> dict[str, Any]:
    table = torch.randn(UNPACKED_ROWS, DIM, device="cuda", dtype=torch.bfloat16)
    packed, target = pack_rows(table, format), torch.empty_like(table)
    ms = measure.interleaved_ms(
        {
            "unpack": partial(unpack_rows, packed, format, dtype=torch.bfloat16),
            "copy": partial(target.copy_, table),
        }
    )
    unpack = (packed.nbytes + table.nbytes) / ms["unpack"] / 1e6
    copy = 2 * table.nbytes / ms["copy"] / 1e6
    return {"unpack": format, "GB/s": unpack, "copy GB/s": copy, "share": unpack / copy}


def show(result: dict[str, Any]) -> dict[str, Any]:
    cells = (f"{k} {v:.2f}" if isinstance(v, float) else f"{k} {v}" for k, v in result.items())
    print(", ".join(cells), flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--fbgemm", type=Path, help="a folder of FBGEMM's CUDA libraries, if it is not installed"
    )
    args = command.parse(parser, peer=None)
    libraries = [args.fbgemm / f"{name}.so" for name in FBGEMM_LIBRARIES] if args.fbgemm else []
    if missing := [str(library) for library in libraries if not library.is_file()]:
        parser.error(f"--fbgemm: there is no {missing[0]}")

    with_fbgemm = bool(libraries or importlib.util.find_spec("fbgemm_gpu"))
    if with_fbgemm:
        with_fbgemm = command.peer_runs("FBGEMM", partial(try_fbgemm, libraries))
    else:
        print("FBGEMM is left out: install fbgemm-gpu, or pass --fbgemm.")

    results = [show(found) for name in ROW_TYPES for found in time_look_ups(name, with_fbgemm)]
    results += [show(time_unpacking(format)) for format in FORMATS]
    results += map(show, time_compiled_bags())
    command.write_json(args, results)


if __name__ == "__main__":
    main()
