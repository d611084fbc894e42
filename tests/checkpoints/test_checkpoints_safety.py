"""No save that fails, is killed or meets another leaves a folder that loads as a wrong model."""

import copy
import errno
import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from helpers import mlp
from test_checkpoints_ecosystem import from_folder, llama, logits, transformers
from test_checkpoints_saving import contents, files, loaded, quantized, small
from tiny_models import stored_bytes

from fp8_compile import load_checkpoint, quantize_, save_checkpoint
from fp8_compile.checkpoints import loading, saving, writer

ONE_FILE = 10**6


def snapshots(save, folder, monkeypatch):
    """Copies of `folder` as a kill would leave it, before and after each change of a name."""
    copies, seen = [], []

    def snapshot():
        now = {x: x.read_bytes() for x in folder.rglob("*") if x.is_file()}
        if now not in seen:
            seen.append(now)
            copies.append(shutil.copytree(folder, folder.with_name(f"killed-{len(copies)}")))

    def watched(function):
        def step(*args, **kwargs):
            snapshot()
            function(*args, **kwargs)
            snapshot()

        return step

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", watched(os.replace))
        patch.setattr(shutil, "rmtree", watched(shutil.rmtree))
        patch.setattr(writer, "save_file", watched(writer.save_file))
        save()
    return copies


def hidden(folder):
    return [path.name for path in folder.iterdir() if path.name.startswith(".")]


@pytest.mark.parametrize(
    "sizes", [(ONE_FILE, ONE_FILE), (50_000, ONE_FILE), (ONE_FILE, 50_000)], ids=str
)
def test_a_killed_save_leaves_the_old_model_or_the_new_or_an_error(tmp_path, monkeypatch, sizes):
    pytest.importorskip("compressed_tensors")
    folder, models = tmp_path / "model", []
    for theta in (10.0, 1e4):
        models.append(llama(rope_parameters={"rope_type": "default", "rope_theta": theta}))
        models[-1].generation_config.eos_token_id = int(theta)
        quantize_(models[-1], {"recipe": "weight_only"})
    monkeypatch.setattr(saving, "SHARD_BYTES", sizes[0])
    save_checkpoint(models[0], folder)
    monkeypatch.setattr(saving, "SHARD_BYTES", sizes[1])
    found = []
    for killed in snapshots(lambda: save_checkpoint(models[1], folder), folder, monkeypatch):
        for read in (from_folder, transformers.LlamaForCausalLM.from_pretrained):
            try:
                model = read(killed)
            except OSError:
                with pytest.raises(ValueError, match="was stopped"):
                    load_checkpoint(models[0], killed)
                found.append("refused")
                continue
            is_new = model.generation_config.eos_token_id == 10_000
            torch.testing.assert_close(logits(model), logits(models[is_new]))
            found.append("new" if is_new else "old")
    assert [state for state, _ in itertools.groupby(found)] == ["old", "refused", "new"]


@pytest.mark.parametrize(("sizes", "fails"), [((200, ONE_FILE), False), ((ONE_FILE, 200), True)])
def test_the_next_save_cleans_up_after_a_kill(tmp_path, monkeypatch, sizes, fails):
    folder, old, new = tmp_path / "model", small("rowwise"), small("tensorwise")
    monkeypatch.setattr(saving, "SHARD_BYTES", sizes[0])
    save_checkpoint(old, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"width": 8}))
    (folder / ".saving-notes").mkdir()
    monkeypatch.setattr(saving, "SHARD_BYTES", sizes[1])
    copies = snapshots(lambda: save_checkpoint(new, folder), folder, monkeypatch)
    third = small("weight_only")

    def disk_is_full(*_):
        raise OSError(errno.ENOSPC, "No space left")

    for killed in copies:
        if fails:
            monkeypatch.setattr(writer, "save_file", disk_is_full)
            with pytest.raises(OSError, match="No space"):
                save_checkpoint(third, killed)
        else:
            save_checkpoint(third, killed)
        expected = [contents(old), contents(new)] if fails else [contents(third)]
        assert contents(loaded(small(None), killed)) in expected
        assert hidden(killed) == [".saving-notes"]
        assert json.loads((killed / "config.json").read_text())["width"] == 8
        assert fails or len(files(killed)) == len(files(folder))


@pytest.mark.parametrize("is_undoing", [False, True])
def test_following_the_notice_gives_the_new_model(tmp_path, monkeypatch, is_undoing):
    folder, new = tmp_path / "model", small("tensorwise")
    save_checkpoint(small("rowwise"), folder)
    monkeypatch.setattr(saving, "SHARD_BYTES", 200)
    replace = os.replace

    def fail_at_the_index(source, target):
        if target == folder / "model.safetensors.index.json":
            raise PermissionError
        replace(source, target)

    def save():
        with pytest.raises(PermissionError) if is_undoing else nullcontext():
            save_checkpoint(new, folder)

    monkeypatch.setattr(os, "replace", fail_at_the_index if is_undoing else replace)
    copies = snapshots(save, folder, monkeypatch)
    stopped = [x for x in copies if "was stopped" in (x / "config.json").read_text()]
    assert len(stopped) > 4
    for killed in stopped:
        plan = json.loads((killed / "config.json").read_text().splitlines()[-1])
        for name in plan["delete"]:
            (killed / name).unlink(missing_ok=True)
        for path in (killed / plan["from"]).iterdir():
            path.replace(killed / path.name)
        assert contents(loaded(small(None), killed)) == contents(new)


def test_a_save_replaces_a_notice_whose_files_are_gone(tmp_path, monkeypatch):
    folder, model = tmp_path / "model", quantized(8, 8)
    copies = snapshots(lambda: save_checkpoint(model, folder), folder, monkeypatch)
    killed = next(x for x in copies if (x / "config.json").exists())
    shutil.rmtree(next(killed.glob(".saving-*")))
    save_checkpoint(model, killed)
    assert contents(loaded(mlp(8, 8), killed)) == contents(model) and not hidden(killed)


def test_saves_to_one_folder_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "SHARD_BYTES", 200)
    models = [small(recipe) for recipe in ("rowwise", "tensorwise", "weight_only")] * 3
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save_checkpoint, models, itertools.repeat(tmp_path)))
    assert contents(loaded(small(None), tmp_path)) in map(contents, models)
    assert not hidden(tmp_path)


def test_a_load_notices_a_save_that_overtakes_it(tmp_path, monkeypatch):
    save_checkpoint(quantized(8, 8), tmp_path)
    plan = loading._plan

    def overtaken(*args):
        save_checkpoint(quantized(8, 8), tmp_path)
        return plan(*args)

    monkeypatch.setattr(loading, "_plan", overtaken)
    with pytest.raises(ValueError, match="while it was being read"):
        load_checkpoint(mlp(8, 8), tmp_path)


@pytest.mark.parametrize("way", ["quantize_", "part", "table", "load", "copy", "assign"])
@pytest.mark.parametrize("earlier", ["fp8", "float", "nothing"])
def test_save_pretrained_replaces_a_folder_however_the_model_was_quantized(tmp_path, way, earlier):
    model, folder = llama(), tmp_path / "model"
    options = {"embedding": "int8", "recipe": None} if way == "table" else None
    quantize_(model.model.layers[0].mlp if way == "part" else model, options)
    if way == "load":
        save_checkpoint(model, tmp_path / "source")
        model = from_folder(tmp_path / "source")
    elif way == "copy":
        model = torch.compile(copy.deepcopy(model), backend="fp8")
    elif way == "assign":
        state, model = model.state_dict(), llama()
        model.load_state_dict(state, assign=True)
    if earlier == "fp8":
        save_checkpoint(model, folder)
    elif earlier == "float":
        llama(vocab_size=8).save_pretrained(folder)
    model.save_pretrained(folder)
    assert (
        stored_bytes(from_folder(folder)) == stored_bytes(getattr(model, "_orig_mod", model)) != {}
    )


def test_save_pretrained_still_writes_float_values_and_adapters(tmp_path):
    peft = pytest.importorskip("peft")
    model = llama()
    quantize_(model)
    state = {k: getattr(x, "dequantize", x.clone)() for k, x in model.state_dict().items()}
    model.save_pretrained(tmp_path / "float", state_dict=state)
    assert torch.equal(logits(from_folder(tmp_path / "float")), logits(model))
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "adapter")
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    model = quantized(8, 8)
    save_checkpoint(model, "~/ck")
    assert os.listdir(tmp_path) == ["home"] and os.listdir(tmp_path / "home") == ["ck"]
    assert contents(loaded(mlp(8, 8), Path("~/ck"))) == contents(model)
    with pytest.raises(ValueError, match="name is empty"):
        save_checkpoint(model, "")
