"""Many patterns over many modules are matched in linear time, and to the same modules."""

import itertools

import pytest
from torch import nn

import fp8_compile
from fp8_compile.config import selection
from fp8_compile.stored.quantized_weight import QuantizedWeight


@pytest.mark.parametrize("form", ["layers.{}.proj", "layers.{}.*", "*.{}.pro?", "l*s.{}.[op]roj"])
@pytest.mark.parametrize("key", ["include", "exclude", "overrides"])
def test_quantize_tries_few_patterns_on_each_linear(monkeypatch, key, form):
    count, tried, covers = 200, [], selection.covers
    monkeypatch.setattr(selection, "covers", lambda *args: tried.append(args) or covers(*args))
    layers = [nn.ModuleDict({"proj": nn.Linear(2, 2)}) for _ in range(count)]
    globs = [form.format(index) for index in range(0, count, 2)]
    fp8_compile.quantize_(
        nn.ModuleDict({"layers": nn.ModuleList(layers)}),
        {key: dict.fromkeys(globs) if key == "overrides" else globs},
    )
    is_quantized = [isinstance(layer.proj.weight, QuantizedWeight) for layer in layers]
    assert is_quantized == [key == "include", key != "include"] * (count // 2)
    assert count // 2 <= len(tried) <= 3 * count


def test_the_index_finds_what_trying_every_glob_would():
    parts = ["", "a", "b.", "*", "?", "[ab]", "[!a]", "[]a]", "[!]", "[", "]", "_orig_mod."]
    globs = ["".join(three) for three in itertools.product(parts, repeat=3)]
    index = selection.Globs(globs)
    for fqn in ["", "a", "b.a", "b.b.aa", "a[ab]", "][", "b._orig_mod.a", "a[!]"]:
        assert index.covering(fqn) == [i for i, x in enumerate(globs) if selection.covers(x, fqn)]
