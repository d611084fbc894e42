"""Choose a recipe for each linear, or say why it stays in high precision."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fp8_compile import _torch, devices
from fp8_compile.names import Globs, Names, names_exactly
from fp8_compile.options import Options
from fp8_compile.passes.match import Linear, Site
from fp8_compile.passes.nodes import is_always
from fp8_compile.recipes import RECIPES, ROLES, Matmul, Recipe, as_served, is_mx
from fp8_compile.report import Op
from fp8_compile.roles import HEAD, ROUTER
from fp8_compile.schemes import Scheme

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# A glob, or a glob with the recipe or the format that it gives.
_Pattern = TypeVar("_Pattern", bound=str | tuple[str, Any])


@dataclass(frozen=True)
class Choice:
    """A linear with its recipe, or with the reason that it has none."""

    linear: Linear
    recipe: Recipe | None = None
    reason: str | None = None
    speedup: float | None = None

    def matmuls(self) -> list[tuple[Site, Matmul]]:
        recipe = as_served(self.recipe) if self.recipe and self.linear.is_served else self.recipe
        pairs = ((site, getattr(recipe, site.role, None)) for site in self.linear.sites)
        return [(site, matmul) for site, matmul in pairs if matmul is not None]

    def entry(self) -> Op:
        linear, hint = self.linear, _torch.size_hint
        roles = {site.role for site, _ in self.matmuls()}
        return Op(
            fqn=linear.fqn,
            kind="linear",
            rewritten=self.recipe is not None,
            reason=self.reason,
            input_shape=(hint(linear.tokens), hint(linear.in_features)),
            weight_shape=(hint(linear.out_features), hint(linear.in_features)),
            recipe=self.recipe,
            matmuls=tuple(role for role in ROLES if role in roles),
            expected_speedup=self.speedup,
        )


def choose(
    linear: Linear, options: Options, model_is_stored: bool, role: str | None = None
) -> Choice:
    """`model_is_stored` says whether any weight of the model is stored in FP8.

    `role` is the one that the model's structure gives the linear.
    """
    scheme, fqn = linear.stored.scheme if linear.stored else None, linear.fqn
    is_asked = options.has_recipe or override_for(fqn, options) is not None
    if scheme is None:
        role = HEAD if linear.reads_embedding else role
        role = role or (ROUTER if linear.picks_top_k else None)
        recipe, reason = wanted(fqn, options, role)
        if model_is_stored and not is_asked and role != HEAD:
            reason = reason or "it was left out when the model was stored in FP8; see recipe"
    else:
        # Whoever stored a head or a router has asked for it.
        recipe, reason = wanted(fqn, options, None)
        if recipe is not None and is_asked:
            check_stored(fqn, scheme, recipe)
        recipe = recipe if is_asked else scheme.recipe
    reason = reason or _impossible(linear)
    device = devices.facts(linear.device)
    if not reason and not options.force and (lack := lacks(device, recipe)):
        if scheme is not None and device.runs_triton:
            return Choice(linear, RECIPES["weight_only"], f"it runs weight-only: {lack}")
        reason = f"{lack}; force emulates its recipe"
    reason = reason or _not_worthwhile(linear, options)
    if reason:
        return Choice(linear, reason=reason)
    if not Choice(linear, recipe).matmuls():
        return Choice(linear, reason="its recipe quantizes none of the matmuls in this graph")
    if linear.strays:
        return Choice(linear, recipe, "a batched backward matmul stays in high precision")
    if scheme is not None and scheme.block_inputs and not scheme.has_recipes_block:
        return Choice(linear, recipe, "its inputs stay in high precision: blocks are not 128 x 128")
    return Choice(linear, recipe)


def wanted(fqn: str, options: Options, role: str | None) -> tuple[Recipe | None, str | None]:
    """The recipe that the options give a linear, or the reason that they give it none."""
    override, recipe = next(_covering(options.overrides, fqn), (None, options.recipe))
    reason = _not_selected(fqn, options) or _no_recipe(recipe, override)
    if not reason and role == HEAD:
        reason = None if options.quantize_head else "it is the vocabulary head; see quantize_head"
    elif not reason and role == ROUTER and not (override and names_exactly(override, fqn)):
        reason = "it is a router: its result picks a top-k; name it in overrides to rewrite it"
    return (None, reason) if reason else (recipe, None)


def wanted_format(fqn: str, options: Options) -> tuple[str | None, str | None]:
    """The format that the options give a table, or the reason that they give it none."""
    glob, format = next(_covering(options.embedding, fqn), (None, None))
    reason = _not_selected(fqn, options)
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


def _not_selected(fqn: str, options: Options) -> str | None:
    if (glob := next(_covering(options.exclude, fqn), None)) is not None:
        return f"excluded by {glob!r}"
    if options.include is not None and not list(_covering(options.include, fqn)):
        return "no pattern in include covers it"
    return None


def _no_recipe(recipe: Recipe | None, override: str | None) -> str | None:
    if recipe is not None:
        return None
    return "the recipe is None" if override is None else f"the override {override!r} is None"


def _impossible(linear: Linear) -> str | None:
    if linear.obstacle:
        return linear.obstacle
    if linear.dtype not in DTYPES:
        return f"its dtype is {linear.dtype}; bfloat16, float16 and float32 can be rewritten"
    sizes = (linear.tokens, linear.in_features, linear.out_features)
    if any(is_always(size == 0) for size in sizes):
        return "an operand is empty, so there is nothing to multiply"
    return None


def _not_worthwhile(linear: Linear, options: Options) -> str | None:
    device = devices.facts(linear.device)
    if options.force or device is devices.CPU or linear.stored is not None:
        return None
    if not device.native and linear.experts is not None:
        return f"there are no kernels for experts on {device.name}; force emulates them"
    return None


def lacks(device: devices.Device, recipe: Recipe | None) -> str | None:
    """What a GPU would need, and has not, to run a recipe without emulating it."""
    if recipe is None or device is devices.CPU:
        return None
    matmuls = list(filter(None, (getattr(recipe, role) for role in ROLES)))
    if not device.runs_triton:
        return f"there are no kernels for {device.name}"
    if not device.native and (matmuls != [recipe.output] or matmuls[0].left is not None):
        return f"there are no FP8 matmuls for {device.name}"
    if not device.mx and any(is_mx(matmul.left) and is_mx(matmul.right) for matmul in matmuls):
        return f"there is no MXFP8 matmul for {device.name}"
    return None


def device_caveat(device: devices.Device, options: Options) -> str | None:
    has_tables = any(format for _, format in options.embedding)
    if has_tables and not (device.runs_triton or device is devices.CPU):
        linears = " and linears" if options.quantizes() and not options.force else ""
        emulated = ", and the recipe is emulated" if options.quantizes() and options.force else ""
        return (
            f"There are no kernels for {device.name}, so its tables{linears} stay in high "
            f"precision{emulated}. {_known_gpus()}"
        )
    if device is devices.CPU and options.quantizes():
        return (
            "FP8 is emulated on the CPU: the same FP8 values go through a float32 matmul. "
            "That shows the accuracy of FP8, not its speed."
        )
    recipes = [options.recipe, *(recipe for _, recipe in options.overrides)]
    lack = next(filter(None, (lacks(device, recipe) for recipe in recipes)), None)
    if lack is None:
        return None
    lack = "T" + lack[1:]
    if options.force:
        return f"{lack}, so the recipe is emulated, which is slow."
    if not device.runs_triton:
        return (
            f"{lack}, so its linears stay in high precision. {_known_gpus()} "
            "The option force=True emulates FP8, for checking accuracy."
        )
    instead = "'blockwise' or 'rowwise'" if device.native else "'weight_only' for serving"
    return (
        f"{lack}, so its linears stay in high precision, and weights that are stored in FP8 run "
        f"weight-only. Choose {instead}, or emulate the recipe with force=True."
    )


def _known_gpus() -> str:
    known = ", ".join(name for name, row in devices.DEVICES.items() if row.runs_triton)
    return f"The known GPUs are {known}."


def idle_patterns(options: Options, names: Names) -> Iterator[str]:
    """A message for each pattern that can change nothing among the modules that a frame sees."""
    patterns = [
        *(("include", glob) for glob in options.include or ()),
        *(("exclude", glob) for glob in options.exclude),
        *(("overrides", glob) for glob, _ in options.overrides),
        *(("embedding", glob) for glob, _ in options.embedding if glob != "*"),
    ]
    globs, covered = Globs([glob for _, glob in patterns]), defaultdict(list)
    for fqn in names.holders:
        for index in globs.covering(fqn):
            covered[index].append(fqn)
    for index, (key, glob) in enumerate(patterns):
        if why := _why_idle(key, glob, covered[index], options, names):
            yield f"The {key} pattern {glob!r} has no effect: {why}"


def _why_idle(
    key: str, glob: str, covered: Sequence[str], options: Options, names: Names
) -> str | None:
    """`covered` are the modules with a weight matrix that the glob covers."""
    if not covered:
        seen = " or ".join(names.roots) or "this function"
        return (
            f"it names no module with a weight matrix in {seen}, whose names are like "
            f"{names.holders[:4]}. Where Dynamo compiles a block on its own, as it does after some "
            "graph breaks, names are relative to that block. Under fp8_compile.enable they are not."
        )
    if key == "exclude":
        return None
    covered = [fqn for fqn in covered if not _not_selected(fqn, options)]
    if not covered:
        return "include and exclude leave out all that it names."
    if key == "embedding":
        return (
            None if set(covered) & names.tables else "it names no nn.Embedding or nn.EmbeddingBag."
        )
    if not options.quantize_head and all(names.roles.get(fqn) == HEAD for fqn in covered):
        return "it names only the vocabulary head, which also needs quantize_head=True."
    if key == "overrides" and all(override_for(fqn, options) != glob for fqn in covered):
        return "earlier overrides cover all that it names, and the first match wins."
    return None
