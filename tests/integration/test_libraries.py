"""After `enable`, each library runs every linear compiled, with its own defaults.

Torch's profiler is the judge: an eager linear is an `aten::linear`, and a compiled one is not.
"""

import copy
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState, GradientState
from helpers import compiles, profiled, reasons, rewritten, sqnr
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

import fp8_compile
from fp8_compile import enable
from fp8_compile.backend import eager_linears
from fp8_compile.config.selection import FUSED_HEAD

FORCE = {"force": True}
WORDS = [f"w{number}" for number in range(80)]
IDS = torch.arange(3, 19).view(2, 8)
ROWS = [{"input_ids": ids, "labels": ids} for ids in IDS.tolist()] * 2


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its settings for the whole process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def llama(depth=2):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=depth, pad_token_id=0, **sizes)
    return hf.LlamaForCausalLM(config)


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def arguments(folder, device):
    common = {"max_steps": 2, "per_device_train_batch_size": 2, "disable_tqdm": True}
    return {"output_dir": folder, "use_cpu": device == "cpu", "save_strategy": "no", **common}


def assert_all_in_fp8(job, linears, heads=1):
    """`job` runs no linear eagerly, and the report agrees that no more than the heads are left."""
    with fp8_compile.capture() as report:
        calls = profiled(job)
    assert calls["aten::linear"] == 0
    assert any(name.startswith(("fp8::", "triton_", "fp8_", "aten::_scaled_mm")) for name in calls)
    assert len(rewritten(report)) == linears and len(report.ops) <= linears + heads, report
    assert all(op.reason in (None, FUSED_HEAD) for op in report.ops if op.rewritten), report
    assert all(name.endswith("lm_head") for name in reasons(report)), report
    return report


def test_the_profiler_sees_eager_linears():
    model = llama()
    assert profiled(lambda: model(IDS))["aten::linear"] == 15


def test_trainer_with_saving_and_resuming(quick_device, tmp_path):
    def train(model, **kwargs):
        given = arguments(tmp_path, quick_device) | {"save_strategy": "steps", "save_steps": 1}
        rows = [row | {"unused": "text"} for row in ROWS]
        hf.Trainer(model, hf.TrainingArguments(**given), train_dataset=rows).train(**kwargs)

    model, resumed = enable(llama(), FORCE), enable(llama(), FORCE)
    assert_all_in_fp8(lambda: train(model), 15)
    train(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict())
    loaded = hf.LlamaForCausalLM.from_pretrained(tmp_path / "checkpoint-2").to(quick_device)
    torch.testing.assert_close(loaded.state_dict(), resumed.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("way", ["enable", "enable, then adapters", "compile"])
@pytest.mark.slow
def test_trl(quick_device, tmp_path, way):
    """Its defaults are bfloat16 autocast and checkpointed blocks."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model, adapters = llama(), LoraConfig(r=16) if "adapters" in way else None
    if way == "compile":
        model.compile(backend="fp8", options=FORCE)
    else:
        enable(model, FORCE)
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(**arguments(tmp_path, quick_device)),
        train_dataset=datasets.Dataset.from_dict({"text": [" ".join(WORDS[3:10])] * 4}),
        processing_class=tokenizer(),
        peft_config=adapters,
    )
    assert_all_in_fp8(trainer.train, 22 if adapters else 14)


def test_the_example_that_fine_tunes_a_chat_model(no_codegen, tmp_path, monkeypatch, capsys):
    pytest.importorskip("trl")
    words = tokenizer()
    words.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}w3 "
    for part in (llama(1), words):
        part.save_pretrained(tmp_path)
    monkeypatch.setattr("sys.argv", ["", "--model", str(tmp_path), "--steps", "1", "--force"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune.py"), run_name="__main__")
    assert "7 of 8 ops run in FP8.\n" in capsys.readouterr().out


def test_the_example_that_generates(no_codegen, tmp_path, monkeypatch, capsys):
    for part in (llama(1), tokenizer()):
        part.save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["", "--model", str(tmp_path), "--tokens", "1", "w5 w6"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate.py"), run_name="__main__")
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first.startswith("w5 w6 w") and last == "7 of 8 ops run in FP8."


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_new_lengths_and_batch_sizes_stop_compiling(no_codegen, cache):
    fp8_compile.quantize_(model := llama().eval())
    enable(model)

    def run(*shapes):
        for ids in map(partial(torch.randint, 3, len(WORDS)), shapes):
            mask = torch.ones_like(ids)
            model.generate(
                ids,
                attention_mask=mask,
                min_new_tokens=3,
                max_new_tokens=3,
                cache_implementation=cache,
            )
        return compiles()

    assert run((1, 5), (1, 9), (2, 7)) == run((1, 30), (3, 11), (5, 3), (9, 60))


@pytest.mark.slow
def test_the_example_that_denoises_with_flux(no_codegen, monkeypatch, capsys):
    pytest.importorskip("diffusers")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["", "--side", "4", "--steps", "2"])
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples" / "diffusion.py"), run_name="__main__"
    )
    *rows, total, agreement = capsys.readouterr().out.splitlines()
    assert total == "37 of 37 ops run in FP8." and 22 < float(agreement.split()[-2]) < 40
    assert sum(row.split()[1] == "attention" for row in rows) == 2


def test_the_trainers_own_compile_takes_the_backends_name(no_codegen, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")
    given = hf.TrainingArguments(**arguments(tmp_path, "cpu"), torch_compile_backend="fp8")
    assert_all_in_fp8(hf.Trainer(llama(1), given, train_dataset=ROWS).train, 8)


def generate(model, **kwargs):
    ids = IDS.to(model.device)
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), **settings, **kwargs
    )
    return torch.stack(result.logits)


def test_peft_trains_and_generates(quick_device):
    model = get_peft_model(llama(), LoraConfig(r=16, task_type="CAUSAL_LM")).to(quick_device)
    enable(model, FORCE)
    ids = IDS.to(quick_device)
    report = assert_all_in_fp8(lambda: model(ids, labels=ids).loss.backward(), 23)
    assert rewritten(report)[0] == "base_model.model.model.layers.0.self_attn.q_proj.base_layer"
    assert_all_in_fp8(lambda: generate(model.eval()), 22)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(quick_device, cache):
    model = enable(llama().to(quick_device).eval(), FORCE)
    assert_all_in_fp8(lambda: generate(model, cache_implementation=cache), 14)


def t5(depth):
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_heads": 2, "vocab_size": len(WORDS)}
    config = hf.T5Config(num_layers=depth, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def gpt2(depth):
    """Its blocks also compute with their `layer_idx`."""
    sizes = {"n_embd": 32, "n_head": 2, "vocab_size": len(WORDS), "initializer_range": 0.2}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = hf.GPT2Config(n_layer=depth, scale_attn_by_inverse_layer_idx=True, **sizes, **tokens)
    return hf.GPT2LMHeadModel(config)


def gpt_neo(depth):
    """Its blocks call their index `layer_id`."""
    sizes = {"hidden_size": 32, "num_heads": 2, "vocab_size": len(WORDS), "num_layers": depth}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = hf.GPTNeoConfig(attention_types=[[["global"], depth]], **sizes, **tokens)
    return hf.GPTNeoForCausalLM(config)


def test_a_cache_that_reads_its_own_length(no_codegen):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": len(WORDS), "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    model = hf.MiniMaxForCausalLM(hf.MiniMaxConfig(num_hidden_layers=2, **sizes, **heads)).eval()
    expected = generate(model)
    torch.testing.assert_close(generate(enable(model, {"recipe": None})), expected)


@pytest.mark.parametrize(("build", "most"), [(llama, 5), (t5, 10), (gpt_neo, 5), (gpt2, 12)])
@pytest.mark.slow
def test_blocks_that_share_code_each_read_their_own_layer_of_the_cache(no_codegen, build, most):
    model = build(3 if build is gpt2 else 6).eval()
    expected, before = generate(model), compiles()
    torch.testing.assert_close(generate(enable(model, {"recipe": None})), expected)
    assert compiles() - before <= most


def test_the_decoding_step_that_generate_compiles_itself(quick_device):
    model = llama(1).to(quick_device).eval()
    expected, config = generate(model)[0], hf.CompileConfig()
    config._compile_all_devices = True
    enable(model, {**FORCE, "exclude": "*.up_proj"})
    with fp8_compile.capture() as report:
        got = generate(model, cache_implementation="static", compile_config=config)
    assert 20 < sqnr(expected, got[0]) < 45
    assert list(reasons(report)) == ["model.layers.0.mlp.up_proj", "lm_head"]
    assert all(op.reason is None for op in report.ops if op.rewritten), report


def test_a_pipeline_of_transformers(quick_device):
    model = enable(llama().eval(), FORCE)
    pipeline = hf.pipeline("text-generation", model, tokenizer=tokenizer(), device=quick_device)
    assert_all_in_fp8(lambda: pipeline("w3 w4 w5", max_new_tokens=3), 14)


def test_more_compiled_blocks_than_dynamo_allows_versions(no_codegen):
    model = llama(3).eval()
    for block in model.model.layers:
        block.compile(backend="fp8", options=FORCE)
    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=2):
        calls = profiled(lambda: model(IDS))
    assert calls["aten::linear"] == 1
    with fp8_compile.capture() as report:
        model(IDS)
    assert str(report).count("model.layers.{0-2}.") == 7 and "21 of 22 ops" in str(report)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda x: get_peft_model(x, LoraConfig())])
def test_the_report_says_why_generate_went_around_a_compile(wrap):
    model = wrap(llama(1))
    with fp8_compile.capture() as report:
        generate(torch.compile(model, backend="fp8"))
    assert set(reasons(report).values()) == {eager_linears.NOT_COMPILED}
    assert len(report.ops) == sum(isinstance(x, nn.Linear) for x in model.modules())


def test_lightning(quick_device, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Job(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

        def training_step(self, batch):
            loss = self.net(batch).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def fit():
        quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path}
        trainer = lightning.Trainer(accelerator=quick_device, max_steps=2, **quiet)
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(16, 16), 8))

    model = enable(Job(), FORCE)
    assert rewritten(assert_all_in_fp8(fit, 2, heads=0)) == ["net.0", "net.2"]


def test_a_diffusers_pipeline(quick_device):
    diffusers = pytest.importorskip("diffusers")
    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, num_layers=2, sample_size=8, out_channels=4
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    pipeline = diffusers.DiTPipeline(transformer.eval(), vae.eval(), diffusers.DDIMScheduler())
    pipeline.to(quick_device).set_progress_bar_config(disable=True)

    def image(pipeline):
        generator = torch.Generator().manual_seed(0)
        images = pipeline([1], generator=generator, num_inference_steps=2, output_type="np").images
        return torch.as_tensor(images)

    plain = copy.deepcopy(pipeline)
    assert enable(pipeline, FORCE) is pipeline
    count = sum(isinstance(x, nn.Linear) for y in (transformer, vae.decoder) for x in y.modules())
    names = rewritten(assert_all_in_fp8(lambda: image(pipeline), count, heads=0))
    assert {name.split(".")[0] for name in names} == {"transformer", "vae"}
    assert 15 < sqnr(image(plain), image(pipeline)) < 60
