"""Draw docs/speed.svg from the figures in docs/speed.json. It needs no GPU."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
BASELINE = "bf16 Inductor"
COLORS = {"bf16": "#c4c4c4", "torchao": "#858585", "fp8_compile": "#1565c0"}


def speeds() -> dict[str, dict[str, float]]:
    """Each contender's speed over bf16, by the title of its panel. bf16 itself comes first."""
    panels = json.loads((DOCS / "speed.json").read_text())
    return {title: {BASELINE: 1.0, **bars} for title, bars in panels.items()}


def draw() -> Figure:
    figures = speeds()
    picture = Figure(figsize=(10, 2.5), layout="constrained")
    panels = picture.subplots(1, len(figures), sharex=True, sharey=True)
    for panel, (title, bars) in zip(panels, figures.items(), strict=True):
        colors = [COLORS[name.split()[0]] for name in bars]
        drawn = panel.barh(list(bars), list(bars.values()), color=colors)
        panel.bar_label(drawn, fmt="%.2fx", padding=3)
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
