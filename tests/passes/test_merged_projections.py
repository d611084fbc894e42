"""Quantized projections of one input run as one matmul, and are still separate weights."""

import copy
import io
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from helpers import E4M3_DB, ONE_CARD, Model, fp8, nodes, randn, sqnr
from torch import nn

import fp8_compile
from fp8_compile import quantize_
from fp8_compile.ops.stacked import place_of, stacked

WIDTH, TOKENS = 256, 272


def attention_like(device, order="qkv"):
    def forward(m, x):
        return m.o(m.q(x) * torch.cat([m.k(x), m.v(x).sigmoid()], 1))

    widths = {"q": WIDTH, "k": WIDTH // 2, "v": WIDTH // 2, "o": WIDTH}
    names = dict.fromkeys([*order, "o"])
    parts = {name: nn.Linear(WIDTH, widths[name], bias=name != "k") for name in names}
    return Model(forward, **parts).to(device, torch.bfloat16).requires_grad_(False)


def served(model, x, **settings):
    """The result, and how many weights each merged matmul reads."""
    torch.compiler.reset()
    with fp8_compile.capture() as report, torch.no_grad():
        got = fp8(model, **settings)(x)
    return got, [len(node.args[0]) for node in nodes(report, torch.ops.fp8.stacked)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request):
    if request.param == "cpu":
        request.getfixturevalue("pretend_to_be")("sm90")
    return request.param


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
@pytest.mark.parametrize(("order", "merged"), [("qkv", [3]), ("vqk", [3]), ("qokv", [2])])
def test_neighbours_run_as_one_with_the_same_result(recipe, order, merged, card):
    model, x = attention_like(card, order), randn(TOKENS, WIDTH, device=card).detach()
    quantize_(model, {"recipe": recipe})
    got, counts = served(model, x)
    apart, none = served(copy.deepcopy(model), x)
    assert (counts, none) == (merged, [])
    assert sqnr(apart, got) > 40


def test_few_tokens_need_no_merge_and_a_dynamic_count_gets_one(card):
    quantize_(model := attention_like(card))
    x = randn(8, WIDTH, device=card).detach()
    (got, counts), (dynamic, dynamic_counts) = served(model, x), served(model, x, dynamic=True)
    assert (counts, dynamic_counts) == ([], [3]) and sqnr(got, dynamic) > 40


@pytest.mark.parametrize("way", ["load_checkpoint", "enable"])
def test_they_lie_together_after_loading_and_after_a_move(way, card, tmp_path):
    quantize_(source := attention_like(card))
    if way == "enable":
        model = fp8_compile.enable(copy.deepcopy(source))
    else:
        fp8_compile.save_checkpoint(source, tmp_path)
        fp8_compile.load_checkpoint(model := attention_like(card), tmp_path)
    data = [model.get_submodule(name).weight.qdata for name in "qkv"]
    whole = stacked(data)
    assert whole.data_ptr() == data[0].data_ptr()
    assert torch.equal(whole.float(), torch.cat([x.float() for x in data]))
    assert torch.equal(model.v.weight.dequantize(), source.v.weight.dequantize())


def test_each_weight_is_saved_and_written_alone(card):
    quantize_(model := attention_like(card))
    sizes = []
    for weight in (model.k.weight, copy.deepcopy(model.k.weight)):
        torch.save(weight, file := io.BytesIO())
        sizes.append(file.tell())
    assert place_of(model.k.weight.qdata) and sizes[0] == sizes[1]

    x, other = randn(TOKENS, WIDTH, device=card).detach(), attention_like(card)
    with torch.no_grad():
        (compiled := fp8(model))(x)
        model.load_state_dict(other.state_dict())
        assert sqnr(other(x), compiled(x)) > E4M3_DB - 4


@pytest.mark.gpu
def test_a_weight_can_be_sent_to_another_process():
    quantize_(model := attention_like("cuda"))
    assert len(ForkingPickler.dumps(model.k.weight)) < model.k.weight.qdata.nbytes


def test_code_that_was_compiled_for_neighbours_is_right_for_others(card):
    quantize_(model := attention_like(card))
    x, compiled = randn(TOKENS, WIDTH, device=card).detach(), fp8(model)
    with torch.no_grad():
        compiled(x)
        model.k.weight, model.v.weight = model.v.weight, model.k.weight
        assert sqnr(served(copy.deepcopy(model), x)[0], compiled(x)) > 40


@ONE_CARD
def test_the_weights_memory_is_not_reused(kernel_device):
    """The input of `o` has as many bytes as the merged weight, which is no longer read by then."""
    model = attention_like(kernel_device)
    model.o = nn.Linear(WIDTH // 2, WIDTH).to(model.q.weight)
    model.function = lambda m, x: m.q(x) * m.o(m.k(x) * m.v(x))
    quantize_(model)
    before = copy.deepcopy(model)
    x = randn(4 * WIDTH, WIDTH, device=kernel_device).detach()
    got, counts = served(model, x)
    assert counts == [3] and sqnr(served(before, x)[0], got) > 40
    assert all(
        torch.equal(a, b) for a, b in zip(*(m.parameters() for m in (before, model)), strict=True)
    )
