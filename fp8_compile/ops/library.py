"""Define an op in the `fp8` namespace of `torch.ops`."""

from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from fp8_compile.compat import aot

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
    """`run` takes the op's arguments in order. `shapes` takes those that it needs, by name."""
    _LIBRARY.define(name + schema, tags=tuple(tags))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.fp8, name).default
    names = [argument.name for argument in aot.schema_arguments(op)]

    def by_name(*args: Any, **kwargs: Any) -> Any:
        return shapes(**dict(zip(names, args, strict=False)), **kwargs)

    setattr(shapes_of, name, by_name)
    torch.library.register_fake(f"fp8::{name}", by_name, lib=_LIBRARY)
    return op


def define_from(references: ModuleType, schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Decorate a function that gives an op's result shapes. The op runs its namesake reference."""
    return lambda f: define(f.__name__, schema, getattr(references, f.__name__), f)


def define_differentiable(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Decorate a function as an op that autograd and AOTAutograd see through.

    Torch's cache of whole compiles takes a graph with such an op, and none with a plain function.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        _LIBRARY.define(function.__name__ + schema)
        _LIBRARY.impl(function.__name__, function, "CompositeImplicitAutograd")
        return getattr(torch.ops.fp8, function.__name__).default

    return decorate
