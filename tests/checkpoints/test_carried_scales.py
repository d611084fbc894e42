"""Quantized weights in the conversions of transformers that no small model has."""

from types import SimpleNamespace

import pytest
import torch
from helpers import mlp

from fp8_compile.checkpoints.key_mapping import Conversion
from fp8_compile.config.recipes import RECIPES
from fp8_compile.config.weight_format import Scheme
from fp8_compile.stored.quantized_weight import QuantizedWeight


def test_a_weight_that_is_fused_and_permuted_keeps_its_bytes():
    core = pytest.importorskip("transformers.core_model_loading")
    model = mlp(16, 16, bias=False)
    model.config = SimpleNamespace(num_attention_heads=2)
    ops = [core.Chunk(dim=0), core.PermuteForRope(permute_layer_names=["q", "k"])]
    conversion = Conversion(model, core.WeightConverter("qk", ["q", "k"], ops), "q", {"qk": "qk"})
    weight = QuantizedWeight.of(torch.randn(32, 24), Scheme(recipe=RECIPES["rowwise"]))
    expected = conversion.run(lambda _: weight.dequantize())
    for name, part in conversion.run(lambda _: weight).items():
        assert isinstance(part, QuantizedWeight) and torch.equal(part.dequantize(), expected[name])
    blocks = QuantizedWeight.of(torch.randn(288, 24), Scheme(recipe=RECIPES["blockwise"]))
    with pytest.warns(UserWarning, match="'q' is now in high precision"):
        found = conversion.run(lambda _: blocks)["k"]
    assert torch.equal(found, conversion.run(lambda _: blocks.dequantize())["k"])
