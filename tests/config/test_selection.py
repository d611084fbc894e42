"""Which linears get which recipe, under what name, and what is said of the rest."""

import warnings
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from helpers import Model, explain, fp8, mlp, reasons, rewritten
from torch import nn

import fp8_compile
from fp8_compile.config.recipes import RECIPES

pytestmark = pytest.mark.usefixtures("no_codegen")

X = torch.ones(8, 16)


def named(**modules):
    return nn.Sequential(OrderedDict(modules))


def language_model():
    layers = nn.Sequential(*(named(up=nn.Linear(16, 16), down=nn.Linear(16, 16)) for _ in range(2)))
    return named(layers=layers, lm_head=nn.Linear(16, 16))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "0.up 0.down 1.up 1.down"),
        ({"exclude": "layers.0"}, "1.up 1.down"),
        ({"exclude": ["*.up", "layers.1.down"]}, "0.down"),
        ({"include": "*.up"}, "0.up 1.up"),
        ({"include": "layers.[1]", "exclude": "*.down"}, "1.up"),
        ({"include": []}, ""),
        ({"recipe": None}, ""),
        ({"recipe": None, "overrides": {"*.down": "rowwise"}}, "0.down 1.down"),
        ({"overrides": {"layers.0": None}}, "1.up 1.down"),
    ],
)
def test_patterns(options, expected):
    report = explain(language_model(), X, **options)
    assert rewritten(report) == [f"layers.{name}" for name in expected.split()]
    assert len(report.ops) == 5 and all(reasons(report).values())


def test_a_name_does_not_cover_a_longer_one():
    assert list(reasons(explain(mlp(*[16] * 12), X, exclude="1"))) == ["1"]


def test_the_first_override_wins():
    overrides = {"layers.0.up": "tensorwise", "layers.0": "rowwise_with_gw_hp"}
    recipes = [op.recipe for op in explain(language_model(), X, overrides=overrides).ops[:3]]
    assert recipes == [RECIPES[name] for name in ("tensorwise", "rowwise_with_gw_hp", "rowwise")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": "layer.0"}, "exclude pattern 'layer.0' has no effect.*layers.0.up"),
        ({"include": ["layers", "*.weight"]}, r"include pattern '\*.weight'"),
        ({"include": ["layers", "lm_head"], "quantize_head": False}, "quantize_head"),
        ({"overrides": {"layers": None, "*.up": "rowwise"}}, "first match wins"),
        ({"overrides": {"*.up": "rowwise"}, "exclude": "layers"}, "leave out all"),
    ],
)
def test_a_pattern_with_no_effect_is_warned_of(options, message):
    with pytest.warns(UserWarning, match=message):
        explain(language_model(), X, **options)


def test_a_block_compiled_alone_has_relative_names():
    block = language_model().layers[0]
    with pytest.warns(UserWarning, match="relative to that block"), fp8_compile.capture() as report:
        fp8(block, exclude="layers.0.up")(X)
    assert rewritten(report) == ["up", "down"]


def test_a_graph_break_keeps_names_and_gives_one_warning():
    def forward(m, x):
        x = m.a(x)
        torch._dynamo.graph_break()
        return m.c(m.b(x))

    model = Model(forward, a=mlp(16, 16), b=mlp(16, 16), c=mlp(16, 16))
    with warnings.catch_warnings(record=True) as caught, fp8_compile.capture() as report:
        warnings.simplefilter("always")
        fp8(model, exclude="c")(X)
    assert rewritten(report) == ["a.0", "b.0"] and list(reasons(report)) == ["c.0"]
    (ours,) = [w for w in caught if "fp8_compile" in w.filename]
    assert "emulated on the CPU" in str(ours.message)


def test_names_in_a_function_are_the_models():
    model = language_model()
    report = explain(lambda x: model(x).sum(), X, exclude="layers.1")
    assert rewritten(report) == ["layers.0.up", "layers.0.down"]


def test_a_borrowed_weight_is_named_after_its_module():
    model = Model(lambda m, x: F.linear(x, m.proj.weight), proj=nn.Linear(16, 16))
    assert rewritten(explain(model, X)) == ["proj"]


def test_odd_names_stay_text():
    name = "a b[0]*"
    model = nn.Sequential(OrderedDict([(name, nn.Linear(16, 16)), ("other", nn.Linear(16, 16))]))
    assert list(reasons(explain(model, X, exclude=name))) == [name]


def tied_model():
    model = named(embed=nn.Embedding(16, 16), body=nn.Linear(16, 16), last=nn.Linear(16, 16))
    model.last.weight = model.embed.weight
    return model


@pytest.mark.parametrize(
    ("make", "x", "head"),
    [
        (language_model, X, "lm_head"),
        (lambda: named(text=language_model()), X, "text.lm_head"),
        (
            lambda: named(block=named(output=nn.Linear(16, 16)), output=nn.Linear(16, 16)),
            X,
            "output",
        ),
        (tied_model, torch.arange(8), "last"),
    ],
)
def test_the_head_needs_quantize_head(make, x, head):
    found = reasons(explain(make(), x))
    assert list(found) == [head] and "quantize_head" in found[head]
    assert not reasons(explain(make(), x, quantize_head="plain"))


def test_a_router_needs_an_override_that_names_it():
    def forward(m, x):
        x = m.before(x)
        return m.expert(x) * m.gate(x).float().softmax(-1).topk(2).values.sum(-1, keepdim=True)

    moe = Model(forward, before=nn.Linear(16, 16), gate=nn.Linear(16, 8), expert=nn.Linear(16, 16))
    model = named(moe=moe)
    for options in ({}, {"quantize_head": "plain"}, {"overrides": {"moe": "tensorwise"}}):
        found = reasons(explain(model, X, **options))
        assert list(found) == ["moe.gate"] and "router" in found["moe.gate"]
    assert not reasons(explain(model, X, overrides={"*.gate": "rowwise"}))


@pytest.mark.parametrize("card", ["sm80", "gfx90a", "sm75"])
def test_a_card_without_fp8(card, pretend_to_be):
    pretend_to_be(card)
    with pytest.warns(UserWarning, match=f"are no .* for {card}, so its linears stay"):
        assert card in reasons(explain(mlp(16, 16), X))["0"]
    with pytest.warns(UserWarning, match="emulated"):
        assert rewritten(explain(mlp(16, 16), X, force=True, cache_weights=False)) == ["0"]


@pytest.mark.parametrize(
    ("pick", "is_router"),
    [
        (lambda scores, x: scores.argmax(-1), True),
        (lambda scores, x: scores.softmax(-1).max(-1).indices, True),
        (lambda scores, x: scores.argsort(-1)[:, :2], True),
        (lambda scores, x: scores - scores.max(-1, keepdim=True).values, False),
        (lambda scores, x: scores.max(0).indices, False),
        (lambda scores, x: (x + scores).topk(2).indices, False),
    ],
)
def test_what_counts_as_a_router(pick, is_router):
    model = Model(lambda m, x: pick(m.gate(x), x), gate=nn.Linear(16, 16))
    assert bool(reasons(explain(model, X))) == is_router


def test_a_graph_break_in_a_submodule_keeps_the_outer_names():
    class Body(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp(16, 16, 16)

        def forward(self, x):
            torch._dynamo.graph_break()
            return self.layers(x)

    with fp8_compile.capture() as report:
        fp8(Model(lambda m, x: m.body(x), body=Body()), exclude="body.layers.0")(X)
    assert rewritten(report) == ["body.layers.1"]
