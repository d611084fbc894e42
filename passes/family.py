"""Choose a recipe for each linear, or say why it stays in high precision."""

from dataclasses import dataclass

from fp8_compile.compat import aot
from fp8_compile.config import devices
from fp8_compile.config.options import Options
from fp8_compile.config.recipes import RECIPES, ROLES, Matmul, Recipe, as_served
from fp8_compile.config.selection import (
    DTYPES,
    HEAD,
    ROUTER,
    check_stored,
    lacks,
    override_for,
    wanted,
)
from fp8_compile.passes.graph.matmuls import Linear, Site
from fp8_compile.passes.graph.nodes import is_always
from fp8_compile.report import OpReport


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

    def entry(self) -> OpReport:
        linear, hint = self.linear, aot.size_hint
        roles = {site.role for site, _ in self.matmuls()}
        return OpReport(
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
