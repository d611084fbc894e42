"""The manual's programs run, its links lead somewhere, and its API page is complete."""

import inspect
import logging
import re
import runpy
import sys
from dataclasses import fields
from itertools import pairwise
from pathlib import Path

import pytest

import fp8_compile
from fp8_compile.config.options import KEYS
from fp8_compile.report import OpReport

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def programs(page):
    """Each Python block that starts with an import, and the text block after it, if any."""
    blocks = [*BLOCK.findall(page.read_text()), ("", "")]
    return [
        (code, output if following == "text" else None)
        for (language, code), (following, output) in pairwise(blocks)
        if language == "python" and code.startswith(("import ", "from "))
    ]


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """The headings, spelled as GitHub spells them in a link."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [x for x in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in x]


@pytest.fixture
def process_restored(monkeypatch):
    """Undoes what a program sets for the whole process: logging, and a trainer's settings."""
    monkeypatch.setattr(logging.root, "handlers", [])
    yield
    logging.getLogger("fp8_compile.passes").setLevel(logging.NOTSET)
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.mark.usefixtures("no_codegen", "process_restored")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_opens_with_a_program_and_its_programs_run(page, tmp_path, monkeypatch, capsys):
    found = programs(page)
    assert found and BLOCK.search(page.read_text())[2] == found[0][0]
    monkeypatch.chdir(tmp_path)
    for number, (code, output) in enumerate(found):
        if "transformers" in code:
            pytest.importorskip("transformers")
        file = tmp_path / f"program_{number}.py"
        file.write_text(code)
        for name, value in runpy.run_path(str(file)).items():
            if name.startswith("test_"):
                value()
        printed = capsys.readouterr().out
        assert output is None or printed == output


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_and_paths_lead_somewhere(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    paths = re.findall(
        r"\b(?:fp8_compile|passes|lowerings|tests|examples|docs)/[\w/]+\.\w+", prose(page)
    )
    modules = re.findall(r"python -m (benchmarks\.\w+)", page.read_text())
    paths += [f"{module.replace('.', '/')}.py" for module in modules]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links(PAGES[0]))


def test_the_api_page_has_every_name_option_and_field():
    text = prose(ROOT / "docs" / "api.md")
    names = [*fp8_compile.__all__, "__version__", *KEYS, *(x.name for x in fields(OpReport))]
    assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []


def test_the_api_page_has_each_functions_signature():
    text = prose(ROOT / "docs" / "api.md")
    for name in fp8_compile.__all__:
        if inspect.isfunction(function := getattr(fp8_compile, name)):
            parameters = inspect.signature(function).parameters.values()
            bare = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
            assert f"`{name}{bare}`" in text
