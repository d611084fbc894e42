"""Which modules the options select: name patterns, and the recipe or format that they give."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch

from fp8_compile.compat.modules import WRAPPED
from fp8_compile.config import devices
from fp8_compile.config.options import Options
from fp8_compile.config.recipes import ROLES, Recipe
from fp8_compile.config.weight_format import Scheme, format_of

_WILDCARD = re.compile(r"\*|\?|\[!?\]?[^]]*\]")


def bare(name: str) -> str:
    """A name or a pattern, less the attributes of torch's wrappers."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED)


def names_exactly(glob: str, fqn: str) -> bool:
    glob, fqn = bare(glob), bare(fqn)
    return glob == fqn or fnmatchcase(fqn, glob)


def covers(glob: str, fqn: str) -> bool:
    """Whether the glob names this module or one around it."""
    return any(names_exactly(glob, name) for name in lineage(fqn))


class Globs:
    """Finds the globs that cover a name, without trying all of them on it.

    A glob can match only a name that holds all of its literal text. So each is filed under the
    piece of that text which the fewest other globs have, and is tried on names with that piece.
    """

    def __init__(self, globs: Sequence[str]) -> None:
        self.globs = globs
        pieces = [set(_WILDCARD.split(bare(glob))) - {""} for glob in globs]
        uses = Counter(piece for own in pieces for piece in own)
        self.by_piece: dict[str, list[int]] = defaultdict(list)
        for index, own in enumerate(pieces):
            self.by_piece[min(own, key=lambda x: (uses[x], -len(x)), default="")].append(index)
        self.lengths = set(map(len, self.by_piece))

    def covering(self, fqn: str) -> list[int]:
        """The positions of the globs that cover this module, in order."""
        name = bare(fqn)
        pieces = {name[i : i + size] for size in self.lengths for i in range(len(name) - size + 1)}
        candidates = (index for piece in pieces for index in self.by_piece.get(piece, ()))
        return sorted(index for index in candidates if covers(self.globs[index], fqn))


def lineage(fqn: str) -> list[str]:
    parts = fqn.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


HEAD, ROUTER, LATENT = "head", "router", "latent"
# The roles that are rewritten only if an override names them, and why.
_ONLY_BY_NAME = {
    ROUTER: "it is a router: its result picks a top-k",
    LATENT: "it reads or writes the latents: it is small, and its error reaches the whole result",
}
IS_HEAD = "it is the vocabulary head; see quantize_head"
HEAD_WITHOUT_COPY = (
    "it is the vocabulary head, whose logits are in FP8 only without gradients, and after "
    "quantize_ with quantize_head=True"
)
FUSED_HEAD = "it is fused with its loss, and its logits stay in high precision"

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# A glob, or a glob with the recipe or the format that it gives.
_Pattern = TypeVar("_Pattern", bound=str | tuple[str, Any])


def wanted(fqn: str, options: Options, role: str | None) -> tuple[Recipe | None, str | None]:
    """The recipe that the options give a linear, or the reason that they give it none."""
    override, recipe = next(_covering(options.overrides, fqn), (None, options.recipe))
    reason = not_selected(fqn, options) or _no_recipe(recipe, override)
    if not reason and role == HEAD:
        reason = None if options.quantize_head == "plain" else IS_HEAD
    elif not reason and role in _ONLY_BY_NAME and not _is_named(override, fqn):
        reason = f"{_ONLY_BY_NAME[role]}; name it in overrides to rewrite it"
    return (None, reason) if reason else (recipe, None)


def _is_named(override: str | None, fqn: str) -> bool:
    # PEFT moves a layer that it adapts to this name.
    names = fqn, fqn.removesuffix(".base_layer")
    return override is not None and any(names_exactly(override, name) for name in names)


def unfused_head(why: str) -> str:
    return f"it is the vocabulary head, and is not fused with a loss: {why}"


def wanted_format(fqn: str, options: Options) -> tuple[str | None, str | None]:
    """The format that the options give a table, or the reason that they give it none."""
    glob, format = next(_covering(options.embedding, fqn), (None, None))
    reason = not_selected(fqn, options)
    if not reason and format is None:
        reason = f"the format for {glob!r} is None" if glob else "no pattern in embedding covers it"
    return (None, reason) if reason else (format, None)


def check_stored(fqn: str, scheme: Scheme, recipe: Recipe) -> None:
    if not scheme.agrees_with(recipe):
        raise ValueError(
            f"The weight of {fqn or 'the model'} is stored in FP8 for {scheme}, which conflicts "
            f"with the recipe {recipe}. Leave the recipe out to follow the stored one, or start "
            "again from the float weights."
        )


def override_for(fqn: str, options: Options) -> str | None:
    return next((glob for glob, _ in _covering(options.overrides, fqn)), None)


class _ByIdentity:
    """A cache's key for an option's patterns, since hashing them would read every one."""

    def __init__(self, patterns: Sequence[Any]) -> None:
        self.patterns = patterns

    def __hash__(self) -> int:
        return id(self.patterns)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.patterns is self.patterns


@functools.lru_cache(maxsize=16)
def _globs(key: _ByIdentity) -> Globs:
    return Globs([x if isinstance(x, str) else x[0] for x in key.patterns])


def _covering(patterns: Sequence[_Pattern], fqn: str) -> Iterator[_Pattern]:
    """Those of an option's patterns that cover a module, in order."""
    return (patterns[index] for index in _globs(_ByIdentity(patterns)).covering(fqn))


def not_selected(fqn: str, options: Options) -> str | None:
    if (glob := next(_covering(options.exclude, fqn), None)) is not None:
        return f"excluded by {glob!r}"
    if options.include is not None and not list(_covering(options.include, fqn)):
        return "no pattern in include covers it"
    return None


def _no_recipe(recipe: Recipe | None, override: str | None) -> str | None:
    if recipe is not None:
        return None
    return "the recipe is None" if override is None else f"the override {override!r} is None"


def lacks(device: devices.Device, recipe: Recipe | None) -> str | None:
    """Why a GPU cannot run a recipe without emulating it, or None if it can."""
    if recipe is None or device is devices.CPU:
        return None
    matmuls = list(filter(None, (getattr(recipe, role) for role in ROLES)))
    if not device.runs_triton:
        return f"there are no kernels for {device.name}"
    if not device.native and (matmuls != [recipe.output] or matmuls[0].left is not None):
        return f"there are no FP8 matmuls for {device.name}"
    if not device.mx and any(x.right and format_of(x.left).is_mxfp8 for x in matmuls):
        return f"there is no MXFP8 matmul for {device.name}"
    return None
