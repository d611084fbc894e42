"""`generate` stops checking a model that cannot change, and checks any that can."""

import pytest
import torch
from transformers import AutoModelForCausalLM, CompileConfig, LlamaConfig, MistralConfig

import fp8_compile
from fp8_compile.compat.guards import Version

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 96}
SIZES |= {"num_hidden_layers": 1, "num_key_value_heads": 1, "eos_token_id": None}


@pytest.fixture
def full_checks(monkeypatch):
    calls, find = [], Version.find
    monkeypatch.setattr(Version, "find", lambda *args: calls.append(1) or find(*args))
    return calls


def served(config, device):
    model = AutoModelForCausalLM.from_config(config).to(device).eval()
    fp8_compile.quantize_(model, {"recipe": "weight_only"})
    return fp8_compile.enable(model)


def logits(model, **settings):
    config = CompileConfig()
    config._compile_all_devices = True
    settings |= {"cache_implementation": "static", "compile_config": config}
    settings |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    ids = torch.tensor([[1, 5, 9]], device=model.device)
    return torch.cat(model.generate(ids, max_new_tokens=12, **settings).logits)


def unchanged(ids, scores):
    return scores


def test_the_model_is_checked_only_in_the_first_steps_of_each_call(quick_device, full_checks):
    model = served(LlamaConfig(**SIZES), quick_device)
    expected = logits(model, logits_processor=[unchanged])
    assert not full_checks
    assert torch.equal(logits(model), expected) and len(full_checks) == 2
    model.lm_head.register_forward_hook(lambda module, args, output: output * 2)
    assert torch.equal(logits(model), expected * 2)


@pytest.mark.parametrize("way", ["processor", "callback", "method"])
def test_a_change_by_the_users_code_between_steps_counts(no_codegen, way):
    model = served(LlamaConfig(**SIZES), "cpu")
    expected = logits(model)

    def doubles(ids, scores):
        if ids.size(-1) == 10:
            model.lm_head.register_forward_hook(lambda module, args, output: output * 2)
        return scores

    expected[8:] *= 2
    settings = {
        "processor": {"logits_processor": [doubles]},
        "callback": {"prefix_allowed_tokens_fn": lambda _, ids: doubles(ids, range(96))},
    }
    if way == "method":
        prepare = model.prepare_inputs_for_generation
        model.prepare_inputs_for_generation = lambda x, **kw: prepare(x, **doubles(x[:, 1:], kw))
    assert torch.equal(logits(model, **settings.get(way, {})), expected)


@pytest.mark.slow
def test_a_sliding_window_that_fills_up_gets_other_code(no_codegen, full_checks):
    model = served(MistralConfig(**SIZES, sliding_window=10), "cpu")
    expected = logits(model, logits_processor=[unchanged])
    assert torch.equal(logits(model), expected) and 2 < len(full_checks) < 11


@pytest.mark.slow
def test_a_model_that_counts_its_own_steps(no_codegen):
    model = served(LlamaConfig(**SIZES), "cpu")
    expected = logits(model)

    def counts(module, args, output):
        module.calls += 1
        return output * 2 if module.calls > 3 else output

    model.lm_head.calls = 0
    model.lm_head.register_forward_hook(counts)
    expected[3:] *= 2
    assert torch.equal(logits(model), expected)
