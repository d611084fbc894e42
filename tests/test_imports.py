"""Each folder imports only from those before it, inside functions too."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("compat", "config", "report", "ops", "stored", "embeddings", "model"),
    *("passes", "lowerings", "backend", "checkpoints", "tools", "check", "cli"),
]
# Within `passes`. Folders on one level do not import each other.
PASSES = [
    ["graph"],
    ["family"],
    ["cost_model", "token_counts"],
    ["common", "linear", "experts", "head", "attention", "embedding"],
    ["pipeline"],
]
# Within `lowerings`, what any folder may build on.
SHARED_LOWERINGS = ("common", "quantize", "matmul")


def imports():
    """(importer, imported, is at the top), with both names as tuples below the package."""
    for top in ("fp8_compile", "passes", "lowerings"):
        for file in (ROOT / top).rglob("*.py"):
            own = file.relative_to(ROOT).with_suffix("").parts[top == "fp8_compile" :]
            tree = ast.parse(file.read_text())
            for node in ast.walk(tree):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    base = [node.module] if isinstance(node, ast.ImportFrom) else []
                    for alias in node.names:
                        name = tuple(".".join([*base, alias.name]).split("."))
                        yield own, name, node in tree.body


def is_allowed(own, other):
    if own == ("__init__",):
        return True
    if other[0] not in LAYERS:
        return own[0] in ("check", "cli")
    if own[0] == other[0] == "passes":
        levels = [next(i for i, x in enumerate(PASSES) if name[1] in x) for name in (own, other)]
        return own[1] == other[1] or levels[0] > levels[1]
    if own[0] == other[0] == "lowerings":
        return own[1] in (other[1], "__init__") or other[1] in SHARED_LOWERINGS
    if own[0] == "lowerings":
        is_early = LAYERS.index(other[0]) <= LAYERS.index("ops")
        return is_early and other[1] not in ("options", "selection")
    return LAYERS.index(other[0]) <= LAYERS.index(own[0])


def test_the_import_rule():
    ours = [(own, name[1:]) for own, name, _ in imports() if name[0] == "fp8_compile" and name[1:]]
    assert len(ours) > 500 and [pair for pair in ours if not is_allowed(*pair)] == []


def test_only_kernel_files_import_triton_at_the_top():
    found = {own[-1] for own, name, is_at_top in imports() if name[0] == "triton" and is_at_top}
    assert found and [name for name in found if not name.endswith("_kernels")] == []


def test_private_names_of_torch_and_mocks_stay_out_of_the_product():
    def is_private(name):
        return name[0] == "torch" and any(part.startswith("_") for part in name)

    found = [(own, name) for own, name, _ in imports() if is_private(name) and own[0] != "compat"]
    assert found + [(own, name) for own, name, _ in imports() if name[0] == "unittest"] == []
