"""A mask that is always causal becomes the causal kernel, and every other mask stays."""

import pytest
import torch
import torch.nn.functional as F
from helpers import fp8, masks_in, randn, sqnr

import fp8_compile


def added(is_seen, hidden):
    return torch.where(is_seen, torch.tensor(0.0, device=is_seen.device), hidden).bfloat16()


LOWEST = torch.finfo(torch.bfloat16).min
# Each is made from the positions of the queries and of the keys, and an input of the graph.
CAUSAL = {
    "boolean": lambda q, k, _: k <= q,
    "lowest": lambda q, k, _: added(k <= q, LOWEST),
    "as for cuDNN": lambda q, k, _: added(k <= q, -65504.0),
    "for each head": lambda q, k, _: (k <= q).expand(2, 2, -1, -1),
    "a window that holds all": lambda q, k, _: (k <= q) & (q - k < len(q)),
}
OTHERS = {
    "a window": lambda q, k, _: (k <= q) & (q - k < len(q) - 1),
    "one key ahead": lambda q, k, _: k <= q + 1,
    "a slight penalty": lambda q, k, _: added(k <= q, -2.0),
    "a slope": lambda q, k, _: added(k <= q, LOWEST) + (k - q).bfloat16() / 8,
    "one head sees all": lambda q, k, _: torch.stack([k <= q, k - q < 999])[None],
    "padding": lambda q, k, is_token: (k <= q) & is_token,
    "random": lambda q, k, _: (k <= q) & (torch.rand_like(k, dtype=torch.float32) < 2),
}


@pytest.mark.parametrize("name", [*CAUSAL, *OTHERS])
def test_only_a_mask_that_is_always_causal_is_dropped(sm90_device, name):
    def attend(x, is_token):
        places = torch.arange(x.size(3), device=x.device)
        mask = (CAUSAL | OTHERS)[name](places[:, None], places[None], is_token)
        return F.scaled_dot_product_attention(*x, mask)

    x, is_token = (
        randn(3, 2, 2, 100, 64, device=sm90_device),
        torch.ones(100, device=sm90_device).bool(),
    )
    gradient = torch.randn_like(x[0])
    with fp8_compile.capture() as report:
        got = fp8(attend)(x, is_token)
        got_gradient = torch.autograd.grad(got, x, gradient)[0]
    assert masks_in(report) == [name in OTHERS] * 2
    exact = attend(x, is_token)
    assert sqnr(exact, got) > 40
    assert sqnr(torch.autograd.grad(exact, x, gradient)[0], got_gradient) > 40


def test_a_mask_of_a_dynamic_length_stays(sm90_device):
    def attend(x):
        places = torch.arange(x.size(3), device=x.device)
        distance = places[:, None] - places
        return F.scaled_dot_product_attention(*x, (distance >= 0) & (distance < 32))

    compiled = fp8(attend, dynamic=True)
    with torch.no_grad():
        for length in (24, 80):
            x = randn(3, 2, 2, length, 64, device=sm90_device)
            assert sqnr(attend(x), compiled(x)) > 40


@pytest.mark.parametrize("has_padding", [False, True])
def test_a_whole_language_model_gets_the_causal_kernel(sm90_device, has_padding):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 64}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model = hf.LlamaModel(config).to(sm90_device, torch.bfloat16)
    inputs = {"input_ids": torch.randint(64, (2, 32), device=sm90_device), "use_cache": False}
    if has_padding:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    with fp8_compile.capture() as report, torch.no_grad():
        got = fp8(model)(**inputs).last_hidden_state
    assert masks_in(report) == [has_padding]
    assert sqnr(model(**inputs).last_hidden_state, got) > 20
