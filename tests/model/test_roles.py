"""Heads and routers are known by what they do or what the model declares, whatever their names."""

import pytest
import torch
import transformers as hf
from accelerate.utils import compile_regions
from helpers import Model, explain, mlp, reasons
from torch import nn

import fp8_compile
from fp8_compile.config.selection import HEAD, ROUTER
from fp8_compile.model.roles import find_roles
from fp8_compile.stored.quantized_weight import QuantizedWeight

pytestmark = pytest.mark.usefixtures("no_codegen")

IDS = torch.arange(8)[None]
SIZES = {"vocab_size": 80, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}


def roles(model):
    found = find_roles(model)
    linears = ((name, x) for name, x in model.named_modules() if isinstance(x, nn.Linear))
    return {name: found[id(x)] for name, x in linears if id(x) in found}


def floats_after_quantizing(model):
    fp8_compile.quantize_(model)
    linears = ((name, x) for name, x in model.named_modules() if isinstance(x, nn.Linear))
    return [name for name, x in linears if not isinstance(x.weight, QuantizedWeight)]


def test_a_head_that_the_model_declares():
    model = hf.RwkvForCausalLM(hf.RwkvConfig(**SIZES | {"vocab_size": 64}))
    assert roles(model) == {"head": HEAD} and floats_after_quantizing(model) == ["head"]


def language_model(**parts):
    def forward(m, ids):
        return m.scores(m.body(m.words(ids)))

    layers = {"words": nn.Embedding(80, 32), "body": mlp(32, 64, 32), "scores": nn.Linear(32, 80)}
    return Model(forward, **layers | parts)


def test_a_head_that_scores_each_row_of_the_table():
    assert list(reasons(explain(language_model(), IDS))) == ["scores"]
    assert floats_after_quantizing(language_model()) == ["scores"]


def test_a_table_as_long_as_a_layer_is_wide_makes_no_head():
    assert roles(language_model(words=nn.Embedding(64, 32))) == {}


@pytest.mark.parametrize(
    "compiled",
    [lambda model: compile_regions(model, backend="fp8"), fp8_compile.enable],
    ids=["regional compile", "enable"],
)
def test_a_head_that_is_compiled_alone(compiled):
    model = compiled(hf.LlamaForCausalLM(hf.LlamaConfig(num_attention_heads=2, **SIZES)))
    with fp8_compile.capture() as report, torch.no_grad():
        model(IDS, use_cache=False)
    assert reasons(report) == {"lm_head": "it is the vocabulary head; see quantize_head"}
    assert len(report.ops) == 15


def test_the_router_of_jetmoe():
    model = hf.JetMoeForCausalLM(hf.JetMoeConfig(num_key_value_heads=2, kv_channels=8, **SIZES))
    expected = [name for name, _ in model.named_modules() if name.endswith("router.layer")]
    assert len(expected) == 4 and floats_after_quantizing(model) == [*expected, "lm_head"]


def test_a_router_beside_a_list_of_modules_even_if_a_break_hides_its_top_k():
    def forward(m, x):
        scores = m.chooser(x)
        torch._dynamo.graph_break()
        return m.paths[0](x) * scores.topk(m.top_k).values

    paths = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
    model = Model(forward, chooser=nn.Linear(32, 4), paths=paths, top_k=1)
    assert roles(model) == {"chooser": ROUTER}
    assert list(reasons(explain(model, torch.randn(8, 32)))) == ["chooser"]


def test_a_classifier_with_as_many_classes_as_there_are_blocks_is_no_router():
    blocks = nn.ModuleList(mlp(32, 32) for _ in range(4))
    assert roles(Model(None, blocks=blocks, classes=nn.Linear(32, 4))) == {}


@pytest.mark.parametrize("key", ["include", "exclude", "overrides", "embedding"])
def test_an_empty_pattern_is_an_error(key):
    given = "" if key.endswith("clude") else {"": None}
    with pytest.raises(ValueError, match=f"{key} has an empty pattern"):
        fp8_compile.quantize_(mlp(16, 16), {key: given})
