"""Triton kernels that look up and pool packed rows. `tbe_reference` does the same in torch.

VARIANT is a `tbe_descriptors.Variant`. `row_kernels` explains why every load has a single axis.
"""

import triton
import triton.language as tl

from fp8_compile.lowerings.embedding.row_kernels import (
    _as_float,
    _decode,
    _load_rows,
    _store_rows,
    _unroll,
)


@triton.jit
def _count_faults(n_faults_ptr: tl.tensor, flag_ptr: tl.tensor, counts: tl.tensor):
    """Record bad input. The stores are masked, so good input costs no traffic or reduction."""
    nowhere = tl.zeros(counts.shape, tl.int32)
    if n_faults_ptr is not None:
        tl.atomic_add(n_faults_ptr + nowhere, counts.to(tl.int64), mask=counts > 0, sem="relaxed")
    if flag_ptr is not None:
        tl.store(flag_ptr + nowhere, 1, mask=counts > 0)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor):
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=["n_offsets", "n_indices"])
def fp8_repair_offsets(
    offsets_ptr: tl.tensor,
    repaired_ptr: tl.tensor,
    n_faults_ptr: tl.tensor,
    flag_ptr: tl.tensor,
    n_offsets: tl.tensor,
    n_indices: tl.tensor,
    span: tl.tensor,
    BLOCK: tl.constexpr,
):
    """Clamp the offsets, and take their running maximum within each span.

    Carrying the maximum from span to span would take another launch, so `_offsets` does that.
    """
    start = tl.program_id(0).to(tl.int64) * span
    highest = tl.zeros((), tl.int64)
    faults = tl.zeros((), tl.int32)
    for block in range(start, tl.minimum(start + span, n_offsets), BLOCK):
        at = block + tl.arange(0, BLOCK)
        live, is_last = at < n_offsets, at == n_offsets - 1
        given = tl.load(offsets_ptr + at, mask=live, other=0)
        before = tl.load(offsets_ptr + at - 1, mask=live & (at > 0), other=0)
        clamped = tl.where(is_last, n_indices, tl.minimum(tl.maximum(given, 0), n_indices))
        n_bad = tl.sum((live & ((given != clamped) | (given < before))).to(tl.int32))
        if n_bad > 0:
            clamped = tl.associative_scan(clamped, 0, _larger)
        tl.store(repaired_ptr + at, tl.maximum(clamped, highest), mask=live)
        highest = tl.maximum(highest, tl.max(clamped))
        faults += n_bad
    _count_faults(n_faults_ptr, flag_ptr, faults)


@triton.jit
def _offsets(
    offsets_ptr: tl.tensor,
    first: tl.tensor,
    at: tl.tensor,
    n_indices: tl.tensor,
    span: tl.tensor,
    SPANS: tl.constexpr,
):
    """`offsets[at]` within the indices, where `at` is at most a span past the scalar `first`.

    With SPANS, no lower than the end of any earlier span. `span` is a power of two.
    """
    offsets = tl.load(offsets_ptr + at)
    if SPANS > 0:
        ends = (tl.arange(0, SPANS) + 1).to(tl.int64) * span - 1
        carried = tl.max(tl.load(offsets_ptr + ends, mask=ends < first, other=0))
        last_end = (at & -span) - 1
        nearest = tl.load(offsets_ptr + last_end, mask=last_end >= first, other=0)
        offsets = tl.maximum(offsets, tl.maximum(carried, nearest))
    return tl.minimum(tl.maximum(offsets, 0), n_indices).to(offsets.dtype)


@triton.jit
def _within(ids: tl.tensor, limit: tl.tensor):
    """Replace ids outside [-1, limit) by 0, or by -1 for an empty table, and flag them."""
    last = limit - 1
    if ids.dtype == tl.int32:
        last = tl.minimum(last, 0x7FFFFFFF).to(tl.int32)
    bad = (ids < -1) | (ids > last)
    return tl.where(bad, tl.minimum(last, 0), ids), bad.to(tl.int32)


@triton.jit
def _fetch_rows(
    ids: tl.tensor,
    word: tl.tensor,
    table: tl.tuple,
    remappings_ptr: tl.tensor,
    VARIANT: tl.constexpr,
    WORDS: tl.constexpr,
    LANES: tl.constexpr,
):
    """Return the rows for `ids` from `_load_rows`, a mask of those read, and the faults."""
    CODEC: tl.constexpr = VARIANT.codec
    codes_address, scale_address, code_bytes, stride, n_rows, padding, remapping_at, n_ids = table
    faults = tl.zeros(ids.shape, tl.int32)
    if remappings_ptr is not None:
        is_mapped = n_ids > 0
        ids, faults = _within(ids, tl.where(is_mapped, n_ids, n_rows))
        mapped = tl.load(remappings_ptr + remapping_at + ids, mask=is_mapped & (ids >= 0), other=-1)
        ids = tl.where(is_mapped, mapped, ids)
    rows, bad = _within(ids, n_rows)
    live = rows >= 0
    if VARIANT.skips_padding:
        live &= rows != padding
    at = rows.to(tl.int64) * stride
    loaded = _load_rows(
        codes_address + at + 4 * word, scale_address + at, live, code_bytes - 4 * word,
        CODEC, VARIANT.aligned, WORDS, LANES,
    )  # fmt: skip
    return loaded, live, faults + bad


@triton.jit
def _load_ids(indices_ptr: tl.tensor, mask: tl.tensor, VARIANT: tl.constexpr):
    """Load indices, with -1 where there is nothing to read."""
    ids = tl.load(indices_ptr, mask=mask, other=-1)
    if VARIANT.as_torch:
        ids = tl.where(mask & (ids == -1), -2, ids)
    return ids


@triton.jit
def _select(x: tl.tensor, INDEX: tl.constexpr):
    """`x[:, INDEX]` of a 4-D float32 tile. As a sum of integers, it compiles to nothing."""
    chosen = tl.arange(0, x.shape[1])[None, :, None, None] == INDEX
    return _as_float(tl.sum(tl.where(chosen, x.to(tl.int32, bitcast=True), 0), 1))


@triton.jit
def _pool_runs(
    start: tl.tensor,
    length: tl.tensor,
    word: tl.tensor,
    table: tl.tuple,
    remappings_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    VARIANT: tl.constexpr,
    CONVERTS_E4M3: tl.constexpr,
    WORDS: tl.constexpr,
    LANES: tl.constexpr,
    AHEAD: tl.constexpr,
):
    """Pool runs of indices side by side, each in order. Also counts rows read, and faults.

    A step loads AHEAD rows of each run at once, and the next step's indices, so that waits overlap.
    """
    CODEC: tl.constexpr = VARIANT.codec
    THREADS: tl.constexpr = start.shape[0]
    PER_WORD: tl.constexpr = 32 // CODEC.bits
    NOTHING: tl.constexpr = float("-inf") if VARIANT.max else 0.0
    pooled = tl.full((WORDS, THREADS, PER_WORD), NOTHING, tl.float32)
    n_read = tl.zeros((THREADS,), tl.int32)
    faults = tl.zeros((THREADS,), tl.int32)
    at, left = _unroll(start.to(tl.int64), AHEAD, 1), _unroll(length, AHEAD, -1)
    ids = _load_ids(indices_ptr + at, left > 0, VARIANT)
    for step in range(0, tl.max(length), AHEAD):
        loaded, live, bad = _fetch_rows(
            ids, _unroll(word, AHEAD), table, remappings_ptr, VARIANT, WORDS, LANES
        )
        ids = _load_ids(indices_ptr + step + AHEAD + at, left > step + AHEAD, VARIANT)
        values = _decode(loaded, CODEC, CONVERTS_E4M3)
        if VARIANT.max:
            values = tl.where(_unroll(live, WORDS)[:, None], values, NOTHING)
        elif weights_ptr is not None:
            weights = tl.load(weights_ptr + step + at, mask=live, other=0.0)
            values *= _unroll(weights, WORDS)[:, None]
        values = tl.reshape(values, (WORDS, AHEAD, THREADS, PER_WORD))
        for i in tl.static_range(AHEAD):
            if VARIANT.max:
                pooled = tl.maximum(pooled, _select(values, i))
            else:
                pooled += _select(values, i)
        n_read += tl.sum(tl.reshape(live.to(tl.int32), (AHEAD, THREADS)), 0)
        faults += tl.sum(tl.reshape(bad, (AHEAD, THREADS)), 0)
    return tl.reshape(pooled, (WORDS * THREADS, PER_WORD)), n_read, faults


@triton.jit
def _finish(pooled: tl.tensor, count: tl.tensor, VARIANT: tl.constexpr):
    if VARIANT.max:
        pooled = tl.where(count > 0, pooled, 0.0)
    elif VARIANT.mean:
        divisor = tl.maximum(count, 1).to(tl.float32)
        pooled *= tl.div_rn(tl.full(divisor.shape, 1.0, tl.float32), divisor)
    return pooled


@triton.jit
def _pool_bags(
    start: tl.tensor,
    length: tl.tensor,
    n_bags: tl.tensor,
    first_word: tl.tensor,
    dim: tl.tensor,
    table: tl.tuple,
    remappings_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_stride: tl.tensor,
    VARIANT: tl.constexpr,
    CONVERTS_E4M3: tl.constexpr,
    WORDS: tl.constexpr,
    LANES: tl.constexpr,
    AHEAD: tl.constexpr,
    LONG: tl.constexpr,
):
    """Pool and store a program's bags: the short ones side by side, then each long one in pieces.

    A long bag is split by its length alone, among one program's threads. So there are no float
    atomics, and its sum is the same in any batch and any run.
    """
    BAGS: tl.constexpr = start.shape[0] // LANES
    thread = tl.arange(0, BAGS * LANES)
    slot, is_long = thread // LANES, length > LONG
    word = first_word + thread % LANES
    faults = tl.zeros(thread.shape, tl.int32)
    # The round before the first long bag is for the short ones.
    bag = tl.full((), -1, tl.int32)
    while bag < BAGS:
        run_start, run_length = start, tl.where(is_long, 0, length)
        if bag >= 0:
            bag_length = tl.max(tl.where(slot == bag, length, 0))
            piece = (bag_length - 1) // BAGS + 1
            skipped = tl.minimum(slot * piece, bag_length)
            run_start = tl.max(tl.where(slot == bag, start, 0)) + skipped
            run_length = tl.minimum(piece, bag_length - skipped)
        runs, n_read, run_faults = _pool_runs(
            run_start, run_length, word, table, remappings_ptr, indices_ptr, weights_ptr,
            VARIANT, CONVERTS_E4M3, WORDS, LANES, AHEAD,
        )  # fmt: skip
        count = n_read if VARIANT.max or VARIANT.skips_padding else run_length
        if bag < 0:
            _store_rows(
                out_ptr, _unroll(slot, WORDS), _unroll(word, WORDS, LANES),
                _finish(runs, _unroll(count, WORDS)[:, None], VARIANT),
                _unroll((slot < n_bags) & ~is_long, WORDS), dim, out_stride,
            )  # fmt: skip
        else:
            by_slot = tl.reshape(runs, (WORDS, BAGS, LANES, runs.shape[1]))
            whole = tl.max(by_slot, 1) if VARIANT.max else tl.sum(by_slot, 1)
            whole = tl.reshape(whole, (WORDS * LANES, runs.shape[1]))
            _store_rows(
                out_ptr, bag + tl.zeros((1,), tl.int32), first_word + tl.arange(0, WORDS * LANES),
                _finish(whole, tl.sum(tl.where(word == first_word, count, 0)), VARIANT),
                tl.full((1,), 1, tl.int1), dim, out_stride,
            )  # fmt: skip
        faults += run_faults
        bag = tl.min(tl.where(is_long & (slot > bag), slot, BAGS))
    return faults


@triton.jit
def _copy_rows(
    start: tl.tensor,
    end: tl.tensor,
    cover: tl.tuple,
    word: tl.tensor,
    dim: tl.tensor,
    table: tl.tuple,
    remappings_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    out_ptr: tl.tensor,
    VARIANT: tl.constexpr,
    CONVERTS_E4M3: tl.constexpr,
    WORDS: tl.constexpr,
    LANES: tl.constexpr,
):
    """Write a row for each position in the range `cover`: zeros, outside [start, end)."""
    CODEC: tl.constexpr = VARIANT.codec
    first, last, step = cover
    faults = tl.zeros(word.shape, tl.int32)
    for block in range(first, last, step):
        at = block + tl.arange(0, word.shape[0]).to(tl.int64) // LANES
        ids = tl.load(indices_ptr + at, mask=(at >= start) & (at < end), other=-1)
        loaded, _, bad = _fetch_rows(ids, word, table, remappings_ptr, VARIANT, WORDS, LANES)
        rows, values = _unroll(at, WORDS), _decode(loaded, CODEC, CONVERTS_E4M3)
        _store_rows(out_ptr, rows, _unroll(word, WORDS, LANES), values, rows < last, dim, dim)
        faults += bad
    return faults


@triton.jit
def _known_multiple(x: tl.tensor, MULTIPLE: tl.constexpr):
    """`x` unchanged, in a form that lets the compiler widen the stores that depend on it."""
    return tl.cast(x, tl.int32) // MULTIPLE * MULTIPLE


@triton.jit(do_not_specialize=["n_indices", "batch", "per_feature"])
def fp8_look_up(
    storage_ptr: tl.tensor,
    descriptors_ptr: tl.tensor,
    remappings_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_faults_ptr: tl.tensor,
    flag_ptr: tl.tensor,
    n_indices: tl.tensor,
    batch: tl.tensor,
    per_feature: tl.tensor,
    span: tl.tensor,
    out_stride: tl.tensor,
    VARIANTS: tl.constexpr,
    FIELDS: tl.constexpr,
    POOLED: tl.constexpr,
    SPANS: tl.constexpr,
    CONVERTS_E4M3: tl.constexpr,
    DIM_MULTIPLE: tl.constexpr,
    BAGS: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    AHEAD: tl.constexpr,
    LONG: tl.constexpr,
):
    """All features of a look-up. Each has `per_feature` programs for every COLUMNS of its rows."""
    feature, part = tl.program_id(0) // per_feature, tl.program_id(0) % per_feature
    # In the order of `tbe_descriptors.Descriptor`.
    fields = descriptors_ptr + feature * FIELDS
    variant = tl.load(fields)
    address = storage_ptr.to(tl.int64) + tl.load(fields + 1)
    n_rows = tl.load(fields + 2)
    stride = tl.load(fields + 3).to(tl.int32)
    dim = _known_multiple(tl.load(fields + 4), DIM_MULTIPLE)
    codes_address, scale_address = address + tl.load(fields + 5), address + tl.load(fields + 6)
    out_column = _known_multiple(tl.load(fields + 7), DIM_MULTIPLE)
    remapping_at, n_ids = tl.load(fields + 8), tl.load(fields + 9)

    thread = tl.arange(0, BAGS * LANES)
    first_bag, first_row = feature.to(tl.int64) * batch, part.to(tl.int64) * BAGS
    if POOLED:
        # Threads past the batch get an empty bag.
        first, sample = first_bag + first_row, first_row + thread // LANES
        at = first_bag + tl.minimum(sample, batch)
        start = _offsets(offsets_ptr, first, at, n_indices, span, SPANS)
        end = _offsets(offsets_ptr, first, at + (sample < batch), n_indices, span, 0)
        length = tl.maximum(end - start, 0)
    else:
        start = _offsets(offsets_ptr, first_bag, first_bag, n_indices, span, SPANS)
        end = _offsets(offsets_ptr, first_bag + batch, first_bag + batch, n_indices, span, SPANS)
        # The outer features also write the rows of indices that are in no bag.
        is_last = tl.program_id(0) >= tl.num_programs(0) - per_feature
        cover = (
            tl.where(feature == 0, 0, start) + first_row,
            tl.where(is_last, n_indices, end).to(tl.int64),
            per_feature.to(tl.int64) * BAGS,
        )

    first_column = tl.program_id(1) * COLUMNS
    for v in tl.static_range(len(VARIANTS)):
        if (variant == v) & (first_column < dim):
            VARIANT: tl.constexpr = VARIANTS[v]
            BITS: tl.constexpr = VARIANT.codec.bits
            WORDS: tl.constexpr = (COLUMNS * BITS - 1) // (32 * LANES) + 1
            first_word = first_column // (32 // BITS)
            word = first_word + thread % LANES
            table = (
                codes_address, scale_address, (dim * BITS + 7) // 8, stride, n_rows, -1,
                remapping_at, n_ids,
            )  # fmt: skip
            if POOLED:
                width = _known_multiple(out_stride, DIM_MULTIPLE)
                faults = _pool_bags(
                    start, length, batch - first_row, first_word, dim, table, remappings_ptr,
                    indices_ptr, weights_ptr, out_ptr + first_row * width + out_column, width,
                    VARIANT, CONVERTS_E4M3, WORDS, LANES, AHEAD, LONG,
                )  # fmt: skip
            else:
                faults = _copy_rows(
                    start, end, cover, word, dim, table, remappings_ptr, indices_ptr, out_ptr,
                    VARIANT, CONVERTS_E4M3, WORDS, LANES,
                )  # fmt: skip
            # Of all the threads that saw an index, the one with its row's first word reports it.
            _count_faults(n_faults_ptr, flag_ptr, tl.where(word == 0, faults, 0))
