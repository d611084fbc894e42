"""`export`, against the backend's own results."""

import io
import math
import subprocess
import sys

import pytest
import torch
from helpers import Model, fp8, mlp, sqnr
from tiny_models import output, tiny
from torch import nn
from torch.export import Dim

import fp8_compile
from fp8_compile import export, quantize_
from fp8_compile.config import devices
from fp8_compile.config.recipes import RECIPES
from fp8_compile.config.weight_format import Scheme
from fp8_compile.stored.quantized_weight import QuantizedWeight

TOKENS = ({1: Dim.DYNAMIC},)
SCALED_MM = torch.ops.aten._scaled_mm.default


def calls(program, op=SCALED_MM):
    assert not [node for node in program.graph.nodes if "fp8" in str(node.target).split(".")[:1]]
    return program.graph.find_nodes(op="call_function", target=op)


@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [("rowwise", torch.bfloat16), ("tensorwise", torch.float32), ("weight_only", torch.bfloat16)],
)
@torch.no_grad()
def test_it_gives_the_backends_results_for_any_token_count(quick_device, recipe, dtype):
    model = mlp(100, 40).to(quick_device, dtype)
    x = torch.randn(2, 50, 100).to(quick_device, dtype)
    program = export(
        model, (x[:, :7].contiguous(),), options={"recipe": recipe}, dynamic_shapes=TOKENS
    )
    assert type(model[0].weight) is nn.Parameter and type(model[0]) is nn.Linear
    assert len(calls(program)) == (recipe != "weight_only")
    assert sum(x.nbytes for x in program.state_dict.values()) < 0.9 * model[0].weight.nbytes
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    quantize_(model, {"recipe": recipe})
    for tokens in (50, 1):
        assert sqnr(fp8(model)(x[:, :tokens]), loaded(x[:, :tokens].contiguous())) > 45


@torch.no_grad()
def test_linears_share_a_quantized_input_until_it_is_written():
    class Projections(nn.ModuleList):
        def forward(self, x):
            x = x * 2
            early = [self[0](x), self[1](x)]
            return torch.stack([*early, self[2](x.add_(1))])

    model, x = Projections(nn.Linear(32, 32) for _ in range(3)), torch.randn(8, 32)
    program = export(model, (x,))
    first, second, third = (node.args[0] for node in calls(program))
    assert first is second is not third
    assert sqnr(model(x), program.module()(x)) > 25


@pytest.mark.parametrize("form", ["plain", "transposed", "picked"])
@torch.no_grad()
def test_a_contiguous_residual_stream_is_written_out(form):
    class Stream(nn.ModuleList):
        def forward(self, x):
            x = {"plain": x, "transposed": x.T, "picked": x[x[:, 0] > 0]}[form]
            for layer in self:
                x = x + layer(x)
            return x

    model, x = Stream(nn.Linear(32, 32) for _ in range(3)), torch.randn(32, 32)
    program = export(model, (x,))
    assert len(calls(program, torch.ops.aten.as_strided.default)) == 2 * (form != "transposed")
    for given in (x, x.T):
        assert sqnr(model(given), program.module()(given)) > 25


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("llama", 7), ("gpt2", 9)])
def test_a_language_model_however_it_was_prepared(name, count, no_codegen):
    model, inputs = tiny(name, torch.float32, **{"num_hidden_layers": 1} if name == "llama" else {})
    options = {"quantize_head": name == "gpt2" and "plain"}
    if name == "llama":
        quantize_(model)
        fp8_compile.enable(model)
        options = None
    shapes = {"input_ids": {1: Dim.DYNAMIC}, "use_cache": None}
    program = export(model, kwargs=inputs, options=options, dynamic_shapes=shapes)
    assert len(calls(program)) == count
    inputs["input_ids"] = inputs["input_ids"][:, :11].contiguous()
    got = output(program.module(), inputs)
    # The enabled model runs the same matmuls, and the float one shows their rounding.
    low, high = (45, math.inf) if name == "llama" else (20, 40)
    assert low < sqnr(output(model, inputs), got) <= high


@torch.no_grad()
def test_attentions_slices_of_one_weight_and_autocast():
    def forward(m, x, memory):
        with torch.autocast("cpu"):
            return m.layer(m.attention(x, memory, memory)[0])

    layer = nn.TransformerEncoderLayer(24, 2, 40, batch_first=True)
    model = Model(forward, attention=nn.MultiheadAttention(24, 2, batch_first=True), layer=layer)
    x, memory = torch.randn(2, 2, 8, 24)
    program = export(model.eval(), (x, memory))
    assert len(calls(program)) == 7
    assert 22 < sqnr(model(x, memory), program.module()(x, memory)) < 45


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_a_checkpoints_input_scale_or_bound_clips_but_hides_no_infinity(static):
    model, x = mlp(64, 32), torch.randn(16, 64)
    scheme = (
        Scheme(recipe=RECIPES["tensorwise"])
        if static
        else Scheme(recipe=RECIPES["rowwise"], input_bound=1.0)
    )
    weight = QuantizedWeight.of(model[0].weight, scheme)
    weight.input_scale = torch.tensor([1 / 448]) if static else None
    model[0].weight = nn.Parameter(weight, requires_grad=False)
    x[0, 0], x[1] = math.inf, 0
    got = export(model, (x,)).module()(x)
    assert not got[0].isfinite().any() and torch.equal(got[1], model[0].bias)
    assert sqnr(model(x.clamp(-1, 1))[2:], got[2:]) > 30


def test_a_long_sum_is_fast_only_if_the_weights_signs_are_mixed():
    sizes = {"mixed": 4096, "positive": 4096, "halves": 4096, "short": 1024, "long": 16400}
    layers = {name: nn.Linear(k, 16) for name, k in sizes.items()}
    for name in ("positive", "halves", "short"):
        layers[name].weight.data[3].abs_()
    layers["halves"].weight.data[3, 2048:].neg_()
    model = Model(lambda m, x: [y(x[:, : y.in_features]) for y in m.children()], **layers)
    found = calls(export(model, (torch.ones(2, 16400),)))
    assert [node.args[7:] == (True,) for node in found] == [True, False, False, True, False]


def test_a_card_gets_the_vendors_row_scales(monkeypatch):
    monkeypatch.setattr(devices, "_architecture", lambda _: "sm90")
    program = export(
        mlp(32, 48).bfloat16(), (torch.ones(1, 4, 32).bfloat16(),), dynamic_shapes=TOKENS
    )
    ((_, right, left_scale, right_scale, *_),) = (node.args for node in calls(program))
    assert right.meta["val"].stride() == (1, 32)
    assert (left_scale.meta["val"].size(1), right_scale.meta["val"].shape) == (1, (1, 48))


def with_weight(function, **parts):
    return Model(function, layer=nn.Linear(16, 16), **parts)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (mlp(16, 16), {"recipe": "blockwise"}, "take 0: its scheme, 'blockwise'"),
        (mlp(16, 16), {"recipe": None}, "no FP8"),
        (
            with_weight(None, table=nn.Embedding(4, 16)),
            {"embedding": "int8"},
            "table: it is a packed",
        ),
        (
            with_weight(None, moe=Model(None, w=torch.ones(2, 4, 4), is_transposed=False)),
            {},
            "moe: it holds experts",
        ),
        (with_weight(lambda m, x: x @ m.layer.weight), {}, "cannot run layer in FP8"),
        (
            with_weight(lambda m, x: torch.cond(x.sum() > 0, m.layer, torch.sin, (x,))),
            {},
            "torch.cond",
        ),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(model, options, message):
    with pytest.raises(ValueError, match=message):
        export(model, (torch.ones(4, 16),), options=options)


RUN_PACKAGE = """
import sys, torch
x, expected = torch.load(sys.argv[2])
got = torch._inductor.aoti_load_package(sys.argv[1])(x)
assert "fp8_compile" not in sys.modules
assert (got - expected).float().norm() < 0.02 * expected.float().norm()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "recipe"),
    [
        ("cpu", "rowwise"),
        pytest.param("cuda", "rowwise", marks=pytest.mark.gpu),
        pytest.param("cuda", "tensorwise", marks=pytest.mark.gpu),
    ],
)
def test_its_aotinductor_package_runs_with_torch_alone(device, recipe, tmp_path):
    if device == "cpu" and torch.__version__ < "2.12":
        pytest.skip("this torch's C++ wrapper for the CPU does not declare the FP8 types")
    model = nn.Sequential(nn.Linear(100, 64), nn.GELU(), nn.Linear(64, 40)).to(
        device, torch.bfloat16
    )
    x = torch.randn(2, 50, 100).to(device, torch.bfloat16)
    program = export(
        model, (x[:, :7].contiguous(),), options={"recipe": recipe}, dynamic_shapes=TOKENS
    )
    package = torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "a.pt2")
    )
    with torch.no_grad():
        torch.save((x, program.module()(x)), tmp_path / "case.pt")
    subprocess.run([sys.executable, "-c", RUN_PACKAGE, package, tmp_path / "case.pt"], check=True)
