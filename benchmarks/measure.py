"""How the benchmarks measure."""

import gc
import statistics
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Step = Callable[[], object]


def interleaved_ms(steps: Mapping[str, Step], rounds: int = 7, calls: int = 10) -> dict[str, float]:
    """Median milliseconds per call. Contenders take turns, so that drift in the clocks hits all."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            step()
            start.record()
            for _ in range(calls):
                step()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) / calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def graphed(step: Step) -> Step:
    """`step`, captured in a CUDA graph."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def sqnr(exact: Tensor, got: Tensor) -> float:
    """Signal over noise, in dB."""
    exact, got = exact.double(), got.double()
    return float(20 * torch.log10(exact.norm() / (exact - got).norm()))


def mib_held_by(make: Step) -> float:
    """GPU memory that stays allocated for as long as the result of `make` lives."""
    before = torch.cuda.memory_allocated()
    result = make()
    held = torch.cuda.memory_allocated() - before
    del result
    return held / 2**20


def peak_mib(step: Step) -> float:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def kernel_ms(step: Step, calls: int = 5) -> dict[str, tuple[float, int]]:
    """Each kernel's time and launches per call, the costliest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
    return {
        event.key: (event.device_time_total / calls / 1e3, event.count // calls)
        for event in sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
        if event.device_time_total
    }


def kernel_profile(step: Step, calls: int = 5) -> str:
    found = kernel_ms(step, calls).items()
    return "\n".join(f"{ms:9.4f} ms {count:4}x  {name[:90]}" for name, (ms, count) in found)
