"""An edit to any source file changes the key of the compile caches."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import fp8, mlp
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from fp8_compile.backend import cache_key

ROOT = Path(__file__).parents[2]
FOLDERS = ("fp8_compile", "passes", "lowerings")
NO_BYTECODE = shutil.ignore_patterns("__pycache__")
source_hash = cache_key.source_hash.__wrapped__


def checkout(root):
    """The three folders side by side, with two symlinks in the package."""
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, root / folder, symlinks=True, ignore=NO_BYTECODE)
    return root / "fp8_compile"


def installed(root):
    """The layout of a wheel, in which the other two are real folders inside the package."""
    return shutil.copytree(ROOT / "fp8_compile", root / "fp8_compile", ignore=NO_BYTECODE)


@pytest.mark.parametrize("layout", [checkout, installed])
def test_an_edit_to_any_source_file_changes_the_hash(tmp_path, layout):
    package = layout(tmp_path)
    files = [x for x in tmp_path.rglob("*") if x.is_file() and x.name != "py.typed"]
    assert all(any(folder in file.parts for file in files) for folder in FOLDERS)
    assert {file.suffix for file in files} >= {".py", ".jinja"}
    before = source_hash(package)
    for file in files:
        text = file.read_bytes()
        file.write_bytes(text + b"\n")
        assert source_hash(package) != before, file
        file.write_bytes(text)


def test_a_wheel_has_the_hash_of_its_checkout_whatever_its_bytecode(tmp_path):
    package = installed(tmp_path / "site")
    (package / "__pycache__").mkdir()
    (package / "__pycache__" / "report.cpython-311.pyc").write_bytes(b"bytecode")
    assert source_hash(package) == source_hash(checkout(tmp_path / "checkout"))


def test_a_compile_after_an_edit_misses_the_cache(tmp_path, monkeypatch):
    package = checkout(tmp_path)
    monkeypatch.setattr(cache_key, "__file__", str(package / "backend" / "cache_key.py"))
    monkeypatch.setattr(cache_key, "source_hash", source_hash)
    model, x = mlp(32, 32, bias=False).requires_grad_(False), torch.randn(16, 32)

    def is_hit():
        torch.compiler.reset()
        counters.clear()
        fp8(model, recipe=None)(x)
        return counters["aot_autograd"]["autograd_cache_hit"] == 1

    with fresh_cache():
        assert [is_hit(), is_hit()] == [False, True]
        with next((tmp_path / "lowerings").rglob("*.jinja")).open("a") as template:
            template.write("\n")
        assert not is_hit()
