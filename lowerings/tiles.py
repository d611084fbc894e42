"""The lowering of `fused`: a Triton kernel, written from `quantize_kernels`' parts."""

from collections.abc import Sequence

import torch

from fp8_compile import _torch, reference
from fp8_compile._torch import TensorBox
from fp8_compile.devices import Tile
from fp8_compile.fused import Job, Program
from fp8_compile.lowerings import pointwise, whole_rows
from fp8_compile.lowerings.pointwise import is_rowwise
from fp8_compile.lowerings.tile_source import PLACE, Source, arithmetic, indented
from fp8_compile.lowerings.zeros import columns_of_zeros

aten = torch.ops.aten


def lower(inputs: Sequence[TensorBox], amaxes: Sequence[TensorBox], text: str) -> list[TensorBox]:
    source = Source(inputs, Program.parse(text))
    if source.jobs[0].op == "amax":
        return _amaxes(source)
    if source.jobs[0].op == "quantize_rows":
        return whole_rows.lower(source)
    return _casts(source, amaxes)


def _amaxes(source: Source) -> list[TensorBox]:
    tile = source.facts.amax_tiles[source.is_heavy or bool(source.steps)]
    sizes = {"rows": source.n_rows, "columns": source.n_columns, "tensor": 1}
    results = columns_of_zeros([sizes[x.extent] for x in source.jobs if x.extent], source.device)
    sums: list[tuple[TensorBox, torch.dtype]] = []
    before, calls, after = [], [], []
    shape = tile.rows, tile.columns
    for index, job in enumerate(source.jobs):
        so_far, bits = f"so_far{index}", f"_magnitude_bits(v{job.value})"
        if job.op == "sum":
            # Each row of programs has sums of its own, since atomics would add them in any order.
            parts = _torch.empty(
                [source.down(tile), source.n_columns], torch.float32, source.device
            )
            sums.append((parts, getattr(torch, job.dtype)))
            part = f"top // {tile.rows * tile.steps}"
            before.append(f"{so_far} = tl.zeros({shape}, tl.float32)")
            calls.append(f"{so_far} += v{job.value}")
            after.append(
                f"_store_sums({so_far}, {source.result(parts)}, columns, n_columns, {part})"
            )
            continue
        amax = source.result(results[index])
        if job.extent == "rows":
            calls.append(f"_raise_lines({amax}, tl.max({bits}, 1), row, n_rows)")
            continue
        before.append(f"{so_far} = tl.zeros({shape}, tl.int32)")
        calls.append(f"{so_far} = tl.maximum({so_far}, {bits})")
        if job.extent == "columns":
            after.append(f"_raise_lines({amax}, tl.max({so_far}, 0), column, n_columns)")
        else:
            after.append(f"_raise_amax({amax}, tl.max({so_far}), None)")
            results[index] = _torch.lowerings[aten.view](results[index], [1])
    # Last tile first: the producer's last writes are still in L2, and what this kernel reads last
    # is what the cast reads first.
    corner = _corner("tl.num_programs(0) - 1 - tl.program_id(0)", tile)
    lines = [corner, *_walk(source, tile, calls, before), *after]
    source.launch("fp8_amax", lines, source.count(tile), tile.warps)
    return [*results, *(pointwise.column_sums(*pair) for pair in sums)]


def _casts(source: Source, amaxes: Sequence[TensorBox]) -> list[TensorBox]:
    facts, jobs, is_heavy = source.facts, source.jobs, source.is_heavy
    shapes = [job.block[:: -1 if job.transpose else 1] or (1, 1) for job in jobs]
    least = [max(sides) for sides in zip(*shapes, strict=True)]
    strip, is_split = facts.block_strips[is_heavy], False
    if max(least) == 1:
        tile = facts.cast_tiles[is_heavy]
    elif min(least) == 1:
        tile = strip if least[0] == 1 else _turned(strip)
    else:
        tile, is_split = facts.block_tiles[is_heavy], all(min(shape) == 1 for shape in shapes)
    casts = [
        _ByBlocks(source, job) if job.block else _ByLines(source, job, amaxes[job.amax], tile)
        for job in jobs
    ]

    def work(own: Sequence[_ByBlocks | _ByLines], tile: Tile) -> list[str]:
        before, early, calls, after = (
            [line for cast in own for line in getattr(cast, part)]
            for part in ("before", "early", "calls", "after")
        )
        return [*_walk(source, tile, calls, before, early), *after]

    name = "fp8_cast_blocks" if any(job.block for job in jobs) else "fp8_cast"
    if is_split:
        # Such a tile would take too many registers. Some programs take strips along its rows, and
        # their neighbours, whose loads then hit L2, strips along its columns.
        if source.has_several and not source.has_lines:
            strip = facts.shared_strip
        each = tile.rows // strip.rows
        lines = [
            _corner(f"tl.program_id(0) // {2 * each}", tile),
            f"part = tl.program_id(0) % {2 * each}",
        ]
        for way, (corner, own) in enumerate([("top", strip), ("column", _turned(strip))]):
            chosen = [x for x, job in zip(casts, jobs, strict=True) if job.transpose == way]
            start = f"{corner} += part % {each} * {strip.rows}"
            lines += [f"if part // {each} == {way}:", *indented([start, *work(chosen, own)])]
        source.launch(name, lines, source.count(tile) * 2 * each, strip.warps)
    else:
        lines = [_corner("tl.program_id(0)", tile), *work(casts, tile)]
        source.launch(name, lines, source.count(tile), tile.warps)
    return [x for cast in casts for x in cast.results]


class _ByLines:
    """A cast whose amaxes are known. They are loaded before the tile, and wait with it."""

    def __init__(self, source: Source, job: Job, amax: TensorBox, tile: Tile) -> None:
        amax = _torch.in_memory(_torch.contiguous(amax))
        self.results = source.data(job), _torch.empty(amax.get_size(), torch.float32, source.device)
        given, (data, scale) = source.argument(amax), map(source.result, self.results)
        own, height = f"{given}_lines", tile.rows
        self.before, self.early = [], []
        if not is_rowwise(amax):
            self.before = [f"{own} = tl.load({given})"]
            is_first, lines = "top + column == 0", "tl.arange(0, 1), 1"
        elif job.transpose:
            self.before = [f"{own} = _load_line({given}, columns, n_columns, 1)"]
            is_first, lines = "top == 0", "columns, n_columns"
        else:
            self.early = [f"{own} = _load_line({given}, rows, n_rows, 1)"]
            is_first, lines = "column == 0", f"top + tl.arange(0, {height}), n_rows"
        scaled = f"v{job.value} * _scale_and_inverse({own}, {arithmetic(job)})[1]"
        if is_rowwise(amax):
            scaled += "[None, :]" if job.transpose else "[:, None]"
        self.calls = [
            f"_store_data({scaled}, {data}, {PLACE}, {source.facts.truncates}, {job.transpose})"
        ]
        self.after = [
            f"if {is_first}:",
            f"    _store_scales({given}, {scale}, {lines}, {arithmetic(job)})",
        ]


class _ByBlocks:
    before = early = after = ()

    def __init__(self, source: Source, job: Job) -> None:
        data, dtype = source.data(job), reference.scale_type(job.block)
        size = list(map(_torch.ceil_div, source.sides(job), job.block))
        by_steps = reference.lies_by_steps(job.block)
        scale = _torch.empty(size[::-1] if by_steps else size, dtype, source.device)
        self.results = data, _torch.lowerings[aten.permute](scale, [1, 0]) if by_steps else scale
        settings = source.facts.truncates, *job.block, by_steps, job.transpose
        arguments = *map(source.result, (data, scale)), PLACE, "row, column", arithmetic(job)
        self.calls = [
            f"_store_blocks(v{job.value}, {', '.join([*arguments, *map(repr, settings)])})"
        ]


def _walk(
    source: Source,
    tile: Tile,
    calls: Sequence[str],
    before: Sequence[str],
    early: Sequence[str] = (),
) -> list[str]:
    """The work on the tiles from `top` and `column` down. `early` goes before a tile's loads."""
    columns = f"column + tl.arange(0, {tile.columns})"
    if tile.rows == reference.BLOCK > tile.columns and source.jobs[0].block:
        # A thread then holds many rows of few columns, and works out few scales.
        columns = f"tl.max_contiguous({columns}, 2)"
    step = [f"rows = row + tl.arange(0, {tile.rows})", *early, *source.values(tile), *calls]
    if tile.steps > 1:
        steps = f"tl.cdiv(tl.minimum(n_rows - top, {tile.rows * tile.steps}), {tile.rows})"
        loop = f"for step in tl.range({steps}, num_stages={tile.stages}):"
        step = [loop, *indented([f"row = top + step * {tile.rows}", *step])]
    else:
        step.insert(0, "row = top")
    return [*source.columns(columns), *before, *step]


def _corner(index: str, tile: Tile) -> str:
    return f"top, column = _corner({index}, n_columns, {tile.rows * tile.steps}, {tile.columns})"


def _turned(tile: Tile) -> Tile:
    return tile._replace(rows=tile.columns, columns=tile.rows)
