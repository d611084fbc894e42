"""Triton kernels that requantize the cached weights that have changed, with no host sync.

A launch covers many weights. `table_ptr` has a row of FIELDS int64s for each: the addresses of the
weight and its state, its two strides and sizes, and the addresses of its FP8 data and scales.

A state is int32: SAMPLES of the weight's elements as they were, then a flag that the host sets to
force a refresh, the bits of the weight's amax, and the highest ticket so far.
"""

import triton
import triton.language as tl

from fp8_compile.lowerings.common.tile_kernels import (
    _load_tile,
    _magnitude_bits,
    _scale_and_inverse,
    _store_blocks,
    _store_data,
)


@triton.jit(do_not_specialize=["ticket"])
def fp8_check_weights(
    table_ptr: tl.tensor,
    stale_ptr: tl.tensor,
    ticket: tl.tensor,
    WEIGHT: tl.constexpr,
    FIELDS: tl.constexpr,
    SAMPLES: tl.constexpr,
    SAMPLE_STEP: tl.constexpr,
):
    """Set `stale` for each weight whose samples differ, and take its new ones."""
    entry = table_ptr + tl.program_id(0) * FIELDS
    weight_ptr = tl.load(entry).to(tl.pointer_type(WEIGHT))
    state_ptr = tl.load(entry + 1).to(tl.pointer_type(tl.int32))
    sample = tl.arange(0, SAMPLES)
    rows = sample * tl.load(entry + 4) // SAMPLES
    columns = sample * SAMPLE_STEP % tl.load(entry + 5).to(tl.int32)
    x = tl.load(weight_ptr + rows * tl.load(entry + 2) + columns * tl.load(entry + 3))
    bits = x.to(tl.float32).to(tl.int32, bitcast=True)
    highest = tl.load(state_ptr + SAMPLES + 2)
    differs = ((bits != tl.load(state_ptr + sample)) | (ticket > highest)).to(tl.int32)
    stale = tl.max(differs | tl.load(state_ptr + SAMPLES), 0)
    tl.store(stale_ptr + tl.program_id(0), stale)
    if stale != 0:
        tl.store(state_ptr + sample, bits)
        tl.store(state_ptr + SAMPLES + tl.arange(0, 2), 0)
        tl.store(state_ptr + SAMPLES + 2, tl.maximum(ticket, highest))


@triton.jit
def fp8_refresh_weights(
    table_ptr: tl.tensor,
    stale_ptr: tl.tensor,
    WEIGHT: tl.constexpr,
    READ_AS: tl.constexpr,
    FP8: tl.constexpr,
    FIELDS: tl.constexpr,
    SAMPLES: tl.constexpr,
    FP8_MAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    TRUNCATES: tl.constexpr,
    E4M3_BYTES: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALE: tl.constexpr,
    E8M0: tl.constexpr,
    UNIT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """STEP is "rowwise" or "blocks", or for one scale per weight "amax" and then "tensorwise".

    UNIT_STRIDE is the dimension with a stride of 1 where all else is a multiple of 16, or -1.
    """
    if tl.load(stale_ptr + tl.program_id(0)) != 0:
        entry = table_ptr + tl.program_id(0) * FIELDS
        weight_ptr = tl.load(entry).to(tl.pointer_type(WEIGHT))
        amax_ptr = tl.load(entry + 1).to(tl.pointer_type(tl.int32)) + SAMPLES + 1
        row_stride, column_stride = tl.load(entry + 2), tl.load(entry + 3)
        n_rows, n_columns = tl.load(entry + 4).to(tl.int32), tl.load(entry + 5).to(tl.int32)
        data_ptr = tl.multiple_of(tl.load(entry + 6).to(tl.pointer_type(FP8)), 16)
        scale_ptr = tl.load(entry + 7).to(tl.pointer_type(SCALE))
        if UNIT_STRIDE >= 0:
            # The same values, in a form from which Triton can tell that wide loads are safe.
            weight_ptr = tl.multiple_of(weight_ptr, 16)
            n_rows, n_columns = n_rows // 16 * 16, n_columns // 16 * 16
            row_stride = 1 if UNIT_STRIDE == 0 else row_stride // 16 * 16
            column_stride = 1 if UNIT_STRIDE == 1 else column_stride // 16 * 16

        for first_row in range(tl.program_id(1) * ROWS, n_rows, tl.num_programs(1) * ROWS):
            rows = first_row + tl.arange(0, ROWS)
            bits = tl.zeros((ROWS,), tl.int32)
            if STEP == "tensorwise":
                bits += tl.load(amax_ptr)
            else:
                for first in range(0, n_columns, COLUMNS):
                    columns = first + tl.arange(0, COLUMNS)
                    x = _load_tile(
                        weight_ptr, rows, columns, n_rows, n_columns, row_stride, column_stride
                    )
                    x = x.to(READ_AS).to(tl.float32)
                    if STEP == "blocks":
                        _store_blocks(
                            x, data_ptr, scale_ptr, rows, columns, n_rows, n_columns, first_row,
                            first, FP8_MAX, POWER_OF_TWO, TRUNCATES, BLOCK[0], BLOCK[1],
                            E8M0, False, False, E4M3_BYTES,
                        )  # fmt: skip
                    else:
                        bits = tl.maximum(bits, tl.max(_magnitude_bits(x), 1))
            if STEP == "amax":
                tl.atomic_max(amax_ptr, tl.max(bits, 0), sem="relaxed")
            elif STEP != "blocks":
                amax = bits.to(tl.float32, bitcast=True)
                scale, inverse = _scale_and_inverse(amax, FP8_MAX, POWER_OF_TWO)
                tl.store(scale_ptr + rows, scale, rows < n_rows)
                for first in range(0, n_columns, COLUMNS):
                    columns = first + tl.arange(0, COLUMNS)
                    x = _load_tile(
                        weight_ptr, rows, columns, n_rows, n_columns, row_stride, column_stride
                    )
                    _store_data(
                        x.to(READ_AS).to(tl.float32) * inverse[:, None], data_ptr, rows, columns,
                        n_rows, n_columns, TRUNCATES, False, E4M3_BYTES,
                    )  # fmt: skip


@triton.jit
def _nearest(x: tl.tensor, MOST: tl.constexpr):
    """The nearest integer from 0 to MOST, ties to even. A sum with 2^23 has it in its low bits."""
    return (tl.minimum(tl.maximum(x, 0.0), MOST) + 8388608.0).to(tl.int32, bitcast=True) & 0xFFF


@triton.jit
def _encode(x: tl.tensor, live: tl.tensor, CODEC: tl.constexpr):
    """`row_reference.encode`: each value's code, and each row's scale and bias as one integer."""
    amax_bits = tl.max(_magnitude_bits(x), 1, keep_dims=True)
    if CODEC.exponent_bits > 0:
        scale, inverse = _scale_and_inverse(amax_bits.to(tl.float32, bitcast=True), 448.0, False)
        size = tl.minimum(tl.abs(x * inverse), 448.0)
        exponent = tl.maximum((size.to(tl.int32, bitcast=True) >> 23) - 127, -6)
        steps = size * ((130 - exponent) << 23).to(tl.float32, bitcast=True)
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = (((exponent + 6) << 3) + _nearest(steps, 16.0)) | sign
        tail = scale.to(tl.int32, bitcast=True).to(tl.int64)
    else:
        TOP: tl.constexpr = (1 << CODEC.bits) - 1.0
        low = tl.min(tl.where(live, x, float("inf")), 1, keep_dims=True)
        high = tl.max(tl.where(live, x, float("-inf")), 1, keep_dims=True)
        # A minimum passes over a NaN, which must show in what the row decodes to.
        low = tl.where(amax_bits < 0x7F800000, low, float("nan"))
        top = tl.full(low.shape, TOP, tl.float32)
        if CODEC.bits == 8:
            codes = _nearest((x - low) * tl.div_rn(top, high - low + 1e-8), TOP)
            scale_bits = tl.div_rn(high - low, top).to(tl.uint32, bitcast=True)
            bias_bits = low.to(tl.uint32, bitcast=True)
        else:
            bias = low.to(tl.float16).to(tl.float32)
            scale = tl.div_rn(high - bias, top).to(tl.float16).to(tl.float32)
            scale = tl.where(scale == 0, 1.0, scale)
            codes = _nearest(
                (x - bias) * tl.div_rn(tl.full(low.shape, 1.0, tl.float32), scale), TOP
            )
            scale_bits = scale.to(tl.float16).to(tl.uint16, bitcast=True)
            bias_bits = bias.to(tl.float16).to(tl.uint16, bitcast=True)
        tail = scale_bits.to(tl.int64) | (bias_bits.to(tl.int64) << CODEC.scale_bits)
    return codes, tail


@triton.jit
def fp8_refresh_tables(
    table_ptr: tl.tensor,
    stale_ptr: tl.tensor,
    WEIGHT: tl.constexpr,
    FIELDS: tl.constexpr,
    CODEC: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE_AT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Pack each stale embedding table into fused rows."""
    if tl.load(stale_ptr + tl.program_id(0)) != 0:
        entry = table_ptr + tl.program_id(0) * FIELDS
        weight_ptr = tl.load(entry).to(tl.pointer_type(WEIGHT))
        row_stride, column_stride = tl.load(entry + 2), tl.load(entry + 3)
        n_rows = tl.load(entry + 4)
        packed_ptr = tl.load(entry + 6).to(tl.pointer_type(tl.uint8))
        PER_BYTE: tl.constexpr = 8 // CODEC.bits
        columns, at = tl.arange(0, COLUMNS), tl.arange(0, COLUMNS // PER_BYTE)[None, :]
        tail_at = tl.arange(0, WIDTH - SCALE_AT)[None, :]
        for first in range(tl.program_id(1) * ROWS, n_rows, tl.num_programs(1) * ROWS):
            rows = first + tl.arange(0, ROWS)
            x = _load_tile(weight_ptr, rows, columns, n_rows, DIM, row_stride, column_stride)
            codes, tail = _encode(x, (columns < DIM)[None, :], CODEC)
            codes = tl.reshape(codes, (ROWS, COLUMNS // PER_BYTE, PER_BYTE))
            merged = tl.sum(codes << (tl.arange(0, PER_BYTE) * CODEC.bits)[None, None, :], 2)
            row_ptr = packed_ptr + rows.to(tl.int64)[:, None] * WIDTH
            live = (rows < n_rows)[:, None]
            tl.store(row_ptr + at, merged.to(tl.uint8), live & (at < SCALE_AT))
            tl.store(row_ptr + SCALE_AT + tail_at, (tail >> (8 * tail_at)).to(tl.uint8), live)
