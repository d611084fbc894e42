"""The report lists each eager linear with the cause. A warning names those that leave a trace."""

import warnings
from contextlib import nullcontext
from threading import Thread

import pytest
import torch
from helpers import Model, explain, fp8, mlp, randn, reasons, rewritten
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import fp8_compile
from fp8_compile.backend.eager_linears import NOT_COMPILED, OTHER_BACKEND, SKIPPED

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
    warns = pytest.warns(UserWarning, match=r"eagerly, in high precision: first\.0\. ")
    with warns if backward else nullcontext():
        report = explain(Looping(), batch(), backward=backward)
    assert reasons(report) == dict.fromkeys(["first.0", "last", "lm_head"], SKIPPED)
    assert rewritten(report) == ["blocks.0.linear"]
    assert [op.weight_shape for op in report.ops] == [(16, 16), (32, 16), (8, 16), (8, 8)]


def test_no_warning_for_one_that_is_excluded_or_has_its_own_compile():
    model = Looping()
    model.last = fp8(model.last)
    with fp8_compile.capture() as report:
        fp8(model, exclude="first")(batch())
    assert rewritten(report) == ["blocks.0.linear", "last"]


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
    assert [(op.fqn, op.reason) for op in report.ops] == [("block.linear", SKIPPED)]


def quantized():
    fp8_compile.quantize_(model := nn.Linear(16, 32))
    return model


EAGER = {
    "Linear": lambda: nn.Linear(16, 32),
    "x @ w": lambda: Model(lambda m, x: x @ m.w, w=torch.randn(16, 32)),
    "w @ x.T": lambda: Model(lambda m, x: m.w @ x.T, w=torch.randn(32, 16)),
    "a child's weight": lambda: Model(lambda m, x: x @ m.w.weight.T, w=nn.Linear(16, 32)),
    "parametrized": lambda: weight_norm(nn.Linear(16, 32)),
    "quantized": quantized,
}


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("build", EAGER.values(), ids=EAGER)
def test_an_eager_linear_is_listed_however_it_is_written(build, mode):
    with mode():
        model = build()
        with fp8_compile.capture() as report:
            model(batch())
    found = [(op.input_shape, op.weight_shape, op.reason) for op in report.ops]
    assert found == [((4, 16), (32, 16), NOT_COMPILED)]


def test_a_product_of_activations_is_not_listed():
    with fp8_compile.capture() as report:
        Model(lambda m, x: x @ x.T @ x, w=torch.randn(4, 16))(batch())
    assert report.ops == []


def test_one_in_another_thread_and_one_under_another_backend():
    with fp8_compile.capture() as report:
        worker = Thread(target=Model(lambda m, x: m.a(x), a=nn.Linear(16, 8)), args=[batch()])
        worker.start()
        worker.join()
        torch.compile(Model(lambda m, x: m.b(x), b=nn.Linear(16, 8)))(batch())
    assert reasons(report) == {"a": NOT_COMPILED, "b": OTHER_BACKEND}
