"""Builds the source of a kernel for a `fused` program: its loads, its steps and its launch.

The source holds only our own names and numbers, and no text from the user's model.
"""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch

from fp8_compile.compat import inductor
from fp8_compile.compat.inductor import TensorBox
from fp8_compile.config import devices
from fp8_compile.config.devices import Tile
from fp8_compile.lowerings.common import pointwise_codegen
from fp8_compile.lowerings.quantize.inductor_ir import padded
from fp8_compile.ops.fused_quantize import Job, Program, type_name

_HEADER = """
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fp8_compile.lowerings.common.tile_kernels import (
    _addresses, _corner, _erf_beside_one, _inverse, _load_at, _load_vector, _magnitude_bits,
    _raise_amax, _raise_amaxes, _round_to_bfloat16, _scale_and_inverse, _store_blocks,
    _store_data, _store_scales, _store_sums, _zero_outside,
)

@triton.jit
"""
PLACE = "rows, columns, n_rows, n_columns"


class Source:
    def __init__(
        self, inputs: Sequence[TensorBox], vectors: Sequence[TensorBox], program: Program
    ) -> None:
        self.vectors = [inductor.in_memory(inductor.contiguous(x)) for x in vectors]
        self._pointers: dict[int, str] = {}
        sides = list(inputs[0].get_size())
        if program.joined is not None:
            sides[program.joined] = sum(x.get_size()[program.joined] for x in inputs)
        self.n_rows, self.n_columns = sides
        self.device = inputs[0].get_device_or_error()
        self.facts, self.jobs = devices.facts(self.device), program.jobs
        self.arguments: dict[str, Any] = {}
        self.written: list[str] = []
        self.loaded_bytes = 0
        # The code that loads each input. The loads in `by_column` do not depend on the rows.
        self.by_column: dict[int, str] = {}
        self.loads: dict[int, str] = {}
        inputs = list(map(inductor.in_memory, inputs))
        if program.joined is None:
            for index, x in enumerate(inputs):
                self._load(index, x)
        else:
            self._load_whole(0, inputs, program.joined)
        self.steps = dict(enumerate(program.steps, len(self.loads) + len(self.by_column)))
        dtypes = [
            type_name(x.get_dtype()) for x in inputs[: 1 if program.joined is not None else None]
        ]
        # The dtype that each value has been rounded to.
        self.dtypes = [*dtypes, *(step.dtype for step in program.steps)]
        # Heavy work gets a tile with more threads than it has rows or columns. With fewer, Triton
        # would move the whole tile into the layout in which it loads a vector input.
        self.has_vectors = any(1 in x.get_size() for x in inputs[1:])
        self.has_several = len({job.value for job in self.jobs}) > 1
        self.is_heavy = self.has_several or self.loaded_bytes > 4 or self.has_vectors

    def launch(self, name: str, lines: Sequence[str], programs: Any, warps: int) -> None:
        arguments = {**self.arguments, "n_rows": self.n_rows, "n_columns": self.n_columns}
        source = "\n".join([f"{_HEADER}def {name}({', '.join(arguments)}):", *indented(lines), ""])
        kernel = getattr(inductor.load_source(source), name)
        inductor.launch(kernel, programs, warps, self.written, **arguments)

    def argument(self, value: Any) -> str:
        name = f"arg{len(self.arguments)}"
        self.arguments[name] = value
        return name

    def vector(self, index: int) -> str:
        """The argument for an amax, a scale or a factor, which several jobs may read."""
        if index not in self._pointers:
            self._pointers[index] = self.argument(self.vectors[index])
        return self._pointers[index]

    def result(self, value: TensorBox) -> str:
        """Add an argument that the kernel writes to, and return its name."""
        self.written.append(self.argument(value))
        return self.written[-1]

    def down(self, tile: Tile) -> Any:
        # A token count that depends on data may be zero, and the scales must be written even then.
        return inductor.at_least_one(inductor.ceil_div(self.n_rows, tile.rows * tile.steps))

    def count(self, tile: Tile) -> Any:
        return self.down(tile) * inductor.at_least_one(
            inductor.ceil_div(self.n_columns, tile.columns)
        )

    def columns(self, columns: str, suffix: str = "") -> list[str]:
        """Statements for the loads that all the tiles in these columns share."""
        loads = (f"v{index}{suffix} = {load}" for index, load in self.by_column.items())
        return [f"columns = {columns}", *loads]

    def values(self, tile: Tile) -> list[str]:
        """Statements that load the tile at `rows` and `columns` and run the steps on it."""
        sides = (self.n_rows, tile.rows), (self.n_columns, tile.columns)
        is_even = all(inductor.known(sympy.Eq(size % side, 0) & (size > 0)) for size, side in sides)
        results = {job.value for job in self.jobs}
        # A cast transposes its tile as bfloat16, and Triton then rounds in pairs by itself.
        has_ptx = self.facts.has_ptx and self.jobs[0].op in ("amax", "quantize_rows")
        # The steps may turn the zeros past the matrix's edge into other values, so mask them again.
        made = [] if is_even else sorted(results & self.steps.keys())
        return [
            *(f"v{index} = {load}" for index, load in self.loads.items()),
            *pointwise_codegen.statements(self.steps, results, has_ptx),
            *(f"v{value} = _zero_outside(v{value}, {PLACE})" for value in made),
        ]

    def sides(self, job: Job) -> tuple[Any, Any]:
        return (self.n_columns, self.n_rows) if job.transpose else (self.n_rows, self.n_columns)

    def data(self, job: Job) -> TensorBox:
        rows, columns = self.sides(job)
        return inductor.empty([rows, padded(columns)], getattr(torch, job.dtype), self.device)

    def _load(self, index: int, x: TensorBox) -> None:
        has_rows, has_columns = (size != 1 for size in x.get_size())
        if index == 0 or (has_rows and has_columns):
            self._load_whole(index, [x], 0)
            return
        pointer, strides = self.argument(x), x.get_stride()
        if has_rows:
            stride = self.argument(strides[0])
            self.loads[index] = f"_load_vector({pointer}, rows[:, None], n_rows, {stride})"
        elif has_columns:
            stride = self.argument(strides[1])
            self.by_column[index] = (
                f"_load_vector({pointer}, columns[None, :], n_columns, {stride})"
            )
        else:
            self.by_column[index] = f"tl.load({pointer}).to(tl.float32)"

    def _load_whole(self, index: int, parts: Sequence[TensorBox], dim: int) -> None:
        self.loaded_bytes += parts[0].get_dtype().itemsize
        addresses, start = "", 0
        for x in parts:
            at, first = ["rows", "columns"], self.argument(start) if addresses else "0"
            at[dim] += f" - {first}"
            strides = map(self.argument, x.get_stride())
            own = f"_addresses({self.argument(x)}, {', '.join([*at, *strides])})"
            position = ("rows[:, None]", "columns[None, :]")[dim]
            addresses = f"tl.where({position} < {first}, {addresses}, {own})" if addresses else own
            start += x.get_size()[dim]
        self.loads[index] = f"_load_at({addresses}, {PLACE})"


def arithmetic(job: Job) -> str:
    """A job's FP8_MAX and POWER_OF_TWO arguments, as source."""
    return f"{torch.finfo(getattr(torch, job.dtype)).max!r}, {job.power_of_two}"


def indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]
