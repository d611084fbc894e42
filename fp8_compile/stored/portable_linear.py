"""An FP8 linear in torch's own ops, for a program that must run without this package."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.compat.modules import call_vendor_scaled_mm
from fp8_compile.config import devices
from fp8_compile.config.recipes import SHORT_K, Matmul, fast_k, for_inference
from fp8_compile.config.weight_format import Scheme
from fp8_compile.ops import linear_reference as reference


def portable_linear(
    quantized: tuple[Tensor, Tensor],
    data: Tensor,
    scale: Tensor,
    dtype: torch.dtype,
    rows: range,
    fast_accum: bool,
) -> Tensor:
    """`x @ weight[rows].T` as a matrix, from what `quantize_input` has made of `x`."""
    (left, left_scale), facts = quantized, devices.facts(data.device)
    # The rows that follow pad the ones that are wanted, where there are enough of them.
    taken = slice(rows.start, rows.start + reference.padded(len(rows)))
    right, right_scale = with_aligned_rows(data[taken], scale[taken] if scale.dim() == 2 else scale)
    right_scale = right_scale.T if right_scale.dim() == 2 else right_scale
    is_rowwise = [each.dim() == 2 for each in (left_scale, right_scale)]
    has_types = dtype == torch.bfloat16 and left.dtype == right.dtype == facts.e4m3
    has_rows = has_types and facts.native and facts.has_vendor_rows
    if not any(is_rowwise) or (all(is_rowwise) and has_rows):
        scales = left_scale, right_scale
        product = call_vendor_scaled_mm(
            left, right.T, *scales, out_dtype=dtype, use_fast_accum=fast_accum
        )
    else:
        # Row scales suit only some builds and types, so here they are applied afterwards.
        one = scale.new_ones(1)
        product = call_vendor_scaled_mm(
            left, right.T, one, one, out_dtype=torch.float32, use_fast_accum=fast_accum
        )
        product = (product * (left_scale * right_scale)).to(dtype)
    return product[:, : len(rows)].contiguous()


def quantize_input(x: Tensor, input_scale: Tensor | None, scheme: Scheme) -> tuple[Tensor, Tensor]:
    matmul = for_inference(scheme.recipe).output
    assert matmul is not None and matmul.left is not None
    x, operand, bound, amax = x.reshape(-1, x.size(-1)), matmul.left, scheme.input_bound, None
    if input_scale is not None:
        # A checkpoint's scale is for e4m3fn, whatever the device's own type.
        amax = input_scale * torch.finfo(torch.float8_e4m3fn).max
    if amax is not None or bound is not None:
        x = x.float()
        clipped = x.clamp(-amax, amax) if amax is not None else x.clamp(-(bound or 0), bound)
        # An infinity must not be clipped out of sight.
        x = clipped.where(x.isfinite(), math.nan)
    if amax is None:
        # As integers, the bits of NaN are the largest, so no element needs a test for it.
        bits = x.float().view(torch.int32) & reference.MAGNITUDE_MASK
        amax = bits.amax(1, keepdim=True).view(torch.float32)
        amax = amax if operand.granularity == "rowwise" else amax.amax(0)
    dtype = devices.facts(x.device).dtype(operand.dtype)
    scale = reference.scale_of(amax, dtype, operand.power_of_two and input_scale is None)
    x = reference.padded_floats(x)
    # Nothing exceeds the amax, so the cast need not saturate. Inductor's kernel would feel a clamp.
    return (x * scale.reciprocal()).to(dtype, memory_format=torch.contiguous_format), scale


def with_aligned_rows(data: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """A weight's parts with a multiple of 16 rows, which the vendor's matmul needs."""
    if not (missing := reference.padded(len(data)) - len(data)):
        return data, scale
    spare = 0, 0, 0, missing
    data = F.pad(data.view(torch.uint8), spare).view(data.dtype)
    return data, F.pad(scale, spare, value=1.0) if scale.dim() == 2 else scale


def may_sum_fast(data: Tensor, matmul: Matmul) -> bool:
    """Whether fast accumulation suits this weight, whatever the input. See `recipes.SHORT_K`."""
    if data.size(1) > fast_k(matmul, "output"):
        return False
    if matmul.fast_accum or data.size(1) <= SHORT_K:
        return True
    for piece in data.split(max(1, reference.PIECE_ELEMENTS // data.size(1))):
        values = piece.float()
        sizes = values.square().mean(1, keepdim=True).sqrt().clamp_min(1e-20)
        # A running sum strays far only where a row has many more terms of one sign.
        if any((x.cumsum(1).abs() > SHORT_K).any() for x in (values.sign(), values / sizes)):
            return False
    return True
