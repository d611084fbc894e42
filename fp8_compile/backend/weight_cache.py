"""The quantized copies of weights and tables that `cache_weights=True` keeps between calls.

All compiled graphs share a copy. It belongs to its weight's storage and is freed with it. It is
refreshed in place, so that CUDA graphs keep their addresses.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fp8_compile.compat import modules
from fp8_compile.config import devices
from fp8_compile.config.row_formats import layout_of
from fp8_compile.config.weight_format import Part
from fp8_compile.lowerings.weight_cache import requantize
from fp8_compile.model.parameters import unwrapped
from fp8_compile.ops import linear_reference as reference
from fp8_compile.ops.embedding.packing import check_rows_fit


@dataclass(eq=False)
class _Copy:
    """One matrix's rows in a buffer."""

    key: Hashable
    storage: int
    start: int
    target: requantize.Target
    version: int | None


class _Binding:
    """A weight, and the memory that it was bound to when a graph asked for its copy."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.memory = weakref.ref(weight), self._memory(weight)

    @staticmethod
    def _memory(weight: Tensor) -> Hashable:
        return weight.data_ptr(), weight.shape, weight.stride(), weight.dtype

    def holds(self) -> bool:
        weight = self.weight()
        return weight is not None and self._memory(weight) == self.memory


@dataclass(eq=False)
class _Buffer:
    """The copies of projections that run as one matmul, or a single one."""

    data: Tensor
    scale: Tensor
    copies: list[_Copy]
    # For each graph that has asked for some of the copies, the weights that it read them for.
    readers: list[list[_Binding]] = field(default_factory=list)
    # What a user's CUDA graph has captured. It must stay until the weights themselves go.
    captured: list["_Plan"] = field(default_factory=list)

    def find(self, keys: Sequence[Hashable]) -> list[_Copy] | None:
        runs = (self.copies[i : i + len(keys)] for i in range(len(self.copies)))
        return next((run for run in runs if [copy.key for copy in run] == list(keys)), None)


@dataclass(eq=False)
class _Plan:
    """What one graph needs, for one set of weights."""

    inputs: list[Tensor] = field(default_factory=list)
    buffers: set[_Buffer] = field(default_factory=set)
    parts: dict[_Copy, Part] = field(default_factory=dict)
    on_host: list[_Copy] = field(default_factory=list)
    launches: list[Callable[..., None]] = field(default_factory=list)
    gpus: set[torch.device] = field(default_factory=set)
    versions: list[int] | None = None


# By the `id` of a storage: its address, and the buffers that hold copies of it.
_storages: dict[int, tuple[int, list[_Buffer]]] = {}
_graphs: "weakref.WeakSet[CachedWeights]" = weakref.WeakSet()
# By GPU: the stream of the last refresh, and an event after it.
_last_refresh: dict[torch.device, tuple[Any, Any]] = {}
# Rises when an optimizer has changed a weight that has a copy.
_optimizer_steps = 0
_lock = threading.RLock()


class CachedWeights:
    """A compiled graph, called with the FP8 weights that `hoist` took out of it."""

    def __init__(self, graph: Callable[[list[Any]], Any], groups: Sequence[Sequence[Part]]) -> None:
        self.graph, self.groups = graph, groups
        self.positions = sorted({part.input for group in groups for part in group})
        self.plans: dict[tuple[int, ...], _Plan] = {}
        _graphs.add(self)

    def __call__(self, inputs: list[Any]) -> Any:
        with _lock:
            inputs += self._fresh_copies(inputs)
        return self.graph(inputs)

    def _fresh_copies(self, inputs: Sequence[Any]) -> list[Tensor]:
        weights = [inputs[position] for position in self.positions]
        addresses = tuple(map(Tensor.data_ptr, weights))
        is_capturing = weights[0].is_cuda and torch.cuda.is_current_stream_capturing()
        plan = self.plans.get(addresses)
        if plan is None:
            if is_capturing:
                raise RuntimeError(
                    "The FP8 weights cannot be made inside a CUDA graph capture. Call the model "
                    "once before the capture, or compile it without cache_weights=True."
                )
            with torch.inference_mode(False), torch.no_grad():
                plan = _plan(self.groups, inputs)
            self.plans[addresses] = plan
        for buffer in plan.buffers if is_capturing else ():
            buffer.captured += [] if plan in buffer.captured else [plan]
        with _in_turn(() if is_capturing else plan.gpus):
            versions = [_optimizer_steps, *map(modules.version, weights)]
            ticket = 0
            if is_capturing:
                # A captured mark would requantize on every replay, and one on another stream
                # might come after the first.
                ticket = requantize.new_ticket() if _changed(plan, inputs) else 0
            elif versions != plan.versions:
                _mark_changed(plan, inputs)
                plan.versions = versions
            for launch in plan.launches:
                launch(ticket=ticket)
        for copy in plan.on_host:
            requantize.refresh_on_host(_matrix(inputs, plan.parts[copy]), copy.target)
        return plan.inputs


def _changed(plan: _Plan, inputs: Sequence[Any]) -> dict[_Copy, int]:
    """The copies whose weights are known to have been written, and those weights' versions."""
    versions = ((copy, modules.version(inputs[part.input])) for copy, part in plan.parts.items())
    return {copy: version for copy, version in versions if copy.version != version}


def _mark_changed(plan: _Plan, inputs: Sequence[Any]) -> None:
    for copy, version in _changed(plan, inputs).items():
        part = plan.parts[copy]
        if part.format:
            _check_table(_matrix(inputs, part), part.format)
        requantize.mark_stale(copy.target.state)
        copy.version = version


@contextmanager
def _in_turn(gpus: Iterable[torch.device]) -> Iterator[None]:
    """Put this refresh after the last one, which may have been on another stream."""
    streams = {gpu: torch.cuda.current_stream(gpu) for gpu in gpus}
    for gpu, stream in streams.items():
        if gpu in _last_refresh and _last_refresh[gpu][0] != stream:
            stream.wait_event(_last_refresh[gpu][1])
    yield
    for gpu, stream in streams.items():
        event = _last_refresh[gpu][1] if gpu in _last_refresh else None
        _last_refresh[gpu] = stream, stream.record_event(event)


@functools.cache
def _watch_optimizers() -> None:
    """A fused step counts no write, and with sparse gradients the samples may miss it too."""
    register_optimizer_step_post_hook(torch.compiler.disable(_after_optimizer_step))


def _after_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    global _optimizer_steps
    groups = optimizer.param_groups if _storages else ()
    stepped = _storages_of(p for group in groups for p in group["params"] if p.grad is not None)
    with _lock:
        for buffer in _buffers_in(stepped):
            _optimizer_steps += 1
            for copy in (copy for copy in buffer.copies if copy.storage in stepped):
                copy.version = None
                if buffer.captured:
                    requantize.mark_stale(copy.target.state)


@contextmanager
def temporary_copies() -> Iterator[None]:
    """Free the copies that are made inside the block."""
    before = _buffers_in(list(_storages))
    try:
        yield
    finally:
        with _lock:
            _remove(_buffers_in(list(_storages)) - before)


def invalidate(model: nn.Module) -> None:
    """Have the model's weights quantized again at its next call.

    Only `cache_weights=True` needs this, after a write that reaches only a few elements and goes
    around autograd, as through `.data` or NumPy.
    """
    model = unwrapped(model, "invalidate")
    tensors = [*model.parameters(), *model.buffers()]
    with _lock:
        drop(tensors)
        for buffer in _buffers_of(tensors):
            for copy in buffer.copies:
                requantize.mark_stale(copy.target.state)


def drop(tensors: Sequence[Any], frozen_tables: bool = True) -> None:
    """Free the copies of these weights, apart from those that a CUDA graph reads."""
    if _storages:
        with _lock:
            found = {buffer for buffer in _buffers_of(tensors) if not buffer.captured}
            if found and not frozen_tables:
                trained = _buffers_of(x for x in tensors if x.requires_grad)
                found = {x for x in found if x in trained or not x.copies[0].target.format}
            _remove(found)


def _check_table(table: Tensor, format: str) -> None:
    """Raise the error that `pack_rows` would, which a kernel cannot. This waits for the GPU."""
    try:
        check_rows_fit(table, format)
    except ValueError as error:
        raise ValueError(f"In the {table.size(0)} x {table.size(1)} table: {error}") from None


def _storages_of(tensors: Iterable[Any]) -> set[int]:
    plain = (x for x in tensors if type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided)
    return {id(x.untyped_storage()) for x in plain}


def _buffers_in(storages: Iterable[int]) -> set[_Buffer]:
    return {buffer for storage in storages for buffer in _storages.get(storage, (0, ()))[1]}


def _buffers_of(tensors: Iterable[Any]) -> set[_Buffer]:
    return _buffers_in(_storages_of(tensors))


def _remove(buffers: set[_Buffer]) -> None:
    # The garbage collector may call this in the middle of any loop, itself included.
    if not buffers:
        return
    for storage in {copy.storage for buffer in buffers for copy in buffer.copies}:
        if entry := _storages.get(storage):
            _storages[storage] = entry[0], [buffer for buffer in entry[1] if buffer not in buffers]
    for graph in list(_graphs):
        for key, plan in list(graph.plans.items()):
            if not buffers.isdisjoint(plan.buffers):
                graph.plans.pop(key, None)
    for buffer in buffers:
        buffer.captured = []


def _remove_abandoned(weights: Sequence[Tensor]) -> None:
    """Free the copies that these weights, or others in their storages, have left behind.

    A weight leaves its copy when it is replaced or its `.data` is set. The old values may live on,
    as one slice of a larger tensor does, so the end of their storage would come too late.
    """
    ids, nearby, abandoned = set(map(id, weights)), _buffers_of(weights), set()
    for buffer in _buffers_in(list(_storages)):
        if buffer in nearby or any(id(x.weight()) in ids for own in buffer.readers for x in own):
            buffer.readers = [own for own in buffer.readers if all(x.holds() for x in own)]
            if not (buffer.readers or buffer.captured):
                abandoned.add(buffer)
    _remove(abandoned)


def _forget(storage: int) -> None:
    with _lock:
        _remove(set(_storages.pop(storage)[1]))


def _watch(weight: Tensor) -> int:
    """The `id` of a weight's storage, which from now on takes its copies with it."""
    storage = weight.untyped_storage()
    if id(storage) not in _storages:
        weakref.finalize(storage, _forget, id(storage)).atexit = False
        _storages[id(storage)] = storage.data_ptr(), []
    address, buffers = _storages[id(storage)]
    if address != storage.data_ptr():  # It was resized, or moved to shared memory.
        _remove(set(buffers))
        _storages[id(storage)] = storage.data_ptr(), []
    return id(storage)


def _matrix(inputs: Sequence[Any], part: Part) -> Tensor:
    weight = inputs[part.input].detach()
    return weight.as_strided(part.size, part.stride, weight.storage_offset() + part.offset)


def _plan(groups: Sequence[Sequence[Part]], inputs: Sequence[Any]) -> _Plan:
    _watch_optimizers()
    _remove_abandoned([inputs[part.input] for group in groups for part in group])
    plan = _Plan()
    for group in groups:
        buffer, copies = _find_or_make(group, inputs)
        positions = dict.fromkeys(part.input for part in group)
        buffer.readers.append([_Binding(inputs[position]) for position in positions])
        rows = slice(copies[0].start, copies[-1].start + group[-1].size[0])
        has_one_scale = len(group) == 1 and not (group[0].rowwise or group[0].block)
        scale = (
            buffer.scale[rows.start] if has_one_scale else buffer.scale[_of_scales(rows, group[0])]
        )
        plan.inputs += [buffer.data] if group[0].format else [buffer.data[rows], scale]
        plan.buffers.add(buffer)
        plan.parts.update(zip(copies, group, strict=True))
    plan.gpus = {x.device for x in plan.inputs if x.is_cuda}
    by_kernel = [copy for copy in plan.parts if devices.facts(copy.target.data.device).runs_triton]
    plan.on_host = [copy for copy in plan.parts if copy not in by_kernel]
    matrices = [_matrix(inputs, plan.parts[copy]) for copy in by_kernel]
    plan.launches = requantize.launches(matrices, [copy.target for copy in by_kernel])
    return plan


def _of_scales(rows: slice, part: Part) -> slice:
    height = part.block[0] if part.block else 1
    return slice(rows.start // height, -(-rows.stop // height))


def _find_or_make(group: Sequence[Part], inputs: Sequence[Any]) -> tuple[_Buffer, list[_Copy]]:
    weights = [inputs[part.input] for part in group]
    storages = list(map(_watch, weights))
    keys = [
        (
            storage,
            weight.dtype,
            part._replace(input=0, offset=weight.storage_offset() + part.offset),
        )
        for storage, weight, part in zip(storages, weights, group, strict=True)
    ]
    for buffer in _storages[storages[0]][1]:
        if copies := buffer.find(keys):
            return buffer, copies

    device, rows = weights[0].device, sum(part.size[0] for part in group)
    format, columns = group[0].format, group[0].size[1]
    width = layout_of(format, columns).width if format else reference.padded(columns)
    data = torch.empty(rows, width, dtype=group[0].dtype, device=device)
    shape = (rows, 0) if format else reference.scale_shape((rows, columns), True, group[0].block)
    scale = torch.empty(shape, dtype=reference.scale_type(group[0].block), device=device)
    buffer = _Buffer(data, scale, [])
    start = 0
    for key, storage, part in zip(keys, storages, group, strict=True):
        own = slice(start, start + part.size[0])
        arithmetic = part.read_as, part.rowwise, part.power_of_two, part.block, format
        target = requantize.Target(
            data[own], scale[_of_scales(own, part)], requantize.new_state(device), *arithmetic
        )
        buffer.copies.append(_Copy(key, storage, start, target, version=None))
        start = own.stop
    # A graph that ran some of these projections apart will read them from here too.
    older = (old for old in _buffers_of(weights) if not old.captured)
    _remove({old for old in older if buffer.find([copy.key for copy in old.copies])})
    for storage in set(storages):
        _storages[storage][1].append(buffer)
    return buffer, buffer.copies
