"""The Triton functions that the matmul kernels share: tile order, loads, dots and bias."""

import triton
import triton.language as tl


@triton.jit
def _in_bands(tile: tl.tensor, down: tl.tensor, across: tl.tensor, BAND: tl.constexpr):
    """A tile's row and column. Tiles go down BAND rows and then across, so neighbours share L2."""
    band, place = tile // (BAND * across) * BAND, tile % (BAND * across)
    height = tl.minimum(down - band, BAND)
    return (band + place % height).to(tl.int32), (place // height).to(tl.int32)


@triton.jit
def _reader(
    ptr: tl.tensor,
    n_lines: tl.tensor,
    width: tl.tensor,
    LINES: tl.constexpr,
    TERMS: tl.constexpr,
    TMA: tl.constexpr,
):
    if TMA:
        shape = [tl.cast(n_lines, tl.int32), tl.cast(width, tl.int32)]
        reader = tl.make_tensor_descriptor(ptr, shape, [width, 1], [LINES, TERMS])
    else:
        reader = ptr
    return reader


@triton.jit
def _read(
    reader: tl.tensor,
    line: tl.tensor,
    end: tl.tensor,
    term: tl.tensor,
    width: tl.tensor,
    LINES: tl.constexpr,
    TERMS: tl.constexpr,
    TMA: tl.constexpr,
):
    """A tile of lines. Those from `end` on may hold anything, and their results are not stored."""
    if TMA:
        tile = reader.load([tl.cast(line, tl.int32), tl.cast(term, tl.int32)])
    else:
        lines, terms = line + tl.arange(0, LINES)[:, None], term + tl.arange(0, TERMS)[None, :]
        mask = (lines < end) & (terms < width)
        tile = tl.load(reader + lines.to(tl.int64) * width + terms, mask, 0.0)
    return tile


@triton.jit
def _precise_dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor):
    """acc + a @ b, added outside the tensor cores, whose own running sum drops low bits.

    The limit keeps Triton from folding the addition back in. By itself it acts only on Hopper.
    """
    return acc + tl.dot(a, b, max_num_imprecise_acc=a.shape[1])


@triton.jit
def _mx_dot(a: tl.tensor, a_scale: tl.tensor, b: tl.tensor, b_scale: tl.tensor, acc: tl.tensor):
    """Both scales have a row for each line, and a column for each 32 terms."""
    A: tl.constexpr = "e5m2" if a.dtype == tl.float8e5 else "e4m3"
    B: tl.constexpr = "e5m2" if b.dtype == tl.float8e5 else "e4m3"
    return tl.dot_scaled(a, a_scale, A, b, b_scale, B, acc)


@triton.jit
def _scale_values(scale: tl.tensor, E8M0: tl.constexpr):
    if E8M0:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def _add_bias(acc: tl.tensor, bias_ptr: tl.tensor, lines: tl.tensor, mask: tl.tensor):
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + lines, mask, 0.0).to(tl.float32)
    return acc
