"""Reads the measured figures, which stand once: in the tables of docs/benchmarks.md."""

from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "benchmarks.md"


def figure(table: str, row: str, column: str) -> float:
    """A table is named by its first heading. Names are given without Markdown's marks."""
    plain = PAGE.read_text().replace("*", "").replace("`", "")
    for paragraph in plain.split("\n\n"):
        lines = [[x.strip() for x in line.split("|")[1:-1]] for line in paragraph.split("\n")]
        if lines[0][:1] == [table] and column in lines[0]:
            for cells in lines[2:]:
                if cells[:1] == [row]:
                    return float(cells[lines[0].index(column)].removesuffix("x"))
    raise SystemExit(f"{PAGE} has no figure for {row!r} under {column!r} in the table {table!r}.")
