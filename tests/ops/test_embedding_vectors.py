"""Vectors that FBGEMM and PyTorch made. They are kept beside the checkout, not in it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from embedding_helpers import REFERENCE_AND_KERNEL, call, running_on

from fp8_compile import TableBatchedEmbedding, pack_rows, unpack_rows
from fp8_compile.config.row_formats import Codec
from fp8_compile.ops.embedding import row_reference

PATH = Path(__file__).resolve().parents[3] / "shared" / "embedding" / "public.npz"
if not PATH.is_file():
    pytest.skip(f"the vectors are not at {PATH}", allow_module_level=True)

with np.load(PATH) as file:
    CASES = json.loads(str(file["index"]))["cases"]
    ARRAYS = dict(file)

pytestmark = pytest.mark.filterwarnings("ignore:TableBatchedEmbedding repaired")

# The dtype, the relative tolerance, and what is added to the case's absolute one.
OUTPUTS = {
    "out_f32": (torch.float32, 0, 0),
    "out_f16": (torch.float16, 2**-10, 2**-24),
    "out_bf16": (torch.bfloat16, 2**-7, 0),
}

# No layout has a float32 scale and bias in front of the codes.
NOT_COVERED = ("decode8_f32_first",)


def cases(*kinds):
    chosen = [case for case in CASES if case["kind"] in kinds and case["name"] not in NOT_COVERED]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["name"])


def tensor(case, key):
    array = ARRAYS.get(f"{case['name']}/{key}")
    if array is None:
        return None
    x = torch.from_numpy(array.copy())
    return x.view(torch.bfloat16) if x.dtype == torch.uint16 else x


def outputs(case, where):
    """A kernel is slow to interpret or compile, so there the cases take turns with the dtypes."""
    keys = list(OUTPUTS)
    return [keys[CASES.index(case) % 3]] if where != "cpu" else keys


def assert_output(case, key, got):
    _, rtol, atol = OUTPUTS[key]
    torch.testing.assert_close(
        got.cpu(), tensor(case, key), rtol=rtol, atol=atol + case.get("atol", 0)
    )


def format_of(case):
    if "bits" in case:
        return f"int{case['bits']}"
    return "fbgemm_fp8" if case["forward"] else "fbgemm_fp8_backward"


def test_every_kind_of_case_is_tested():
    kinds = {"fused", "fused_decode", "fp8_rowwise", "hfp8", "tbe"}
    assert {case["kind"] for case in CASES} == kinds


# The bytes of FBGEMM's CUDA int8 quantizer are read, and never written.
@pytest.mark.parametrize(
    "case",
    [c for c in CASES if c["kind"] in ("fused", "fp8_rowwise") and c.get("variant") != "cuda"],
    ids=lambda case: case["name"],
)
def test_pack(case, device):
    packed = pack_rows(tensor(case, "x").to(device), format_of(case))
    assert torch.equal(packed.cpu(), tensor(case, "packed"))


@REFERENCE_AND_KERNEL
@cases("fused", "fused_decode", "fp8_rowwise")
def test_unpack(case, where):
    layout = "tbe" if case.get("qparam_position") == "first" else "fused"
    with running_on(where) as device:
        packed = tensor(case, "packed").to(device)
        for key, (dtype, *_) in OUTPUTS.items():
            got = unpack_rows(packed, format_of(case), layout=layout, dtype=dtype)
            assert_output(case, key, got)


@REFERENCE_AND_KERNEL
@cases("hfp8")
def test_unscaled_fp8(case, where):
    bits, bias = case["exponent_bits"], case["exponent_bias"]
    codes = row_reference.encode_finite_fp8(tensor(case, "x"), Codec(8, bits, bias))
    assert torch.equal(codes, tensor(case, "packed"))
    module = TableBatchedEmbedding(
        [("", 1, 256, "fp8", "host")],
        weight_lists=[(torch.arange(256).byte()[None], None)],
        pooling_mode="none",
        output_dtype="fp32",
        fp8_exponent_bits=bits,
        fp8_exponent_bias=bias,
    )
    values = call(module, where, torch.tensor([0]), torch.tensor([0, 1]))
    assert torch.equal(values.flatten(), tensor(case, "all_codes_f32").flatten())


def module_for(case, dtype):
    tables = case["tables"]
    module = TableBatchedEmbedding(
        [("", table["rows"], table["dim"], table["type"], "host") for table in tables],
        case["feature_table_map"],
        [tensor(case, f"remap{index}") for index in range(len(tables))],
        case["pooling"],
        bounds_check_mode=case["bounds_check"],
        use_array_for_index_remapping="hash" not in case["name"],
        output_dtype=dtype,
        row_alignment=case["row_alignment"],
        fp8_exponent_bits=case["fp8_exponent_bits"],
        fp8_exponent_bias=case["fp8_exponent_bias"],
    )
    module.initialize_weights()
    for index, (rows, _) in enumerate(module.split_embedding_weights(False)):
        rows.copy_(tensor(case, f"table{index}"))
    return module


@cases("tbe")
def test_tbe_storage(case):
    module = module_for(case, torch.float32)
    stored = [rows for rows, _ in module.split_embedding_weights(False)]
    assert [rows.storage_offset() for rows in stored] == case["table_offsets"]
    assert module.weights.numel() == case["buffer_bytes"]
    for index, table in enumerate(case["tables"]):
        values = tensor(case, f"float{index}")
        if values is not None and table["type"].startswith("INT"):
            packed = pack_rows(values, table["type"].lower(), layout="tbe")
            assert torch.equal(packed, stored[index][:, : packed.size(1)])


@REFERENCE_AND_KERNEL
@cases("tbe")
def test_tbe_forward(case, where):
    inputs = [tensor(case, key) for key in ("indices", "offsets", "per_sample_weights")]
    inputs = [x for x in inputs if x is not None]
    for key in outputs(case, where):
        module = module_for(case, OUTPUTS[key][0])
        if case["raises"]:
            with pytest.raises(IndexError):
                call(module, where, *inputs)
        else:
            assert_output(case, key, call(module, where, *inputs))
