"""Serve a DLRM-style recommender with FP8 linears and packed tables, beside bf16.

python examples/serve_dlrm.py [--embedding fp8|int8|int4|int2]
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

import fp8_compile

DENSE_FEATURES, DIM, BAG_LENGTH = 13, 128, 20


def mlp(*widths: int) -> nn.Sequential:
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers)


class Recommender(nn.Module):
    """Pools each sparse feature, and scores all the pairwise products of the features."""

    def __init__(self, tables: int, rows: int, hidden: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, DIM) for _ in range(tables))
        self.bottom = mlp(DENSE_FEATURES, 512, DIM)
        self.top = mlp(DIM + (tables + 1) ** 2, hidden, hidden, hidden // 2)
        self.score = nn.Linear(hidden // 2, 1)

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        dense = self.bottom(dense)
        pooled = [table(ids) for table, ids in zip(self.tables, sparse, strict=True)]
        features = torch.stack([dense, *pooled], 1)
        products = (features @ features.mT).flatten(1)
        return self.score(self.top(torch.cat([dense, products], 1)))[:, 0]


def mib(model: nn.Module) -> float:
    def size(weight: Tensor) -> int:
        # A quantized weight keeps its bytes in attributes.
        parts = [part for part in vars(weight).values() if isinstance(part, Tensor)]
        return sum(part.nbytes for part in parts or [weight])

    return sum(map(size, model.parameters())) / 2**20


def milliseconds(steps: dict[str, Callable[[], Tensor]], calls: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(5):
        for name, step in steps.items():
            step()[0].item()
            start = time.perf_counter()
            for _ in range(calls):
                scores = step()
            scores[0].item()
            times[name].append(1e3 * (time.perf_counter() - start) / calls)
    return {name: statistics.median(found) for name, found in times.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--embedding", choices=["fp8", "int8", "int4", "int2"], default="int8")
    args = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    tables, rows, hidden, batch = (26, 1_000_000, 4096, 8192) if has_gpu else (4, 10_000, 256, 256)

    torch.manual_seed(0)
    with torch.device("cuda" if has_gpu else "cpu"):
        original = Recommender(tables, rows, hidden).bfloat16().eval()
        dense = torch.randn(batch, DENSE_FEATURES, dtype=torch.bfloat16)
        sparse = torch.randint(rows, (tables, batch, BAG_LENGTH))
    options = {"embedding": args.embedding, "exclude": ["bottom", "score"]}
    small = copy.deepcopy(original)
    # The compile alone gives the speed. This also frees the float weights.
    fp8_compile.quantize_(small, options)

    mode = "reduce-overhead" if has_gpu else None
    bf16 = torch.compile(original, mode=mode)
    fp8 = torch.compile(small, backend="fp8", options={**options, "mode": mode})
    exact = bf16(dense, sparse).float()
    with fp8_compile.capture() as report:
        error = (fp8(dense, sparse).float() - exact).std() / exact.std()
    steps = {"bf16": lambda: bf16(dense, sparse), "fp8": lambda: fp8(dense, sparse)}
    ms = milliseconds(steps, calls=20 if has_gpu else 2)

    print(report)
    print(f"\nbf16  {mib(original):8.1f} MiB  {ms['bf16']:7.3f} ms for {batch} samples")
    print(f"fp8   {mib(small):8.1f} MiB  {ms['fp8']:7.3f} ms, {ms['bf16'] / ms['fp8']:.2f}x")
    print(f"The scores differ by {error:.1%} of their spread.")


if __name__ == "__main__":
    main()
