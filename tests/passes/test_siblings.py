"""Linears that read one input, whose backward runs as one linear's."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ONE_CARD,
    Model,
    exact_results,
    fp8,
    nodes,
    randn,
    results,
    saved_activations,
    sqnr,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_compile
from fp8_compile.passes.linear import merge_backward

APART, MERGED = 9, 5


def project(m, x):
    return m.q(x), m.k(x), m.v(x)


def attention(m, x):
    q, k, v = (y.unflatten(-1, (-1, 16)).transpose(1, 2) for y in project(m, x))
    return x + F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)


def side_by_side(m, x):
    return torch.cat(project(m, x), -1)


def model(function, device="cpu", dtype=torch.bfloat16):
    layers = {"q": nn.Linear(64, 64), "k": nn.Linear(64, 32, bias=False), "v": nn.Linear(64, 32)}
    return Model(function, **layers).to(device, dtype)


def run(module, x, grad_output=None, **options):
    """The results, and how many FP8 matmuls gave them."""
    torch.compiler.reset()
    with fp8_compile.capture() as report:
        found = results(fp8(module, **options), x, grad_output)
    return found, len(nodes(report, torch.ops.fp8.scaled_mm))


def assert_as_accurate(monkeypatch, module, x, grad_output=None, **options):
    exact = exact_results(module, x, grad_output)
    merged, count = run(module, x, grad_output, **options)
    monkeypatch.setattr(merge_backward, "find", lambda _: [])
    apart, count_apart = run(module, x, grad_output, **options)
    assert count_apart - count == APART - MERGED
    for name, value in exact.items():
        assert (merged[name].stride(), merged[name].dtype) == (apart[name].stride(), x.dtype)
        assert sqnr(value, merged[name]) > min(sqnr(value, apart[name]) - 0.5, 40), name


def test_gradients_of_very_different_sizes_keep_their_accuracy(quick_device, monkeypatch):
    sizes = torch.tensor([1e-5] * 64 + [1e-2] * 32 + [1.0] * 32)
    module, x = model(side_by_side, quick_device), randn(2, 100, 64, device=quick_device)
    assert_as_accurate(monkeypatch, module, x, torch.randn(2, 100, 128) * sizes)


@pytest.mark.parametrize("case", ["plain", "autocast", "checkpointed", "dynamic"])
def test_attention(quick_device, monkeypatch, case):
    def forward(m, x):
        with torch.autocast(quick_device, torch.bfloat16, enabled=case == "autocast"):
            if case == "checkpointed":
                return checkpoint(attention, m, x, use_reentrant=False)
            return attention(m, x)

    dtype = torch.float32 if case == "autocast" else torch.bfloat16
    module, x = (
        model(forward, quick_device, dtype),
        randn(4, 50, 64, device=quick_device, dtype=dtype),
    )
    if case == "dynamic":
        torch._dynamo.maybe_mark_dynamic(x, 1)
    assert_as_accurate(monkeypatch, module, x)
    assert all(x.shape != (128, 64) for x in saved_activations(fp8(module), x))


@ONE_CARD
def test_the_kernels_read_the_parts_where_they_are(kernel_device):
    module, x = model(side_by_side, kernel_device), randn(70, 64, device=kernel_device)
    exact, (got, count) = exact_results(module, x), run(module, x)
    assert count == MERGED and all(sqnr(exact[name], got[name]) > 27 for name in got)


@pytest.mark.usefixtures("no_codegen")
def test_gradients_accumulate_each_in_its_own_rows():
    module, x = model(side_by_side), randn(70, 64)
    once, _ = run(module, x, torch.ones(70, 128))
    for _ in range(2):
        fp8(module)(x).backward(torch.ones(70, 128))
    assert all(torch.equal(p.grad, 2 * once[name]) for name, p in module.named_parameters())


@pytest.mark.parametrize(
    "function",
    [lambda m, x: m.a(x) + m.b(x), lambda m, x: torch.cat([m.a(x) + m.shift, m.b(x)], 1)],
)
@ONE_CARD
def test_parameters_with_equal_gradients_do_not_share_them(kernel_device, function):
    module = Model(function, a=nn.Linear(32, 32), b=nn.Linear(32, 32), shift=torch.randn(32))
    module, x = module.to(kernel_device), torch.randn(20, 32, device=kernel_device)
    for _ in range(2):
        fp8(module)(x.requires_grad_()).sum().backward()
    sums = [p.grad for p in module.parameters() if p.dim() == 1 and p.grad is not None]
    assert len(sums) >= 2 and all((total == 40).all() for total in sums)


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8"])
def test_whole_blocks_keep_their_own_scales(monkeypatch, recipe):
    module = Model(side_by_side, **{name: nn.Linear(64, 128) for name in "qkv"})
    x = randn(70, 64, dtype=torch.float32)
    merged, count = run(module, x, recipe=recipe)
    monkeypatch.setattr(merge_backward, "find", lambda _: [])
    assert count == MERGED
    torch.testing.assert_close(merged, run(module, x, recipe=recipe)[0])


def scaled_inputs(m, x):
    return torch.cat([m.q(x), m.k(x * 2), m.v(x * 3)], -1)


def one_after_another(m, x):
    q = m.q(x).tanh()
    return torch.cat([m.k(x) @ q[:32], m.v(x) @ q[32:64]], -1)


class Damped(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, bias):
        context.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight, (gradient * 0.25).t() @ x, gradient.sum(0)


def own_backward(m, x):
    return torch.cat([Damped.apply(x, m.q.weight, m.q.bias), m.k(x), m.v(x)], -1)


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize(
    ("function", "options", "count"),
    [
        (scaled_inputs, {}, APART),
        (one_after_another, {}, APART),
        (own_backward, {}, APART - 2),
        (lambda m, x: torch.cat([m.q(x).sin(), m.k(x) + m.v(x).mean(0)], -1), {}, APART),
        (lambda m, x: m.k(x).sigmoid() * m.v(x) * m.q(x)[:, :32], {}, APART),
        (side_by_side, {"recipe": "blockwise"}, APART),
        (side_by_side, {"recipe": "tensorwise"}, APART),
        (side_by_side, {"cache_weights": True}, APART),
        (side_by_side, {"overrides": {"k": "tensorwise"}}, APART),
        (side_by_side, {"overrides": {"q": "tensorwise"}}, APART - 2),
        (side_by_side, {"exclude": "v"}, 4),
    ],
)
def test_what_stays_apart(function, options, count):
    module, x = model(function), randn(70, 64)
    exact, (got, found) = exact_results(module, x), run(module, x, **options)
    assert found == count and all(sqnr(exact[name], got[name]) > 18 for name in got)
