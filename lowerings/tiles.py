"""The lowering of `fused`: a Triton kernel, written for the program from `quantize_kernels`' parts.

Its source holds only our own names and numbers.
"""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch

from fp8_compile import _torch, devices, reference
from fp8_compile._torch import TensorBox
from fp8_compile.devices import Tile
from fp8_compile.fused import Job, Program, Step
from fp8_compile.lowerings import pointwise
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
# The same results, without the instructions that guard against a tiny divisor. One past 2^126
# gives zero.
_BY_AT_LEAST_ONE = {
    "div": "{0} * libdevice.fast_dividef(1.0, {1})",
    "reciprocal": "libdevice.fast_dividef(1.0, {0})",
}
# It is within 1e-5 of the result, and may so differ from Inductor's in a bfloat16's last bit.
_ROUGH = {"exp": "libdevice.fast_expf({0})"}

_HEADER = """
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fp8_compile.lowerings.quantize_kernels import (
    _amax_of_tile, _corner, _load_line, _load_tile, _store_blocks, _store_lines,
    _store_whole_rows, _sums_of_tile, _zero_outside,
)

@triton.jit
"""
_PLACE = "rows, columns, n_rows, n_columns"


def lower(inputs: Sequence[TensorBox], amaxes: Sequence[TensorBox], text: str) -> list[TensorBox]:
    return _Kernel(inputs, amaxes, Program.parse(text)).launch()


class _Kernel:
    def __init__(
        self, inputs: Sequence[TensorBox], amaxes: Sequence[TensorBox], program: Program
    ) -> None:
        self.n_rows, self.n_columns = inputs[0].get_size()
        self.device = inputs[0].get_device_or_error()
        self.facts, self.amaxes, self.jobs = devices.facts(self.device), amaxes, program.jobs
        self.arguments: dict[str, Any] = {}
        self.n_inputs, self.loaded_bytes = len(inputs), 0
        # Statements that load. Those `by_column` do not depend on the rows.
        self.by_column: list[str] = []
        self.loads: list[str] = []
        for index, x in enumerate(inputs):
            self._load(index, _torch.in_memory(x))
        self.steps = dict(enumerate(program.steps, len(inputs)))
        self.formulas = _FORMULAS
        # A heavy tile has more threads than a row or a column has elements. With no more, Triton
        # would move the whole tile into the layout of such a line's load.
        self.has_lines = any(1 in x.get_size() for x in inputs[1:])
        self.has_several = len({job.value for job in self.jobs}) > 1
        self.is_heavy = self.has_several or self.loaded_bytes > 4 or self.has_lines
        self.results: list[TensorBox] = []

    def launch(self) -> list[TensorBox]:
        if self.jobs[0].op == "amax":
            self._launch_amax()
        elif self.jobs[0].op == "quantize_rows":
            self._launch_whole_rows()
        else:
            self._launch_cast()
        return self.results

    def _launch_amax(self) -> None:
        amaxes, tile = (
            [job for job in self.jobs if job.extent],
            self.facts.amax_tiles[self.is_heavy],
        )
        sizes = {"rows": self.n_rows, "columns": self.n_columns, "tensor": 1}
        lengths = [sizes[job.extent] for job in amaxes]
        starts = [sum(map(padded, lengths[:index])) for index in range(len(lengths))]
        # One buffer, so that one launch clears them all.
        full = _torch.lowerings[aten.full.default]
        size = [starts[-1] + lengths[-1], 1]
        zeros = _torch.in_memory(full(size, 0.0, dtype=torch.float32, device=self.device))
        calls = []
        for job, start, length in zip(amaxes, starts, lengths, strict=True):
            found = _torch.rows_of(zeros, start, length)
            calls.append(
                f"_amax_of_tile(v{job.value}, {self._pass(found)}, {_PLACE}, {job.extent!r})"
            )
            self.results.append(
                _torch.lowerings[aten.view](found, [1]) if job.extent == "tensor" else found
            )
        # Each row of tiles has sums of its own, since atomics would add them in any order.
        down, sums = _torch.at_least_one(_torch.ceil_div(self.n_rows, tile.rows)), []
        for job in self.jobs[len(amaxes) :]:
            parts = _torch.empty([down, self.n_columns], torch.float32, self.device)
            calls.append(
                f"_sums_of_tile(v{job.value}, {self._pass(parts)}, columns, n_columns, row)"
            )
            sums.append((parts, getattr(torch, job.dtype)))
        # Last tile first: the producer's last writes are still in L2, and what this kernel reads
        # last is what the cast reads first.
        lines = [
            _corner("tl.num_programs(0) - 1 - tl.program_id(0)", tile),
            *self._body(tile, calls),
        ]
        self._launch("fp8_amax", lines, self._count(tile), tile.warps)
        self.results += [pointwise.column_sums(*pair) for pair in sums]

    def _launch_cast(self) -> None:
        calls = [self._blocks(job) if job.block else self._lines(job) for job in self.jobs]
        shapes = [job.block[:: -1 if job.transpose else 1] or (1, 1) for job in self.jobs]
        least = [max(sides) for sides in zip(*shapes, strict=True)]
        name = "fp8_cast_blocks" if any(job.block for job in self.jobs) else "fp8_cast"
        whole = self.facts.block_tiles[self.is_heavy]
        strip = self.facts.block_strips[self.is_heavy]
        if max(least) < reference.BLOCK:
            tile = self.facts.cast_tiles[self.is_heavy]
        elif min(least) < reference.BLOCK:
            tile = strip if least[1] == reference.BLOCK else _turned(strip)
        elif any(min(shape) > 1 for shape in shapes):
            tile = whole
        else:
            # Such a tile would take too many registers. Some programs take strips along
            # its rows, and their neighbours, whose loads then hit L2, strips along its columns.
            if self.has_several and not self.has_lines:
                # Both run the steps, which then take longer than the loads.
                strip, self.formulas = self.facts.shared_strip, _FORMULAS | _ROUGH
            each = whole.rows // strip.rows
            lines = [
                _corner(f"tl.program_id(0) // {2 * each}", whole),
                f"part = tl.program_id(0) % {2 * each}",
            ]
            for way, (corner, own) in enumerate([("row", strip), ("column", _turned(strip))]):
                chosen = [
                    call for call, job in zip(calls, self.jobs, strict=True) if job.transpose == way
                ]
                start = f"{corner} += part % {each} * {strip.rows}"
                lines += [
                    f"if part // {each} == {way}:",
                    *_indented([start, *self._body(own, chosen)]),
                ]
            self._launch(name, lines, self._count(whole) * 2 * each, strip.warps)
            return
        lines = [_corner("tl.program_id(0)", tile), *self._body(tile, calls)]
        self._launch(name, lines, self._count(tile), tile.warps)

    def _launch_whole_rows(self) -> None:
        """Each program walks many rows, and then stores the amax of its part of each column."""
        (job,), width = self.jobs, 1 << (int(self.n_columns) - 1).bit_length()
        tile = self.facts.rows_tile._replace(
            rows=max(1, self.facts.rows_tile.columns // width), columns=width
        )
        # With several rows each, two small programs hide each other's waits.
        sharing = min(2, tile.rows)
        tile = tile._replace(warps=max(2, tile.warps // sharing**2))
        programs = sharing * devices.processor_count(self.device)
        # Rows that are loaded ahead wait in shared memory.
        fitting = self.facts.shared_memory // (sharing * tile.rows * width * self.loaded_bytes)
        data, scale = self._data(job), _torch.empty([self.n_rows, 1], torch.float32, self.device)
        parts = _torch.empty([programs, self.n_columns], torch.int32, self.device)
        call = f"most = tl.maximum(most, {self._store('_store_whole_rows', job, [data, scale])})"
        walk = f"tl.program_id(0) * {tile.rows}, n_rows, {programs * tile.rows}"
        lines = [
            "column = 0",
            *self._columns(tile),
            f"most = tl.zeros(({tile.rows}, {width}), tl.int32)",
            f"for row in tl.range({walk}, num_stages={max(1, min(tile.stages, fitting))}):",
            *_indented(self._rows(tile, [call])),
            f"part = {self._pass(parts)} + tl.program_id(0) * n_columns",
            "tl.store(part + columns, tl.max(most, 0), columns < n_columns)",
        ]
        self._launch("fp8_quantize_rows", lines, programs, tile.warps)
        self.results += [data, scale, pointwise.column_amax(parts)]

    def _launch(self, name: str, lines: Sequence[str], programs: Any, warps: int) -> None:
        arguments = {**self.arguments, "n_rows": self.n_rows, "n_columns": self.n_columns}
        source = "\n".join([f"{_HEADER}def {name}({', '.join(arguments)}):", *_indented(lines), ""])
        _torch.launch(getattr(_torch.load_source(source), name), programs, warps, **arguments)

    def _count(self, tile: Tile) -> Any:
        # A token count that depends on data may be zero, and the scales must be written even then.
        down = _torch.at_least_one(_torch.ceil_div(self.n_rows, tile.rows))
        return down * _torch.at_least_one(_torch.ceil_div(self.n_columns, tile.columns))

    def _body(self, tile: Tile, calls: Sequence[str]) -> list[str]:
        """The work on the tile at `row` and `column`."""
        return [*self._columns(tile), *self._rows(tile, calls)]

    def _columns(self, tile: Tile) -> list[str]:
        columns = f"column + tl.arange(0, {tile.columns})"
        if tile.rows == reference.BLOCK > tile.columns and self.jobs[0].block:
            # A thread then holds many rows of few columns, and works out few scales.
            columns = f"tl.max_contiguous({columns}, 2)"
        return [f"columns = {columns}", *self.by_column]

    def _rows(self, tile: Tile, calls: Sequence[str]) -> list[str]:
        sides = (self.n_rows, tile.rows), (self.n_columns, tile.columns)
        is_even = all(_torch.known(sympy.Eq(size % side, 0) & (size > 0)) for size, side in sides)
        # What the steps made of the zeros past the matrix's edge must not reach a result.
        made = sorted(
            {job.value for job in self.jobs if job.value >= self.n_inputs and not is_even}
        )
        zeroing = [f"v{value} = _zero_outside(v{value}, {_PLACE})" for value in made]
        values = *self.loads, *_statements(self.steps, self.formulas)
        return [f"rows = row + tl.arange(0, {tile.rows})", *values, *zeroing, *calls]

    def _pass(self, argument: Any) -> str:
        name = f"arg{len(self.arguments)}"
        self.arguments[name] = argument
        return name

    def _load(self, index: int, x: TensorBox) -> None:
        pointer, strides = self._pass(x), x.get_stride()
        has_rows, has_columns = (size != 1 for size in x.get_size())
        if index == 0 or (has_rows and has_columns):
            self.loaded_bytes += x.get_dtype().itemsize
            load = f"_load_tile({pointer}, {_PLACE}, {', '.join(map(self._pass, strides))})"
        elif has_rows:
            load = f"_load_line({pointer}, rows[:, None], n_rows, {self._pass(strides[0])})"
        elif has_columns:
            load = f"_load_line({pointer}, columns[None, :], n_columns, {self._pass(strides[1])})"
        else:
            load = f"tl.load({pointer}).to(tl.float32)"
        (self.loads if has_rows or index == 0 else self.by_column).append(f"v{index} = {load}")

    def _lines(self, job: Job) -> str:
        amax = _torch.in_memory(_torch.contiguous(self.amaxes[job.amax]))
        data, scale = self._data(job), _torch.empty(amax.get_size(), torch.float32, self.device)
        self.results += [data, scale]
        return self._store(
            "_store_lines", job, [amax, data, scale], not is_rowwise(amax), job.transpose
        )

    def _blocks(self, job: Job) -> str:
        data, dtype = self._data(job), reference.scale_type(job.block)
        size = list(map(_torch.ceil_div, self._sides(job), job.block))
        by_steps = reference.lies_by_steps(job.block)
        scale = _torch.empty(size[::-1] if by_steps else size, dtype, self.device)
        self.results += [data, _torch.lowerings[aten.permute](scale, [1, 0]) if by_steps else scale]
        return self._store("_store_blocks", job, [data, scale], *job.block, by_steps, job.transpose)

    def _sides(self, job: Job) -> tuple[Any, Any]:
        return (self.n_columns, self.n_rows) if job.transpose else (self.n_rows, self.n_columns)

    def _data(self, job: Job) -> TensorBox:
        lines, terms = self._sides(job)
        return _torch.empty([lines, padded(terms)], getattr(torch, job.dtype), self.device)

    def _store(
        self, function: str, job: Job, tensors: Sequence[TensorBox], *settings: object
    ) -> str:
        largest = torch.finfo(getattr(torch, job.dtype)).max
        constants = largest, job.power_of_two, self.facts.truncates, *settings
        arguments = *map(self._pass, tensors), _PLACE, "row, column", *map(repr, constants)
        return f"{function}(v{job.value}, {', '.join(arguments)})"


def _statements(steps: Mapping[int, Step], formulas: Mapping[str, str]) -> Iterator[str]:
    # The least that a value can be, where that is known.
    least: dict[int, float] = {}
    for index, (op, dtype, args) in steps.items():
        bounds = [least.get(x, -math.inf) if isinstance(x, int) else x for x in args]
        least[index] = {"exp": 0.0, "add": sum(bounds)}.get(op, -math.inf)
        is_safe = op in _BY_AT_LEAST_ONE and bounds[-1] == 1 and isinstance(args[-1], int)
        formula = (_BY_AT_LEAST_ONE if is_safe else formulas)[op]
        names = (f"v{x}" if isinstance(x, int) else f"tl.full((), {x!r}, tl.float32)" for x in args)
        rounding = "" if dtype in ("bool", "float32") else f".to(tl.{dtype}).to(tl.float32)"
        yield f"v{index} = ({formula.format(*names)}){rounding}"


def _corner(index: str, tile: Tile) -> str:
    return f"row, column = _corner({index}, n_columns, {tile.rows}, {tile.columns})"


def _turned(tile: Tile) -> Tile:
    return tile._replace(rows=tile.columns, columns=tile.rows)


def _indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]
