"""What comes back beside the weights: configs, generation settings, dtypes and trainability."""

import json

import pytest
import torch
from helpers import Model, mlp
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from test_checkpoints_ecosystem import TOKENS, from_folder, llama, logits, transformers
from test_checkpoints_saving import contents, files, loaded, quantized
from torch import nn

from fp8_compile import load_checkpoint, quantize_, save_checkpoint


def dtypes(model):
    return {name: x.dtype for name, x in model.state_dict().items()}


def trainable(model):
    return {name for name, x in model.named_parameters() if x.requires_grad}


def quantized_llama():
    model = llama()
    quantize_(model)
    return model


def test_generation_settings_come_back_over_an_earlier_save(tmp_path):
    model = quantized_llama()
    save_checkpoint(model, tmp_path)
    settings = model.generation_config
    settings.eos_token_id, settings.do_sample, settings.top_k, settings.mine = [7, 9], True, 3, "a"
    settings.compile_config = transformers.CompileConfig()
    save_checkpoint(model, tmp_path)
    theirs = transformers.GenerationConfig.from_pretrained(tmp_path)
    for found in (from_folder(tmp_path).generation_config, theirs):
        assert (found.eos_token_id, found.top_k, found.mine) == ([7, 9], 3, "a")
    assert loaded(model, tmp_path).generation_config.compile_config is settings.compile_config


def test_generation_settings_that_no_reader_takes_are_named(tmp_path):
    model = quantized_llama()
    save_checkpoint(model, tmp_path)
    before, model.generation_config.max_new_tokens = files(tmp_path), -1
    with pytest.raises(ValueError, match=r"generation_config.*max_new_tokens"):
        save_checkpoint(model, tmp_path)
    assert files(tmp_path) == before
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": -1}')
    with pytest.warns(UserWarning, match="keeps its own generation settings"):
        assert torch.equal(logits(from_folder(tmp_path)), logits(model))


def test_a_data_parallel_wrapper_changes_nothing(tmp_path):
    model = quantized_llama()
    save_checkpoint(torch.compile(nn.DataParallel(model), backend="fp8"), tmp_path / "wrapped")
    save_checkpoint(model, tmp_path / "bare")
    assert load_file(tmp_path / "wrapped" / "model.safetensors").keys() == (
        load_file(tmp_path / "bare" / "model.safetensors").keys()
    )
    assert torch.equal(logits(from_folder(tmp_path / "wrapped")), logits(model))
    save_checkpoint(nn.ModuleDict({"module": model}), tmp_path / "prefixed")
    assert torch.equal(
        logits(loaded(nn.DataParallel(llama()), tmp_path / "prefixed")), logits(model)
    )


@pytest.mark.parametrize("wrapper", ["peft", "adapter", "own"])
def test_transformers_refuses_a_wrapped_model_and_reads_its_config(tmp_path, wrapper):
    pytest.importorskip("compressed_tensors")
    peft = pytest.importorskip("peft")
    model, lora = quantized_llama(), peft.LoraConfig(r=2, target_modules=["q_proj"])
    if wrapper == "peft":
        model = peft.get_peft_model(model, lora)
    elif wrapper == "adapter":
        model.add_adapter(lora)
    else:
        llama().save_pretrained(tmp_path)
        model = Model(None, model=model)
    save_checkpoint(model, tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).hidden_size == 64
    with pytest.raises((OSError, ValueError), match="load_checkpoint"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_model_with_code_of_its_own_saves_that_too(tmp_path, monkeypatch):
    (tmp_path / "my_llama.py").write_text(
        "import transformers\nclass MyLlama(transformers.LlamaForCausalLM): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from my_llama import MyLlama

    MyLlama.register_for_auto_class("AutoModelForCausalLM")
    model = MyLlama(llama().config)
    quantize_(model)
    save_checkpoint(model, tmp_path / "saved")
    config = json.loads((tmp_path / "saved" / "config.json").read_text())
    assert config["auto_map"] == {"AutoModelForCausalLM": "my_llama.MyLlama"}
    assert (tmp_path / "saved" / "my_llama.py").exists()


def t5(folder):
    config = transformers.T5Config(d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    config.vocab_size = 96
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    return transformers.T5ForConditionalGeneration.from_pretrained(folder, dtype=torch.float16)


def without_dtypes(folder):
    """Rewrites a checkpoint as one that does not record the dtypes of its quantized weights."""
    path = folder / "model.safetensors"
    with safe_open(path, "pt") as file:
        metadata = {key: file.metadata()[key] for key in ("format", "fp8_compile")}
    save_file({k: x.clone() for k, x in load_file(path).items()}, path, metadata)


@pytest.mark.parametrize("case", ["FP8", "float wo", "unrecorded", "not meta", "theirs"])
def test_a_float16_t5_keeps_its_float32_layers(tmp_path, case):
    model, kind = t5(tmp_path), transformers.AutoModelForSeq2SeqLM
    assert set(dtypes(model).values()) == {torch.float16, torch.float32}
    if case == "theirs":
        model.save_pretrained(tmp_path)
    else:
        quantize_(model, {"exclude": "*.wo"} if case == "float wo" else None)
        save_checkpoint(model, tmp_path)
    if case == "unrecorded":
        without_dtypes(tmp_path)
    if case == "not meta":
        found = kind.from_config(transformers.AutoConfig.from_pretrained(tmp_path)).eval()
        quantize_(found)
        load_checkpoint(found, tmp_path)
    else:
        found = from_folder(tmp_path, kind)
    assert dtypes(found) == dtypes(model)
    with torch.no_grad():
        outputs = (x(TOKENS, decoder_input_ids=TOKENS).logits for x in (found, model))
        assert torch.equal(*outputs)


@pytest.mark.parametrize("name", ["model.embed_tokens", "model.layers.0.mlp", "model.norm"])
def test_any_mix_of_dtypes_comes_back(tmp_path, name):
    model = llama().bfloat16()
    model.get_submodule(name).float()
    quantize_(model, {"embedding": "int8"})
    save_checkpoint(model, tmp_path)
    assert dtypes(from_folder(tmp_path)) == dtypes(model)


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_model_that_is_built_in_another_dtype_gets_that_one(tmp_path, is_recorded):
    model = mlp(8, 32, 8, 8).bfloat16()
    model[2].float()
    quantize_(model)
    save_checkpoint(model, tmp_path)
    if not is_recorded:
        without_dtypes(tmp_path)
    assert dtypes(loaded(mlp(8, 32, 8, 8).to("meta", torch.bfloat16), tmp_path)) == dtypes(model)
    for dtype in (torch.float16, torch.float32):
        found = loaded(mlp(8, 32, 8, 8).to("meta", dtype), tmp_path)
        assert set(dtypes(found).values()) == {dtype}


def flux(layers=1):
    diffusers = pytest.importorskip("diffusers")
    return diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=layers,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(2, 2, 4),
    )


@pytest.mark.parametrize("beside_floats", [False, True])
def test_a_diffusers_model_comes_back_and_harms_no_other_file(tmp_path, beside_floats):
    model = flux().bfloat16()
    kind, floats = type(model), contents(model)
    if beside_floats:
        model.save_pretrained(tmp_path)
    before = files(tmp_path)
    quantize_(model)
    for _ in range(2):
        save_checkpoint(model, tmp_path)
    assert before.items() <= files(tmp_path).items()
    with torch.device("meta"):
        found = kind.from_config(kind.load_config(tmp_path))
    assert found.config.num_layers == 1
    assert contents(loaded(found, tmp_path)) == contents(model) and dtypes(found) == dtypes(model)
    if beside_floats:
        assert contents(kind.from_pretrained(tmp_path, torch_dtype=torch.bfloat16)) == floats
    else:
        with pytest.raises(OSError, match="no file named"):
            kind.from_pretrained(tmp_path)


def test_another_models_diffusers_folder_is_left_as_it_was(tmp_path):
    flux(layers=2).save_pretrained(tmp_path)
    before, model = files(tmp_path), flux()
    quantize_(model)
    with pytest.raises(ValueError, match=r"num_layers.*another folder"):
        save_checkpoint(model, tmp_path)
    assert files(tmp_path) == before


def test_a_float_checkpoint_makes_a_quantized_model_a_float_one_again(tmp_path):
    source, model = llama(), llama()
    source.save_pretrained(tmp_path / "float")
    quantize_(model, {"embedding": "int8"})
    save_checkpoint(model, tmp_path / "fp8")
    for each in (model, from_folder(tmp_path / "fp8")):
        load_checkpoint(each, tmp_path / "float")
        each(TOKENS, labels=TOKENS).loss.backward()
        assert all(x.grad is not None for x in each.parameters())
        assert not hasattr(each.config, "quantization_config")


@pytest.mark.parametrize("way", ["load_checkpoint", "assign"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_layer_that_the_user_froze_stays_frozen(tmp_path, way, when):
    floats, model = mlp(8, 8, 8).state_dict(), mlp(8, 8, 8)
    save_checkpoint(quantized(8, 8, 8), tmp_path)
    if when == "before":
        model[0].weight.requires_grad_(False)
    load_checkpoint(model, tmp_path)
    if when == "after":
        model[0].requires_grad_(False)
    if way == "assign":
        model.load_state_dict(floats, assign=True)
    else:
        save_file(floats, tmp_path / "model.safetensors")
        load_checkpoint(model, tmp_path)
    assert trainable(model) - {"0.bias"} == {"1.weight", "1.bias"}


@pytest.mark.filterwarnings("ignore:The model has no weight that is stored")
def test_only_adapters_stay_trainable_under_peft(tmp_path):
    peft = pytest.importorskip("peft")
    source, model = (
        peft.get_peft_model(x, peft.LoraConfig(r=2, target_modules=["q_proj"]))
        for x in (llama(), quantized_llama())
    )
    save_checkpoint(source, tmp_path)
    assert trainable(loaded(model, tmp_path)) == trainable(source)
