"""Training loops that others wrote, each against the same job in high precision."""

import copy

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from helpers import Model, fp8, mlp, rewritten, sqnr
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import fp8_compile
from fp8_compile.config.recipes import ROLES


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its settings for the whole process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes))


def two_layers():
    return Model(lambda m, x: m.layers[1](m.layers[0](x).tanh()), layers=mlp(64, 64, 64))


def updates(job, model):
    """What `job` adds to each trained matrix, with no compile and in FP8, and the report."""
    before, twin = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    job(twin)
    model.compile(backend="fp8", options={"force": True})
    with fp8_compile.capture() as report:
        job(model)
    names = [name for name, p in model.named_parameters() if p.requires_grad and p.dim() == 2]
    exact, got = ({n: m.state_dict()[n].cpu() - before[n] for n in names} for m in (twin, model))
    return exact, got, report


def assert_fp8_noise(exact, got, least):
    """More than 32 dB would mean that FP8 did not run."""
    found = {name: sqnr(exact[name], got[name]) for name in exact}
    assert found and all(least < db < 32 for db in found.values()), found


def trainer_job(folder, device):
    """Two SGD steps of two micro-batches in bf16 autocast, an evaluation and a checkpoint."""
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (16, 16))]
    losses = []

    def job(model):
        arguments = TrainingArguments(
            folder,
            use_cpu=device == "cpu",
            bf16=True,
            optim="sgd",
            learning_rate=0.1,
            max_steps=2,
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            gradient_accumulation_steps=2,
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        losses.append(trainer.train().training_loss)
        return trainer

    return job, losses


def test_the_hugging_face_trainer(quick_device, tmp_path):
    (train, losses), model = trainer_job(tmp_path, quick_device), llama()

    def job(model):
        trainer = train(model)
        losses.append(trainer.evaluate()["eval_loss"])

    exact, got, report = updates(job, model)
    assert [op.matmuls for op in report.ops if op.rewritten] == [*[ROLES] * 7, ROLES[1:]]
    assert rewritten(report)[0] == "model.layers.0.self_attn.q_proj"
    assert_fp8_noise(exact, got, least=18)
    assert losses[2:] == pytest.approx(losses[:2], rel=2e-3) and losses[1] < losses[0]
    saved = load_file(tmp_path / "checkpoint-2" / "model.safetensors", quick_device)
    torch.testing.assert_close(saved, dict(model.state_dict()), atol=0, rtol=0)


def test_peft(quick_device, tmp_path):
    config = LoraConfig(r=16, target_modules=["q_proj"], init_lora_weights=False)
    model = get_peft_model(llama(), config)
    exact, got, report = updates(trainer_job(tmp_path, quick_device)[0], model)
    matmuls = {op.fqn.partition("layers.0.")[2]: op.matmuls for op in report.ops if op.rewritten}
    assert len(matmuls) == 10 and matmuls["self_attn.q_proj.lora_B.default"] == ROLES
    assert matmuls["mlp.down_proj"] == ("output", "grad_input")
    assert_fp8_noise(exact, got, least=16)


def test_accelerate(quick_device):
    data = list(zip(torch.randn(128, 64), torch.randn(128, 64), strict=True))

    def job(model):
        accelerator = Accelerator(
            cpu=quick_device == "cpu", mixed_precision="bf16", gradient_accumulation_steps=2
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model, optimizer, batches = accelerator.prepare(model, optimizer, DataLoader(data, 32))
        for x, target in batches:
            with accelerator.accumulate(model):
                accelerator.backward(F.mse_loss(model(x), target))
                optimizer.step()
                optimizer.zero_grad()

    exact, got, report = updates(job, two_layers())
    assert rewritten(report) == ["layers.0", "layers.1"]
    assert_fp8_noise(exact, got, least=22)


@pytest.mark.parametrize("cache_weights", ["auto", True])
def test_gradient_accumulation(quick_device, cache_weights):
    """The sum of the micro-batches' own gradients, from the weights of the latest step."""
    model, batches = two_layers().to(quick_device), torch.randn(2, 3, 32, 64, device=quick_device)
    compiled, uncached = fp8(model, cache_weights=cache_weights), fp8(model, cache_weights=False)
    weight, optimizer = model.layers[0].weight, torch.optim.AdamW(model.parameters(), lr=0.05)

    def summed(model, micro_batches):
        return sum(torch.autograd.grad(model(x).square().mean(), weight)[0] for x in micro_batches)

    for micro_batches in batches:
        for x in micro_batches:
            compiled(x).square().mean().backward()
        assert sqnr(summed(uncached, micro_batches), weight.grad) > 50
        assert 22 < sqnr(summed(model, micro_batches), weight.grad) < 32
        optimizer.step()
        optimizer.zero_grad()


def test_float16_with_a_grad_scaler(quick_device):
    """The first scales overflow. FP8 must hide none of that, so the same steps are skipped."""
    x, target = torch.randn(2, 64, 64, device=quick_device)
    scales = []

    def job(model):
        optimizer = torch.optim.SGD(model.to(quick_device).parameters(), lr=0.1)
        scaler = torch.amp.GradScaler(quick_device, init_scale=2.0**40, backoff_factor=2.0**-12)
        for _ in range(4):
            with torch.autocast(quick_device, torch.float16):
                loss = F.mse_loss(model(x), target)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())

    exact, got, report = updates(job, two_layers())
    assert scales == [2**28, 2**16, 2**16, 2**16] * 2 and len(rewritten(report)) == 2
    assert_fp8_noise(exact, got, least=22)
