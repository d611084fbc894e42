"""Under autocast, an optimizer may step between forward and backward."""

import copy

import pytest
import torch
import torch.nn.functional as F
from expert_helpers import experts
from helpers import Model, fp8, mlp, randn, saved_activations, sqnr
from torch import nn

from fp8_compile.compat.modules import SHARDED
from fp8_compile.config.recipes import RECIPES

BF16, F32 = torch.bfloat16, torch.float32


def gradients(model, x, step, dtype=BF16, **options):
    """Of the input and of each matrix, with `step` taken on the parameters before backward."""
    model = copy.deepcopy(model)
    with torch.autocast(x.device.type, dtype):
        output = fp8(model, **options)(x)
    step(list(model.parameters()))
    leaves = [x, *(p for p in model.parameters() if p.dim() > 1 and p.requires_grad)]
    return torch.autograd.grad(output, leaves, torch.ones_like(output).cumsum(-1).cos())


def optimizer_step(fused):
    def step(parameters):
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        torch.optim.AdamW(parameters, lr=1, fused=fused).step()

    return step


def assert_unchanged(model, x, step, first=0, **options):
    expected, got = (gradients(model, x, how, **options) for how in (lambda _: None, step))
    torch.testing.assert_close(got[first:], expected[first:], rtol=0, atol=0)


def two_readers(m, x):
    return m.c(torch.cat([m.a(x), m.b(x)], -1))


def siblings(device):
    layers = {"a": nn.Linear(48, 128), "b": nn.Linear(48, 128), "c": nn.Linear(256, 40)}
    return Model(two_readers, **layers).to(device)


@pytest.mark.parametrize("recipe", RECIPES)
def test_backward_uses_forwards_weight(quick_device, recipe):
    x = randn(20, 48, device=quick_device, dtype=F32)
    assert_unchanged(siblings(quick_device), x, optimizer_step(fused=True), recipe=recipe)


@pytest.mark.parametrize(
    "settings", [{}, {"dtype": torch.float16}, {"cache_weights": True}], ids=str
)
def test_a_step_that_autograd_sees_raises_no_error(quick_device, settings):
    x = randn(20, 48, device=quick_device, dtype=F32)
    assert_unchanged(siblings(quick_device), x, optimizer_step(fused=False), **settings)


def test_the_kernels_use_forwards_weight(kernel_device):
    model, x = siblings(kernel_device), randn(20, 48, device=kernel_device, dtype=F32)
    got = gradients(model, x, optimizer_step(fused=True))
    with torch.autocast(kernel_device, BF16):
        output = model(x)
    (expected,) = torch.autograd.grad(output, x, torch.ones_like(output).cumsum(-1).cos())
    assert sqnr(expected, got[0]) > 22


def test_a_frozen_weight_that_is_laid_out_by_columns(quick_device):
    model = Model(lambda m, x: x @ m.w, w=torch.randn(48, 40)).to(quick_device)
    x = randn(20, 48, device=quick_device, dtype=F32)
    assert_unchanged(model.requires_grad_(False), x, lambda parameters: parameters[0].neg_())


def test_an_input_that_backward_makes_again_has_forwards_norm(quick_device):
    model = nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 40)).to(quick_device)
    x = randn(20, 48, device=quick_device, dtype=F32)
    # The norm's own backward reads its new weight, as it does eagerly.
    assert_unchanged(model, x, optimizer_step(fused=True), first=1)


@pytest.mark.parametrize(
    ("spelling", "recipe"), [("bmm", "rowwise"), ("bmm", "weight_only"), ("picked", "tensorwise")]
)
def test_experts(quick_device, spelling, recipe):
    model, x = experts(spelling, dtype=F32, device=quick_device)
    assert_unchanged(model, x, optimizer_step(fused=False), recipe=recipe)


def saved_weight_bytes(model, x, **options):
    with torch.autocast("cpu", BF16):
        saved = saved_activations(fp8(model, **options), x)
    return sum(t.nbytes for t in saved if t.numel() >= 128 * 256)


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_weight_is_saved_in_one_byte_where_backward_is_in_fp8(recipe):
    found = saved_weight_bytes(mlp(128, 256), randn(16, 128, dtype=F32), recipe=recipe)
    assert found == 128 * 256 * (2 if recipe == "weight_only" else 1)


@pytest.mark.usefixtures("no_codegen")
def test_no_weight_is_saved_that_backward_does_not_read():
    assert not saved_weight_bytes(mlp(128, 256), torch.randn(16, 128))


@pytest.mark.usefixtures("no_codegen")
def test_no_copy_outlives_a_weight_that_fsdp_has_gathered():
    compiled = fp8(lambda x, weight: F.linear(x, weight))
    model = Model(lambda m, x: compiled(x, m.w), w=torch.randn(256, 128))
    setattr(model, SHARDED, True)
    with torch.autocast("cpu", BF16):
        saved = saved_activations(model, randn(16, 128, dtype=F32))
    assert saved and max(t.numel() for t in saved) <= 16 * 128
