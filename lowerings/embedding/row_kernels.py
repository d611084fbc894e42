"""Triton functions that load and decode packed rows. `row_reference` does the same in torch.

A row's codes start on a multiple of 4 bytes at best, so they are loaded as 32-bit words and taken
apart in registers. For such loads Triton has no reason to prefer a layout: given a tile of rows, it
spreads a warp over different rows and passes values through shared memory inside the loop. So
every load here has one axis, which Triton deals out to the threads in turn, and `_unroll` makes
it longer where a thread takes several rows or words. Unrolling with `static_range` would do the
same, but compile time grows with the cube of the number of loads.

CODEC is a `row_formats.Codec`. Addresses are 64-bit integers until
they are loaded from: that lets one launch reach tables in different allocations, and keeps ROCm
from narrowing offsets to 32 bits.
"""

import triton
import triton.language as tl


@triton.jit
def _in_registers(x: tl.tensor, COUNT: tl.constexpr):
    """`[len(x), COUNT]` copies of `x`. Unlike a broadcast, a join keeps each with its thread."""
    copies = x
    for level in tl.static_range(8):
        if 2**level < COUNT:
            copies = tl.join(copies, copies)
    return tl.reshape(copies, (x.shape[0], COUNT))


@triton.jit
def _unroll(x: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr = 0):
    """Concatenate `x`, `x + STEP`, `x + 2 * STEP` and so on, COUNT times."""
    if COUNT > 1:
        copies = _in_registers(x, COUNT)
        if STEP != 0:
            copies += tl.arange(0, COUNT)[None, :] * STEP
        x = tl.reshape(tl.trans(copies), (COUNT * x.shape[0],))
    return x


@triton.jit
def _load_word(address: tl.tensor, n_bytes: tl.tensor, ALIGNED: tl.constexpr):
    """The word at `address`, of which `n_bytes` belong to the row. Zero if none do."""
    if ALIGNED:
        word = tl.load(address.to(tl.pointer_type(tl.int32)), mask=n_bytes > 0, other=0)
    else:
        byte_ptr = _unroll(address, 4, 1).to(tl.pointer_type(tl.uint8))
        parts = tl.load(byte_ptr, mask=_unroll(n_bytes, 4, -1) > 0, other=0).to(tl.int32)
        word = tl.sum(tl.reshape(parts, (4, address.shape[0])) << 8 * tl.arange(0, 4)[:, None], 0)
    return word


@triton.jit
def _load_rows(
    codes_address: tl.tensor,
    scale_address: tl.tensor,
    live: tl.tensor,
    bytes_left: tl.tensor,
    CODEC: tl.constexpr,
    ALIGNED: tl.constexpr,
    WORDS: tl.constexpr,
    LANES: tl.constexpr,
):
    """Words of codes, and for each the two words that may hold its scale and bias.

    A thread takes WORDS words of a row, LANES apart, so that its neighbours take those between.
    """
    n_bytes = _unroll(tl.where(live, bytes_left, 0), WORDS, -4 * LANES)
    words = _load_word(_unroll(codes_address, WORDS, 4 * LANES), n_bytes, ALIGNED)
    first = tl.zeros(live.shape, tl.int32)
    second = first
    if CODEC.scale_bits > 0:
        first = _load_word(scale_address, tl.where(live, 4, 0), ALIGNED)
    if CODEC.scale_bits == 32 and CODEC.exponent_bits == 0:
        second = _load_word(scale_address + 4, tl.where(live, 4, 0), ALIGNED)
    return words, _unroll(first, WORDS), _unroll(second, WORDS)


@triton.jit
def _as_float(bits: tl.tensor):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _two_to(exponent: tl.tensor):
    return _as_float((exponent + 127) << 23)


@triton.jit
def _low_half_as_float(bits: tl.tensor):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _decode(loaded: tl.tuple, CODEC: tl.constexpr, CONVERTS_E4M3: tl.constexpr):
    """Decode the result of `_load_rows` to float32 `[words, codes in a word]`.

    A row that was not live gives zeros, unless its scale divides.
    """
    words = _in_registers(loaded[0], 32 // CODEC.bits)
    first, second = loaded[1][:, None], loaded[2][:, None]
    shift = tl.arange(0, 32 // CODEC.bits)[None, :] * CODEC.bits
    if CODEC.bits == 32:
        values = _as_float(words)
    elif CODEC.bits == 16:
        values = _low_half_as_float(words >> shift)
    elif CODEC.exponent_bits == 0:
        # Converting an integer is slow. Masked where they lie, a code's bits already spell the
        # subnormal float code * 2^(place - 149). Powers of two undo that, and round nothing.
        place = shift % 16
        tiny = _as_float((words >> (shift - place)) & (((1 << CODEC.bits) - 1) << place))
        if CODEC.scale_bits == 16:
            # A float16 leaves room in a float32 to take the powers once for the whole row.
            scale = _low_half_as_float(first) * _two_to(111 - place)
            values = tl.fma(tiny, scale, _low_half_as_float(first >> 16) * 2.0**-38) * 2.0**38
        else:
            codes = tiny * _two_to(126 - place) * 2.0**23
            values = tl.fma(codes, _as_float(first), _as_float(second))
    else:
        if CODEC.has_nan and CONVERTS_E4M3:
            values = (words >> shift).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float32)
        else:
            # With its fields moved to a float32's, a code is off by the two exponent biases alone.
            magnitude: tl.constexpr = 0x7F << (16 + CODEC.exponent_bits)
            bits = (words << (24 - shift)) >> (8 - CODEC.exponent_bits)
            rebias = _two_to(tl.full((), 127 - CODEC.exponent_bias, tl.int32))
            values = _as_float(bits & (magnitude - 0x80000000)) * rebias
            if CODEC.has_nan:
                values = tl.where((bits & magnitude) == magnitude, float("nan"), values)
        if CODEC.divides:
            values = tl.div_rn(values, tl.broadcast_to(_as_float(first), values.shape))
        elif CODEC.scale_bits > 0:
            values *= _as_float(first)
    return values


@triton.jit
def _store_rows(
    out_ptr: tl.tensor,
    rows: tl.tensor,
    word: tl.tensor,
    values: tl.tensor,
    live: tl.tensor,
    dim: tl.tensor,
    stride: tl.tensor,
):
    """Store decoded values or their sums. `rows` and `word` give each word's position."""
    PER_WORD: tl.constexpr = values.shape[1]
    columns = word[:, None] * PER_WORD + tl.arange(0, PER_WORD)[None, :]
    out_ptr += rows[:, None].to(tl.int64) * stride + columns
    tl.store(out_ptr, values, mask=live[:, None] & (columns < dim))


@triton.jit(do_not_specialize=["n_rows"])
def fp8_unpack_rows(
    packed_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_rows: tl.tensor,
    stride: tl.tensor,
    DIM: tl.constexpr,
    CODES_AT: tl.constexpr,
    SCALE_AT: tl.constexpr,
    CODEC: tl.constexpr,
    ALIGNED: tl.constexpr,
    CONVERTS_E4M3: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Decode a table. A program takes BLOCK words of codes, whichever rows they are in."""
    CODE_BYTES: tl.constexpr = (DIM * CODEC.bits + 7) // 8
    PER_ROW: tl.constexpr = (CODE_BYTES + 3) // 4
    first = tl.program_id(0).to(tl.int64) * BLOCK
    ahead = (first % PER_ROW).to(tl.int32) + tl.arange(0, BLOCK)
    rows, word = first // PER_ROW + ahead // PER_ROW, ahead % PER_ROW
    address, live = packed_ptr.to(tl.int64) + rows * stride, rows < n_rows
    loaded = _load_rows(
        address + CODES_AT + 4 * word, address + SCALE_AT, live, CODE_BYTES - 4 * word,
        CODEC, ALIGNED, 1, 1,
    )  # fmt: skip
    values = _decode(loaded, CODEC, CONVERTS_E4M3)
    _store_rows(out_ptr, rows, word, values, live, DIM, DIM)
