"""scaled_mm by rows with a sum too long for fast accumulation, where ours beats the vendor's."""

from typing import Any

import torch
from torch import Tensor

from fp8_compile import _torch, devices, ops
from fp8_compile.lowerings.block_matmul import _tiles_of, aligned

_TILE = 128, 256
# The terms that the tensor cores sum by themselves.
RUN = 1024
# A smaller matmul gains less than its launch costs the host.
_LEAST_MULTIPLIES = 2**37
_LEAST_BUSY = 0.9
_BAND = 16


def pays(m: Any, n: Any, k: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """For Inductor's sizes."""
    if not (devices.facts(device).wgmma and dtype.itemsize == 2 and _torch.known(n % 8 <= 0)):
        return False
    m, n, k = map(_torch.expected_size, (m, n, k))
    if m * n * k < _LEAST_MULTIPLIES:
        return False
    processors = devices.processor_count(device)
    waves = -(-_tiles(m, n) // processors)
    return m * n >= _LEAST_BUSY * waves * processors * _TILE[0] * _TILE[1]


def _tiles(m: int, n: int) -> int:
    return -(-m // _TILE[0]) * -(-n // _TILE[1])


def run(
    left: Tensor,
    left_scale: Tensor,
    right: Tensor,
    right_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    out = left.new_empty(left.size(0), right.size(0), dtype=dtype)
    if not (left.numel() and right.numel()):
        return out.zero_() if bias is None else out.copy_(bias)
    inputs = [
        None if x is None else aligned(x) for x in (left, left_scale, right, right_scale, bias)
    ]
    with torch.cuda.device_of(left):
        _launch(*inputs, out)
    return out


long_mm = ops.define(
    "long_mm",
    "(Tensor left, Tensor left_scale, Tensor right, Tensor right_scale, Tensor? bias,"
    " ScalarType dtype) -> Tensor",
    run,
    lambda left, _, right, *rest: left.new_empty(left.size(0), right.size(0), dtype=rest[2]),
)


def _launch(*tensors: Any) -> None:
    from fp8_compile.lowerings import hopper_row_kernels as kernels

    left, left_scale, right, right_scale, bias, out = tensors
    (m, n), (height, width), terms = out.shape, _TILE, kernels.TERMS.value
    kernels.fp8_hopper_row_mm[(min(_tiles(m, n), devices.processor_count(out.device)),)](
        *(_tiles_of(left, height, terms), left_scale, _tiles_of(right, width, terms), right_scale),
        *(bias, _tiles_of(out, height // 2, width // 2), m, n, left.size(1)),
        RUN=RUN // terms,
        STAGES=4,
        BAND=_BAND,
        num_warps=4,
    )
