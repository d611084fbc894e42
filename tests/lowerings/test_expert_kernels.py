"""The kernels for experts give their references' values, and fit their cards."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from expert_helpers import ROUTINGS, decibels, exact, experts, routed
from helpers import assert_close, fp8, results, sqnr
from torch._functorch.aot_autograd import make_boxed_func

from fp8_compile.compat import aot, inductor

simulator = pytest.importorskip("simulator")

PRECISE = {"base": "rowwise"} | {role: {"fast_accum": False} for role in ("output", "grad_weight")}
# (spelling, settings of the model, recipe, whether it trains, the card that the CPU plays)
CASES = {
    "grouped": ("F.grouped_mm", {"k": 40, "n": 72}, "rowwise", True, "sm90"),
    "stacked": ("bmm", {"sizes": (9,) * 4, "k": 35, "n": 20}, "tensorwise", True, "gfx942"),
    "blocks": ("F.grouped_mm", {"sizes": (130, 0, 3), "k": 136, "n": 8}, "blockwise", True, "sm90"),
    "in Triton": ("F.grouped_mm", {"sizes": (130, 3), "k": 136, "n": 8}, "blockwise", True, "sm89"),
    "one token": ("picked", {"sizes": (1, 0, 0, 1)}, "rowwise", False, "sm90"),
    "few tokens": ("F.grouped_mm", {"sizes": (20, 0, 3, 1)}, "weight_only", False, "sm90"),
}
SLOW = pytest.mark.slow
ROUTED = {
    "masked": ("by_inverse", {"tokens": 40, "hidden": 16}, "rowwise", True, "sm90"),
    "uneven": ("by_index_copy", {"tokens": 200, "width": 72}, "rowwise", True, "gfx942"),
    "tensors": ("by_scatter_add", {"width": 200, "hidden": 80}, "tensorwise", True, "sm90"),
    "by blocks": ("by_inverse", {"tokens": 9, "width": 200}, "blockwise", False, "sm90"),
    "strided": ("by_index_add", {}, "rowwise_with_gw_hp", True, "sm89"),
}
LARGE = {"k": 528, "n": 1040}
GPU_CASES = {
    "wide": ("F.grouped_mm", {"sizes": (700, 0, 4500, 129, 1), **LARGE}, "rowwise", True),
    "tensorwise": ("F.grouped_mm", {"by_columns": True, **LARGE}, "tensorwise", True),
    "precise": ("weight first", {"sizes": (8, 0) * 70, "k": 64, "n": 48}, PRECISE, True),
    "blockwise": ("F.grouped_mm", {"sizes": (700, 0, 129), **LARGE}, "blockwise", True),
    "many blocks": ("F.grouped_mm", {"sizes": (65, 191, 0) * 30, **LARGE}, "blockwise", True),
    "stacked blocks": ("bmm", {"sizes": (200,) * 4, "dtype": torch.float16}, "blockwise", True),
    "mxfp8": ("bmm, weight first", {"sizes": (130,) * 4, "k": 200}, "mxfp8", True),
    "long rows": ("bmm", {"sizes": (130,) * 4, "k": 16400, "n": 64}, "rowwise", True),
    "float32": ("picked", {"dtype": torch.float32}, "rowwise", True),
    "routed": ("by_inverse", {"tokens": 1500, "width": 528, "hidden": 272}, "rowwise", True),
    "routed, served": ("by_inverse", {"tokens": 900, "width": 200}, "rowwise", False),
    "routed blocks": ("by_inverse", {"tokens": 900, "width": 384}, "blockwise", False),
    "served": ("F.grouped_mm", {"sizes": (700, 0, 300), **LARGE}, "rowwise", False),
    "served few": ("F.grouped_mm", {"sizes": (40, 0, 3, 1), **LARGE}, "tensorwise", False),
    "weight only": ("bmm", {"sizes": (130,) * 4, "dtype": torch.float16}, "weight_only", False),
}


def run(model, x, recipe, trains):
    torch.compiler.reset()
    with torch.set_grad_enabled(trains):
        compiled = fp8(model, recipe=recipe)
        return results(compiled, x) if trains else {"output": compiled(x)}


def assert_as_reference(spelling, settings, recipe, trains, card=None):
    build = routed if spelling in ROUTINGS else experts
    model, x = build(spelling, **settings, device="cpu" if card else "cuda")
    with simulator.simulate(card) if card else nullcontext() as gpu:
        got = run(model, x, recipe, trains)
        with (
            mock.patch.object(inductor, "generate_code", lambda g, *_, **__: make_boxed_func(g)),
            aot.rerun_joint_passes(),
        ):
            expected = run(model, x, recipe, trains)
    found = decibels(expected, got)
    # The tensor cores' fast accumulation drops low bits, and FP8's own noise is at 28 dB.
    least = 60 if card else 40
    if spelling in ROUTINGS and not trains:
        # In inference Inductor does not round the SiLU, and FP8 makes a step of some last bits.
        least = 36
    assert min(found.values()) > least, found
    return gpu


@pytest.mark.parametrize("case", CASES)
def test_on_a_simulated_card(case):
    gpu = assert_as_reference(*CASES[case])
    matmuls = [name for name in gpu.names() if name.endswith("_mm") or name == "vendor"]
    assert len(matmuls) == (3 if CASES[case][3] else 1) and all("group" in x for x in matmuls)


@pytest.mark.parametrize(
    "case", [x if x in ("masked", "by blocks") else pytest.param(x, marks=SLOW) for x in ROUTED]
)
def test_routing_on_a_simulated_card(case):
    gpu = assert_as_reference(*ROUTED[case])
    if case == "by blocks":
        assert gpu.names().count("fp8_group_quantize_blocks") == 2
    else:
        assert gpu.names().count("fp8_sum_runs") == 2 and "fp8_sum_columns" in gpu.names()


def test_a_row_out_of_range_is_never_gathered():
    model, x = experts("F.grouped_mm", (20, 12))
    model.function = lambda m, x: F.grouped_mm(x[m.order] * 2, m.w.mT, offs=m.ends)
    model.w.requires_grad = False
    with simulator.simulate("sm90") as gpu:
        compiled = fp8(model)
        expected = compiled(x)
        model.order -= len(x)
        assert torch.equal(compiled(x), expected) and "fp8_group_quantize_rows" in gpu.names()
        model.order[5] = len(x)
        with pytest.raises(Exception, match="index out of bounds"):
            compiled(x)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES | ROUTED | GPU_CASES)
def test_on_the_gpu(case):
    assert_as_reference(*(CASES | ROUTED | GPU_CASES)[case][:4])


@pytest.mark.gpu
def test_a_long_sum_of_one_sign_keeps_its_accuracy():
    model, x = experts("F.grouped_mm", (65536, 100), k=128, n=128, device="cuda")
    x = (x.detach() + 0.5).requires_grad_()
    grad_output = (torch.randn(len(x), 128) + 0.5).bfloat16()
    expected, got = exact(model, x, grad_output), results(fp8(model), x, grad_output)
    assert sqnr(expected["w"], got["w"]) > 36


@pytest.mark.gpu
def test_the_groups_may_change_under_a_cuda_graph_with_no_host_sync():
    model, x = experts("F.grouped_mm", device="cuda")
    compiled = fp8(model, mode="reduce-overhead")
    for sizes in [(37, 0, 150, 5)] * 3 + [(0, 190, 1, 1), (64, 64, 64, 0)]:
        model.sizes = sizes
        model.ends.copy_(torch.tensor(sizes).cumsum(0))
        got = {name: y.clone() for name, y in results(compiled, x).items()}
        assert_close(decibels(exact(model, x), got))
    with torch.no_grad():
        served = fp8(model)
        served(x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            served(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
