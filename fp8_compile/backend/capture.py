"""`capture`: record the linears that run inside a block, compiled or not."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from fp8_compile.backend import eager_linears
from fp8_compile.backend.recorder import Recorder
from fp8_compile.compat import dynamo, patches
from fp8_compile.compat.modules import in_backward
from fp8_compile.config.recipes import Recipe
from fp8_compile.report import GraphOp, Report
from fp8_compile.stored import eager_linear

# Shared by all threads: a model may be called from a worker of the thread that is capturing.
_recorders: list[Recorder] = []
_watching = ExitStack()
_lock = threading.Lock()
# `in_graph` is true while one of our compiled graphs runs, whose matmuls are already on record.
_thread = threading.local()


@contextmanager
def capture() -> Iterator[Report]:
    """Report the linears and look-ups that run inside the block, whenever they were compiled.

    `report.graphs` gets only the graphs that are compiled inside the block.
    """
    with recording() as recorder:
        yield recorder.report


@contextmanager
def recording() -> Iterator[Recorder]:
    recorder = Recorder()
    with _lock:
        if not _recorders:
            _watching.enter_context(patches.watching_matmuls(_note_matmul))
            eager_linear.watchers.append(_note_matmul)
            _watching.callback(eager_linear.watchers.clear)
        _recorders.append(recorder)
    try:
        yield recorder
    finally:
        with _lock:
            _recorders.remove(recorder)
            if not _recorders:
                _watching.close()
        recorder.close()


def open_reports() -> list[Report]:
    return [recorder.report for recorder in _recorders]


def reported(compiled: Callable[..., Any], entries: Sequence[GraphOp]) -> Callable[..., Any]:
    """`compiled`, which now tells each open report that these ops have run."""

    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        # Under DDP, Dynamo runs each piece of a graph on fake tensors while it compiles the next.
        if not _recorders or dynamo.is_compiling():
            return compiled(*inputs)
        with running(entries, inputs):
            return compiled(*inputs)

    return run


@contextmanager
def running(entries: Sequence[GraphOp], inputs: Any) -> Iterator[None]:
    """Record these ops, and none of the matmuls in the block. `inputs` holds their weights."""
    for recorder in list(_recorders):
        for entry in entries:
            recorder.note(entry, None if entry.weight is None else inputs[entry.weight])
    outer, _thread.in_graph = getattr(_thread, "in_graph", False), True
    try:
        yield
    finally:
        _thread.in_graph = outer


def _note_matmul(left: Tensor, right: Tensor, recipe: Recipe | None = None) -> None:
    if getattr(_thread, "in_graph", False) or in_backward() or dynamo.is_compiling():
        return
    if found := eager_linears.find(left, right, recipe):
        for recorder in list(_recorders):
            recorder.note_eager(*found)
