"""The lowering of `fused`: a Triton kernel, written for the program from `quantize_kernels`' parts.

Its source holds only our own names and numbers.
"""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from fp8_compile import _torch, devices, reference
from fp8_compile._torch import TensorBox
from fp8_compile.fused import Job, Program, Step
from fp8_compile.lowerings.pointwise import is_rowwise, padded

aten = torch.ops.aten

_FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "lt": "tl.where({0} < {1}, 1.0, 0.0)",
    "le": "tl.where({0} <= {1}, 1.0, 0.0)",
    "gt": "tl.where({0} > {1}, 1.0, 0.0)",
    "ge": "tl.where({0} >= {1}, 1.0, 0.0)",
    **{name: f"libdevice.{name}({{0}})" for name in ("exp", "tanh", "erf")},
    "clone": "{0}",
    "neg": "{0} * -1.0",
    "abs": "tl.abs({0})",
    "reciprocal": "1.0 / {0}",
    "relu": "tl.where({0} < 0, 0.0, {0})",
    "sigmoid": "tl.sigmoid({0})",
    "where": "tl.where({0} != 0, {1}, {2})",
}

_SOURCE = """
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fp8_compile.lowerings.quantize_kernels import (
    _amax_of_tile, _column_amax, _load_line, _load_tile, _store_blocks, _store_lines,
    _store_whole_rows, _tile_count, _tile_indices, _zero_outside,
)

@triton.jit
def {name}({parameters}, n_rows, n_columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    {before}
    tiles = _tile_count(n_rows, n_columns, ROWS, COLUMNS)
    {loop}
        rows, columns, row, column = _tile_indices({tile}, n_columns, ROWS, COLUMNS)
        {body}
    {after}
"""


def lower(inputs: Sequence[TensorBox], amaxes: Sequence[TensorBox], text: str) -> list[TensorBox]:
    program, kernel = Program.parse(text), _Kernel(*map(_torch.in_memory, inputs))
    for step in program.steps:
        kernel.step(step)
    kernel.clear_amaxes(program.jobs)
    name, tile = kernel.choose(program.jobs)
    sides = (kernel.n_rows, tile.rows), (kernel.n_columns, tile.columns)
    has_edge = not all(_torch.known(sympy.Eq(size % side, 0) & (size > 0)) for size, side in sides)
    results = []
    for job in program.jobs:
        if has_edge and job.value >= len(inputs):
            kernel.zero_outside(job.value)
        results += getattr(kernel, job.op)(job, amaxes)
    kernel.launch(name, tile)
    return results


class _Kernel:
    def __init__(self, *inputs: TensorBox) -> None:
        self.n_rows, self.n_columns = inputs[0].get_size()
        self.device = inputs[0].get_device_or_error()
        self.arguments: dict[str, Any] = {}
        self.before: list[str] = []
        self.body: list[str] = []
        self.after: list[str] = []
        self.n_values = self.loaded_bytes = 0
        self.zeroed: set[int] = set()
        for x in inputs:
            self._load(x)

    def _pass(self, argument: Any) -> str:
        name = f"arg{len(self.arguments)}"
        self.arguments[name] = argument
        return name

    def _assign(self, expression: str) -> None:
        self.body.append(f"v{self.n_values} = {expression}")
        self.n_values += 1

    def _load(self, x: TensorBox) -> None:
        pointer, strides = self._pass(x), x.get_stride()
        has_rows, has_columns = (size != 1 for size in x.get_size())
        if not self.n_values or (has_rows and has_columns):
            self.loaded_bytes += x.get_dtype().itemsize
            self._assign(f"_load_tile({pointer}, *place, {', '.join(map(self._pass, strides))})")
        elif has_rows:
            self._assign(f"_load_line({pointer}, rows, n_rows, {self._pass(strides[0])})[:, None]")
        elif has_columns:
            self._assign(
                f"_load_line({pointer}, columns, n_columns, {self._pass(strides[1])})[None, :]"
            )
        else:
            self._assign(f"tl.load({pointer}).to(tl.float32)")

    def step(self, step: Step) -> None:
        args = (
            f"v{x}" if isinstance(x, int) else f"tl.full((), {x!r}, tl.float32)" for x in step.args
        )
        rounding = "" if step.dtype in ("bool", "float32") else f".to(tl.{step.dtype})"
        self._assign(f"({_FORMULAS[step.op].format(*args)}){rounding}.to(tl.float32)")

    def zero_outside(self, value: int) -> None:
        """What the steps made of the zeros past the matrix's edge must not reach a result."""
        if value not in self.zeroed:
            self.zeroed.add(value)
            self.body.append(f"v{value} = _zero_outside(v{value}, *place)")

    def clear_amaxes(self, jobs: Sequence[Job]) -> None:
        """They are parts of one buffer, so that one launch clears them all."""
        self.lengths = {"rows": self.n_rows, "columns": self.n_columns, "tensor": 1}
        extents = [job.extent or "columns" for job in jobs if job.op in ("amax", "quantize_rows")]
        if extents:
            total = sum(padded(self.lengths[x]) for x in extents[:-1]) + self.lengths[extents[-1]]
            full = _torch.lowerings[aten.full.default]
            self.zeros = _torch.in_memory(
                full([total, 1], 0.0, dtype=torch.float32, device=self.device)
            )
            self.taken = 0

    def _next_amax(self, extent: str) -> TensorBox:
        found = _torch.rows_of(self.zeros, self.taken, self.lengths[extent])
        self.taken += padded(self.lengths[extent])
        return found

    def amax(self, job: Job, _: object) -> list[TensorBox]:
        found = self._next_amax(job.extent)
        self.body.append(
            f"_amax_of_tile(v{job.value}, {self._pass(found)}, *place, {job.extent!r})"
        )
        return [_torch.lowerings[aten.view](found, [1]) if job.extent == "tensor" else found]

    def quantize(self, job: Job, amaxes: Sequence[TensorBox]) -> list[TensorBox]:
        amax = _torch.in_memory(_torch.contiguous(amaxes[job.amax]))
        data, scale = self._data(job), _torch.empty(amax.get_size(), torch.float32, self.device)
        self._store("_store_lines", job, [amax, data, scale], not is_rowwise(amax), job.transpose)
        return [data, scale]

    def quantize_blocks(self, job: Job, _: object) -> list[TensorBox]:
        data, dtype = self._data(job), reference.scale_type(job.block)
        sides = (self.n_rows, self.n_columns)[:: -1 if job.transpose else 1]
        size = list(map(_torch.ceil_div, sides, job.block))
        by_steps = reference.lies_by_steps(job.block)
        scale = _torch.empty(size[::-1] if by_steps else size, dtype, self.device)
        self._store("_store_blocks", job, [data, scale], *job.block, by_steps, job.transpose)
        return [data, _torch.lowerings[aten.permute](scale, [1, 0]) if by_steps else scale]

    def quantize_rows(self, job: Job, _: object) -> list[TensorBox]:
        data, scale = self._data(job), _torch.empty([self.n_rows, 1], torch.float32, self.device)
        found = self._next_amax("columns")
        self._store("_store_whole_rows", job, [data, scale])
        # Kept until the end, so that a program's atomics are few.
        self.before.append("most = tl.zeros((ROWS, COLUMNS), tl.int32)")
        self.body[-1] = f"most = tl.maximum(most, {self.body[-1]})"
        self.after.append(
            f"_column_amax(most, {self._pass(found)}, tl.arange(0, COLUMNS), n_columns)"
        )
        return [data, scale, found]

    def _data(self, job: Job) -> TensorBox:
        lines, terms = (self.n_rows, self.n_columns)[:: -1 if job.transpose else 1]
        return _torch.empty([lines, padded(terms)], getattr(torch, job.dtype), self.device)

    def _store(
        self, function: str, job: Job, tensors: Sequence[TensorBox], *settings: object
    ) -> None:
        constants = torch.finfo(getattr(torch, job.dtype)).max, job.power_of_two, *settings
        arguments = (
            f"v{job.value}",
            *map(self._pass, tensors),
            "*place, row, column",
            *map(repr, constants),
        )
        self.body.append(f"{function}({', '.join(arguments)})")

    def launch(self, name: str, tile: devices.Tile) -> None:
        facts = devices.facts(self.device)
        # A token count that depends on data may be zero, and the scales must be written even then.
        programs = _torch.at_least_one(_torch.ceil_div(self.n_rows, tile.rows))
        programs *= _torch.at_least_one(_torch.ceil_div(self.n_columns, tile.columns))
        loop = "for tile in tl.static_range(1):"
        index = "tl.program_id(0)"
        if tile.stages:
            # Tiles that are loaded ahead wait in shared memory, beside one that is being turned.
            fitting = facts.shared_memory // (tile.rows * tile.columns * self.loaded_bytes)
            stages = max(1, min(tile.stages, fitting))
            loop = f"for tile in tl.range({index}, tiles, tl.num_programs(0), num_stages={stages}):"
            programs, index = devices.processor_count(self.device), "tile"
        source = _SOURCE.format(
            name=name,
            parameters=", ".join(self.arguments),
            before="\n    ".join(self.before),
            loop=loop,
            # Last tile first: the producer's last writes are still in L2, and what an amax reads
            # last is what the cast reads first.
            tile=f"tiles - 1 - {index}" if name == "fp8_amax" else index,
            body="\n        ".join(self.body).replace("*place", "rows, columns, n_rows, n_columns"),
            after="\n    ".join(self.after),
        )
        sizes = {"n_rows": self.n_rows, "n_columns": self.n_columns}
        _torch.launch(
            _jit(name, source),
            programs,
            tile.warps,
            **self.arguments,
            **sizes,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
        )

    def choose(self, jobs: Sequence[Job]) -> tuple[str, devices.Tile]:
        facts = devices.facts(self.device)
        is_heavy = len({job.value for job in jobs}) > 1 or self.loaded_bytes > 4
        if jobs[0].op == "amax":
            return "fp8_amax", facts.amax_tiles[is_heavy]
        if jobs[0].op == "quantize_rows":
            tile, width = facts.rows_tile, 1 << (int(self.n_columns) - 1).bit_length()
            return "fp8_quantize_rows", tile._replace(
                rows=max(1, tile.columns // width), columns=width
            )
        blocks = [job.block[:: -1 if job.transpose else 1] for job in jobs if job.block]
        if not blocks:
            return "fp8_cast", facts.cast_tiles[is_heavy]
        rows, columns = map(max, zip(*blocks, strict=True))
        if min(rows, columns) == reference.BLOCK:
            return "fp8_cast_blocks", facts.block_tiles[is_heavy]
        tile = facts.cast_tiles[is_heavy]
        if rows > tile.rows:
            tile = tile._replace(rows=rows, columns=max(columns, tile.rows * tile.columns // rows))
        elif columns > tile.columns:
            tile = tile._replace(
                columns=columns, rows=max(rows, tile.rows * tile.columns // columns)
            )
        return "fp8_cast_blocks", tile


@functools.cache
def _jit(name: str, source: str) -> Any:
    return getattr(_torch.load_source(source), name)
