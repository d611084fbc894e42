"""Whole compiles, on each real device, with the inputs that are known to break FP8 tools."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    E4M3_DB,
    E5M2_DB,
    ONE_OPERAND_DB,
    Model,
    assert_close,
    decibels,
    exact_results,
    fp8,
    mlp,
    nodes,
    randn,
    results,
    rewritten,
    saved_activations,
    sqnr,
)
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import fp8_compile
from fp8_compile import Matmul, Operand, Recipe

EXPECTED_DB = {
    "rowwise": (E4M3_DB, E4M3_DB, E4M3_DB),
    "tensorwise": (E4M3_DB, E5M2_DB, E5M2_DB),
    "rowwise_with_gw_hp": (E4M3_DB, E4M3_DB, None),
}


def gaussian_linear(device, dtype=torch.bfloat16, bias=True):
    layer = nn.Linear(256, 512, bias=bias)
    nn.init.normal_(layer.weight, std=1 / 16)
    return layer.to(device, dtype)


@pytest.fixture
def layer(device):
    return gaussian_linear(device)


@pytest.fixture
def x(device):
    return randn(64, 256, device=device)


@pytest.mark.parametrize("recipe", EXPECTED_DB)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_recipes_and_dtypes(device, recipe, dtype):
    layer, x = gaussian_linear(device, dtype), randn(64, 256, device=device, dtype=dtype)
    compiled = fp8(layer, recipe=recipe)
    found = decibels(layer, compiled, x)
    for name, db in zip(("output", "input", "weight"), EXPECTED_DB[recipe], strict=True):
        assert found[name] > 45 if db is None else abs(found[name] - db) < 0.5, found
    assert {tensor.dtype for tensor in results(compiled, x).values()} == {dtype}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    layer, x = gaussian_linear(device, torch.float32), randn(64, 256, device=device).float()
    exact = exact_results(layer, x)
    with torch.autocast(device, dtype):
        got = results(fp8(layer), x)
    assert_close({name: sqnr(exact[name], got[name]) for name in exact})
    assert (got["output"].dtype, got["weight"].dtype) == (dtype, torch.float32)


def test_a_recipe_with_one_operand_in_high_precision(layer, device):
    half = Matmul(left=None, right=Operand())
    recipe = Recipe(output=half, grad_input=half, grad_weight=half)
    x = randn(50, 256, device=device)
    assert_close(decibels(layer, fp8(layer, recipe=recipe), x), ONE_OPERAND_DB)


def test_a_recipe_that_mixes_granularities(layer, x):
    mixed = Matmul(left=Operand(), right=Operand(granularity="tensorwise"))
    recipe = Recipe(output=mixed, grad_input=mixed, grad_weight=mixed)
    assert_close(decibels(layer, fp8(layer, recipe=recipe), x))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_gradients(layer, x, context):
    compiled = fp8(layer)
    for _ in range(2):
        with context():
            assert abs(sqnr(layer(x), compiled(x)) - E4M3_DB) < 0.5
        with torch.no_grad():
            layer.weight.mul_(4)


@pytest.mark.parametrize("tokens", [1, 7, 33])
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_few_tokens(layer, device, tokens, recipe):
    found = decibels(layer, fp8(layer, recipe=recipe), randn(tokens, 256, device=device))
    assert all(23 < found[name] < 31 for name in ("output", "input", "weight")), found


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_no_tokens(layer, device, recipe):
    got = results(fp8(layer, recipe=recipe), randn(0, 256, device=device))
    assert got["output"].shape == (0, 512)
    assert got["weight"].shape == (512, 256) and not got["weight"].any()


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_one_compile_serves_every_token_count(layer, device, recipe):
    compiled = fp8(layer, dynamic=True, recipe=recipe)
    with fp8_compile.capture() as report:
        for tokens in (7, 16, 33, 64, 129, 1000):
            found = decibels(layer, compiled, randn(3, tokens, 256, device=device))
            assert all(24 < found[name] < 29.5 for name in ("output", "input", "weight")), found
    assert len(report.graphs) == 2


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_a_token_count_that_depends_on_data(layer, x, recipe):
    model = Model(lambda m, x: m.layer(x[x[:, 0] > 0]).sum(0), layer=layer)
    compiled = torch.compile(
        model, backend="fp8", fullgraph=True, options={"force": True, "recipe": recipe}
    )
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert 23 < decibels(model, compiled, x)["layer.weight"] < 32
        got = results(compiled, (-x.abs()).detach().requires_grad_())
    assert not any(tensor.any() for tensor in got.values())


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:64, :256],
        lambda x: x[::2, 1::2],
        lambda x: x.view(256, 256).T,
        lambda x: x.view(16, 16, 256).transpose(0, 1),
        lambda x: x.flatten()[3 : 3 + 64 * 256].view(64, 256),
        lambda x: x[0, :256].expand(64, 256),
    ],
    ids=["sliced", "stepped", "transposed", "permuted", "unaligned", "expanded"],
)
def test_inputs_that_are_not_contiguous(layer, device, view):
    x = view(randn(128, 512, device=device)).detach().requires_grad_()
    assert_close(decibels(layer, fp8(layer), x))


def test_slices_of_a_fused_weight_and_bias(layer, x):
    def forward(m, x):
        weights, biases = m.layer.weight.split([3, 256, 253]), m.layer.bias.split([3, 256, 253])
        return torch.cat([F.linear(x, w, b) for w, b in zip(weights, biases, strict=True)], 1)

    model = Model(forward, layer=layer)
    assert_close(decibels(model, fp8(model), x))


def test_odd_widths(device):
    model = mlp(100, 256, 256, 3).to(device, torch.bfloat16)
    with fp8_compile.capture() as report:
        found = decibels(model, fp8(model), randn(64, 100, device=device))
    assert rewritten(report) == ["0", "1", "2"]
    # Three matmuls in a row have three times the noise, which is 4.8 dB.
    assert_close(found, E4M3_DB - 4.8, within=2)


def test_graph_breaks(device, x):
    def forward(m, x):
        x = m.layers[0](x)
        torch._dynamo.graph_break()
        return m.layers[1](x)

    model = Model(forward, layers=mlp(256, 256, 256)).to(device, torch.bfloat16)
    assert_close(decibels(model, fp8(model), x), E4M3_DB - 3)


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_zeros(layer, x, recipe):
    grad_output = torch.randn(64, 512).bfloat16()
    with torch.no_grad():
        x[3] = x[:, 5] = layer.weight[7] = grad_output[32:] = 0
    compiled = fp8(layer, recipe=recipe)
    got = results(compiled, x, grad_output)
    assert all(tensor.isfinite().all() for tensor in got.values())
    assert torch.equal(got["output"][3], layer.bias)
    assert got["output"][:, 7].eq(layer.bias[7]).all()
    assert not got["input"][32:].any() and not got["weight"][:, 5].any()

    nn.init.zeros_(layer.weight)
    got = results(compiled, x)
    assert got["output"].eq(layer.bias).all() and not got["input"].any()
    assert 24 < sqnr(exact_results(layer, x)["weight"], got["weight"]) < 29.5


@pytest.mark.parametrize("size", [1e-20, 1e20])
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_very_small_and_very_large_inputs(device, x, size, recipe):
    layer = gaussian_linear(device, bias=False)
    found = decibels(layer, fp8(layer, recipe=recipe), (x * size).detach().requires_grad_())
    assert list(found.values()) == pytest.approx(EXPECTED_DB[recipe], abs=0.5)


def test_a_bad_token_spoils_no_other(layer, x):
    compiled, others = fp8(layer), torch.arange(64) != 9
    clean = results(compiled, x)
    for bad in (1e6, math.inf, math.nan):
        spoiled = x.detach().clone()
        spoiled[9, slice(None) if bad == 1e6 else 4] *= bad
        got = results(compiled, spoiled.requires_grad_())
        assert torch.equal(got["output"][others], clean["output"][others])
        if bad == 1e6:
            assert got["output"].isfinite().all() and got["weight"].isfinite().all()
        else:
            assert not got["output"][9].isfinite().any()
            assert not got["weight"][:, 4].isfinite().any()


@pytest.mark.parametrize("recipe", EXPECTED_DB)
def test_what_is_not_finite_in_high_precision_is_not_here(layer, x, recipe):
    compiled = fp8(layer, recipe=recipe)
    grad_output = torch.randn(64, 512).bfloat16()
    for tensor in (x, layer.weight, layer.bias, grad_output):
        for bad in (math.inf, -math.inf, math.nan):
            first = tensor.data.view(-1)[:1]
            kept = first.clone()
            first.fill_(bad)
            expected, got = results(layer, x, grad_output), results(compiled, x, grad_output)
            first.copy_(kept)
            for name in expected:
                assert not got[name][~expected[name].isfinite()].isfinite().any(), (name, bad)


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_a_float16_overflow_in_a_fused_producer_shows(device, recipe):
    model = Model(lambda m, x: m.layer(x * x), layer=gaussian_linear(device, torch.float16))
    x = randn(64, 256, device=device, dtype=torch.float16)
    x.data[2, 3] = 300
    compiled = fp8(model, recipe=recipe)
    assert not results(compiled, x)["output"][2].isfinite().any()
    with torch.no_grad():
        assert not compiled(x)[2].isfinite().any()


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_long_sum_of_one_sign_is_precise(recipe, dtype):
    layer = gaussian_linear("cuda", dtype)
    x = (randn(65536, 256, device="cuda", dtype=dtype) + 0.5).detach().requires_grad_()
    grad_output = (torch.randn(65536, 512) + 0.5).bfloat16()
    got = results(fp8(layer, recipe=recipe), x, grad_output)
    # Fast accumulation gives 15 dB here.
    assert sqnr(exact_results(layer, x, grad_output)["weight"], got["weight"]) > 42


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("change", ["subclass", "hook", "parametrization"])
def test_what_wraps_a_linear_still_takes_effect(device, x, change):
    layer = (Doubling if change == "subclass" else nn.Linear)(256, 512).to(device, torch.bfloat16)
    if change == "hook":
        layer.register_forward_hook(lambda module, inputs, output: -output)
    if change == "parametrization":
        parametrizations.weight_norm(layer).parametrizations.weight.original0.data.mul_(3)
    model = nn.Sequential(layer)
    with fp8_compile.capture() as report:
        assert_close(decibels(model, fp8(model), x), within=2)
    assert rewritten(report) == ["0"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients_and_saves_memory(quick_device, reentrant):
    def blocks(run):
        def forward(m, x):
            for block in m.blocks:
                x = x + run(block, x)
            return x

        return fp8(Model(forward, blocks=layers))

    layers = nn.ModuleList(
        nn.Sequential(nn.RMSNorm(256), nn.Linear(256, 512), nn.SiLU(), nn.Linear(512, 256))
        for _ in range(3)
    ).to(quick_device, torch.bfloat16)
    x = randn(64, 256, device=quick_device)
    plain = blocks(lambda block, x: block(x))
    checkpointed = blocks(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    expected, got = results(plain, x), results(checkpointed, x)
    torch.testing.assert_close(got, expected)
    kept = [sum(t.nbytes for t in saved_activations(m, x)) for m in (plain, checkpointed)]
    assert kept[1] < kept[0] / 2


def test_a_tied_head(device):
    model = Model(
        lambda m, ids: m.lm_head(m.embed(ids)),
        embed=nn.Embedding(512, 256),
        lm_head=nn.Linear(256, 512, bias=False),
    ).to(device, torch.bfloat16)
    model.lm_head.weight = model.embed.weight
    with fp8_compile.capture() as report:
        found = decibels(model, fp8(model, quantize_head="plain"), torch.arange(64, device=device))
    assert rewritten(report) == ["lm_head"] and model.lm_head.weight is model.embed.weight
    assert list(found) == ["output", "embed.weight"]
    assert abs(found["embed.weight"] - E4M3_DB) < 1


def test_an_adapter_on_a_frozen_layer(device, layer, x):
    model = Model(
        lambda m, x: m.base(x) + m.adapter(x),
        base=layer.requires_grad_(False),
        adapter=mlp(256, 8, 512, bias=False).to(device, torch.bfloat16),
    )
    nn.init.zeros_(model.adapter[1].weight)
    with fp8_compile.capture() as report:
        exact, got = exact_results(model, x), results(fp8(model), x)
    assert report.ops[0].matmuls == ("output", "grad_input")
    assert len(nodes(report, torch.ops.fp8.scaled_mm)) == 2 + 3 + 3
    assert not got["adapter.0.weight"].any()
    assert 24 < sqnr(exact["adapter.1.weight"], got["adapter.1.weight"]) < 27


def test_the_model_is_not_modified_and_learns(device, x):
    model = Model(lambda m, x: m.layers(x), layers=mlp(256, 256, 16)).to(device)
    twin, parameters, keys = (
        copy.deepcopy(model),
        list(model.parameters()),
        list(model.state_dict()),
    )
    model.compile(backend="fp8", options={"force": True})
    x, target = x.detach().float(), torch.randn(64, 16, device=device)
    losses = []
    with fp8_compile.capture() as report:
        for learner in (model, twin):
            optimizer = torch.optim.SGD(learner.parameters(), lr=0.1)
            for _ in range(10):
                loss = F.mse_loss(learner(x), target)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
    assert rewritten(report) == ["layers.0", "layers.1"]
    assert losses[0] < 0.8 and losses[0] == pytest.approx(losses[1], rel=0.02)
    assert list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_cuda_graphs_change_nothing(recipe):
    def train(**options):
        torch.manual_seed(0)
        model = mlp(256, 512, 24).cuda().bfloat16()
        compiled, losses = fp8(model, recipe=recipe, **options), []
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        for _ in range(6):
            for size in (0.01, 100):
                torch.compiler.cudagraph_mark_step_begin()
                loss = compiled(randn(64, 256, device="cuda") * size).float().square().mean()
                loss.backward()
                losses.append(loss.item())
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return losses

    torch._dynamo.utils.counters.clear()
    assert train(mode="reduce-overhead") == train()
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots
