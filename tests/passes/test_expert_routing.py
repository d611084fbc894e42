"""The gathers, activations and scatters around experts are fused, and keep their values."""

import random
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from expert_helpers import ROUTINGS, K, decibels, ends_of, routed, sorted_by_expert, swiglu
from helpers import Model, assert_close, fp8, nodes, randn, results, saved_activations
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from fp8_compile.compat import inductor
from fp8_compile.passes.experts import fuse_producers, routing

ops, aten = torch.ops.fp8, torch.ops.aten


@pytest.fixture(autouse=True)
def on_hopper(pretend_to_be):
    pretend_to_be("sm90")


@contextmanager
def lowered():
    """As a report, with the graphs that all the passes have left."""
    report, generate = SimpleNamespace(graphs=[]), inductor.generate_code

    def keep(graph, *args, **kwargs):
        report.graphs.append(graph)
        return generate(graph, *args, **kwargs)

    with mock.patch.object(inductor, "generate_code", keep):
        yield report


@contextmanager
def unfused():
    torch.compiler.reset()
    with (
        mock.patch.object(fuse_producers, "trace", lambda *_, **__: None),
        mock.patch.object(routing, "as_route", lambda _: None),
    ):
        yield
    torch.compiler.reset()


def assert_as_unfused(model, x, least=45, **options):
    """The scatters add in bfloat16, and the sums that replace them in float32."""
    with unfused():
        expected = results(fp8(model, **options), x)
    with lowered() as report:
        got = results(fp8(model, **options), x)
    assert min(decibels(expected, got).values()) > least, decibels(expected, got)
    return report, got


def scatters(report):
    """Those of whole rows."""
    found = (
        x for op in (aten.index_put, aten.index_add, aten.scatter_add) for x in nodes(report, op)
    )
    return [x for x in found if x.meta["val"].shape[1:] == (K,)]


@pytest.mark.parametrize(
    ("name", "recipe"), [(name, "rowwise") for name in ROUTINGS] + [("by_inverse", "tensorwise")]
)
def test_routing_writes_no_sorted_rows_in_high_precision(name, recipe):
    model, x = routed(name)
    report, got = assert_as_unfused(model, x, recipe=recipe)
    assert_close(decibels(results(model, x), got), expected=23, within=3)
    fused = ops.gather_groups, ops.quantize_produced, ops.sum_runs, ops.sum_columns
    # The gradient of strided slices is written.
    produced = 3 + (recipe == "tensorwise") - (name == "by_index_add")
    assert [len(nodes(report, op)) for op in fused] == [recipe == "rowwise", produced, 2, 1]
    assert not scatters(report)


@pytest.mark.parametrize("name", ["by_inverse", "by_index_copy"])
def test_forward_saves_the_two_products_and_no_masked_or_reordered_copy(name):
    model, x = routed(name)
    with lowered() as report:
        saved = saved_activations(fp8(model), x)
    assert sorted(y.shape[1] for y in saved if y.shape[:1] == (140,) and y.numel() > 140) == [K, 96]
    (output,) = report.graphs[0].graph.find_nodes(op="output")
    assert set(nodes(report, ops.grouped_mm)[:2]) <= set(output.all_input_nodes)


def test_one_compile_routes_any_count_of_tokens_in_a_checkpoint():
    def forward(m, x):
        torch._check(x.size(0) == m.picks.size(0))
        return checkpoint(ROUTINGS["by_inverse"], m, x, use_reentrant=False)

    with lowered() as report:
        for tokens in (30, 200):
            model, x = routed("by_inverse", tokens)
            model.function = forward
            # A parameter's or a buffer's size is static.
            vars(model).update(picks=model._buffers.pop("picks"))
            vars(model).update(gates=model._parameters.pop("gates").detach())
            for y in (x, model.picks, model.gates):
                torch._dynamo.mark_dynamic(y, 0)
            with torch._dynamo.config.patch(force_nn_module_property_static_shapes=False):
                got = results(fp8(model), x)
            assert_close(decibels(results(model, x), got), expected=23, within=3)
    assert len(report.graphs) == 2 and len(nodes(report, ops.sum_runs)) == 2
    assert not scatters(report)


@pytest.mark.parametrize(
    "tokens",
    [
        lambda order: order.clamp(max=99) // 2,
        lambda order: order // 3,
        lambda order: order.float().sort().values.long().flip(0) // 4,
    ],
    ids=["no permutation", "uneven runs", "a sort's values"],
)
def test_a_scatter_that_may_repeat_or_skip_rows_stays(tokens):
    def forward(m, x):
        order, ends = sorted_by_expert(m, x)
        return torch.zeros_like(x).index_add(0, tokens(order), swiglu(m, x[tokens(order)], ends))

    model, x = routed("by_index_copy")
    model.function, model.gates.requires_grad = forward, False
    report, _ = assert_as_unfused(model, x)
    assert len(scatters(report)) == 2


def test_a_gathered_row_out_of_range_fails_and_a_negative_one_counts_from_the_end():
    model = Model(
        lambda m, x: F.grouped_mm(x[m.rows], m.w.mT, offs=m.ends), w=torch.randn(2, 32, K)
    ).bfloat16()
    model.register_buffer("rows", torch.randint(-20, 20, (50,)))
    model.register_buffer("ends", ends_of((30, 20)))
    report, _ = assert_as_unfused(model, x := randn(20, K))
    assert len(nodes(report, ops.gather_groups)) == 1
    model.rows[3] = 20
    with pytest.raises(IndexError):
        fp8(model)(x)


def random_rows(rng, m, x, width, depth):
    """A matrix of 48 rows, from ops that a kernel may or may not be able to do."""

    def inner(columns=width):
        return random_rows(rng, m, x, columns, depth - 1)

    if depth == 0 or width > 128:
        first = rng.randrange(x.size(1) - width + 1)
        return rng.choice(
            [
                lambda y: y,
                lambda y: y[:12][m.order // 4],
                lambda y: y[:12].unsqueeze(1).expand(12, 4, width).reshape(48, width),
            ]
        )(x[:, first : first + width])
    return rng.choice(
        [
            lambda: inner()[m.order],
            lambda: inner() * inner(),
            lambda: F.silu(inner()) + 1,
            lambda: inner().float().pow(3).clamp(-9, 9).bfloat16(),
            lambda: inner() * m.column.unsqueeze(1),
            lambda: inner() - m.row[:width],
            lambda: inner() * m.row[0],
            lambda: inner().masked_fill((m.column > 1).unsqueeze(1), rng.choice([0, 1, 0.3])),
            lambda: (inner().reshape(12, 4, width) * m.column[:4, None]).reshape(48, width),
            lambda: (inner().reshape(12, 4, width) + inner()[:4]).reshape(48, width),
            lambda: inner(2 * width).chunk(2, -1)[rng.randrange(2)],
            lambda: inner(2 * width)[:, rng.randrange(2) :: 2],
            lambda: inner(width + 8)[:, -width:],
            lambda: torch.cat([inner(width // 2), inner(width - width // 2)], 1),
            lambda: torch.cat([inner(3), inner(width - 3)], -1) if width > 4 else inner(),
            lambda: inner().reshape(24, 2 * width).flip(0).reshape(48, width),
        ]
    )()


def random_program(seed):
    """A traced graph, so that Dynamo need not follow the choices."""
    model = Model(None, w=torch.randn(2, 16, 64)).bfloat16()
    model.register_buffer("order", torch.randperm(48))
    model.register_buffer("ends", ends_of((20, 28)))
    for name, length in (("column", 48), ("row", 300)):
        model.register_buffer(name, torch.randn(length).bfloat16())
    x = torch.randn(48, 300).bfloat16()

    def rows(x, order, column, row):
        given = mock.Mock(order=order, column=column, row=row)
        return random_rows(random.Random(seed), given, x, 64, 4).contiguous()

    traced = make_fx(rows)(x, model.order, model.column, model.row)
    model.function = lambda m, x: F.grouped_mm(
        traced.forward(x, m.order, m.column, m.row), m.w.mT, offs=m.ends
    )
    return model, x


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 40), marks=pytest.mark.slow)])
def test_a_traced_matrix_gets_the_bytes_of_the_written_one(seeds):
    fused = 0
    for seed in seeds:
        model, x = random_program(seed)
        with unfused():
            expected = results(fp8(model), x)
        with lowered() as report:
            torch.testing.assert_close(results(fp8(model), x), expected, rtol=0, atol=0)
        fused += len(nodes(report, ops.quantize_produced) + nodes(report, ops.gather_groups))
    assert fused >= len(seeds) / 4
