"""What ran: one entry for each linear or look-up, and the rewritten graphs."""

import glob
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch import fx

from fp8_compile.config.recipes import Recipe, recipe_name
from fp8_compile.config.selection import covers

# An op below this SQNR is worth excluding. Gaussian operands give 24.6 dB at the least, and 20 and
# 6 dB in the two narrow row formats.
LEAST_DB = 20.0
LEAST_DB_OF_FORMAT = {"int4": 14.0, "int2": 2.0}
# So is an op that flushes more than this share of its values to zero. SQNR misses that where a few
# huge values are the signal.
MOST_FLUSHED = 0.1
WORST_SHOWN = 10

SOME_CALLS = "some calls stay in high precision"


@dataclass(frozen=True, kw_only=True)
class OpReport:
    """One linear or look-up, over all of its calls.

    `input_shape` is (tokens, in_features) and `weight_shape` (out_features, in_features), however
    the model lays them out. A dynamic size is the one first seen, or None if it depends on data.
    `matmuls` names those of "output", "grad_input" and "grad_weight" that were rewritten. `reason`
    says why the op, some of its calls or a part that the recipe covers stays in high precision.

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
class GraphOp:
    """An op of a graph. Equal blocks share the graph, so only a call shows whose op it is."""

    op: OpReport
    # Which of the graph's inputs its weight comes from.
    weight: int | None = None
    # The op's name is that of the weight's module, less this many trailing parts.
    levels_up: int | None = None
    # Tells apart the linears that read different slices of one parameter.
    part: int = 0


@dataclass(eq=False, repr=False)
class Report:
    # Entries are named only when they are read, since a later call may show a wider model.
    list_ops: Callable[[], list[OpReport]] = list
    graphs: list[fx.GraphModule] = field(default_factory=list)
    # From `explain(accuracy=True)`: the `exclude` that it was given, then the inaccurate ops.
    exclude: list[str] | None = None

    @property
    def ops(self) -> list[OpReport]:
        return self.list_ops()

    def __repr__(self) -> str:
        ops = self.ops
        if not ops:
            return "No linear ran."
        rows = [("name", "kind", "input", "weight", "result"), *map(_row, ops)]
        if any(op.expected_speedup for op in ops):
            speedups = (op.expected_speedup for op in ops)
            rows = _widened(rows, [("expected",), *((f"{x:.2f}x" if x else "",) for x in speedups)])
        if self.exclude is not None:
            rows = _widened(rows, [("SQNR", "flushed"), *map(_worst_figures, ops)])
        rewritten = sum(op.rewritten for op in ops)
        how = "are quantized" if any(op.format for op in ops) else "run in FP8"
        partly = sum(op.rewritten and SOME_CALLS in (op.reason or "") for op in ops)
        how += f", {partly} of them only in some calls" if partly else ""
        lines = [*aligned([rows[0], *_folded(rows[1:])]), f"{rewritten} of {len(ops)} ops {how}."]
        if self.exclude is not None:
            lines += ["", *_findings(ops, self.exclude)]
        return "\n".join(lines)


def _folded(rows: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """The rows, with those that differ only in the number of their block on one line."""
    names = [row[0].split(".") for row in rows]
    folded = [(tuple(name), row[1:]) for name, row in zip(names, rows, strict=True)]
    # Inner numbers, such as those of experts, fold first. A name's last part is never folded.
    for place in reversed(range(max(map(len, names)) - 1)):
        numbers: dict[tuple[tuple[str, ...], tuple[str, ...], int], list[int]] = defaultdict(list)
        for index, (name, rest) in enumerate(folded):
            if place < len(name) - 1 and name[place].isdecimal():
                numbers[(*name[:place], "", *name[place + 1 :]), rest, -1].append(int(name[place]))
            else:
                numbers[name, rest, index] = []
        folded = [
            ((*name[:place], _ranges(found), *name[place + 1 :]) if found else name, rest)
            for (name, rest, _), found in numbers.items()
        ]
    return [(".".join(name), *rest) for name, rest in folded]


def _ranges(numbers: Sequence[int]) -> str:
    """As in "3" or "{0-2,5}"."""
    found = set(numbers)
    starts = sorted(x for x in found if x - 1 not in found)
    ends = sorted(x for x in found if x + 1 not in found)
    text = ",".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
    return text if len(found) == 1 else f"{{{text}}}"


def _widened(rows: Sequence[Sequence[str]], more: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    return [(*row[:-1], *own, row[-1]) for row, own in zip(rows, more, strict=True)]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _row(op: OpReport) -> tuple[str, ...]:
    if op.format is not None:
        result = f"{op.format} rows" + (f" ({op.reason})" if op.reason else "")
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


def least_sqnr(figures: Iterable[float]) -> float:
    """The lowest of the figures that are not NaN, or NaN if there is none."""
    return min((db for db in figures if not math.isnan(db)), default=math.nan)


def _figures(sqnr: float, flushed: float) -> tuple[str, str]:
    return f"{sqnr:.1f} dB", f"{flushed:.1%}"


def _worst_figures(op: OpReport) -> tuple[str, str]:
    if not op.sqnr:
        return "", ""
    return _figures(least_sqnr(op.sqnr.values()), max(op.flushed.values()))


def _margin(op: OpReport, role: str) -> float:
    return op.sqnr[role] - LEAST_DB_OF_FORMAT.get(op.format or "", LEAST_DB)


def _is_inaccurate(op: OpReport, role: str) -> bool:
    return _margin(op, role) < 0 or op.flushed[role] > MOST_FLUSHED


def _worst_first(ops: Sequence[OpReport]) -> list[tuple[OpReport, str]]:
    """Each op with its worst matmul: the inaccurate ones first, and then by SQNR."""

    def rank(item: tuple[OpReport, str]) -> tuple[bool, float]:
        return not _is_inaccurate(*item), _margin(*item)

    each = ([(op, role) for role, db in op.sqnr.items() if not math.isnan(db)] for op in ops)
    return sorted((min(matmuls, key=rank) for matmuls in each if matmuls), key=rank)


def _inaccurate_names(ops: Sequence[OpReport]) -> list[str]:
    return list(dict.fromkeys(op.fqn for op, role in _worst_first(ops) if _is_inaccurate(op, role)))


def exclude_patterns(ops: Sequence[OpReport]) -> list[str]:
    """The `exclude` patterns that keep the inaccurate ops in high precision."""
    return [glob.escape(fqn) or "*" for fqn in _inaccurate_names(ops)]


def _findings(ops: Sequence[OpReport], exclude: Sequence[str]) -> Iterator[str]:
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
    yield from aligned([("worst first", "matmul", "SQNR", "flushed"), *rows])
    if not names:
        yield "No op is inaccurate enough on this batch to be worth excluding."
        return
    yield "To keep the inaccurate ops in high precision, put this in the options:"
    yield f'    "exclude": {list(exclude)!r}'
    covered = {op.fqn for op in ops if op.rewritten and any(covers(x, op.fqn) for x in exclude)}
    if others := sorted(covered - set(names)):
        yield f"A pattern covers all that is inside its module, so that also leaves out {others}."
