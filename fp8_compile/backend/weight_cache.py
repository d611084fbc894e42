"""The cached FP8 copies of weights, and packed copies of tables, for `cache_weights=True`.

All compiled graphs share a weight's copy, which is freed together with the weight's storage. A
stale copy is quantized again in place, so that the addresses in CUDA graphs stay valid.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
    """The cached copy of one matrix, which is a range of rows in a `_Buffer`."""

    key: Hashable
    storage_id: int
    first_row: int
    target: requantize.Target
    # The weight's version when it was last quantized. None forces it to be quantized again.
    version: int | None


class _Binding:
    """A weight, and the memory that it pointed to when a graph asked for its copy."""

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
    """The memory for one copy, or for the copies of projections that run as one matmul."""

    data: Tensor
    scale: Tensor
    copies: list[_Copy]
    # For each graph that reads some of the copies, the weights that those stand for.
    readers: list[list[_Binding]] = field(default_factory=list)
    # The plans that a user's CUDA graph has captured. They must live as long as the weights.
    captured: list["_Plan"] = field(default_factory=list)

    def find(self, keys: Sequence[Hashable]) -> list[_Copy] | None:
        """The consecutive copies with these keys, if the buffer has them."""
        runs = (self.copies[i : i + len(keys)] for i in range(len(self.copies)))
        return next((run for run in runs if [copy.key for copy in run] == list(keys)), None)


@dataclass(eq=False)
class _Plan:
    """The extra inputs of one graph for one set of weights, and how to bring them up to date."""

    inputs: list[Tensor] = field(default_factory=list)
    buffers: set[_Buffer] = field(default_factory=set)
    parts: dict[_Copy, Part] = field(default_factory=dict)
    on_host: list[_Copy] = field(default_factory=list)
    launches: list[Callable[..., None]] = field(default_factory=list)
    gpus: set[torch.device] = field(default_factory=set)
    versions: list[int] | None = None


class _Storage(NamedTuple):
    """Where a weight's storage was when it was last seen, and the buffers that copy from it."""

    address: int
    buffers: list[_Buffer]


class CachedWeights:
    """A compiled graph, which is given the cached FP8 copies as further inputs on each call."""

    def __init__(self, graph: Callable[[list[Any]], Any], groups: Sequence[Sequence[Part]]) -> None:
        self.graph, self.groups = graph, groups
        self.positions = sorted({part.input for group in groups for part in group})
        # The key is the addresses of the weights, since blocks of one class share a graph.
        self.plans: dict[tuple[int, ...], _Plan] = {}
        CACHE.graphs.add(self)

    def __call__(self, inputs: list[Any]) -> Any:
        with CACHE.lock:
            inputs += CACHE.fresh_copies(self, inputs)
        return self.graph(inputs)


class WeightCache:
    """Makes, refreshes and frees the copies. The process has one, `CACHE`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.graphs: weakref.WeakSet[CachedWeights] = weakref.WeakSet()
        # The key is the `id` of a weight's storage.
        self.storages: dict[int, _Storage] = {}
        # For each GPU, the stream of the last refresh and an event that was recorded after it.
        self._last_refresh: dict[torch.device, tuple[Any, Any]] = {}
        # This rises whenever an optimizer changes a weight that has a copy.
        self._optimizer_steps = 0
        self._optimizer_hook: object = None

    def fresh_copies(self, graph: CachedWeights, inputs: Sequence[Any]) -> list[Tensor]:
        """The data and scales that `graph` reads, after any stale ones are quantized again."""
        weights = [inputs[position] for position in graph.positions]
        addresses = tuple(map(Tensor.data_ptr, weights))
        is_capturing = weights[0].is_cuda and torch.cuda.is_current_stream_capturing()
        plan = graph.plans.get(addresses)
        if plan is None:
            if is_capturing:
                raise RuntimeError(
                    "The FP8 weights cannot be made inside a CUDA graph capture. Call the model "
                    "once before the capture, or compile it without cache_weights=True."
                )
            with torch.inference_mode(False), torch.no_grad():
                plan = self._plan(graph.groups, inputs)
            graph.plans[addresses] = plan
        for buffer in plan.buffers if is_capturing else ():
            buffer.captured += [] if plan in buffer.captured else [plan]
        with self._after_last_refresh(() if is_capturing else plan.gpus):
            versions = [self._optimizer_steps, *map(modules.version, weights)]
            ticket = 0
            if is_capturing:
                # A ticket forces one refresh, on the first replay. A captured `mark_stale` would
                # force one on every replay, and one on another stream might come too late.
                ticket = requantize.new_ticket() if _changed(plan, inputs) else 0
            elif versions != plan.versions:
                _mark_changed(plan, inputs)
                plan.versions = versions
            for launch in plan.launches:
                launch(ticket=ticket)
        for copy in plan.on_host:
            requantize.refresh_on_host(_matrix(inputs, plan.parts[copy]), copy.target)
        return plan.inputs

    def drop(self, tensors: Sequence[Any], frozen_tables: bool = True) -> None:
        """Free the copies of these weights, except those that a CUDA graph reads.

        With `frozen_tables=False`, the copies of tables that need no gradient stay too.
        """
        if self.storages:
            with self.lock:
                found = {buffer for buffer in self.buffers_of(tensors) if not buffer.captured}
                if found and not frozen_tables:
                    trained = self.buffers_of(x for x in tensors if x.requires_grad)
                    found = {x for x in found if x in trained or not x.copies[0].target.row_format}
                self.remove(found)

    @contextmanager
    def temporary_copies(self) -> Iterator[None]:
        """Free the copies that are made inside the block, when it ends."""
        before = self.buffers()
        try:
            yield
        finally:
            with self.lock:
                self.remove(self.buffers() - before)

    def buffers(self) -> set[_Buffer]:
        return self._buffers_in(list(self.storages))

    def buffers_of(self, tensors: Iterable[Any]) -> set[_Buffer]:
        return self._buffers_in(_storage_ids(tensors))

    def remove(self, buffers: set[_Buffer]) -> None:
        # The garbage collector may call this in the middle of any loop, even one of these.
        if not buffers:
            return
        for storage_id in {copy.storage_id for buffer in buffers for copy in buffer.copies}:
            if storage := self.storages.get(storage_id):
                others = [buffer for buffer in storage.buffers if buffer not in buffers]
                self.storages[storage_id] = _Storage(storage.address, others)
        for graph in list(self.graphs):
            for key, plan in list(graph.plans.items()):
                if not buffers.isdisjoint(plan.buffers):
                    graph.plans.pop(key, None)
        for buffer in buffers:
            buffer.captured = []

    def _buffers_in(self, storage_ids: Iterable[int]) -> set[_Buffer]:
        return {x for found in map(self.storages.get, storage_ids) if found for x in found.buffers}

    @contextmanager
    def _after_last_refresh(self, gpus: Iterable[torch.device]) -> Iterator[None]:
        """Make the block's kernels wait for the last refresh, if that was on another stream."""
        streams, last = {gpu: torch.cuda.current_stream(gpu) for gpu in gpus}, self._last_refresh
        for gpu, stream in streams.items():
            if gpu in last and last[gpu][0] != stream:
                stream.wait_event(last[gpu][1])
        yield
        for gpu, stream in streams.items():
            last[gpu] = stream, stream.record_event(last[gpu][1] if gpu in last else None)

    def _after_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Mark the copies of the weights that an optimizer has changed as stale.

        A fused step does not raise a weight's version. With sparse gradients it may also miss the
        elements that the refresh samples.
        """
        groups = optimizer.param_groups if self.storages else ()
        stepped = _storage_ids(p for group in groups for p in group["params"] if p.grad is not None)
        with self.lock:
            for buffer in self._buffers_in(stepped):
                self._optimizer_steps += 1
                for copy in (copy for copy in buffer.copies if copy.storage_id in stepped):
                    copy.version = None
                    if buffer.captured:
                        requantize.mark_stale(copy.target.state)

    def _remove_abandoned(self, weights: Sequence[Tensor]) -> None:
        """Free the copies that these weights, or others in their storages, no longer use.

        A weight abandons its copy when it is replaced or its `.data` is set. Its old storage may
        live on, for example as part of a larger tensor, so the copy cannot wait for that to end.
        """
        ids, nearby, abandoned = set(map(id, weights)), self.buffers_of(weights), set()
        for buffer in self.buffers():
            if buffer in nearby or any(id(x.weight()) in ids for xs in buffer.readers for x in xs):
                buffer.readers = [xs for xs in buffer.readers if all(x.holds() for x in xs)]
                if not (buffer.readers or buffer.captured):
                    abandoned.add(buffer)
        self.remove(abandoned)

    def _track(self, weight: Tensor) -> int:
        """Have a weight's copies freed together with its storage, and return that storage's id."""
        storage = weight.untyped_storage()
        if id(storage) not in self.storages:
            weakref.finalize(storage, self._forget, id(storage)).atexit = False
            self.storages[id(storage)] = _Storage(storage.data_ptr(), [])
        address, buffers = self.storages[id(storage)]
        if address != storage.data_ptr():  # It was resized, or moved to shared memory.
            self.remove(set(buffers))
            self.storages[id(storage)] = _Storage(storage.data_ptr(), [])
        return id(storage)

    def _forget(self, storage_id: int) -> None:
        with self.lock:
            self.remove(set(self.storages.pop(storage_id).buffers))

    def _plan(self, groups: Sequence[Sequence[Part]], inputs: Sequence[Any]) -> _Plan:
        if self._optimizer_hook is None:
            hook = torch.compiler.disable(self._after_optimizer_step)
            self._optimizer_hook = register_optimizer_step_post_hook(hook)
        self._remove_abandoned([inputs[part.input] for group in groups for part in group])
        plan = _Plan()
        for group in groups:
            buffer, copies = self._find_or_make(group, inputs)
            positions, first = dict.fromkeys(part.input for part in group), group[0]
            buffer.readers.append([_Binding(inputs[position]) for position in positions])
            rows = slice(copies[0].first_row, copies[-1].first_row + group[-1].size[0])
            has_one_scale = len(group) == 1 and not (first.rowwise or first.format.block)
            scale = buffer.scale[rows.start if has_one_scale else _scale_rows(rows, first)]
            plan.inputs += [buffer.data] if first.row_format else [buffer.data[rows], scale]
            plan.buffers.add(buffer)
            plan.parts.update(zip(copies, group, strict=True))
        plan.gpus = {x.device for x in plan.inputs if x.is_cuda}
        by_kernel = [x for x in plan.parts if devices.facts(x.target.data.device).runs_triton]
        plan.on_host = [copy for copy in plan.parts if copy not in by_kernel]
        matrices = [_matrix(inputs, plan.parts[copy]) for copy in by_kernel]
        plan.launches = requantize.launches(matrices, [copy.target for copy in by_kernel])
        return plan

    def _find_or_make(
        self, group: Sequence[Part], inputs: Sequence[Any]
    ) -> tuple[_Buffer, list[_Copy]]:
        weights = [inputs[part.input] for part in group]
        storage_ids = list(map(self._track, weights))
        keys = [
            (storage_id, x.dtype, part._replace(input=0, offset=x.storage_offset() + part.offset))
            for storage_id, x, part in zip(storage_ids, weights, group, strict=True)
        ]
        for buffer in self.storages[storage_ids[0]].buffers:
            if copies := buffer.find(keys):
                return buffer, copies
        buffer = _new_buffer(group, keys, storage_ids, weights[0].device)
        # A graph that ran some of these projections separately will now read the new buffer too.
        older = (old for old in self.buffers_of(weights) if not old.captured)
        self.remove({old for old in older if buffer.find([copy.key for copy in old.copies])})
        for storage_id in set(storage_ids):
            self.storages[storage_id].buffers.append(buffer)
        return buffer, buffer.copies


CACHE = WeightCache()


def invalidate(model: nn.Module) -> None:
    """Have the model's weights quantized again at its next call.

    Only `cache_weights=True` needs this, after a write that changes only a few elements and that
    autograd does not see, such as one through `.data` or NumPy.
    """
    model = unwrapped(model, "invalidate")
    tensors = [*model.parameters(), *model.buffers()]
    with CACHE.lock:
        CACHE.drop(tensors)
        for buffer in CACHE.buffers_of(tensors):
            for copy in buffer.copies:
                requantize.mark_stale(copy.target.state)


def _changed(plan: _Plan, inputs: Sequence[Any]) -> dict[_Copy, int]:
    """The copies whose weights are known to have been written, and those weights' versions."""
    versions = ((copy, modules.version(inputs[part.input])) for copy, part in plan.parts.items())
    return {copy: version for copy, version in versions if copy.version != version}


def _mark_changed(plan: _Plan, inputs: Sequence[Any]) -> None:
    for copy, version in _changed(plan, inputs).items():
        part = plan.parts[copy]
        if part.row_format:
            _check_table(_matrix(inputs, part), part.row_format)
        requantize.mark_stale(copy.target.state)
        copy.version = version


def _check_table(table: Tensor, format: str) -> None:
    """Raise the error that `pack_rows` would, since a kernel cannot. This waits for the GPU."""
    try:
        check_rows_fit(table, format)
    except ValueError as error:
        raise ValueError(f"In the {table.size(0)} x {table.size(1)} table: {error}") from None


def _storage_ids(tensors: Iterable[Any]) -> set[int]:
    plain = (x for x in tensors if type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided)
    return {id(x.untyped_storage()) for x in plain}


def _matrix(inputs: Sequence[Any], part: Part) -> Tensor:
    weight = inputs[part.input].detach()
    return weight.as_strided(part.size, part.stride, weight.storage_offset() + part.offset)


def _scale_rows(rows: slice, part: Part) -> slice:
    """The rows of a buffer's scales that cover these rows of its data."""
    height = part.format.block_rows
    return slice(rows.start // height, -(-rows.stop // height))


def _new_buffer(
    group: Sequence[Part], keys: Sequence[Hashable], storage_ids: list[int], device: torch.device
) -> _Buffer:
    rows, columns = sum(part.size[0] for part in group), group[0].size[1]
    format, row_format = group[0].format, group[0].row_format
    width = layout_of(row_format, columns).width if row_format else reference.padded(columns)
    data = torch.empty(rows, width, dtype=group[0].dtype, device=device)
    shape = (rows, 0) if row_format else reference.scale_shape((rows, columns), True, format)
    scale = torch.empty(shape, dtype=format.scale_dtype, device=device)
    buffer, start = _Buffer(data, scale, []), 0
    for key, storage_id, part in zip(keys, storage_ids, group, strict=True):
        own = slice(start, start + part.size[0])
        settings = part.read_as, part.rowwise, part.power_of_two, part.format, part.row_format
        target = requantize.Target(
            data[own], scale[_scale_rows(own, part)], requantize.new_state(device), *settings
        )
        buffer.copies.append(_Copy(key, storage_id, start, target, version=None))
        start = own.stop
    return buffer
