"""Define an op in the `fp8` namespace of `torch.ops`."""

from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

_LIBRARY = torch.library.Library("fp8", "DEF")
# The functions that give result shapes, by op. They are much quicker than a fake call of the op.
shapes_of = SimpleNamespace()
# The Triton launchers of the ops that also run kernels eagerly. `lowerings` adds them on import.
launchers = SimpleNamespace()


def define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    shapes: Callable[..., Any],
    tags: Sequence[torch.Tag] = (torch.Tag.flexible_layout,),
) -> Any:
    _LIBRARY.define(name + schema, tags=tuple(tags))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp8::{name}", shapes, lib=_LIBRARY)
    return getattr(torch.ops.fp8, name).default


def define_from(references: ModuleType, schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Decorate a function that gives an op's result shapes. The op runs its namesake reference."""

    def decorate(shapes: Callable[..., Any]) -> Any:
        setattr(shapes_of, shapes.__name__, shapes)
        return define(shapes.__name__, schema, getattr(references, shapes.__name__), shapes)

    return decorate
