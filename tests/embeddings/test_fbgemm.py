"""Seeded random cases against the real FBGEMM. It needs its own torch, which `.ci/run` sets up."""

import inspect
import random

import pytest
import torch

from fp8_compile import TableBatchedEmbedding, pack_rows, unpack_rows

fbgemm = pytest.importorskip(
    "fbgemm_gpu.split_table_batched_embeddings_ops_inference", reason="needs fbgemm-gpu-cpu"
)
tbe_utils = pytest.importorskip("fbgemm_gpu.tbe.utils")

Theirs, SparseType = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen, fbgemm.SparseType

pytestmark = pytest.mark.filterwarnings(
    "ignore:TableBatchedEmbedding repaired", "ignore:To copy construct"
)


def test_the_constructor_takes_the_same_arguments_in_the_same_order():
    ours, theirs = (inspect.signature(c).parameters for c in (TableBatchedEmbedding, Theirs))
    assert list(ours) == list(theirs)
    specs = [("", 3, 8, SparseType.INT8, fbgemm.EmbeddingLocation.HOST)]
    with_their_defaults = TableBatchedEmbedding(specs, *[p.default for p in theirs.values()][1:])
    assert repr(with_their_defaults) == repr(TableBatchedEmbedding(specs))


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("seed", range(20))
def test_rows(seed, bits):
    torch.manual_seed(seed)
    dim = random.Random(seed).randint(1, 40) * (1 if bits == 8 else 16 // bits)
    spread = 10 ** torch.empty(500, 1).uniform_(-9, 3.5)
    x = torch.randn(500, dim) * spread + torch.randn(500, 1) * spread.flip(0)
    ops, format = torch.ops.fbgemm, f"int{bits}"
    if bits == 8:
        packed = ops.FloatToFused8BitRowwiseQuantized(x)
        values = ops.Fused8BitRowwiseQuantizedToFloat(packed)
    else:
        packed = ops.FloatToFusedNBitRowwiseQuantizedSBHalf(x, bits)
        values = ops.FusedNBitRowwiseQuantizedSBHalfToFloat(packed, bits)
    assert torch.equal(pack_rows(x, format), packed)
    assert torch.equal(unpack_rows(packed, format), values)
    # Its quantizer for TBEs needs the scale on a word.
    x = x.repeat(1, 4)
    codes, pair = tbe_utils.quantize_embs(x, SparseType(format))
    assert torch.equal(pack_rows(x, format, layout="tbe"), torch.cat([pair, codes], 1))


@pytest.mark.parametrize("seed", range(100))
def test_tbe(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    pooling = rng.choice(list(fbgemm.PoolingMode))
    pooled, prunes = pooling != fbgemm.PoolingMode.NONE, rng.random() < 0.5
    # FBGEMM loses rows of an FP8 table that has pruned indices.
    types = ["int8", "int4", "int2", "fp16", "fp32", *([] if prunes else ["fp8"])]
    specs = [
        (
            f"t{index}",
            rng.randint(1, 50),
            4 * rng.randint(1, 40) if pooled else 24,
            SparseType(rng.choice(types)),
            fbgemm.EmbeddingLocation.HOST,
        )
        for index in range(rng.randint(1, 4))
    ]
    tables = list(range(len(specs)))
    remappings = None
    # It reads remappings by feature, so they go with one feature for each table.
    if prunes and rng.random() < 0.5:
        remappings = [torch.randint(-1, spec[1], (spec[1] + 9,)).int() for spec in specs]
    else:
        tables += rng.choices(tables, k=2)
        rng.shuffle(tables)
    output = rng.choice(["fp32", "fp16", "bf16"])
    options = {
        "feature_table_map": tables,
        "index_remapping": remappings,
        "pooling_mode": pooling,
        "device": "cpu",
        "bounds_check_mode": rng.choice([fbgemm.BoundsCheckMode(mode) for mode in (1, 2)]),
        "output_dtype": SparseType(output),
        "row_alignment": rng.choice([None, 8, 16]),
    }
    ours = TableBatchedEmbedding(specs, **options)
    ours.fill_random_weights()
    theirs = Theirs(specs, weight_lists=ours.split_embedding_weights(), **options)
    assert torch.equal(ours.weights, theirs.weights_host)

    lengths = torch.randint(rng.choice([3, 12, 80]), (len(tables), rng.randint(1, 9)))
    # The highest few indices are out of range. FBGEMM would look -1 up in front of a remapping.
    lowest = -1 if prunes and not remappings else 0
    indices = torch.cat(
        [
            torch.randint(lowest, specs[table][1] + 11, (int(bags.sum()),))
            for table, bags in zip(tables, lengths, strict=True)
        ]
    )
    offsets = torch.cat([lengths.new_zeros(1), lengths.flatten().cumsum(0)])
    dtype = torch.int32 if remappings else rng.choice([torch.int32, torch.int64])
    inputs = [indices.to(dtype), offsets.to(dtype)]
    if pooled and rng.random() < 0.5:
        inputs.append(torch.randn(len(indices)))
    rtol = {"fp32": 0, "fp16": 2**-10, "bf16": 2**-7}[output]
    # Ours goes first, because FBGEMM repairs the input in place.
    torch.testing.assert_close(ours(*inputs), theirs(*inputs), rtol=rtol, atol=5e-5)
