"""Casts and sums of FP8. On a card whose Triton has no e4m3 type, its values are uint8.

Inductor copies these functions' source into the code that it generates, so they can name only
`tl` and each other.
"""

import triton
import triton.language as tl


@triton.jit
def _decode(w: tl.tensor, dtype: tl.constexpr, E4M3_BYTES: tl.constexpr = False):
    """Exact. By way of float16, the only type that the hardware converts FP8 to."""
    if E4M3_BYTES:
        # Moved into a float16's fields, the bits spell 1/256 of the value, a subnormal one too.
        bits = (w.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
        bits = tl.where((w & 0x7F) == 0x7F, 0x7E00, bits).to(tl.int16)
        w = bits.to(tl.float16, bitcast=True) * 256.0
    w = w.to(tl.float16)
    if dtype != tl.float16:
        w = w.to(tl.float32).to(dtype)
    return w


@triton.jit
def _to_fp8(
    x: tl.tensor, dtype: tl.constexpr, TRUNCATES: tl.constexpr, E4M3_BYTES: tl.constexpr = False
):
    """Of float32, to the nearest and ties to even."""
    if TRUNCATES:
        # The low bits leave a mark in one that float16 keeps, or they would be taken for a tie.
        whole = x.to(tl.int32, bitcast=True)
        x = (whole | (((whole & 0xFFFF) + 0xFFFF) & 0x10000)).to(tl.float32, bitcast=True)
    if E4M3_BYTES:
        bits = x.to(tl.int32, bitcast=True)
        size = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)
        exponent = tl.maximum(size >> 23, 121)
        # A sum with this power of two has its last bit where e4m3 does, and so rounds there.
        power = (exponent + 20) << 23
        total = size.to(tl.float32, bitcast=True) + power.to(tl.float32, bitcast=True)
        code = ((exponent - 121) << 3) + total.to(tl.int32, bitcast=True) - power
        x = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7F, code) | ((bits >> 24) & 0x80)
    return x.to(dtype)
