"""What converting and loading cost in accuracy, memory and time. `pytest -s` prints the figures.

`CHECKPOINT_GB` sets the size of the generated checkpoint.
"""

import json
import math
import os
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch
from safetensors.torch import save_file

import fp8_compile
from fp8_compile.cli.main import main

transformers = pytest.importorskip("transformers")
Auto = transformers.AutoModelForCausalLM

pytestmark = pytest.mark.slow

# It prints the growth of the peak resident memory, mapped files included, and the seconds.
MEASURED = """
import re, sys, time
import torch, fp8_compile
from transformers import AutoModelForCausalLM, LlamaForCausalLM
from fp8_compile.cli.main import main

def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

before, start = resident("VmRSS"), time.monotonic()
{}
print(before, resident("VmHWM") - before, time.monotonic() - start)
"""


def measure(statement, *arguments):
    command = [sys.executable, "-c", MEASURED.format(statement), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return map(float, done.stdout.splitlines()[-1].split())


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A bf16 Llama in shards of three layers, or 271 MB. Also its size and its largest shard's."""
    if sys.platform != "linux":
        pytest.skip("reads the memory from /proc")
    folder, weight_map = tmp_path_factory.mktemp("checkpoint"), {}
    layers = round(float(os.environ.get("CHECKPOINT_GB", 1)) * 11)
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**sizes, vocab_size=2048, num_hidden_layers=layers)
    config.architectures, config.dtype = ["LlamaForCausalLM"], torch.bfloat16
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = [(key, x.shape) for key, x in Auto.from_config(config).state_dict().items()]
    values = torch.randn(2048 * 5632, dtype=torch.bfloat16) / 50
    for start in range(0, len(shapes), 27):
        shard = {key: values[: x.numel()].view(x).clone() for key, x in shapes[start : start + 27]}
        save_file(shard, folder / f"model-{start:05}.safetensors")
        weight_map |= dict.fromkeys(shard, f"model-{start:05}.safetensors")
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    shards = list(folder.glob("*.safetensors"))
    yield folder, sum(x.stat().st_size for x in shards), max(x.stat().st_size for x in shards)
    for path in folder.parent.glob("checkpoint*/**/*.safetensors"):
        path.unlink(missing_ok=True)


def test_convert_holds_less_than_two_shards(checkpoint):
    folder, size, shard = checkpoint
    statement, out = "assert not main(['convert', *sys.argv[1:]])", f"{folder}-fp8"
    imports, peak, seconds = measure(statement, folder, out)
    print(
        f"\n{size / 1e9:.2f} GB: {seconds:.1f} s, {peak / shard:.2f} shards of {shard / 1e6:.0f} MB"
    )
    print(f"The imports take {imports / 1e6:.0f} MB more.")
    assert peak < 2 * shard


def test_from_pretrained_holds_little_more_than_the_fp8_model(checkpoint):
    folder, size, _ = checkpoint
    _, peak, seconds = measure(
        "fp8_compile.from_pretrained(AutoModelForCausalLM, sys.argv[1])", folder
    )
    print(f"\n{size / 1e9:.2f} GB: {seconds:.1f} s, {peak / size:.3f} of the bf16 model")
    assert peak < 0.65 * size


@pytest.mark.parametrize(("recipe", "count"), [("weight_only", 1), ("rowwise", 32)])
@torch.no_grad()
def test_a_converted_chat_model_keeps_its_perplexity(tmp_path, recipe, count, no_codegen):
    pytest.importorskip("compressed_tensors")
    if count > 1 and "PERPLEXITY" not in os.environ:
        pytest.skip("rounded inputs are noisy, and enough windows take minutes; set PERPLEXITY=1")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert main(["convert", name, str(tmp_path), "--recipe", recipe]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer("\n".join(topics[key] for key in sorted(topics)), verbose=False).input_ids
    windows = torch.tensor(ids).unfold(0, 256, 256)
    windows = windows[:: len(windows) // count][:count]
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def perplexity(model, is_ours=True):
        assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=8)[0])
        # An eager call leaves the inputs unrounded, which transformers' does not.
        if is_ours and recipe != "weight_only":
            fp8_compile.enable(model)
        losses = [model(x[None], labels=x[None], use_cache=False).loss for x in windows]
        return math.exp(torch.stack(losses).mean())

    model = Auto.from_pretrained(name, dtype=torch.float32)
    fp8_compile.quantize_(model, {"recipe": recipe})
    expected = perplexity(model)
    ours = perplexity(fp8_compile.from_pretrained(Auto, tmp_path, dtype=torch.float32))
    theirs = perplexity(Auto.from_pretrained(tmp_path, dtype=torch.float32), is_ours=False)
    print(f"\nquantize_ {expected:.3f}, from_pretrained {ours:.3f}, transformers {theirs:.3f}")
    assert abs(ours / expected - 1) < 1e-4 and abs(theirs / expected - 1) < 0.005
