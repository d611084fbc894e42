"""explain(accuracy=True)."""

import ast
import math

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from helpers import E4M3_DB, Model, fp8, mlp, nodes, randn, results, rewritten, sqnr
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_compile
from fp8_compile.config.recipes import RECIPES
from fp8_compile.ops import measure_error


def measure(model, *args, backward=False, **options):
    options = {"force": True, **options}
    return fp8_compile.explain(model, args, options=options, backward=backward, accuracy=True)


def cancelling_linear(width=64):
    """Its outputs are small differences of large products, where its inputs' mean is large."""
    layer = nn.Linear(width, width, bias=False)
    layer.weight.data -= layer.weight.data.mean(1, keepdim=True)
    return layer


def pasted(report):
    line = next(line for line in str(report).splitlines() if '"exclude"' in line)
    return ast.literal_eval(f"{{{line}}}")


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_figures_are_those_of_an_ordinary_compile(quick_device, recipe):
    layer = nn.Linear(256, 128, bias=False).to(quick_device, torch.bfloat16)
    x, grad_output = randn(128, 256, device=quick_device), randn(128, 128, device=quick_device)
    report = measure(lambda x: (layer(x) * grad_output).sum(), x, backward=True, recipe=recipe)
    exact, got = (results(m, x, grad_output) for m in (layer, fp8(layer, recipe=recipe)))
    names = {"output": "output", "grad_input": "input", "grad_weight": "weight"}
    (op,) = report.ops
    expected = {role: sqnr(exact[names[role]], got[names[role]]) for role in op.matmuls}
    assert op.sqnr == pytest.approx(expected, abs=0.05) and 23 < min(expected.values()) < 33
    assert list(op.flushed) == list(op.matmuls) and max(op.flushed.values()) < 0.001
    assert report.exclude == [] and "No op is inaccurate" in str(report)


def test_generated_code_is_measured_and_no_other_compile_changes(device):
    model, x = mlp(64, 64, 64, bias=False).to(device), randn(64, 64, device=device).float()
    before = fp8(model)(x)
    report = measure(model, x, backward=True, **{"triton.cudagraphs": True})
    assert [len(op.sqnr) for op in report.ops] == [3, 3]
    assert all(abs(db - E4M3_DB) < 1.5 for op in report.ops for db in op.sqnr.values())
    torch.compiler.reset()
    with fp8_compile.capture() as later:
        assert torch.equal(fp8(model)(x), before)
    assert not nodes(later, torch.ops.fp8.compare) and not measure_error._watched
    assert later.exclude is None and not any(op.sqnr or op.flushed for op in later.ops)


@pytest.mark.usefixtures("no_codegen")
class TestOnTheCpu:
    def test_the_table(self):
        model = Model(
            lambda m, x: m.c(m.b(m.a(x) + 30)),
            a=nn.Linear(64, 64),
            b=cancelling_linear(),
            c=nn.Linear(64, 8),
        )
        assert_expected_inline(
            str(measure(model, torch.randn(32, 64), exclude="c")),
            """\
name  kind    input    weight   SQNR     flushed  result
a     linear  32 x 64  64 x 64  28.9 dB  0.0%     rowwise: output
b     linear  32 x 64  64 x 64  -4.9 dB  0.0%     rowwise: output
c     linear  32 x 64  8 x 64                     high precision: excluded by 'c'
2 of 3 ops run in FP8.

worst first  matmul  SQNR     flushed
b            output  -4.9 dB  0.0%
a            output  28.9 dB  0.0%
To keep the inaccurate ops in high precision, put this in the options:
    "exclude": ['c', 'b']""",
        )

    def test_the_pasted_list_mends_the_model_and_spares_the_rest(self):
        def forward(m, x):
            x = m.parts["b[0]*"](m.parts["b0"](x) + 30)
            return m.again(m.parts["b0x"](m.shared(x + 30)) + 30) + m.skipped(x)

        parts = {"b[0]*": cancelling_linear(), "b0": nn.Linear(64, 64), "b0x": nn.Linear(64, 64)}
        shared, x = cancelling_linear(), torch.randn(32, 64)
        model = Model(
            forward, parts=nn.ModuleDict(parts), shared=shared, again=shared, skipped=mlp(64, 64)
        )
        report = measure(model, x, exclude="skipped")
        assert pasted(report) == {"exclude": report.exclude}
        assert sorted(report.exclude) == ["parts.b[[]0][*]", "shared", "skipped"]
        with fp8_compile.capture() as mended, torch.no_grad():
            assert sqnr(model(x), fp8(model, **pasted(report))(x)) > 28
            assert rewritten(mended) == ["parts.b0", "parts.b0x"]
            assert sqnr(model(x), fp8(model, exclude="skipped")(x)) < 10

    def test_it_says_what_else_a_pattern_covers(self):
        outer = Model(
            lambda m, x: m.inner(F.linear(x + 30, m.weight)),
            weight=cancelling_linear().weight.data,
            inner=nn.Linear(64, 64),
        )
        report = measure(nn.Sequential(outer), torch.randn(32, 64))
        assert report.exclude == ["0"] and "also leaves out ['0.inner']" in str(report)

    @pytest.mark.parametrize(("size", "backward"), [(1e-20, False), (1e20, True)])
    def test_flushed_inputs_count_though_sqnr_hides_them(self, size, backward):
        x = torch.randn(10, 40) * size
        x[0] *= 1e9
        x[5:] = 0
        model = mlp(40, 64, bias=False)
        report = measure(model, x, recipe="tensorwise", backward=backward)
        assert report.ops[0].flushed["output"] == pytest.approx(4 / 5)
        assert report.ops[0].sqnr["output"] > 25 and report.exclude == ["0"]
        assert measure(model, x).exclude == []

    @pytest.mark.parametrize("recipe", ["rowwise", "weight_only"])
    @pytest.mark.parametrize("cache_weights", [True, False])
    def test_flushed_values_of_a_slice_of_a_weight(self, recipe, cache_weights):
        weight = torch.ones(64, 32)
        weight[16:24, 0] = 1e9
        model = Model(lambda m, x: torch.bmm(x, m.w[16:32].T.expand(3, -1, -1)), w=weight)
        report = measure(model, torch.randn(3, 4, 32), recipe=recipe, cache_weights=cache_weights)
        assert report.ops[0].flushed == {"output": pytest.approx(31 / 64)}

    def test_the_gradient_is_that_of_the_loss(self):
        def forward(m, x):
            logits = m.layer(x)
            return {"loss": 1e-6 * (logits * scales).sum(), "logits": logits}

        scales = torch.ones(64).index_fill(0, torch.tensor(0), 1e9)
        model = Model(forward, layer=nn.Linear(64, 64))
        (op,) = measure(model, randn(32, 64).float(), backward=True).ops
        assert op.flushed["grad_input"] == pytest.approx(63 / 64)

    def test_blocks_that_share_a_graph_show_their_worst_call(self):
        def forward(m, x):
            for block in m.blocks:
                x = block(x)
                torch._dynamo.graph_break()
            return x

        layers = nn.Linear(64, 64), cancelling_linear(), nn.Linear(64, 64)
        blocks = [Model(lambda m, x: m.proj(x.sin() + 30), proj=layer) for layer in layers]
        model, x = Model(forward, blocks=nn.ModuleList(blocks)), torch.randn(32, 64)
        report = measure(model, x)
        assert report.exclude == ["proj"]
        with torch.no_grad():
            assert sqnr(model(x), fp8(model, **pasted(report))(x)) > 100

    def test_checkpointing_and_autocast_change_no_figure(self):
        layers, x = mlp(64, 64, 64), randn(32, 64).float()
        with torch.autocast("cpu", torch.bfloat16):
            plain, recomputed = (
                measure(f, x, backward=True).ops
                for f in (layers, lambda x: checkpoint(layers, x, use_reentrant=False))
            )
        assert plain == recomputed and [len(op.sqnr) for op in plain] == [3, 3]

    def test_values_that_are_not_finite_or_all_zero(self):
        model, x = mlp(64, 64, bias=False), torch.randn(32, 64)
        x[0, 0] = math.inf
        assert abs(measure(model, x).ops[0].sqnr["output"] - E4M3_DB) < 1.5
        assert measure(model, x, recipe="tensorwise").ops[0].sqnr["output"] == -math.inf
        report = measure(model, x * math.nan)
        assert report.exclude == [] and "nothing finite" in str(report)
        (op,) = measure(model, torch.zeros(32, 64)).ops
        assert op.sqnr == {"output": math.inf} and op.flushed["output"] < 0.001

    @pytest.mark.parametrize("format", ["fp8", "int8", "int4", "int2"])
    def test_tables(self, format):
        model = Model(
            lambda m, ids: (m.plain(ids), m.bag(ids), m.off(ids)),
            plain=nn.Embedding(50, 64),
            bag=nn.EmbeddingBag(50, 64),
            off=nn.Embedding(50, 64),
        )
        ids, options = torch.randint(50, (8, 4)), {"embedding": format, "exclude": "off"}
        report = measure(model, ids, **options)
        with torch.no_grad():
            expected = list(map(sqnr, model(ids), fp8(model, **options)(ids)))[:2]
        assert [op.sqnr["output"] for op in report.ops[:2]] == pytest.approx(expected)
        assert not report.ops[2].sqnr and report.exclude == ["off"]

    def test_a_table_that_flushes(self):
        model = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 64))
        model[0].weight.data[:, 0] = 1e9
        report = measure(model, torch.arange(50), embedding="fp8")
        assert report.ops[0].flushed["output"] == pytest.approx(63 / 64) and "0" in report.exclude

    def test_a_stored_weight_counts_as_exact(self):
        model = mlp(64, 64, bias=False)
        fp8_compile.quantize_(model, {"force": True})
        assert 30.5 < measure(model, torch.randn(32, 64)).ops[0].sqnr["output"] < 33

    def test_a_model_inside_a_function_is_left_as_it_was(self):
        model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout())
        x, state = torch.randn(8, 16), {k: v.clone() for k, v in model.state_dict().items()}
        generator = torch.get_rng_state()
        report = measure(lambda x: model(x), x, backward=True)
        assert list(report.ops[0].sqnr) == ["output", "grad_weight"]
        torch.testing.assert_close(dict(model.state_dict()), state, atol=0, rtol=0)
        assert all(p.grad is None for p in model.parameters())
        assert torch.equal(torch.get_rng_state(), generator)

    def test_rows_after_the_last_group_do_not_count(self):
        report = measure(mlp(16, 16), torch.randn(4, 16))
        original, result = torch.ones(4, 2), torch.tensor([[1.1], [1.1], [0], [0]]).expand(4, 2)
        key = measure_error.watch(report.ops[0], "output", [None])
        measure_error.compare(result, original, [original], [result], torch.tensor([1, 2]), key)
        (op,) = measure_error.with_figures(report.ops)
        assert op.sqnr == {"output": pytest.approx(20)}
        assert op.flushed == {"output": 0}
