"""The pass finds a linear however it is written, and nothing else."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    Model,
    assert_close,
    decibels,
    explain,
    fp8,
    nodes,
    randn,
    reasons,
    rewritten,
    sqnr,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import fp8_compile

pytestmark = pytest.mark.usefixtures("no_codegen")

ALL = ("output", "grad_input", "grad_weight")


class Subclass(nn.Linear):
    pass


class ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


def using(function, *shape):
    return lambda: Model(lambda m, x: function(x, m.w), w=torch.randn(shape) / 8)


# Each takes [4, 24, 64] to 96 features.
SPELLINGS = {
    "Linear": lambda: nn.Linear(64, 96),
    "subclass": lambda: Subclass(64, 96),
    "Conv1D": lambda: Conv1D(96, 64),
    "F.linear": using(F.linear, 96, 64),
    "x @ w.T": using(lambda x, w: x @ w.T, 96, 64),
    "x @ w": using(lambda x, w: x @ w, 64, 96),
    "w @ x.T": using(lambda x, w: w @ x.flatten(0, 1).T, 96, 64),
    "w @ x.mT": using(lambda x, w: w @ x.mT, 96, 64),
    "einsum": using(lambda x, w: torch.einsum("bti,oi->bto", x, w), 96, 64),
    "einsum, weight first": using(lambda x, w: torch.einsum("oi,bti->bto", w, x), 96, 64),
    "einsum by heads": using(lambda x, w: torch.einsum("bti,hid->bhtd", x, w), 6, 64, 16),
    "tensordot": using(lambda x, w: torch.tensordot(x, w, dims=1), 64, 96),
    "rows of a fused weight": using(lambda x, w: F.linear(x, w[32:128]), 160, 64),
    "columns of a fused weight": using(lambda x, w: x @ w.chunk(2, 1)[1], 64, 192),
    "one of a stack": using(lambda x, w: x @ w[1], 3, 64, 96),
    "computed weight": using(lambda x, w: x @ (2 * w).T, 96, 64),
    "autograd.Function": using(lambda x, w: ByHand.apply(x.flatten(0, 1), w), 96, 64),
}


def plain(m, x):
    return m.inner(x)


def autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16, enabled=x.dtype == torch.float32):
        return m.inner(x)


def checkpointed(m, x):
    return checkpoint(m.inner, x, use_reentrant=False)


@pytest.mark.parametrize(
    ("spelling", "context"),
    [
        (spelling, context)
        for spelling in SPELLINGS
        for context in (plain, autocast, checkpointed)
        # A backward written by hand needs torch.amp's decorators to run under autocast.
        if (spelling, context) != ("autograd.Function", autocast)
    ],
)
def test_all_three_matmuls_are_rewritten(spelling, context):
    model, x = Model(context, inner=SPELLINGS[spelling]()), randn(4, 24, 64, dtype=torch.float32)
    with fp8_compile.capture() as report:
        compiled = fp8(model)
        assert_close(decibels(model, compiled, x))
    (op,) = report.ops
    assert (op.fqn, op.kind, op.matmuls, op.reason) == ("inner", "linear", ALL, None)
    assert (op.input_shape, op.weight_shape) == ((96, 64), (96, 64))
    got, expected = compiled(x), model(x)
    assert (got.dtype, got.shape, got.stride()) == (
        expected.dtype,
        expected.shape,
        expected.stride(),
    )


@pytest.mark.parametrize("weight_first", [False, True])
def test_a_frozen_weight_broadcast_over_a_batch(weight_first):
    model = using(lambda x, w: w @ x.mT if weight_first else F.linear(x, w), 96, 64)()
    model.requires_grad_(False)
    x = torch.randn(24, 4, 64).transpose(0, 1).requires_grad_()
    with fp8_compile.capture() as report:
        assert_close(decibels(model, fp8(model), x))
    assert report.ops[0].matmuls == ("output", "grad_input")


def test_a_batched_grad_weight_is_reported():
    model = using(lambda x, w: torch.bmm(x, w.expand(4, -1, -1)), 64, 96)()
    (op,) = explain(model, torch.randn(4, 24, 64, requires_grad=True), backward=True).ops
    assert op.matmuls == ("output", "grad_input") and "stays in high precision" in op.reason


@pytest.mark.parametrize("shape", [(96,), (1, 96), (32, 96), (1,), ()])
@pytest.mark.parametrize("factors", [{}, {"alpha": 2, "beta": 0.5}, {"beta": 0}])
def test_addmm_keeps_its_addend_and_factors(shape, factors):
    model = Model(
        lambda m, x: torch.addmm(m.bias, x, m.w, **factors),
        w=torch.randn(64, 96) / 8,
        bias=torch.randn(shape),
    )
    x = torch.randn(32, 64)
    with torch.no_grad():
        assert 27 < sqnr(model(x), fp8(model)(x)) < 40


@pytest.mark.parametrize("function", [F.linear, lambda x, w: w @ x])
def test_a_vector_as_input(function):
    model, x = using(function, 512, 256)(), randn(256, dtype=torch.float32)
    assert 27 < decibels(model, fp8(model), x)["output"] < 30


def test_a_thin_matmul_is_not_lost_to_a_decomposition():
    assert rewritten(explain(nn.Sequential(nn.Linear(8, 8)), torch.randn(1, 8))) == ["0"]


def test_a_function_with_the_weight_as_an_argument():
    x, weight = torch.randn(2, 64, 64)
    assert 27 < sqnr(x @ weight.T, fp8(lambda x, w: F.linear(x, w))(x, weight)) < 30


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("cross", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(training, cross, need_weights):
    attention = nn.MultiheadAttention(64, 4, batch_first=True).train(training)
    memory, padding = torch.randn(2, 24, 64), torch.arange(24).expand(2, 24) > 20

    def forward(m, x):
        other = memory if cross else x
        return m.attention(x, other, other, padding, need_weights)

    model, x = Model(forward, attention=attention), torch.randn(2, 24, 64)
    with fp8_compile.capture() as report, torch.set_grad_enabled(training):
        got, expected = fp8(model)(x), model(x)
    assert rewritten(report) == ["attention"] * (1 + cross) + ["attention.out_proj"]
    assert 22 < sqnr(expected[0], got[0]) < 30
    assert sqnr(expected[1], got[1]) > 25 if need_weights else got[1] is None


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("mask", ["none", "padding", "causal"])
def test_the_encoder_layers_inference_fast_path(norm_first, mask):
    layer = nn.TransformerEncoderLayer(
        64, 4, 128, activation="gelu", batch_first=True, norm_first=norm_first
    ).eval()
    masks = {
        "none": (),
        "padding": (None, torch.arange(24).expand(2, 24) > 15),
        "causal": (torch.ones(24, 24, dtype=torch.bool).triu(1),),
    }[mask]
    x = torch.randn(2, 24, 64)
    with torch.no_grad():
        torch.testing.assert_close(fp8(layer, recipe=None)(x, *masks), layer(x, *masks))
    names = ["self_attn", "self_attn.out_proj", "linear1", "linear2"]
    assert rewritten(explain(layer, x, *masks)) == names


def test_products_of_activations_are_left_alone():
    def forward(m, x):
        q, k = m.q(x), m.k(x)
        return (q @ k.T).softmax(-1) @ x + torch.einsum("ti,si->ts", q, k) @ x

    model = Model(forward, q=nn.Linear(32, 32), k=nn.Linear(32, 32))
    report = explain(model, torch.randn(32, 32, requires_grad=True), backward=True)
    assert [op.fqn for op in report.ops] == ["q", "k"]
    assert len(nodes(report, torch.ops.fp8.scaled_mm)) == 6


def test_a_buffer_such_as_rotary_frequencies_is_no_weight():
    model = Model(lambda m, positions: m.frequencies[None, :, None] @ positions[None, None])
    model.register_buffer("frequencies", torch.rand(32))
    assert explain(model, torch.arange(64.0)).ops == []


def test_scores_against_a_learned_query_are_left_alone():
    model = Model(
        lambda m, x: m.q(m.latents) @ x.T, q=nn.Linear(32, 32), latents=torch.randn(8, 32)
    )
    assert [op.fqn for op in explain(model, torch.randn(16, 32)).ops] == ["q"]


def test_a_product_of_weights_stays_exact_and_its_linear_is_rewritten():
    model = Model(lambda m, x: F.linear(x, m.a @ m.b), a=torch.randn(32, 4), b=torch.randn(4, 32))
    merge, linear = explain(model, torch.randn(16, 32)).ops
    assert "multiplies weights" in merge.reason and linear.rewritten


def test_float64_is_reported():
    report = explain(nn.Linear(16, 16).double(), torch.randn(4, 16).double())
    assert "torch.float64" in reasons(report)[""]


def test_linears_in_a_cond_are_reported():
    model = Model(
        lambda m, x: torch.cond(x.sum() > 0, m.a, m.b, (x,)),
        a=nn.Linear(16, 16),
        b=nn.Linear(16, 16),
    )
    found = reasons(explain(model, torch.randn(4, 16)))
    assert list(found) == ["a", "b"] and "cond" in found["a"]


@pytest.mark.parametrize("backward", [False, True])
def test_linears_in_a_nested_region_are_all_accounted_for(backward):
    region = torch.compiler.nested_compile_region(lambda layer, x: layer(x).relu())
    model = Model(
        lambda m, x: region(m.b, region(m.a, x)), a=nn.Linear(16, 16), b=nn.Linear(16, 16)
    )
    report = explain(model, torch.randn(4, 16, requires_grad=True), backward=backward)
    assert [op.fqn for op in report.ops] == ["a", "b"]
    assert all(op.rewritten or "invoke_subgraph" in op.reason for op in report.ops)


def test_a_grouped_matmul_whose_weight_is_no_stack_is_reported():
    model = Model(
        lambda m, x: F.grouped_mm(x, m.w.T, offs=torch.tensor([16, 48], dtype=torch.int32)),
        w=torch.randn(48, 32).bfloat16(),
    )
    (op,) = explain(model, torch.randn(2, 16, 32).bfloat16()).ops
    assert "not a stack" in op.reason


@pytest.mark.parametrize(
    "pick", [lambda w, keep: w * keep[:, None], lambda w, keep: w[keep.long()]]
)
def test_a_masked_or_sampled_weight(pick):
    inner = Model(lambda m, x, keep: F.linear(x, pick(m.w, keep)), w=torch.randn(32, 16))
    model = Model(lambda m, *args: m.inner(*args), inner=inner)
    assert rewritten(explain(model, torch.randn(4, 16), torch.ones(32))) == ["inner"]


def test_weights_and_activations_are_told_apart_across_a_graph_break():
    def forward(m, x):
        weight, keys = m.k.weight.bfloat16().T, m.k(x)
        torch._dynamo.graph_break()
        return F.linear(x, keys), x.bfloat16() @ weight

    model = Model(forward, k=nn.Linear(16, 16))
    report = explain(model, torch.randn(8, 16), backward=True)
    assert len(report.ops) == len(rewritten(report)) == 2
    assert report.graphs[1].graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_the_power_iteration_of_a_spectral_norm_stays_exact(norm):
    report = explain(nn.Sequential(norm(nn.Linear(16, 32))), torch.randn(4, 16), backward=True)
    assert [op.input_shape for op in report.ops if op.rewritten] == [(4, 16)]


def test_a_weight_that_the_call_overwrites_keeps_its_gradient():
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = m.layer(x)
        with torch.no_grad():
            m.layer.weight.mul_(-3)
        return y

    model, x = Model(forward, layer=nn.Linear(16, 16)), torch.randn(4, 16, requires_grad=True)
    assert "in place" in reasons(explain(model, x, backward=True))["layer"]
