"""What the launchers of every family share. It can be imported where there is no Triton."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_TRITON_TYPES = {
    torch.float8_e4m3fn: "float8e4nv",
    torch.float8_e5m2: "float8e5",
    torch.float8_e4m3fnuz: "float8e4b8",
    torch.float8_e5m2fnuz: "float8e5b16",
}


class Lowering(NamedTuple):
    """An entry of a folder's `LOWERINGS`, which maps each op to one of these."""

    lower: Callable[..., Any]
    # Whether the card must have FP8 matrix instructions. Otherwise it only has to run Triton.
    needs_fp8: bool = True


@functools.cache
def kernels(module: str) -> Any:
    """Import a module of `lowerings` on first use, since the CPU path must work without Triton."""
    return importlib.import_module(f"fp8_compile.lowerings.{module}")


def triton_type(dtype: torch.dtype) -> Any:
    import triton.language as tl

    return getattr(tl, _TRITON_TYPES.get(dtype) or str(dtype).removeprefix("torch."))
