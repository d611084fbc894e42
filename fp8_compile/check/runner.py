"""Run each kernel against its reference on this GPU, and time each recipe.

The output is what a bug report needs. The exit status is 1 after a failure, and 2 with no GPU.
"""

import argparse
import importlib
import multiprocessing
import os
import platform
import textwrap
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from fp8_compile import __version__
from fp8_compile.check import recipes
from fp8_compile.check.cases import all_cases
from fp8_compile.check.cases.common import Case
from fp8_compile.compat import inductor
from fp8_compile.config import devices
from fp8_compile.config.recipes import RECIPES

Job = Callable[[], str | None]

# A training trial holds over 2 GiB of tensors, beside its process's context.
_WORKER_BYTES = 4 * 2**30
_MOST_WORKERS = 16
# The seconds that a job may take, and that a worker gets to exit before it is killed.
_TIME_LIMIT, _TIME_TO_END = 300, 5


class Verdict(NamedTuple):
    passed: bool
    text: str


def main(arguments: list[str] | None = None, command: str = "python -m fp8_compile.check") -> int:
    parser = argparse.ArgumentParser(prog=command, description=__doc__)
    parser.add_argument("--workers", type=int, help="processes at a time (default: by cores)")
    workers = parser.parse_args(arguments).workers
    if workers is not None and workers < 1:
        parser.error("--workers must be at least 1")
    print(_versions())
    if (device := _gpu()) is None:
        print(
            "Torch sees no GPU, so nothing was run. On the CPU the backend emulates FP8, which "
            "shows its accuracy and not its speed. If there is a GPU, look at its driver, at "
            "CUDA_VISIBLE_DEVICES, and at whether torch was built for it."
        )
        return 2
    facts = devices.facts(device)
    print(f"{_card(device)}: {facts.name}\n")
    for name in RECIPES:
        print(f"{name:20}{recipes.uses(name, facts)}")
    if not facts.runs_triton:
        print(f"\nThere are no kernels for {facts.name}, so nothing was run.")
        return 2
    return _check(device, workers or _workers(device))


def _check(device: torch.device, workers: int) -> int:
    facts, start = devices.facts(device), time.monotonic()
    trials = {", ".join(trial): trial for trial in recipes.trials(facts)}
    jobs: dict[str, Job] = {
        **{name: partial(verify, case, device) for name, case in all_cases(facts).items()},
        **{name: partial(recipes.verify, *trial, device) for name, trial in trials.items()},
    }
    print(flush=True)
    failed = [name for name, verdict in run_apart(jobs, workers) if not _show(name, verdict)]
    # The timings run one at a time, and reuse the code that the workers have compiled.
    timings = {
        f"timing of {name}": partial(recipes.timing, *trial, device)
        for name, trial in trials.items()
        if name not in failed
    }
    print(f"\nOne linear of {recipes.FEATURES} features each way", flush=True)
    for name, verdict in run_apart(timings, 1):
        if verdict.passed:
            print(verdict.text, flush=True)
        elif not _show(name, verdict):
            failed.append(name)
    outcome = f"FAILED: {'; '.join(failed)}" if failed else f"All {len(jobs)} checks passed"
    print(f"\n{outcome}. It took {time.monotonic() - start:.0f} s.")
    return int(bool(failed))


def verify(case: Case, device: torch.device) -> None:
    torch.manual_seed(0)
    for outcome in case(device):
        outcome.verify()


def run_apart(jobs: Mapping[str, Job], workers: int) -> Iterator[tuple[str, Verdict]]:
    """Run the jobs in `workers` other processes, and yield each one's verdict in order."""
    team = [_Worker() for _ in range(workers)]
    idle = team.copy()

    def run(job: Job) -> Verdict:
        worker = idle.pop()
        try:
            return worker.run(job)
        finally:
            idle.append(worker)

    pool = ThreadPoolExecutor(workers)
    try:
        yield from zip(jobs, pool.map(run, jobs.values()), strict=True)
    finally:
        pool.shutdown(cancel_futures=True)
        with ThreadPoolExecutor(workers) as together:
            list(together.map(_Worker.stop, team))


class _Worker:
    """A process that runs jobs. It is replaced after a failure, since a GPU fault is permanent."""

    process: Any = None

    def run(self, job: Job) -> Verdict:
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=_work, args=(theirs,))
            self.process.start()
            theirs.close()
        verdict = Verdict(False, f"It was stopped after {_TIME_LIMIT} s.")
        try:
            self.pipe.send(job)
            if self.pipe.poll(_TIME_LIMIT):
                verdict = Verdict(*self.pipe.recv())
        except (EOFError, ConnectionError):
            self.process.join()
            verdict = Verdict(False, f"Its process ended with the status {self.process.exitcode}.")
        if not verdict.passed:
            self.stop()
        return verdict

    def stop(self) -> None:
        if self.process is not None:
            # Killed at once, it would leave semaphores behind, and Python would warn of them.
            self.pipe.close()
            self.process.join(_TIME_TO_END)
            self.process.kill()
            self.process.join()
            self.process = None


def _work(parent: Connection) -> None:
    torch.set_num_threads(1)
    with inductor.inductor_config.patch(compile_threads=1), suppress(EOFError, ConnectionError):
        while True:
            parent.send(tuple(attempt(parent.recv())))


def attempt(job: Job) -> Verdict:
    try:
        return Verdict(True, job() or "")
    except Exception:
        return Verdict(False, traceback.format_exc(limit=-4))


def _show(name: str, verdict: Verdict) -> bool:
    if verdict.passed:
        print(f"ok      {name:36}{verdict.text}".rstrip(), flush=True)
    else:
        print(f"FAILED  {name}\n{textwrap.indent(verdict.text.rstrip(), ' ' * 8)}", flush=True)
    return verdict.passed


def _gpu() -> torch.device | None:
    return torch.device("cuda") if torch.cuda.is_available() else None


def _card(device: torch.device) -> str:
    card = torch.cuda.get_device_properties(device)
    memory = card.total_memory / 2**30
    return f"{card.name}, {card.multi_processor_count} processors, {memory:.0f} GiB"


def _workers(device: torch.device) -> int:
    free, _ = torch.cuda.mem_get_info(device)
    return max(1, min(len(os.sched_getaffinity(0)), free // _WORKER_BYTES, _MOST_WORKERS))


def _versions() -> str:
    try:
        # By its module, since each vendor's build has a name of its own.
        triton = importlib.import_module("triton").__version__
    except ImportError:
        triton = "(not installed)"
    return (
        f"fp8_compile {__version__}, torch {torch.__version__}, Triton {triton}, "
        f"{devices.platform()}, Python {platform.python_version()}, {platform.platform()}"
    )
