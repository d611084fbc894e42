"""Quantizes by rows, and may find the columns' amax, in one read. A program holds whole rows."""

import functools

import torch

from fp8_compile.compat import inductor
from fp8_compile.compat.inductor import TensorBox
from fp8_compile.config import devices
from fp8_compile.config.devices import Tile, next_power_of_two
from fp8_compile.lowerings.quantize.amax_buffer import columns_of_zeros
from fp8_compile.lowerings.quantize.source_builder import PLACE, Source, arithmetic, indented

_MOST_ROWS = 4
# The shared memory that a row's amax and scale need.
_OTHER_BYTES = 2048


def lower(source: Source) -> list[TensorBox]:
    (job,), (tile, sharing) = source.jobs, _plan(source)
    programs = sharing * devices.processor_count(source.device)
    results = [
        source.data(job),
        inductor.empty([source.n_rows, 1], torch.float32, source.device),
        *(columns_of_zeros([source.n_columns], source.device) if job.extent else ()),
    ]
    data, scale, *amaxes = map(source.result, results)
    pieces = _pieces(int(source.n_columns), tile.columns)
    before, loading, storing, after = [], [], [], []
    for at, width in pieces.items():
        # Only the last piece can overrun the row. A width of 1 tells `values` not to mask the
        # others.
        edge = tile._replace(columns=width if at == max(pieces) else 1)
        before += [
            *source.columns(f"{at} + tl.arange(0, {width})", f"_{at}"),
            f"columns_{at} = columns",
        ]
        x = f"v{job.value}"
        if job.factor >= 0:
            factor = f"_load_vector({source.vector(job.factor)}, columns[None, :], n_columns, 1)"
            before.append(f"factor_{at} = {factor}")
            x += f" * factor_{at}"
        loading += [
            f"columns = columns_{at}",
            *(f"v{index} = v{index}_{at}" for index in source.by_column),
            *source.values(edge),
            f"x_{at} = {x}",
            f"bits_{at} = _magnitude_bits(x_{at})",
        ]
        storing += [
            f"columns = columns_{at}",
            f"_store_data(x_{at} * inverse, {data}, {PLACE}, {source.facts.truncates}, False)",
        ]
        for amax in amaxes:
            before.append(f"most_{at} = tl.zeros(({width},), tl.int32)")
            loading.append(f"most_{at} = tl.maximum(most_{at}, tl.max(bits_{at}, 0))")
            after.append(f"_raise_amaxes({amax}, most_{at}, {at}, n_columns)")
    step = [
        f"rows = row + tl.arange(0, {tile.rows})",
        *loading,
        f"bits = {_joined(pieces, tile.rows)}",
        "amax = tl.max(bits, 1, keep_dims=True).to(tl.float32, bitcast=True)",
        f"scale, inverse = _scale_and_inverse(amax, {arithmetic(job)})",
        f"tl.store({scale} + rows[:, None], scale, mask=rows[:, None] < n_rows)",
        *storing,
    ]
    walk = f"tl.program_id(0) * {tile.rows}, n_rows, {programs * tile.rows}"
    lines = [*before, f"for row in tl.range({walk}, num_stages={tile.stages}):", *indented(step)]
    source.launch("fp8_quantize_rows", [*lines, *after], programs, tile.warps)
    return results


def _pieces(length: int, width: int) -> dict[int, int]:
    """Where each piece of a row starts, and its width, which must be a power of two.

    The last is narrower if it can be, since the steps also run on what is past the row's end.
    """
    rests = {at: next_power_of_two(length - at) for at in range(0, length, width)}
    return {at: min(width, max(width // 4, rest)) for at, rest in rests.items()}


def _joined(pieces: dict[int, int], rows: int) -> str:
    """Code for the pieces' elementwise maximum, so that threads reduce across a row only once."""
    *others, (last, width) = pieces.items()
    if not others:
        return f"bits_{last}"
    bits = functools.reduce("tl.maximum({}, {})".format, (f"bits_{at}" for at, _ in others))
    if pieces[0] > width:
        bits = f"tl.max(tl.reshape({bits}, {rows, width, pieces[0] // width}), 2)"
    return f"tl.maximum({bits}, bits_{last})"


def _plan(source: Source) -> tuple[Tile, int]:
    """Return the tile for one piece of a row, and how many programs share a processor."""
    facts, length = source.facts, int(source.n_columns)
    widest = tile = facts.rows_tile
    sharing = 1
    if length <= widest.columns:
        # A thread takes 16 columns. Two small programs hide each other's waits, and more would
        # queue up at the columns' atomics.
        width = next_power_of_two(length)
        rows = min(_MOST_ROWS, widest.columns // width)
        tile = Tile(rows, width, max(1, width // (16 * facts.warp_size)), widest.stages)
        sharing = 2 * widest.columns // (rows * width)
    # Rows that are loaded ahead wait in shared memory.
    each = tile.rows * -(-length // tile.columns) * tile.columns * source.loaded_bytes
    ahead = (facts.shared_memory // sharing - _OTHER_BYTES) // each
    return tile._replace(stages=min(tile.stages, 1 + ahead)), sharing
