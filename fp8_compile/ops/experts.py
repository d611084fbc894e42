"""The ops for experts: their schemas and result shapes. `experts_reference` explains them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8_compile.ops import experts_reference
from fp8_compile.ops import linear_reference as reference
from fp8_compile.ops.experts_producer import Producer
from fp8_compile.ops.library import define, define_from

_define = partial(define_from, experts_reference)


@_define("(Tensor left, Tensor right, Tensor ends) -> Tensor")
def grouped_matmul(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """This op is in high precision. It is inserted above autograd, so it has a derivative."""
    groups = [ends.size(0)] if right.dim() == 2 else []
    return left.new_empty(*groups, left.size(0), right.size(-1))


def _grouped_matmul_backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    left, right, ends = context.saved_tensors
    # The weight's gradient is laid out as the weight is.
    if right.stride(-1) == 1:
        grad_right = grouped_matmul(left.T, grad, ends)
    else:
        grad_right = grouped_matmul(grad.T, left, ends).mT
    return grouped_matmul(grad, right.mT, ends), grad_right, None


torch.library.register_autograd(
    grouped_matmul,
    _grouped_matmul_backward,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@_define("(Tensor ends, SymInt rows, int height) -> (Tensor, Tensor)")
def plan_groups(ends: Tensor, rows: int, height: int) -> tuple[Tensor, Tensor]:
    tiles = experts_reference.most_tiles(ends.size(0), rows, height)
    starts = ends.new_empty(ends.size(0) + 1, 2, dtype=torch.int32)
    return starts.new_empty(tiles, 3), starts


_QUANTIZING = (
    "Tensor? tiles, Tensor? starts, Tensor? amax, ScalarType dtype, bool power_of_two,"
    " bool tensorwise, int[]? block, Tensor? plain_factor=None, Tensor? transposed_factor=None,"
    " str? unscaled=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_PRODUCED = "Tensor[] inputs, Tensor[] picks, str producer"

quantize_groups = define(
    "quantize_groups",
    f"(Tensor x, {_QUANTIZING}",
    experts_reference.quantize_groups,
    experts_reference.empty_copies,
)


@_define(
    "(Tensor data, Tensor picks, Tensor tiles, Tensor starts, int columns) -> (Tensor, Tensor)"
)
def gather_groups(
    data: Tensor, picks: Tensor, tiles: Tensor, columns: int, **_: Any
) -> tuple[Tensor, Tensor]:
    transposed = data.new_empty(tiles.size(0), columns, experts_reference.TILE)
    return data.new_empty(picks.size(0), data.size(1)), transposed


@_define(f"({_PRODUCED}, int groups, {_QUANTIZING}")
def quantize_produced(
    inputs: Sequence[Tensor], picks: Sequence[Tensor], producer: str, groups: int, **rest: Any
) -> tuple[Tensor, ...]:
    rows, columns = Producer.parse(producer).sides(inputs, picks)
    shape = (groups, rows // groups, columns) if groups else (rows, columns)
    return experts_reference.empty_copies(inputs[0].new_empty(shape), **rest)


@_define(f"({_PRODUCED}, int run, ScalarType dtype) -> Tensor")
def sum_runs(
    inputs: Sequence[Tensor], picks: Sequence[Tensor], producer: str, run: int, dtype: torch.dtype
) -> Tensor:
    rows, columns = Producer.parse(producer).sides(inputs, picks)
    return inputs[0].new_empty(rows // run, columns, dtype=dtype)


@_define(f"({_PRODUCED}, ScalarType dtype) -> Tensor")
def sum_columns(
    inputs: Sequence[Tensor], picks: Sequence[Tensor], producer: str, dtype: torch.dtype
) -> Tensor:
    return inputs[0].new_empty(Producer.parse(producer).sides(inputs, picks)[0], dtype=dtype)


@_define(
    "(Tensor weight, int[] size, int[] stride, int offset, ScalarType read_as, ScalarType dtype,"
    " bool rowwise, bool power_of_two) -> (Tensor, Tensor)"
)
def quantize_stack(
    weight: Tensor, size: Sequence[int], dtype: torch.dtype, **_: Any
) -> tuple[Tensor, Tensor]:
    rows = size[0] * size[1]
    data = weight.new_empty(rows, reference.padded(size[2]), dtype=dtype)
    return data, weight.new_empty(rows, 1, dtype=torch.float32)


@_define(
    "(Tensor left, Tensor? left_scale, Tensor right, Tensor? right_scale, Tensor? tiles,"
    " Tensor? starts, int height, ScalarType dtype, int fast_k, int[]? blocks) -> Tensor"
)
def grouped_mm(left: Tensor, right: Tensor, dtype: torch.dtype, **_: Any) -> Tensor:
    return left.new_empty(*left.shape[:-1], right.size(1), dtype=dtype)


@_define(
    "(Tensor left, Tensor left_scale, Tensor right, Tensor? right_scale, Tensor starts,"
    " ScalarType dtype, int fast_k, int[]? blocks) -> Tensor"
)
def grouped_sum_mm(
    left: Tensor, right: Tensor, starts: Tensor, dtype: torch.dtype, **_: Any
) -> Tensor:
    return left.new_empty(starts.size(0) - 1, left.size(1), right.size(1), dtype=dtype)
