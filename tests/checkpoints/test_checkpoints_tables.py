"""Packed tables in checkpoints."""

import json
import warnings

import pytest
import torch
from helpers import Model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from fp8_compile import (
    TableBatchedEmbedding,
    load_checkpoint,
    pack_rows,
    quantize_,
    save_checkpoint,
    unpack_rows,
)
from fp8_compile.checkpoints import saving
from fp8_compile.embeddings.stored_tables import PackedTable
from fp8_compile.stored.quantized_weight import QuantizedWeight

FORMATS = {"a": "fp8", "b": "int8", "c": "int4", "d": "int2", "twin": "int2"}


def recommender(embedding=None):
    model = Model(
        None,
        a=nn.Embedding(9, 10),
        b=nn.EmbeddingBag(7, 3),
        c=nn.EmbeddingBag(5, 6),
        d=nn.Embedding(4, 12),
        twin=nn.EmbeddingBag(4, 12),
        top=nn.Linear(16, 4),
    ).bfloat16()
    model.twin.weight = model.d.weight
    if embedding:
        quantize_(model, {"embedding": embedding})
    return model


def tables(model):
    return {
        name: (x.format, x.shape, x.dtype, x.device, x.requires_grad, x.packed.tolist())
        for name, x in model.named_parameters()
        if isinstance(x, PackedTable)
    }


@pytest.mark.parametrize("into", ["float", "meta", "same", "other"])
def test_tables_come_back(tmp_path, monkeypatch, device, into):
    monkeypatch.setattr(saving, "SHARD_BYTES", 200)
    model = recommender(FORMATS).to(device)
    save_checkpoint(model, tmp_path)
    with torch.device("meta" if into == "meta" else device):
        target = recommender({"same": FORMATS, "other": "int8"}.get(into))
    before = target.a.weight
    with torch.device(device), warnings.catch_warnings(action="error"):
        load_checkpoint(target, tmp_path)
    assert tables(target) == tables(model) and len(tables(model)) == 4
    assert target.twin.weight is target.d.weight and isinstance(target.top.weight, QuantizedWeight)
    assert (target.a.weight is before) == (into == "same")


def test_a_float_table_in_the_file_becomes_float_again(tmp_path):
    model, target = recommender({"b": "int8"}), recommender(FORMATS)
    save_checkpoint(model, tmp_path)
    load_checkpoint(target, tmp_path)
    assert list(tables(target)) == ["b.weight"] and torch.equal(target.a.weight, model.a.weight)


ROWS = pack_rows(torch.tensor([[0.0, 15.0, 3.0, 4.0], [1.0, 2.0, 16.0, 1.0]]), "int4")
RECORD = {"format": "int4", "dim": 4}


def metadata(tables):
    return {"version": 1, "extras": None, "weights": {}, "tables": tables}


def write(folder, rows=ROWS, record=RECORD, **more):
    tensors = {"first": torch.zeros(1), "table.weight": rows, **more}
    records = dict.fromkeys(["table.weight", *more], record) if record else {}
    save_file(tensors, folder / "model.safetensors", {"fp8_compile": json.dumps(metadata(records))})
    return folder


def small(**options):
    return Model(None, first=torch.ones(1), table=nn.Embedding(2, 4, **options))


def test_version_1_is_read_and_written(tmp_path):
    load_checkpoint(model := small(), write(tmp_path))
    assert model.table(torch.tensor([1, 0])).tolist() == [[1, 2, 16, 1], [0, 15, 3, 4]]
    with warnings.catch_warnings(action="error"):
        save_checkpoint(model, tmp_path / "again")
    path = tmp_path / "again" / "model.safetensors"
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["fp8_compile"]) == metadata({"table.weight": RECORD})
    torch.testing.assert_close(load_file(path)["table.weight"], ROWS)


@pytest.mark.parametrize(
    ("change", "options", "fault"),
    [
        ({"record": None}, {}, "no format and dimension"),
        ({"rows": ROWS[:, :5].contiguous()}, {}, r"shape \[2, 5\].*\[rows, 6\]"),
        ({"rows": ROWS.flatten()}, {}, r"shape \[12\]"),
        ({"rows": ROWS.float()}, {}, "is torch.float32"),
        ({"rows": ROWS[:1]}, {}, r"shape \[1, 4\], and the model's has \[2, 4\]"),
        ({"record": {"format": "int2", "dim": 8}}, {}, r"shape \[2, 8\]"),
        ({"record": {"format": "int3", "dim": 4}}, {}, "'int3' is none of"),
        ({"record": {"format": "int4", "dim": 5}}, {}, "dimension 5"),
        ({"record": {"format": "int4"}}, {}, "damaged"),
        ({}, {"max_norm": 1.0}, "max_norm"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(tmp_path, change, options, fault):
    model = small(**options)
    with pytest.raises(ValueError, match=fault) as error:
        load_checkpoint(model, write(tmp_path, **change))
    assert "'table.weight'" in str(error.value) and "model.safetensors" in str(error.value)
    assert model.first.item() == 1 and not tables(model)


def test_a_tied_table_may_be_in_the_file_twice(tmp_path):
    model = small()
    model.twin = nn.EmbeddingBag(2, 4)
    model.twin.weight = model.table.weight
    with pytest.raises(ValueError, match="differ, and the model ties them"):
        load_checkpoint(model, write(tmp_path, **{"twin.weight": ROWS.flip(0)}))
    load_checkpoint(model, write(tmp_path, **{"twin.weight": ROWS.clone()}))
    assert model.twin.weight is model.table.weight and torch.equal(model.twin.weight.packed, ROWS)


def test_a_head_that_is_tied_to_a_packed_table_is_named(tmp_path):
    model = small()
    model.head = nn.Linear(4, 2, bias=False)
    model.head.weight = model.table.weight
    with pytest.warns(UserWarning, match="linear head will dequantize"):
        load_checkpoint(model, write(tmp_path))
    assert model.head(torch.ones(4)).tolist() == [22, 20]


def test_rows_with_as_many_bytes_as_values_cannot_pass_for_values(tmp_path):
    model, other = nn.Embedding(4, 8), nn.Embedding(4, 8)
    quantize_(model, {"embedding": "int4"})
    save_checkpoint(model, tmp_path)
    with pytest.raises(RuntimeError, match="size mismatch"):
        other.load_state_dict(load_file(tmp_path / "model.safetensors"))
    load_checkpoint(other, tmp_path)
    assert torch.equal(other.weight.packed, model.weight.packed)


def test_a_view_of_a_table_is_named(tmp_path):
    model = nn.Embedding(4, 8)
    quantize_(model, {"embedding": "int4"})
    model.weight = nn.Parameter(model.weight[:2], requires_grad=False)
    with pytest.raises(ValueError, match="'weight' is a view of a packed table"):
        save_checkpoint(model, tmp_path)


def tied(device="cpu", **options):
    model = Model(None, table=nn.Embedding(9, 10), head=nn.Linear(10, 9, bias=False)).to(device)
    model.head.weight = model.table.weight
    if options:
        quantize_(model, {"quantize_head": "plain", **options})
    return model


def saved(folder):
    files = (file for file in folder.iterdir() if file.name != "config.json")
    return {name: x for file in files for name, x in load_file(file).items()}


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "weight_only"])
def test_a_selected_table_and_its_fp8_head_are_on_disk_once(tmp_path, device, recipe):
    model = tied(device, recipe=recipe, embedding="int4")
    for target in (tied(device), tied(device, recipe=recipe)):
        save_checkpoint(model, tmp_path)
        ((name, rows),) = saved(tmp_path).items()
        assert (name, rows.shape) == ("table.weight", (9, 16))
        assert torch.equal(unpack_rows(rows, "fp8", dim=10), model.head.weight.dequantize().cpu())
        with warnings.catch_warnings(action="error"):
            load_checkpoint(target, tmp_path)
        ours, theirs = target.head.weight, model.head.weight
        assert ours is target.table.weight and ours.scheme == theirs.scheme
        assert all(map(torch.equal, ours._parts(), theirs._parts()))
        model = target


def test_a_table_that_only_follows_its_head_stays_readable_by_others(tmp_path):
    model = tied(recipe="rowwise")
    save_checkpoint(model, tmp_path)
    assert torch.equal(saved(tmp_path)["table.weight"], model.head.weight.dequantize())
    load_checkpoint(target := tied(embedding="fp8"), tmp_path)
    save_checkpoint(target, tmp_path)
    assert saved(tmp_path)["table.weight"].dtype == torch.float32
    quantize_(target, {"embedding": "fp8"})
    save_checkpoint(target, tmp_path)
    assert [x.dtype for x in saved(tmp_path).values()] == [torch.uint8]


def test_a_tied_table_from_gfx942_keeps_its_bytes(tmp_path, pretend_to_be):
    pretend_to_be("gfx942")
    model = tied(embedding="fp8")
    model.head.weight.qdata.view(torch.uint8)[0, :2] = torch.tensor([0x7F, 0x01])
    save_checkpoint(model, tmp_path)
    load_checkpoint(target := tied(), tmp_path)
    assert target.head.weight.qdata.dtype == torch.float8_e4m3fnuz
    assert all(map(torch.equal, target.head.weight._parts(), model.head.weight._parts()))


def test_rows_that_lost_their_one_scale_are_refused(tmp_path):
    save_checkpoint(tied(recipe="tensorwise", embedding="fp8"), tmp_path)
    with safe_open(path := tmp_path / "model.safetensors", "pt") as file:
        rows, metadata = file.get_tensor("table.weight").clone(), file.metadata()
    rows[4, -1] += 1
    save_file({"table.weight": rows}, path, metadata)
    with pytest.raises(ValueError, match="changed after the save"):
        load_checkpoint(tied(), tmp_path)


def batched(device, type="int8", **options):
    specs = [("a", 10, 8, type, "device"), ("b", 5, 8, "int4", "device")]
    tables = TableBatchedEmbedding(specs, device=device, **options)
    return Model(None, first=torch.randn(1), tables=tables, again=tables)


@pytest.mark.parametrize("into", ["empty", "meta", "remapped"])
def test_a_table_batched_embedding_comes_back(tmp_path, device, into):
    backwards = torch.arange(5).flip(0)
    model = batched(device, index_remapping=[backwards, None])
    model.tables.fill_random_weights()
    options = {"index_remapping": [None, backwards]} if into == "remapped" else {}
    target = batched("meta" if into == "meta" else device, **options)
    with warnings.catch_warnings(action="error"):
        save_checkpoint(model, tmp_path)
        with torch.device(device):
            load_checkpoint(target, tmp_path)
    bags = torch.arange(4, device=device), torch.arange(5, device=device)
    assert torch.equal(target.tables(*bags), model.tables(*bags))


def test_a_table_batched_embedding_of_other_rows_is_refused(tmp_path):
    save_checkpoint(batched("cpu"), tmp_path)
    before = (target := batched("cpu", "fp8_rowwise")).first.item()
    with pytest.raises(ValueError, match=r"'tables.weights' in .* table 0 has exponent_bits=0"):
        load_checkpoint(target, tmp_path)
    save_checkpoint(recommender("int8"), tmp_path)
    with pytest.raises(ValueError, match=r"lacks \['tables.weights'"):
        load_checkpoint(target, tmp_path)
    assert target.first.item() == before
