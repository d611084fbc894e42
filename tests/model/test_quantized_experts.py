"""`quantize_` on stacked experts, its report, and `dequantize_`."""

import copy
import io

import pytest
import torch
from expert_helpers import as_loop, experts
from helpers import ONE_CARD, Model, explain, fp8, mlp, nodes, results, sqnr
from tiny_models import EXPERT_MODELS, output, stored, stored_bytes, tiny
from torch import nn

import fp8_compile
from fp8_compile import dequantize_, quantize_
from fp8_compile.config.recipes import RECIPES
from fp8_compile.config.weight_format import Scheme
from fp8_compile.ops import linear_reference as reference
from fp8_compile.stored.quantized_weight import QuantizedWeight

FORWARD_RECIPES = ("rowwise", "tensorwise", "blockwise", "mxfp8", "weight_only")


def gated(transposed=False, rows=136, columns=200):
    """Three experts of very different sizes, whose blocks are ragged both ways."""
    sizes = torch.tensor([1e-3, 1, 50]).view(3, 1, 1)
    stacks = torch.randn(3, 2 * rows, columns) * sizes, torch.randn(3, columns, rows) * sizes
    gate_up, down = (x.mT.contiguous() if transposed else x for x in stacks)
    return Model(None, gate_up_proj=gate_up, down_proj=down)


@pytest.mark.parametrize("recipe", FORWARD_RECIPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_each_projection_of_each_expert_is_quantized_as_a_linear_would_be(recipe, transposed):
    model = gated(transposed)
    floats = model.gate_up_proj.detach()
    quantize_(model, {"recipe": recipe})
    weight, turn = model.gate_up_proj, (lambda x: x.mT) if transposed else (lambda x: x)
    halves = turn(floats).reshape(6, 136, 200)
    scheme = Scheme(recipe=RECIPES[recipe])
    expected = torch.stack([QuantizedWeight.of(x, scheme).dequantize() for x in halves])
    expected, picks = turn(expected.view(3, 272, 200)), torch.tensor([[2, 0], [-1, 1]])
    assert torch.equal(weight.dequantize(), expected)
    assert torch.equal(weight[picks], expected[picks])
    assert torch.equal(weight[1, 5:, 3:].dequantize(), expected[1, 5:, 3:])
    assert weight.stored_bytes < 0.28 * floats.nbytes


def test_a_stack_moves_copies_and_takes_new_values():
    original, other = gated(True), gated(True)
    model = copy.deepcopy(original)
    for each in (model, other):
        quantize_(each, {"recipe": "blockwise"})
    other.load_state_dict(original.state_dict())
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    original.load_state_dict(torch.load(file, weights_only=True), assign=True)
    for each in (other, original, copy.deepcopy(model).half().float()):
        assert len(stored(each)) == 2 and stored_bytes(each) == stored_bytes(model)


def test_an_eager_call_dequantizes_only_the_experts_that_it_reads(monkeypatch):
    model, seen, original = gated(), [], reference.dequantize
    quantize_(model)
    monkeypatch.setattr(reference, "dequantize", lambda *x: seen.append(len(x[0])) or original(*x))
    torch.ones(136) @ model.down_proj[1].T
    model.down_proj[torch.tensor([2])]
    assert seen == [200, 200]


@pytest.mark.parametrize("name", EXPERT_MODELS)
def test_the_experts_of_the_zoo(name, no_codegen):
    model, inputs = tiny(name)
    exact, stacks = output(model, inputs), [n for n, x in model.named_parameters() if x.dim() == 3]
    report = quantize_(model)
    assert stacks and set(stacks) <= set(stored(model))
    left = [x.name for x in report.weights if not x.format]
    assert all(any(x in n for x in ("embed", "lm_head", "gate.", "router", "bias")) for n in left)
    eager = output(model, inputs)
    assert sqnr(exact, eager) > 15
    if name in ("mixtral", "llama4"):
        with fp8_compile.capture() as ran:
            assert sqnr(eager, output(fp8(model), inputs)) > 15
        assert [op.rewritten for op in ran.ops if op.fqn.endswith(".experts")] == [True] * 2


def quantized_experts(spelling, recipe, by_columns=False, **sizes):
    model, x = experts(spelling.replace("loop", "bmm"), **sizes)
    model = as_loop(model) if spelling == "loop" else model
    if by_columns:
        inner = model.function
        model.v, model.w = nn.Parameter(model.w.detach().mT.contiguous()), None
        model.function = lambda m, x: inner(Turned(m), x)
    model.is_transposed = by_columns
    quantize_(model, {"recipe": recipe})
    return model, x


class Turned:
    def __init__(self, model):
        self.model, self.w = model, model.v.mT

    def __getattr__(self, name):
        return getattr(self.model, name)


@pytest.mark.parametrize("recipe", FORWARD_RECIPES)
@pytest.mark.parametrize("spelling", ["F.grouped_mm", "picked", "bmm", "loop"])
def test_compiled_experts_follow_their_scheme_in_serving_and_under_an_adapter(
    spelling, recipe, no_codegen
):
    model, x = quantized_experts(spelling, recipe, spelling == "bmm", k=144, n=160)
    assert {op.recipe for op in explain(model, x).ops if op.rewritten} == {RECIPES[recipe]}
    with torch.no_grad(), fp8_compile.capture() as report:
        got = fp8(model)(x)
    # Only the inputs are rounded, and no float copy of the weights is made.
    assert sqnr(model(x), got) > 29 and not nodes(report, torch.ops.fp8.dequantize_weight)
    if spelling != "F.grouped_mm":
        floats = copy.deepcopy(model)
        dequantize_(floats)
        exact, got = results(floats, x), results(fp8(model), x)
        assert min(sqnr(exact[name], got[name]) for name in got) > 23


def with_uneven_scales(device, spelling, recipe, sizes, n):
    """Experts in which a wrong row's or block's scale would show at once."""
    model, x = experts(spelling.replace("loop", "bmm"), sizes, k=272, n=n)
    model = as_loop(model) if spelling == "loop" else model
    stack = model.w.detach() * 2 ** torch.randint(-3, 3, (len(sizes), n, 1)).bfloat16()
    stack[:, n // 2 :] *= 8
    stack[:, :, 128:256] *= 4
    weight = QuantizedWeight.of(stack, Scheme(recipe=RECIPES[recipe], matrix_rows=n // 2))
    model.w = nn.Parameter(weight.to(device, copy=True), requires_grad=False)
    return model.to(device), x.detach().to(device)


@ONE_CARD
@pytest.mark.parametrize(
    ("spelling", "recipe", "sizes", "n"),
    [
        ("picked", "blockwise", (1, 0, 0, 1), 144),
        ("F.grouped_mm", "blockwise", (9, 0, 3), 144),
        ("F.grouped_mm", "blockwise", (150, 0, 70), 144),
        pytest.param("F.grouped_mm", "blockwise", (150, 70), 256, marks=pytest.mark.slow),
        pytest.param("picked", "rowwise", (1, 0, 0, 1), 144, marks=pytest.mark.slow),
        pytest.param("bmm", "tensorwise", (3, 3, 3, 3), 48, marks=pytest.mark.slow),
        pytest.param("F.grouped_mm", "weight_only", (9, 0, 3), 48, marks=pytest.mark.slow),
        pytest.param("loop", "blockwise", (3, 200), 144, marks=pytest.mark.slow),
        pytest.param("loop", "tensorwise", (3, 200), 48, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_the_kernels_read_the_bytes_of_quantized_experts(kernel_device, spelling, recipe, sizes, n):
    model, x = with_uneven_scales(kernel_device, spelling, recipe, sizes, n)
    with fp8_compile.capture() as report:
        got = torch.compile(model, backend="fp8")(x)
    assert all(op.rewritten for op in report.ops)
    assert not nodes(report, torch.ops.fp8.dequantize_weight)
    halves = zip(as_loop(model)(x).chunk(2, 1), got.chunk(2, 1), strict=True)
    assert min(sqnr(*pair) for pair in halves) > 28


def test_block_scales_with_no_kernel_are_dequantized_and_never_rounded_again(pretend_to_be):
    pretend_to_be("sm90")
    model, x = with_uneven_scales("cpu", "F.grouped_mm", "mxfp8", (9, 3), 64)
    with torch.no_grad(), fp8_compile.capture() as report:
        got = torch.compile(model, backend="fp8")(x)
    assert "only the weight, by blocks" in report.ops[0].reason and torch.equal(got, model(x))


def test_the_report_gives_each_weights_bytes_and_why_it_was_left():
    parts = {
        "table": nn.Embedding(10, 16),
        "conv": nn.Conv1d(4, 4, 3),
        "lm_head": nn.Linear(16, 10),
    }
    model = Model(
        None, blocks=mlp(16, 16, 16, 16), experts=Model(None, w=torch.ones(2, 4, 4)), **parts
    )
    report = quantize_(model, {"exclude": "blocks.2"})
    first = report.weights[0]
    assert (first.name, first.format, first.reason) == ("blocks.0.weight", "rowwise", None)
    assert (first.bytes_before, first.bytes_after) == (1024, 256 + 64)
    reasons = {x.name: x.reason for x in report.weights if not x.format}
    words = ("excluded", "is_transposed", "embedding", "Conv1d", "quantize_head")
    assert all(word in reason for word, reason in zip(words, reasons.values(), strict=True))
    assert report.bytes_before == sum(x.nbytes for x in model.parameters())
    assert report.bytes_before - report.bytes_after == 2 * (1024 - 320)
    assert "blocks.*.weight (2)  2.0 kB  640 B   rowwise" in str(report)
    assert "2 of 7 weights are quantized" in str(report)


def test_dequantize_gives_float_parameters_with_the_same_values_ties_and_freezing(no_codegen):
    model, inputs = tiny("gpt2", torch.float32)
    model.transformer.h[0].mlp.c_fc.weight.requires_grad_(False)
    quantize_(model, {"quantize_head": "plain", "embedding": "int8"})
    expected = output(model, inputs)
    dequantize_(model)
    assert all(type(x) is nn.Parameter and x.is_contiguous() for x in model.parameters())
    assert model.lm_head.weight is model.transformer.wte.weight
    frozen = [name for name, x in model.named_parameters() if not x.requires_grad]
    assert frozen == ["transformer.h.0.mlp.c_fc.weight"]
    assert sqnr(expected, output(model, inputs)) > 100
    assert explain(model.transformer.h[1].mlp, torch.ones(4, 64)).ops[0].rewritten
