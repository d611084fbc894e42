"""Tables of more than 2^31 bytes, where int32 indices must not give int32 offsets.

The tables lie in a sparse file, so only the rows that are read take memory or disk.
"""

import pytest
import torch
import torch.nn.functional as F
from embedding_helpers import eager_simulator
from helpers import Model, fp8
from torch import nn

from fp8_compile import TableBatchedEmbedding, pack_rows, unpack_rows
from fp8_compile.config.recipes import RECIPES
from fp8_compile.config.weight_format import Scheme
from fp8_compile.embeddings.stored_tables import PackedTable
from fp8_compile.stored.quantized_weight import QuantizedWeight

pytest.importorskip("triton")
from simulator import simulate

ROWS, DIM = 18_000_000, 128
IDS = [ROWS - 1, 3, 17_000_000]


@pytest.fixture
def huge(tmp_path):
    """Makes a `[ROWS, width]` table of zero bytes, which has the given rows at `IDS`."""
    path = tmp_path / "table"

    def make(rows):
        # An offset that wraps around reads the zeros in front, and does not end the process.
        size = 2**32 + ROWS * rows.size(1)
        with path.open("wb") as file:
            file.truncate(size)
        memory = torch.from_file(str(path), shared=True, size=size, dtype=torch.uint8)
        table = memory[2**32 :].view(ROWS, -1)
        table[IDS] = rows
        return table

    yield make
    path.unlink()


def test_a_look_up_and_a_bag_read_the_last_rows(huge):
    rows = pack_rows(torch.randn(3, DIM), "int8")
    table = nn.Parameter(PackedTable(huge(rows), "int8", DIM, torch.float32), requires_grad=False)
    model = Model(
        lambda m, ids: (F.embedding(ids, m.table), F.embedding_bag(ids[:, None], m.table))
    )
    model.table = table
    with simulate("sm90"), torch.no_grad():
        for found in fp8(model)(torch.tensor(IDS, dtype=torch.int32)):
            torch.testing.assert_close(found, unpack_rows(rows, "int8"))


def test_a_table_that_stays_float_gives_its_last_rows(huge):
    rows = torch.randn(3, DIM).bfloat16()
    model = nn.Embedding.from_pretrained(huge(rows.view(torch.uint8)).view(rows.dtype))
    with simulate("sm90"), torch.no_grad():
        assert torch.equal(fp8(model)(torch.tensor(IDS, dtype=torch.int32)), rows)


def test_the_table_of_an_fp8_head_gives_its_last_rows(huge):
    codes = torch.randn(3, DIM).to(torch.float8_e4m3fn)
    data = huge(codes.view(torch.uint8)).view(codes.dtype)
    scheme = Scheme(recipe=RECIPES["tensorwise"])
    model = nn.Embedding(1, DIM)
    weight = QuantizedWeight(data, torch.ones(1), None, scheme, DIM, torch.float32)
    model.weight = nn.Parameter(weight, requires_grad=False)
    with simulate("sm90"), torch.no_grad():
        assert torch.equal(fp8(model)(torch.tensor(IDS, dtype=torch.int32)), codes.float())


@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_the_batched_module_reads_the_last_rows(huge, pooling):
    rows = pack_rows(torch.randn(3, DIM), "int8", layout="tbe")
    module = TableBatchedEmbedding(
        [("items", ROWS, DIM, "int8", "host")],
        device="meta",
        pooling_mode=pooling,
        row_alignment=1,
        output_dtype=torch.float32,
    )
    module.initialize_weights()
    module.weights = huge(rows).flatten()
    module.index_remappings_array = torch.empty(0, dtype=torch.int32)
    module.recompute_module_buffers()
    with eager_simulator().interpret("sm90"):
        found = module(torch.tensor(IDS, dtype=torch.int32), torch.arange(4, dtype=torch.int32))
    torch.testing.assert_close(found, unpack_rows(rows, "int8", layout="tbe"))
