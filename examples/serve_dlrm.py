"""Serve a DLRM-style recommender with FP8 linears and packed tables, beside bf16.

python examples/serve_dlrm.py [--embedding fp8|int8|int4|int2]
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

import fp8_compile

DENSE_FEATURES, DIM, BAG_LENGTH = 13, 128, 20
# Tables, rows in each, the width of the top layers, and samples in a batch.
SIZES = {"cuda": (31, 1_000_000, 4096, 8192), "cpu": (4, 10_000, 256, 256)}


def mlp(*widths: int) -> nn.Sequential:
    layers = nn.Sequential()
    for a, b in pairwise(widths):
        layers.extend([linear := nn.Linear(a, b), nn.ReLU()])
        # The default shrinks the signal in each layer, until every sample gets much the same score.
        nn.init.kaiming_normal_(linear.weight)
    return layers


class Recommender(nn.Module):
    """Pools each sparse feature, and scores the products of all the pairs of features."""

    def __init__(self, tables: int, rows: int, hidden: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, DIM) for _ in range(tables))
        self.bottom = mlp(DENSE_FEATURES, 512, DIM)
        self.register_buffer("pairs", torch.tril_indices(tables + 1, tables + 1, -1))
        self.top = mlp(DIM + self.pairs.size(1), hidden, hidden, hidden // 2)
        self.score = nn.Linear(hidden // 2, 1)

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        dense = self.bottom(dense)
        pooled = [table(ids) for table, ids in zip(self.tables, sparse, strict=True)]
        features = torch.stack([dense, *pooled], 1)
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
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


def errors(scores: Tensor, truth: Tensor) -> tuple[float, float]:
    """The RMS error over the true scores' deviation, and the share of pairs in the wrong order."""
    rms = (scores - truth).square().mean().sqrt()
    is_wrong = (truth[:, None] > truth) & (scores[:, None] <= scores)
    return float(rms / truth.std()), float(is_wrong.sum() / (truth[:, None] > truth).sum())


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--embedding", choices=["fp8", "int8", "int4", "int2"], default="int8")
    args = parser.parse_args(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tables, rows, hidden, batch = SIZES[device]

    torch.manual_seed(0)
    with torch.device(device):
        original = Recommender(tables, rows, hidden).eval()
        dense = torch.randn(batch, DENSE_FEATURES, dtype=torch.bfloat16)
        sparse = torch.randint(rows, (tables, batch, BAG_LENGTH))
    truth = original(dense.float(), sparse)
    original.bfloat16()
    options = {"embedding": args.embedding, "exclude": ["bottom", "score"]}
    small = copy.deepcopy(original)
    # This packs the tables and quantizes the weights once, and frees the float ones.
    fp8_compile.quantize_(small, options)

    mode = "reduce-overhead" if device == "cuda" else None
    bf16 = torch.compile(original, mode=mode)
    fp8 = torch.compile(small, backend="fp8", options={**options, "mode": mode})
    steps = {"bf16": lambda: bf16(dense, sparse), "fp8": lambda: fp8(dense, sparse)}
    with fp8_compile.capture() as report:
        steps["fp8"]()
    found = {name: errors(step().float(), truth) for name, step in steps.items()}
    ms = milliseconds(steps, calls=20 if device == "cuda" else 2)

    print(report)
    print(f"\n{batch} samples. Errors are against float32, with random weights.")
    print("            MiB        ms   speed   error / spread   pairs out of order")
    for name, model in {"bf16": original, "fp8": small}.items():
        (error, disorder), speed = found[name], ms["bf16"] / ms[name]
        print(
            f"{name:5}{mib(model):10.1f}{ms[name]:10.3f}{speed:7.2f}x{error:17.1%}{disorder:21.1%}"
        )


if __name__ == "__main__":
    main()
