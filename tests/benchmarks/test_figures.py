"""The chart and the README repeat only figures that docs/benchmarks.md has."""

import re

import pytest

pytest.importorskip("matplotlib")

from benchmarks import chart


def speedups(text):
    return re.findall(r"\b\d+\.\d+x", text)


def test_the_chart_is_current():
    drawn = re.findall(r">([\d.]+)x</text>", (chart.DOCS / "speed.svg").read_text())
    expected = [round(x, 2) for bars in chart.speeds().values() for x in bars.values()]
    assert list(map(float, drawn)) == expected, "run python -m benchmarks.chart"


@pytest.mark.parametrize("path", ["speed.svg", "../README.md"])
def test_repeated_figures_are_on_the_benchmarks_page(path):
    repeated = set(speedups((chart.DOCS / path).read_text())) - {"1.00x"}
    assert repeated
    assert repeated <= set(speedups((chart.DOCS / "benchmarks.md").read_text()))
