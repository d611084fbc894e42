"""The look-up kernel against its reference, and as each card compiles it."""

import re

import pytest
import torch
from embedding_helpers import (
    KERNELS,
    REFERENCE_AND_KERNEL,
    ROW_TYPES,
    call,
    eager_simulator,
    random_bags,
    running_on,
    tbe,
)

from fp8_compile import pack_rows, unpack_rows
from fp8_compile.config import devices, row_formats
from fp8_compile.ops.embedding import tbe as tbe_ops
from fp8_compile.ops.embedding import tbe_descriptors

pytestmark = pytest.mark.filterwarnings("ignore:TableBatchedEmbedding repaired")

LONG = devices.BagTile().long


@KERNELS
@pytest.mark.parametrize("row_alignment", [1, 16])
def test_every_row_type_in_one_batch(where, row_alignment):
    tables = [(9, 12 if name == "int2" else 10, name) for name in ROW_TYPES]
    module = tbe(tables, row_alignment=row_alignment)
    inputs = random_bags(torch.randint(5, (19 * len(tables),)).tolist(), 9)
    expected = call(module, "cpu", *inputs)
    torch.testing.assert_close(call(module, where, *inputs), expected, rtol=0, atol=2e-6)


@KERNELS
def test_a_long_bag_has_the_same_sum_in_any_batch(where):
    module = tbe([(50, 136, "int4")], pooling_mode="mean", row_alignment=16)
    lengths = [2, 300, LONG + 1, 0, 3]
    indices, offsets = random_bags(lengths, 50)
    weights = torch.randn(len(indices))
    got = call(module, where, indices, offsets, weights)
    torch.testing.assert_close(got, call(module, "cpu", indices, offsets, weights))
    alone = call(module, where, indices[2:302], torch.tensor([0, 300]).int(), weights[2:302])
    assert torch.equal(alone[0], got[1])


@KERNELS
@pytest.mark.parametrize("pooling_mode", ["sum", "none"])
def test_offsets_are_repaired_across_blocks_and_spans(monkeypatch, where, pooling_mode):
    eager_simulator()
    monkeypatch.setattr("fp8_compile.lowerings.embedding.tbe.OFFSETS_BLOCK", 16)
    monkeypatch.setattr("fp8_compile.lowerings.embedding.tbe.SPANS", 4)
    indices, offsets = random_bags([1] * 106, 11)
    offsets[[0, 14, 40, 63, 65, 80, 106]] = torch.tensor([2, 18, -5, 67, 1, 85, 3]).int()
    offsets[30] = 34
    indices[[7, 90]] = torch.tensor([11, -2]).int()
    modules = [tbe([(11, 8, "int8"), (11, 8, "fp16")], pooling_mode=pooling_mode) for _ in "ab"]
    expected = call(modules[0], "cpu", indices, offsets)
    assert torch.equal(call(modules[1], where, indices, offsets), expected)
    assert [module.bounds_check_warning.item() for module in modules] == [10, 10]


@REFERENCE_AND_KERNEL
@pytest.mark.parametrize("mode", ["ignore", "none"])
@pytest.mark.parametrize("pooling_mode", ["sum", "none"])
def test_wild_input_reads_nothing_outside_the_tables(where, mode, pooling_mode):
    options = {"bounds_check_mode": mode, "pooling_mode": pooling_mode}
    module = tbe([(0, 4, "fp32"), (3, 4, "fp32")], index_remapping=[None, None], **options)
    module.weights.fill_(255)  # NaN
    module.split_embedding_weights()[1][0].zero_()
    indices = torch.tensor([0, 2**62, -(2**63), 3, 2**32, -2])
    for offsets in ([0, 1, 2, 4, 6], [-(2**62), 2**62, 1, -1, 2**40]):
        assert call(module, where, indices, torch.tensor(offsets)).eq(0).all()


@REFERENCE_AND_KERNEL
def test_the_last_row_of_a_table_past_two_billion_bytes(where):
    rows, last = 2**22 + 1, pack_rows(torch.randn(1, 1024), "int4", layout="tbe")
    layout = row_formats.layout_for_width("int4", "tbe", last.size(1), None)
    table = tbe_descriptors.Table(layout=layout, rows=rows, stride=layout.width, address=0)
    descriptors, variants = tbe_descriptors.describe([(table, range(0))], mean=False)
    expected = unpack_rows(last, "int4", layout="tbe")
    with running_on(where) as device:
        # Pages that are never touched take no memory.
        storage = torch.empty(rows * layout.width, dtype=torch.uint8, device=device)
        table.view(storage)[-1:] = last
        indices, offsets = (torch.tensor(x, device=device).int() for x in ([rows - 1], [0, 1]))
        tensors = storage, torch.tensor(descriptors, device=device), None, indices, offsets
        got = tbe_ops.look_up(*tensors, None, variants, [1024], True, True, torch.float)
    assert storage.numel() > 2**31 and torch.equal(got.cpu(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("row_type", ["int8", "int4", "int2", "fp8_rowwise"])
def test_a_large_skewed_batch_is_right_and_the_same_on_every_run(row_type):
    module = tbe([(1000, 128, row_type)] * 4, row_alignment=16)
    inputs = random_bags((torch.randn(4 * 2048) * 1.2 + 2).exp().long().tolist(), 1000)
    expected, got = call(module, "cpu", *inputs), call(module, "cuda", *inputs)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-3)
    assert all(torch.equal(call(module, "cuda", *inputs), got) for _ in range(3))


def test_any_mix_of_tables_takes_one_launch_after_the_check():
    module = tbe([(3, 8, name) for name in ROW_TYPES])
    with eager_simulator().interpret("gfx942") as launches:
        got = module(*random_bags([0] * len(ROW_TYPES), 3))
    assert launches == ["fp8_repair_offsets", "fp8_look_up"] and not got.any()


@pytest.mark.parametrize("card", ["sm80", "sm90", "gfx942"])
def test_the_kernels_compile_to_wide_accesses(card):
    """With no float atomics, and keeping the subnormal floats through which codes are decoded."""
    module = tbe(
        [(3, 128, "int4"), (3, 128, "fp8_rowwise")], row_alignment=16, output_dtype=torch.bfloat16
    )
    with eager_simulator().compile_only(card) as compiled:
        module(*random_bags([1, 1], 3))
        unpack_rows(pack_rows(torch.randn(3, 128), "int4"), "int4", dtype=torch.bfloat16)
    for name in ("fp8_look_up", "fp8_unpack_rows"):
        if card == "gfx942":
            code = compiled[name].asm["amdgcn"]
            assert "_store_dwordx4" in code and "_load_ubyte" not in code
            assert not re.search(r"atomic\w+_f(16|32)", code)
            assert ".amdhsa_float_denorm_mode_32 3" in code
        else:
            code = compiled[name].asm["ptx"]
            assert "st.global.v4.b32" in code and "ld.global.b8" not in code
            assert not re.search(r"(atom|red)\.\S*f(16|32)", code)
            assert ".ftz" not in code
    if card != "gfx942":
        converts = re.search(r"cvt\.\S*e4m3", compiled["fp8_look_up"].asm["ptx"])
        assert bool(converts) == (card == "sm90")
