"""How a weight is stored in FP8, and how the inputs of its linear are to be quantized."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp8_compile.config.recipes import RECIPES, Operand, Recipe, as_served, block_of, recipe_name


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """`recipe.output.right` describes the stored scales, unless `block` does."""

    recipe: Recipe
    # The rows and columns that one scale covers. A block that no recipe has runs weight-only.
    block: tuple[int, int] | None = None
    # Whether its checkpoint quantizes inputs too, in groups as wide as a block.
    block_inputs: bool = False
    # Inputs are clipped to this magnitude before their scales are found.
    input_bound: float | None = None

    def __post_init__(self) -> None:
        if block := block_of(self.weight):
            object.__setattr__(self, "block", block)
            object.__setattr__(self, "block_inputs", _forward(self.recipe)[0] is not None)

    @property
    def has_recipes_block(self) -> bool:
        return self.block == block_of(self.weight)

    @property
    def weight(self) -> Operand:
        output = as_served(self.recipe).output
        assert output is not None and output.right is not None
        return output.right

    def shared(self) -> "Scheme":
        """The one object for all equal schemes, so that Dynamo's guards compare by identity."""
        return _shared.setdefault(self, self)

    def __deepcopy__(self, memo: object) -> "Scheme":
        return self

    def agrees_with(self, recipe: Recipe) -> bool:
        """Whether `recipe` asks for the same kinds of operands in `output`."""
        return _forward(recipe) == _forward(self.recipe)

    def __str__(self) -> str:
        if self.block and not self.has_recipes_block:
            return f"blocks of {self.block[0]} x {self.block[1]}, which run as 'weight_only'"
        name = recipe_name(self.recipe) or next(
            (name for name, named in RECIPES.items() if self.agrees_with(named)), None
        )
        return repr(name or self.recipe.output)


_shared: dict[Scheme, Scheme] = {}


def _forward(recipe: Recipe) -> list[tuple[str, object] | None]:
    operands = (recipe.output.left, recipe.output.right) if recipe.output else ()
    return [(x.dtype, x.granularity) if x else None for x in operands]


class Part(NamedTuple):
    """The arguments of one `quantize_weight`, with the weight as a position among the inputs."""

    input: int
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    read_as: torch.dtype
    dtype: torch.dtype
    rowwise: bool
    power_of_two: bool
    block: tuple[int, ...] | None = None
    # Set for a `pack_table` instead, whose rows hold their own scales.
    format: str | None = None
