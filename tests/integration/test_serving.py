"""Calls without gradients: the few-token kernel, merged projections, and generation."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    E4M3_DB,
    ONE_OPERAND_DB,
    Model,
    assert_close,
    block_format,
    decibels,
    fp8,
    mlp,
    nodes,
    randn,
    rewritten,
    sqnr,
)
from torch import nn
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM, CompileConfig, LlamaConfig

import fp8_compile
from fp8_compile.config import devices
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops import linear_reference as reference

DECIBELS = {"rowwise": E4M3_DB, "tensorwise": E4M3_DB, "weight_only": ONE_OPERAND_DB}


def weight(n, k, device, granularity):
    """`data` and `scale`, with scales of very different sizes."""
    e4m3 = devices.facts(torch.device(device)).e4m3
    data, scale = reference.quantize_matrix(torch.randn(n, k), e4m3, granularity != "tensor", False)
    if isinstance(granularity, tuple):
        scale = torch.full((-(-n // granularity[0]), -(-k // granularity[1])), 0.01)
    return data, scale * 4 ** torch.rand(scale.shape)


@pytest.mark.parametrize(
    ("tokens", "widths", "k", "inputs", "granularity", "dtype"),
    [
        (1, [1], 5, "rows", "rows", torch.bfloat16),
        (16, [64, 16, 40], 1024, "rows", "rows", torch.bfloat16),
        (50, [33, 70], 600, "tensor", "tensor", torch.float32),
        (3, [70], 600, None, "rows", torch.bfloat16),
        (20, [32, 32, 5], 100, None, "tensor", torch.float16),
        (7, [48], 200, None, "rows", torch.float32),
        (5, [192, 130], 300, None, (128, 128), torch.bfloat16),
        (300, [48, 32], 208, "rows", "rows", torch.bfloat16),
        (300, [48], 208, "tensor", "rows", torch.bfloat16),
        (300, [40], 100, "rows", "rows", torch.float16),
        (300, [130, 16], 300, None, (128, 128), torch.bfloat16),
        (300, [40], 2100, None, "rows", torch.float16),
    ],
    ids=str,
)
def test_serving_mm(kernel_device, tokens, widths, k, inputs, granularity, dtype):
    """Past a few tokens the count is symbolic, as that is the only way for it to get here."""
    x = torch.randn(tokens, k) * 4 ** torch.rand(tokens, 1)
    e4m3 = devices.facts(torch.device(kernel_device)).e4m3
    left = (
        reference.quantize_matrix(x, e4m3, inputs == "rows", False)
        if inputs
        else (x.to(dtype), None)
    )
    rights, scales = zip(*(weight(n, k, kernel_device, granularity) for n in widths), strict=True)
    biases = [None if i == 1 else 10 * torch.randn(n).to(dtype) for i, n in enumerate(widths)]
    format = block_format(granularity) if isinstance(granularity, tuple) else None

    def function(*args):
        return linear_ops.serving_mm(*args, dtype, tokens != 50, format)

    args = *left, list(rights), list(scales), biases
    moved = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(kernel_device), args)
    if tokens == 300:
        torch._dynamo.maybe_mark_dynamic(moved[0], 0)
        if inputs == "rows":
            torch._dynamo.maybe_mark_dynamic(moved[1], 0)
    for got, expected in zip(fp8(function)(*moved), function(*args), strict=True):
        tolerance = {"atol": 4e-3 * expected.abs().max().item(), "rtol": 2**-7}
        torch.testing.assert_close(got.cpu(), expected, **tolerance)


@pytest.mark.parametrize("cached", ["auto", True])
@pytest.mark.parametrize("recipe", ["rowwise", "weight_only"])
def test_one_compile_serves_every_token_count(kernel_device, recipe, cached):
    model = mlp(100, 96).to(kernel_device, torch.bfloat16)
    compiled = fp8(model, dynamic=True, recipe=recipe, cache_weights=cached)
    with torch.no_grad(), fp8_compile.capture() as report:
        for tokens in (7, 40, 200):
            x = randn(tokens, 100, device=kernel_device)
            assert_close({"output": sqnr(model(x), compiled(x))}, DECIBELS[recipe])
    assert len(report.graphs) == 1


@pytest.mark.parametrize("recipe", DECIBELS)
@pytest.mark.parametrize("tokens", [16, 200])
def test_zeros_outliers_and_infinities(kernel_device, recipe, tokens):
    model = mlp(128, 64).to(kernel_device, torch.bfloat16)
    compiled, bias = fp8(model, recipe=recipe), model[0].bias
    with torch.no_grad():
        model[0].weight[5] = 0
        x = 66000 * randn(tokens, 128, device=kernel_device)
        x[2] = 0
        got = compiled(x)
        assert torch.equal(got[2], bias) and got[:, 5].eq(bias[5]).all()
        assert_close({"output": sqnr(model(x), got)}, DECIBELS[recipe])
        x[0, 0] = math.inf
        spoiled = compiled(x)
    assert not spoiled[0].isfinite().any()
    assert recipe == "tensorwise" or torch.equal(spoiled[1:], got[1:])


def test_weight_only_training_leaves_the_gradients_alone(quick_device):
    model, x = mlp(256, 512).to(quick_device, torch.bfloat16), randn(64, 256, device=quick_device)
    found = decibels(model, fp8(model, recipe="weight_only"), x)
    assert_close({"output": found.pop("output")}, ONE_OPERAND_DB)
    assert min(found.values()) > 45


READERS = {
    "pointwise": lambda q, k, v: q.relu() * k.repeat(1, 1, 2) + v.sum(),
    "returned": lambda q, k, v: torch.cat([x.flatten() for x in (q, k, v)]),
    "as_strided": lambda q, k, v: k.as_strided((5, 7), (3, 2), 1) + q.sum() + v.sum(),
    "attention": lambda q, k, v: F.scaled_dot_product_attention(
        *(x.unflatten(-1, (-1, 16)).transpose(1, 2) for x in (q, k, v)), enable_gqa=True
    ),
}


@pytest.mark.parametrize(
    ("reader", "recipe"),
    [
        *((reader, "rowwise") for reader in READERS),
        *(
            (reader, recipe)
            for reader in ("attention", "returned")
            for recipe in list(DECIBELS)[1:]
        ),
    ],
)
def test_projections_of_one_input_run_as_one_matmul(quick_device, reader, recipe):
    def forward(m, x):
        with torch.autocast(quick_device, torch.bfloat16):
            q, k, v = m.q(x), m.k(x), m.v(x)
        return READERS[reader](q, k, v), v if reader == "returned" else x + 1

    layers = {"q": nn.Linear(64, 64), "k": nn.Linear(64, 32, bias=False), "v": nn.Linear(64, 32)}
    model, x = (
        Model(forward, **layers).to(quick_device),
        torch.randn(2, 100, 64, device=quick_device),
    )
    with torch.no_grad():
        model.k.weight.mul_(8)
        with fp8_compile.capture() as report:
            merged = fp8(model, recipe=recipe, cache_weights=True)(x)
        apart = fp8(model, recipe=recipe)(x)
    # Slices of one result would have to be copied for these readers.
    count = 3 if reader in ("returned", "as_strided") else 1
    assert len(nodes(report, torch.ops.fp8.scaled_mm)) == count and rewritten(report) == list("qkv")
    for got, expected in zip(merged, apart, strict=True):
        assert got.stride() == expected.stride() and sqnr(expected, got) > 42


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(quick_device, cache):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = LlamaConfig(**sizes, vocab_size=96, num_hidden_layers=1, num_key_value_heads=2)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(quick_device).eval()
    prompt = torch.randint(3, 96, (2, 6), device=quick_device)
    eager, settings = model.forward, {}
    if cache == "static":
        options = {"force": True, "mode": "reduce-overhead"}
        settings["compile_config"] = CompileConfig(backend="fp8", mode=None, options=options)
        settings["compile_config"]._compile_all_devices = True
    else:
        model.forward = fp8(eager)
    counters.clear()
    with fp8_compile.capture() as report:
        found = model.generate(
            prompt,
            max_new_tokens=6,
            min_new_tokens=6,
            cache_implementation=cache,
            output_logits=True,
            return_dict_in_generate=True,
            **settings,
        )
    with torch.no_grad():
        exact = eager(found.sequences[:, :-1]).logits[:, 5:]
    assert 20 < sqnr(exact, torch.stack(found.logits, 1)) < 45
    assert not counters["inductor"]["cudagraph_skips"]
    assert 1 <= len(report.graphs) <= 3 and len(rewritten(report)) == 7


@pytest.mark.usefixtures("no_codegen")
def test_a_served_tokens_largest_value_is_exact_unless_the_recipe_is_your_own():
    model, x = Model(lambda m, x: x @ m.w, w=0.7 * torch.eye(16)), 1.3 * torch.eye(16)
    own = {"base": "rowwise", "grad_input": None}
    with torch.no_grad():
        assert sqnr(model(x), fp8(model)(x)) > 100 > 50 > sqnr(model(x), fp8(model, recipe=own)(x))
