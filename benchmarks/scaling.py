"""Estimate a training step of Llama-3-8B's 32 blocks under FSDP2. It needs no GPU.

Compute is the time measured on one GPU, as docs/benchmarks.md gives it. Bytes are counted.
Bandwidths are assumed.
"""

import argparse
from typing import NamedTuple

import torch

from benchmarks.figures import figure
from benchmarks.models import SIZES, Block

BLOCKS, MEASURED_BLOCKS = 32, 2
# Forward has one of a linear's three matmuls.
FORWARD_SHARE = 1 / 3
GRADIENT_BYTES = 4


class Cluster(NamedTuple):
    gpus: int
    # What a ring through all the GPUs carries each way, in GB/s.
    bandwidth: float


class Job(NamedTuple):
    name: str
    measured_as: str
    # Of each element of a gathered linear weight.
    weight_bytes: int


# 80% of NVLink's 450 GB/s, of eight 400 Gb/s network cards a node, and of two.
CLUSTERS = (Cluster(8, 360), Cluster(64, 320), Cluster(64, 80))
JOBS = (
    Job("bf16", "bf16 Inductor", 2),
    Job("`rowwise`", "rowwise", 2),
    Job("`tensorwise`", "tensorwise", 2),
    Job("`tensorwise`, FP8 all-gather", "tensorwise", 1),
)


def compute_ms(job: Job) -> float:
    return figure("Llama-3-8B, 8192 tokens", job.measured_as, "ms") * BLOCKS / MEASURED_BLOCKS


def gigabytes(job: Job) -> tuple[float, float]:
    """Of all the blocks' weights as they are gathered, and of their gradients."""
    with torch.device("meta"):
        parameters = list(Block(SIZES["llama3-8b"]).parameters())
    weights = sum(p.numel() * (job.weight_bytes if p.dim() == 2 else 2) for p in parameters)
    gradients = sum(p.numel() * GRADIENT_BYTES for p in parameters)
    return weights * BLOCKS / 1e9, gradients * BLOCKS / 1e9


def step_ms(job: Job, cluster: Cluster) -> tuple[float, float]:
    """With traffic hidden behind compute as far as it can be, and with none hidden."""
    ms_per_gigabyte = 1000 * (cluster.gpus - 1) / cluster.gpus / cluster.bandwidth
    gather, scatter = (size * ms_per_gigabyte for size in gigabytes(job))
    forward = compute_ms(job) * FORWARD_SHARE
    passes = (forward, gather), (compute_ms(job) - forward, gather + scatter)
    return sum(map(max, passes)), sum(map(sum, passes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--cluster", nargs=2, type=float, metavar=("GPUS", "GB_PER_S"), help="in place of the three"
    )
    given = parser.parse_args().cluster
    if given and not (given[0].is_integer() and all(x > 0 for x in given)):
        parser.error("--cluster takes a count of GPUs and a bandwidth, both above zero")
    clusters = [Cluster(int(given[0]), given[1])] if given else CLUSTERS
    titles = [f"{cluster.gpus} GPUs, {cluster.bandwidth:g} GB/s" for cluster in clusters]
    print(f"| Estimated ms a step | Compute | GB gathered, reduced | {' | '.join(titles)} |")
    print("|---" * (3 + len(titles)) + "|")
    for job in JOBS:
        weights, gradients = gigabytes(job)
        times = ["{:.0f} to {:.0f}".format(*step_ms(job, cluster)) for cluster in clusters]
        sizes = f"{2 * weights:.1f}, {gradients:.1f}"
        print(f"| {job.name} | {compute_ms(job):.0f} | {sizes} | {' | '.join(times)} |")


if __name__ == "__main__":
    main()
