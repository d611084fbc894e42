"""`simulator` for kernels that are launched directly, and not from Inductor's code."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import simulator
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from fp8_compile import devices

TARGETS = {**simulator.TARGETS, "sm80": GPUTarget("cuda", 80, 32)}


def _fused_multiply_add(builder, x, y, z):
    """The interpreter's own rounds twice."""
    exact = x.data.astype(np.float64) * y.data + z.data
    return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)


@contextmanager
def interpret(name):
    """CPU tensors take the kernels of the card `name`. Yields the names of those launched."""
    launches = []

    def run(kernel, *args, grid, warmup, num_warps, num_stages=None, **constants):
        launches.append(kernel.__name__)
        with simulator._interpreting(), np.errstate(all="ignore"):
            slow_call = triton.JITFunction.__call__

            # Our kernels share one module, for which the launch has patched the language already.
            def call(function, *args, **kwargs):
                if function.fn.__module__ != kernel.fn.__module__:
                    return slow_call(function, *args, **kwargs)
                return simulator._interpreted(function.fn).rewrite()(*args, **kwargs)

            with simulator._patched(
                (triton.JITFunction, "__call__", call),
                (interpreter.InterpreterBuilder, "create_fma", _fused_multiply_add),
            ):
                simulator._interpreted(kernel.fn)[grid](*args, **constants)

    with simulator._patched(
        (devices, "_architecture", lambda _: name), (triton.JITFunction, "run", run)
    ):
        yield launches


@contextmanager
def compile_only(name):
    """Launches are specialized and compiled as on the card, and not run. Yields them by name."""
    compiled, real_run = {}, triton.JITFunction.run
    active = SimpleNamespace(
        get_current_device=lambda: name,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: TARGETS[name],
    )

    def run(kernel, *args, warmup, **kwargs):
        compiled[kernel.__name__] = real_run(kernel, *args, warmup=True, **kwargs)

    with simulator._patched(
        (devices, "_architecture", lambda _: name),
        (triton.runtime.jit, "driver", SimpleNamespace(active=active)),
        (triton.JITFunction, "run", run),
    ):
        yield compiled
