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
    n_rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TMA: tl.constexpr,
):
    """Return what `_read` takes for a contiguous matrix: a TMA descriptor, or its pointer."""
    if TMA:
        shape = [tl.cast(n_rows, tl.int32), tl.cast(width, tl.int32)]
        reader = tl.make_tensor_descriptor(ptr, shape, [width, 1], [ROWS, COLUMNS])
    else:
        reader = ptr
    return reader


@triton.jit
def _read(
    reader: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TMA: tl.constexpr,
):
    """Load a tile. Rows from `end` on may hold anything, so their results must not be stored."""
    if TMA:
        tile = reader.load([tl.cast(row, tl.int32), tl.cast(column, tl.int32)])
    else:
        rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
        mask = (rows < end) & (columns < width)
        tile = tl.load(reader + rows.to(tl.int64) * width + columns, mask, 0.0)
    return tile


@triton.jit
def _precise_dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor):
    """acc + a @ b, added outside the tensor cores, whose own running sum drops low bits.

    `max_num_imprecise_acc` stops Triton from folding the addition into the dot. Without the
    explicit addition, that argument would take effect only on Hopper.
    """
    return acc + tl.dot(a, b, max_num_imprecise_acc=a.shape[1])


@triton.jit
def _mx_dot(a: tl.tensor, a_scale: tl.tensor, b: tl.tensor, b_scale: tl.tensor, acc: tl.tensor):
    """acc + a @ b in MXFP8. The scales are `[M, K / 32]` and `[N, K / 32]`."""
    A: tl.constexpr = "e5m2" if a.dtype == tl.float8e5 else "e4m3"
    B: tl.constexpr = "e5m2" if b.dtype == tl.float8e5 else "e4m3"
    return tl.dot_scaled(a, a_scale, A, b, b_scale, B, acc)


@triton.jit
def _scale_values(scale: tl.tensor, E8M0: tl.constexpr):
    if E8M0:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def _add_bias(acc: tl.tensor, bias_ptr: tl.tensor, rows: tl.tensor, mask: tl.tensor):
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + rows, mask, 0.0).to(tl.float32)
    return acc
