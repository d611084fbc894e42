"""`fp8-compile convert`, and its file of options."""

import json
import os
import shutil

import pytest
import torch
from helpers import sqnr
from safetensors.torch import load_file, save_file
from tiny_models import output, stored, stored_bytes, tiny

from fp8_compile import from_pretrained, quantize_
from fp8_compile.checkpoints import writer
from fp8_compile.cli.main import main
from fp8_compile.cli.options_file import read_options

transformers = pytest.importorskip("transformers")
Auto = transformers.AutoModelForCausalLM

FILE = "model.safetensors"


def files(folder):
    return {
        x.relative_to(folder).as_posix(): x.read_bytes() for x in folder.rglob("*") if x.is_file()
    }


def run(*arguments):
    return main(["convert", *map(str, arguments)])


@pytest.fixture
def source(tmp_path):
    tiny("llama", num_hidden_layers=1)[0].save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def test_the_heads_copy_is_refused(source, tmp_path, capsys):
    (tmp_path / "options.json").write_text('{"quantize_head": true}')
    assert run(source, tmp_path / "out", "--options", tmp_path / "options.json") == 1
    assert "from_pretrained instead" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"recipe": "mxfp8", "quantize_head": "plain", "embedding": "int8"}),
        ("gpt2", {"quantize_head": "plain", "embedding": {"*.wte": "fp8"}}),
        ("t5", {"overrides": {"decoder": "tensorwise"}}),
        ("vit", {}),
        ("dit", {"overrides": {"proj_out_1": "weight_only"}}),
        ("mixtral", {"recipe": "blockwise"}),
        ("mixtral", {"exclude": "*.experts"}),
        ("llama4", {"recipe": "tensorwise"}),
        ("gpt-oss", {}),
    ],
)
def test_the_result_loads_as_what_quantize_gives(tmp_path, name, options, capsys):
    model, inputs = tiny(name)
    model.save_pretrained(tmp_path / "source", max_shard_size="60KB")
    (tmp_path / "options.json").write_text(json.dumps(options))
    before = files(tmp_path / "source")
    assert run(tmp_path / "source", tmp_path / "out", "--options", tmp_path / "options.json") == 0
    assert files(tmp_path / "source") == before
    quantize_(model, options)
    found = from_pretrained(type(model), tmp_path / "out", dtype=torch.bfloat16)
    assert stored(model) and stored_bytes(found) == stored_bytes(model)
    assert sqnr(output(model, inputs), output(found, inputs)) > 35
    shown = capsys.readouterr()
    assert "100%" in shown.err and " kB before, and take " in shown.out
    assert ("\nfp8-compile: warning: vLLM" in shown.err) == (options == {"recipe": "blockwise"})
    assert ("also written in float" in shown.out) == (name in ("gpt2", "gpt-oss"))


def test_a_fused_weight_that_the_model_splits_keeps_its_key(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "num_attention_heads": 2}
    model = transformers.NomicBertModel(transformers.NomicBertConfig(num_hidden_layers=1, **sizes))
    model.save_pretrained(tmp_path / "source")
    assert run(tmp_path / "source", tmp_path / "out") == 0
    (key,) = (key for key in load_file(tmp_path / "source" / FILE) if "Wqkv.weight" in key)
    assert load_file(tmp_path / "out" / FILE)[key].dtype == torch.float8_e4m3fn
    quantize_(model)
    assert stored_bytes(from_pretrained(type(model), tmp_path / "out")) == stored_bytes(model)


def test_other_files_and_unknown_tensors_are_carried_over(source, tmp_path, capsys):
    pytest.importorskip("compressed_tensors")
    carried = ["tokenizer.json", "LICENSE", "1_Pooling/config.json", "2_Dense/model.safetensors"]
    left = ["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", ".git/HEAD"]
    for name in carried + left:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    tensors = {key: x.clone() for key, x in load_file(source / FILE).items()}
    save_file(tensors | {"draft.proj.weight": torch.ones(2, 2)}, source / FILE)
    assert run(source, tmp_path / "out", "--recipe", "Weight_Only") == 0
    found = files(tmp_path / "out")
    assert found.keys() == {*carried, FILE, "config.json", "generation_config.json"}
    assert all(found[name] == name.encode() for name in carried)
    assert "consolidated.safetensors, onnx, pytorch_model.bin" in capsys.readouterr().out
    assert json.loads(found["config.json"])["quantization_config"]["ignore"] == [
        "draft.proj",
        "lm_head",
    ]
    inputs, ours = {"input_ids": torch.arange(8)[None]}, from_pretrained(Auto, tmp_path / "out")
    assert sqnr(output(ours, inputs), output(Auto.from_pretrained(tmp_path / "out"), inputs)) > 35


def test_a_name_on_the_hub(source, tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    repository, commit = tmp_path / "cache" / "models--someone--model", "a" * 40
    shutil.copytree(source, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    assert run("someone/model", tmp_path / "out") == 0
    direct = from_pretrained(Auto, "someone/model", cache_dir=tmp_path / "cache")
    assert stored_bytes(from_pretrained(Auto, tmp_path / "out")) == stored_bytes(direct) != {}
    assert run("someone/else", tmp_path / "other") == 1


def edit(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def spoil(folder):
    tensors = {key: x.clone() for key, x in load_file(folder / FILE).items()}
    tensors["model.layers.0.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(tensors, folder / FILE)


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (None, ["source", "source"], "not an empty folder"),
        (None, ["source", "source/fp8"], "inside the source"),
        (None, ["source", "source/config.json"], "not a"),
        (None, ["source/config.json", "out"], "not a folder"),
        (None, ["./no/such/folder", "out"], "not a folder here"),
        (None, ["source", "out", "--recipe", "row"], "rowwise"),
        (None, ["source", "out", "--options", "none.yaml"], "none.yaml"),
        (
            lambda d: (d / "o.yaml").write_text("recipe: null"),
            ["--options", "source/o.yaml"],
            "nothing",
        ),
        (lambda d: (d / "config.json").write_text("{"), [], "not valid JSON"),
        (lambda d: (d / "config.json").rename(d / "model_index.json"), [], "--subfolder"),
        (lambda d: (d / FILE).rename(d / "pytorch_model.bin"), [], "Pickles"),
        (lambda d: os.truncate(d / FILE, 9000), [], "truncated"),
        (lambda d: edit(d, intermediate_size=96), [], "shape"),
        (lambda d: edit(d, hidden_size="wide"), [], "hidden_size"),
        (lambda d: edit(d, architectures=["pipeline"]), [], "no model class"),
        (lambda d: edit(d, model_type="mine", auto_map={"AutoModel": "a.B"}), [], "--trust-remote"),
        (lambda d: from_pretrained(Auto, d).save_pretrained(d), [], "quantized already"),
        (lambda d: (d / "notes").symlink_to(__file__), [], "outside the folder"),
        (spoil, [], "up_proj.weight' has a scale that is not finite"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(
    source, tmp_path, monkeypatch, capsys, change, arguments, message
):
    monkeypatch.chdir(tmp_path)
    if change:
        change(source)
    before, _ = files(tmp_path), capsys.readouterr()
    assert run(*(["source", "out"] if change else []), *arguments) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("fp8-compile: error: ") and message in last
    assert files(tmp_path) == before and not (tmp_path / "out").exists()


def test_a_run_that_is_cut_short_leaves_nothing_that_loads_and_can_be_repeated(
    source, tmp_path, monkeypatch
):
    def stop(*args):
        save_file(*args)
        shutil.copytree(tmp_path / "out", tmp_path / "killed")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(writer, "save_file", stop)
        assert run(source, tmp_path / "out") == 130
    assert not (tmp_path / "out").exists()
    assert all(name.startswith(".") for name in os.listdir(tmp_path / "killed"))
    assert run(source, tmp_path / "killed") == 0
    assert sorted(os.listdir(tmp_path / "killed")) == sorted(os.listdir(source))


def test_check_is_a_command_too(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["check", "--help"])
    assert "fp8-compile check [-h] [--workers" in capsys.readouterr().out


OPTIONS = {"recipe": "tensorwise", "exclude": ["*.mlp"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.JSON", json.dumps(OPTIONS, indent="\t")),
        ("a.yml", "# Mine\r\nrecipe: tensorwise\r\nexclude:\r\n  - '*.mlp'\r\n"),
    ],
)
def test_options_as_editors_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_options(tmp_path / name) == OPTIONS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "exclude: *.mlp", "quotes"),
        ("a.yaml", "exclude: a\nexclude: b", "more than once"),
        ("a.json", '{"exclude": "a", "exclude": "b"}', "more than once"),
        ("a.json", '{"exclude": "a",}', "line 1"),
        ("a.yaml", "recipe = rowwise", "must map"),
        ("a.yaml", "recipes: rowwise", "'recipe'"),
        ("a.yaml", "recipe: !!python/name:os.getcwd", "not valid YAML"),
    ],
)
def test_options_that_cannot_be_read_name_the_file_and_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"(?s){name}.*{message}"):
        read_options(tmp_path / name)
