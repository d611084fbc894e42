"""Encoding and decoding of packed rows in plain torch. The kernels must decode to the same values.

The bytes equal FBGEMM's only if each float32 operation is rounded where FBGEMM rounds it, so the
order of operations here is part of the formats.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fp8_compile.config.row_formats import Codec, RowLayout
from fp8_compile.ops import linear_reference as reference

_FLOATS = {16: torch.float16, 32: torch.float32}

# Values worked on at a time: temporaries stay in the CPU's caches, and small beside a GPU's table.
CPU_CHUNK = 2**19
GPU_CHUNK = 2**25

# FBGEMM's guards against a division by zero.
_RANGE_EPSILON = 1e-8
_AMAX_EPSILON = 1e-20
# Its FP8 quantizer takes another path for a table with more rows, which guards twice.
_FEW_ROWS = 20


def chunks(n_rows: int, dim: int, device: torch.device) -> Iterator[slice]:
    step = max((CPU_CHUNK if device.type == "cpu" else GPU_CHUNK) // dim, 1)
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


def encode(x: Tensor, layout: RowLayout, table_rows: int) -> tuple[Tensor, Tensor]:
    """Some float32 rows of a table as bytes, and for each row whether the format can hold it."""
    codec = layout.codec
    if codec.is_integer:
        codes, scale = _encode_bytes(x) if codec.bits == 8 else _encode_sub_bytes(x, codec.bits)
    elif codec.has_nan:
        codes, scale = _encode_e4m3(x)
    elif codec.divides:
        codes, scale = _encode_with_divisor(x, codec, table_rows)
    else:
        codes = encode_finite_fp8(x, codec) if codec.bits == 8 else x.to(_FLOATS[codec.bits])
        scale = None

    packed = x.new_zeros(x.size(0), layout.width, dtype=torch.uint8)
    _write(packed, layout.codes_at, codes)
    fits = x.abs().amax(1).isfinite()
    if scale is not None:
        scale = scale.to(_FLOATS[codec.scale_bits])
        _write(packed, layout.scale_at, scale)
        fits &= scale.isfinite().all(1)
    return packed, fits


def decode(packed: Tensor, layout: RowLayout, dtype: torch.dtype) -> Tensor:
    """`[rows, width]` bytes as `[rows, dim]` values: computed in float32, then cast."""
    out = packed.new_empty(packed.size(0), layout.dim, dtype=dtype)
    for rows in chunks(packed.size(0), layout.dim, packed.device):
        out[rows] = _decode(packed[rows], layout)
    return out


def encode_finite_fp8(x: Tensor, codec: Codec) -> Tensor:
    """The nearest of FBGEMM's 8-bit floats, ties to even."""
    mantissa_bits, bias = 7 - codec.exponent_bits, codec.exponent_bias
    magnitude = x.abs().clamp_max(_largest(codec))
    exponent = ((magnitude.view(torch.int32) >> 23) - 127).clamp_min(1 - bias)
    per_step = ((127 + mantissa_bits - exponent) << 23).view(torch.float32)
    # A normal number's leading one, and a carry from rounding, add themselves to the exponent.
    codes = ((exponent + bias - 1) << mantissa_bits) + (magnitude * per_step).round().int()
    return codes.to(torch.uint8) | (x.signbit().to(torch.uint8) << 7)


def _largest(codec: Codec) -> float:
    """FBGEMM writes no code with the top exponent, though it reads them."""
    exponent = 2**codec.exponent_bits - 2 - codec.exponent_bias
    return 2.0**exponent * (2 - 2.0 ** (codec.exponent_bits - 7))


def _encode_bytes(x: Tensor) -> tuple[Tensor, Tensor]:
    low = x.amin(1, keepdim=True)
    span = x.amax(1, keepdim=True) - low
    top = _constant(255, span)
    codes = ((x - low) * (top / (span + _RANGE_EPSILON))).round_()
    return codes.to(torch.uint8), torch.cat([span / top, low], 1)


def _encode_sub_bytes(x: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    top, per_byte = 2**bits - 1, 8 // bits
    bias = x.amin(1, keepdim=True).half().float()
    scale = ((x.amax(1, keepdim=True) - bias) / _constant(top, bias)).half().float()
    scale = scale.masked_fill(scale == 0, 1)
    codes = ((x - bias) * scale.reciprocal()).round_().clamp_(0, top).to(torch.uint8)
    merged = codes[:, ::per_byte].clone()
    for place in range(1, per_byte):
        merged |= codes[:, place::per_byte] << place * bits
    return merged, torch.cat([scale, bias], 1)


def _encode_e4m3(x: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.float8_e4m3fn
    scale = reference.scale_of(x.abs().amax(1, keepdim=True), dtype, False)
    return reference.saturating_cast(x * scale.reciprocal(), dtype), scale


def _encode_with_divisor(x: Tensor, codec: Codec, table_rows: int) -> tuple[Tensor, Tensor]:
    amax = x.abs().amax(1, keepdim=True)
    if table_rows > _FEW_ROWS:
        amax = amax.clamp_min(_AMAX_EPSILON)
    scale = _constant(_largest(codec), amax) / (amax + _AMAX_EPSILON)
    return encode_finite_fp8(x * scale, codec), scale


def _constant(value: float, like: Tensor) -> Tensor:
    """With a Python number on either side, torch may divide through a reciprocal."""
    return torch.full_like(like, value)


def _decode(packed: Tensor, layout: RowLayout) -> Tensor:
    codec, dim = layout.codec, layout.dim
    if codec.bits > 8:
        return _read(packed, layout.codes_at, dim, codec.bits)

    codes = packed[:, layout.codes_at : layout.codes_at + (dim * codec.bits + 7) // 8]
    if codec.is_integer:
        if codec.bits < 8:
            places = [(codes >> shift) & (2**codec.bits - 1) for shift in range(0, 8, codec.bits)]
            codes = torch.stack(places, 2).flatten(1)[:, :dim]
        # The product is exact in this type, which makes the two steps one fused multiply-add.
        exact = torch.float64 if codec.scale_bits == 32 else torch.float32
        pair = _read(packed, layout.scale_at, 2, codec.scale_bits).to(exact)
        return codes.to(exact).mul_(pair[:, :1]).add_(pair[:, 1:]).float()

    values = _fp8_values(codec, packed.device).index_select(0, codes.int().flatten())
    values = values.view(codes.shape)
    if not codec.scale_bits:
        return values
    scale = _read(packed, layout.scale_at, 1, codec.scale_bits)
    return values / scale if codec.divides else values * scale


def _fp8_values(codec: Codec, device: torch.device) -> Tensor:
    """The value of each of the 256 codes."""
    steps = 2 ** (7 - codec.exponent_bits)
    values = [
        (step / steps + (exponent > 0)) * 2.0 ** (max(exponent, 1) - codec.exponent_bias)
        for exponent in range(2**codec.exponent_bits)
        for step in range(steps)
    ]
    if codec.has_nan:
        values[-1] = torch.nan
    positive = torch.tensor(values, dtype=torch.float32, device=device)
    return torch.cat([positive, -positive])


def _read(packed: Tensor, at: int, count: int, bits: int) -> Tensor:
    """`count` floats from each row. They are copied first, since they may be unaligned."""
    floats = packed.new_empty(packed.size(0), count, dtype=_FLOATS[bits])
    floats.view(torch.uint8).copy_(packed[:, at : at + count * bits // 8])
    return floats


def _write(packed: Tensor, at: int, values: Tensor) -> None:
    raw = values.reshape(-1).contiguous().view(torch.uint8).view(packed.size(0), -1)
    packed[:, at : at + raw.size(1)] = raw
