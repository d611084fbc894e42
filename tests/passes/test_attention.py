"""Attention in FP8: its forms, its accuracy on hard inputs, and what stays in high precision."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import ONE_CARD, Model, compiles, fp8, planned, sqnr
from torch import nn

import fp8_compile
from fp8_compile.config import devices

attend = F.scaled_dot_product_attention
# Queries, keys, weights and values each add the noise of one operand.
NOISE_DB = 24


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def operands(device, queries=70, keys=200, width=64, heads=(2, 2), batch=2, dtype=torch.bfloat16):
    sizes = (queries, heads[0]), (keys, heads[1]), (keys, heads[1])
    return [torch.randn(batch, *size, width).to(device, dtype).transpose(1, 2) for size in sizes]


def rewritten(function, *args, dynamic=None):
    """The SQNR of a call whose one attention runs in FP8."""
    with fp8_compile.capture() as report:
        got = fp8(function, attention=True, dynamic=dynamic)(*args)
    assert [(op.kind, op.reason) for op in report.ops] == [("attention", None)]
    plain = function(*args)
    assert (got.dtype, got.shape) == (plain.dtype, plain.shape)
    return sqnr(function(*(x.float() if x.is_floating_point() else x for x in args)), got)


def repeated(q, k, v):
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    return attend(q, k, v)


def padded(q, k, v):
    lengths = torch.tensor([33, 140], device=q.device).view(2, 1, 1, 1)
    is_seen = torch.arange(k.size(2), device=q.device) < lengths
    return attend(q, k, v, is_seen.expand(-1, -1, q.size(2), -1))


FORMS = {
    "cross": (lambda *x: attend(*x), {}),
    "causal": (lambda *x: attend(*x, is_causal=True), {"queries": 260, "keys": 260}),
    "causal, with more queries": (lambda *x: attend(*x, is_causal=True), {"queries": 230}),
    "grouped": (lambda *x: attend(*x, enable_gqa=True), {"heads": (4, 2), "width": 128}),
    "repeated": (repeated, {"heads": (4, 2)}),
    "padding mask": (padded, {}),
    "scaled float16": (lambda *x: attend(*x, scale=0.05), {"dtype": torch.float16, "keys": 128}),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_rewritten(name, quick_device):
    function, sizes = FORMS[name]
    assert NOISE_DB < rewritten(function, *operands(quick_device, **sizes)) < 34


@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal", "padding mask"])
def test_the_kernels(name, kernel_device):
    function, sizes = FORMS[name]
    assert rewritten(function, *operands(kernel_device, heads=(1, 1), **sizes)) > NOISE_DB


def test_one_compile_serves_any_lengths(quick_device):
    compiled, before = fp8(lambda *x: attend(*x), attention=True), compiles()
    for queries, keys in ((70, 200), (9, 300), (128, 128), (300, 5)):
        given = operands(quick_device, queries, keys)
        for x in given:
            torch._dynamo.maybe_mark_dynamic(x, 2)
        assert NOISE_DB < sqnr(attend(*given), compiled(*given)) < 34
    assert compiles() == before + 1


@pytest.mark.parametrize("which", range(3))
def test_an_offset_in_an_operand_costs_no_accuracy(which, quick_device):
    given = operands(quick_device)
    offset = torch.randn(64).to(given[0]) * (2, 20, 20)[which]
    given[which] += offset
    assert rewritten(lambda *x: attend(*x), *given) > (NOISE_DB, NOISE_DB, 45)[which]


def test_peaked_weights(quick_device):
    _, k, v = operands(quick_device)
    assert rewritten(lambda *x: attend(*x), 2 * k[:, :, :70], k, v) > 29


def test_a_sink_token_does_not_flush_the_others(quick_device):
    q, k, v = operands(quick_device, 16, 16384, heads=(1, 1), batch=1)
    q[..., 0], k[..., 0], k[:, :, 0, 0], v[:, :, 0] = 8, 0, 14, 0
    v[:, :, 1:] += torch.linspace(-1, 3, 16383).to(v)[:, None]
    assert rewritten(lambda *x: attend(*x), q, k, v) > NOISE_DB


@pytest.mark.parametrize("halves", [(1, 1), (3, -1)])
def test_a_long_sum_keeps_its_accuracy(halves, quick_device):
    q, k, v = operands(quick_device, 16, 65536, heads=(1, 1), batch=1)
    v += torch.tensor(halves).to(v).repeat_interleave(32768)[:, None]
    assert rewritten(lambda *x: attend(*x), q, k, v) > 35


@pytest.mark.slow
@ONE_CARD
def test_masked_keys_and_huge_queries_spoil_nothing(kernel_device):
    q, k, v = operands(kernel_device, heads=(1, 1))
    k[0, :, 33:], v[0, :, 33:], q[:, :, 60:] = -1e9, 1e9, q[:, :, 60:] * 1e4
    assert rewritten(lambda *x: padded(*x)[:, :, :60], q, k, v) > NOISE_DB


@pytest.mark.slow
@ONE_CARD
def test_fully_masked_rows(kernel_device):
    q, k, v = operands(kernel_device, heads=(1, 1))
    mask = torch.tensor([-math.inf, torch.finfo(q.dtype).min]).to(q).view(2, 1, 1, 1)
    got = fp8(lambda *x: attend(*x), attention=True)(q, k, v + 1, mask.expand(-1, 1, 1, 200) + 0)
    assert not got[0].any() and sqnr((v[1].float() + 1).mean(1).expand(70, -1), got[1, 0]) > 40


@pytest.mark.slow
@ONE_CARD
def test_nan_is_not_hidden_and_zeros_give_zeros(kernel_device):
    compiled = fp8(lambda *x: attend(*x), attention=True)
    given = operands(kernel_device, heads=(1, 1))
    assert not compiled(*(x * 0 for x in given)).any()
    for which, bad in ((0, math.nan), (0, math.inf), (1, math.nan), (2, math.inf)):
        spoiled = [x.clone() for x in given]
        spoiled[which][1, 0, 3, 5] = bad
        is_bad = ~compiled(*spoiled).isfinite().all(3)[:, 0]
        assert is_bad[1, 3] and is_bad.sum() == (70 if which else 1)


LEFT = {
    "may differ between queries": lambda q, k, v: attend(q, k, v, q[..., :1] < k.mT[..., :1, :]),
    "heads are not all 64 or all 128 wide": lambda *x: attend(*(y[..., :32] for y in x)),
    "step by step": lambda q, k, v: attend(q, k, v[..., :32]),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_has_no_kernel_is_reported_and_unchanged(reason, no_codegen):
    given = operands("cpu", dtype=torch.float32)
    with fp8_compile.capture() as report:
        got = fp8(LEFT[reason], attention=True)(*given)
    assert [reason in op.reason for op in report.ops] == [True]
    torch.testing.assert_close(got, LEFT[reason](*given))


def test_a_causal_mask_from_the_lower_right_is_left_alone():
    def function(*given):
        return torch.ops.aten._scaled_dot_product_flash_attention(*given, is_causal=True)[0]

    with planned() as report:
        fp8(function, attention=True)(*operands("cpu"))
    assert ["causal_lower_right" in op.reason for op in report.ops] == [True]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(64, 1, batch_first=True)

    def forward(self, x):
        return x + self.attention(x, x, x, need_weights=False)[0]


def attention_ops(report):
    return {op.fqn: op.reason for op in report.ops if op.kind == "attention"}


def test_it_is_off_by_default_and_in_training(no_codegen):
    x = torch.randn(2, 9, 64)
    assert not attention_ops(fp8_compile.explain(Layer(), (x,)))
    report = fp8_compile.explain(Layer(), (x,), options={"attention": True}, backward=True)
    assert attention_ops(report) == {"attention": "attention with gradients has no FP8 kernel"}


def test_enable_follows_the_patterns_in_each_block(no_codegen):
    model = nn.Sequential(Layer(), Layer(), Layer()).eval()
    fp8_compile.enable(model, {"attention": True, "recipe": None, "exclude": "1"})
    with fp8_compile.capture() as report:
        model(torch.randn(2, 9, 64))
    assert attention_ops(report) == {
        "0.attention": None,
        "1.attention": "excluded by '1'",
        "2.attention": None,
    }


def test_explain_measures_it(no_codegen):
    given, model = operands("cpu"), Model(lambda _, *x: attend(*x))
    (op,) = fp8_compile.explain(model, given, options={"attention": True}, accuracy=True).ops
    assert op.sqnr["output"] == pytest.approx(rewritten(model.forward, *given), abs=0.3)


@pytest.mark.parametrize(
    ("tokens", "option", "expected"),
    [
        (32768, True, [None]),
        (256, True, ["FP8 is not expected to be faster at its size; see force"]),
        (32768, False, ['it would gain from FP8; see the option "attention"']),
        (256, False, []),
    ],
)
def test_it_is_chosen_and_suggested_only_where_it_pays(
    tokens, option, expected, pretend_to_be, monkeypatch
):
    facts = devices.DEVICES["sm90"]
    rates = facts.rates._replace(fp8_attention=1.5 * facts.rates.attention)
    monkeypatch.setitem(devices.DEVICES, "sm90", replace(facts, rates=rates))
    pretend_to_be("sm90")
    x = torch.zeros(1, 1, 1, 128, dtype=torch.bfloat16).expand(1, 16, tokens, 128)
    with planned() as report:
        torch.compile(lambda x: attend(x, x, x), backend="fp8", options={"attention": option})(x)
    assert [op.reason for op in report.ops] == expected
