"""Triton kernels that quantize a linear's contiguous input, where no graph has produced it."""

import triton
import triton.language as tl

from fp8_compile.lowerings.common.tile_kernels import (
    _corner,
    _load_tile,
    _magnitude_bits,
    _scale_and_inverse,
    _store_blocks,
    _store_data,
)


@triton.jit
def fp8_quantize_tokens(
    x_ptr: tl.tensor,
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    FP8_MAX: tl.constexpr,
    TRUNCATES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program reads one row twice, the second time from the cache."""
    rows, bits = tl.program_id(0) + tl.arange(0, 1), tl.zeros((1, COLUMNS), tl.int32)
    for first in range(0, n_columns, COLUMNS):
        x = _load_tile(x_ptr, rows, first + tl.arange(0, COLUMNS), n_rows, n_columns, n_columns, 1)
        bits = tl.maximum(bits, _magnitude_bits(x))
    scale, inverse = _scale_and_inverse(tl.max(bits).to(tl.float32, bitcast=True), FP8_MAX, False)
    tl.store(scale_ptr + tl.program_id(0), scale)
    for first in range(0, n_columns, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        x = _load_tile(x_ptr, rows, columns, n_rows, n_columns, n_columns, 1)
        _store_data(x * inverse, data_ptr, rows, columns, n_rows, n_columns, TRUNCATES, False)


@triton.jit
def fp8_quantize_runs(
    x_ptr: tl.tensor,
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    FP8_MAX: tl.constexpr,
    TRUNCATES: tl.constexpr,
    E8M0: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
):
    """Each run of so many columns in a row has a scale."""
    row, column = _corner(tl.program_id(0), n_columns, ROWS, RUN)
    rows, columns = row + tl.arange(0, ROWS), column + tl.arange(0, RUN)
    _store_blocks(
        _load_tile(x_ptr, rows, columns, n_rows, n_columns, n_columns, 1),
        data_ptr, scale_ptr, rows, columns, n_rows, n_columns, row, column,
        FP8_MAX, False, TRUNCATES, 1, RUN, E8M0, False, False,
    )  # fmt: skip
