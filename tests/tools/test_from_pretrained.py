"""`from_pretrained` and `save_pretrained`, against `quantize_` and the libraries' own readers."""

import copy
import json
import pickle
from unittest import mock

import pytest
import torch
from helpers import explain, sqnr
from safetensors.torch import load_file, save_file
from tiny_models import EXPERT_MODELS, output, stored, stored_bytes, tiny

import fp8_compile
from fp8_compile import from_pretrained, load_checkpoint, quantize_
from fp8_compile.config.recipes import RECIPES

transformers = pytest.importorskip("transformers")
Auto = transformers.AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore:vLLM and SGLang", "ignore:compressed-tensors has")

FILE, DIFFUSERS_FILE = "model.safetensors", "diffusion_pytorch_model.safetensors"
E4M3 = torch.float8_e4m3fn


def floats_in(folder, name, **changes):
    """A model as its library loads it from `folder`, where it has just been saved."""
    model, inputs = tiny(name, **changes)
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, dtype=torch.bfloat16), inputs


def assert_same(found, expected, inputs):
    assert stored(expected) and stored_bytes(found) == stored_bytes(expected)
    assert not any(x.requires_grad for x in stored(found).values())
    assert torch.equal(output(found, inputs), output(expected, inputs))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "name", ["llama", "gpt2", "bert", "t5", "vit", "whisper", "dit", "flux", *EXPERT_MODELS]
)
def test_a_model_is_quantized_as_it_is_read_and_comes_back_after_a_save(tmp_path, name):
    expected, inputs = floats_in(tmp_path / "float", name)
    kind = type(expected)
    quantize_(expected)
    model = from_pretrained(kind, tmp_path / "float", dtype=torch.bfloat16)
    assert_same(model, expected, inputs)
    model.save_pretrained(tmp_path / "fp8", max_shard_size="60KB")
    again, info = from_pretrained(
        kind, tmp_path / "fp8", dtype=torch.bfloat16, output_loading_info=True
    )
    assert not any(info.values()), info
    assert_same(again, expected, inputs)
    other = kind.from_pretrained(tmp_path / "float", dtype=torch.bfloat16)
    load_checkpoint(other, tmp_path / "fp8")
    assert_same(other, expected, inputs)
    assert stored_bytes(copy.deepcopy(again)) == stored_bytes(expected)


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe", "llama4", "gpt-oss", "vit"])
def test_the_folder_has_the_original_keys_and_transformers_reads_it(tmp_path, name):
    pytest.importorskip("compressed_tensors")
    model, inputs = floats_in(tmp_path / "float", name)
    quantize_(model)
    model.save_pretrained(tmp_path / "fp8")
    original, ours = (set(load_file(tmp_path / x / FILE)) for x in ("float", "fp8"))
    if name == "llama4":
        assert "model.layers.0.feed_forward.experts.3.up_proj.weight_scale" in ours
    else:
        assert {key for key in ours if not key.endswith("_scale")} == original
    theirs, info = type(model).from_pretrained(tmp_path / "fp8", output_loading_info=True)
    # transformers 5.17 leaves the scales of renamed keys in float32, and then fails on them.
    for name, weight in theirs.named_parameters():
        weight.data = weight.data.bfloat16() if name.endswith("_scale") else weight.data
    assert not any(info.values()), info
    assert sqnr(output(model, inputs), output(theirs, inputs)) > 18


@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise", "mxfp8", "weight_only"])
@pytest.mark.parametrize("name", ["mixtral", "llama4", "jetmoe"])
def test_experts_come_back_under_every_recipe_with_ragged_blocks(tmp_path, name, recipe):
    model, _ = tiny(name, intermediate_size=136)
    quantize_(model, {"recipe": recipe})
    model.save_pretrained(tmp_path)
    assert stored_bytes(from_pretrained(Auto, tmp_path)) == stored_bytes(model)


def publish(folder, side, static=False):
    """Rewrite a float folder as model makers publish theirs, and return the values it means."""
    tensors, values = load_file(folder / FILE), {}
    for key, weight in list(tensors.items()):
        values[key] = weight.clone()
        if weight.dim() == 2 and "layers" in key and not key.endswith(".gate.weight"):
            (rows, columns), each = weight.shape, side or max(weight.shape)
            scale = (
                (1 + torch.rand(-(-rows // each), -(-columns // each))) * weight.abs().max() / 448
            )
            spread = scale.kron(torch.ones(each, each))[:rows, :columns]
            tensors[key] = (weight / spread).to(E4M3)
            tensors[f"{key}_scale_inv" if side else f"{key}_scale"] = scale if side else scale[0, 0]
            values[key] = (tensors[key].float() * spread).bfloat16()
            if static:
                tensors[key.replace(".weight", ".input_scale")] = torch.tensor(0.01)
    save_file(tensors, folder / FILE, {"format": "pt"})
    layout = {"quant_method": "fp8", "activation_scheme": "static" if static else "dynamic"}
    edit_config(folder, quantization_config=layout | {"weight_block_size": side and [side, side]})
    return values


@pytest.mark.parametrize(
    ("name", "side"), [("mixtral", 128), ("qwen3-moe", 128), ("mixtral", None)]
)
def test_a_published_mixture_of_experts_keeps_its_bytes_and_runs_in_fp8(
    tmp_path, name, side, no_codegen
):
    sizes = {"hidden_size": 144, "intermediate_size": 136, "num_local_experts": 12}
    floats, inputs = floats_in(tmp_path, name, **sizes)
    floats.save_pretrained(tmp_path / "values")
    save_file(publish(tmp_path, side, static=not side), tmp_path / "values" / FILE)
    expected = Auto.from_pretrained(tmp_path / "values")
    if side:
        model = from_pretrained(Auto, tmp_path)
    else:
        with pytest.warns(UserWarning, match="static input scales are not applied"):
            model = from_pretrained(Auto, tmp_path)
    assert len(stored(model)) == 6
    for key, weight in stored(model).items():
        assert torch.equal(weight.dequantize(), expected.get_parameter(key))
    with torch.no_grad():
        report = fp8_compile.explain(model, kwargs=inputs)
    recipes = [op.recipe for op in report.ops if op.fqn.endswith("experts")]
    assert recipes == [RECIPES["blockwise" if side else "tensorwise"]] * 2
    if side:
        model.save_pretrained(tmp_path / "again")
        theirs, ours = load_file(tmp_path / FILE), load_file(tmp_path / "again" / FILE)
        for key, tensor in theirs.items():
            assert torch.equal(tensor.float(), ours[key.removesuffix("_inv")].float())


@pytest.mark.parametrize("lost", ["3.w1.weight", "3.w1.weight_scale_inv", "3."])
def test_a_lost_part_of_an_expert_is_an_error(tmp_path, lost):
    model, _ = floats_in(tmp_path, "mixtral")
    publish(tmp_path, 128)
    tensors = load_file(tmp_path / FILE)
    is_lost = (
        (lambda key: "experts.3." in key) if lost == "3." else (lambda key: key.endswith(lost))
    )
    save_file({k: x.clone() for k, x in tensors.items() if not is_lost(k)}, tmp_path / FILE)
    with pytest.raises((ValueError, RuntimeError)):
        from_pretrained(Auto, tmp_path)
    with pytest.raises(ValueError, match="experts"):
        load_checkpoint(model, tmp_path)


def test_the_librarys_own_arguments_and_settings_apply(tmp_path):
    model, inputs = tiny("t5", torch.float32)
    model.generation_config.eos_token_id = [7, 9]
    model.save_pretrained(tmp_path / "inner", variant="mine")
    arguments = {
        "dtype": torch.float16,
        "subfolder": "inner",
        "variant": "mine",
        "device_map": "cpu",
    }
    options = {"exclude": "encoder", "quantize_head": "plain", "embedding": {"shared": "fp8"}}
    found = from_pretrained(type(model), tmp_path, options, **arguments)
    expected = type(model).from_pretrained(tmp_path, **arguments)
    quantize_(expected, options)
    assert_same(found, expected, inputs)
    assert found.decoder.block[0].layer[2].DenseReluDense.wo.weight.dtype == torch.float32
    assert found.generation_config.eos_token_id == [7, 9]
    assert found.lm_head.weight is found.shared.weight


def test_another_head_a_pickle_and_an_adapters_folder(tmp_path):
    peft = pytest.importorskip("peft")
    model, inputs = floats_in(tmp_path / "base", "llama")
    classifier = transformers.AutoModelForSequenceClassification
    assert len(stored(from_pretrained(classifier, tmp_path / "base", {"exclude": "score"}))) == 14
    (tmp_path / "base" / FILE).unlink()
    torch.save(model.state_dict(), tmp_path / "base" / "pytorch_model.bin")
    quantize_(model)
    assert_same(from_pretrained(Auto, tmp_path / "base"), model, inputs)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    found = from_pretrained(Auto, tmp_path / "adapter")
    assert len(stored(found)) == 14 and sqnr(output(model, inputs), output(found, inputs)) > 35


@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_wrong_shape_is_an_error_unless_it_is_ignored(tmp_path, is_fp8):
    model, _ = floats_in(tmp_path, "llama")
    if is_fp8:
        quantize_(model)
        model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        from_pretrained(Auto, tmp_path, intermediate_size=96)
    found = from_pretrained(Auto, tmp_path, intermediate_size=96, ignore_mismatched_sizes=True)
    assert found.model.layers[0].mlp.up_proj.weight.shape == (96, 64)


def test_an_fp8_checkpoints_float_layers_stay_unless_options_are_given(tmp_path, no_codegen):
    model, inputs = floats_in(tmp_path, "llama")
    quantize_(model, {"recipe": "tensorwise", "exclude": "*.mlp"})
    model.save_pretrained(tmp_path)
    found = from_pretrained(Auto, tmp_path)
    assert_same(found, model, inputs)
    assert not any(
        op.rewritten for op in explain(found.model.layers[0].mlp, torch.ones(2, 64).bfloat16()).ops
    )
    assert len(stored(from_pretrained(Auto, tmp_path, {"recipe": "tensorwise"}))) == 14
    with pytest.raises(ValueError, match="conflicts"):
        from_pretrained(Auto, tmp_path, {"recipe": "rowwise"})
    fp8_compile.dequantize_(found)
    found.save_pretrained(tmp_path)
    assert torch.equal(output(Auto.from_pretrained(tmp_path), inputs), output(model, inputs))


@pytest.mark.filterwarnings("error:quantize_ changed nothing")
@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_device_map_with_a_disk(tmp_path, is_fp8):
    model, inputs = floats_in(tmp_path, "mixtral")
    quantize_(model)
    if is_fp8:
        model.save_pretrained(tmp_path)
    places = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    arguments = {
        "device_map": places | {"model.layers": "disk"},
        "offload_folder": tmp_path / "disk",
    }
    found = from_pretrained(Auto, tmp_path, **arguments)
    for _ in range(2):
        assert torch.equal(output(found, inputs), output(model, inputs))


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2])
def test_a_diffusers_file_of_bare_fp8(tmp_path, is_scaled, dtype):
    expected, inputs = floats_in(tmp_path, "dit")
    tensors, values = {"scaled_fp8": torch.zeros(0, dtype=dtype)} if is_scaled else {}, {}
    for key, x in expected.state_dict().items():
        scale = (
            x.float().abs().max() / 400
            if is_scaled and x.dim() == 2 and key.endswith("weight")
            else None
        )
        tensors[key] = (x if scale is None else x / scale).to(dtype)
        values[key] = tensors[key].float() * (1 if scale is None else scale)
        if scale is not None:
            tensors[key.removesuffix("weight") + "scale_weight"] = scale
    save_file(tensors, tmp_path / DIFFUSERS_FILE)
    other = copy.deepcopy(expected)
    expected.load_state_dict(values)
    load_checkpoint(other, tmp_path)
    for model in (from_pretrained(type(expected), tmp_path, dtype=torch.bfloat16), other):
        assert len(stored(model)) == sum(type(x) is torch.nn.Linear for x in model.modules())
        assert torch.equal(output(model, inputs), output(expected, inputs))
    if is_scaled:
        del tensors["proj_out_1.scale_weight"]
        save_file(tensors, tmp_path / DIFFUSERS_FILE)
        with pytest.raises(ValueError, match=r"lacks 'proj_out_1\.scale_weight'"):
            from_pretrained(type(expected), tmp_path)


def test_a_pipeline_is_saved_and_loaded_by_diffusers_itself(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model, inputs = floats_in(tmp_path / "unet", "dit")
    quantize_(model, {"overrides": {"proj_out_1": "tensorwise"}})
    diffusers.DDPMPipeline(unet=model, scheduler=diffusers.DDPMScheduler()).save_pretrained(
        tmp_path
    )
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path, dtype=torch.bfloat16)
    part = from_pretrained(diffusers.AutoModel, tmp_path, subfolder="unet", dtype=torch.bfloat16)
    for found in (pipeline.unet, pickle.loads(pickle.dumps(part))):
        assert_same(found, model, inputs)
    fp8_compile.dequantize_(part)
    part.save_pretrained(tmp_path / "unet")
    assert "quantization_config" not in (tmp_path / "unet" / "config.json").read_text()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: from_pretrained(torch.nn.Linear, d), "load_checkpoint"),
        (lambda d: from_pretrained(d, Auto), "model class"),
        (lambda d: from_pretrained(Auto, ""), "empty"),
        (lambda d: from_pretrained(Auto, d, {"recipe": "row"}), "rowwise"),
        (lambda d: from_pretrained(Auto, d, tp_plan="auto"), "device_map"),
        (lambda d: from_pretrained(Auto, d).save_pretrained(d, variant="fp8"), "variant"),
        (
            lambda d: (
                edit_config(d, quantization_config={"quant_method": "gptq"})
                or from_pretrained(Auto, d)
            ),
            "gptq",
        ),
    ],
)
def test_bad_input_names_its_cause(tmp_path, call, message):
    tiny("mixtral")[0].save_pretrained(tmp_path)
    before = (tmp_path / FILE).read_bytes()
    with pytest.raises(ValueError, match=message):
        call(tmp_path)
    assert (tmp_path / FILE).read_bytes() == before


@pytest.mark.parametrize("name", ["llama", "dit"])
def test_the_memory_footprint_counts_bytes_and_scales(name):
    model, _ = tiny(name)
    before, report = model.get_memory_footprint(), quantize_(model)
    assert before - model.get_memory_footprint() == report.bytes_before - report.bytes_after > 0
    assert model.get_memory_footprint(return_buffers=False) == report.bytes_after


def test_only_the_main_process_saves_and_pushes(tmp_path):
    model, _ = tiny("mixtral")
    quantize_(model)
    model.push_to_hub = mock.Mock()
    for is_main in (False, True):
        settings = {"is_main_process": is_main, "push_to_hub": True, "private": True}
        model.save_pretrained(tmp_path / "mine", **settings)
        assert (tmp_path / "mine" / FILE).exists() == is_main
    model.push_to_hub.assert_called_once_with("mine", private=True)
