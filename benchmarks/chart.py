"""Draw docs/speed.svg from the tables of docs/benchmarks.md. It needs no GPU."""

import argparse

import matplotlib
from matplotlib.figure import Figure

from benchmarks.figures import DOCS, figure

# Each panel's title, and the table and column that it shows.
PANELS = {
    "Training, Llama-3-8B\n8192 tokens": ("Llama-3-8B, 8192 tokens", "Speed"),
    "Training, Llama-3.2-1B\n16384 tokens": ("Llama-3.2-1B, 16384 tokens", "Speed"),
    "Serving, Llama-3-8B\n16 tokens, cached": ("Llama-3-8B", "16 tokens"),
    "Serving, Llama-3-8B\n8192 tokens, cached": ("Llama-3-8B", "8192 tokens"),
}
ROWS = ("torchao rowwise", "rowwise", "torchao tensorwise", "tensorwise")
COLORS = ("#c4c4c4", *("#858585", "#1565c0") * 2)


def speeds() -> dict[str, list[float]]:
    """Of bf16, and then of each row."""
    return {
        title: [1.0, *(figure(table, row, column) for row in ROWS)]
        for title, (table, column) in PANELS.items()
    }


def draw() -> Figure:
    picture = Figure(figsize=(10, 2.5), layout="constrained")
    names = ["bf16 Inductor", *(x if "torchao" in x else f"fp8_compile {x}" for x in ROWS)]
    panels = picture.subplots(1, len(PANELS), sharex=True, sharey=True)
    for panel, (title, values) in zip(panels, speeds().items(), strict=True):
        panel.bar_label(panel.barh(names, values, color=COLORS), fmt="%.2fx", padding=3)
        panel.set_title(title, fontsize="medium", loc="left")
        panel.set_xticks([])
        panel.margins(x=0.3)
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    return picture


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    # Text stays text, and the same figures give the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fp8"}):
        draw().savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
