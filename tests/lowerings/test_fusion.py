"""Quantize kernels that run the ops in front of them."""

import linecache
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import ONE_CARD, Model, block_format, fp8, randn, results, sqnr
from torch import nn
from torch._inductor.utils import fresh_cache
from torch.utils.checkpoint import checkpoint

from fp8_compile.compat import aot
from fp8_compile.config import devices
from fp8_compile.ops import fused_quantize
from fp8_compile.ops import linear as linear_ops
from fp8_compile.passes import pipeline
from fp8_compile.passes.common import fuse_quantize
from fp8_compile.passes.graph import pointwise_chain
from fp8_compile.passes.linear import merge_backward

PRODUCERS = {
    "gated": lambda a, b: F.silu(a) * b,
    "gelu": lambda a, b: F.gelu(a),
    "tanh gelu": lambda a, b: F.gelu(a, approximate="tanh"),
    "squared relu": lambda a, b: F.relu(a).float() ** 2,
    "small": lambda a, b: (a * 1e-9).tanh(),
    "masked": lambda a, b: torch.where(a > 0, b, -a.abs()) - 0.25,
    "lines": lambda a, b: (a - b[0, 0]) / (b[..., :1].abs() + 1) * b[0, 0, 0],
    "halves": lambda a, b: a[..., :40].sigmoid() * a[..., 40:],
    "reshaped": lambda a, b: (a.view(3, 23, 2, 40).exp().flatten(2) + b.abs()).reciprocal(),
}


@pytest.fixture
def programs(monkeypatch):
    """The program of each `fused` node, as it is made."""
    found, run = [], pipeline.run

    def noting(stage, graph, context):
        run(stage, graph, context)
        nodes = graph.find_nodes(op="call_function", target=fused_quantize.fused)
        found.extend(fused_quantize.Program.parse(node.args[2]) for node in nodes)

    monkeypatch.setattr(pipeline, "run", noting)
    with aot.rerun_joint_passes():
        yield found


def quantizing(producer, dtype):
    def function(a, b):
        x = producer(a, b).flatten(0, 1)
        rows, columns = linear_ops.amax(x, ["rows", "columns"])
        return linear_ops.quantize(x, rows, dtype, True, False), linear_ops.quantize(
            x, columns, dtype, True, True
        )

    return function


def assert_same_values(got, expected):
    """A last bit of `exp` may move a value by a step of FP8, though hardly ever."""
    for (data, scale), (their_data, their_scale) in zip(got, expected, strict=True):
        assert torch.equal(scale.cpu(), their_scale)
        assert (data.cpu().float() != their_data.float()).float().mean() < 2e-3


@pytest.mark.parametrize("name", PRODUCERS)
def test_a_producer_runs_in_the_kernel(kernel_device, programs, monkeypatch, name):
    monkeypatch.setattr(fuse_quantize, "_pays", lambda *_: True)
    function = quantizing(PRODUCERS[name], devices.facts(torch.device(kernel_device)).e4m3)
    a, b = torch.randn(2, 3, 23, 80).bfloat16()
    got = fp8(function)(a.to(kernel_device, copy=True), b.to(kernel_device, copy=True))
    assert_same_values(got, function(a, b))
    assert [bool(program.steps) for program in programs] == [True, True]


@pytest.mark.parametrize(
    "producer",
    [
        lambda a, b: torch.add(a, b, alpha=3),
        lambda a, b: torch.div(a, b, rounding_mode="floor"),
        lambda a, b: torch.where(a > 0.3, a, b),
        lambda a, b: a * b[0],
        lambda a, b: a * b[:, :1],
        lambda a, b: a * b.transpose(0, 1).contiguous().transpose(0, 1),
        lambda a, b: a * b.float().sum(),
        lambda a, b: a.int() * b,
        lambda a, b: a * a.size(0),
        lambda a, b: (a[:1, :1] * 2).expand(a.shape).clone(),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_what_a_kernel_cannot_do_is_left_in_the_graph(pretend_to_be, producer, dynamic):
    pretend_to_be("sm90")
    function = quantizing(producer, torch.float8_e4m3fn)
    a, b = (torch.randn(3, 23, 80).bfloat16() for _ in "ab")
    a[0, 0, 0] = 0.3
    for x in (a, b) if dynamic else ():
        torch._dynamo.mark_dynamic(x, 0)
    assert_same_values(fp8(function)(a, b), function(a, b))


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@ONE_CARD
def test_a_gelu_is_right_over_the_whole_range(kernel_device, approximate):
    # As a row of its own, each value is its own amax.
    a = torch.arange(-(2**15), 2**15, 7).short().view(torch.bfloat16)[:, None].float().repeat(1, 2)

    def function(a):
        return linear_ops.amax(F.gelu(a, approximate=approximate), ["rows", "columns"])

    with mock.patch.object(fuse_quantize, "_pays", lambda *_: True):
        got = fp8(function)(a.to(kernel_device))[0].cpu()
    x = a[:, :1].double()
    exact, is_number = F.gelu(x, approximate=approximate).abs(), x.isfinite()
    assert torch.equal(got.isfinite(), is_number)
    assert ((got - exact).abs() <= 3e-7 * x.abs() + 1e-37)[is_number].all()


@ONE_CARD
def test_a_ratio_of_exponentials_is_right_until_they_overflow(kernel_device):
    a = torch.tensor([-20.0, 0, 87, 88, 88.5])[:, None].repeat(1, 2)

    def function(a):
        return linear_ops.amax(a.exp() / (1 + a.exp()), ["rows", "columns"])

    with mock.patch.object(fuse_quantize, "_pays", lambda *_: True):
        got = fp8(function)(a.to(kernel_device))[0].cpu()
    torch.testing.assert_close(got, a[:, :1].sigmoid(), rtol=2e-5, atol=0)


@pytest.mark.parametrize(
    ("dim", "widths", "is_read_apart"),
    [(1, (128, 48, 16), True), (1, (5, 70), True), (0, (3, 130, 20), True), (1, (16,) * 4, False)],
)
@ONE_CARD
def test_a_matrix_is_read_from_its_parts(kernel_device, programs, dim, widths, is_read_apart):
    inner = quantizing(
        lambda a, _: a.view(1, *a.shape), devices.facts(torch.device(kernel_device)).e4m3
    )

    def function(parts):
        return inner(torch.cat(parts, dim), None)

    parts = [torch.randn((n, 37)[:: 1 - 2 * dim]).bfloat16() * n for n in widths]
    assert_same_values(fp8(function)([x.to(kernel_device) for x in parts]), function(parts))
    assert [x.joined for x in programs] == [dim if is_read_apart else None] * 2


GATE_RECIPES = ("rowwise", "tensorwise", "blockwise")


def gated_mlp():
    layers = {"gate": nn.Linear(48, 144, False), "up": nn.Linear(48, 144, False)}
    return Model(
        lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x)), **layers, down=nn.Linear(144, 48)
    ).bfloat16()


@pytest.mark.parametrize(
    ("kernel_device", "recipe"),
    [
        *(("sm90", recipe) for recipe in GATE_RECIPES),
        ("gfx942", "rowwise"),
        *(pytest.param("cuda", recipe, marks=pytest.mark.gpu) for recipe in GATE_RECIPES),
    ],
    indirect=["kernel_device"],
)
@pytest.mark.slow
def test_both_gradients_of_a_gate_come_from_one_kernel(
    kernel_device, programs, monkeypatch, recipe
):
    model, x = gated_mlp().to(kernel_device), randn(2, 35, 48, device=kernel_device)
    got = results(fp8(model, recipe=recipe), x)
    assert max(len({job.value for job in program.jobs}) for program in programs) >= 2
    torch.compiler.reset()
    monkeypatch.setattr(pointwise_chain.Producers, "of", lambda *_: None)
    monkeypatch.setattr(merge_backward, "find", lambda _: [])
    apart = results(fp8(model, recipe=recipe), x)
    assert all(sqnr(apart[name], got[name]) > 45 for name in got)


@ONE_CARD
def test_a_checkpointed_input_is_transposed_from_its_bytes(kernel_device, programs, monkeypatch):
    monkeypatch.setattr(devices, "ONE_READ_MIN_ROWS", 1)
    inner = nn.Sequential(nn.SiLU(), nn.Linear(512, 16))
    model = Model(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=inner)
    model, x = model.to(kernel_device).bfloat16(), randn(21, 512, device=kernel_device)
    got, exact = results(fp8(model), x), results(model, x)
    assert all(sqnr(exact[name], got[name]) > 26 for name in got)
    jobs = [job for program in programs for job in program.jobs]
    assert [job.op for job in jobs].count("quantize_rows") == 2
    assert [job.amax for job in jobs if job.op == "quantize_transposed"] == [-1, -1]


def test_a_matrix_that_is_written_anyway_is_read(pretend_to_be, programs):
    pretend_to_be("sm90")
    inner = quantizing(lambda a, b: a, torch.float8_e4m3fn)
    fp8(lambda a, b: (x := a * b, inner(x, b)))(*torch.randn(2, 3, 23, 80))
    assert programs and not any(program.steps for program in programs)


def test_a_matrix_made_from_anothers_copy_gets_its_own_kernel(pretend_to_be, programs):
    pretend_to_be("sm90")

    def function(a):
        settings = block_format((1, 128)), torch.float8_e4m3fn, False, False
        first = linear_ops.quantize_blocks(a * 2, *settings)
        back = linear_ops.dequantize_weight(*first, 80, block_format((1, 128)), a.dtype)
        return first, linear_ops.quantize_blocks(a + back, *settings)

    a = torch.randn(23, 80).bfloat16()
    assert_same_values(fp8(function)(a), function(a))
    assert [len(program.jobs) for program in programs] == [1, 1]


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
@ONE_CARD
def test_the_amax_kernel_also_sums_a_gradient_for_its_bias(kernel_device, programs, recipe):
    model = nn.Sequential(nn.Linear(48, 80), nn.SiLU()).to(kernel_device).bfloat16()
    x, grad_output = randn(150, 48, device=kernel_device), randn(150, 80, device=kernel_device)
    got, exact = (results(run, x, grad_output) for run in (fp8(model, recipe=recipe), model))
    assert sqnr(exact["0.bias"], got["0.bias"]) > 26
    (summing,) = [program for program in programs if program.jobs[-1].op == "sum"]
    assert summing.steps


@ONE_CARD
def test_a_bias_with_a_token_count_that_depends_on_data(kernel_device):
    model = Model(lambda m, x: m.layer(x[x[:, 0] > 0]), layer=nn.Linear(32, 32))
    model, x = model.to(kernel_device).bfloat16(), randn(70, 32, device=kernel_device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        got, exact = results(fp8(model), x), results(model, x)
    assert all(sqnr(exact[name], got[name]) > 26 for name in got)


def test_a_producer_with_a_saved_mask(kernel_device, programs):
    function = quantizing(
        lambda a, mask: a * mask * 1.25, devices.facts(torch.device(kernel_device)).e4m3
    )
    a, mask = torch.randn(3, 23, 80).bfloat16(), torch.rand(3, 23, 80) < 0.8
    assert_same_values(
        fp8(function)(a.to(kernel_device), mask.to(kernel_device)), function(a, mask)
    )
    assert all(program.steps for program in programs)


@pytest.mark.parametrize(
    ("name", "extent", "columns", "jobs"),
    [
        ("gelu", "rows", 4200, ["quantize_rows"]),
        ("gated", "rows", 520, ["quantize_rows"]),
        ("tanh gelu", "tensor", 520, ["amax", "quantize"]),
    ],
)
@ONE_CARD
def test_a_slow_activation_is_not_left_to_inductor(
    kernel_device, programs, monkeypatch, name, extent, columns, jobs
):
    monkeypatch.setattr(devices, "ONE_READ_MIN_ROWS", 1)

    def function(a):
        x = PRODUCERS[name](*a.chunk(2, 1))
        return [
            linear_ops.quantize(x, *linear_ops.amax(x, [extent]), torch.float8_e4m3fn, True, False)
        ]

    a = torch.randn(9, 2 * columns).bfloat16()
    assert_same_values(fp8(function)(a.to(kernel_device)), function(a))
    assert [x.jobs[0].op for x in programs if x.steps] == jobs


@ONE_CARD
@pytest.mark.parametrize("order", [1, -1])
def test_an_activation_inside_a_cat_runs_in_the_kernel(kernel_device, programs, order):
    def function(m, other, x):
        return m.out(torch.cat([other, F.gelu(x, approximate="tanh")][::order], -1))

    model = Model(function, out=nn.Linear(560, 32)).to(kernel_device, torch.bfloat16)
    given = [randn(2, 65, width, device=kernel_device) for width in (112, 448)]
    with torch.no_grad():
        assert 27 < sqnr(model(*given), fp8(model)(*given)) < 30
    assert [(x.joined, x.steps[-1].op) for x in programs] == [(1, "in_columns")]


def test_a_gradient_that_an_adapter_reads_is_quantized_from_memory(pretend_to_be, programs):
    def function(m, x):
        return F.silu(m.base(x) + 2 * m.up(m.down(x)))

    pretend_to_be("sm90")
    parts = {"base": (32, 512), "down": (32, 8), "up": (8, 512)}
    model = Model(function, **{name: nn.Linear(*x, bias=False) for name, x in parts.items()})
    model.base.requires_grad_(False)
    results(fp8(model.bfloat16(), include="base"), randn(128, 32))
    assert [x.steps for x in programs if x.jobs[0].op == "quantize_rows"] == [[]]


def test_a_costly_producer_is_not_run_twice(pretend_to_be, programs):
    pretend_to_be("sm90")
    results(fp8(nn.Sequential(nn.Linear(48, 80), nn.GELU(), nn.GELU()).bfloat16()), randn(150, 48))
    assert programs and not any(program.steps for program in programs)


def test_a_kernel_is_written_again_after_the_caches_folder_has_gone(kernel_device):
    function = quantizing(lambda a, b: a, devices.facts(torch.device(kernel_device)).e4m3)
    a = torch.randn(1, 16, 32)
    for _ in range(2):
        torch.compiler.reset()
        with fresh_cache():
            assert_same_values(fp8(function)(a.to(kernel_device), None), function(a, None))
            linecache.clearcache()
