"""Recipes: how each operand of a linear's three matmuls is quantized."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from fp8_compile.config.errors import check_bool, unknown

ROLES = ("output", "grad_input", "grad_weight")
DTYPES = ("e4m3", "e5m2")
GRANULARITIES = ("tensorwise", "rowwise")
# An Operand with this granularity asks for MXFP8.
MX_BLOCK = (1, 32)
BLOCKS = ((1, 128), (128, 128), MX_BLOCK)
# Fast accumulation drops low bits, which biases a sum of products of one sign: 16384 of them come
# out 23% low, while 1024 still give 35 dB. So it is safe up to a K of SHORT_K. Up to FAST_K it is
# safe if an operand's signs are mixed, which the device checks and grad_weight's often are not.
SHORT_K, FAST_K = 1024, 16384


@dataclass(frozen=True, kw_only=True)
class Operand:
    """How one side of a matmul is quantized.

    A `"rowwise"` scale covers one row along the contraction dimension K, and a `"tensorwise"` one
    the whole operand. A pair such as `(1, 128)` is a block of so many rows and columns, where the
    columns run along K. `power_of_two` rounds scales up to a power of two.
    """

    dtype: str = "e4m3"
    granularity: str | tuple[int, int] = "rowwise"
    power_of_two: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise unknown("operand dtype", self.dtype, DTYPES)
        if isinstance(self.granularity, list | tuple):
            sides = tuple(self.granularity)
            if sides not in BLOCKS or any(type(side) is not int for side in sides):
                raise ValueError(
                    f"There is no kernel for the block granularity {list(sides)}. "
                    f"Use one of {[*GRANULARITIES, *map(list, BLOCKS)]}."
                )
            object.__setattr__(self, "granularity", sides)
        elif self.granularity not in GRANULARITIES:
            raise unknown("granularity", self.granularity, GRANULARITIES)
        check_bool("power_of_two", self.power_of_two)
        if self.granularity == MX_BLOCK and not self.power_of_two:
            raise ValueError(
                "The granularity [1, 32] is MXFP8's, whose e8m0 scales are powers of two. "
                "Set power_of_two to True."
            )


def block_of(operand: Operand | None) -> tuple[int, int] | None:
    granularity = operand and operand.granularity
    return granularity if isinstance(granularity, tuple) else None


@dataclass(frozen=True, kw_only=True)
class Matmul:
    """The two operands of a matmul. An operand that is None stays in high precision.

    `fast_accum` says whether the tensor cores may drop low bits while they sum. None allows it
    only for sums short enough that the loss stays below FP8's own.
    """

    left: Operand | None
    right: Operand | None
    fast_accum: bool | None = None

    def __post_init__(self) -> None:
        for side in ("left", "right"):
            _check_field(self, side, Operand)
        if self.left is None and self.right is None:
            raise ValueError(
                "A Matmul needs a left or a right Operand. To keep a matmul in high precision, "
                "give None in place of the Matmul."
            )
        if self.fast_accum is not None:
            check_bool("fast_accum", self.fast_accum)
        left, right = block_of(self.left), block_of(self.right)
        if self.left and self.right and left != (right and (1, right[1])):
            shown = [list(block_of(x) or ()) or x.granularity for x in (self.left, self.right)]
            raise ValueError(
                f"There is no kernel for a left granularity of {shown[0]!r} with a right one of "
                f"{shown[1]!r}. Blocks go together as [1, 128] with [1, 128] or [128, 128], and "
                "as [1, 32] with [1, 32]."
            )


def fast_k(matmul: Matmul, role: str) -> float:
    """The largest K for which one of a linear's matmuls uses fast accumulation."""
    if matmul.fast_accum is None:
        return 0 if role == "grad_weight" else FAST_K
    return math.inf if matmul.fast_accum else 0


def moves_scales(matmul: Matmul, role: str) -> bool:
    """Whether the gradient takes over the scales that the right operand's rows have in forward."""
    if role == "output" or matmul.left is None or matmul.right is None:
        return False
    if block := block_of(matmul.right):
        return role == "grad_weight" and block[0] == 1
    return matmul.left.granularity == matmul.right.granularity == "rowwise"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How each matmul of a linear is quantized. None keeps that one in high precision.

    output = input @ weight.T
    grad_input = grad_output @ weight
    grad_weight = grad_output.T @ input
    """

    output: Matmul | None
    grad_input: Matmul | None
    grad_weight: Matmul | None

    def __post_init__(self) -> None:
        for role in ROLES:
            _check_field(self, role, Matmul)

    def __str__(self) -> str:
        return recipe_name(self) or repr(self)


def _check_field(owner: object, name: str, kind: type) -> None:
    value = getattr(owner, name)
    if value is not None and not isinstance(value, kind):
        raise ValueError(
            f"{type(owner).__name__}.{name} must be an fp8_compile.{kind.__name__} or None, not "
            f"{value!r}. To use dicts, give the whole recipe as a dict."
        )


_TENSOR = Operand(granularity="tensorwise")
_TENSOR_GRAD = Matmul(left=replace(_TENSOR, dtype="e5m2"), right=_TENSOR)
_BY_ROWS = Matmul(left=Operand(power_of_two=True), right=Operand(power_of_two=True))
_RUNS = Operand(granularity=(1, 128), power_of_two=True)
_BY_BLOCKS = Matmul(left=_RUNS, right=replace(_RUNS, granularity=(128, 128)))
_MX_RUNS = replace(_RUNS, granularity=MX_BLOCK)
_MX = Matmul(left=_MX_RUNS, right=_MX_RUNS)

RECIPES = {
    "tensorwise": Recipe(
        output=Matmul(left=_TENSOR, right=_TENSOR),
        grad_input=_TENSOR_GRAD,
        grad_weight=_TENSOR_GRAD,
    ),
    "rowwise": Recipe(output=_BY_ROWS, grad_input=_BY_ROWS, grad_weight=_BY_ROWS),
    "rowwise_with_gw_hp": Recipe(output=_BY_ROWS, grad_input=_BY_ROWS, grad_weight=None),
    "blockwise": Recipe(
        output=_BY_BLOCKS, grad_input=_BY_BLOCKS, grad_weight=replace(_BY_BLOCKS, right=_RUNS)
    ),
    "mxfp8": Recipe(output=_MX, grad_input=_MX, grad_weight=_MX),
    "weight_only": Recipe(output=replace(_BY_ROWS, left=None), grad_input=None, grad_weight=None),
}


def recipe_name(recipe: Recipe) -> str | None:
    return next((name for name, named in RECIPES.items() if named == recipe), None)


def for_inference(recipe: Recipe) -> Recipe:
    """Without gradients, the rowwise and blockwise recipes leave their scales unrounded.

    Each row's largest value is then exact, which helps with the outliers of a trained model.
    """
    if recipe.output not in (_BY_ROWS, _BY_BLOCKS) or recipe_name(recipe) is None:
        return recipe
    output: Any = recipe.output
    left, right = (Operand(granularity=x.granularity) for x in (output.left, output.right))
    return replace(recipe, output=Matmul(left=left, right=right))


def parse_recipe(given: object) -> Recipe | None:
    """A name, a Recipe, a dict of a Recipe's fields, or None."""
    if given is None or isinstance(given, Recipe):
        return given
    if isinstance(given, str):
        return _named(given)
    if not isinstance(given, Mapping):
        raise ValueError(
            f"A recipe is one of {list(RECIPES)}, a Recipe, a dict or None, not {given!r}."
        )
    changes = dict(given)
    base = _named(changes.pop("base")) if "base" in changes else None
    return _from_dict(Recipe, changes, base, "recipe")


def _named(name: object) -> Recipe:
    if not isinstance(name, str) or name.lower() not in RECIPES:
        raise unknown("recipe", name, RECIPES)
    return RECIPES[name.lower()]


_PARTS: dict[str, type] = {**dict.fromkeys(ROLES, Matmul), "left": Operand, "right": Operand}
_REQUIRED = {Recipe: ROLES, Matmul: ("left", "right"), Operand: ()}


def _from_dict(kind: type, given: Mapping[str, Any], base: Any, path: str) -> Any:
    """`base` with the given fields changed, at any depth."""
    names = [field.name for field in fields(kind)]
    values = {} if base is None else {name: getattr(base, name) for name in names}
    for name, value in given.items():
        if name not in names:
            raise unknown(f"{path} field", name, [*names, "base"] if kind is Recipe else names)
        if name in _PARTS and isinstance(value, Mapping):
            value = _from_dict(_PARTS[name], value, values.get(name), f"{path}.{name}")
        elif name in _PARTS and not (value is None or isinstance(value, _PARTS[name])):
            raise ValueError(f"{path}.{name} must be a dict of its fields or None, not {value!r}.")
        values[name] = value
    if missing := [name for name in _REQUIRED[kind] if name not in values]:
        raise ValueError(
            f"{path} lacks {missing}. Give each of them (None keeps one in high precision), or "
            "start from a named recipe with 'base'."
        )
    try:
        return kind(**values)
    except ValueError as error:
        raise ValueError(f"In {path}: {error}") from None
