"""Triton kernels for the bags of a compiled graph, built on the pooling in `tbe_kernels`."""

import triton
import triton.language as tl

from fp8_compile.lowerings.embedding.tbe_kernels import _known_multiple, _pool_bags


@triton.jit
def fp8_write_fields(fields_ptr: tl.tensor, marked: tl.tuple, EACH: tl.constexpr):
    """A program stores EACH of the arguments, since one would take 10 microseconds for all."""
    for part in tl.static_range(len(marked) // EACH):
        if tl.program_id(0) == part:
            for i in tl.static_range(part * EACH, (part + 1) * EACH):
                tl.store(fields_ptr + i, marked[i])


@triton.jit
def _field(fields_ptr: tl.tensor, INDEX: tl.constexpr):
    """Load a field, and remove the mark that `bags._on_device` gave it."""
    return tl.load(fields_ptr + INDEX) << 2 >> 3


@triton.jit
def fp8_embedding_bags(
    fields_ptr: tl.tensor,
    KINDS: tl.constexpr,
    FIELDS: tl.constexpr,
    OUT: tl.constexpr,
    CONVERTS_E4M3: tl.constexpr,
    DIM_MULTIPLE: tl.constexpr,
    BAGS: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    AHEAD: tl.constexpr,
    LONG: tl.constexpr,
):
    """A program pools COLUMNS of BAGS bags in one table. Bad input fails an assertion."""
    # In the order of `bags._fields`.
    fields = fields_ptr + tl.program_id(1) * FIELDS
    kind, address, n_rows = _field(fields, 0), _field(fields, 1), _field(fields, 2)
    stride = _field(fields, 3).to(tl.int32)
    dim = _known_multiple(_field(fields, 4), DIM_MULTIPLE)
    scale_address, padding = address + _field(fields, 5), _field(fields, 6)
    indices, offsets, weights = _field(fields, 7), _field(fields, 8), _field(fields, 9)
    n_indices, n_offsets = _field(fields, 10), _field(fields, 11)
    out_ptr = _field(fields, 12).to(tl.pointer_type(OUT))
    out_ptr = tl.multiple_of(out_ptr, DIM_MULTIPLE * OUT.primitive_bitwidth // 8)
    batch, width = _field(fields, 13), _known_multiple(_field(fields, 14), DIM_MULTIPLE)

    first_row, first_column = tl.program_id(0).to(tl.int64) * BAGS, tl.program_id(2) * COLUMNS
    bag = first_row + tl.arange(0, BAGS * LANES) // LANES
    for k in tl.static_range(len(KINDS)):
        if (kind == k) & (first_column < dim) & (first_row < batch):
            KIND: tl.constexpr = KINDS[k]
            VARIANT: tl.constexpr = KIND.variant
            BITS: tl.constexpr = VARIANT.codec.bits
            offsets_ptr = offsets.to(tl.pointer_type(KIND.offset))
            live = bag < batch
            start = tl.load(offsets_ptr + bag, live, 0).to(tl.int64)
            end = tl.load(offsets_ptr + bag + 1, live & (bag + 1 < n_offsets), 0).to(tl.int64)
            end = tl.where(live & (bag + 1 == n_offsets), n_indices, end)
            is_valid = (start >= 0) & (start <= end) & (end <= n_indices)
            is_valid &= (bag > 0) | (start == 0)
            # As in torch's kernel, the last bag runs to the end even where an offset follows it.
            end = tl.where(bag + 1 == batch, n_indices, end)
            tl.device_assert(is_valid, "embedding_bag: offsets must rise from 0 within the indices")
            table = address, scale_address, (dim * BITS + 7) // 8, stride, n_rows, padding, 0, 0
            faults = _pool_bags(
                start, tl.where(is_valid, end - start, 0).to(tl.int32), batch - first_row,
                first_column // (32 // BITS), dim, table, None,
                indices.to(tl.pointer_type(KIND.index)),
                None if KIND.weight is None else weights.to(tl.pointer_type(KIND.weight)),
                out_ptr + first_row * width, width, VARIANT, CONVERTS_E4M3,
                (COLUMNS * BITS - 1) // (32 * LANES) + 1, LANES, AHEAD, LONG,
            )  # fmt: skip
            tl.device_assert(faults == 0, "embedding_bag: an index is outside its table")
