"""Each kernel compiles for each card and fits it, and each card gets what it can run."""

import ast
import re
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ONE_OPERAND_DB,
    Model,
    assert_close,
    block_format,
    decibels,
    explain,
    fp8,
    mlp,
    randn,
    reasons,
    sqnr,
)
from torch import nn

import fp8_compile
from fp8_compile import lowerings, quantize_
from fp8_compile.check import runner
from fp8_compile.check.cases import all_cases, experts, linear
from fp8_compile.check.cases.common import MX, ROWS
from fp8_compile.config import devices, selection
from fp8_compile.config.recipes import RECIPES
from fp8_compile.lowerings.matmul import blockwise
from fp8_compile.ops import experts as expert_ops
from fp8_compile.ops import fused_quantize
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops.experts_reference import TILE
from fp8_compile.passes.cost_model import QUANTIZE_FIRST

pytest.importorskip("triton")
import simulator
from simulator import TARGETS, simulate

CPU = torch.device("cpu")
FEW = "fp8_few_token_mm"
WITHOUT_FP8 = ("sm80", "gfx90a")

FP8_INSTRUCTION = {
    "sm89": r"mma\.sync\S*\.f32\.e[45]m[32]\.e4m3",
    "sm90": r"wgmma\.mma_async\S*\.f32\.e[45]m[32]\.e4m3",
    "sm100": r"tcgen05\.mma\S*kind::f8f6f4",
    "sm120": r"mma\.sync\S*\.f32\.e[45]m[32]\.e4m3",
    "gfx942": r"v_mfma_f32_\w+_[bf][fp]8_[bf][fp]8",
    "gfx950": r"v_mfma_\w+_(f8f6f4|[bf][fp]8_[bf][fp]8)",
}
MX_INSTRUCTION = {
    "sm100": r"tcgen05\.mma\S*kind::mxf8f6f4\.block_scale",
    "sm120": r"mma\.sync\S*kind::mxf8f6f4\.block_scale",
    "gfx950": r"v_mfma_scale_f32_\w+_f8f6f4",
}


def test_the_simulator_knows_every_card():
    assert set(TARGETS) == set(devices.DEVICES) - {"cpu"}
    assert all(devices.DEVICES[name].warp_size == TARGETS[name].warp_size for name in TARGETS)


def hand_written_kernels(*kinds):
    files = (
        x for kind in kinds for x in Path(lowerings.__file__).parent.rglob(f"{kind}_kernels.py")
    )
    parts = (node for file in files for node in ast.parse(file.read_text()).body)
    return {x.name for x in parts if isinstance(x, ast.FunctionDef) and x.name.startswith("fp8_")}


def expected_kernels(facts):
    if not facts.native:
        kinds = "small_batch", "logits", "requantize", "row", "tbe", "bag"
        return hand_written_kernels(*kinds) | {"pointwise"}
    names = hand_written_kernels("*") - (set() if facts.wgmma else hand_written_kernels("*_sm90"))
    names -= {"fp8_attention"} if facts.wgmma else set()
    written_for_a_graph = {"fp8_amax", "fp8_cast", "fp8_cast_blocks", "fp8_quantize_rows"}
    written_for_a_graph |= {f"fp8_group_{name}" for name in ("amax", "cast", "quantize_rows")}
    written_for_a_graph |= {"fp8_group_quantize_blocks", "fp8_sum_runs", "fp8_sum_columns"}
    return names | written_for_a_graph | {"template", "pointwise", "reduction"}


def launch_with_every_tile(facts):
    """`check`'s cases, less those that only bring another type or table format to a tile.

    The emulation of MXFP8 is left out.
    """
    fewest = all_cases(facts, thorough=False)
    for name, case in all_cases(facts).items():
        if case is experts.square_blocks and not facts.wgmma:
            continue
        if (name in fewest or name.startswith("experts")) and (facts.mx or "MX" not in name):
            list(case(CPU))
    if facts.few_token_pairs:
        for weight_only in (False, True):
            list(linear.narrow_and_wide(True, weight_only, ROWS, torch.bfloat16, CPU))
    if facts.mx:
        list(experts.training(MX, 0, CPU))
    if facts.native:
        list(linear.quantize_in_one_read((512, 1024), torch.bfloat16, CPU))
        quantize_after_every_library_call(facts)
        heights = [facts.weight_only_tiles[-1].m, TILE]
        compiled = fp8(largest_expert_tiles, dynamic=False, recipe=None)
        compiled(facts.e4m3, heights, torch.empty(2, 80, 16384))


def quantize_after_every_library_call(facts):
    """Each vendor has a library of its own behind these steps, and the short forms of some."""
    steps = [("exp", [0]), ("add", [1, 1.0]), ("div", [0, 2]), ("tanh", [3]), ("erf", [0])]
    settings = {"dtype": fused_quantize.type_name(facts.e4m3), "format": block_format((1, 128))}
    jobs = [
        fused_quantize.Job("quantize_blocks", value, transpose=way, **settings)
        for value in (4, 5)
        for way in (False, True)
    ]
    text = fused_quantize.Program(
        [fused_quantize.Step(op, "bfloat16", args) for op, args in steps], jobs
    ).text()
    fp8(lambda x: fused_quantize.fused([x], [], text), recipe=None)(
        torch.empty(256, 256).bfloat16()
    )


def largest_expert_tiles(e4m3, heights, x):
    """The longest rows that a program holds, and weight-only matmuls, in float32."""
    data, scale, *_, amax = expert_ops.quantize_groups(x, *[None] * 3, e4m3, True, False, None)
    operands = x, None, data, scale, None, None
    return amax, [expert_ops.grouped_mm(*operands, rows, x.dtype, -1, None) for rows in heights]


@pytest.mark.slow
@pytest.mark.parametrize("card", TARGETS)
def test_every_kernel_compiles_for_the_card(card):
    facts, launched = devices.DEVICES[card], defaultdict(set)
    with simulate(card, run=False) as gpu:
        launch_with_every_tile(facts)
    assert {kernel.name for kernel in gpu.kernels()} == expected_kernels(facts)
    for kernel in gpu.kernels():
        for compiled in kernel.compile():
            assert_fits(kernel, compiled, facts)
            sizes = (kernel.constants.get(f"BLOCK_{x}") or kernel.constants.get(x) for x in "MNK")
            launched[kernel.name].add((*sizes, compiled.metadata.num_warps))
    for name, tiles in matmul_tiles(facts).items():
        assert {tile[:4] for tile in tiles} <= launched[name], name


def matmul_tiles(facts):
    if not facts.native:
        return {FEW: facts.weight_only_tiles}
    few = facts.few_token_tiles + facts.weight_only_tiles
    return {
        FEW: sum(facts.few_token_pairs + facts.weight_only_pairs, ()) or few,
        "fp8_few_row_grouped_mm": [tile for tile in few if tile.m < TILE],
        "fp8_block_mm": [facts.block_matmul_tile],
        "fp8_grouped_mm": [
            facts.fast_matmul_tile,
            facts.precise_matmul_tile,
            facts.block_matmul_tile,
        ],
        "fp8_grouped_sum_mm": [facts.precise_matmul_tile, facts.block_matmul_tile],
    }


def assert_fits(kernel, compiled, facts):
    where, types = (kernel.name, kernel.constants), compiled.asm["ttgir"]
    assert compiled.metadata.shared <= facts.shared_memory, where
    assert compiled.metadata.num_warps * facts.warp_size <= 1024, where
    # The card's own FP8 types, and no others.
    found = set(re.findall(r"f8E\dM\d\w*", types))
    if not facts.native:
        assert not found, where
    assert all(name.endswith("FNUZ") == (facts.name == "gfx942") for name in found), where
    code = compiled.asm.get("ptx") or compiled.asm["amdgcn"]
    assert not re.search(r"(mma|mfma)\S*[tx]f32", code), where
    assert facts.truncates or not re.search(r"cvt\S*\.e[45]m[32]x2\.f16x2", code), where
    if facts.name == "sm100":
        assert compiled.metadata.tmem_size <= 512, where
    given = getattr(kernel, "arguments", kernel.constants)
    is_weight_only = any(given.get(x, 0) is None for x in ("x_scale_ptr", "left_scale_ptr"))
    if kernel.name.endswith(("_mm", "template")) and not is_weight_only:
        is_mx = facts.mx and kernel.constants.get("E8M0")
        instruction = (MX_INSTRUCTION if is_mx else FP8_INSTRUCTION)[facts.name]
        assert re.search(instruction, code), where


def test_sm89_rounds_to_the_nearest_though_triton_truncates():
    cases = all_cases(devices.DEVICES["sm89"], thorough=False)
    # Just past a tie, in e5m2's subnormals too.
    x = torch.full((1, 16, 16), 57344.0)
    x[0, 0, 1:4] = torch.tensor([1.125, -1.125, 2**-17]) * (1 + 2**-22)
    args = x, None, None, None, torch.float8_e5m2, True, True, None
    with simulate("sm89"):
        for name in ("quantize in one read", "quantize in Inductor's code", "refresh kept weights"):
            runner.verify(cases[name], CPU)
        data, *_ = fp8(lambda *args: expert_ops.quantize_groups(*args), recipe=None)(*args)
    assert data[0, 0, 1:4].tolist() == [1.25, -1.25, 2**-16]


def test_experts_by_mx_blocks_are_right_with_their_narrow_tile():
    with simulate("gfx950"):
        runner.verify(partial(experts.training, MX, 0), CPU)


@pytest.mark.parametrize("card", MX_INSTRUCTION)
def test_mxfp8_is_right_by_the_vendor_and_by_our_kernels(card):
    cases = all_cases(devices.DEVICES[card], thorough=False)
    with simulate(card) as gpu:
        runner.verify(cases["matmuls by MX blocks"], CPU)
        runner.verify(cases["few tokens by MX blocks"], CPU)
    assert gpu.names() == ["vendor", "fp8_block_mm", FEW]


@pytest.mark.parametrize(
    ("card", "version", "block", "shape", "is_vendors"),
    [
        ("sm90", (13, 0), (128, 128), (4, 16, 512), True),
        ("sm90", (12, 8), (128, 128), (4, 16, 512), False),
        ("sm90", (13, 0), (128, 128), (4, 16, 384), False),
        ("sm90", (13, 0), (128, 128), (3, 16, 512), False),
        ("sm90", (13, 0), (1, 32), (128, 128, 128), False),
        *((x, (13, 0), (128, 128), (128, 128, 512), False) for x in ("sm89", "sm100", "sm120")),
        *((x, (7, 1), (128, 128), (128, 128, 512), False) for x in ("gfx942", "gfx950")),
        ("sm100", (12, 8), (1, 32), (3, 16, 128), True),
        ("sm120", (13, 0), (1, 32), (130, 144, 256), True),
        ("sm120", (13, 0), (1, 32), (128, 24, 128), False),
        ("gfx950", (7, 0), (1, 32), (128, 256, 128), True),
        ("gfx950", (7, 1), (1, 32), (32, 128, 128), False),
        ("gfx950", (7, 1), (1, 32), (128, 32, 128), False),
        ("gfx950", (6, 4), (1, 32), (128, 128, 128), False),
        ("gfx950", (7, 14), (1, 32), (128, 128, 128), False),
    ],
    ids=str,
)
def test_which_block_matmuls_go_to_the_vendor(monkeypatch, card, version, block, shape, is_vendors):
    monkeypatch.setitem(simulator.VERSIONS, TARGETS[card].backend, version)
    (m, n, k), settings = shape, (devices.DEVICES[card].e4m3, False, False)
    left = linear_ops.quantize_blocks(torch.randn(m, k), block_format((1, block[1])), *settings)
    right = linear_ops.quantize_blocks(torch.randn(n, k), block_format(block), *settings)
    with simulate(card, run=False) as gpu:
        blockwise.run(*left, *right, None, torch.bfloat16, block_format(block))
    assert (gpu.names() == ["vendor"]) == is_vendors


@pytest.mark.parametrize(
    ("version", "recipe", "dynamic", "matmul"),
    [
        ((2, 11), "rowwise", False, "template"),
        ((2, 11), "rowwise", True, FEW),
        ((2, 11), "tensorwise", False, "vendor"),
        ((2, 12), "rowwise", False, "vendor"),
    ],
    ids=str,
)
def test_sm89_avoids_the_vendors_kernel_that_stalls(monkeypatch, version, recipe, dynamic, matmul):
    monkeypatch.setattr(devices, "torch_version", lambda: version)
    with simulate("sm89", run=False) as gpu, torch.no_grad():
        fp8(mlp(64, 64).bfloat16(), dynamic=dynamic, recipe=recipe)(randn(256, 64))
    assert gpu.names()[-1] == matmul


def served(model, **options):
    return torch.compile(model, backend="fp8", options=options)


def assert_no_fp8_type(gpu):
    for kernel in gpu.kernels():
        given = getattr(kernel, "triton_meta", {}).get("signature", {})
        assert "fp8e" not in str([*given.values(), *kernel.constants.values()]), kernel.name


@pytest.mark.parametrize("card", WITHOUT_FP8)
def test_weight_only_keeps_its_weights_on_a_card_without_fp8(always_pays, card):
    model = mlp(100, 48).bfloat16()
    with simulate(card) as gpu, torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "There (is|are) no")
        compiled = served(model, recipe="weight_only", cache_weights=True)
        for tokens in (3, 200):
            x = randn(tokens, 100)
            assert_close({"output": sqnr(model(x), compiled(x))}, ONE_OPERAND_DB)
            model[0].weight.data.normal_()
    assert {"fp8_refresh_weights", FEW, "fp8_dequantize"} <= set(gpu.names())
    assert_no_fp8_type(gpu)


@pytest.mark.parametrize(
    ("card", "recipe", "tokens"),
    [
        ("sm80", "tensorwise", 3),
        ("sm80", "blockwise", 200),
        ("gfx90a", "rowwise", 200),
        ("gfx90a", "mxfp8", 3),
        ("sm90", "mxfp8", 200),
    ],
)
def test_stored_weights_run_weight_only_where_their_recipe_cannot(card, recipe, tokens):
    model, x = mlp(200, 144).bfloat16(), randn(tokens, 200)
    with simulate(card) as gpu, fp8_compile.capture() as report, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There are no FP8 matmuls")
        quantize_(model, {"recipe": recipe})
        with torch.no_grad():
            got = served(model)(x)
    assert sqnr(model(x), got) > 45
    (op,) = report.ops
    assert op.rewritten and str(op.recipe) == "weight_only"
    assert op.reason.startswith("it runs weight-only: there") and card in op.reason
    assert gpu.names() == [FEW if tokens == 3 else "pointwise"]
    if card in WITHOUT_FP8:
        assert_no_fp8_type(gpu)


@pytest.mark.filterwarnings("ignore:There are no FP8 matmuls")
def test_a_tied_head_and_a_gradient_need_no_fp8_type():
    def forward(m, x):
        return m.lm_head(x + F.embedding(torch.arange(5), m.lm_head.weight))

    model, x = Model(forward, lm_head=nn.Linear(64, 48, bias=False)).bfloat16(), randn(5, 64)
    with simulate("sm80") as gpu:
        quantize_(model, {"recipe": "tensorwise", "quantize_head": "plain"})
        got, exact = served(model)(x), model(x)
        assert sqnr(exact, got) > 45
        assert sqnr(*(torch.autograd.grad(y, x, exact)[0] for y in (exact, got))) > 45
    assert_no_fp8_type(gpu)


@pytest.mark.filterwarnings("ignore:There are no FP8 matmuls")
@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise"])
def test_force_emulates_a_recipe_without_fp8(no_codegen, recipe):
    model, x = mlp(200, 144).bfloat16(), randn(64, 200)
    with simulate("sm80"):
        compiled = fp8(model, recipe=recipe)
        assert all(
            23 < db < 30 for name, db in decibels(model, compiled, x).items() if "b" not in name
        )
        with torch.no_grad():
            assert sqnr(fp8(model, recipe=recipe, cache_weights=True)(x), compiled(x)) > 60


def test_bytes_are_rounded_as_torch_rounds():
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(256, 256)
    x = torch.cat([x.where(x.abs() <= 448, 0), torch.full((256, 1), 448)], 1)
    model = Model(lambda m, x: F.linear(x, m.weight), weight=x.float())
    expected = x.to(torch.float8_e4m3fn).float()
    with simulate("sm80"), torch.no_grad():
        assert torch.equal(
            fp8(model, recipe="weight_only", cache_weights=True)(torch.eye(257)).T, expected
        )


@pytest.mark.parametrize("card", WITHOUT_FP8)
def test_a_card_without_fp8_needs_its_weights_quantized_ahead(pretend_to_be, card):
    pretend_to_be(card)
    model = Model(lambda m, x: F.linear(x, m.w), w=torch.zeros(8192, 4096, dtype=torch.bfloat16))
    report = explain(model, randn(1, 4096), recipe="weight_only")
    assert QUANTIZE_FIRST in reasons(report)[""]


def test_experts_stay_in_high_precision_without_fp8(pretend_to_be):
    pretend_to_be("sm80")
    model = Model(lambda m, x: x @ m.stack, stack=torch.zeros(2, 1024, 1024))
    with torch.no_grad():
        report = explain(model, torch.ones(2, 4, 1024), recipe="weight_only")
    (reason,) = reasons(report).values()
    assert "no kernels for experts on sm80" in reason


@pytest.mark.parametrize("recipe", ["rowwise", "weight_only"])
def test_an_unknown_gpu_stays_in_high_precision_with_one_warning(pretend_to_be, recipe):
    pretend_to_be("gfx1201")
    model, x = mlp(1024, 1024, 1024), torch.randn(4, 1024)
    with pytest.warns(UserWarning) as caught, torch.no_grad():
        compiled = served(model, recipe=recipe)
        for tokens in (4, 3):
            torch.testing.assert_close(compiled(x[:tokens]), model(x[:tokens]))
    (warning,) = (str(found.message) for found in caught if "gfx1201" in str(found.message))
    assert "stay in high precision" in warning and "gfx942" in warning


@pytest.mark.parametrize(("recipe", "what"), [(None, "tables"), ("rowwise", "tables and linears")])
def test_an_unknown_gpu_warns_of_its_tables(pretend_to_be, recipe, what):
    pretend_to_be("gfx1201")
    model = nn.Sequential(nn.Embedding(8, 16))
    with pytest.warns(UserWarning) as caught, torch.no_grad():
        served(model, recipe=recipe, embedding="int8")(torch.arange(3))
    (warning,) = (str(found.message) for found in caught if "gfx1201" in str(found.message))
    assert f"its {what} stay in high precision" in warning


def test_an_unknown_gpu_warns_that_table_batched_bags_are_slow(pretend_to_be):
    module = fp8_compile.TableBatchedEmbedding([("table", 8, 16, "int8", "host")], device="cpu")
    module.fill_random_weights()
    bags = torch.arange(3), torch.tensor([0, 3])
    expected = module(*bags)
    pretend_to_be("gfx1201")
    with pytest.warns(UserWarning, match="no kernels for gfx1201, so its look-ups run in torch"):
        assert torch.equal(module(*bags), expected)


def test_the_table_in_the_docs_says_what_is_offered():
    lines = (Path(__file__).parents[2] / "docs" / "hardware.md").read_text().splitlines()
    cards = [[x.strip() for x in line.split("|")[1:-1]] for line in lines if line[:1] == "|"][2:]
    assert [name.split()[0] for name, _, _ in cards] == list(TARGETS)
    for name, recipes, state in cards:
        named = set(re.findall(r"`(\w+)`", recipes))
        listed = set(RECIPES) - named if recipes.startswith("All") else named
        device = devices.DEVICES[name.split()[0]]
        assert listed == {x for x in RECIPES if not selection.lacks(device, RECIPES[x])}
        assert state in ("Run", "Compiled, not run")
