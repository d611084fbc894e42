import math
import re
import runpy
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
from helpers import Model, fp8, reasons, results, rewritten, sqnr
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8_compile
from benchmarks import perplexity as benchmark

ROOT = Path(__file__).parents[2]


def distilgpt2():
    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name).eval()
    prose = " ".join(" ".join(topics[key] for key in ("objects", "execmodel", "import")).split())
    ids = AutoTokenizer.from_pretrained(name)(prose, return_tensors="pt", verbose=False).input_ids
    return model, ids[0, : 2 * 512].view(2, 512)


@pytest.mark.slow
def test_distilgpt2_keeps_its_perplexity(no_codegen):
    model, ids = distilgpt2()

    def perplexity(model):
        with torch.no_grad():
            return math.exp(model(input_ids=ids, labels=ids, use_cache=False).loss)

    with fp8_compile.capture() as report:
        ratio = perplexity(torch.compile(model, backend="fp8")) / perplexity(model)
    parts = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    assert rewritten(report) == [f"transformer.h.{i}.{part}" for i in range(6) for part in parts]
    assert list(reasons(report)) == ["lm_head"]
    assert 1e-5 < abs(ratio - 1) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_distilgpt2s_fused_head_keeps_its_loss_and_gradients(dtype, no_codegen):
    model, ids = distilgpt2()
    with torch.no_grad():
        x = model.transformer(ids[:1]).last_hidden_state[0, :-1].to(dtype)
    head = Model(
        lambda m, x: F.cross_entropy(m.lm_head(x).float(), ids[0, 1:]), lm_head=model.lm_head
    )
    got = results(fp8(head.to(dtype)), x.requires_grad_(), torch.ones(()))
    exact = results(head.float(), x.detach().float().requires_grad_(), torch.ones(()))
    assert got["output"].item() == pytest.approx(exact["output"].item(), rel=2e-3)
    assert all(27 < sqnr(exact[name], got[name]) < 50 for name in ("input", "lm_head.weight"))


@pytest.mark.slow
@pytest.mark.parametrize("name", benchmark.MODELS)
def test_the_fp8_copy_of_a_real_head_keeps_its_predictions(name, no_codegen):
    found = {x.head: x for x in benchmark.compare_heads(name, 2)}
    assert 1e-5 < found["float32, True"].kl < 0.004 < found["float32, plain"].kl
    assert found["float32, True"].same_top_percent > 99
    assert found["bf16, True"].kl < found["bf16"].kl + 0.004


@pytest.mark.slow
def test_the_example_trains_on_the_cpu(no_codegen, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    # For its bf16 run, which names no backend.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr(sys, "argv", ["train_llama.py", "--steps", "20"])
    runpy.run_path(str(ROOT / "examples" / "train_llama.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "15 of 15 ops run in FP8" in output
    first, *_, held_out = map(float, re.search(r"^fp8 (.*) \S+$", output, re.MULTILINE)[1].split())
    assert held_out < 0.8 * first
    assert abs(float(re.search(r"held-out loss (\S+)%", output)[1])) < 1
