"""The format of a quantized matrix, and the scheme by which a linear's weight is quantized."""

import functools
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fp8_compile.config.recipes import (
    DTYPES,
    MX_BLOCK,
    RECIPES,
    Operand,
    Recipe,
    block_of,
    for_inference,
    recipe_name,
)


@dataclass(frozen=True, kw_only=True)
class Format:
    """What the bytes of a quantized matrix mean. A dtype or a block alone does not tell that."""

    element: str = "e4m3"
    # The number of elements that share a byte.
    packing: int = 1
    # The rows and columns that one scale covers. With None it covers a row or the whole matrix.
    block: tuple[int, int] | None = None
    # "float32", or "e8m0": the exponent of a float32, held as uint8.
    scale: str = "float32"

    @property
    def is_fp8(self) -> bool:
        return self.element in DTYPES and self.packing == 1

    @property
    def is_mxfp8(self) -> bool:
        return self.is_fp8 and self.block == MX_BLOCK and self.scale == "e8m0"

    @property
    def scale_dtype(self) -> torch.dtype:
        return {"float32": torch.float32, "e8m0": torch.uint8}[self.scale]

    @property
    def block_rows(self) -> int:
        return self.block[0] if self.block else 1

    def by_single_rows(self) -> "Format":
        """This format with blocks of one row, as the left operand of its matmul has them."""
        return replace(self, block=self.block and (1, self.block[1]))

    def is_e4m3_bytes(self, dtype: torch.dtype) -> bool:
        """Whether data of this dtype is e4m3 viewed as uint8, as a card without FP8 reads it."""
        return self.element == "e4m3" and dtype == torch.uint8

    @property
    def text(self) -> str | None:
        """An op's `format` argument, such as "e4m3/1x32/e8m0". None is FP8 by rows or by tensor."""
        if self.is_fp8 and not self.block and self.scale == "float32":
            return None
        packing = f"*{self.packing}" if self.packing > 1 else ""
        block = "/{}x{}".format(*self.block) if self.block else ""
        return f"{self.element}{packing}{block}/{self.scale}"

    @staticmethod
    @functools.cache
    def parse(text: str | None) -> "Format":
        """Read an op's `format` argument, and refuse a format that the ops cannot decode."""
        if text is None:
            return PLAIN_FP8
        found = re.fullmatch(r"(e4m3|e5m2)/(\d+)x(\d+)/(float32|e8m0)", text)
        if found is None:
            raise ValueError(f"The ops have no decoder for the format {text!r}. They take FP8.")
        return Format(element=found[1], block=(int(found[2]), int(found[3])), scale=found[4])


PLAIN_FP8 = Format()


def format_of(operand: Operand | None) -> Format:
    """The format that a recipe asks for. An operand in high precision gets the default one."""
    if operand is None:
        return PLAIN_FP8
    scale = "e8m0" if operand.granularity == MX_BLOCK else "float32"
    return Format(element=operand.dtype, block=block_of(operand), scale=scale)


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """How a weight is quantized: as `recipe.output.right`, unless `block` gives another block."""

    recipe: Recipe
    # The rows and columns that one scale covers. A block that no recipe has runs weight-only.
    block: tuple[int, int] | None = None
    # Whether its checkpoint quantizes inputs too, in groups as wide as a block.
    block_inputs: bool = False
    # Inputs are clipped to this magnitude before their scales are found.
    input_bound: float | None = None
    # For experts, the rows of each matrix in the stack. Each matrix is quantized alone, so every
    # row holds its own copy of its scales.
    matrix_rows: int | None = None

    def __post_init__(self) -> None:
        if block := block_of(self.weight):
            object.__setattr__(self, "block", block)
            object.__setattr__(self, "block_inputs", _forward(self.recipe)[0] is not None)

    @property
    def format(self) -> Format:
        matmul = self.recipe.output
        format = replace(format_of(matmul.right if matmul else None), block=self.block)
        return format.by_single_rows() if self.matrix_rows else format

    @property
    def of_one_matrix(self) -> "Scheme":
        return replace(self, matrix_rows=None)

    @property
    def has_recipes_block(self) -> bool:
        return self.block == block_of(self.weight)

    @property
    def weight(self) -> Operand:
        output = for_inference(self.recipe).output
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
    """One cached FP8 copy: the arguments of its `quantize_weight`, with the weight's position."""

    input: int
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    read_as: torch.dtype
    dtype: torch.dtype
    rowwise: bool
    power_of_two: bool
    format: Format = PLAIN_FP8
    # This is set for a `pack_table` instead, whose rows hold their own scales.
    row_format: str | None = None
