"""A few of the architectures that `python -m benchmarks.zoo` runs, and its own counting."""

from dataclasses import replace

import pytest
import torch
from helpers import mlp

from benchmarks import zoo
from benchmarks.flops import WeightFlops
from benchmarks.zoo_models import Architecture
from fp8_compile.passes import linear, pipeline

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected a call")


@pytest.mark.slow
def test_a_mixture_of_experts_runs_wholly_in_fp8():
    result = zoo.run("mixtral")
    assert (result.fp8_share, result.graphs) == (1, 1) and result.idle_experts
    assert 18 < result.output_db < result.bf16_output_db - 6
    assert 18 < result.gradient_db < result.bf16_gradient_db - 6


def test_a_matmul_that_the_matcher_misses_lowers_the_share(monkeypatch):
    missing = replace(linear.FAMILY, match=lambda *args: linear.FAMILY.match(*args)[1:])
    monkeypatch.setattr(pipeline, "FAMILIES", [missing])
    model = Architecture("torch", lambda _: mlp(10, 20, 20), lambda: {"input": torch.randn(7, 10)})
    monkeypatch.setitem(zoo.ZOO, "mlp", model)
    result = zoo.run("mlp")
    # The first layer has half the weights and two matmuls, and the second has three.
    assert result.fp8_share == 3 / 4 and "75.0%" in zoo.shortfall(result, "rowwise")


def test_only_matmuls_by_weights_are_counted():
    w, stack = torch.ones(8, 4, requires_grad=True), torch.ones(3, 4, 5)
    x = torch.ones(6, 4)
    with WeightFlops([w, stack]) as flops:
        y = x @ (2 * w).T
        y @ y.T
        assert flops.total == 2 * (2 * 6 * 4 * 8)
        x[:, None] @ stack[torch.zeros(6, dtype=torch.int64)]
    assert flops.total == 2 * (2 * 6 * 4 * 8) + 2 * 6 * 4 * 5
