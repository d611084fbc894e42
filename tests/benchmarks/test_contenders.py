"""The benchmarks leave out, by name, what a card cannot run."""

import pytest
import torch

from benchmarks import contenders

pytest.importorskip("torchao")


def test_a_peer_that_refuses_the_card_is_left_out(monkeypatch, capsys):
    from torchao.quantization import quant_api

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for question in ("is_sm_at_least_89", "is_MI300"):
        monkeypatch.setattr(quant_api, question, lambda: False)
    assert not contenders.runs("torchao rowwise", "cpu")
    output = capsys.readouterr().out
    assert output.startswith("torchao rowwise is left out: AssertionError: Float8")


def test_a_peer_that_works_stays(capsys):
    assert contenders.runs("torchao weight_only", "cpu")
    assert contenders.trains_with_torchao("tensorwise", "cpu"), capsys.readouterr().out


def test_the_default_is_timed_apart_from_cached_copies():
    default, cached = (contenders.prepare(f"{way} rowwise", None) for way in ("fp8", "cached"))
    assert "cache_weights" not in default["options"] and cached["options"]["cache_weights"] is True


@pytest.mark.parametrize(("card", "recipes"), [("gfx90a", 1), ("gfx942", 3), ("gfx950", 3)])
def test_a_recipe_that_the_card_lacks_is_left_out(pretend_to_be, capsys, card, recipes):
    pretend_to_be(card)
    names = contenders.names(["rowwise", "tensorwise", "weight_only"], ("fp8", "quantize_"))
    assert len(list(filter(contenders.runs, names))) == 1 + 2 * recipes
    said = "quantize_ rowwise is left out: there are no FP8 matmuls for gfx90a"
    assert (said in capsys.readouterr().out) == (card == "gfx90a")


def test_sage_attention_takes_the_place_of_torchs(monkeypatch):
    graphs = []
    monkeypatch.setattr(contenders, "compile_fx", lambda x, _: graphs.append(x.graph) or torch.neg)

    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x, key=x, value=x, is_causal=True)

    torch.compile(attend, backend=contenders.with_sage_attention)(torch.ones(1, 1, 4, 8))
    (call,) = (node for node in graphs[0].nodes if node.op == "call_function")
    assert str(call.target) == "benchmarks.sage_attention.default" and call.args[3] is True
