"""What repeats a measured figure agrees with docs/benchmarks.md."""

import re
import sys

import pytest

from benchmarks import figures, scaling


def test_a_figure_is_found_by_table_row_and_column(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "PAGE", tmp_path / "page.md")
    figures.PAGE.write_text(
        "Text\n\n| A | ms | Speed |\n|---|---|---|\n| **`x`** | 2.5 | **1.25x** |\n\n"
        "| B | Speed |\n|---|---|\n| x | 3x |\n"
    )
    assert [figures.figure(table, "x", "Speed") for table in "AB"] == [1.25, 3]
    with pytest.raises(SystemExit, match="no figure for 'x' under 'ms' in the table 'B'"):
        figures.figure("B", "x", "ms")


def test_the_chart_is_current():
    pytest.importorskip("matplotlib")
    from benchmarks import chart

    drawn = re.findall(r">([\d.]+)x</text>", (figures.DOCS / "speed.svg").read_text())
    expected = [speed for panel in chart.speeds().values() for speed in panel]
    assert list(map(float, drawn)) == expected, "run python -m benchmarks.chart"


def test_the_estimate_for_clusters_is_current(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["scaling"])
    scaling.main()
    assert capsys.readouterr().out in (figures.DOCS / "distributed.md").read_text()


def test_a_cluster_has_whole_gpus_and_any_bandwidth(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["scaling", "--cluster", "16", "12.5"])
    scaling.main()
    assert "| 16 GPUs, 12.5 GB/s |" in capsys.readouterr().out
    for bad in (["1.5", "80"], ["8", "0"], ["8", "nan"]):
        monkeypatch.setattr(sys, "argv", ["scaling", "--cluster", *bad])
        with pytest.raises(SystemExit, match="2"):
            scaling.main()
