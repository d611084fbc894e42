"""Draw the held-out losses that `benchmarks.convergence` wrote, and their gaps to the first run."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

# The gap that FP8 should stay within.
TOLERANCE = 0.005


def draw(gpu: str, results: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    losses, gaps = figure.subplots(1, 2, sharex=True)
    first = results[0]
    recipes = list(dict.fromkeys(x["recipe"] for x in results))
    for result in results:
        steps, curve = result["held_out_steps"], result["held_out_losses"]
        gap = [a / b - 1 for a, b in zip(curve, first["held_out_losses"], strict=True)]
        color = "black" if result["recipe"] == "bf16" else f"C{recipes.index(result['recipe'])}"
        style: dict[str, Any] = {"color": color, "linestyle": ("-", "--", ":")[result["seed"] % 3]}
        losses.plot(steps, curve, label=f"{result['name']}: {curve[-1]:.4f}", lw=1.2, **style)
        gaps.plot(steps, gap, lw=1.2, **style)
    losses.set(xlabel="step", ylabel="held-out loss")
    losses.legend(frameon=False)
    gaps.axhspan(-TOLERANCE, TOLERANCE, color="0.92", zorder=0)
    gaps.set(xlabel="step", ylabel=f"against {first['name']} (grey: within {TOLERANCE:.1%})")
    gaps.yaxis.set_major_formatter(PercentFormatter(1))
    size = first["size"]
    figure.suptitle(
        f"Llama, {first['parameters'] / 1e6:.1f}M parameters, {size['batch'] * size['length']} "
        f"tokens a step, {'CPU' if gpu == 'none' else gpu}",
        fontsize="medium",
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="from python -m benchmarks.convergence --json")
    parser.add_argument("picture", type=Path, help="the file to write, such as convergence.svg")
    args = parser.parse_args()
    try:
        content = json.loads(args.json.read_text())
        figure = draw(content["gpu"], content["results"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"cannot read results of benchmarks.convergence from {args.json}: {error!r}")
    if not args.picture.parent.is_dir():
        parser.error(f"there is no folder {args.picture.parent}")
    # Text stays text, and the same results give the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fp8"}):
        figure.savefig(args.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
