"""Takes quantized weights through transformers' conversions with their bytes intact.

transformers stacks, joins, splits and permutes a checkpoint's tensors to get its own parameters.
An op that only moves whole rows is run twice here, on the bytes and on each row's scales.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fp8_compile.compat.modules import tree_leaves, tree_map_only
from fp8_compile.config.weight_format import Scheme
from fp8_compile.stored.base import StoredTensor
from fp8_compile.stored.quantized_weight import QuantizedWeight, stack_of

# The ops of transformers that move whole rows, unless their dimension is the last one.
_ROW_OPS = (
    *("Chunk", "Split", "Concatenate", "Interleave", "MergeModulelist", "SplitModulelist"),
    *("PermuteForRope", "VisionFuseAndPermuteForRope", "VisionUnfuseAndPermuteForRope"),
    *("ErnieFuseAndSplitTextVisionExperts", "ErnieSplitAndDecoupleTextVisionExperts"),
)

Tensors = dict[str, Any]


class Carried:
    """One of transformers' `ConversionOps`, which now also takes quantized weights."""

    def __init__(self, op: Any) -> None:
        self.op = op

    def convert(self, tensors: Tensors, **settings: Any) -> Tensors:
        def run(change: Callable[[Any], Tensor]) -> Tensors:
            results = self.op.convert(
                tree_map_only(StoredTensor, change, dict(tensors)), **settings
            )
            # Some ops give each result in a list of one.
            return {key: x[0] if isinstance(x, list) else x for key, x in results.items()}

        given, name = tree_leaves(dict(tensors)), settings["full_layer_name"]
        if not any(isinstance(x, StoredTensor) for x in given):
            return self.op.convert(tensors, **settings)
        if type(self.op).__name__ == "Transpose" and self._turns_matrices(given[0]):
            (weight,) = given
            # The op may leave a tensor as it is, if its shape is right already.
            blank = torch.empty(weight.shape, device="meta")
            ((key, result),) = run(lambda _: blank).items()
            return {key: weight if result is blank else weight.mT}
        if not self._moves_rows(given):
            _warn_of_floats(name)
            return run(lambda x: x.dequantize())
        data = run(lambda x: x.qdata.view(torch.uint8).unflatten(0, x.shape[:-1]))
        scales = run(lambda x: x.row_scales().unflatten(0, x.shape[:-1]))
        return {key: _rebuilt(data[key], scales[key], given, name) for key in data}

    def _turns_matrices(self, tensor: Tensor) -> bool:
        dims = sorted(dim % tensor.dim() for dim in (self.op.dim0, self.op.dim1))
        return isinstance(tensor, QuantizedWeight) and dims == [tensor.dim() - 2, tensor.dim() - 1]

    def _moves_rows(self, given: Sequence[Any]) -> bool:
        if not all(isinstance(x, QuantizedWeight) and not x.is_transposed for x in given):
            return False
        is_alike = len({(x.scheme.of_one_matrix, x.columns, x.qdata.dtype) for x in given}) == 1
        is_along_rows = getattr(self.op, "dim", 0) not in (-1, given[0].dim() - 1)
        return is_alike and is_along_rows and type(self.op).__name__ in _ROW_OPS


def _rebuilt(data: Tensor, scales: Tensor, given: Sequence[QuantizedWeight], name: str) -> Tensor:
    """The weight with these bytes and these scales for each row, which were cut from `given`."""
    first, height = given[0], data.size(-2)
    scheme, columns, dtype = first.scheme.of_one_matrix, first.columns, first.dtype
    qdata = data.flatten(0, -2).contiguous().view(first.qdata.dtype)
    # An op may have squeezed out a dimension of one scale.
    scales = scales.reshape(len(qdata), -1)
    input_scales = [x.input_scale for x in given if x.input_scale is not None]
    if data.dim() == 3:
        if input_scales:
            warnings.warn(
                "The experts' static input scales are not applied. Their inputs are scaled by what "
                "they hold in each call.",
                stacklevel=1,
            )
        rows = math.gcd(height, *(x.scheme.matrix_rows or x.size(-2) for x in given))
        rows = rows if _shared_scales(scales, scheme, rows) is not None else 1
        shape = len(data), height, columns
        return stack_of(qdata, scales, replace(scheme, matrix_rows=rows), shape, dtype)
    if (shared := _shared_scales(scales, scheme, height)) is None:
        _warn_of_floats(name)
        by_rows = replace(scheme, matrix_rows=1)
        return QuantizedWeight(qdata, scales, None, by_rows, columns, dtype).dequantize()
    is_tensorwise = scheme.weight.granularity == "tensorwise" and not scheme.block
    scale = (shared.view(1) if is_tensorwise else shared[0]).clone(
        memory_format=torch.contiguous_format
    )
    input_scale = torch.stack(input_scales).amax(0) if input_scales else None
    return QuantizedWeight(qdata, scale, input_scale, scheme, columns, dtype)


def _shared_scales(scales: Tensor, scheme: Scheme, rows: int) -> Tensor | None:
    """The scales of each matrix of `rows` rows, or None if rows that should share one do not."""
    is_rowwise = scheme.weight.granularity == "rowwise"
    height = scheme.block[0] if scheme.block else 1 if is_rowwise else rows
    matrices = scales.unflatten(0, (-1, rows))
    shared = matrices[:, ::height]
    if scales.is_meta or height == 1:
        return shared
    return shared if torch.equal(shared.repeat_interleave(height, 1)[:, :rows], matrices) else None


def _warn_of_floats(name: str) -> None:
    warnings.warn(
        f"{name!r} is now in high precision. transformers lays it out differently in a checkpoint "
        "and in the model, in a way that its FP8 scales cannot follow.",
        stacklevel=1,
    )
