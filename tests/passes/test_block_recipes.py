"""The `blockwise` and `mxfp8` recipes, in training, in serving and in checkpoints."""

import copy
import math

import pytest
import torch
from helpers import (
    E4M3_DB,
    ONE_OPERAND_DB,
    Model,
    assert_close,
    block_format,
    decibels,
    explain,
    fp8,
    mlp,
    randn,
    reasons,
    results,
    sqnr,
)
from torch import nn

from fp8_compile import Matmul, Operand, load_checkpoint, quantize_, save_checkpoint
from fp8_compile.config import devices
from fp8_compile.lowerings.matmul.blockwise import swizzled
from fp8_compile.ops import linear as linear_ops

pytestmark = pytest.mark.filterwarnings("ignore:There is no MXFP8 matmul")

BOTH = pytest.mark.parametrize("recipe", ["blockwise", "mxfp8"])
E4M3 = torch.float8_e4m3fn


@BOTH
@pytest.mark.parametrize("sizes", [(256, 512, 512), (131, 200, 576), (33, 100, 33)], ids=str)
def test_training_has_the_noise_of_fp8(quick_device, recipe, sizes):
    model, x = mlp(*sizes[1:]).to(quick_device).bfloat16(), randn(*sizes[:2], device=quick_device)
    assert_close(decibels(model, fp8(model, recipe=recipe), x), within=2)


@BOTH
def test_a_weight_on_the_left(quick_device, recipe):
    model = Model(lambda m, x: (m.weight @ x.T).T, weight=torch.randn(160, 200))
    model, x = model.to(quick_device).bfloat16(), randn(144, 200, device=quick_device)
    assert_close(decibels(model, fp8(model, recipe=recipe), x))


@BOTH
@pytest.mark.parametrize("side", ["left", "right"])
def test_blocks_beside_an_operand_in_high_precision(quick_device, recipe, side):
    own = {"base": recipe, **{x: {side: None} for x in ("output", "grad_input", "grad_weight")}}
    model, x = mlp(200, 160).to(quick_device).bfloat16(), randn(150, 200, device=quick_device)
    assert_close(decibels(model, fp8(model, recipe=own), x), ONE_OPERAND_DB)


@BOTH
def test_an_outlier_spoils_only_its_own_block(quick_device, recipe):
    model, x = mlp(512, 256).to(quick_device).bfloat16(), randn(64, 512, device=quick_device)
    with torch.no_grad():
        x[:, 3], model[0].weight[:, :128] = 1e7, 0
    found = {name: decibels(model, fp8(model, recipe=name), x) for name in (recipe, "rowwise")}
    assert found[recipe]["output"] > E4M3_DB - 1.5 and found["rowwise"]["output"] < 10


@BOTH
def test_zeros_and_extremes(quick_device, recipe):
    model = mlp(256, 512, bias=False).to(quick_device).bfloat16()
    compiled, x = fp8(model, recipe=recipe), randn(64, 256, device=quick_device)
    for size in (1e-20, 1e20):
        assert_close(decibels(model, compiled, (x * size).detach().requires_grad_()))
    usual = results(compiled, x)["output"]
    for bad in (0, math.inf, math.nan):
        with torch.no_grad():
            x[5, : 1 if bad else None] = bad
        got = results(compiled, x)
        assert torch.equal(got["output"][6:], usual[6:])
        assert not got["output"][5].isfinite().any() if bad else not got["output"][5].any()
        assert got["0.weight"].isfinite().all() == (bad == 0)


def projections():
    layers = {name: nn.Linear(200, n) for name, n in zip("qkv", (256, 128, 80), strict=True)}
    return Model(lambda m, x: torch.cat([m.q(x), m.k(x), m.v(x)], 1), **layers).bfloat16()


@BOTH
@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.slow
def test_serving_gives_what_the_cpu_gives(kernel_device, recipe, is_stored):
    model = projections().to(kernel_device)
    block = (128, 128) if recipe == "blockwise" else (1, 32)
    dtype = devices.facts(torch.device(kernel_device)).e4m3
    originals = copy.deepcopy(model).cpu()
    if is_stored:
        quantize_(model, {"recipe": recipe})
    compiled = fp8(model, dynamic=is_stored, recipe=recipe)

    def expected(x):
        settings = dtype, recipe == "mxfp8", False
        left = linear_ops.quantize_blocks(x, block_format((1, block[1])), *settings)
        parts = [
            linear_ops.scaled_mm(
                *left,
                *linear_ops.quantize_blocks(m.weight, block_format(block), *settings),
                m.bias,
                x.dtype,
                False,
                block_format(block),
            )
            for m in originals.children()
        ]
        return torch.cat(parts, 1)

    with torch.no_grad():
        for tokens in (3, 140):
            x = torch.randn(tokens, 200).bfloat16()
            got = compiled(x.to(kernel_device))
            assert sqnr(expected(x), got) > 45
            assert abs(sqnr(originals(x), got) - E4M3_DB) < 2


@BOTH
def test_a_kept_copy_follows_its_weight(quick_device, recipe):
    model, x = projections().to(quick_device), randn(20, 200, device=quick_device)
    compiled = fp8(model, recipe=recipe)
    with torch.no_grad():
        compiled(x)
        model.k.weight.data.normal_()
        assert sqnr(fp8(model, recipe=recipe, cache_weights=True)(x), compiled(x)) > 50


@BOTH
def test_a_checkpoint_keeps_the_bytes_and_the_recipe(tmp_path, no_codegen, recipe):
    model, loaded = projections(), projections()
    model.v.weight.data[:, :128] = 0
    quantize_(model, {"recipe": recipe})
    save_checkpoint(model, tmp_path / "saved")
    load_checkpoint(loaded, tmp_path / "saved")
    for ours, theirs in zip(model.children(), loaded.children(), strict=True):
        assert torch.equal(ours.weight.scale, theirs.weight.scale)
        assert torch.equal(ours.weight.dequantize(), theirs.weight.dequantize())
    report = explain(loaded, randn(20, 200))
    assert {(str(op.recipe), op.reason) for op in report.ops} == {(recipe, None)}


def test_without_its_instructions_mxfp8_runs_only_under_force(pretend_to_be):
    model, x = mlp(1024, 1024).bfloat16(), randn(1024, 1024)
    pretend_to_be("sm90")
    with pytest.warns(UserWarning, match="no MXFP8 matmul for sm90, so its linears stay"):
        assert "no MXFP8 matmul" in reasons(explain(model, x, recipe="mxfp8"))["0"]


@pytest.mark.parametrize(
    "sides", [("rowwise", (1, 128)), ((128, 128), (1, 128)), ((1, 128), (1, 32))]
)
def test_blocks_that_do_not_go_together_are_refused(sides):
    left, right = (Operand(granularity=side, power_of_two=True) for side in sides)
    with pytest.raises(ValueError, match="no kernel for a left granularity"):
        Matmul(left=left, right=right)


@pytest.mark.parametrize("fp8_dtype", [E4M3, torch.float8_e5m2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_mxfp8_has_torchaos_bits(dtype, fp8_dtype):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    every = every.where(every.isfinite(), 0).view(256, 256)
    spread = torch.randn(256, 256) * torch.logspace(-40, 36, 256)[:, None]
    spread[7, 7] = math.nan
    # Each finite bfloat16 is in the first, and every fourth is some block's amax in the second.
    peaks = every.view(-1, 1)[::4] * torch.linspace(1, -1, 32)
    for x in (every, peaks, spread, spread.T.contiguous()):
        x = x.to(dtype)
        scale, data = mx.to_mx(x, fp8_dtype, 32, mx.ScaleCalculationMode.RCEIL)
        ours = linear_ops.quantize_blocks(x, block_format((1, 32)), fp8_dtype, True, False)
        assert torch.equal(ours[1], scale.view(torch.uint8).view(ours[1].shape))
        is_number = (ours[1] != 255).repeat_interleave(32, 1)
        assert torch.equal(ours[0].view(torch.uint8)[is_number], data.view(torch.uint8)[is_number])


@pytest.mark.parametrize("shape", [(128, 4), (300, 9), (1, 1)])
def test_swizzled_scales_are_torchaos(shape):
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    scale = torch.randint(256, shape, dtype=torch.uint8)
    assert torch.equal(swizzled(scale), utils.to_blocked(scale))


@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8"])
def test_kept_projections_that_leave_the_graph_find_their_scales(quick_device, recipe):
    layers = {"a": nn.Linear(256, 128), "b": nn.Linear(256, 256)}
    model = Model(lambda m, x: (m.a(x), m.b(x)), **layers).to(quick_device).bfloat16()
    x = randn(200, 256, device=quick_device)
    with torch.no_grad():
        model.b.weight.mul_(8)
        for exact, got in zip(model(x), fp8(model, recipe=recipe)(x), strict=True):
            assert sqnr(exact, got) > 27
