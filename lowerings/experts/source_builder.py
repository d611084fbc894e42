"""Builds the source of a kernel that works out a `Producer`'s matrix, one tile at a time.

The source holds only our own names and numbers, and no text from the user's model.
"""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from fp8_compile.compat import inductor
from fp8_compile.compat.inductor import TensorBox
from fp8_compile.compat.modules import untraced
from fp8_compile.config import devices
from fp8_compile.config.devices import Tile
from fp8_compile.lowerings.common import pointwise_codegen
from fp8_compile.lowerings.experts.groups import contiguous_buffer
from fp8_compile.lowerings.quantize.source_builder import indented
from fp8_compile.ops.experts_producer import Producer
from fp8_compile.ops.fused_quantize import run_steps

_HEADER = """
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fp8_compile.lowerings.common.dot_kernels import _in_bands
from fp8_compile.lowerings.common.tile_kernels import (
    _addresses, _erf_beside_one, _load_at, _load_vector, _raise_amax, _raise_amaxes,
    _round_to_bfloat16, _scale_and_inverse, _store_data, _zero_outside,
)
from fp8_compile.lowerings.experts.quantize_kernels import (
    _largest, _locate_tile, _size_bits, _store_part, _tiles_used,
)

@triton.jit
"""


class Source:
    """Its statements take the tile at `rows` and `columns` of each part, up to the row `end`.

    The one input of a producer without steps may be a stack. They then also need `group`.
    """

    def __init__(
        self, inputs: Sequence[TensorBox], picks: Sequence[TensorBox], producer: Producer
    ) -> None:
        self.device = inputs[0].get_device_or_error()
        self.facts, self.producer = devices.facts(self.device), producer
        self.arguments: dict[str, Any] = {}
        self.written: list[str] = []
        self.inputs = list(map(inductor.in_memory, inputs))
        self.picks = [self.argument(contiguous_buffer(x)) for x in picks]
        # The columns of one part.
        self.n_columns = inputs[0].get_size()[-1]
        self.width = self.number(self.n_columns)
        self._loads = [self._load(index, x) for index, x in enumerate(self.inputs)]

    def argument(self, value: Any) -> str:
        name = f"arg{len(self.arguments)}"
        self.arguments[name] = value
        return name

    def number(self, value: Any) -> str:
        """A size or a stride, which is an argument only if it is dynamic."""
        return str(value) if sympy.sympify(value).is_number else self.argument(value)

    def result(self, value: TensorBox) -> str:
        """Add an argument that the kernel writes to, and return its name."""
        self.written.append(self.argument(value))
        return self.written[-1]

    def launch(self, name: str, lines: Sequence[str], programs: Any, warps: int) -> None:
        head = f"{_HEADER}def {name}({', '.join(self.arguments)}):"
        kernel = getattr(inductor.load_source("\n".join([head, *indented(lines), ""])), name)
        inductor.launch(kernel, programs, warps, self.written, **self.arguments)

    def gathers(self) -> list[str]:
        """Statements that find the inputs' own rows for `rows`. They come before `values`."""
        return [f"{x}_rows = tl.load({x} + rows, rows < end, 0)" for x in self.picks]

    def is_bfloat16(self, value: int) -> bool:
        """Whether bfloat16 holds one of the producer's values exactly."""
        if value < len(self.inputs):
            return self.inputs[value].get_dtype() == torch.bfloat16
        op, dtype, args = self.producer.steps[value - len(self.inputs)]
        if op == "where" and dtype == "float32":
            return all(x == 0 if isinstance(x, float) else self.is_bfloat16(x) for x in args[1:])
        return dtype == "bfloat16"

    def values(self, tile: Tile, is_transposed: bool = False) -> list[str]:
        """Statements that leave each part in `x0`, `x1` and so on, with zeros past the edges."""
        # A tile is transposed as bfloat16, and Triton then rounds in pairs by itself.
        has_ptx = self.facts.has_ptx and not is_transposed
        steps = dict(enumerate(self.producer.steps, len(self.inputs)))
        parts = self.producer.parts
        outside = f"_zero_outside(v{{}}, rows, columns, end, {self.width})"
        outside = "v{}" if self._keeps_zeros(tile) else outside
        return [
            *(f"v{index} = {load}" for index, load in enumerate(self._loads)),
            *pointwise_codegen.statements(steps, parts, has_ptx),
            *(f"x{index} = {outside.format(part)}" for index, part in enumerate(parts)),
        ]

    def _keeps_zeros(self, tile: Tile) -> bool:
        """Whether the zeros that are loaded past the edges come out of the steps as zeros."""
        if tuple(self.producer.parts) == (0,):
            return True
        is_even = inductor.known(sympy.Eq(self.n_columns % tile.columns, 0))
        if not (is_even and all(self._has_rows(index) for index in range(len(self.inputs)))):
            return False
        with untraced():
            values = run_steps(
                [torch.zeros((), device="cpu")] * len(self.inputs), self.producer.steps
            )
            return all(values[part].item() == 0 for part in self.producer.parts)

    def _has_rows(self, index: int) -> bool:
        is_matrix = index == 0 or self.producer.picks[index] >= 0
        return is_matrix or self.inputs[index].get_size()[-2] != 1

    def _load(self, index: int, x: TensorBox) -> str:
        pointer, picks = self.argument(x), self.producer.picks[index]
        *stack, row_stride, column_stride = x.get_stride()
        has_rows, has_columns = (size != 1 for size in x.get_size()[-2:])
        if stack:
            # Rows are numbered through the whole stack.
            gap = self.number(stack[0] - x.get_size()[1] * row_stride)
            pointer = f"{pointer} + group.to(tl.int64) * {gap}"
        if index == 0 or picks >= 0 or (has_rows and has_columns):
            rows = "rows" if picks < 0 else f"{self.picks[picks]}_rows"
            strides = f"{self.number(row_stride)}, {self.number(column_stride)}"
            addresses = f"_addresses({pointer}, {rows}, columns, {strides})"
            return f"_load_at({addresses}, rows, columns, end, {self.width})"
        if has_rows:
            return f"_load_vector({pointer}, rows[:, None], end, {self.number(row_stride)})"
        if has_columns:
            stride = self.number(column_stride)
            return f"_load_vector({pointer}, columns[None, :], {self.width}, {stride})"
        return f"tl.load({pointer}).to(tl.float32)"
