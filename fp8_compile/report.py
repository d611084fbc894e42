"""What the backend did: one entry per matched op, and the rewritten graphs."""

import glob
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import fx

from fp8_compile.names import covers
from fp8_compile.recipes import Recipe, recipe_name

# An op below this SQNR is worth excluding. Gaussian operands give 24.6 dB at the least, and 20 and
# 6 dB in the two narrow row formats.
LEAST_DB = 20.0
LEAST_DB_OF_FORMAT = {"int4": 14.0, "int2": 2.0}
# So is one that flushes more than this. SQNR misses that where a few huge values are the signal.
MOST_FLUSHED = 0.1
WORST_SHOWN = 10

SIDE_EFFECTS = (
    "Inside a checkpoint a write to outside state is a break too, as in transformers 5.27, unless "
    "torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint is True."
)


@dataclass(frozen=True, kw_only=True)
class Op:
    """One matched op.

    `input_shape` is (tokens, in_features) and `weight_shape` (out_features, in_features), however
    the model lays them out. A dynamic size is the one first seen, or None if it depends on data.
    `matmuls` names those of "output", "grad_input" and "grad_weight" that were rewritten. `reason`
    says why the op, or a part of it that the recipe covers, stays in high precision.

    `expected_speedup` is its GPU time in high precision over that with its recipe, by estimate.

    An embedding has the shapes of its indices and its table, and a `format` in place of a recipe.

    `explain(accuracy=True)` fills `sqnr` and `flushed`, by matmul; a look-up has only "output".
    `sqnr` is in dB, against the op that was replaced. `flushed` is the share of non-zero values
    that became zero, in the operand that lost most.
    """

    fqn: str
    kind: str
    rewritten: bool
    reason: str | None
    input_shape: tuple[int | None, ...]
    weight_shape: tuple[int | None, ...]
    recipe: Recipe | None
    matmuls: tuple[str, ...]
    format: str | None = None
    expected_speedup: float | None = None
    sqnr: Mapping[str, float] = field(default_factory=dict, hash=False)
    flushed: Mapping[str, float] = field(default_factory=dict, hash=False)


@dataclass(eq=False)
class Report:
    ops: list[Op] = field(default_factory=list)
    graphs: list[fx.GraphModule] = field(default_factory=list, repr=False)
    # From `explain(accuracy=True)`: the `exclude` that it was given, then the inaccurate ops.
    exclude: list[str] | None = None

    def __str__(self) -> str:
        if not self.ops:
            if self.graphs:
                return "No linear was found in the compiled graphs."
            return (
                "Nothing was compiled. A model compiles at its first call, and not again. One of "
                "torch's own classes, such as nn.Sequential, needs torch.compile(model): Dynamo "
                "skips it under model.compile(). It also skips a checkpointed block with a graph "
                f"break, which fullgraph=True shows. {SIDE_EFFECTS}"
            )
        rows = [("name", "kind", "input", "weight", "result"), *map(_row, self.ops)]
        if any(op.expected_speedup for op in self.ops):
            speedups = (op.expected_speedup for op in self.ops)
            rows = _widened(rows, [("expected",), *((f"{x:.2f}x" if x else "",) for x in speedups)])
        if self.exclude is not None:
            rows = _widened(rows, [("SQNR", "flushed"), *map(_worst_figures, self.ops)])
        rewritten = sum(op.rewritten for op in self.ops)
        how = "are quantized" if any(op.format for op in self.ops) else "run in FP8"
        lines = [*_table(rows), f"{rewritten} of {len(self.ops)} ops {how}."]
        if self.exclude is not None:
            lines += ["", *_findings(self.ops, self.exclude)]
        return "\n".join(lines)


def _widened(rows: Sequence[Sequence[str]], more: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    return [(*row[:-1], *own, row[-1]) for row, own in zip(rows, more, strict=True)]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _row(op: Op) -> tuple[str, ...]:
    if op.format is not None:
        result = f"{op.format} rows"
    elif op.recipe is None:
        result = f"high precision: {op.reason}"
    else:
        result = f"{recipe_name(op.recipe) or 'custom recipe'}: {', '.join(op.matmuls)}"
        result += f" ({op.reason})" if op.reason else ""
    input_shape, weight_shape = (
        " x ".join("?" if size is None else str(size) for size in shape)
        for shape in (op.input_shape, op.weight_shape)
    )
    return op.fqn or "(root)", op.kind, input_shape, weight_shape, result


def _figures(sqnr: float, flushed: float) -> tuple[str, str]:
    return f"{sqnr:.1f} dB", f"{flushed:.1%}"


def _worst_figures(op: Op) -> tuple[str, str]:
    if not op.sqnr:
        return "", ""
    lowest = min((db for db in op.sqnr.values() if not math.isnan(db)), default=math.nan)
    return _figures(lowest, max(op.flushed.values()))


def _margin(op: Op, role: str) -> float:
    return op.sqnr[role] - LEAST_DB_OF_FORMAT.get(op.format or "", LEAST_DB)


def _is_inaccurate(op: Op, role: str) -> bool:
    return _margin(op, role) < 0 or op.flushed[role] > MOST_FLUSHED


def _worst_first(ops: Sequence[Op]) -> list[tuple[Op, str]]:
    """Each op with its worst matmul: the inaccurate ones first, and then by SQNR."""

    def rank(item: tuple[Op, str]) -> tuple[bool, float]:
        return not _is_inaccurate(*item), _margin(*item)

    each = ([(op, role) for role, db in op.sqnr.items() if not math.isnan(db)] for op in ops)
    return sorted((min(matmuls, key=rank) for matmuls in each if matmuls), key=rank)


def _inaccurate_names(ops: Sequence[Op]) -> list[str]:
    return list(dict.fromkeys(op.fqn for op, role in _worst_first(ops) if _is_inaccurate(op, role)))


def mending_patterns(ops: Sequence[Op]) -> list[str]:
    """What `exclude` needs to keep the inaccurate ops in high precision."""
    return [glob.escape(fqn) for fqn in _inaccurate_names(ops)]


def _findings(ops: Sequence[Op], exclude: Sequence[str]) -> Iterator[str]:
    if any(math.isnan(db) for op in ops for db in op.sqnr.values()):
        yield "An SQNR of nan means that the op gives nothing finite in high precision either."
    worst, names = _worst_first(ops), _inaccurate_names(ops)
    if not worst:
        yield "No op's accuracy could be measured."
        return
    rows = [
        (op.fqn or "(root)", role, *_figures(op.sqnr[role], op.flushed[role]))
        for op, role in worst[:WORST_SHOWN]
    ]
    yield from _table([("worst first", "matmul", "SQNR", "flushed"), *rows])
    if not names:
        yield "No op is inaccurate enough on this batch to be worth excluding."
        return
    yield "To keep the inaccurate ops in high precision, put this in the options:"
    yield f'    "exclude": {list(exclude)!r}'
    covered = {op.fqn for op in ops if op.rewritten and any(covers(x, op.fqn) for x in exclude)}
    if others := sorted(covered - set(names)):
        yield f"A pattern covers all that is inside its module, so that also leaves out {others}."


# Shared by all threads: a model may be called from a worker of the thread that is capturing.
_open_reports: list[Report] = []


@contextmanager
def capture() -> Iterator[Report]:
    """Record what the backend compiles inside the block, hits in the compile cache included.

    A model compiles at its first call, so that call belongs inside the block. Its backward graph
    joins `report.graphs` when backward first runs.
    """
    report = Report()
    _open_reports.append(report)
    try:
        yield report
    finally:
        _open_reports.remove(report)


def open_reports() -> list[Report]:
    return list(_open_reports)
