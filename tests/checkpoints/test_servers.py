"""What vLLM and SGLang need of a folder, and the warnings where they would not get it."""

import json

import pytest
import torch
from helpers import sqnr
from safetensors.torch import load_file
from test_checkpoints_ecosystem import from_folder, from_pretrained, llama, logits
from tiny_models import stored, stored_bytes, tiny

from fp8_compile import quantize_

pytestmark = pytest.mark.filterwarnings("error:vLLM", "error:compressed-tensors")


def saved(folder, name, options, **changes):
    model, _ = tiny(name, **changes)
    quantize_(model, options)
    model.save_pretrained(folder)
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"exclude": "*.k_proj"}, "q_proj' and .*k_proj' as one layer"),
        ("llama", {"overrides": {"*.up_proj": "tensorwise"}}, "gate_proj' and .*up_proj' as one"),
        ("llama", {"recipe": "blockwise"}, "64 rows are no whole number of blocks"),
        ("mixtral", {"recipe": "weight_only"}, "no weight-only FP8 experts"),
        ("gpt-oss", {}, "no FP8 layout for a stack"),
    ],
)
def test_what_a_server_would_misread_is_named_before_the_folder_changes(
    tmp_path, name, options, message
):
    with pytest.raises(UserWarning, match=message):
        saved(tmp_path, name, options)
    assert not list(tmp_path.iterdir())


def test_float_experts_and_routers_are_ignored_by_the_names_that_each_reader_looks_for(tmp_path):
    ignored = saved(tmp_path / "separate", "mixtral", {"exclude": "*.experts"})["ignore"]
    names = ("block_sparse_moe.experts.0.w1", "block_sparse_moe.gate", "mlp.gate")
    assert {f"model.layers.0.{name}" for name in names} <= set(ignored)
    ignored = saved(tmp_path / "stacked", "gpt-oss", {"exclude": "*.experts"})["ignore"]
    assert r"re:model\.layers\.0\.mlp\.experts\..*" in ignored


def test_a_quantized_head_is_a_target_by_name(tmp_path):
    config = saved(tmp_path, "llama", {"quantize_head": "plain"})
    assert config["config_groups"]["group_0"]["targets"] == ["Linear", "lm_head"]


@pytest.mark.parametrize("preset", ["MXFP8", "MXFP8A16"])
def test_mxfp8_goes_both_ways(tmp_path, preset):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    model = llama().bfloat16()
    weight_only = {
        "base": "mxfp8",
        "output": {"left": None},
        "grad_input": None,
        "grad_weight": None,
    }
    quantize_(model, {"recipe": "mxfp8" if preset == "MXFP8" else weight_only})
    model.save_pretrained(tmp_path)
    assert (
        load_file(tmp_path / "model.safetensors")["model.layers.0.mlp.up_proj.weight_scale"].dtype
        == torch.uint8
    )
    theirs = from_pretrained(tmp_path)
    ours = theirs.config.quantization_config.quantization_config.config_groups["group_0"]
    expected = quantization.preset_name_to_scheme(preset, ["Linear"])
    for side in ("weights", "input_activations"):
        fields = ("strategy", "group_size", "scale_dtype", "dynamic", "type")
        pair = getattr(ours, side), getattr(expected, side)
        assert len({tuple(getattr(x, name, None) for name in fields) for x in pair}) == 1
    theirs.save_pretrained(tmp_path / "theirs")
    assert stored_bytes(from_folder(tmp_path / "theirs")) == stored_bytes(model)
    assert sqnr(logits(model), logits(theirs)) > 20
    for name, weight in stored(model).items():
        assert torch.equal(weight.dequantize(), theirs.get_parameter(name))


def test_a_group_for_attention_is_skipped_with_a_warning(tmp_path):
    saved(tmp_path, "llama", {})
    expected, config = from_folder(tmp_path), json.loads((tmp_path / "config.json").read_text())
    group = {"targets": ["LlamaAttention"], "weights": None, "input_activations": {"num_bits": 8}}
    config["quantization_config"]["config_groups"]["attention"] = group
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.warns(UserWarning, match="'attention'.*not applied"):
        assert stored_bytes(from_folder(tmp_path)) == stored_bytes(expected)
