"""Experts run in FP8 however they are written, each as if it were a linear of its own."""

import pytest
import torch
import torch.nn.functional as F
from expert_helpers import (
    SIZES,
    SPELLINGS,
    STACKED,
    K,
    N,
    as_loop,
    decibels,
    exact,
    experts,
    routed,
)
from helpers import (
    E4M3_DB,
    ONE_OPERAND_DB,
    Model,
    assert_close,
    explain,
    fp8,
    nodes,
    planned,
    randn,
    results,
    saved_activations,
    sqnr,
)
from torch.utils.checkpoint import checkpoint
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import fp8_compile
from fp8_compile.config.recipes import RECIPES

ALL = ("output", "grad_input", "grad_weight")


@pytest.mark.parametrize(
    ("spelling", "by_columns"),
    [(s, False) for s in SPELLINGS] + [(s, True) for s in ("F.grouped_mm", "picked")],
)
def test_all_three_matmuls_are_rewritten(spelling, by_columns, no_codegen):
    model, x = experts(spelling, by_columns=by_columns)
    with fp8_compile.capture() as report:
        got = results(fp8(model), x)
    assert_close(decibels(exact(model, x), got))
    assert not got["w"][1].any() or spelling in STACKED
    (op,) = report.ops
    assert (op.matmuls, op.reason) == (ALL, None)
    assert (op.input_shape, op.weight_shape) == ((192, K), (N, K))
    # The input and the gradient are quantized once, and the weights once for each pass. Autograd
    # would save picked weights, so forward makes both their copies.
    assert len(nodes(report, torch.ops.fp8.quantize_groups)) == 4 - ("picked" in spelling)
    assert not nodes(report, torch.ops.aten.bmm) + nodes(report, torch.ops.aten._grouped_mm)


@pytest.mark.parametrize(
    ("spelling", "recipe"), [("F.grouped_mm", name) for name in RECIPES] + [("bmm", "tensorwise")]
)
def test_each_expert_is_quantized_as_a_linear_of_its_own(spelling, recipe, no_codegen):
    model, x = experts(spelling, None if spelling in STACKED else (140, 20))
    with torch.no_grad():
        model.w[0] *= 1e6
        x[: model.sizes[0]] *= 1e-6
    expected = results(fp8(as_loop(model), recipe=recipe), x)
    got = results(fp8(model, recipe=recipe), x)
    for name in expected:
        sizes = 1 if name == "w" else model.sizes
        for a, b in zip(expected[name].split(sizes), got[name].split(sizes), strict=True):
            assert sqnr(a, b) > 45, name


def autocast(m, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return m.inner(x)


def checkpointed(m, x):
    return checkpoint(m.inner, x, use_reentrant=False)


@pytest.mark.parametrize(
    ("spelling", "context"),
    [(s, checkpointed) for s in ("F.grouped_mm", "bmm", "picked")]
    + [(s, autocast) for s in ("bmm", "picked", "picked, weight last")],
)
def test_under_autocast_and_checkpointing(spelling, context, quick_device):
    dtype = torch.float32 if context is autocast else torch.bfloat16
    inner, x = experts(spelling, dtype=dtype, device=quick_device)
    compiled = fp8(Model(context, inner=inner))
    got = {name.removeprefix("inner."): y for name, y in results(compiled, x).items()}
    assert_close(decibels(exact(inner, x), got))
    copies = [y for y in saved_activations(compiled, x) if y.element_size() == 1]
    # The transposed copies of the input and of the weights, which autocast has copied.
    assert sorted(N in y.shape for y in copies) == [False, True] * (context is autocast)


def test_baddbmm_keeps_its_addend(no_codegen):
    model = Model(
        lambda m, x: torch.baddbmm(m.bias, x, m.w, beta=0.5, alpha=2),
        w=torch.randn(3, K, N) / 16,
        bias=torch.randn(3, 1, N),
    )
    x = randn(3, 20, K, dtype=torch.float32)
    found = decibels(results(model, x), results(fp8(model), x))
    assert 27 < found.pop("output") < 32
    assert_close(found)


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_rows_of_no_group_give_zeros_and_spoil_nothing(recipe, quick_device):
    model, x = experts("F.grouped_mm", device=quick_device)
    grad_output = randn(192, N, device=quick_device)
    expected = results(fp8(model, recipe=recipe), x, grad_output)
    longer = [F.pad(y.detach(), (0, 0, 0, 9), value=torch.nan) for y in (x, grad_output)]
    got = results(fp8(model, recipe=recipe), longer[0].requires_grad_(), longer[1])
    assert torch.equal(got.pop("w"), expected["w"])
    for name, y in got.items():
        assert torch.equal(y[:192], expected[name]) and not y[192:].any()


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_bad_token_shows_in_its_own_row_and_expert(bad, quick_device):
    model, x = experts("F.grouped_mm", device=quick_device)
    compiled = fp8(model)
    expected = results(compiled, x)
    x.data[40, 3] = bad
    got = results(compiled, x)
    assert (got["output"] != expected["output"]).any(1).nonzero().tolist() == [[40]]
    assert got["w"].isfinite().flatten(1).all(1).tolist() == [True, True, False, True]
    assert not got["output"][40].isfinite().any()


def test_offsets_that_are_no_running_sum_are_refused(no_codegen):
    model, x = experts("F.grouped_mm")
    model.ends.copy_(torch.tensor(SIZES))
    with pytest.raises(ValueError, match=r"Group 1 .* from row 37 to 0 of 192"):
        fp8(model)(x)


def test_a_pick_out_of_range_fails_and_a_negative_one_counts_from_the_end(no_codegen):
    model, x = experts("picked")
    compiled = fp8(model)
    expected = results(compiled, x)
    model.picks -= 4
    torch.testing.assert_close(results(compiled, x), expected, rtol=0, atol=0)
    model.picks[0] = 4
    with pytest.raises(IndexError):
        compiled(x)


@pytest.mark.parametrize("spelling", ["F.grouped_mm", "bmm", "picked"])
@torch._dynamo.config.patch(force_nn_module_property_static_shapes=False)
def test_one_compile_serves_any_count_of_tokens(spelling, quick_device):
    with fp8_compile.capture() as report:
        for count in (24, 300):
            sizes = (count,) * 4 if spelling in STACKED else (count, 0, 7, 2 * count)
            model, x = experts(spelling, sizes, device=quick_device)
            # A buffer's size is static.
            vars(model).update((name, model._buffers.pop(name)) for name in ("picks", "order"))
            for y in (x, model.picks, model.order):
                torch._dynamo.maybe_mark_dynamic(y, 0)
            assert_close(decibels(exact(model, x), results(fp8(model), x)))
    assert len(report.graphs) == 2


def test_a_loop_whose_token_counts_depend_on_data(no_codegen):
    def forward(m, x):
        output = x.new_zeros(len(x), N)
        for expert in range(2):
            (rows,) = torch.where(m.picks == expert)
            output[rows] = F.linear(x[rows], m.w[expert])
        return output

    model, x = experts("picked", (90, 0))
    model.function = forward
    with fp8_compile.capture() as report:
        got = results(torch.compile(model, backend="fp8", fullgraph=True), x)
    assert_close(decibels(exact(model, x), got))
    assert [op.matmuls for op in report.ops] == [ALL] * 2 and not got["w"][1].any()


@pytest.mark.parametrize(
    ("spelling", "by_columns", "recipe", "db"),
    [
        ("F.grouped_mm", False, "rowwise", E4M3_DB),
        ("F.grouped_mm", False, "tensorwise", E4M3_DB),
        ("bmm", True, "rowwise", E4M3_DB),
        ("picked", True, "weight_only", ONE_OPERAND_DB),
    ],
)
def test_served_weights_are_kept_and_stay_fresh(spelling, by_columns, recipe, db, quick_device):
    model, x = experts(spelling, by_columns=by_columns, device=quick_device)
    compiled = fp8(model, recipe=recipe, cache_weights=True)
    with torch.no_grad(), fp8_compile.capture() as report:
        for _ in range(2):
            pieces = (y.split(model.sizes) for y in (as_loop(model)(x), compiled(x)))
            found = [sqnr(a, b) for a, b in zip(*pieces, strict=True) if len(a)]
            assert all(abs(value - db) < 2 for value in found), found
            model.w.data[2] *= 1e6
    assert len(nodes(report, torch.ops.fp8.quantize_groups)) == (recipe != "weight_only")


def test_weights_kept_between_micro_batches(quick_device):
    model, x = experts("F.grouped_mm", device=quick_device)
    with fp8_compile.capture() as report:
        assert_close(decibels(exact(model, x), results(fp8(model, cache_weights=True), x)))
    assert len(nodes(report, torch.ops.fp8.quantize_groups)) == 2


@pytest.mark.parametrize(("spelling", "backward"), [("F.grouped_mm", True), ("picked", False)])
def test_explain_measures_their_accuracy(spelling, backward, quick_device):
    model, x = experts(spelling, device=quick_device)
    options = {"force": True}
    (op,) = fp8_compile.explain(model, (x,), options=options, backward=backward, accuracy=True).ops
    assert all(25 < op.sqnr[role] < 50 and op.flushed[role] < 0.01 for role in op.matmuls)


def mixtral(way, dtype):
    config = MixtralConfig(hidden_size=K, intermediate_size=N, num_local_experts=4)
    config._experts_implementation = way
    inner = MixtralExperts(config)
    for weight in inner.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    model = Model(lambda m, x: m.inner(x, m.picks, m.gates), inner=inner)
    model.register_buffer("picks", torch.tensor([0, 2, 3])[torch.rand(40, 3).argsort()[:, :2]])
    model.register_buffer("gates", torch.rand(40, 2))
    return model.to(dtype), randn(40, K, dtype=dtype)


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
@pytest.mark.parametrize(
    ("way", "dtype"),
    [("grouped_mm", torch.bfloat16), ("grouped_mm", torch.float32), ("batched_mm", torch.bfloat16)],
)
def test_hugging_face_experts(way, dtype, no_codegen):
    model, x = mixtral(way, dtype)
    with fp8_compile.capture() as report:
        got = results(torch.compile(model, backend="fp8", fullgraph=True), x)
    assert [(op.fqn, op.matmuls) for op in report.ops] == [("inner", ALL)] * 2
    assert_close(decibels(results(model, x), got), expected=23.5, within=2)


@pytest.mark.parametrize("recipe", ["rowwise", "weight_only"])
@pytest.mark.parametrize(("spelling", "count"), [("F.grouped_mm", 1), ("picked", 1), ("loop", 2)])
def test_experts_follow_the_recipe_of_a_quantized_model(spelling, count, recipe, no_codegen):
    inner, x = experts(spelling.replace("loop", "bmm"), (20, 30))
    model = Model(
        lambda m, x: m.spare(m.inner(m.first(x))),
        first=torch.nn.Linear(K, K),
        inner=as_loop(inner) if spelling == "loop" else inner,
        spare=torch.nn.Linear(N, N),
    ).bfloat16()
    fp8_compile.quantize_(model, {"recipe": recipe, "exclude": "spare"})
    found = [(op.fqn, op.recipe) for op in explain(model, x).ops]
    assert found[1:] == [*[("inner", RECIPES[recipe])] * count, ("spare", None)]
    assert [op.rewritten for op in explain(model, x, exclude="inner").ops].count(True) == 1
    fp8_compile.quantize_(model, {"recipe": recipe, "exclude": ["spare", "inner"]})
    assert [op.fqn for op in explain(model, x).ops if op.rewritten] == ["first"]


def test_excluded_float32_experts_keep_their_values(no_codegen):
    model, x = mixtral("grouped_mm", torch.float32)
    torch.testing.assert_close(results(fp8(model, exclude="inner"), x), results(model, x))


def test_hugging_faces_loop_which_dynamo_cannot_trace_gets_a_warning(no_codegen):
    model, x = mixtral("eager", torch.bfloat16)
    with pytest.warns(UserWarning, match="MixtralExperts stays in high precision"):
        fp8(model)(x)


def test_a_recipe_with_no_grouped_kernel_is_reported(no_codegen):
    recipe = {"base": "rowwise", "grad_weight": {"left": None}}
    (op,) = explain(*experts("bmm"), backward=True, recipe=recipe).ops
    assert not op.rewritten and "no grad_weight kernel" in op.reason


@pytest.mark.parametrize(
    ("rows", "n", "k", "recipe", "backward", "reason"),
    [
        (2048, 8192, 4096, "rowwise", True, None),
        (256, 8192, 4096, "rowwise", True, "256 tokens for each 8192 x 4096 expert do not repay"),
        (8192, 2048, 512, "rowwise", True, "do not repay"),
        (2, 2048, 512, "rowwise", False, None),
        (2, 2048, 512, "weight_only", False, None),
        (2048, 2048, 512, "weight_only", False, "few tokens"),
    ],
)
def test_without_force_experts_must_repay_their_quantizing(
    rows, n, k, recipe, backward, reason, pretend_to_be
):
    pretend_to_be("sm90")
    with torch.device("meta"):
        model, x = Model(lambda m, x: x @ m.w.mT, w=torch.empty(8, n, k)), torch.empty(8, rows, k)
    with planned() as report, torch.set_grad_enabled(backward):
        fp8(model, recipe=recipe, force=False, cache_weights=not backward)(x.requires_grad_())
    (op,) = report.ops
    assert op.rewritten if reason is None else reason in op.reason


def plan(model, x, **options):
    """The choices for a model on the meta device. It gets memory that is never touched."""
    with planned() as report:
        x = torch.empty_like(x, device="cpu", requires_grad=True)
        fp8(model.to_empty(device="cpu"), force=False, **options)(x)
    return report.ops


@pytest.mark.parametrize(
    ("routing", "tokens", "pays"),
    [("by_inverse", 16384, True), ("by_index_copy", 16384, True), ("by_index_copy", 8192, False)],
)
def test_fine_grained_experts_pay_by_what_their_routing_saves(routing, tokens, pays, pretend_to_be):
    pretend_to_be("sm90")
    with torch.device("meta"):
        model, x = routed(routing, tokens, width=2048, hidden=768, count=128, k=8, device="meta")
    assert [op.rewritten for op in plan(model, x)] == [pays] * 2


def test_fine_grained_experts_do_not_pay_by_their_matmuls_alone(pretend_to_be):
    pretend_to_be("sm90")
    with torch.device("meta"):
        model = Model(SPELLINGS["F.grouped_mm"], w=torch.empty(128, 1536, 2048)).bfloat16()
        model.register_buffer("ends", torch.empty(128, dtype=torch.int32))
        x = torch.empty(128 * 1024, 2048, dtype=torch.bfloat16)
    assert "1024 tokens for each 1536 x 2048 expert do not repay" in plan(model, x)[0].reason


def test_quick_experts_need_a_cuda_graph(pretend_to_be):
    pretend_to_be("sm90")
    with torch.device("meta"):
        model, x = routed("by_index_copy", 16384, width=1024, hidden=2048, count=16, device="meta")
    assert all("more launches" in op.reason for op in plan(model, x))
    assert all(op.rewritten for op in plan(model, x, mode="reduce-overhead"))
