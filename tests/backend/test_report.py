import gc
import weakref
from dataclasses import dataclass

import pytest
import torch
from expecttest import assert_expected_inline
from helpers import Model, compiles, explain, fp8, mlp, nodes, rewritten
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_compile
from fp8_compile.backend import eager_linears
from fp8_compile.config.recipes import ROLES
from fp8_compile.report import SOME_CALLS

pytestmark = pytest.mark.usefixtures("no_codegen")


def test_the_table():
    report = explain(
        mlp(16, 32, 48, 8),
        torch.ones(2, 4, 16),
        backward=True,
        exclude="2",
        overrides={"1": "rowwise_with_gw_hp"},
    )
    assert_expected_inline(
        str(report),
        """\
name  kind    input   weight   result
0     linear  8 x 16  32 x 16  rowwise: output, grad_weight
1     linear  8 x 32  48 x 32  rowwise_with_gw_hp: output, grad_input
2     linear  8 x 48  8 x 48   high precision: excluded by '2'
2 of 3 ops run in FP8.""",
    )


def blocks(depth):
    def forward(m, x):
        for layer in m.layers:
            x = layer(x)
        return x

    return Model(forward, layers=nn.ModuleList(mlp(16, 16) for _ in range(depth)))


def test_equal_blocks_fold_into_one_line():
    assert_expected_inline(
        str(explain(blocks(6), torch.ones(4, 16), exclude="layers.3")),
        """\
name                kind    input   weight   result
layers.{0-2,4-5}.0  linear  4 x 16  16 x 16  rowwise: output
layers.3.0          linear  4 x 16  16 x 16  high precision: excluded by 'layers.3'
5 of 6 ops run in FP8.""",
    )


def test_a_report_tells_what_ran_whenever_it_was_compiled_and_compiles_nothing():
    compiled, unused = fp8(mlp(16, 16, 16)), fp8(mlp(16, 32))
    for model in (compiled, unused):
        model(torch.ones(4, 16))
    before = compiles()
    with fp8_compile.capture() as report:
        assert str(report) == "No linear ran."
        compiled(torch.ones(4, 16))
        assert rewritten(report) == ["0", "1"]
    assert rewritten(report) == ["0", "1"] and compiles() == before


def test_a_linear_counts_once_over_calls_sizes_and_modes():
    model = Model(lambda m, x: m.layer(m.layer(x)), layer=nn.Linear(16, 16))
    compiled = fp8(model)
    with fp8_compile.capture() as report:
        with torch.no_grad():
            compiled(torch.ones(4, 16))
        for tokens in (4, 8):
            compiled(torch.ones(tokens, 16)).sum().backward()
    assert [(op.fqn, op.matmuls, op.reason) for op in report.ops] == [("layer", ROLES, None)]


def test_slices_of_one_weight_and_equal_names_in_two_models_count_apart():
    def forward(m, x):
        return sum(x @ part.T for part in m.weight.chunk(3))

    first, second = (fp8(Model(forward, weight=torch.randn(48, 16))) for _ in range(2))
    with fp8_compile.capture() as report:
        first(second(torch.ones(4, 16)))
    assert len(rewritten(report)) == 6


def test_a_linear_that_also_ran_eagerly_says_so():
    model = mlp(16, 16)
    with fp8_compile.capture() as report:
        fp8(model)(model(torch.ones(4, 16)))
    (op,) = report.ops
    assert op.rewritten and op.reason == f"{SOME_CALLS}: {eager_linears.NOT_COMPILED}"
    assert str(report).endswith("1 of 1 ops run in FP8, 1 of them only in some calls.")


def test_a_closed_report_holds_no_model_and_watches_nothing():
    model = mlp(16, 16)
    with fp8_compile.capture() as report:
        fp8(model)(model(torch.ones(4, 16)))
    weight = weakref.ref(model[0].weight)
    del model
    torch.compiler.reset()
    gc.collect()
    assert weight() is None and len(report.ops) == 1
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")


def test_a_checkpoint_with_a_side_effect_compiles_and_no_setting_stays_changed():
    calls = []

    def block(x):
        calls.append(1)
        return model.proj(x)

    model = Model(lambda _, x: checkpoint(block, x, use_reentrant=False), proj=nn.Linear(16, 16))
    x, settings = torch.ones(4, 16, requires_grad=True), torch._dynamo.config.get_config_copy()
    with fp8_compile.capture() as report:
        torch.compile(model, backend="fp8", fullgraph=True)(x).sum().backward()
    assert rewritten(report) == ["proj"] and calls == [1]
    assert torch._dynamo.config.get_config_copy() == settings
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match="Mutating a variable"):
        torch.compile(model, backend="eager", fullgraph=True)(x)


def test_captures_nest_and_end():
    with fp8_compile.capture() as outer:
        with fp8_compile.capture() as inner:
            fp8(mlp(16, 16))(torch.ones(4, 16))
        fp8(mlp(16, 16, 16))(torch.ones(4, 16))
    fp8(mlp(16, 16, 16, 16))(torch.ones(4, 16))
    assert (len(inner.ops), len(outer.ops)) == (1, 3)


def test_graphs_hold_backward_and_can_be_run():
    model, x = nn.Linear(16, 32, bias=False), torch.randn(4, 16)
    report = explain(model, x, backward=True)
    assert [type(graph).__mro__[1] for graph in report.graphs] == [torch.fx.GraphModule] * 2
    assert len(nodes(report, torch.ops.fp8.scaled_mm)) == 2
    assert torch.equal(report.graphs[0](model.weight.detach(), x)[0], fp8(model)(x))


def test_explain_leaves_everything_as_it_was():
    def forward(m, ids, x):
        m.calls += 1
        m.total = m.total + 1
        return {"out": m.layers(m.embed(ids) + x.mul_(2))}

    layers = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout())
    model = Model(forward, embed=nn.Embedding(8, 16, max_norm=0.5), layers=layers, calls=0)
    model.register_buffer("total", torch.zeros(()))
    layers[0].bias.grad = torch.ones(16)
    x = torch.ones(8, 16, requires_grad=True)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    generator = torch.get_rng_state()

    report = fp8_compile.explain(model, (torch.arange(8),), {"x": x}, backward=True)

    assert rewritten(report) == ["layers.0"]
    torch.testing.assert_close(dict(model.state_dict()), state, atol=0, rtol=0)
    assert model.calls == 0 and x.eq(1).all() and x.grad is None
    assert layers[0].weight.grad is None and layers[0].bias.grad.eq(1).all()
    assert torch.equal(torch.get_rng_state(), generator)


def test_explain_spends_none_of_the_models_recompiles():
    def forward(m, x):
        x = m.layers[0](x)
        torch._dynamo.graph_break()
        return m.layers[1](x)

    model = Model(forward, layers=mlp(16, 16, 16))
    for _ in range(10):
        assert len(explain(model, torch.ones(4, 16)).ops) == 2
    with fp8_compile.capture() as report:
        fp8(model)(torch.ones(4, 16))
    assert len(report.ops) == 2


def test_explain_takes_a_compiled_model():
    compiled = fp8(mlp(16, 16, 16))
    compiled(torch.ones(4, 16))
    assert rewritten(explain(compiled, torch.ones(4, 16), exclude="0")) == ["1"]


def test_explain_says_what_is_wrong():
    with pytest.raises(ValueError, match="args must be a tuple"):
        fp8_compile.explain(mlp(16, 16), {"input": torch.ones(4, 16)})
    with pytest.raises(ValueError, match="no tensor that the model returned has a gradient"):
        explain(mlp(16, 16).requires_grad_(False), torch.ones(4, 16), backward=True)


def test_explain_undoes_writes_to_parameters_and_to_a_cache():
    @dataclass
    class Box:
        value: torch.Tensor

    def forward(m, x, cache):
        with torch.no_grad():
            m.layer.weight.mul_(2)
        cache.value.add_(1)
        return Box(m.layer(x))

    model, cache = Model(forward, layer=nn.Linear(16, 16)), Box(torch.zeros(1))
    weight = model.layer.weight.detach().clone()
    assert len(explain(model, torch.ones(4, 16), cache, backward=True).ops) == 1
    assert torch.equal(model.layer.weight, weight) and cache.value == 0


def test_explain_runs_backward_through_a_reentrant_checkpoint():
    def inner(m, x):
        torch._dynamo.graph_break()
        return m.layer(x)

    model = Model(lambda m, x: checkpoint(inner, m, x * 2, use_reentrant=True), layer=mlp(16, 16))
    report = explain(model, torch.ones(4, 16, requires_grad=True), backward=True)
    assert report.graphs and all(p.grad is None for p in model.parameters())
