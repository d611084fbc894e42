"""`fp8.fused`: amax and quantize work on matrices of one shape, with the ops that produce them.

It is made after partitioning, and lowers to one kernel. The produced matrices are never written.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8_compile.config.weight_format import Format
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops.library import define, shapes_of


def _in_columns(inside: Tensor, outside: Tensor, start: Tensor, stop: Tensor) -> Tensor:
    columns = torch.arange(outside.size(1), device=outside.device)
    return torch.where((columns >= start) & (columns < stop), inside, outside)


# On float32 values, with 0 and 1 for booleans. The names are ATen's, except the last.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name)
        for name in (
            *("add", "sub", "mul", "div", "neg", "abs", "reciprocal", "relu"),
            *("exp", "sigmoid", "tanh", "erf", "lt", "le", "gt", "ge"),
        )
    },
    "clone": lambda x: x,
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "in_columns": _in_columns,
}


class Step(NamedTuple):
    """A pointwise op, rounded to `dtype`. An int among `args` is a value, a float a constant."""

    op: str
    dtype: str
    args: Sequence[int | float]


class Job(NamedTuple):
    """An amax, a quantize or a column sum of one value. The inputs are the first values."""

    op: str
    value: int
    # What an amax covers. With "columns", `quantize_rows` finds that amax for a later copy.
    extent: str = ""
    # The fields of the quantize ops. `amax` is a position among the vectors. For
    # `quantize_transposed`, that vector is the rows' scale.
    dtype: str = ""
    power_of_two: bool = False
    transpose: bool = False
    amax: int = -1
    format: str | None = None
    # The position of its factor among the vectors, if it has one.
    factor: int = -1

    @property
    def block(self) -> tuple[int, ...]:
        return Format.parse(self.format).block or ()


class Program(NamedTuple):
    steps: Sequence[Step]
    jobs: Sequence[Job]
    # If given, the inputs are the parts of one matrix, and join along this dimension.
    joined: int | None = None

    def text(self) -> str:
        return json.dumps(self)

    @classmethod
    def parse(cls, text: str) -> "Program":
        steps, jobs, joined = json.loads(text)
        return cls([Step(*step) for step in steps], [Job(*job) for job in jobs], joined)

    def values(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return inputs if self.joined is None else [torch.cat(list(inputs), self.joined)]


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def run_steps(inputs: Sequence[Tensor], steps: Sequence[Step]) -> list[Tensor]:
    """Every value in float32: the inputs, and then the result of each step."""
    values = [x.float() for x in inputs]
    for step in steps:
        args = (
            values[x] if isinstance(x, int) else inputs[0].new_full((), x, dtype=torch.float32)
            for x in step.args
        )
        values.append(ARITHMETIC[step.op](*args).to(getattr(torch, step.dtype)).float())
    return values


def _run(inputs: Sequence[Tensor], vectors: Sequence[Tensor], text: str) -> list[Tensor]:
    """The first input has the whole shape. Another may have a single row or column.

    `vectors` are the amaxes, scales and factors that the jobs read.
    """
    program = Program.parse(text)
    values = run_steps(program.values(inputs), program.steps)
    return [
        part
        for job in program.jobs
        for part in _results(job, values[job.value], vectors, linear_ops)
    ]


def _shapes(inputs: Sequence[Tensor], vectors: Sequence[Tensor], program: str) -> list[Tensor]:
    parsed = Program.parse(program)
    whole = parsed.values(inputs)[0]
    return [part for job in parsed.jobs for part in _results(job, whole, vectors, shapes_of)]


def _results(job: Job, x: Tensor, vectors: Sequence[Tensor], by: Any) -> Sequence[Tensor]:
    given, factor = (None if index < 0 else vectors[index] for index in (job.amax, job.factor))
    if job.op == "amax":
        return by.amax(x, [job.extent], [factor])
    if job.op == "sum":
        return [x.float().sum(0, keepdim=True).to(getattr(torch, job.dtype))]
    arithmetic = getattr(torch, job.dtype), job.power_of_two
    if job.op == "quantize":
        return by.quantize(x, given, *arithmetic, job.transpose, factor)
    if job.op == "quantize_transposed":
        return by.quantize_transposed(x, given, *arithmetic)
    if job.op == "quantize_blocks":
        return by.quantize_blocks(x, job.format, *arithmetic, job.transpose, factor)
    rows, *columns = by.amax(x, ["rows", job.extent] if job.extent else ["rows"], [factor])
    return *by.quantize(x, rows, *arithmetic, False, factor), *columns


fused = define(
    "fused", "(Tensor[] inputs, Tensor[] vectors, str program) -> Tensor[]", _run, _shapes
)
