"""What each library does without our patch. When one of these fails, its patch can be deleted."""

import gc

import pytest
import torch
from helpers import mlp
from tiny_models import stored, tiny

from fp8_compile import from_pretrained, quantize_


def quantized(name):
    model = mlp(16, 16).bfloat16() if name == "mlp" else tiny(name)[0]
    quantize_(model)
    return model


def unpatch(monkeypatch, module, path):
    owner, (*parents, name) = pytest.importorskip(module), path.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    monkeypatch.setattr(owner, name, getattr(owner, name).__wrapped__)
    return getattr(owner, name)


@pytest.mark.parametrize("name", ["llama", "dit"])
def test_save_pretrained_writes_the_config_before_it_fails(tmp_path, name):
    model = quantized(name)
    with pytest.raises(RuntimeError):
        type(model).save_pretrained.__wrapped__(model, tmp_path)
    assert "config.json" in [path.name for path in tmp_path.iterdir()]


@pytest.mark.parametrize("name", ["llama", "dit"])
def test_the_footprint_counts_a_quantized_weight_as_float(name):
    model = quantized(name)
    footprint = type(model).get_memory_footprint.__wrapped__(model)
    assert footprint == tiny(name)[0].get_memory_footprint()


def test_a_checkpoints_own_quantizer_wins_over_a_given_one(tmp_path, monkeypatch):
    pytest.importorskip("compressed_tensors")
    model = quantized("llama")
    model.save_pretrained(tmp_path)
    from_pretrained(type(model), tmp_path)
    unpatch(monkeypatch, "transformers.modeling_utils", "get_hf_quantizer")
    with pytest.raises(ValueError, match="CompressedTensorsConfig"):
        from_pretrained(type(model), tmp_path)


def test_diffusers_refuses_a_method_that_it_does_not_list(tmp_path, monkeypatch):
    model = quantized("dit")
    model.save_pretrained(tmp_path)
    auto = pytest.importorskip("diffusers.quantizers.auto")
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "fp8_compile")
    with pytest.raises(ValueError, match="fp8_compile"):
        type(model).from_pretrained(tmp_path)


def test_trainer_takes_a_model_whose_weights_cannot_be_trained():
    pytest.importorskip("transformers.trainer_utils").validate_quantization_for_training(
        model := quantized("llama")
    )
    assert not any(weight.requires_grad for weight in stored(model).values())


def test_peft_trains_a_quantized_copy_of_a_module_to_save(monkeypatch):
    unpatch(monkeypatch, "peft.utils.other", "ModulesToSaveWrapper.update")
    wrap = pytest.importorskip("peft.utils.other").ModulesToSaveWrapper
    assert stored(wrap(quantized("mlp")[0], "default").modules_to_save)


def test_accelerate_cannot_write_a_quantized_weight_to_disk(tmp_path, monkeypatch):
    write = unpatch(monkeypatch, "accelerate.utils.offload", "offload_weight")
    with pytest.raises(RuntimeError, match="no float storage"):
        write(quantized("mlp")[0].weight, "weight", tmp_path)


@pytest.mark.parametrize("head", [False, True, "plain"])
@pytest.mark.parametrize("is_patched", [True, False])
def test_accelerate_keeps_a_freed_tied_weights_address(tmp_path, monkeypatch, is_patched, head):
    accelerate = pytest.importorskip("accelerate")
    if not is_patched:
        unpatch(monkeypatch, "accelerate.big_modeling", "attach_align_device_hook_on_blocks")
    model = tiny("gpt2")[0]
    quantize_(model, {"quantize_head": head})
    address, places = model.lm_head.weight.data_ptr(), {"transformer": "disk", "lm_head": "disk"}
    accelerate.dispatch_model(model, places, "cpu", offload_dir=tmp_path, force_hooks=True)
    gc.collect()
    assert (address in model.lm_head._hf_hook.tied_params_map) != is_patched


def test_diffusers_cannot_write_a_quantized_weight_to_disk(tmp_path, monkeypatch):
    unpatch(monkeypatch, "diffusers.hooks.group_offloading", "ModuleGroup.__init__")
    settings = {"offload_type": "leaf_level", "offload_to_disk_path": str(tmp_path)}
    with pytest.raises((RuntimeError, ValueError), match=r"no float storage|wrapper subclass"):
        quantized("flux").enable_group_offload(torch.device("cpu"), **settings)


def test_diffusers_casts_a_quantized_weight_to_bare_fp8(monkeypatch):
    unpatch(monkeypatch, "diffusers.hooks.layerwise_casting", "apply_layerwise_casting_hook")
    with pytest.raises(RuntimeError):
        quantized("flux").enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
