"""A quantized linear in a call that is not compiled."""

import copy
import gc
import weakref

import pytest
import torch
from helpers import E4M3_DB, ONE_CARD, ONE_OPERAND_DB, profiled, randn, results, sqnr
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import fp8_compile
from fp8_compile import quantize_


def quantized(device, recipe="rowwise"):
    plain = nn.Sequential(nn.Linear(200, 48)).to(device, torch.bfloat16)
    quantize_(model := copy.deepcopy(plain), {"recipe": recipe})
    return plain, model


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
@pytest.mark.parametrize(("tokens", "expected"), [(3, ONE_OPERAND_DB), (65, E4M3_DB)])
def test_it_runs_on_the_bytes_and_is_reported(recipe, tokens, expected, kernel_device):
    (plain, model), x = (
        quantized(kernel_device, recipe),
        randn(2, tokens, 200, device=kernel_device),
    )
    with torch.inference_mode(tokens == 3):
        with fp8_compile.capture() as report:
            got = model(x.detach())
        assert sqnr(plain(x), got) == pytest.approx(expected, abs=1.5)
    (op,) = report.ops
    assert (op.fqn, str(op.recipe)) == ("0", "weight_only" if tokens == 3 else recipe)
    assert op.rewritten and "fp8_compile.enable" in op.reason


@pytest.mark.parametrize(("card", "tokens"), [("sm80", 3), ("gfx90a", 200)])
def test_a_card_without_fp8_runs_weight_only(card, tokens):
    simulator = pytest.importorskip("simulator")
    (_, model), x = quantized("cpu"), randn(tokens, 200)
    with simulator.simulate(card) as gpu:
        got = model(x)
    assert gpu.names() == ["fp8_few_token_mm" if tokens == 3 else "fp8_dequantize"]
    assert sqnr(model(x), got) > 45


@ONE_CARD
def test_no_dequantized_weight_is_written_and_gradients_pass(kernel_device):
    (plain, model), x = quantized(kernel_device), randn(5, 200, device=kernel_device)
    assert not profiled(lambda: model(x))["fp8::dequantize_weight"]
    assert sqnr(results(plain, x)["input"], results(model, x)["input"]) > ONE_OPERAND_DB - 1.5


@ONE_CARD
@pytest.mark.parametrize("tokens", [3, 300])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_calls_of_one_kind_share_a_plan_and_nothing_else(tokens, mode, kernel_device):
    parts = []
    for offset in (0, 1, 8):
        plain, model = quantized(kernel_device)
        x = randn(tokens, 208, device=kernel_device).detach()[:, offset : offset + 200]
        with mode():
            got = model(x[None])
            assert got.shape == (1, tokens, 48) and sqnr(plain(x), got[0]) > E4M3_DB - 1.5
        parts += map(weakref.ref, (model[0].weight.qdata, model[0].bias, x, got))
        del model, x, got
    gc.collect()
    assert not any(part() is not None for part in parts)


@ONE_CARD
def test_other_uses_and_wrong_operands_behave_as_for_a_float_weight(kernel_device):
    (_, model), x = quantized(kernel_device), randn(5, 200, device=kernel_device).detach()
    weight, added = model[0].weight, torch.ones(5, 48).to(x)
    for use in (
        lambda w: x @ w[16:32].T,
        lambda w: added @ w,
        lambda w: torch.addmm(added, x, w.T),
        lambda w: torch.addmm(added[0], x, w.T, alpha=2),
    ):
        assert torch.equal(use(weight), use(weight.dequantize()))
    for wrong in (x.float(), x[:, :100]):
        with pytest.raises(RuntimeError):
            model(wrong)


@ONE_CARD
@pytest.mark.parametrize("tokens", [3, 65])
def test_a_linear_without_gradients_skips_the_dispatcher(tokens, kernel_device):
    (_, model), x = quantized(kernel_device), randn(2, tokens, 200, device=kernel_device)
    outputs = []
    with torch.no_grad():
        ops = profiled(lambda: outputs.append(model(x)))
    assert not ops["aten::linear"] and not ops["aten::addmm"]
    got = outputs[0]
    assert torch.equal(got, model(x))
    # An adapter may add to the result of a frozen layer in place.
    got.add_(added := torch.ones_like(got, requires_grad=True)).sum().backward()
    assert added.grad.eq(1).all()


@ONE_CARD
@torch.no_grad()
def test_modes_transforms_and_subclasses_still_see_such_a_linear(kernel_device):
    (_, model), x = quantized(kernel_device), randn(5, 200, device=kernel_device).detach()
    expected = model(x)
    with FlopCounterMode(display=False) as counter:
        model(x)
    assert counter.get_total_flops() == 2 * 5 * 200 * 48
    with torch.autocast(kernel_device, torch.float16):
        assert model(x).dtype == torch.float16
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent
    assert sqnr(expected - model[0].bias, tangent) > 40
    assert sqnr(expected, torch.vmap(model)(x[:, None])[:, 0]) > 40

    class Tagged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *args):
            result = super().__torch_function__(function, *args)
            assert result is not NotImplemented
            return result

    got = model(x.as_subclass(Tagged))
    assert type(got) is Tagged and sqnr(expected, got) > 40


@torch.no_grad()
def test_torchs_own_layers_keep_their_fast_paths():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), 2).eval()
    quantize_(model, {"exclude": "layers.0.*"})
    x, is_padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    assert not model(x, src_key_padding_mask=is_padding)[is_padding].any()
    assert model.layers[1].self_attn(x, x, x)[0].is_contiguous()


@torch.no_grad()
def test_dynamo_does_not_compile_a_weights_own_dispatch():
    (_, model), x = quantized("cpu"), randn(5, 200).detach()

    def function(x):
        with torch.device("cpu"):
            return model(x)

    assert sqnr(model(x), torch.compile(function, backend="eager")(x)) > 45
