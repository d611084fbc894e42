"""A head after `quantize_` with `quantize_head=True`: a float weight with an FP8 copy."""

import copy
import io
import math

import pytest
import torch
from helpers import ONE_CARD, ONE_OPERAND_DB, Model, compiles, explain, fp8, reasons, results, sqnr
from tiny_models import output, stored, stored_bytes, tiny
from torch import nn

import fp8_compile
from fp8_compile import quantize_
from fp8_compile.passes.linear import head
from fp8_compile.stored.head_weight import HeadWeight

WITH_COPY = {"quantize_head": True}


def heads(device="cpu", dtype=torch.float32, words=2500, width=40, bias=True, edit=None):
    """A float head whose rows share a large part, as trained ones do, and its quantized twin."""
    plain = Model(lambda m, x: m.lm_head(x), lm_head=nn.Linear(width, words, bias=bias))
    plain.lm_head.weight.data += torch.randn(width)
    if edit:
        edit(plain.lm_head.weight.data)
    quantize_(model := copy.deepcopy(plain.to(device, dtype)), WITH_COPY)
    return plain, model


def assert_corrected(exact, got):
    """The largest logits are exact, and the others have the noise of the centred rows in FP8."""
    top = exact.argmax(-1, keepdim=True)
    torch.testing.assert_close(got.gather(-1, top), exact.gather(-1, top))
    mean = exact.mean(-1, keepdim=True)
    assert sqnr(exact - mean, got - mean) == pytest.approx(ONE_OPERAND_DB + 1, abs=2.5)


@torch.no_grad()
def test_the_kernels_make_the_largest_logits_exact(kernel_device):
    (plain, model), x = heads(kernel_device), torch.randn(3, 40, device=kernel_device)
    with fp8_compile.capture() as report:
        got = fp8(model)(x)
    assert_corrected(plain(x), got)
    (op,) = report.ops
    assert (op.fqn, op.rewritten, str(op.recipe)) == ("lm_head", True, "weight_only")


@ONE_CARD
@pytest.mark.parametrize(("words", "width"), [(1, 16), (5, 3), (257, 2100)])
@torch.no_grad()
def test_any_shape_works(words, width, kernel_device):
    plain, model = heads(kernel_device, words=words, width=width, bias=False)
    x = torch.randn(2, width, device=kernel_device)
    assert sqnr(plain(x), fp8(model)(x)) > 60


@ONE_CARD
@torch.no_grad()
def test_a_wild_token_or_row_shows_and_spoils_no_other(kernel_device):
    def edit(weight):
        weight[0, 3], weight[2, 5], weight[4] = math.nan, math.inf, 1e9

    plain, model = heads(kernel_device, bias=False, edit=edit)
    x = torch.randn(4, 40, device=kernel_device)
    x[1, 7], x[2, 7], x[3] = math.nan, math.inf, 0
    exact, got = plain(x), fp8(model)(x)
    assert torch.equal(exact.isfinite(), got.isfinite())
    assert_corrected(exact[0, 5:], got[0, 5:])
    assert not got[3, 5:].any()


@ONE_CARD
@torch.no_grad()
def test_one_graph_takes_the_copy_for_few_tokens_and_the_weight_for_many(
    kernel_device, monkeypatch
):
    monkeypatch.setattr(head, "_LEAST_ELEMENTS", 0)
    (plain, model), before = heads(kernel_device), compiles()
    compiled = fp8(model, dynamic=True, force=False)
    few, many = (torch.randn(n, 40, device=kernel_device) for n in (2, head.MOST_TOKENS + 1))
    with fp8_compile.capture() as report:
        got = compiled(few), compiled(many)
    assert_corrected(plain(few), got[0])
    torch.testing.assert_close(got[1], plain(many))
    (op,) = report.ops
    assert compiles() == before + 1
    assert op.rewritten and f"over {head.MOST_TOKENS} tokens" in op.reason


@pytest.mark.gpu
@torch.no_grad()
def test_a_head_of_real_size_replays_in_a_cuda_graph():
    plain, model = heads("cuda", words=50257, width=4096)
    compiled = fp8(model, force=False, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(1, 4096, device="cuda") / 8
        assert_corrected(plain(x), compiled(x))


@pytest.mark.parametrize(
    "use",
    [
        lambda m, x: m.lm_head(x[:, -1:]),
        lambda m, x: (m.lm_head.weight @ x[0].T).T,
        lambda m, x: torch.addmm(x[0, :, :1], x[0], m.lm_head.weight.T, alpha=2),
    ],
)
@torch.no_grad()
def test_other_spellings_take_the_copy_too(use, no_codegen):
    (plain, model), x = heads(), torch.randn(2, 3, 40)
    plain.function = model.function = use
    assert_corrected(plain(x), fp8(model)(x))


@torch.no_grad()
def test_autocast_takes_the_copy(no_codegen):
    (plain, model), x = heads(), torch.randn(3, 40)
    with torch.autocast("cpu"), fp8_compile.capture() as report:
        got = fp8(model)(x)
    assert got.dtype == torch.bfloat16 and sqnr(plain(x), got) > 40
    assert report.ops[0].rewritten


def test_the_report_says_why_a_head_reads_its_float_weight(pretend_to_be):
    (plain, model), x = heads(), torch.randn(3, 40)

    def why(*args, **options):
        return reasons(explain(*args, **options))["lm_head"]

    assert "tokens" in why(model, torch.randn(head.MOST_TOKENS + 1, 40))
    assert "quantize_head" in why(model, x, quantize_head=False)
    assert "excluded" in why(model, x, exclude="lm_head")
    assert "after quantize_" in why(plain, x, quantize_head=True)
    assert "not fused" in why(model, x.clone().requires_grad_(), backward=True, quantize_head=True)
    pretend_to_be("sm90")
    assert "small" in why(model, x)
    model.function = lambda m, x: x @ m.lm_head.weight[:100].T
    assert "a part" in why(model, x)


def test_eager_calls_and_gradients_are_those_of_the_float_head(no_codegen):
    (plain, model), x = heads(), torch.randn(3, 40, requires_grad=True)
    exact = results(plain, x)
    for each in (model, fp8(model)):
        for name, got in results(each, x).items():
            torch.testing.assert_close(got, exact[name])


@torch.no_grad()
def test_the_copy_cannot_go_stale(no_codegen):
    (plain, _), (other, model), x = heads(), heads(), torch.randn(3, 40)
    weight, compiled = model.lm_head.weight, fp8(model)
    for write in (lambda: weight.mul_(2), lambda: weight[3].zero_()):
        with pytest.raises(RuntimeError, match="dequantize_"):
            write()
    weight.dequantize().zero_()
    assert_corrected(other(x), compiled(x))
    model.load_state_dict(plain.state_dict())
    assert_corrected(plain(x), compiled(x))


def test_copies_pickles_and_dequantize_keep_the_exact_values():
    (plain, model), file = heads(), io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    state, twin = torch.load(file), copy.deepcopy(model).double().float()
    assert stored_bytes(twin) == stored_bytes(model)
    twin.load_state_dict(state, assign=True)
    assert stored_bytes(twin) == stored_bytes(model)
    fp8_compile.dequantize_(model)
    assert type(model.lm_head.weight) is nn.Parameter and model.lm_head.weight.requires_grad
    assert torch.equal(model.lm_head.weight, plain.lm_head.weight)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_checkpoint_has_the_float_head_and_loading_makes_the_copy(name, tmp_path, no_codegen):
    model, inputs = tiny(name)
    quantize_(without := copy.deepcopy(model))
    assert "float, with an FP8 copy" in str(quantize_(model, WITH_COPY))
    assert torch.equal(output(model, inputs), output(without, inputs))
    model.save_pretrained(tmp_path / "with")
    without.save_pretrained(tmp_path / "without")
    for file in (tmp_path / "without").iterdir():
        assert (
            file.suffix != ".json"
            or file.read_text() == (tmp_path / "with" / file.name).read_text()
        )
    loaded = fp8_compile.from_pretrained(type(model), tmp_path / "with", WITH_COPY)
    assert stored_bytes(loaded) == stored_bytes(model)
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == (name == "gpt2")
    fp8_compile.load_checkpoint(loaded, tmp_path / "without")
    assert stored_bytes(loaded) == stored_bytes(model)
    with fp8_compile.capture() as report:
        output(fp8_compile.enable(loaded, {"force": True}), inputs)
    assert not reasons(report) and "lm_head" in [op.fqn for op in report.ops]


@pytest.mark.slow
def test_the_norms_train_through_a_tied_head_as_through_a_float_one(no_codegen):
    model, inputs = tiny("gpt2", torch.float32)
    plain, ids = copy.deepcopy(model), inputs["input_ids"]
    quantize_(model, {**WITH_COPY, "include": "lm_head"})
    with fp8_compile.capture() as report:
        fp8(model)(ids, labels=ids).loss.backward()
    plain(ids, labels=ids).loss.backward()
    torch.testing.assert_close(*(x.transformer.h[0].ln_1.weight.grad for x in (model, plain)))
    assert "not fused" in reasons(report)["lm_head"]


def test_a_tied_table_stays_float():
    model, _ = tiny("gpt2")
    with pytest.warns(UserWarning, match="wte stays in high precision.*'plain'"):
        quantize_(model, {**WITH_COPY, "embedding": {"*.wte": "fp8"}})
    assert type(stored(model)["transformer.wte.weight"]) is HeadWeight


@pytest.mark.parametrize("is_quantized", [False, True])
def test_export_keeps_the_float_head(is_quantized):
    model = Model(lambda m, x: m.lm_head(m.a(x)), a=nn.Linear(32, 32), lm_head=nn.Linear(32, 300))
    x = torch.randn(4, 32)
    expected = fp8_compile.export(model, (x,)).module()(x)
    if is_quantized:
        quantize_(model, WITH_COPY)
    with pytest.warns(UserWarning, match="head stays in high precision"):
        program = fp8_compile.export(model, (x,), options=None if is_quantized else WITH_COPY)
    assert torch.equal(program.module()(x), expected)
    assert isinstance(model.lm_head.weight, HeadWeight) == is_quantized
