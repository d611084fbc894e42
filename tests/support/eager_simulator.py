"""`simulator` for kernels that are launched directly, and not from Inductor's code."""

from contextlib import contextmanager

import numpy as np
import simulator
import triton

from fp8_compile.config import devices


@contextmanager
def interpret(name):
    """CPU tensors take the kernels of the card `name`. Yields the names of those launched."""
    launches = []

    def run(kernel, *args, grid, warmup, num_warps, num_stages=None, maxnreg=None, **constants):
        launches.append(kernel.__name__)
        with simulator._interpreting(), np.errstate(all="ignore"):
            simulator._interpreted(kernel.fn)[grid](*args, **constants)

    with simulator._patched(
        (devices, "_architecture", lambda _: name), (triton.JITFunction, "run", run)
    ):
        yield launches


@contextmanager
def compile_only(name):
    """Launches are specialized and compiled as on the card, and not run. Yields them by name."""
    compiled = {}

    def run(kernel, *args, grid, warmup, **kwargs):
        compiled[kernel.__name__] = simulator.compile_launch(name, kernel, *args, **kwargs)

    with simulator._patched(
        (devices, "_architecture", lambda _: name), (triton.JITFunction, "run", run)
    ):
        yield compiled
