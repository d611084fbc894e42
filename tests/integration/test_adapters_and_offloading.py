"""PEFT, Trainer, Accelerate and diffusers' memory savers, on quantized weights."""

import copy

import pytest
import torch
from helpers import sqnr
from tiny_models import output, stored, stored_bytes, tiny
from torch import nn

from fp8_compile import dequantize_, from_pretrained, quantize_

hf = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
accelerate = pytest.importorskip("accelerate")

IDS = torch.arange(3, 19).view(2, 8)
SPANS = {"start_positions": torch.tensor([0, 1]), "end_positions": torch.tensor([2, 3])}
TASKS = {
    "CAUSAL_LM": ("llama", hf.AutoModelForCausalLM, {"labels": IDS}),
    "SEQ_CLS": ("llama", hf.AutoModelForSequenceClassification, {"labels": torch.tensor([0, 1])}),
    "TOKEN_CLS": ("bert", hf.AutoModelForTokenClassification, {"labels": IDS % 2}),
    "QUESTION_ANS": ("bert", hf.AutoModelForQuestionAnswering, SPANS),
    "SEQ_2_SEQ_LM": ("t5", hf.AutoModelForSeq2SeqLM, {"labels": IDS}),
    "FEATURE_EXTRACTION": ("bert", hf.AutoModel, {}),
}


def step(model, **labels):
    """Take one step of training, and return the names of the parameters that it has changed."""
    before = {name: x.detach().clone() for name, x in model.named_parameters() if x.requires_grad}
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=0.01)
    model(input_ids=IDS, **labels)[0].square().mean().backward()
    optimizer.step()
    return [name for name, x in before.items() if not torch.equal(x, model.get_parameter(name))]


@pytest.mark.parametrize("task", TASKS)
def test_lora_of_each_task_type_trains_and_merges(task, tmp_path):
    name, auto, labels = TASKS[task]
    config = tiny(name)[0].config
    config.pad_token_id = config.decoder_start_token_id = 0
    base = auto.from_config(config, dtype=torch.float32).eval()
    quantize_(base)
    fresh = copy.deepcopy(base)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type=task)).eval()
    changed = step(model, **labels)
    assert any("lora_B" in name for name in changed)
    has_head = task in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
    assert any("modules_to_save.default.weight" in name for name in changed) == has_head
    inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if name == "t5" else {})
    expected = output(model, inputs)
    model.save_pretrained(tmp_path)
    assert torch.equal(output(peft.PeftModel.from_pretrained(fresh, tmp_path), inputs), expected)
    with pytest.raises(RuntimeError, match="dequantize_"):
        model.merge_and_unload()
    dequantize_(model)
    assert sqnr(expected, output(model.merge_and_unload(), inputs)) > 80


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj"], "use_dora": True},
        {"target_modules": [], "target_parameters": ["experts.down_proj"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "embed_tokens"]},
    ],
    ids=["dora", "experts", "head and table"],
)
def test_other_kinds_of_lora(settings):
    base, _ = tiny("mixtral", torch.float32)
    quantize_(base, {"quantize_head": "plain", "embedding": "int8"})
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **settings))
    changed = step(model, labels=IDS)
    assert any("lora_B" in name for name in changed) and len(stored(model)) == 8
    assert sum("modules_to_save" in x for x in changed) == len(settings.get("modules_to_save", ()))


def trainer(model, folder, steps=1):
    settings = {"max_steps": steps, "save_steps": 1, "use_cpu": True, "report_to": []}
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS]
    return hf.Trainer(model, hf.TrainingArguments(folder, **settings), train_dataset=rows)


def test_trainer_refuses_to_train_what_happens_to_be_left_but_saves_and_resumes(tmp_path):
    model, inputs = tiny("mixtral", torch.float32)
    quantize_(model)
    with pytest.raises(ValueError, match=r"adapters.*dequantize_"):
        trainer(model, tmp_path).train()
    trainer(model, tmp_path).save_model(tmp_path / "untrained")
    assert stored_bytes(from_pretrained(type(model), tmp_path / "untrained")) == stored_bytes(model)
    model.model.requires_grad_(False)
    resumed, other = copy.deepcopy(model), tiny("mixtral", torch.float32)[0]
    trainer(model, tmp_path, 2).train()
    trainer(resumed, tmp_path / "resumed", 2).train(str(tmp_path / "checkpoint-2"))
    assert stored_bytes(resumed) == stored_bytes(model)
    assert torch.equal(output(resumed.eval(), inputs), output(model.eval(), inputs))
    other.model.layers[0].self_attn.q_proj.reset_parameters()
    quantize_(other)
    other.model.requires_grad_(False)
    with pytest.raises(RuntimeError, match="without its scales"):
        trainer(other, tmp_path / "other", 3).train(str(tmp_path / "checkpoint-1"))


def test_trainer_trains_adapters_and_a_dequantized_model(tmp_path):
    model, _ = tiny("llama", torch.float32)
    quantize_(model)
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=2))
    for name, weight in adapted.named_parameters():
        weight.requires_grad_(name not in stored(adapted))
    trainer(adapted, tmp_path).train()
    assert (tmp_path / "checkpoint-1" / "adapter_model.safetensors").exists()
    dequantize_(model)
    before = model.model.layers[0].mlp.up_proj.weight.clone()
    trainer(model, tmp_path / "whole").train()
    assert not torch.equal(model.model.layers[0].mlp.up_proj.weight, before)


@pytest.mark.parametrize("way", ["cpu", "disk", "map"])
@pytest.mark.parametrize(
    ("name", "head"), [("gpt2", "plain"), ("gpt2", True), ("mixtral", "plain")]
)
def test_accelerates_offloading(tmp_path, name, head, way, device):
    model, inputs = tiny(name)
    quantize_(model, {"quantize_head": head, "embedding": {"*.wpe": "int8"}})
    inputs["input_ids"] = inputs["input_ids"].to(device)
    expected, count = output(copy.deepcopy(model).to(device), inputs), len(stored(model))
    if way == "cpu":
        accelerate.cpu_offload(model, torch.device(device))
    elif way == "disk":
        accelerate.disk_offload(model, tmp_path, torch.device(device))
    else:
        places = {name: 0 if device == "cuda" else "cpu" for name, _ in model.named_children()}
        accelerate.dispatch_model(
            model, places | {model.base_model_prefix: "disk"}, offload_dir=tmp_path
        )
    for _ in range(2):
        assert torch.equal(output(model, inputs), expected)
    assert len(stored(model)) >= count and any(x.is_meta for x in stored(model).values())


@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@pytest.mark.parametrize("way", ["memory", "disk", "stream", "record_stream", "disk_stream"])
def test_diffusers_group_offloading(tmp_path, level, way, device):
    if "stream" in way and device == "cpu":
        pytest.skip("streams need a GPU")
    model, inputs = tiny("flux")
    quantize_(model)
    inputs = {name: x.to(device) for name, x in inputs.items()}
    expected = output(copy.deepcopy(model).to(device), inputs)
    settings = {
        "offload_to_disk_path": str(tmp_path) if "disk" in way else None,
        "use_stream": "stream" in way,
        "record_stream": way == "record_stream",
    }
    model.enable_group_offload(
        torch.device(device), offload_type=level, num_blocks_per_group=1, **settings
    )
    for _ in range(3):
        assert torch.equal(output(model, inputs), expected)
    assert all(x.qdata.is_cpu for x in stored(model).values())
    if "disk" in way:
        on_disk = sum(path.stat().st_size for path in tmp_path.iterdir())
        assert 0.5 < on_disk / sum(x.nbytes for x in model.parameters()) < 0.7


def test_a_copy_that_does_not_block_keeps_the_bytes(device):
    model, _ = tiny("gpt2")
    quantize_(model, {"embedding": {"*.wpe": "int8"}})
    for weight in stored(model).values():
        source = weight.data.pin_memory() if device == "cuda" else weight.data
        moved = source.to(device, non_blocking=True, copy=True)
        assert type(moved) is type(weight) and moved.device.type == device
        assert moved.data_ptr() != source.data_ptr() and torch.equal(moved.cpu(), weight)


def test_diffusers_other_memory_savers():
    model, inputs = tiny("flux")
    quantize_(model, {"exclude": "*.ff"})
    expected, before = output(model, inputs), stored_bytes(model)
    model.fuse_qkv_projections()
    assert sqnr(expected, output(model, inputs)) > 35
    model.unfuse_qkv_projections()
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    assert stored_bytes(model) == before and sqnr(expected, output(model, inputs)) > 20
    linears = (x for x in model.transformer_blocks[0].ff.modules() if isinstance(x, nn.Linear))
    assert {x.weight.dtype for x in linears} == {torch.float8_e4m3fn}
