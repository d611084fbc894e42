"""`quantize_`, and what a model can still do with its weights stored in FP8."""

import copy
import cProfile
import io
import math
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    E4M3_DB,
    ONE_OPERAND_DB,
    Model,
    assert_close,
    explain,
    fp8,
    mlp,
    nodes,
    randn,
    reasons,
    results,
    rewritten,
    saved_tensors,
    sqnr,
)
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

import fp8_compile
from fp8_compile import quantize_
from fp8_compile.config import devices
from fp8_compile.config.recipes import RECIPES
from fp8_compile.config.weight_format import Scheme
from fp8_compile.ops import linear_reference as reference
from fp8_compile.stored.quantized_weight import QuantizedWeight

IDS = torch.arange(48).view(2, 24)


def stored(model):
    return [name for name, p in model.named_parameters() if isinstance(p, QuantizedWeight)]


def quantized(model, **options):
    model = copy.deepcopy(model)
    quantize_(model, options)
    return model


def gpt2():
    sizes = {"n_layer": 1, "n_embd": 72, "n_head": 2, "vocab_size": 100}
    return AutoModelForCausalLM.from_config(
        GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    ).eval()


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "weight_only"])
@pytest.mark.parametrize("tokens", [16, 200])
def test_it_compiles_to_what_the_one_line_call_gives(quick_device, recipe, tokens):
    model = Model(lambda m, x: m.a(x) * m.b(x), a=nn.Linear(100, 64), b=nn.Linear(100, 64))
    model, x = model.to(quick_device, torch.bfloat16), randn(tokens, 100, device=quick_device)
    small = quantized(model, recipe=recipe)
    with torch.no_grad(), fp8_compile.capture() as report:
        got = torch.compile(small, backend="fp8")(x)
    assert [op.recipe for op in report.ops] == [RECIPES[recipe]] * 2
    assert not nodes(report, torch.ops.fp8.dequantize_weight)
    with torch.no_grad():
        assert sqnr(fp8(model, recipe=recipe)(x), got) > 45
        # On a GPU, a call that is not compiled quantizes an input of many tokens too.
        has_fp8_inputs = quick_device == "cuda" and tokens == 200 and recipe != "weight_only"
        assert 26 < sqnr(model(x), small(x)) + 3 * has_fp8_inputs < 31


@torch.no_grad()
def test_a_call_reads_the_weights_of_the_moment_and_leaves_their_checks_to_the_guards(quick_device):
    first, second = (quantized(mlp(32, 48, 16).to(quick_device)) for _ in range(2))
    for layer in (first[0], second[0]):
        old = layer.weight
        parts = old.qdata, old.scale, torch.rand(1, device=quick_device) / 20 + 0.01
        layer.weight = nn.Parameter(QuantizedWeight(*parts, old.scheme, 32, old.dtype), False)
    x = torch.randn(4, 32, device=quick_device)
    compiled = fp8(first)
    assert sqnr(first(x), compiled(x)) > 25
    first.load_state_dict(second.state_dict(), assign=True)
    profile = cProfile.Profile()
    assert sqnr(second(x), profile.runcall(compiled, x)) > 25
    flatten = QuantizedWeight.__tensor_flatten__.__code__
    assert sum(x.callcount for x in profile.getstats() if x.code is flatten) == 2 * len(first)


@torch.no_grad()
def test_a_weight_is_an_argument_of_dynamic_size_or_a_result(no_codegen):
    weight, x = quantized(mlp(32, 48))[0].weight.detach(), torch.randn(4, 32)
    assert sqnr(x @ weight.T, fp8(lambda w, x: x @ w.T, dynamic=True)(weight, x)) > 25
    doubled, turned = fp8(lambda w, x: (2 * x, w.T))(weight, x)
    assert torch.equal(doubled, 2 * x)
    assert torch.equal(turned.dequantize(), weight.dequantize().T)


@pytest.mark.parametrize("dynamic", [None, True])
@torch.no_grad()
def test_slices_of_a_weight_are_arguments_in_turn(no_codegen, dynamic):
    weight, x = quantized(mlp(32, 64))[0].weight, torch.randn(5, 32)
    compiled = fp8(lambda x, w: F.linear(x, w), dynamic=dynamic)
    for rows in (weight[16:48], weight[32:], weight[8:48], weight[:16]):
        assert 25 < sqnr(F.linear(x, rows), compiled(x, rows)) < 40


def test_each_float_weight_is_freed_before_the_next_is_read(monkeypatch):
    model, alive, original = mlp(512, 512, 512, 512, bias=False).bfloat16(), [], reference.amax
    old = [weakref.ref(p.untyped_storage()) for p in model.parameters()]

    def count(*args):
        alive.append(sum(storage() is not None for storage in old))
        return original(*args)

    monkeypatch.setattr(reference, "amax", count)
    quantize_(model)
    assert alive == [3, 2, 1] and all(storage() is None for storage in old)
    assert sum(p.qdata.nbytes + p.scale.nbytes for p in model.parameters()) < 0.51 * 3 * 512**2 * 2


@pytest.mark.gpu
def test_it_halves_the_memory_with_little_to_spare():
    before = torch.cuda.memory_allocated()
    with torch.device("cuda"):
        model = mlp(*[8192] * 5, bias=False).bfloat16()
    size = torch.cuda.memory_allocated() - before
    torch.cuda.reset_peak_memory_stats()
    quantize_(model)
    assert torch.cuda.max_memory_allocated() - before < 1.25 * size
    assert torch.cuda.memory_allocated() - before < 0.51 * size


def test_what_is_selected():
    moe = Model(None, gate=nn.Linear(16, 4), experts=nn.ModuleList([nn.Linear(16, 16)]))
    parts = {"gate": nn.Linear(16, 16), "lm_head": nn.Linear(16, 16), "table": nn.Embedding(4, 16)}
    model = Model(None, moe=moe, attention=nn.MultiheadAttention(16, 2), **parts)
    assert stored(quantized(model, exclude="attention.out_proj")) == [
        "moe.experts.0.weight",
        "attention.in_proj_weight",
        "gate.weight",
    ]
    options = {"recipe": None, "overrides": {"moe.gate": "rowwise", "lm_head": "tensorwise"}}
    assert stored(quantized(model, **options, quantize_head="plain")) == [
        "moe.gate.weight",
        "lm_head.weight",
    ]
    with pytest.warns(UserWarning, match="changed nothing"), pytest.warns(match="no effect"):
        quantized(model, include="typo")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda m: m[1].to("meta"), {}, "weight of 1 is on the meta device"),
        (lambda m: m[1].double(), {}, "weight of 1 is torch.float64"),
        (lambda m: None, {"overrides": {"1": {"base": "rowwise", "output": None}}}, "nothing to"),
        (lambda m: quantize_(m[1]), {"recipe": "tensorwise"}, "conflicts"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(change, options, message):
    model = mlp(16, 16, 16)
    change(model)
    with pytest.raises(ValueError, match=message):
        quantize_(model, options)
    assert type(model[0].weight) is nn.Parameter


def test_it_moves_copies_and_stays_tied(device):
    original = gpt2()
    model = quantized(original, quantize_head="plain")
    weight, before = model.lm_head.weight, model(IDS).logits  # With its graph still alive.
    assert 22 < sqnr(original(IDS).logits, before) < 35
    twin = copy.deepcopy(model)
    model.to(device, torch.float16)
    for one in (model, twin):
        assert one.lm_head.weight is one.transformer.wte.weight and len(stored(one)) == 5
    assert model.lm_head.weight is weight and weight.dtype == torch.float16
    assert weight.qdata.device.type == weight.device.type == device
    assert sqnr(before, model(IDS.to(device)).logits) > 50
    with torch.inference_mode():
        assert torch.equal(twin(IDS).logits, before)


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize("autocast", [False, True])
def test_conv1d_and_a_tied_head_compile(autocast):
    model = quantized(gpt2(), quantize_head="plain")
    with torch.no_grad(), torch.autocast("cpu", enabled=autocast), fp8_compile.capture() as report:
        got = torch.compile(model, backend="fp8", fullgraph=True)(IDS).logits
        assert 22 < sqnr(model(IDS).logits, got) < 40
    look_up, *linears = report.ops
    assert (look_up.fqn, look_up.format) == ("transformer.wte", "fp8")
    assert [op.kind for op in linears if op.rewritten] == ["linear"] * 5
    assert len(nodes(report, torch.ops.fp8.dequantize_weight)) == 1  # The rows looked up.


@pytest.mark.usefixtures("no_codegen")
def test_slices_of_rows_run_in_fp8_and_other_views_are_reported():
    attention = quantized(nn.MultiheadAttention(32, 2))
    x, memory = torch.randn(2, 8, 2, 32)
    assert len(rewritten(explain(attention, x, memory, memory))) == 3
    with torch.no_grad():
        got = fp8(attention)(x, memory, memory)[0]
        assert 22 < sqnr(attention(x, memory, memory)[0], got) < 35

    model = quantized(Model(lambda m, x: x @ m.layer.weight, layer=nn.Linear(32, 32)))
    assert "whole rows" in reasons(explain(model, x))["layer"]
    with torch.no_grad():
        torch.testing.assert_close(fp8(model)(x), model(x))


@pytest.mark.usefixtures("no_codegen")
def test_a_later_compile_follows_the_stored_scheme():
    model, x = quantized(mlp(16, 16, 16), recipe="tensorwise", exclude="1"), torch.ones(4, 16)
    report = explain(model, x)
    assert report.ops[0].recipe == RECIPES["tensorwise"] and "left out" in reasons(report)["1"]
    assert rewritten(explain(model, x, recipe="tensorwise")) == ["0", "1"]
    assert not rewritten(explain(model, x, exclude="0"))
    for options in ({"recipe": "rowwise"}, {"overrides": {"0": "weight_only"}}):
        with pytest.raises(Exception, match=r"0 is stored in FP8 for 'tensorwise'.*conflicts"):
            explain(model, x, **options)


def test_schemes_never_get_each_others_code():
    model, x = mlp(32, 32), torch.randn(4, 32)
    with torch.no_grad():
        for reset in (False, True):
            for recipe in ("rowwise", "weight_only"):
                torch.compiler.reset() if reset else None
                small = quantized(model, recipe=recipe)
                assert (sqnr(small(x), fp8(small)(x)) > 60) == (recipe == "weight_only")


def test_state_dicts_load_either_way():
    original, other = gpt2(), gpt2()
    model, target = quantized(original), quantized(other)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    for into, source in (
        (target, state),
        (quantized(other), original.state_dict()),
        (other, state),
    ):
        into.load_state_dict(source)
        torch.testing.assert_close(into(IDS).logits, model(IDS).logits)
    with pytest.raises(RuntimeError, match="stored differently"):
        quantized(other, recipe="tensorwise").load_state_dict(state)


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.data.add_(1),
        lambda w: w[0].zero_(),
        lambda w: w[:2].copy_(torch.ones(2, 16)),
        lambda w: setattr(w, "data", w.data + 1),
        lambda w: torch._foreach_mul_([w], 2),
    ],
)
def test_an_edit_that_would_be_lost_is_refused(write):
    weight = quantized(nn.Linear(16, 16)).weight
    before = weight.dequantize()
    with pytest.raises(RuntimeError, match="stored in FP8"):
        write(weight)
    assert torch.equal(weight.dequantize(), before)


@pytest.mark.parametrize("options", [{}, {"recipe": None}, None], ids=str)
def test_backward_keeps_no_float_copy_of_a_weight(quick_device, options):
    model = quantized(mlp(256, 512).to(quick_device, torch.bfloat16))
    x, run = (
        randn(64, 256, device=quick_device),
        model if options is None else fp8(model, **options),
    )
    exact = copy.deepcopy(model)
    exact[0].weight = nn.Parameter(model[0].weight.dequantize(), requires_grad=False)
    db = sqnr(results(exact, x)["input"], results(run, x)["input"])
    assert E4M3_DB - 1 < db < 35 if options == {} else db > 45
    if options is not None:
        assert all(t.numel() < 512 * 256 or t.itemsize == 1 for t in saved_tensors(run, x))


@pytest.mark.parametrize("adapter_first", [False, True])
def test_lora_trains_on_top(quick_device, adapter_first):
    peft = pytest.importorskip("peft")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = AutoModelForCausalLM.from_config(
        LlamaConfig(**sizes, vocab_size=96, num_hidden_layers=1)
    )
    model.to(quick_device, torch.bfloat16)
    if not adapter_first:
        quantize_(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    if adapter_first:
        quantize_(model)
    assert len(stored(model)) == 7
    run = torch.compile(model, backend="fp8") if adapter_first else model
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    losses = []
    with fp8_compile.capture() as report:
        for _ in range(12):
            loss = run(IDS.to(quick_device), labels=IDS.to(quick_device)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.3
    # A GPU also reports the linears that are not compiled, and leaves so small a head as it is.
    assert len(rewritten(report)) == (7 if quick_device == "cuda" else 8 * adapter_first)


def with_scheme(layer, input_scale=None, **scheme):
    weight = QuantizedWeight.of(layer.weight, Scheme(**scheme))
    weight.input_scale = input_scale
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return nn.Sequential(layer)


@pytest.mark.parametrize("static", [False, True])
def test_inputs_are_clipped_as_the_checkpoint_says(kernel_device, static):
    layer = nn.Linear(64, 32).bfloat16()
    if static:
        model = with_scheme(layer, torch.tensor([1 / 448]), recipe=RECIPES["tensorwise"])
    else:
        model = with_scheme(layer, recipe=RECIPES["rowwise"], input_bound=1.0)
    model.to(kernel_device)
    x = torch.randn(16, 64).to(kernel_device, torch.bfloat16)
    x[0], x[1, 0], x[2, 0] = 50, math.inf, math.nan
    with torch.no_grad():
        got, expected = torch.compile(model, backend="fp8")(x), model(x.clamp(-1, 1))
    assert not got[1:3].isfinite().any()
    assert sqnr(expected[0], got[0]) > 40 and sqnr(expected[3:], got[3:]) > 30


@pytest.mark.parametrize("tokens", [4, 200])
def test_a_block_scaled_weight_with_ragged_edges(kernel_device, tokens):
    data = torch.randn(200, 144).to(torch.float8_e4m3fn)
    data[:, 140:], scale = 0, 4 ** torch.randn(2, 2)
    values = data.float()[:, :140] * scale.kron(torch.ones(128, 128))[:200, :140]
    scheme = Scheme(recipe=RECIPES["weight_only"], block=(128, 128))
    weight = QuantizedWeight(data, scale, None, scheme, 140, torch.bfloat16)
    model = mlp(140, 200, bias=False)
    model[0].weight = nn.Parameter(weight.to(kernel_device, copy=True), requires_grad=False)
    x = randn(tokens, 140, device=kernel_device).detach()
    for run in (model, torch.compile(model, backend="fp8")):
        assert sqnr(F.linear(x.float().cpu(), values), run(x)) > 48


def test_e4m3fn_weights_keep_their_values_on_gfx942(pretend_to_be):
    data = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).view(16, 16)
    scheme = Scheme(recipe=RECIPES["rowwise"])
    weight = QuantizedWeight(data, torch.full((16, 1), 3.0), None, scheme, 16, torch.float32)
    pretend_to_be("gfx942")
    moved = weight.to("cpu", copy=True)
    assert moved.qdata.dtype == devices.DEVICES["gfx942"].e4m3
    torch.testing.assert_close(moved.dequantize(), 3 * data.float(), equal_nan=True, atol=0, rtol=0)


def test_eager_calls_are_weight_only():
    model, x = mlp(256, 512, bias=False), torch.randn(64, 256)
    assert_close({"output": sqnr(model(x), quantized(model)(x))}, ONE_OPERAND_DB)


def test_a_plain_save_names_the_way_out(tmp_path):
    with pytest.raises(RuntimeError, match="save_checkpoint"):
        save_file(quantized(mlp(16, 16)).state_dict(), tmp_path / "model.safetensors")


def test_what_else_people_do_with_a_weight():
    model, x = quantized(mlp(20, 8), recipe="tensorwise"), torch.randn(4, 20)
    weight, expected = model[0].weight, model(x)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), expected)
    assert weight.detach().float().cpu().numpy().tolist() == weight.tolist()
    assert model.share_memory()[0].weight.is_shared()
    before = weight.qdata.float(), weight.scale.clone()
    weight.copy_(weight.dequantize())
    assert torch.equal(weight.qdata.float(), before[0]) and torch.equal(weight.scale, before[1])
    torch.testing.assert_close(model.double()(x.double()).float(), expected)


@pytest.mark.usefixtures("no_codegen")
def test_a_block_that_was_left_out_stays_so_when_it_is_compiled_alone():
    model = copy.deepcopy(quantized(nn.Sequential(mlp(16, 16), mlp(16, 16)), exclude="0"))
    assert "left out" in reasons(explain(model[0], torch.ones(4, 16)))["0"]


@pytest.mark.parametrize("is_named", [False, True])
@torch.no_grad()
def test_the_linears_of_a_diffusion_models_latents_stay_unless_named(no_codegen, is_named):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"joint_attention_dim": 64, "pooled_projection_dim": 64, "in_channels": 16}
    model = diffusers.FluxTransformer2DModel(
        num_layers=0, num_single_layers=1, num_attention_heads=1, **sizes
    )
    shapes = {"hidden_states": (1, 32, 16), "encoder_hidden_states": (1, 8, 64), "timestep": (1,)}
    shapes |= {"pooled_projections": (1, 64), "img_ids": (32, 3), "txt_ids": (8, 3)}
    inputs = {name: torch.randn(shape) for name, shape in shapes.items()}
    exact, ends = model(**inputs)[0], {"x_embedder", "proj_out"}
    if is_named:
        model.add_adapter(pytest.importorskip("peft").LoraConfig(target_modules=["x_embedder"]))
    report = quantize_(model, {"overrides": dict.fromkeys(ends, "rowwise")} if is_named else {})
    assert ("it reads or writes the latents" in str(report)) != is_named
    with fp8_compile.capture() as report:
        decibels = sqnr(exact, torch.compile(model, backend="fp8")(**inputs)[0])
    assert (ends <= {x.removesuffix(".base_layer") for x in rewritten(report)}) == is_named
    assert decibels < 30 if is_named else decibels > 38
