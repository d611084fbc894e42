"""Each job of the decoding benchmark runs what it says, on a tiny model."""

import pytest
import torch
from helpers import rewritten
from transformers import LlamaConfig

import fp8_compile
from benchmarks import decode

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 300}


@pytest.mark.parametrize(("job", "linears"), [("step", 8), ("generate", 8), ("eager", 0)])
@torch.no_grad()
def test_a_job_decodes_in_fp8_with_the_head(job, linears, no_codegen):
    config = LlamaConfig(**SIZES, num_hidden_layers=1, eos_token_id=None)
    short = decode.JOBS[job]._replace(prompt_tokens=5, new_tokens=3)
    run = decode.build("quantize_ rowwise", short, config, True, "cpu")
    with fp8_compile.capture() as report:
        assert run(3) == run(3)
    assert len(rewritten(report)) == linears
