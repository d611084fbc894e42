"""The kernels that Inductor emits from our lowerings: which, and how many."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import pytest
import torch
import torch.nn.functional as F
from helpers import Model, fp8, mlp, randn, sqnr
from torch import nn
from torch._inductor.utils import run_and_get_code

from benchmarks.layers import Projections
from benchmarks.models import Block, Size
from fp8_compile import quantize_
from fp8_compile.compat import patches

pytest.importorskip("triton")
import simulator
from simulator import simulate

REFRESH = ["fp8_check_weights", "fp8_refresh_weights"]
FEW = "fp8_few_token_mm"


def launches(model, x, **options):
    """The launches of forward and of backward, on sm90."""
    with simulate("sm90", run=False) as gpu:
        output = fp8(model.bfloat16(), **options)(x)
        forward = gpu.names()
        if output.requires_grad:
            output.backward(output)
    return forward, gpu.names()[len(forward) :]


def ours(names):
    return Counter(name for name in names if name not in ("pointwise", "reduction"))


def block():
    return Block(Size(width=128, hidden=256, heads=4, kv_heads=2, tokens=0))


def test_a_rowwise_block():
    forward, backward = launches(block(), randn(2, 32, 128))
    # No columns need an amax. Inductor has every copy but the gate's, which backward makes again.
    assert ours(forward) == {"fp8_amax": 1, "fp8_cast": 1, "vendor": 7}
    # The gradients of o, of down, of gate with up, and of q, k and v, whose weights are one too.
    # Cast again are five weights, attention's output and both norms' together.
    assert ours(backward) == {"fp8_amax": 4, "fp8_cast": 4 + 5 + 2, "vendor": 10}
    assert len(forward) <= 21 and len(backward) <= 33


def test_a_tensorwise_block():
    forward, backward = launches(block(), randn(2, 32, 128), recipe="tensorwise")
    assert ours(forward) == {"vendor": 7}
    # Here q, k and v run apart.
    assert ours(backward) == {"fp8_amax": 1, "fp8_cast": 6 + 7 + 2, "vendor": 14}
    assert len(forward) <= 44 and len(backward) <= 50


def test_a_blockwise_block_takes_no_amax_apart():
    forward, backward = launches(block(), randn(2, 32, 128), recipe="blockwise")
    assert ours(forward) == {"fp8_cast_blocks": 4 + 7, "fp8_hopper_block_mm": 7}
    assert ours(backward) == {"fp8_cast_blocks": 6 + 7 + 2, "fp8_hopper_block_mm": 14}


@pytest.mark.parametrize(("mode", "clears"), [(None, 1), ("reduce-overhead", 4)])
def test_one_launch_clears_all_the_amaxes_of_a_graph(mode, clears):
    _, backward = launches(mlp(64, 64, 64, 64, 64, bias=False), randn(32, 64), mode=mode)
    assert backward.count("fp8_amax") == 4 and backward.count("pointwise") == clears


def test_quantize_kernels_need_no_launcher_from_the_c_compiler():
    with simulate("sm90", run=False) as gpu:
        model = nn.Sequential(nn.SiLU(), nn.Linear(8192, 16), nn.Linear(16, 16))
        fp8(model.bfloat16())(randn(128, 8192))
        found = {(x.name, x.kind, x._launch_configs()[0].num_warps) for x in gpu.kernels()}
    assert {("fp8_cast", "fixed_config", 4), ("fp8_quantize_rows", "fixed_config", 16)} < found


@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_kernel_that_builds_descriptors_has_an_allocator_in_any_thread(monkeypatch, is_grouped):
    from triton.runtime import _allocation

    scratch, run = [], simulator.Kernel.run

    def launch(kernel, *args, **kwargs):
        if "make_tensor_descriptor" in kernel.function.src or kernel.name == "fp8_grouped_mm":
            scratch.append(_allocation._allocator.get()(128, 128, 0).nbytes)
        run(kernel, *args, **kwargs)

    monkeypatch.setattr(simulator.Kernel, "run", launch)
    model = Model(lambda m, x: x @ m.w, w=torch.randn(*[2] * is_grouped, 32, 24))
    with simulate("sm90", run=False), ThreadPoolExecutor(2) as threads:
        compiled, x = fp8(model), randn(2, 16, 32, dtype=torch.float32)
        compiled(x).sum().backward()
        scratch.clear()
        # A new context has no allocator, as a new thread or an earlier asyncio task has none.
        output = threads.submit(Context().run, compiled, x).result()
        threads.submit(Context().run, output.sum().backward).result()
    assert scratch == [128] * 3


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
def test_a_quantize_kernel_declares_all_that_triton_sees_it_write(recipe, monkeypatch):
    declared, pairs = patches._declared, []

    def both(written, *launch):
        found = declared(written, *launch), patches._analyze_once(*launch)
        pairs.append([x if isinstance(x, list) else list(x.read_writes.writes) for x in found])
        return found[0]

    monkeypatch.setattr(patches, "_declared", both)
    launches(mlp(512, 1024), randn(2048, 512), recipe=recipe)
    assert len(pairs) >= 4 and all(own == seen for own, seen in pairs)


@pytest.mark.parametrize(("tokens", "is_large"), [(2**17, False), (2**18, True)])
def test_a_large_copy_is_not_held_for_the_next_layer(tokens, is_large):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))
    _, (_, backward) = run_and_get_code(launches, model, randn(tokens, 64), recipe="blockwise")
    made = rf"(\w+) = empty_strided_cpu\(\((?:{tokens}, 64|64, {tokens})\), .*float8"
    copies = re.findall(made, backward)
    # Each layer's gradient has two.
    assert (len(copies) == 3 * 2) == is_large
    assert all(re.search(rf"del {name}\b", backward) for name in copies[:-1])


@pytest.mark.parametrize("rounds", [False, True])
def test_a_graph_with_no_fp8_gets_inductors_own_kernels(rounds):
    def kernels(**arguments):
        model, x = nn.Sequential(nn.Linear(64, 64), nn.SiLU(), nn.Tanh()).bfloat16(), randn(32, 64)
        with simulate("sm90", run=False) as gpu:
            torch.compile(model, **arguments)(x).backward(x.detach())
            return [(x.function.src, x.triton_meta["enable_fp_fusion"]) for x in gpu.kernels()]

    with torch._inductor.config.patch(emulate_precision_casts=rounds):
        found = kernels(backend="fp8")
        assert found == kernels() and {fuses for _, fuses in found} == {not rounds}


def test_a_large_weight_is_read_once_in_each_pass():
    forward, backward = launches(mlp(2048, 4096, bias=False), randn(16, 2048))
    assert sorted(forward) == ["fp8_cast", "reduction", "reduction", "vendor"]
    assert ours(backward) == {"fp8_amax": 1, "fp8_cast": 2, "vendor": 2}


@pytest.mark.parametrize("producer", [lambda x: F.rms_norm(x, [256]), lambda x: F.silu(x) * x])
def test_in_inference_a_quantize_is_part_of_its_producer(producer):
    model = Model(lambda m, x: m.layer(producer(x)), layer=nn.Linear(256, 512))
    with torch.no_grad():
        forward, _ = launches(model, randn(1024, 256), cache_weights=True)
    assert forward == [*REFRESH, "reduction", "vendor"]


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_block_decodes_with_four_matmuls_and_a_kernel_before_each(is_stored):
    model = Block(Size(width=128, hidden=14336, heads=4, kv_heads=2, tokens=0)).bfloat16()
    if is_stored:
        quantize_(model)
    with torch.no_grad():
        forward, _ = launches(model, randn(1, 1, 128), cache_weights=True)
    assert forward == [*REFRESH * (not is_stored), *["reduction", FEW] * 4, "pointwise"]


def test_by_default_a_served_weight_takes_one_more_kernel():
    with torch.no_grad():
        forward, _ = launches(mlp(4096, 1024, bias=False), randn(1024, 4096))
    assert forward == ["reduction", "reduction", "vendor"]


def test_projections_that_leave_the_graph_are_not_copied():
    with simulate("sm90", run=False) as gpu, torch.no_grad():
        fp8(Projections(2, 256, 64).bfloat16(), cache_weights=True)(randn(1024, 256))
    assert gpu.names() == [*REFRESH, "reduction", "vendor", "vendor"]


def test_weight_only_writes_no_float_weight_for_few_tokens():
    with torch.no_grad():
        forward, _ = launches(
            mlp(256, 512), randn(16, 256), recipe="weight_only", cache_weights=True
        )
    assert forward == [*REFRESH, FEW]


def test_the_template_takes_scales_bias_and_an_activation_in_its_epilogue():
    with torch.no_grad():
        forward, _ = launches(
            nn.Sequential(nn.Linear(256, 500), nn.ReLU()), randn(1024, 256), cache_weights=True
        )
    assert forward == [*REFRESH, "reduction", "template"]


def test_a_norm_reads_the_residual_stream_and_not_all_its_terms():
    with simulate("sm90", run=False) as gpu, torch.no_grad():
        fp8(nn.Sequential(block(), block()).bfloat16())(randn(2, 128, 128))
    last = gpu.kernels()[-1].function.arg_names
    assert len([name for name in last if name.startswith("in_")]) == 2


def served_kernels(card, tokens, width=128, recipe="rowwise"):
    model = Block(Size(width=width, hidden=256, heads=4, kv_heads=2, tokens=0)).bfloat16()
    quantize_(model, {"recipe": recipe})
    with simulate(card, run=False) as gpu, torch.no_grad():
        fp8(model, recipe=recipe)(randn(tokens, 1, width))
    return gpu.kernels()


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_a_step_of_decoding_overlaps_its_launches_and_each_kernel_waits_first(recipe):
    for kernel in served_kernels("sm90", 2, recipe=recipe):
        before, wait, _ = kernel.function.src.partition("tl.extra.cuda.gdc_wait()")
        assert wait and kernel.triton_meta["launch_pdl"], kernel.name
        assert "tl.load" not in before and "tl.store" not in before
        assert kernel.name != FEW or kernel.constants["OVERLAPS"]


def test_a_large_kernel_in_a_step_of_decoding_does_not_overlap():
    model = mlp(128, 128).bfloat16()
    quantize_(model)
    with simulate("sm90", run=False) as gpu, torch.no_grad():
        fp8(lambda x, cache: (model(x), cache * 2))(randn(2, 128), randn(4096, 1024))
    left_out = [x for x in gpu.kernels() if not x.triton_meta.get("launch_pdl")]
    assert [x.name for x in left_out] == ["pointwise"] and FEW in gpu.names()


def assert_none_overlaps(kernels):
    for kernel in kernels:
        assert not kernel.triton_meta.get("launch_pdl") and not kernel.constants.get("OVERLAPS")


@pytest.mark.parametrize(("card", "tokens"), [("sm90", 512), ("sm89", 2), ("gfx942", 2)])
def test_no_launch_overlaps_beside_the_vendors_matmul_or_on_other_cards(card, tokens):
    assert_none_overlaps(served_kernels(card, tokens))


@pytest.mark.parametrize("recipe", ["weight_only", "blockwise"])
def test_no_launch_overlaps_beside_a_matmul_with_smaller_tiles(recipe):
    kernels = served_kernels("sm90", 2, recipe=recipe)
    assert FEW in [kernel.name for kernel in kernels]
    assert_none_overlaps(kernels)


def test_only_a_kernel_that_quantizes_holds_long_rows():
    model = Model(lambda m, x: m.norm(m.linear(m.norm(x))), norm=nn.LayerNorm(3072))
    model.linear = nn.Linear(3072, 3072)
    quantize_(model.bfloat16())
    with simulate("sm90", run=False) as gpu, torch.no_grad():
        fp8(model)(randn(512, 3072))
    kinds = [kernel.kind for kernel in gpu.kernels() if kernel.name == "reduction"]
    assert kinds == ["persistent_reduction", "reduction"]


def test_a_narrow_weight_with_a_long_k_is_cut_and_added_up_by_its_reader():
    quantize_(model := nn.Sequential(nn.Linear(8192, 16), nn.ReLU()).bfloat16())
    x = randn(3, 8192).detach()
    with simulate("sm90") as gpu, torch.no_grad():
        got = fp8(model)(x)
    assert gpu.names() == ["reduction", FEW, "pointwise"]
    assert gpu.launches[1].constants["SPLITS"] == 2 and sqnr(model(x), got) > 28


@pytest.mark.parametrize(
    ("card", "recipe"), [("sm90", "weight_only"), ("sm90", "blockwise"), ("sm100", "mxfp8")]
)
def test_each_part_of_a_cut_k_takes_its_own_scales(card, recipe):
    model, growth = nn.Sequential(nn.Linear(8192, 16)).bfloat16(), torch.logspace(0, 2, 8192)
    model[0].weight.data *= growth
    quantize_(model, {"recipe": recipe})
    x = (torch.randn(3, 8192) / growth).bfloat16()
    with simulate(card) as gpu, torch.no_grad():
        got = fp8(model)(x)
    assert [x.constants["SPLITS"] > 1 for x in gpu.launches if x.name == FEW] == [True]
    assert sqnr(model(x), got) > 28


@pytest.mark.parametrize("backward", [False, True])
def test_a_table_of_cosines_is_worked_out_once_for_all_heads(backward):
    def forward(m, x):
        angles = torch.arange(64)[:, None] * torch.arange(16).double().exp()
        table = angles.cos().repeat_interleave(2, 1).float()[:, None]
        return (m.linear(x).view(64, 8, 32) * table).bfloat16()

    model = Model(forward, linear=nn.Linear(32, 256)).bfloat16()
    with simulate("sm90", run=False) as gpu, torch.set_grad_enabled(backward):
        if (output := fp8(model)(randn(64, 32))).requires_grad:
            output.backward(output)
    with_cosines = [
        kernel.function.src for kernel in gpu.kernels() if "cos(" in kernel.function.src
    ]
    assert with_cosines and all(f"xnumel = {64 * 32}\n" in source for source in with_cosines)
