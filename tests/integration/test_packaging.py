"""The package as a user installs it, used from outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fp8_compile

ROOT = Path(__file__).parents[2]

# No import of ours, and no Triton.
PROGRAM = """
import sys
sys.modules["triton"] = None
import torch
model, x = torch.nn.Linear(64, 64, bias=False), torch.randn(16, 64)
error = (torch.compile(model, backend="fp8")(x) - model(x)).norm() / model(x).norm()
assert 0.02 < error < 0.06, error
print(sys.modules["fp8_compile"].__file__)
"""


def run(*command, cwd, **environment):
    return subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout


@pytest.fixture
def checkout(tmp_path):
    """A copy of the sources, so that a build leaves nothing in the real checkout."""
    copy = tmp_path / "checkout"
    for folder in ("fp8_compile", "passes", "lowerings"):
        shutil.copytree(
            ROOT / folder,
            copy / folder,
            symlinks=True,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    return copy


def wheel(checkout):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=checkout)
    return next(checkout.glob("dist/*.whl"))


def git_url(checkout):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), (*author, "commit", "-m", "Add the sources")):
        run("git", *command, cwd=checkout)
    return f"git+{checkout.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_works_with_no_import(checkout, tmp_path, source):
    site = tmp_path / "site"
    install = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation")
    run(*install, "--target", site, source(checkout), cwd=tmp_path)
    assert {p.name for p in site.iterdir() if p.suffix != ".dist-info"} == {"fp8_compile", "bin"}
    assert [p.name for p in (site / "bin").iterdir()] == ["fp8-compile"]
    assert (site / f"fp8_compile-{fp8_compile.__version__}.dist-info").is_dir()
    assert (site / "fp8_compile" / "lowerings" / "matmul" / "scaled_mm.py.jinja").is_file()
    found = run(sys.executable, "-c", PROGRAM, cwd=tmp_path, PYTHONPATH=str(site))
    assert Path(found.strip()).is_relative_to(site)


@pytest.mark.slow
def test_importing_touches_no_gpu():
    program = "import fp8_compile, torch; print(torch.cuda.is_initialized())"
    assert run(sys.executable, "-c", program, cwd=ROOT).strip() == "False"
