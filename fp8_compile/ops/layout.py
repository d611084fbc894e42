"""A copy with given strides. Inductor would choose its own for any of torch's copies."""

from collections.abc import Sequence

from torch import Tensor

from fp8_compile.ops.library import define


def _empty(x: Tensor, order: Sequence[int], gap: int) -> Tensor:
    """`order` lists the dimensions from the outermost, whose stride gets `gap` more elements."""
    strides, step = [0] * x.dim(), 1
    for dim in reversed(order):
        strides[dim], step = step, step * x.size(dim)
    strides[order[0]] += gap
    return x.new_empty_strided(x.shape, strides)


laid_out = define(
    "laid_out",
    "(Tensor x, int[] order, int gap) -> Tensor",
    lambda x, order, gap: _empty(x, order, gap).copy_(x),
    _empty,
)
