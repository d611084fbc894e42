"""What the tensor subclasses for stored weights and for packed tables have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_compile import _torch

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

Geometry = tuple[Any, Any, Any]


def geometry(x: Tensor, transposed: bool = False) -> Geometry:
    step = -1 if transposed else 1
    return tuple(x.shape)[::step], x.stride()[::step], x.storage_offset()


def lazy_view(
    op: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    elements: int,
    wrap: Callable[[Geometry], Tensor],
) -> Any:
    """A view op on a wrapper of so many `elements`. `wrap` gives the same data a new geometry."""
    with _torch.untraced(), torch.inference_mode(args[0].is_inference()):
        values = torch.empty(elements, device="meta")
        views = op(values.as_strided(*geometry(args[0])), *args[1:], **kwargs)
        views = _torch.tree_map_only(Tensor, lambda view: wrap(geometry(view)), views)
    return _torch.return_and_correct_aliasing(op, args, kwargs, views)


def stays_quantized(wrapper: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a copy with these arguments can be a wrapper too."""
    same_layout = kwargs.get("memory_format") in (None, torch.preserve_format)
    return (
        wrapper._is_whole()
        and (same_layout or wrapper.is_contiguous())
        and (kwargs.get("dtype") or wrapper.dtype) in _FLOATS
    )
