"""The ops that read packed rows. Each runs as Triton on a GPU and as its reference elsewhere.

They are opaque to `torch.compile`, so eager and compiled code give the same bits.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_compile.config import devices, row_formats
from fp8_compile.ops.embedding import row_reference, tbe_descriptors, tbe_reference
from fp8_compile.ops.library import define, launchers

_LOOK_UP_ARGUMENTS = (
    "Tensor storage, Tensor descriptors, Tensor? remappings, Tensor indices, Tensor offsets,"
    " Tensor? weights, int[] variants, int[] dims, bool pooled, bool repair_offsets,"
    " ScalarType dtype"
)


def _unpacked(packed: Tensor, dim: int, dtype: torch.dtype, **_: Any) -> Tensor:
    return packed.new_empty(packed.size(0), dim, dtype=dtype)


def _unpack_rows(packed: Tensor, format: str, layout: str, dim: int, dtype: torch.dtype) -> Tensor:
    row = row_formats.layout_for_width(format, layout, packed.size(1), dim)
    facts = devices.facts(packed.device)
    if facts.runs_triton:
        return launchers.unpack_rows(packed, row, dtype, facts)
    return row_reference.decode(packed, row, dtype)


def _looked_up(
    storage: Tensor,
    indices: Tensor,
    offsets: Tensor,
    dims: Sequence[int],
    pooled: bool,
    dtype: torch.dtype,
    **_: Any,
) -> Tensor:
    if pooled:
        return storage.new_empty((offsets.numel() - 1) // len(dims), sum(dims), dtype=dtype)
    return storage.new_empty(indices.numel(), dims[0], dtype=dtype)


def _look_up(
    storage: Tensor,
    descriptors: Tensor,
    remappings: Tensor | None,
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    variants: Sequence[int],
    dims: Sequence[int],
    pooled: bool,
    repair_offsets: bool,
    dtype: torch.dtype,
    n_faults: Tensor | None = None,
    fatal: bool = False,
) -> Tensor:
    """Run the look-up of `tbe_descriptors`. Bad input is repaired, or with `fatal` is an error.

    Given `n_faults`, repairs are added to it and warned of. Without `repair_offsets`, bad offsets
    give unspecified values, and still nothing is read outside a tensor.
    """
    inputs = storage, descriptors, remappings, indices, offsets, weights
    out = _looked_up(storage, indices, offsets, dims, pooled, dtype)
    compiled_for = tbe_descriptors.variants_from(tuple(variants))
    facts = devices.facts(storage.device)
    if facts.runs_triton:
        flag = None
        if fatal:
            _refuse_capture(storage)
            n_faults = descriptors.new_zeros(1)
        elif n_faults is not None:
            flag = _fault_flag(storage.device)
            _warn_if_raised(flag)
        launchers.look_up(
            inputs, out, n_faults, flag, compiled_for, dims, pooled, repair_offsets, facts
        )
        # The kernel only counts. To say what was wrong takes the reference.
        if not (fatal and n_faults):
            return out
    elif facts is not devices.CPU:
        warnings.warn(
            f"There are no kernels for {facts.name}, so its look-ups run in torch, which is slow.",
            stacklevel=1,
        )

    features = [tbe_descriptors.Descriptor(*row) for row in descriptors.tolist()]
    repaired = tbe_reference.repair(features, remappings, indices, offsets)
    if repaired.n_faults and fatal:
        raise OutOfBounds(f"{repaired.fault}. bounds_check_mode='warning' would repair it.")
    if repaired.n_faults and n_faults is not None:
        n_faults += repaired.n_faults
        _warn(f"{repaired.fault}.")
    tables = [storage.narrow(0, f.address, f.rows * f.stride).view(-1, f.stride) for f in features]
    tbe_reference.look_up(
        tables, features, compiled_for, repaired.rows, repaired.offsets, weights, out, pooled
    )
    return out


class OutOfBounds(IndexError, RuntimeError):
    """An IndexError as in `nn.Embedding`, and a RuntimeError for code written against FBGEMM."""


def _refuse_capture(storage: Tensor) -> None:
    if storage.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "bounds_check_mode='fatal' waits for the GPU, which a CUDA graph cannot capture. "
            "Use 'warning', and read bounds_check_warning after a replay."
        )


@functools.cache
def _fault_flag(device: torch.device) -> Tensor:
    """Host memory that a kernel sets on bad input, so that the host learns of it with no wait."""
    with torch.inference_mode(False):
        return torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")


def _warn_if_raised(flag: Tensor) -> None:
    if flag.item():
        flag.zero_()
        _warn("An earlier look-up on this GPU had indices or offsets out of range.")


def _warn(fault: str) -> None:
    warnings.warn(
        f"TableBatchedEmbedding repaired its input. {fault} The module's bounds_check_warning "
        "counts the repairs, and bounds_check_mode='fatal' raises an error instead.",
        RuntimeWarning,
        stacklevel=2,
    )


unpack_rows = define(
    "unpack_rows",
    "(Tensor packed, str format, str layout, SymInt dim, ScalarType dtype) -> Tensor",
    _unpack_rows,
    _unpacked,
    tags=(),
)
look_up = define("look_up", f"({_LOOK_UP_ARGUMENTS}) -> Tensor", _look_up, _looked_up, tags=())
# An op of its own, because Inductor fails on one that may write to an argument and is given None.
look_up_and_warn = define(
    "look_up_and_warn",
    f"({_LOOK_UP_ARGUMENTS}, Tensor(a!) n_faults) -> Tensor",
    _look_up,
    _looked_up,
    tags=(),
)
look_up_or_raise = define(
    "look_up_or_raise",
    f"({_LOOK_UP_ARGUMENTS}) -> Tensor",
    functools.partial(_look_up, fatal=True),
    _looked_up,
    tags=[torch.Tag.cudagraph_unsafe],
)
