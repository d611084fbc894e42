"""One size for each token of an input that is quantized by blocks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fp8_compile.passes.graph.nodes import CAST, emit, value
from fp8_compile.passes.graph.recompute import follow_checkpoint

aten = torch.ops.aten


def token_sizes(beside: fx.Node, scales: fx.Node, dim: int) -> tuple[fx.Node, fx.Node]:
    """The largest of each token's block scales, which lie along `dim`, and its reciprocal."""

    def op(target: Callable[..., Any], *args: Any) -> fx.Node:
        return follow_checkpoint(emit(beside, target, *args), beside)

    if value(scales).dtype == torch.float32:
        size = op(aten.amax.default, scales, [dim], True)
    else:
        exponent = op(aten.amax.default, op(CAST, scales, torch.int32), [dim], True)
        bits = op(aten.mul.Tensor, op(aten.clamp_min.default, exponent, 1), 2**23)
        size = op(aten.view.dtype, bits, torch.float32)
    return size, op(aten.reciprocal.default, size)
