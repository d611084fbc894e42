"""What the backend did: one entry per matched op, and the rewritten graphs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import fx

from fp8_compile.recipes import Recipe, recipe_name


@dataclass(frozen=True, kw_only=True)
class Op:
    """One matched op.

    `input_shape` is (tokens, in_features) and `weight_shape` (out_features, in_features), however
    the model lays them out. A dynamic size is the one first seen, or None if it depends on data.
    `matmuls` names those of "output", "grad_input" and "grad_weight" that were rewritten. `reason`
    says why the op, or a part of it that the recipe covers, stays in high precision.

    An embedding has the shapes of its indices and its table, and a `format` in place of a recipe.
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


@dataclass(eq=False)
class Report:
    ops: list[Op] = field(default_factory=list)
    graphs: list[fx.GraphModule] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        if not self.ops:
            if self.graphs:
                return "No linear was found in the compiled graphs."
            return (
                "Nothing was compiled. A model compiles at its first call, and not again. One of "
                "torch's own classes, such as nn.Sequential, needs torch.compile(model): Dynamo "
                "skips it under model.compile()."
            )
        rows = [("name", "kind", "input", "weight", "result"), *map(_row, self.ops)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        rewritten = sum(op.rewritten for op in self.ops)
        how = "are quantized" if any(op.format for op in self.ops) else "run in FP8"
        return "\n".join([*table, f"{rewritten} of {len(self.ops)} ops {how}."])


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
