"""Linears that Dynamo runs eagerly are named in a warning and in the report, and no others are."""

import warnings

import pytest
import torch
from helpers import Model, explain, fp8, mlp, randn, reasons, rewritten
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_compile
from fp8_compile.missed import REASON

pytestmark = [
    pytest.mark.usefixtures("no_codegen"),
    pytest.mark.filterwarnings("error:Dynamo runs"),
]


class Breaking(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 32)

    def forward(self, x):
        torch._dynamo.graph_break()
        return self.linear(x)[:, :16]


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks, self.last = mlp(16, 16), nn.ModuleList([Breaking()]), mlp(16, 8)[0]
        self.unused, self.lm_head = nn.Linear(16, 16), nn.Linear(8, 8)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.lm_head(self.last(x))


def batch():
    return randn(4, 16, dtype=torch.float32)


@pytest.mark.parametrize("backward", [False, True])
def test_the_linears_around_a_loop_with_a_break(backward):
    with pytest.warns(UserWarning, match=r"eagerly, in high precision: first\.0, last\. "):
        report = explain(Looping(), batch(), backward=backward)
    assert reasons(report) == {"first.0": REASON, "last": REASON} and len(rewritten(report)) == 1
    assert [op.weight_shape for op in report.ops[:2]] == [(16, 16), (8, 16)]


def test_none_that_is_excluded_or_has_its_own_compile():
    model = Looping()
    model.last = fp8(model.last)
    with fp8_compile.capture() as report:
        fp8(model, exclude="first")(batch())
    assert len(report.ops) == len(rewritten(report)) == 2


def test_a_checkpointed_block_with_a_break_gets_one_warning():
    def forward(m, x):
        x = checkpoint(m.block, x, use_reentrant=False) * 2
        torch._dynamo.graph_break()
        return x + 1

    model = fp8(Model(forward, block=Breaking()))
    with (
        warnings.catch_warnings(record=True, action="always") as given,
        fp8_compile.capture() as report,
        torch.autocast("cpu"),
    ):
        for _ in range(2):
            model(batch()).sum().backward()
    assert sum("high precision: block.linear. " in str(x.message) for x in given) == 1
    assert [(op.fqn, op.reason) for op in report.ops] == [("block.linear", REASON)]


def test_what_ran_before_the_compiled_call_does_not_count():
    model = Breaking()
    with fp8_compile.capture() as report:
        fp8(model)(model(batch()))
    assert [op.rewritten for op in report.ops] == [True]
