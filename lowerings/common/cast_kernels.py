"""Casts to and from FP8. With E4M3_BYTES, Triton lacks e4m3 on the card and holds it as uint8."""

import triton
import triton.language as tl


@triton.jit
def _decode(w: tl.tensor, dtype: tl.constexpr, E4M3_BYTES: tl.constexpr = False):
    """Convert FP8 to `dtype` exactly, through float16, which is all that the hardware offers."""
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
    """Round float32 to the nearest FP8 value, with ties to even."""
    if TRUNCATES:
        # Triton truncates to float16 first. Any low bit sets a bit that survives that, so that a
        # value just past a tie is not rounded as a tie.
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
