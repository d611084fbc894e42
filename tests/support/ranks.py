"""Real process groups for tests: the ranks start once, and run each test that is sent to them."""

import functools
import importlib
import inspect
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import ExitStack
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._functorch.aot_autograd import make_boxed_func
from torch.distributed.device_mesh import init_device_mesh

from fp8_compile.compat import aot, inductor

SECONDS = 600
GROUPS = {"gloo": ("cpu", 2), "nccl": ("cuda", 1)}
NCCL = pytest.param("nccl", marks=pytest.mark.gpu)


def on_ranks(*backends, codegen=False):
    """Runs a test on each rank of two gloo ranks, or of these groups, with a mesh as `mesh`.

    On the CPU the graphs run op by op, as under `no_codegen`, unless `codegen` is set.
    """

    def decorate(test):
        @pytest.mark.parametrize("backend", backends or ["gloo"])
        @functools.wraps(test)
        def send(backend, **arguments):
            _group(backend).run(test.__module__, test.__name__, arguments, codegen)

        _, *own = inspect.signature(test).parameters
        kind = inspect.Parameter.KEYWORD_ONLY
        names = ("backend", *own)
        send.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        return send

    return decorate


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


_started = {}


def _group(backend):
    if backend not in _started or not _started[backend].processes:
        _started[backend] = Group(backend, Path(tempfile.mkdtemp(dir=_folder().name), "store"))
    return _started[backend]


def stop_all():
    for group in _started.values():
        group.stop()


class Group:
    def __init__(self, backend, store):
        # Forking saves importing torch twice, but a forked process may not be able to use a GPU.
        context = multiprocessing.get_context(
            "spawn" if torch.cuda.is_available() else "forkserver"
        )
        context.set_forkserver_preload(["torch._inductor.compile_fx", "torch.distributed.fsdp"])
        self.pipes, self.processes = [], []
        for rank in range(GROUPS[backend][1]):
            ours, theirs = context.Pipe()
            arguments = backend, rank, store, theirs
            self.processes.append(context.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, *request):
        for pipe in self.pipes:
            pipe.send(request)
        waiting, failures, deadline = list(self.pipes), [], time.monotonic() + SECONDS
        while waiting and (ready := wait(waiting, deadline - time.monotonic())):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    failure = pipe.recv()
                except EOFError:
                    failure = "The process died."
                if failure:
                    failures.append(f"On rank {self.pipes.index(pipe)}: {failure}")
                    deadline = time.monotonic() + 5
        # A rank that is left in a collective is of no use to the next test.
        if waiting or 0 < len(failures) < len(self.pipes):
            self.stop()
        if waiting or failures:
            pytest.fail(failures[0] if failures else "A rank did not finish.", pytrace=False)

    def stop(self):
        for pipe in self.pipes:
            pipe.close()
        while self.processes:
            process = self.processes.pop()
            process.join(5)
            process.kill()


def _serve(backend, rank, store, pipe):
    device, size = GROUPS[backend]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "FP8 is emulated on the CPU")
    if device == "cuda":
        torch.cuda.set_device(rank)
    timeout = timedelta(seconds=SECONDS)
    dist.init_process_group(backend, store.as_uri(), timeout, size, rank)
    mesh = init_device_mesh(device, (size,))
    while True:
        try:
            module, name, arguments, codegen = pipe.recv()
        except EOFError:
            break
        try:
            test = getattr(importlib.import_module(module), name).__wrapped__
            _run(test, mesh, arguments, codegen or device == "cuda")
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc(limit=-20))
    dist.destroy_process_group()


def _run(test, mesh, arguments, codegen):
    torch.compiler.reset()
    torch.manual_seed(0)
    with ExitStack() as stack:
        if not codegen:
            stack.enter_context(mock.patch.object(inductor, "generate_code", _op_by_op))
            stack.enter_context(aot.rerun_joint_passes())
        test(mesh, **arguments)


def _op_by_op(graph, *_, **__):
    return make_boxed_func(graph)
