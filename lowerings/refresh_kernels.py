"""Triton kernels that requantize the cached weights that have changed, with no host sync.

A launch covers many weights. `table_ptr` has a row of FIELDS int64s for each: the addresses of the
weight and its state, its two strides and sizes, and the addresses of its FP8 data and scales.

A state is int32: SAMPLES of the weight's elements as they were, then a flag that the host sets to
force a refresh, then the bits of the weight's amax.
"""

import triton
import triton.language as tl

from fp8_compile.lowerings.quantize_kernels import _load_tile, _magnitude_bits, _scale_and_inverse


@triton.jit
def fp8_check_weights(
    table_ptr: tl.tensor,
    stale_ptr: tl.tensor,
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
    lines = sample * tl.load(entry + 4) // SAMPLES
    terms = sample * SAMPLE_STEP % tl.load(entry + 5).to(tl.int32)
    x = tl.load(weight_ptr + lines * tl.load(entry + 2) + terms * tl.load(entry + 3))
    bits = x.to(tl.float32).to(tl.int32, bitcast=True)
    differs = (bits != tl.load(state_ptr + sample)).to(tl.int32)
    stale = tl.max(differs | tl.load(state_ptr + SAMPLES), 0)
    tl.store(stale_ptr + tl.program_id(0), stale)
    if stale != 0:
        tl.store(state_ptr + sample, bits)
        tl.store(state_ptr + SAMPLES + tl.arange(0, 2), 0)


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
    STEP: tl.constexpr,
    UNIT_STRIDE: tl.constexpr,
    LINES: tl.constexpr,
    TERMS: tl.constexpr,
):
    """STEP is "rowwise", or for one scale per weight "amax" and then "tensorwise".

    UNIT_STRIDE is the dimension with a stride of 1 where all else is a multiple of 16, or -1.
    """
    if tl.load(stale_ptr + tl.program_id(0)) != 0:
        entry = table_ptr + tl.program_id(0) * FIELDS
        weight_ptr = tl.load(entry).to(tl.pointer_type(WEIGHT))
        amax_ptr = tl.load(entry + 1).to(tl.pointer_type(tl.int32)) + SAMPLES + 1
        line_stride, term_stride = tl.load(entry + 2), tl.load(entry + 3)
        n_lines, n_terms = tl.load(entry + 4).to(tl.int32), tl.load(entry + 5).to(tl.int32)
        data_ptr = tl.multiple_of(tl.load(entry + 6).to(tl.pointer_type(FP8)), 16)
        scale_ptr = tl.load(entry + 7).to(tl.pointer_type(tl.float32))
        if UNIT_STRIDE >= 0:
            # The same values, in a form from which Triton can tell that wide loads are safe.
            weight_ptr = tl.multiple_of(weight_ptr, 16)
            n_lines, n_terms = n_lines // 16 * 16, n_terms // 16 * 16
            line_stride = 1 if UNIT_STRIDE == 0 else line_stride // 16 * 16
            term_stride = 1 if UNIT_STRIDE == 1 else term_stride // 16 * 16
        padded = tl.cdiv(n_terms, 16) * 16

        for first_line in range(tl.program_id(1) * LINES, n_lines, tl.num_programs(1) * LINES):
            lines = first_line + tl.arange(0, LINES)
            bits = tl.zeros((LINES,), tl.int32)
            if STEP == "tensorwise":
                bits += tl.load(amax_ptr)
            else:
                for first in range(0, n_terms, TERMS):
                    terms = first + tl.arange(0, TERMS)
                    x = _load_tile(
                        weight_ptr, lines, terms, n_lines, n_terms, line_stride, term_stride
                    )
                    x = x.to(READ_AS).to(tl.float32)
                    bits = tl.maximum(bits, tl.max(_magnitude_bits(x), 1))
            if STEP == "amax":
                tl.atomic_max(amax_ptr, tl.max(bits, 0), sem="relaxed")
            else:
                amax = bits.to(tl.float32, bitcast=True)
                scale, inverse = _scale_and_inverse(amax, FP8_MAX, POWER_OF_TWO)
                tl.store(scale_ptr + lines, scale, lines < n_lines)
                for first in range(0, n_terms, TERMS):
                    terms = first + tl.arange(0, TERMS)
                    x = _load_tile(
                        weight_ptr, lines, terms, n_lines, n_terms, line_stride, term_stride
                    )
                    data = (x.to(READ_AS).to(tl.float32) * inverse[:, None]).to(FP8)
                    mask = (lines < n_lines)[:, None] & (terms < padded)[None, :]
                    offsets = lines.to(tl.int64)[:, None] * padded + terms[None, :]
                    tl.store(data_ptr + offsets, data, mask)
