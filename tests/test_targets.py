"""Each kernel compiles for each card, and fits it."""

import re

import pytest
import torch
from helpers import Model, fp8, randn, results
from torch import nn

from fp8_compile import devices, quantize_

pytest.importorskip("triton")
from simulator import simulate

FEW = "fp8_few_token_mm"
MATRIX_INSTRUCTION = {
    "sm90": ("ptx", r"wgmma\.mma_async\S*\.f32\.e[45]m[32]\.e4m3"),
    "gfx942": ("amdgcn", r"v_mfma_f32_\w+_(fp8_fp8|fp8_bf8|bf8_fp8)"),
}


@pytest.mark.parametrize("card", MATRIX_INSTRUCTION)
@pytest.mark.parametrize("recipe", ["tensorwise", "weight_only"])
def test_the_serving_kernels_compile_for_the_card(card, recipe):
    tiles = devices.DEVICES[card].tiles(recipe == "weight_only")
    layers = {name: nn.Linear(4096, 64) for name in "qkv"}
    model = Model(lambda m, x: (m.q(x), m.k(x), m.v(x)), **layers).bfloat16()
    with simulate(card, run=False) as gpu, torch.no_grad():
        # Projections that are stored apart take the kernel's longest path.
        quantize_(model, {"recipe": recipe})
        compiled = fp8(model, dynamic=True)
        for tokens in (*(tile.m for tile in tiles), 1000):
            compiled(randn(tokens, 4096))
    assert gpu.names().count(FEW) == len(tiles)
    assert ("vendor" if recipe == "tensorwise" else "fp8_dequantize") in gpu.names()
    for kernel in {(k.name, str(k.constants)): k for k in gpu.kernels()}.values():
        assert kernel.compile().metadata.shared <= devices.DEVICES[card].shared_memory


@pytest.mark.parametrize("card", MATRIX_INSTRUCTION)
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_every_kernel_compiles_for_the_card(card, recipe):
    model = nn.Sequential(nn.RMSNorm(16384), nn.Linear(16384, 4096)).bfloat16()
    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON", "recipe": recipe}
    with simulate(card, run=False) as gpu:
        results(fp8(model, dynamic=True, **options), randn(24, 16384))
    assert {"fp8_cast", "template"} <= set(gpu.names())
    assert recipe == "tensorwise" or {"fp8_amax", "fp8_quantize_rows"} <= set(gpu.names())
    assert_kernels_fit(gpu)


@pytest.mark.parametrize("card", MATRIX_INSTRUCTION)
@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize(("terms", "dtype"), [(64, torch.float32), (1024, torch.float64)])
def test_the_template_fits_the_card_with_any_epilogue(card, fast_accum, terms, dtype):
    def forward(m, x, residual):
        y = m.layer(x).to(dtype) + residual
        return y, y * 2, y > 0

    recipe = {"base": "rowwise", "output": {"fast_accum": fast_accum}}
    model = Model(forward, layer=nn.Linear(terms, 512))
    with simulate(card, run=False) as gpu, torch.no_grad():
        fp8(model, recipe=recipe)(torch.ones(1024, terms), torch.ones(1024, 512, dtype=dtype))
    assert "template" in gpu.names()
    assert_kernels_fit(gpu)


def assert_kernels_fit(gpu):
    card = gpu.name
    language, instruction = MATRIX_INSTRUCTION[card]
    for kernel in gpu.kernels():
        compiled = kernel.compile()
        assert compiled.metadata.shared <= devices.DEVICES[card].shared_memory
        assert kernel.name != "template" or re.search(instruction, compiled.asm[language])
