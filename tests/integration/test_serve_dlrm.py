"""The example that serves a recommender."""

import runpy
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "serve_dlrm.py"


def test_it_prints_memory_and_error_beside_bf16(quick_device, monkeypatch, capsys):
    example = runpy.run_path(str(EXAMPLE))
    example["SIZES"].update(cpu=(4, 2000, 256, 256), cuda=(4, 2000, 256, 2048))
    if quick_device == "cpu":
        compile = torch.compile
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(
            torch, "compile", lambda m, **kwargs: compile(m, **kwargs) if "backend" in kwargs else m
        )
    example["main"]([])
    output = capsys.readouterr().out
    assert "7 of 10 ops are quantized" in output
    bf16, fp8 = (
        [float(field.rstrip("x%")) for field in line.split()[1:]]
        for line in output.splitlines()[-2:]
    )
    assert 0.5 < fp8[0] / bf16[0] < 0.6
    assert bf16[3] < 2.5 < fp8[3] < 20 and bf16[4] < fp8[4] < 7


def test_its_error_measures():
    errors, truth = runpy.run_path(str(EXAMPLE))["errors"], torch.tensor([0.0, 2, 4])
    assert errors(truth + 1, truth) == (0.5, 0)
    assert errors(torch.tensor([2.0, 2, 4]), truth)[1] == pytest.approx(1 / 3)
