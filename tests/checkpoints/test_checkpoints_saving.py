"""What is saved comes back as it was, and a save that fails harms nothing."""

import copy
import itertools
import json
import os

import pytest
import torch
from helpers import Model, mlp
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from fp8_compile import load_checkpoint, quantize_, save_checkpoint
from fp8_compile.checkpoints import saving, writer
from fp8_compile.config.recipes import RECIPES, parse_recipe
from fp8_compile.config.weight_format import Scheme
from fp8_compile.stored.quantized_weight import QuantizedWeight


class Conv1D(nn.Module):
    def __init__(self, nf, nx):
        super().__init__()
        self.nf, self.weight = nf, nn.Parameter(torch.randn(nx, nf))


def zoo():
    shared = nn.Linear(7, 7)
    model = Model(
        None,
        table=nn.Embedding(50, 20),
        layers=mlp(20, 100, 3, 1, 32),
        conv=Conv1D(24, 20),
        square=Conv1D(16, 16),
        attention=nn.MultiheadAttention(20, 2),
        norm=nn.BatchNorm1d(4),
        twice=nn.Sequential(shared, shared),
        lm_head=nn.Linear(20, 50, bias=False),
    )
    model.lm_head.weight = model.table.weight
    # Small values are where the FP8 types of the vendors differ.
    for weight in (model.layers[0].weight, model.conv.weight):
        weight.data *= torch.logspace(0, -11, weight.size(1))
    model.norm(torch.randn(8, 4))
    return model.bfloat16()


def quantized(*widths, **options):
    model = mlp(*widths)
    quantize_(model, options)
    return model


def contents(model):
    def raw(x):
        return x if x is None else (x.dtype, x.shape, x.flatten().view(torch.uint8).tolist())

    return {
        name: (x.scheme, x.shape, x.stride(), *map(raw, (x.qdata, x.scale, x.input_scale)))
        if isinstance(x, QuantizedWeight)
        else raw(x)
        for name, x in model.state_dict().items()
    }


def loaded(model, folder):
    load_checkpoint(model, folder)
    return model


def files(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


E5M2 = {"base": "rowwise", "output": {"left": {"dtype": "e5m2"}, "right": {"dtype": "e5m2"}}}
MIXED = {"layers.0": "tensorwise", "layers.1": "weight_only", "layers.2": "rowwise_with_gw_hp"}


@pytest.mark.parametrize("card", ["cpu", "gfx942"])
@pytest.mark.parametrize(
    "options",
    [{}, {"recipe": "tensorwise"}, {"recipe": E5M2}, {"overrides": MIXED, "exclude": "square"}],
    ids=["rowwise", "tensorwise", "e5m2", "mixed"],
)
def test_whatever_quantize_makes_comes_back(tmp_path, monkeypatch, pretend_to_be, card, options):
    pretend_to_be(card)
    monkeypatch.setattr(saving, "SHARD_BYTES", 3000)
    model = zoo()
    quantize_(model, {"quantize_head": "plain", **options})
    save_checkpoint(model, tmp_path)
    with torch.device("meta"):
        empty = zoo()
    assert contents(loaded(empty, tmp_path)) == contents(model)
    assert empty.lm_head.weight is empty.table.weight
    assert len(list(tmp_path.glob("*.safetensors"))) > 1


def test_a_model_on_a_device_comes_back(tmp_path, device):
    model = zoo().to(device)
    quantize_(model)
    save_checkpoint(torch.compile(model, backend="fp8"), tmp_path)
    assert contents(loaded(zoo().to(device), tmp_path)) == contents(model)


@pytest.mark.parametrize("card", ["cpu", "gfx942"])
@pytest.mark.parametrize(
    ("scheme", "shape", "static"),
    [
        (Scheme(recipe=RECIPES["tensorwise"]), (1,), torch.tensor([0.1])),
        (Scheme(recipe=RECIPES["rowwise"], input_bound=1200.0), (40, 1), None),
        (Scheme(recipe=RECIPES["weight_only"], block=(16, 32)), (3, 2), None),
        (Scheme(recipe=RECIPES["weight_only"], block=(32, 32), block_inputs=True), (2, 2), None),
    ],
)
def test_whatever_a_load_makes_comes_back(tmp_path, pretend_to_be, card, scheme, shape, static):
    pretend_to_be(card)
    codes = torch.randint(0x7F, (40, 48), dtype=torch.uint8)
    weight = QuantizedWeight(
        codes.view(torch.float8_e4m3fn), torch.rand(shape), static, scheme, 48, torch.float32
    )
    model = mlp(48, 40)
    model[0].weight = nn.Parameter(weight.to("cpu", copy=True), requires_grad=False)
    save_checkpoint(model, tmp_path)
    assert contents(loaded(mlp(48, 40), tmp_path)) == contents(model)
    saved = load_file(tmp_path / "model.safetensors")
    assert torch.equal(saved["0.weight"].view(torch.uint8), codes)
    assert torch.equal(saved["0.weight_scale"], weight.scale)


def test_fnuz_data_is_written_as_e4m3fn(tmp_path, pretend_to_be):
    pretend_to_be("gfx942")
    model = quantized(64, 32, recipe="tensorwise")
    save_checkpoint(model, tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert saved["0.weight"].dtype == torch.float8_e4m3fn
    assert saved["0.weight"].float().abs().max() == 240
    error = saved["0.weight"].float() - model[0].weight.qdata.float()
    assert error.abs().max() <= 2**-10
    assert torch.equal(saved["0.weight_scale"], model[0].weight.scale)


def test_other_readers_get_floats_where_they_would_miss_a_scale(tmp_path):
    model = zoo()
    quantize_(model, {"quantize_head": "plain"})
    save_checkpoint(model, tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    for name in ("conv.weight", "attention.in_proj_weight", "table.weight"):
        assert torch.equal(saved[name], model.get_parameter(name).dequantize())
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert config["ignore"] == ["attention", "conv", "lm_head", "square"]
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["model.safetensors"]
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


VERSION_1 = """{"version": 1, "extras": "fp8_compile-00001.extras", "weights": {"weight": {
  "recipe": {"output": {"left": null, "fast_accum": null,
      "right": {"dtype": "e4m3", "granularity": "rowwise", "power_of_two": false}},
    "grad_input": null, "grad_weight": null},
  "block": null, "block_inputs": false, "input_bound": null, "has_input_scale": false,
  "in_extras": true, "transposed": true, "fnuz": false}}}"""


def write_version_1(folder, record=VERSION_1, last=-4.0):
    codes = torch.tensor([[2.0, -8.0]]).to(torch.float8_e4m3fn)
    extras = {"weight.data": codes, "weight.scale": torch.tensor([[0.5]])}
    save_file(extras, folder / "fp8_compile-00001.extras")
    values = {"weight": torch.tensor([[1.0], [last]])}
    save_file(values, folder / "model.safetensors", {"fp8_compile": record})
    return folder


def test_version_1_is_read_and_written(tmp_path):
    model = loaded(Conv1D(1, 2), write_version_1(tmp_path))
    weight_only = {"base": "weight_only", "output": {"right": {"power_of_two": False}}}
    assert model.weight.scheme == Scheme(recipe=parse_recipe(weight_only))
    assert model.weight.dequantize().tolist() == [[1.0], [-4.0]]
    save_checkpoint(model, tmp_path / "again")
    with safe_open(tmp_path / "again" / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["fp8_compile"]) == json.loads(VERSION_1)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"last": 5.0}, "differs from its FP8 form"),
        ({"record": VERSION_1.replace('"version": 1', '"version": 3')}, "Upgrade"),
        ({"record": VERSION_1.replace("rowwise", "diagonal")}, "damaged at 'weight'"),
        ({"record": VERSION_1.replace("fp8_compile-", "../")}, "outside the folder"),
    ],
)
def test_a_record_that_does_not_hold_is_refused(tmp_path, change, fault):
    with pytest.raises(ValueError, match=fault):
        load_checkpoint(Conv1D(1, 2), write_version_1(tmp_path, **change))


def test_the_config_of_another_save_is_refused(tmp_path):
    for recipe in ("rowwise", "weight_only"):
        save_checkpoint(quantized(8, 8, recipe=recipe), tmp_path / recipe)
    os.replace(tmp_path / "weight_only" / "config.json", tmp_path / "rowwise" / "config.json")
    with pytest.raises(ValueError, match="another scheme"):
        load_checkpoint(mlp(8, 8), tmp_path / "rowwise")


def test_a_float_model_is_saved_as_it_is_with_a_warning(tmp_path):
    save_checkpoint(quantized(8, 8), tmp_path)
    model = mlp(8, 8)
    with pytest.warns(UserWarning, match="quantize_"):
        save_checkpoint(model, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == {}
    assert contents(loaded(mlp(8, 8), tmp_path)) == contents(model)


def test_what_cannot_be_saved_is_named(tmp_path):
    broken, part = mlp(8, 8), quantized(8, 8)
    broken[0].weight.data[0, 0] = torch.inf
    quantize_(broken)
    part[0].weight = nn.Parameter(part[0].weight[:4], requires_grad=False)
    for model, fault in ((broken, "finite"), (part, "part of"), (mlp(8, 8).to("meta"), "meta")):
        with pytest.raises(ValueError, match=rf"'0\.weight'.*{fault}"):
            save_checkpoint(model, tmp_path / "new")
    assert not files(tmp_path)


def small(recipe):
    model = nn.Sequential(nn.Linear(8, 8), Conv1D(8, 8))
    if recipe:
        quantize_(model, {"recipe": recipe})
    return model


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("sizes", list(itertools.product([200, 10**6], repeat=2)), ids=str)
def test_a_failure_at_any_step_leaves_the_folder_as_it_was(tmp_path, monkeypatch, sizes, has_links):
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / "config.json").write_text('{"width": 8}')
    monkeypatch.setattr(saving, "SHARD_BYTES", sizes[0])
    save_checkpoint(small("rowwise"), tmp_path)
    monkeypatch.setattr(saving, "SHARD_BYTES", sizes[1])
    before, model, left = files(tmp_path), small("tensorwise"), [0]

    def failing(function):
        def step(*args, **kwargs):
            result = function(*args, **kwargs)
            left[0] -= 1
            if left[0] == 0:
                raise KeyboardInterrupt
            return result

        return step

    def no_link(*args, **kwargs):
        raise PermissionError

    monkeypatch.setattr(writer, "save_file", failing(save_file))
    monkeypatch.setattr(os, "replace", failing(os.replace))
    monkeypatch.setattr(os, "link", failing(os.link) if has_links else no_link)
    for steps in itertools.count(1):
        left[0] = steps
        try:
            save_checkpoint(model, tmp_path)
            break
        except KeyboardInterrupt:
            assert files(tmp_path) == before
    assert steps > 5
    assert contents(loaded(small(None), tmp_path)) == contents(model)
    assert json.loads((tmp_path / "config.json").read_text())["width"] == 8
    left[0] = 0
    save_checkpoint(model, tmp_path / "fresh")
    assert len(files(tmp_path).keys() - {"tokenizer.json", "fresh"}) == len(
        files(tmp_path / "fresh")
    )
    assert (tmp_path / "tokenizer.json").read_text() == "{}"


def test_a_save_does_not_write_through_links_or_change_the_model(tmp_path):
    save_checkpoint(quantized(8, 8), tmp_path / "blobs")
    before, snapshot = files(tmp_path / "blobs"), tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "model.safetensors").symlink_to(tmp_path / "blobs" / "model.safetensors")
    model = quantized(8, 8)
    expected = contents(copy.deepcopy(model))
    save_checkpoint(model, snapshot)
    assert files(tmp_path / "blobs") == before
    assert contents(model) == contents(loaded(mlp(8, 8), snapshot)) == expected
