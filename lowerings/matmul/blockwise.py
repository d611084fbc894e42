"""scaled_mm with block scales. The kernel is chosen as the call runs, when all sizes are known."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.compat.modules import call_vendor_scaled_mm
from fp8_compile.config import devices
from fp8_compile.config.weight_format import Format
from fp8_compile.lowerings.common.launch import kernels
from fp8_compile.ops.library import define
from fp8_compile.ops.linear_reference import ALIGNMENT, BLOCK

_HALF_TYPES = (torch.bfloat16, torch.float16)
_BAND = 4


def run(
    left: Tensor,
    left_scale: Tensor,
    right: Tensor,
    right_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    format: str,
) -> Tensor:
    left, right, bias = aligned(left), aligned(right), None if bias is None else aligned(bias)
    facts, (m, k), n = devices.facts(left.device), left.shape, right.size(0)
    operands, parsed = (left, left_scale, right, right_scale, bias), Format.parse(format)
    if not (m and n and k):
        zeros = left.new_zeros(m, n, dtype=dtype)
        return zeros if bias is None else zeros + bias
    with torch.cuda.device_of(left):
        if dtype in _HALF_TYPES and (scales := _vendor_scales(operands, parsed, facts)):
            return call_vendor_scaled_mm(left, right.T, *scales, bias, out_dtype=dtype)
        out = left.new_empty(m, n, dtype=dtype)
        is_blockwise = parsed.block in ((1, BLOCK), (BLOCK, BLOCK)) and parsed.scale == "float32"
        fits_hopper = is_blockwise and hopper_can_store(facts, n, dtype)
        launch = _launch_on_hopper if fits_hopper else _launch_anywhere
        launch(operands, out, parsed, facts)
    return out


block_mm = define(
    "block_mm",
    "(Tensor left, Tensor left_scale, Tensor right, Tensor right_scale, Tensor? bias,"
    " ScalarType dtype, str format) -> Tensor",
    run,
    lambda left, right, dtype, **_: left.new_empty(left.size(0), right.size(0), dtype=dtype),
)


def hopper_can_store(facts: devices.Device, n_columns: Any, dtype: torch.dtype) -> bool:
    """The Hopper kernels need each row of their result to start on a multiple of 16 bytes."""
    return facts.wgmma and dtype in _HALF_TYPES and n_columns % 8 == 0


def aligned(x: Tensor) -> Tensor:
    is_ready = x.is_contiguous() and x.data_ptr() % 16 == 0
    return x if is_ready else x.clone(memory_format=torch.contiguous_format)


def _vendor_scales(
    operands: Sequence[Any], format: Format, facts: devices.Device
) -> tuple[Tensor, Tensor] | None:
    """The scales for torch._scaled_mm, or None where it is wrong or slower than our kernel."""
    left, left_scale, right, right_scale, _ = operands
    (m, k), n = left.shape, right.size(0)
    if not facts.has_vendor_blocks or n % ALIGNMENT or not left.dtype == right.dtype == facts.e4m3:
        return None
    if format.is_mxfp8:
        # torch counts scales in tiles of 128 rows by 4 columns, also where they are not swizzled.
        if facts.mx is None or k % 128 or (facts.mx == "plain" and (m % 128 or n % 128)):
            return None
        arrange = swizzled if facts.mx == "swizzled" else aligned
        first, second = (arrange(x).view(torch.float8_e8m0fnu) for x in (left_scale, right_scale))
        return first, second
    # cuBLAS reads four blocks' scales at a time. With any other count its result is wrong, and
    # torch does not check. With a scale for each row of `right`, it is slower than ours.
    if facts.wgmma and format.block == (BLOCK, BLOCK) and m % 4 == right_scale.size(1) % 4 == 0:
        return aligned(left_scale.T).T, aligned(right_scale).T
    return None


def swizzled(scale: Tensor) -> Tensor:
    """Rearrange scales into tiles of 128 x 4, in each of which rows 32 apart are neighbours."""
    rows, steps = scale.shape
    if rows % 128 or steps % 4:
        scale = F.pad(scale, (0, -steps % 4, 0, -rows % 128))
    tiles = scale.reshape(scale.size(0) // 128, 4, 32, scale.size(1) // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(-1)


def _launch_anywhere(
    operands: Sequence[Any], out: Tensor, format: Format, facts: devices.Device
) -> None:
    left, left_scale, _, right_scale, _ = operands
    (m, n), tile = out.shape, facts.block_matmul_tile
    assert format.block
    block, is_native = format.block, format.is_mxfp8 and facts.mx is not None
    kernels("matmul.blockwise_kernels").fp8_block_mm[(-(-m // tile.m) * -(-n // tile.n),)](
        *(*operands, out, m, n, left.size(1)),
        *left_scale.stride(),
        *right_scale.stride(),
        SCALE_ROWS=block[0],
        SCALE_COLUMNS=block[1],
        E8M0=format.scale == "e8m0",
        MX=is_native,
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        BLOCK_K=tile.k if is_native else block[1],
        BAND=2 * _BAND,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _launch_on_hopper(
    operands: Sequence[Any], out: Tensor, format: Format, facts: devices.Device
) -> None:
    left, left_scale, right, right_scale, bias = operands
    sm90 = kernels("matmul.blockwise_sm90_kernels")
    (m, n), per_row = out.shape, format.block_rows == 1
    height, width, depth, wave = (
        x.value for x in (2 * sm90.HALF, sm90.WIDTH, sm90.DEPTH, sm90.WAVE)
    )
    by_steps = left_scale.T if m % 4 == 0 else F.pad(left_scale.T, (0, -m % 4))
    tiles = -(-m // height) * -(-n // width)
    sm90.fp8_hopper_block_mm[(min(tiles, devices.processor_count(out.device)),)](
        tiles_of(left, height, depth),
        tiles_of(aligned(by_steps).view(-1), height),
        tiles_of(right, width, depth),
        tiles_of(aligned(right_scale.T).view(-1), width) if per_row else aligned(right_scale),
        bias,
        tiles_of(out, wave, width // 2),
        by_steps.size(1),
        n,
        left.size(1),
        PER_ROW=per_row,
        STAGES=4,
        BAND=_BAND // 2,
        num_warps=4,
    )


def tiles_of(x: Tensor, *shape: int) -> Any:
    """A descriptor with which a Gluon kernel copies tiles of this shape."""
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    swizzle = min(128, shape[-1] * x.element_size()) if x.dim() == 2 else 0
    layout = _shared_layout(swizzle, x.element_size(), x.dim())
    return TensorDescriptor.from_tensor(x, list(shape), layout)


@functools.cache
def _shared_layout(swizzle: int, size: int, rank: int) -> Any:
    from triton.experimental.gluon.language import NVMMASharedLayout

    return NVMMASharedLayout(swizzle, 8 * size, rank)
