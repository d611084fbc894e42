"""The text of `summarize`. tests/passes/test_golden_graphs.py has it for each rewrite."""

import re

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from helpers import Model, explain, fp8, mlp, randn
from torch import nn

from fp8_compile import capture, summarize

pytestmark = pytest.mark.usefixtures("no_codegen")


def names_by_line(text, op):
    """The operands of each line of `op`, without their dtypes and shapes."""
    lines = [x.removeprefix(f"{op}(") for x in text.splitlines() if x.startswith(f"{op}(")]
    return [re.findall(r"\b([\w.]+)\.data\b", line) for line in lines]


def test_only_fp8_ops_and_matmuls_are_listed_by_default():
    model = nn.Sequential(nn.Linear(32, 48, bias=False), nn.ReLU(), nn.Linear(48, 16)).bfloat16()
    report = explain(model, randn(2, 4, 32), recipe="weight_only", exclude="2")
    assert_expected_inline(
        summarize(report),
        """\
amax(weight: bf16[48, 32], over=rows) -> f32[48, 1]
quantize(weight, weight.amax, power_of_two=True) -> e4m3[48, 32], f32[48, 1]
scaled_mm(input: bf16[8, 32], weight.data, weight.scale, fast_accum=True) -> bf16[8, 48]
addmm(bias: bf16[16], left: bf16[8, 48], right: bf16[48, 16]) -> bf16[8, 16]""",
    )
    assert "relu(" in summarize(report, all_ops=True)


def test_backward_uses_the_names_of_forward():
    report = explain(mlp(32, 48, 16).bfloat16(), randn(8, 32), backward=True)
    forward, backward = summarize(report).split("\n--- backward\n")
    assert names_by_line(forward, "scaled_mm") == [["input", "weight"], ["input2", "weight2"]]
    assert sorted(names_by_line(backward, "scaled_mm")) == [
        ["grad_output", "weight2.T"],
        ["grad_output.T", "input2.T"],
        ["grad_output2", "weight.T"],
        ["grad_output2.T", "input.T"],
    ]


def test_a_backward_graph_alone_calls_its_inputs_saved():
    report = explain(mlp(32, 48).bfloat16(), randn(8, 32), backward=True)
    found = names_by_line(summarize(report.graphs[1]), "scaled_mm")
    assert sorted(right for _, right in found) == ["saved.T", "saved2.T"]


def test_the_weight_is_named_on_either_side_of_the_product():
    model = Model(lambda m, x: m.w @ x, w=randn(48, 32))
    text = summarize(explain(model, randn(32, 8)))
    assert "(weight: bf16[48, 32]" in text and "(input: bf16[32, 8]" in text


def test_a_dynamic_size_has_no_symbol():
    with capture() as report, torch.no_grad():
        fp8(mlp(32, 48).bfloat16(), dynamic=True)(randn(7, 32))
    assert summarize(report).endswith("-> bf16[?, 48]")


def test_a_look_up():
    report = explain(nn.Embedding(10, 16), torch.arange(4), embedding="int8", cache_weights=True)
    assert_expected_inline(
        summarize(report),
        """embedding(table: uint8[10, 24], indices: int64[4], format=int8, dim=16) -> f32[4, 16]""",
    )


def test_experts():
    def forward(model, x, ends):
        return F.grouped_mm(x, model.w.mT, offs=ends)

    ends = torch.tensor([3, 8], dtype=torch.int32)
    report = explain(Model(forward, w=randn(2, 48, 32)), randn(8, 32), ends, backward=True)
    text = summarize(report)
    assert names_by_line(text, "grouped_mm") == [["input", "weight"], ["grad_output", "weight.T"]]
    assert "getitem" not in text


def test_a_report_and_its_graphs_give_one_text():
    report = explain(mlp(32, 48).bfloat16(), randn(8, 32), backward=True)
    plain = [module.graph for module in report.graphs]
    assert summarize(report) == summarize(*report.graphs) == summarize(*plain) != ""


def test_anything_else_is_refused():
    with pytest.raises(ValueError, match=r"summarize\(\*report.graphs\), not a list"):
        summarize([])
