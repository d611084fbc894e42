"""A head that feeds a cross-entropy, fused with it: values, spellings, and what is left alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import ONE_CARD, Model, fp8, nodes, planned, reasons, saved_tensors, sqnr, unreported
from torch import nn

import fp8_compile
from fp8_compile.config.selection import FUSED_HEAD
from fp8_compile.lowerings.head import softmax
from fp8_compile.ops.head import reference

WORDS, WIDTH = 203, 32


def plain(m, x, y):
    return F.cross_entropy(m.lm_head(x).flatten(0, 1).float(), y.flatten())


def head(function=plain, bias=False, dtype=torch.bfloat16, device="cpu"):
    lm_head = nn.Linear(WIDTH, WORDS, bias=bias)
    nn.init.normal_(lm_head.weight, 0.2, 0.3)
    return Model(function, lm_head=lm_head).to(device, dtype)


def batch(length=21, dtype=torch.bfloat16, device="cpu"):
    x, y = torch.randn(2, length, WIDTH).to(device, dtype), torch.randint(WORDS, (2, length))
    y[0, :3], y[1, 5:12] = -100, 7
    return x.requires_grad_(), y.to(device)


def outcome(model, x, y):
    loss = model(x, y)
    leaves = [leaf for leaf in (x, *model.parameters()) if leaf.requires_grad]
    upstream = torch.linspace(0.5, 2, loss.numel()).view(loss.shape).to(loss)
    return loss.detach(), *torch.autograd.grad(loss, leaves, upstream)


def exact(model, x, y):
    with unreported():
        x = x.detach().double().requires_grad_(x.requires_grad)
        return outcome(copy.deepcopy(model).double(), x, y)


def assert_fused(model, x, y, compiled=None, least=27):
    with fp8_compile.capture() as report:
        got = outcome(fp8(model) if compiled is None else compiled, x, y)
    assert [(op.fqn, op.rewritten, op.reason) for op in report.ops] == [
        ("lm_head", True, FUSED_HEAD)
    ]
    with unreported():
        assert [(a.dtype, a.shape) for a in got] == [
            (a.dtype, a.shape) for a in outcome(model, x, y)
        ]
    loss, *gradients = map(sqnr, exact(model, x, y), got)
    assert loss > 42 and min(gradients) > least, (loss, gradients)
    return report


def shifted(m, x, y):
    logits = m.lm_head(x)[..., :-1, :].contiguous()
    return nn.CrossEntropyLoss()(logits.view(-1, logits.size(-1)), y[:, 1:].reshape(-1))


def capped(m, x, y):
    logits = 3.0 * torch.tanh(m.lm_head(x) / 3.0)
    return F.cross_entropy(logits.float().view(-1, WORDS), y.view(-1))


def per_token(m, x, y):
    losses = F.cross_entropy(m.lm_head(x).float().transpose(1, 2), y, reduction="none")
    return losses * losses.detach().neg().exp().add(1)


def weighted(m, x, y):
    weights = torch.linspace(0, 2, WORDS, device=x.device, dtype=x.dtype)
    return F.cross_entropy(m.lm_head(x).permute(0, 2, 1), y, weight=weights)


SPELLINGS = {
    "plain": plain,
    "shifted": shifted,
    "capped": capped,
    "per token": per_token,
    "class weights": weighted,
    "sum over a count": lambda m, x, y: (
        F.cross_entropy(m.lm_head(x).float().view(-1, WORDS), y.view(-1), reduction="sum")
        / (y >= 0).sum()
    ),
    "smoothed and scaled": lambda m, x, y: F.cross_entropy(
        m.lm_head(x).float().mul(0.7).flatten(0, 1), y.flatten(), label_smoothing=0.2
    ),
    "another ignore_index": lambda m, x, y: F.cross_entropy(
        m.lm_head(x).flatten(0, 1).float(), y.flatten().abs(), ignore_index=7
    ),
    "nll_loss": lambda m, x, y: F.nll_loss(
        F.log_softmax(m.lm_head(x).float(), dim=-1).reshape(-1, WORDS), y.flatten()
    ),
    "matmul": lambda m, x, y: F.cross_entropy(
        (x @ m.lm_head.weight.T + m.lm_head.bias).flatten(0, 1).float(), y.flatten()
    ),
    "last token": lambda m, x, y: F.cross_entropy(m.lm_head(x)[:, -1].float(), y[:, -1]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_fused(name, quick_device):
    model = head(
        SPELLINGS[name], bias=name in ("matmul", "smoothed and scaled"), device=quick_device
    )
    report = assert_fused(model, *batch(device=quick_device))
    assert report.ops[0].matmuls == ("grad_input", "grad_weight")
    assert not nodes(report, torch.ops.aten.mm) and not nodes(report, torch.ops.aten.addmm)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(softmax, "CHUNK", 16)
    monkeypatch.setattr(softmax, "SPAN", 32)
    monkeypatch.setattr(reference, "GROUP", 64)
    with fp8_compile.compat.aot.rerun_joint_passes():
        yield


@pytest.mark.parametrize(("function", "length"), [(plain, 21), (capped, 75)])
def test_the_kernels_over_several_chunks(function, length, kernel_device, small_chunks):
    assert_fused(head(function, device=kernel_device), *batch(length, device=kernel_device))


@pytest.mark.parametrize("length", [21, 75])
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise_with_gw_hp", "blockwise"])
def test_the_backward_matmuls_follow_the_recipe(recipe, length, quick_device, small_chunks):
    model = head(SPELLINGS["smoothed and scaled"], device=quick_device)
    x, y = batch(length, device=quick_device)
    report = assert_fused(model, x, y, fp8(model, recipe=recipe))
    is_exact = sqnr(exact(model, x, y)[2], outcome(fp8(model, recipe=recipe), x, y)[2]) > 46
    assert is_exact == ("grad_weight" not in report.ops[0].matmuls) == recipe.endswith("hp")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_types(dtype, quick_device, small_chunks):
    assert_fused(head(dtype=dtype, device=quick_device), *batch(75, dtype, quick_device))


def test_autocast(quick_device):
    def function(m, x, y):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.float32):
            return F.cross_entropy(m.lm_head(x).flatten(0, 1), y.flatten())

    model = head(function, bias=True, dtype=torch.float32, device=quick_device)
    assert_fused(model, *batch(21, torch.float32, quick_device))


def test_one_compile_serves_any_number_of_tokens(quick_device, small_chunks):
    model = head(shifted, device=quick_device)
    compiled = fp8(model, dynamic=True)
    assert_fused(model, *batch(21, device=quick_device), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_fused(model, *batch(75, device=quick_device), compiled)


def test_a_frozen_head_and_a_frozen_input(quick_device):
    model, (x, y) = head(device=quick_device), batch(device=quick_device)
    assert assert_fused(model, x.detach(), y).ops[0].matmuls == ("grad_weight",)
    assert assert_fused(model.requires_grad_(False), x, y).ops[0].matmuls == ("grad_input",)


def test_a_tied_weight_gets_both_gradients(quick_device):
    model = head(lambda m, x, y: plain(m, x + m.table(y.abs()), y), device=quick_device)
    model.table = nn.Embedding(WORDS, WIDTH, _weight=model.lm_head.weight)
    model.table.weight, (x, y) = model.lm_head.weight, batch(device=quick_device)
    assert min(map(sqnr, exact(model, x, y), outcome(fp8(model), x, y))) > 27


def test_an_offset_in_all_logits_costs_no_accuracy(quick_device):
    model, (x, y) = head(device=quick_device), batch(device=quick_device)
    with torch.no_grad():
        model.lm_head.weight[:, 0], x[..., 0] = -1.0, 120.0
    wanted, rounded, got = exact(model, x, y), outcome(model, x, y), outcome(fp8(model), x, y)
    assert sqnr(wanted[0], got[0]) > 65 > sqnr(wanted[0], rounded[0])


def test_rare_words_and_frequent_ones_keep_their_gradients(quick_device):
    model, (x, y) = head(device=quick_device), batch(600, device=quick_device)
    with torch.no_grad():
        model.lm_head.weight[:, 0], model.lm_head.weight[0, 0], x[..., 0] = 0, -1, 10
    y[:] = 7
    wanted, got = exact(model, x, y)[2], outcome(fp8(model), x, y)[2]
    assert wanted[0].norm() < 1e-6 * wanted[7].norm()
    assert sqnr(wanted[0], got[0]) > 25 and sqnr(wanted[7], got[7]) > 45


@ONE_CARD
def test_nan_is_not_hidden_and_an_ignored_token_spoils_nothing(kernel_device):
    model, (x, y) = head(per_token, device=kernel_device), batch(device=kernel_device)
    with torch.no_grad():
        x[0, 0] = -1e9
    assert_fused(model, x, y, compiled := fp8(model))
    with torch.no_grad():
        x[1, 1, 1] = torch.inf
    losses, grad_input, grad_weight = outcome(compiled, x, y)
    assert losses.isnan().nonzero().tolist() == [[1, 1]] and grad_weight.isnan().all()
    assert grad_input.isnan().any(2).nonzero().tolist() == [[1, 1]]


@pytest.mark.parametrize("length", [21, 75])
def test_a_batch_with_no_target_has_zero_gradients(length, quick_device, small_chunks):
    x, y = batch(length, device=quick_device)
    loss, *gradients = outcome(fp8(head(device=quick_device)), x, torch.full_like(y, -100))
    assert loss.isnan() and not any(gradient.any() for gradient in gradients)


def test_equal_probabilities_do_not_bias_the_sum_over_tokens(quick_device):
    model = head(bias=True, dtype=torch.float32, device=quick_device)
    prior, (x, _) = 1 / torch.arange(1.0, WORDS + 1), batch(4096, torch.float32, quick_device)
    with torch.no_grad():
        model.lm_head.weight.normal_(0, 1e-3), model.lm_head.bias.copy_(prior.log()), x.add_(1)
    y = torch.multinomial(prior, 8192, True).view(2, -1).to(quick_device)
    assert min(map(sqnr, exact(model, x, y), outcome(fp8(model), x, y))) > 22


@pytest.mark.slow
def test_a_second_compile_comes_from_the_cache():
    model, given, counts = head(shifted), batch(), torch._dynamo.utils.counters["aot_autograd"]
    before = counts["autograd_cache_bypass"]
    outcome(fp8(model), *given)
    torch.compiler.reset()
    hits = counts["autograd_cache_hit"]
    outcome(fp8(model), *given)
    assert (counts["autograd_cache_bypass"], counts["autograd_cache_hit"]) == (before, hits + 1)


def test_a_target_outside_the_vocabulary_is_an_error(no_codegen):
    x, y = batch()
    with pytest.raises(RuntimeError, match="neither a row of the head nor ignore_index"):
        fp8(head())(x, y.clamp_min(-1))


def test_no_logits_are_saved(quick_device, small_chunks):
    def largest(length):
        model, given = head(device=quick_device), batch(length, device=quick_device)
        return max(x.nbytes for x in saved_tensors(fp8(model, dynamic=False), *given))

    assert largest(32) == 64 * WORDS and largest(150) == 300 * WIDTH * 2


UNFUSED = {
    "also read by argmax": lambda m, x, y: (
        F.cross_entropy(z := m.lm_head(x[0]), y[0]) + 0 * z.argmax(1).sum()
    ),
    "one word for each token": lambda m, x, y: F.cross_entropy(
        m.lm_head(x[0]), F.one_hot(y[0].abs(), WORDS).to(x.dtype)
    ),
    "several losses": lambda m, x, y: (
        F.cross_entropy(z := m.lm_head(x[0]), y[0]) + F.cross_entropy(z, y[1])
    ),
    "no log_softmax": lambda m, x, y: F.nll_loss(m.lm_head(x[0]), y[0]),
    "does not run over the vocabulary": lambda m, x, y: F.cross_entropy(
        m.lm_head(x), y[:, :1].clamp(0, 5).expand(-1, WORDS)
    ),
    "label smoothing together with a cap": lambda m, x, y: F.cross_entropy(
        m.lm_head(x[0]).tanh(), y[0], label_smoothing=0.1
    ),
    "may change its weight in place": lambda m, x, y: (
        m.lm_head.bias.detach().mul_(1),
        plain(m, x, y),
    )[1],
}


@pytest.mark.parametrize("reason", UNFUSED)
def test_what_cannot_be_fused_is_reported_and_right(reason, no_codegen):
    model, (x, y) = head(UNFUSED[reason], True, dtype=torch.float32), batch(dtype=torch.float32)
    with fp8_compile.capture() as report:
        got = outcome(fp8(model), x, y)
    assert reason in reasons(report)["lm_head"]
    torch.testing.assert_close(got, [y.float() for y in exact(model, x, y)])


@pytest.mark.parametrize(
    ("options", "matmuls"),
    [
        ({"quantize_head": False}, ()),
        ({"exclude": "lm_head"}, ()),
        ({"recipe": "weight_only"}, ()),
        ({"quantize_head": True}, ("grad_input", "grad_weight")),
        ({"quantize_head": "plain"}, ("output", "grad_input", "grad_weight")),
    ],
)
def test_the_options_that_do_not_fuse(options, matmuls, no_codegen):
    report = fp8_compile.explain(head(), batch(), options=options, backward=True)
    assert [op.matmuls for op in report.ops] == [matmuls]


def test_explain_measures_both_gradients(no_codegen):
    model, (x, y) = head(capped), batch()
    (op,) = fp8_compile.explain(model, (x, y), backward=True, accuracy=True).ops
    _, *wanted = map(sqnr, exact(model, x, y), outcome(fp8(model), x, y))
    assert [op.sqnr["grad_input"], op.sqnr["grad_weight"]] == pytest.approx(wanted, abs=0.5)


@pytest.mark.parametrize(("tokens", "is_fused"), [(8192, True), (128, False)])
def test_it_is_fused_only_where_that_is_faster(tokens, is_fused, pretend_to_be):
    pretend_to_be("sm90")
    with torch.device("meta"):
        model = Model(plain, lm_head=nn.Linear(2048, 128256, bias=False)).bfloat16()
        x, y = torch.empty(1, tokens, 2048).bfloat16(), torch.empty(1, tokens, dtype=torch.int64)
    with planned() as report:
        torch.compile(model, backend="fp8")(x.requires_grad_(), y)
    assert [op.rewritten for op in report.ops] == [is_fused]


def test_a_perfect_prediction_has_no_gradient_on_average(quick_device):
    model = head(dtype=torch.float32, device=quick_device)
    x = torch.zeros(1, WORDS, WIDTH, device=quick_device, requires_grad=True)
    fp8(model)(x, torch.arange(WORDS, device=quick_device)[None]).backward()
    # With the target's row exact, the rounding errors of the others leave 0.03.
    assert x.grad.sum(1).norm() < 0.003 * x.grad.norm()
