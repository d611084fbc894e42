"""Attentions that differ only in the layout of their gradients each get the right result."""

import pytest
import torch
import torch.nn.functional as F
from helpers import fp8, nodes, randn, sqnr
from torch.nn.attention import SDPBackend, sdpa_kernel

import fp8_compile
from fp8_compile.compat import aot
from fp8_compile.ops.layout import laid_out

CPU_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def attend(x):
    return F.scaled_dot_product_attention(*x.transpose(2, 3)).transpose(1, 2).flatten(2)


def as_flux(first, second):
    """The first result's gradient is dense, and the second's is a slice of a wider one."""
    second = attend(second)
    return attend(first) * 2, torch.cat([second, second.detach()], 2)


@pytest.mark.parametrize(("samples", "dynamic"), [(1, False), (3, False), (3, True)])
def test_a_dense_gradient_beside_a_slice(device, monkeypatch, samples, dynamic):
    if device == "cpu":
        monkeypatch.setattr(aot, "BACKWARD_WITH_SHARED_PLANS", (CPU_BACKWARD,))
    inputs = [randn(3, samples, 144, 2, 64, device=device) for _ in range(2)]
    given = [randn(samples, 144, width, device=device).detach() for width in (128, 256)]
    with sdpa_kernel(SDPBackend.MATH):
        exact = torch.autograd.grad(as_flux(*inputs), inputs, given)
    if dynamic:
        for x in inputs:
            torch._dynamo.mark_dynamic(x, 2)
    kernel = SDPBackend.CUDNN_ATTENTION if device == "cuda" else SDPBackend.FLASH_ATTENTION
    with sdpa_kernel(kernel), fp8_compile.capture() as report:
        got = torch.autograd.grad(fp8(as_flux)(*inputs), inputs, given)
    assert len(nodes(report, torch.ops.fp8.laid_out)) == 2 * len(aot.BACKWARD_WITH_SHARED_PLANS)
    assert min(map(sqnr, exact, got)) > 35


def test_two_dense_gradients_in_other_orders(no_codegen, monkeypatch):
    monkeypatch.setattr(aot, "BACKWARD_WITH_SHARED_PLANS", (CPU_BACKWARD,))

    def both(*inputs):
        first, second = (F.scaled_dot_product_attention(*x) for x in inputs)
        return first.transpose(1, 2).flatten(2) * 2, second * 2

    with fp8_compile.capture() as report:
        outputs = fp8(both)(randn(3, 2, 2, 48, 64), randn(3, 2, 2, 48, 64))
        torch.autograd.backward(outputs, [torch.ones(x.shape, dtype=x.dtype) for x in outputs])
    calls = nodes(report, CPU_BACKWARD.overloadpacket)
    assert [node.args[0].meta["val"].stride() for node in calls] == [(6144, 64, 128, 1)] * 2


def test_the_copy_has_exactly_the_strides_that_were_asked_for():
    x = torch.randn(2, 3, 5, 8)
    copy = laid_out(x, [0, 2, 1, 3], 64)
    assert copy.stride() == (184, 8, 24, 1) and torch.equal(copy, x)
