"""What is quantized once, and what is kept for backward."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import Model, explain, fp8, mlp, nodes, randn, saved_activations, sqnr
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fp8_compile
from fp8_compile.config.recipes import RECIPES

pytestmark = pytest.mark.usefixtures("no_codegen")

fp8_ops = torch.ops.fp8


def qkv():
    return Model(lambda m, x: m.q(x) * m.k(x) * m.v(x), **{n: nn.Linear(32, 48) for n in "qkv"})


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("case", ["plain", "autocast", "strided"])
def test_an_input_is_quantized_once_for_all_its_readers(backward, case):
    x = torch.randn(5, 2, 32).transpose(0, 1) if case == "strided" else torch.randn(2, 5, 32)
    with torch.autocast("cpu", enabled=case == "autocast"):
        report = explain(qkv(), x.requires_grad_(), backward=backward)

    def of_input(op):
        return [n for n in nodes(report, op) if n.args[0].meta["val"].shape == (10, 32)]

    assert len(of_input(fp8_ops.amax)) == 1
    assert len(of_input(fp8_ops.quantize)) == 1
    assert len(of_input(fp8_ops.quantize_transposed)) == backward


def test_readers_with_different_recipes_get_their_own_copies():
    report = explain(qkv(), torch.randn(10, 32), overrides={"v": "tensorwise"}, cache_weights=False)
    q, k, v = (node.args[0] for node in nodes(report, fp8_ops.scaled_mm))
    assert q is k and q is not v


def test_slices_of_one_tensor_are_not_mistaken_for_each_other():
    def forward(m, x):
        return [m.layer(part) for part in (x[:16], x[16:], x[::2], x[:16].T, x[:16].half().float())]

    model, x = Model(forward, layer=nn.Linear(16, 16)), torch.randn(32, 16)
    with torch.no_grad():
        for got, part in zip(fp8(model)(x), model(x), strict=True):
            torch.testing.assert_close(got, part, atol=0.15, rtol=0)
    assert len(nodes(explain(model, x, cache_weights=True), fp8_ops.quantize)) == 5


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("autocast", "checkpointed"),
    [(None, False), (None, True), (torch.bfloat16, True), (torch.float16, True)],
)
def test_backward_keeps_no_copy_of_a_weight_where_autograd_keeps_none(
    recipe, autocast, checkpointed
):
    def forward(m, x):
        for _ in range(2):
            x = checkpoint(m.layers, x, use_reentrant=False) if checkpointed else m.layers(x)
        return x

    compiled = fp8(Model(forward, layers=mlp(128, 256, 128)), recipe=recipe)
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        saved = saved_activations(compiled, torch.randn(16, 128, requires_grad=True))
    assert saved and max(tensor.numel() for tensor in saved) <= 16 * 256


def test_backward_keeps_an_activations_fp8_copy_alone():
    saved = saved_activations(fp8(mlp(64, 128, 96).bfloat16()), randn(32, 64))
    matrices = sorted((t.dtype, *t.shape) for t in saved if t.dim() == 2 and t.size(1) > 1)
    assert matrices == [(torch.float8_e4m3fn, 64, 32), (torch.float8_e4m3fn, 128, 32)]


def test_an_activation_that_is_kept_anyway_gets_no_saved_copy():
    model = Model(lambda m, x: m.layer(x.softmax(-1).tanh()), layer=nn.Linear(64, 64))
    saved = saved_activations(fp8(model), torch.randn(32, 64, requires_grad=True))
    assert saved and all(tensor.dtype == torch.float32 for tensor in saved)


def test_a_norm_with_a_trained_bias_gets_no_saved_copy():
    saved = saved_activations(
        fp8(nn.Sequential(nn.LayerNorm(64), mlp(64, 64))), torch.randn(32, 64)
    )
    assert saved and all(tensor.dtype == torch.float32 for tensor in saved)


@pytest.mark.parametrize("when", ["before", "after", "between the passes"])
@pytest.mark.parametrize("part", ["input", "weight"])
def test_backward_does_not_read_a_buffer_that_has_changed(when, part):
    def update(m, now):
        if when == now:
            (m.shift.data if "between" in now else m.shift).mul_(0.5).add_(1)

    def forward(m, x):
        update(m, "before")
        with torch.autocast("cpu", torch.float16):
            x = F.gelu(m.first(x))
            y = (
                F.linear(x - m.shift, m.weight)
                if part == "input"
                else F.linear(x, m.weight + m.shift)
            )
        update(m, "after")
        return y

    model = Model(forward, first=nn.Linear(32, 32), weight=torch.randn(32, 32))
    model.register_buffer("shift", torch.randn(32))
    x, gradient = torch.randn(2, 48, 32)
    ours = copy.deepcopy(model)
    for m, run in ((model, model), (ours, fp8(ours))):
        y = run(x)
        update(m, "between the passes")
        y.backward(gradient.half())
    pairs = zip(model.parameters(), ours.parameters(), strict=True)
    assert all(sqnr(exact.grad, got.grad) > 20 for exact, got in pairs)


def test_a_policy_that_saves_matmuls_is_honoured():
    def matmuls_run(policy):
        def forward(m, x):
            return checkpoint(lambda x: m.layer(x).sin(), x, use_reentrant=False, **policy)

        model = Model(forward, layer=nn.Linear(32, 32, bias=False))
        with fp8_compile.capture() as report:
            fp8(model)(torch.randn(16, 32, requires_grad=True)).sum().backward()
        return len(nodes(report, fp8_ops.scaled_mm))

    save_mm = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    assert matmuls_run({}) == 4
    assert matmuls_run({"context_fn": save_mm}) == 3


@pytest.mark.parametrize(
    ("tokens", "n_in", "fast_accum", "expected"),
    [
        (48, 16384, None, [None, True, False]),
        (48, 16385, None, [False, True, False]),
        (16385, 16, True, [True, True, True]),
        (48, 16, False, [True, True, False]),
    ],
)
def test_fast_accumulation_is_for_short_sums_with_a_weight(tokens, n_in, fast_accum, expected):
    recipe = {"base": "rowwise", "grad_weight": {"fast_accum": fast_accum}}
    x = torch.ones(1, n_in).expand(tokens, n_in).requires_grad_()
    report = explain(nn.Linear(n_in, 32), x, backward=True, recipe=recipe)
    fast = {n.meta["val"].shape: n.args[-1] for n in nodes(report, fp8_ops.scaled_mm)}
    assert [fast[shape] for shape in ((tokens, 32), (tokens, n_in), (32, n_in))] == expected


def test_a_sum_over_a_dynamic_token_count_is_precise():
    with fp8_compile.capture() as report:
        fp8(mlp(16, 32), dynamic=True)(torch.randn(24, 16)).sum().backward()
    assert [node.args[-1] for node in nodes(report, fp8_ops.scaled_mm)] == [True, False]
