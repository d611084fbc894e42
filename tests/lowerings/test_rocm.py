"""gfx942's fnuz types, on the CPU, and other cards' launch configs, on whatever GPU there is."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import Model, assert_close, decibels, fp8, mlp, randn

from fp8_compile import quantize_, unpack_rows
from fp8_compile.check import runner
from fp8_compile.check.cases import all_cases
from fp8_compile.config import devices
from fp8_compile.ops import linear as linear_ops

pytest.importorskip("triton")
from simulator import simulate

FNUZ = torch.float8_e4m3fnuz


def test_gfx942_trains_by_blocks_with_no_option_for_its_types():
    model, x = mlp(200, 144).bfloat16(), randn(130, 200)
    with simulate("gfx942") as gpu:
        found = decibels(model, fp8(model, recipe="blockwise"), x)
    assert_close(found)
    assert gpu.names().count("fp8_block_mm") == 3 and "fp8_cast_blocks" in gpu.names()


def test_gfx942_quantizes_to_240_and_writes_no_negative_zero():
    def function(x):
        rows, columns = linear_ops.amax(x, ["rows", "columns"])
        return (
            linear_ops.quantize(x, rows, FNUZ, False, False),
            linear_ops.quantize(x, columns, FNUZ, False, True),
            linear_ops.quantize_blocks(x, "e4m3/1x128/float32", FNUZ, False, False),
        )

    x = torch.tensor([-0.0, -1e-9, 3.0, -3.0]).repeat(16, 4)
    x = torch.cat([x, x.flip(1)])
    with simulate("gfx942"):
        for data, _ in fp8(function)(x):
            assert set(data.view(torch.uint8).flatten().tolist()) == {0, 0x7F, 0xFF}
            assert data.float().max() == 240


@pytest.mark.parametrize("tokens", [2, 256])
def test_e4m3fn_bytes_keep_their_values_in_gfx942s_kernels(tokens):
    """0x80 is negative zero there and NaN here, and 0x7E is 448, which is past 240."""
    model = Model(lambda m, x: m.layer(x), layer=torch.nn.Linear(256, 16, bias=False))
    quantize_(model, {"recipe": "weight_only"})
    weight, codes = model.layer.weight, torch.tensor([0x80, 0x7E, *range(0x7F), *range(0x80, 0xFF)])
    weight.qdata.view(torch.uint8).copy_(codes)
    expected = weight.dequantize()[:, :tokens]
    with simulate("gfx942"), torch.no_grad():
        model.layer.weight = torch.nn.Parameter(weight.to("cpu", copy=True), requires_grad=False)
        assert model.layer.weight.qdata.dtype == FNUZ
        got = fp8(model)(torch.eye(256)[:tokens]).T
    assert torch.equal(got, expected)
    assert not got[:, 0].any() and torch.equal(got[:, 1:2], 448 * weight.scale)


def test_a_table_has_e4m3fn_bytes_on_gfx942_too():
    codes = torch.tensor([[0x80, 0x7E, 0xFE, 0x01]], dtype=torch.uint8)
    packed = F.pad(torch.tensor([[0.5]]).view(torch.uint8), (4, 0))
    packed[:, :4] = codes
    with simulate("gfx942") as gpu:
        got = unpack_rows(packed, "fp8")
    assert gpu.names() == ["fp8_unpack_rows"]
    assert got.tolist() == [[0, 224, -224, 2**-10]] and got[0, 0].signbit()


def verify_as(card, name):
    """With another card's tiles. Its FP8 types and MX instructions cannot be borrowed."""
    device = torch.device("cuda")
    own, other = devices.facts(device), devices.DEVICES[card]
    fields = {"name": own.name, "e4m3": own.e4m3, "e5m2": own.e5m2, "vendor_blocks": None}
    facts = replace(other, **fields, mx=None)
    with mock.patch.dict(devices.DEVICES, {own.name: facts}):
        runner.verify(all_cases(facts, thorough=False)[name], device)


@pytest.mark.gpu
def test_other_cards_launch_configs_are_right_on_this_one():
    jobs = {
        f"{card}: {name}": partial(verify_as, card, name)
        for card in ("gfx942", "sm80")
        for name in all_cases(devices.DEVICES[card], thorough=False)
    }
    failures = [f"{name}\n{x.text}" for name, x in runner.run_apart(jobs, 16) if not x.passed]
    assert not failures, "\n".join(failures)
