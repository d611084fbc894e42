"""Which rewrites are expected to pay on an H100, and the fit of the rates behind that."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import Model, explain, fp8, mlp, planned, randn, reasons, rewritten
from torch import nn

from benchmarks import fit, layers, shapes
from benchmarks.layers import FORCED, PLAIN
from benchmarks.models import SIZES, Block
from fp8_compile.config import devices
from fp8_compile.config.recipes import RECIPES, ROLES
from fp8_compile.passes import cost_model
from fp8_compile.passes.cost_model import Rest, Work
from fp8_compile.passes.linear import profitability

H100 = devices.DEVICES["sm90"]


@pytest.fixture(autouse=True)
def h100(request):
    if not request.node.get_closest_marker("gpu"):
        request.getfixturevalue("pretend_to_be")("sm90")


def report(make, *shape, backward=True, **options):
    """No tensor is written and the compile stops after the passes, so real sizes cost nothing."""
    with torch.device("meta"):
        model = make().bfloat16()
    compiled = fp8(model.to_empty(device="cpu"), **{"force": False, **options})
    torch.compiler.reset()
    with planned() as found, torch.set_grad_enabled(backward):
        compiled(torch.empty(shape, dtype=torch.bfloat16, requires_grad=backward))
    return found


def speedups(found):
    return [op.expected_speedup for op in found.ops]


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_all_of_a_llama_block_is_rewritten(recipe):
    found = report(lambda: Block(SIZES["llama3-8b"]), 4, 2048, 4096, recipe=recipe)
    assert len(rewritten(found)) == 7 and all(1 < x < 2 for x in speedups(found))
    assert f"{found.ops[0].expected_speedup:.2f}x  " in str(found).splitlines()[1]


def test_a_narrow_layer_and_few_tokens_stay_unless_forced():
    found = report(lambda: mlp(4096, 8192, 64), 32768, 4096)
    assert rewritten(found) == ["0"] and speedups(found)[1] < 1
    assert "not expected to be faster for 32768 tokens by a 64 x 8192" in reasons(found)["1"]
    assert not rewritten(report(lambda: mlp(4096, 8192), 64, 4096))
    forced = report(lambda: mlp(4096, 8192), 64, 4096, force=True)
    assert rewritten(forced) == ["0"] and speedups(forced)[0] < 1


@pytest.mark.parametrize("rank", [8, 64])
def test_an_adapter_is_not_trained_in_fp8_for_sharing_an_input(rank):
    def make():
        return Model(
            lambda m, x: m.base(x) + m.up(m.down(x)),
            base=nn.Linear(4096, 16384).requires_grad_(False),
            down=nn.Linear(4096, rank, bias=False),
            up=nn.Linear(rank, 16384, bias=False),
        )

    found = report(make, 32768, 4096)
    assert rewritten(found) == ["base"] and "a side under 256" in reasons(found)["down"]
    assert len(rewritten(report(make, 32768, 4096, force=True))) == 3


def test_narrow_keys_and_values_go_with_their_queries():
    size = SIZES["llama3-8b"]._replace(kv_heads=1)
    assert len(rewritten(report(lambda: Block(size), 4, 2048, 4096))) == 7


def test_a_shared_or_fused_quantize_raises_the_gain():
    def first(make):
        return speedups(report(make, 8192, 4096))[0]

    alone = first(lambda: layers.Projections(1, 4096, 2048))
    assert first(lambda: layers.Projections(3, 4096, 2048)) > alone
    assert first(lambda: nn.Sequential(nn.SiLU(), nn.Linear(4096, 2048))) > alone


def test_launches_count_outside_a_cuda_graph():
    found = report(lambda: mlp(4096, 4096), 4096, 4096)
    assert speedups(found)[0] > 1 and "reduce-overhead" in reasons(found)["0"]
    assert rewritten(report(lambda: mlp(4096, 4096), 4096, 4096, mode="reduce-overhead")) == ["0"]


def test_a_step_that_a_slow_host_would_limit_stays_as_it_is():
    def count(tokens, **options):
        return len(rewritten(report(lambda: mlp(5120, 2560, bias=False), tokens, 5120, **options)))

    assert [count(12288), count(12288, mode="reduce-overhead"), count(32768)] == [0, 1, 1]


def test_a_block_that_the_host_limits_stays_as_it_is():
    def count(tokens, **options):
        return len(rewritten(report(lambda: layers.Encoder(1024, 4096), tokens, 1024, **options)))

    assert count(12544) == 0 and count(12544, mode="reduce-overhead") >= 5


def test_a_gain_within_the_estimates_error_is_not_taken():
    found = report(lambda: mlp(2048, 2048, bias=False), 4096, 2048, mode="reduce-overhead")
    assert 1 < speedups(found)[0] < 1.05 and "within the estimate's error" in reasons(found)["0"]


def test_a_block_scaled_matmul_with_few_results_leaves_the_card_idle():
    few, many = (cost_model.own(work(32768, n, 384, "blockwise"), H100).gpu for n in (384, 768))
    assert few > 0.7 * many


def test_a_few_tiles_past_a_wave_cost_a_whole_one():
    def count(tokens):
        return len(
            rewritten(
                report(lambda: mlp(5120, 3072), tokens, 5120, backward=False, cache_weights=True)
            )
        )

    # 264 tiles are two waves, and 288 three.
    times = [cost_model.own(work(m, 5120, 1536, is_training=False), H100).gpu for m in (2816, 3072)]
    assert times[1] > 1.4 * times[0]
    assert [count(640), count(200)] == [1, 0]


def test_served_projections_fill_a_wave_together_unless_they_are_outputs():
    def count(finish):
        def make():
            return Model(lambda m, x: finish(m.parts(x)), parts=layers.Projections(3, 8192, 1536))

        return len(rewritten(report(make, 200, 8192, backward=False, cache_weights=True)))

    assert [count(sum), count(list)] == [3, 0]


def asks_to_quantize(found):
    return [op.fqn for op in found.ops if cost_model.QUANTIZE_FIRST in (op.reason or "")]


@pytest.mark.parametrize("recipe", ["rowwise", "weight_only"])
def test_few_tokens_pay_only_where_the_weight_is_quantized_ahead(recipe):
    served = partial(report, lambda: mlp(4096, 8192), 1, 4096, backward=False, recipe=recipe)
    assert rewritten(served(cache_weights=True)) == ["0"]
    for setting, asks in (("auto", ["0"]), (False, [])):
        found = served(cache_weights=setting)
        assert not rewritten(found) and asks_to_quantize(found) == asks


def test_quantizing_ahead_is_suggested_only_where_it_would_help():
    def computed():
        return Model(lambda m, x: nn.functional.linear(x, 2 * m.w), w=torch.empty(8192, 4096))

    for found in (
        report(lambda: mlp(64, 64), 1, 64, backward=False),
        report(lambda: mlp(4096, 8192), 1, 4096, backward=True),
        report(computed, 1, 4096, backward=False),
    ):
        assert len(reasons(found)) == 1 and not asks_to_quantize(found)


@pytest.mark.parametrize(("width", "asks"), [(2048, [""]), (64, [])])
def test_experts_that_would_gain_from_cached_copies_say_so(width, asks):
    def make():
        return Model(lambda m, x: x @ m.w.mT, w=torch.empty(8, width, width))

    found = report(make, 8, 2, width, backward=False)
    assert not rewritten(found) and asks_to_quantize(found) == asks


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_table_pays_only_where_it_is_packed_ahead(kind):
    model, ids = Model(lambda m, ids: m.table(ids), table=kind(8, 8)), torch.zeros(2, 3).long()
    for setting, asks in (("auto", ["table"]), (False, [])):
        found = explain(model, ids, embedding="int8", cache_weights=setting)
        assert not rewritten(found) and asks_to_quantize(found) == asks


@pytest.mark.parametrize(("tokens", "expected"), [(4, []), (8192, ["expert"])])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_served_expert_has_no_more_tokens_than_its_router(tokens, expected):
    def make():
        return Model(
            lambda m, x: m.expert(x[m.router(x).argmax(1) == 0]),
            router=nn.Linear(4096, 8),
            expert=nn.Linear(4096, 8192),
        )

    assert rewritten(report(make, tokens, 4096, backward=False)) == expected


def test_a_long_prompt_repays_quantizing_the_weights_in_each_call():
    found = report(lambda: Block(SIZES["llama3-8b"]), 4, 2048, 4096, backward=False)
    assert len(rewritten(found)) == 7


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_prompts_graph_is_judged_for_the_steps_that_reuse_it(dynamic):
    options = {"recipe": "weight_only", "dynamic": dynamic, "cache_weights": True}
    found = report(lambda: mlp(4096, 8192), 512, 4096, backward=False, **options)
    assert bool(rewritten(found)) == dynamic


def test_a_users_op_is_not_taken_for_attention_by_its_name():
    @torch.library.custom_op("tests::_scaled_dot_product_attention", mutates_args=())
    def attend(q: torch.Tensor) -> torch.Tensor:
        return q + 1

    attend.register_fake(torch.empty_like)
    model = Model(lambda m, x: attend(m.q(x)), q=nn.Linear(16, 16))
    assert rewritten(explain(model, torch.ones(4, 16), force=True, cache_weights=False)) == ["q"]


def test_an_op_with_no_recipe_has_no_estimate():
    model = Model(lambda m, x: m.lm_head(x), lm_head=nn.Linear(16, 16))
    found = explain(model, torch.ones(4, 16))
    assert speedups(found) == [None] and "expected" not in str(found)


def work(tokens, n_in, n_out, recipe="rowwise", is_training=True):
    roles = ROLES if is_training else ROLES[:1]
    return Work(
        tokens=tokens,
        in_features=n_in,
        out_features=n_out,
        matmuls=tuple((role, getattr(RECIPES[recipe], role)) for role in roles),
        is_served=not is_training,
        is_ready=not is_training,
    )


@pytest.mark.parametrize("is_captured", [False, True])
def test_the_choice_ignores_the_order_and_takes_only_what_gains(is_captured):
    rng, taken = random.Random(0), 0
    for _ in range(100):
        tokens, widths = rng.choice(fit.TOKENS), rng.choices(fit.WIDTHS, k=4)
        groups = [
            tuple(work(tokens, n_in, n_out) for n_out in rng.choices(widths, k=rng.randint(1, 3)))
            for n_in in widths
        ]
        chosen = profitability.worthwhile(groups * 2, H100, is_captured, Rest())
        assert chosen == profitability.worthwhile(groups[::-1] * 2, H100, is_captured, Rest())
        assert all(
            profitability._speedup(x, group, H100) > 1 for group in chosen for x in chosen[group]
        )
        taken += bool(chosen)
    assert 10 < taken < 90


def test_the_fit_finds_another_cards_rates():
    changes = {"plain": 2e8, "fp8": 3.6e8, "bytes": 9e5, "launch": 5, "host_kernel": 15}
    other, timings = replace(H100, rates=H100.rates._replace(**changes)), []
    for case in layers.cases(32, 0, fit.WIDTHS, fit.TOKENS):
        timing = layers.Timing(case, [(work(*case[1:]),)], Rest(), 0, {}, {})
        for name, time in fit.expected(timing, other).items():
            timing.captured[name] = time.gpu
            timing.launched[name] = max(time.gpu, other.rates.host_call + time.host)
        timings.append(timing)
    fitted = replace(H100, rates=fit.fit(timings, H100))
    assert max(abs(next(fit.errors(x, H100))) for x in timings) > 0.2
    assert max(abs(error) for x in timings for error in fit.errors(x, fitted)) < 0.1


def test_the_check_has_shapes_of_its_own():
    fitted = {x[1:4] for x in layers.cases(112, 0, fit.WIDTHS, fit.TOKENS)}
    checked = {x[1:4] for x in layers.cases(64, shapes.SEED, shapes.WIDTHS, shapes.TOKENS)}
    assert not fitted & checked


def test_a_case_shows_the_fit_its_linears(monkeypatch):
    monkeypatch.setattr(layers, "_device", lambda: torch.device("cpu"))
    groups, *_ = layers._compile(layers.Case("gated", 8, 32, 48, "rowwise", True), [FORCED])
    assert [[(x.out_features, sorted(x.fused)) for x in group] for group in groups] == [
        [(48, ["gradient", "input"])] * 2,
        [(32, ["input"])],
    ]


@pytest.mark.gpu
def test_narrow_layers_are_skipped_on_the_gpu():
    wide, narrow = mlp(4096, 8192, 64), mlp(128, 128, 128)
    found = explain(wide.cuda().bfloat16(), randn(32768, 4096, device="cuda"), backward=True)
    assert rewritten(found) == ["0"] and "not expected" in reasons(found)["1"]
    found = explain(narrow.cuda().bfloat16(), randn(8192, 128, device="cuda"), backward=True)
    assert list(reasons(found)) == ["0", "1"]


@pytest.mark.gpu
def test_cases_are_timed_in_workers():
    cases = [layers.Case("linear", 256, 512, 512, "rowwise", phase) for phase in (True, False)]
    training, serving = layers.timings(cases, (PLAIN, FORCED), 2)
    assert set(training.launched) == set(serving.captured) == {PLAIN, FORCED}
    assert not serving.launched and serving.groups[0][0].is_ready
