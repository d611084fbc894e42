"""Loading files that are built by hand, in each layout and with each kind of fault."""

import copy
import json
import os
import warnings
from contextlib import contextmanager

import pytest
import torch
from helpers import Model, block_format, fp8, mlp, sqnr
from safetensors.torch import save_file
from torch import nn

from fp8_compile import load_checkpoint, quantize_
from fp8_compile.checkpoints import files, quantization_config
from fp8_compile.config.recipes import RECIPES
from fp8_compile.ops import linear as linear_ops
from fp8_compile.stored.quantized_weight import QuantizedWeight

E4M3 = torch.float8_e4m3fn
ROWS, COLUMNS = 24, 40
INDEX = "model.safetensors.index.json"


def arguments(strategy, dynamic=False, **more):
    return {"num_bits": 8, "type": "float", "strategy": strategy, "dynamic": dynamic, **more}


def group(weights, inputs=None, targets=("Linear",)):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


def compressed(*groups, **more):
    named = {f"group_{i}": x for i, x in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, **more}


DYNAMIC = compressed(group(arguments("channel"), arguments("token", True)))
STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def data(rows=ROWS, columns=COLUMNS):
    return (torch.randn(rows, columns) * 100).clamp(-448, 448).to(E4M3)


def scales(*shape):
    return (torch.rand(shape) + 0.5) / 256


def write(folder, tensors, config=DYNAMIC):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def two_layers():
    return {
        "0.weight": data(),
        "0.weight_scale": scales(ROWS, 1),
        "0.bias": torch.randn(ROWS),
        "1.weight": data(8, ROWS),
        "1.weight_scale": scales(8, 1),
        "1.bias": torch.randn(8),
    }


def write_shards(folder, second="b.safetensors"):
    """A layer's scale is in another shard than its data."""
    tensors = two_layers()
    write(folder, tensors).joinpath("model.safetensors").unlink()
    names = {key: second if "scale" in key else "a.safetensors" for key in tensors}
    for name in set(names.values()):
        save_file({k: x for k, x in tensors.items() if names[k] == name}, folder / name)
    (folder / INDEX).write_text(json.dumps({"weight_map": names}))
    return tensors


def one_layer(folder, config, **tensors):
    rows, columns = tensors["weight"].shape
    with torch.device("meta"):
        model = mlp(columns, rows, bias=False)
    load_checkpoint(model, write(folder, {f"0.{k}": x for k, x in tensors.items()}, config))
    return model


@contextmanager
def refused(*fragments, model=None, kind=ValueError):
    """Yields a model, which the block must leave as it was."""
    model = model or mlp(COLUMNS, ROWS, 8)
    before = [(x, x.clone()) for x in model.parameters()]
    with pytest.raises(kind) as error:
        yield model
    for fragment in fragments:
        assert fragment in str(error.value)
    for now, (then, values) in zip(model.parameters(), before, strict=True):
        assert now is then and (now.is_meta or torch.equal(now, values))


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


# The config, the shapes of the scales, and the granularities of input and weight.
LAYOUTS = {
    "channel": (DYNAMIC, {"weight_scale": (ROWS, 1)}, "rowwise", "rowwise"),
    "weight only": (
        compressed(group(arguments("tensor"))),
        {"weight_scale": (1,)},
        None,
        "tensorwise",
    ),
    "channel, static": (
        compressed(group(arguments("channel"), arguments("tensor"))),
        {"weight_scale": (ROWS, 1), "input_scale": (1,)},
        "tensorwise",
        "rowwise",
    ),
    "preset": (
        compressed(config_groups={"FP8_DYNAMIC": ["Linear"]}),
        {"weight_scale": (ROWS, 1)},
        "rowwise",
        "rowwise",
    ),
    "AutoFP8": (STATIC, {"weight_scale": (), "input_scale": ()}, "tensorwise", "tensorwise"),
    "transformers": (
        STATIC,
        {"weight_scale_inv": (), "activation_scale": ()},
        "tensorwise",
        "tensorwise",
    ),
    "fp8, dynamic": ({"quant_method": "fp8"}, {"weight_scale": ()}, "tensorwise", "tensorwise"),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, {"weight_scale": (ROWS, 1)}, "rowwise", "rowwise"),
    "ModelOpt": (
        modelopt("fp8"),
        {"weight_scale": (), "input_scale": ()},
        "tensorwise",
        "tensorwise",
    ),
    "ModelOpt, channel": (
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        {"weight_scale": (ROWS,)},
        "rowwise",
        "rowwise",
    ),
    "ModelOpt, mixed": (
        modelopt("MIXED_PRECISION") | {"quantized_layers": {"0": {"quant_algo": "FP8"}}},
        {"weight_scale": (), "input_scale": ()},
        "tensorwise",
        "tensorwise",
    ),
}


@pytest.mark.filterwarnings("error:.*not applied")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_its_values_and_scheme(tmp_path, layout):
    config, shapes, inputs, weights = LAYOUTS[layout]
    codes, tensors = data(), {name: scales(*shape) for name, shape in shapes.items()}
    weight = one_layer(tmp_path, config, weight=codes, **tensors)[0].weight
    scale, *static = tensors.values()
    assert torch.equal(weight.dequantize(), codes.float() * scale.view(-1, 1))
    assert weight.qdata.shape == (ROWS, 48) and not weight.qdata[:, COLUMNS:].float().any()
    left = weight.scheme.recipe.output.left
    assert (left and left.granularity, weight.scheme.weight.granularity) == (inputs, weights)
    assert weight.input_scale == (static[0] if static else None)
    assert isinstance(weight, nn.Parameter) and not weight.requires_grad


def test_modelopts_own_config_file(tmp_path):
    config = {"quantization": {"quant_algo": "FP8_PB_WO", "exclude_modules": ["lm_head"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(config))
    codes, scale = data(256, 384), scales(2, 1, 3, 1)
    weight = one_layer(tmp_path, None, weight=codes, weight_scale=scale)[0].weight
    expected = (codes.float().view(2, 128, 3, 128) * scale).view(256, 384)
    assert torch.equal(weight.dequantize(), expected) and not weight.scheme.block_inputs


@pytest.mark.filterwarnings("ignore:.*weight_only")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e8m0fnu])
def test_ragged_blocks_keep_their_bytes_and_scales(tmp_path, no_codegen, dtype):
    codes, scale = data(576, 200), (scales(5, 2) * torch.arange(1, 11).view(5, 2)).to(dtype)
    model = one_layer(tmp_path, BLOCKS, weight=codes, weight_scale_inv=scale)
    weight = model[0].weight
    assert torch.equal(weight.qdata[:, :200].view(torch.uint8), codes.view(torch.uint8))
    assert torch.equal(weight.scale, scale.float()) and weight.scheme.block_inputs
    values = codes.float() * scale.float()[torch.arange(576) // 128][:, torch.arange(200) // 128]
    x = torch.randn(4, 200)
    with torch.no_grad():
        assert sqnr(x @ values.T, model(x)) > 100
        inputs = linear_ops.quantize_blocks(
            x, block_format((1, 128)), torch.float8_e4m3fn, False, False
        )
        rounded = linear_ops.dequantize_weight(*inputs, 200, block_format((1, 128)), torch.float32)
        assert sqnr(rounded @ values.T, fp8(model, recipe="blockwise")(x)) > 100


def test_a_static_scale_clips_large_inputs(tmp_path, no_codegen, device):
    tensors = {"weight": data(), "weight_scale": scales(), "input_scale": torch.tensor(1 / 448)}
    model = one_layer(tmp_path, STATIC, **tensors).to(device)
    x = torch.full((4, COLUMNS), 50.0, device=device)
    with torch.no_grad():
        assert sqnr(model(x / 50), fp8(model)(x)) > 45


def test_fbgemms_bound_clips_inputs(tmp_path, no_codegen):
    config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 2.0}
    model = one_layer(tmp_path, config, weight=data(), weight_scale=scales(ROWS, 1))
    x = torch.randn(16, COLUMNS) * 10
    with torch.no_grad():
        assert sqnr(model(x.clamp(-2, 2)), fp8(model)(x)) > 30


def test_gfx942_gets_the_same_values_in_its_own_type(tmp_path, pretend_to_be):
    pretend_to_be("gfx942")
    codes = torch.tensor([[0x80, 0x7E]], dtype=torch.uint8).view(E4M3)
    weight = one_layer(tmp_path, DYNAMIC, weight=codes, weight_scale=torch.tensor([[3.0]]))[
        0
    ].weight
    assert weight.qdata.dtype == torch.float8_e4m3fnuz
    assert weight.dequantize().tolist() == [[0, 448 * 3]]


def test_groups_are_told_apart_by_name_then_regex_then_class(tmp_path):
    config = compressed(
        group(arguments("channel"), arguments("token", True)),
        group(arguments("channel"), None, ["re:[01]$"]),
        group(arguments("channel"), arguments("tensor", True), ["0"]),
    )
    tensors = {f"{i}.weight": data(8, 8) for i in range(3)}
    tensors |= {f"{i}.weight_scale": scales(8, 1) for i in range(3)}
    model = mlp(8, 8, 8, 8, bias=False)
    load_checkpoint(model, write(tmp_path, tensors, config))
    lefts = [layer.weight.scheme.recipe.output.left for layer in model]
    assert [x and x.granularity for x in lefts] == ["tensorwise", None, "rowwise"]


@pytest.mark.parametrize(("regex", "fault"), [("re:(a+)+b", "seconds"), ("re:(", "not valid")])
def test_a_regex_cannot_hang_the_load(tmp_path, monkeypatch, regex, fault):
    if fault == "seconds":
        monkeypatch.setattr(quantization_config, "REGEX_SECONDS", 0.3)
    name = "a" * 60
    tensors = {f"{name}.weight": data(), f"{name}.weight_scale": scales(ROWS, 1)}
    config = compressed(group(arguments("tensor")), group(arguments("channel"), None, [regex]))
    model = nn.ModuleDict({name: nn.Linear(COLUMNS, ROWS, bias=False)})
    with refused(fault, "config.json", name, model=model):
        load_checkpoint(model, write(tmp_path, tensors, config))


def test_each_tensor_takes_the_models_device_and_dtype(tmp_path, device):
    tensors = write_shards(tmp_path)
    model = mlp(COLUMNS, ROWS, 8).to(device, torch.bfloat16)
    bias = model[0].bias
    load_checkpoint(torch.compile(model, backend="fp8"), str(tmp_path))
    assert {(x.device.type, x.dtype) for x in model.parameters()} == {(device, torch.bfloat16)}
    assert model[0].bias is bias and torch.equal(bias.cpu(), tensors["0.bias"].bfloat16())
    values = tensors["1.weight"].float() * tensors["1.weight_scale"]
    assert torch.equal(model[1].weight.dequantize().cpu(), values.bfloat16())


@pytest.mark.parametrize("default", ["meta", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_meta_model_lands_on_the_default_device(tmp_path, default):
    write_shards(tmp_path)
    model = mlp(COLUMNS, ROWS, 8).to("meta")
    with torch.device(default), torch.inference_mode():
        load_checkpoint(model, tmp_path)
    assert {x.device.type for x in model.parameters()} == {default.replace("meta", "cpu")}
    assert model[0].bias.requires_grad and not any(x.is_inference() for x in model.parameters())


def test_the_model_does_not_depend_on_the_file_afterwards(tmp_path):
    tensors, model = two_layers(), mlp(COLUMNS, ROWS, 8).to("meta")
    load_checkpoint(model, write(tmp_path, tensors))
    with open(tmp_path / "model.safetensors", "r+b") as file:
        file.write(bytes(os.path.getsize(file.name)))
    assert torch.equal(model[1].bias, tensors["1.bias"])


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_a_quantized_and_compiled_model_takes_the_new_weights(tmp_path, no_codegen, recipe):
    write_shards(tmp_path)
    model, fresh, x = mlp(COLUMNS, ROWS, 8), mlp(COLUMNS, ROWS, 8), torch.randn(4, COLUMNS)
    quantize_(model, {"recipe": recipe})
    fast, address = fp8(model), model[0].weight.qdata.data_ptr()
    with torch.no_grad():
        fast(x)
        load_checkpoint(fast, tmp_path)
        load_checkpoint(fresh, tmp_path)
        assert torch.equal(fast(x), fp8(fresh)(x))
    assert model[0].weight.scheme.recipe == RECIPES["rowwise"]
    assert recipe != "rowwise" or model[0].weight.qdata.data_ptr() == address


def test_a_float_checkpoint_replaces_stored_weights(tmp_path):
    source, model = mlp(8, 8), mlp(8, 8)
    quantize_(model)
    keys = {f"_orig_mod.{name}": x for name, x in source.state_dict().items()}
    load_checkpoint(model, write(tmp_path, keys, None))
    assert type(model[0].weight) is nn.Parameter and torch.equal(model[0].weight, source[0].weight)


def tied():
    model = Model(None, table=nn.Embedding(ROWS, COLUMNS), head=nn.Linear(COLUMNS, ROWS, False))
    model.to("meta")
    model.head.weight = model.table.weight
    return model


@pytest.mark.parametrize("case", ["table", "head", "twice", "FP8 head", "both", "rounded"])
def test_a_tie_stays(tmp_path, case):
    codes, scale = data(), scales(ROWS, 1)
    values = codes.float() * scale
    head = {"head.weight": codes, "head.weight_scale": scale}
    tensors = {
        "table": {"table.weight": values},
        "head": {"head.weight": values},
        "twice": {"table.weight": values, "head.weight": values.clone()},
        "FP8 head": head,
        "both": {"table.weight": values, **head},
        "rounded": {"table.weight": values, **head, "head.weight_scale": scale * 1.02},
    }[case]
    model = tied()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load_checkpoint(model, write(tmp_path, tensors))
    assert any("FP8 copy" in str(x.message) for x in caught) == (case == "rounded")
    assert model.head.weight is model.table.weight
    assert isinstance(model.head.weight, QuantizedWeight) == (case in ("FP8 head", "both"))
    assert torch.equal(model.table(torch.arange(ROWS)), values)


def test_tied_tensors_that_differ_are_refused(tmp_path):
    tensors = {f"{name}.weight": torch.randn(ROWS, COLUMNS) for name in ("table", "head")}
    with refused("'table.weight'", "'head.weight'", "Untie", model=tied()) as model:
        load_checkpoint(model, write(tmp_path, tensors))


def test_a_meta_tensor_that_no_file_holds_is_refused(tmp_path):
    write_shards(tmp_path)
    model = mlp(COLUMNS, ROWS, 8).to("meta")
    other = copy.deepcopy(model)
    model[1].register_buffer("mask", torch.ones(3, device="meta"), persistent=False)
    other[1].mask = torch.ones(3, device="meta")
    for each in (model, other):
        with refused("'1.mask'", "init_empty_weights", model=each):
            load_checkpoint(each, tmp_path)


def last_is(value):
    return torch.tensor([[1.0]] * 7 + [[value]])


@pytest.mark.parametrize(
    ("key", "tensor", "fault"),
    [
        ("1.weight_scale", None, "no scale"),
        ("1.bias", None, "lacks"),
        ("1.weight_scale", torch.ones(1), "shape"),
        ("1.weight_scale", torch.ones(2, 4), "shape"),
        ("1.weight_scale", torch.ones(8, 1, dtype=torch.uint8), "uint8"),
        ("1.weight_scale", last_is(torch.nan), "nan"),
        ("1.weight_scale", last_is(torch.inf), "inf"),
        ("1.weight_scale", last_is(-1.0), "negative"),
        ("1.weight", torch.ones(8, ROWS + 1).to(E4M3), "shape"),
        ("1.weight", torch.ones(8, ROWS, dtype=torch.int8), "int8"),
        ("1.weight", torch.ones(8, ROWS).to(torch.float8_e5m2), "e5m2"),
        ("1.weight", torch.ones(8, ROWS), "compressed"),
        ("1.bias", torch.ones(1), "shape"),
        ("1.bias", torch.ones(8).to(E4M3), "high precision"),
        ("1.weight_zero_point", torch.ones(8, 1), "zero points"),
        ("1.weight_scale_inv", torch.ones(8, 1), "no place"),
        ("1.input_quantizer._pre_quant_scale", torch.ones(ROWS), "no place"),
    ],
)
def test_a_bad_tensor_is_named_before_any_change(tmp_path, key, tensor, fault):
    tensors = {k: x for k, x in (two_layers() | {key: tensor}).items() if x is not None}
    with refused(key, "model.safetensors", fault) as model:
        load_checkpoint(model, write(tmp_path, tensors))


@pytest.mark.parametrize("static", [{}, {"input_scale": torch.zeros(())}])
def test_a_static_scale_is_needed_and_is_not_zero(tmp_path, static):
    with pytest.raises(ValueError, match=r"0\.input_scale"):
        one_layer(tmp_path, STATIC, weight=data(), weight_scale=scales(), **static)


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        (None, "no scheme"),
        ({"quant_method": "awq"}, "'awq'"),
        ({"quant_method": ["fp8"]}, "quant_method"),
        ("fp8", "not an object"),
        (compressed(group(arguments("channel", num_bits=4))), "num_bits is 4"),
        (compressed(group(arguments("channel", type="int"))), "'int'"),
        (compressed(group(arguments("channel", symmetric=False))), "zero points"),
        (compressed(group(arguments("group", group_size=32))), "'group'"),
        (compressed(group(arguments("channel"), arguments("token", True, type="int"))), "'int'"),
        (compressed(config_groups={"W4A16": ["Linear"]}), "'W4A16'"),
        (DYNAMIC | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (DYNAMIC | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (BLOCKS | {"weight_block_size": [0, 128]}, "weight_block_size"),
        (BLOCKS | {"fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": -1}, "activation_scale_ub"),
        (modelopt("NVFP4"), "'NVFP4'"),
    ],
)
def test_another_scheme_is_refused_by_name(tmp_path, config, fault):
    with refused(fault, "config.json", ".weight'", "model.safetensors") as model:
        load_checkpoint(model, write(tmp_path, two_layers(), config))


@pytest.mark.parametrize("key", ["0.k_scale", "0.output_scale", "attention.v_scale", "2.weight"])
def test_an_unused_tensor_gets_a_warning(tmp_path, key):
    model = mlp(COLUMNS, ROWS, 8)
    with pytest.warns(UserWarning, match=key):
        load_checkpoint(model, write(tmp_path, two_layers() | {key: torch.ones(())}))
    assert isinstance(model[0].weight, QuantizedWeight)


def test_a_bias_that_the_model_lacks_is_refused(tmp_path):
    with refused(".bias'", "no place", model=mlp(COLUMNS, ROWS, 8, bias=False)) as model:
        load_checkpoint(model, write(tmp_path, two_layers()))


@pytest.mark.parametrize("length", [0, 20, -4])
def test_a_truncated_shard_is_named(tmp_path, length):
    write_shards(tmp_path)
    path = tmp_path / "b.safetensors"
    path.write_bytes(path.read_bytes()[:length])
    with refused("b.safetensors", "truncated", f"{int(length < 0)}.weight_scale") as model:
        load_checkpoint(model, tmp_path)


def test_a_missing_or_foreign_shard_is_named(tmp_path):
    write_shards(tmp_path)
    save_file({"other": torch.ones(1)}, tmp_path / "b.safetensors")
    with refused("b.safetensors", "0.weight_scale") as model:
        load_checkpoint(model, tmp_path)
    (tmp_path / "b.safetensors").unlink()
    with refused("b.safetensors", "0.weight_scale", kind=FileNotFoundError) as model:
        load_checkpoint(model, tmp_path)


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize("text", ["{", "[]", "[" * 9_999, "{}" + " " * 10_000], ids=len)
def test_bad_json_is_named(tmp_path, monkeypatch, name, text):
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 10_000)
    write_shards(tmp_path)
    (tmp_path / name).write_text(text)
    with refused(name, "JSON") as model:
        load_checkpoint(model, tmp_path)


def test_a_pickle_is_not_read(tmp_path):
    with refused("never read", kind=FileNotFoundError) as model:
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
        load_checkpoint(model, tmp_path)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_no_shard_is_read_from_outside_the_folder(tmp_path, way):
    folder, outside = tmp_path / "model", tmp_path / "b.safetensors"
    names = {"parent": "../b.safetensors", "absolute": str(outside), "link": "b.safetensors"}
    write_shards(folder, names[way])
    if way == "link":
        (folder / "b.safetensors").rename(outside)
        (folder / "b.safetensors").symlink_to(outside)
    with refused("b.safetensors", "outside the folder") as model:
        load_checkpoint(model, folder)


@pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs/ab"])
def test_a_hugging_face_snapshot_loads(tmp_path, store):
    snapshot, blobs = tmp_path / "models--a--b" / "snapshots" / "0123", tmp_path / store
    tensors = write_shards(snapshot)
    blobs.mkdir(parents=True)
    for number, path in enumerate(list(snapshot.iterdir())):
        path.symlink_to(os.path.relpath(path.rename(blobs / str(number)), snapshot))
    model = mlp(COLUMNS, ROWS, 8)
    load_checkpoint(model, snapshot)
    assert torch.equal(model[1].weight.scale, tensors["1.weight_scale"])
