"""What `enable` leaves on each module that it compiles."""

from dataclasses import dataclass
from typing import Any

from torch import nn

ATTRIBUTE = "_fp8_compile_region"


@dataclass(eq=False)
class Region:
    """A module that is compiled by itself whenever code that is not compiled calls it."""

    # Its full name in the model that was given to `enable`.
    name: str
    # All regions of one `enable` call share this `tools.region_compiler.Compiler`.
    compiler: Any
    # "head" or "router" if it is one or lies inside one.
    role: str | None = None
    # Whether it is one of a stack of blocks, and whether it holds such a stack.
    is_block: bool = False
    holds_blocks: bool = False
    # Equal for two regions that can share compiled code. Dynamo guards on it.
    key: str = ""


def region_of(module: nn.Module) -> Region | None:
    return vars(module).get(ATTRIBUTE)
