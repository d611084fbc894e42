"""Both directions against transformers and compressed-tensors."""

import copy

import pytest
import torch
from helpers import sqnr
from safetensors.torch import load_file

from fp8_compile import load_checkpoint, quantize_, save_checkpoint
from fp8_compile.checkpoints import saving
from fp8_compile.stored.quantized_weight import QuantizedWeight

transformers = pytest.importorskip("transformers")

TOKENS = torch.arange(24).view(2, 12)


def llama(**changes):
    sizes = {"hidden_size": 64, "intermediate_size": 160, "vocab_size": 96}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes | changes)
    return transformers.LlamaForCausalLM(config).eval()


def gpt2():
    config = transformers.GPT2Config(n_embd=24, n_layer=1, n_head=2, vocab_size=96, n_positions=16)
    return transformers.GPT2LMHeadModel(config).eval()


def from_folder(folder, kind=transformers.AutoModelForCausalLM):
    with torch.device("meta"):
        model = kind.from_config(transformers.AutoConfig.from_pretrained(folder))
    load_checkpoint(model, folder)
    return model.eval()


def from_pretrained(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(info.values()), info
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS)[0]


def stored(model):
    return {name: x for name, x in model.named_parameters() if isinstance(x, QuantizedWeight)}


def write_with_compressed_tensors(model, preset, folder):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor, quantization

    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            spread = 1 + torch.rand(module.weight_scale.shape)
            module.weight_scale.data.copy_(module.weight.detach().abs().max() / 448 * spread)
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(8 / 448)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="40KB")
    compressor.update_config(folder)


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_their_checkpoint_loads_here_and_goes_back(tmp_path, preset):
    model = llama(hidden_size=128, intermediate_size=256, tie_word_embeddings=True).bfloat16()
    write_with_compressed_tensors(model, preset, tmp_path / "theirs")
    ours, theirs = from_folder(tmp_path / "theirs"), from_pretrained(tmp_path / "theirs")
    # Theirs rounds the inputs too, and decompresses its weights at the first call.
    assert sqnr(logits(theirs), logits(ours)) > 20
    assert len(stored(ours)) == 7 and ours.lm_head.weight is ours.model.embed_tokens.weight
    for name, weight in stored(ours).items():
        assert torch.equal(weight.dequantize(), theirs.get_parameter(name))
    save_checkpoint(ours, tmp_path / "ours")
    assert torch.equal(logits(from_pretrained(tmp_path / "ours")), logits(theirs))


@pytest.mark.parametrize(
    ("options", "tied", "decibels"),
    [
        ({"recipe": "weight_only", "quantize_head": "plain"}, False, 100),
        ({"recipe": "weight_only", "quantize_head": "plain"}, True, 100),
        ({"recipe": "rowwise"}, True, 20),
        ({"recipe": "tensorwise", "exclude": "*.o_proj"}, False, 20),
        ({"overrides": {"*.mlp.*": "weight_only", "*.o_proj": "tensorwise"}}, False, 20),
    ],
)
def test_transformers_reads_our_checkpoint(tmp_path, monkeypatch, options, tied, decibels):
    pytest.importorskip("compressed_tensors")
    monkeypatch.setattr(saving, "SHARD_BYTES", 10**6 if tied else 30_000)
    model = llama(tie_word_embeddings=tied, intermediate_size=100)
    quantize_(model, options)
    save_checkpoint(model, tmp_path)
    theirs = from_pretrained(tmp_path)
    assert sqnr(logits(model), logits(theirs)) > decibels
    for name, weight in stored(model).items():
        assert torch.equal(weight.dequantize(), theirs.get_parameter(name))
    assert torch.equal(logits(from_folder(tmp_path)), logits(model))


def test_transformers_refuses_a_tied_table_that_is_stored_once(tmp_path):
    model = gpt2()
    quantize_(model, {"quantize_head": "plain", "embedding": {"*.wte": "fp8"}})
    save_checkpoint(model, tmp_path)
    assert torch.equal(logits(from_folder(tmp_path)), logits(model))
    with pytest.raises(RuntimeError, match="mismatch"):
        from_pretrained(tmp_path)


def test_gpt2_is_right_for_both_readers_with_or_without_its_head(tmp_path):
    model = gpt2()
    quantize_(model, {"quantize_head": "plain"})
    save_checkpoint(model, tmp_path / "whole")
    save_checkpoint(model.transformer, tmp_path / "base")
    assert sqnr(logits(model), logits(from_pretrained(tmp_path / "whole"))) > 100
    for folder in (tmp_path / "whole", tmp_path / "base"):
        whole, base = from_folder(folder), from_folder(folder, transformers.AutoModel)
        assert stored(whole).keys() == stored(model).keys()
        assert torch.equal(logits(whole), logits(model))
        assert torch.equal(logits(base), logits(model.transformer))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_meta_model_gets_its_buffers_back(tmp_path, family):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 96, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    quantize_(model)
    save_checkpoint(model, tmp_path)
    random = torch.get_rng_state()
    ours = from_folder(tmp_path)
    assert torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(model.named_buffers()))
    assert torch.equal(logits(ours), logits(model))


def test_keys_are_renamed_as_transformers_does(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 96}
    config = transformers.GPTNeoXConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = transformers.GPTNeoXForCausalLM(config).eval()
    model.save_pretrained(tmp_path)
    assert "embed_out.weight" in load_file(tmp_path / "model.safetensors")
    assert torch.equal(logits(from_folder(tmp_path)), logits(model))


def test_separate_experts_are_stacked(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 96, "num_local_experts": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads)).eval()
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(from_folder(tmp_path)), logits(model))
    quantize_(model)
    save_checkpoint(model, tmp_path)
    assert torch.equal(logits(from_folder(tmp_path)), logits(model))


def test_the_tie_that_init_empty_weights_breaks_is_mended(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = llama(tie_word_embeddings=True)
    quantize_(model)
    save_checkpoint(model, tmp_path)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
    with accelerate.init_empty_weights():
        empty = llama(tie_word_embeddings=True)
    load_checkpoint(empty, tmp_path)
    assert empty.lm_head.weight is empty.model.embed_tokens.weight
    assert torch.equal(logits(empty), logits(model))


def test_buffers_that_to_empty_left_unset_are_rebuilt(tmp_path):
    model, other = llama(), llama().to_empty(device="cpu")
    model.save_pretrained(tmp_path)
    for buffer in other.buffers():
        buffer.fill_(7)
    with pytest.warns(UserWarning, match=r"rotary_emb\.inv_freq.*to_empty"):
        load_checkpoint(other, tmp_path)
    assert torch.equal(logits(other), logits(model))


@pytest.mark.filterwarnings("error:The buffers")
def test_frequencies_that_the_model_has_rewritten_stay(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = llama(rope_parameters=rope, max_position_embeddings=4)
    expected = logits(model)
    model.save_pretrained(tmp_path)
    load_checkpoint(model, tmp_path)
    assert torch.equal(logits(model), expected)


def test_a_model_with_adapters_comes_back(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model, other = llama(), llama()
    quantize_(model)
    model, other = (peft.get_peft_model(x, copy.copy(config)) for x in (model, other))
    save_checkpoint(model, tmp_path)
    load_checkpoint(other, tmp_path)
    assert len(stored(other)) == 7 and torch.equal(logits(other), logits(model))
