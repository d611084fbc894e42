"""The lowering of `fused`: a Triton kernel that is written from `tile_kernels`' functions."""

from collections.abc import Sequence

import torch

from fp8_compile.compat import inductor
from fp8_compile.compat.inductor import TensorBox
from fp8_compile.config.devices import Tile
from fp8_compile.config.weight_format import Format
from fp8_compile.lowerings.quantize import inductor_ir, single_read
from fp8_compile.lowerings.quantize.amax_buffer import columns_of_zeros
from fp8_compile.lowerings.quantize.inductor_ir import is_rowwise
from fp8_compile.lowerings.quantize.source_builder import PLACE, Source, arithmetic, indented
from fp8_compile.ops import linear_reference as reference
from fp8_compile.ops.fused_quantize import Job, Program

aten = torch.ops.aten

# The index that broadcasts a vector over a tile, by whether it has an entry for each row.
_SPREAD = {True: "[:, None]", False: "[None, :]"}


def lower(inputs: Sequence[TensorBox], vectors: Sequence[TensorBox], text: str) -> list[TensorBox]:
    source = Source(inputs, vectors, Program.parse(text))
    if source.jobs[0].op == "amax":
        return _amaxes(source)
    if source.jobs[0].op == "quantize_rows":
        return single_read.lower(source)
    return _casts(source)


class _JobCode:
    """The statements of one job, by their place in the kernel.

    `before` and `after` surround the loop over tiles. For each tile, `early` precedes its loads and
    `calls` follows them. `value` is the job's tile, times its factor if it has one.
    """

    def __init__(self, source: Source, job: Job) -> None:
        self.source, self.job, self.value = source, job, f"v{job.value}"
        self.before: list[str] = []
        self.early: list[str] = []
        self.calls: list[str] = []
        self.after: list[str] = []
        self.results: Sequence[TensorBox] = ()
        if job.factor >= 0:
            by_row = job.transpose or job.extent == "columns"
            self.multiply(self.load(job.factor, by_row), by_row)

    def multiply(self, vector: str, by_row: bool) -> None:
        """Multiply `value` by a vector, in bfloat16 where powers of two make that exact.

        Triton then multiplies before it transposes the tile. After the transpose, a thread would
        hold the factors of 16 rows, and those registers would halve a gate kernel's occupancy.
        """
        job, spread = self.job, _SPREAD[by_row]
        if job.power_of_two and not job.block and self.source.dtypes[job.value] == "bfloat16":
            narrow = f"{self.value}.to(tl.bfloat16) * {vector}.to(tl.bfloat16){spread}"
            self.value = f"({narrow}).to(tl.float32)"
        else:
            self.value += f" * {vector}{spread}"

    def load(self, vector: int, by_row: bool) -> str:
        """Loads a vector's entries for the tile's rows or columns, and gives their name."""
        given, side = self.source.vector(vector), "rows" if by_row else "columns"
        load = f"{given}_{side} = _load_vector({given}, {side}, n_{side}, 1)"
        (self.early if by_row else self.before).append(load)
        return f"{given}_{side}"


def _amaxes(source: Source) -> list[TensorBox]:
    # Atomics on one address wait for each other, so these programs are tall and few.
    tile = source.facts.amax_tiles[source.is_heavy or bool(source.steps)]
    sizes = {"rows": source.n_rows, "columns": source.n_columns, "tensor": 1}
    results = columns_of_zeros([sizes[x.extent] for x in source.jobs if x.extent], source.device)
    sums: list[tuple[TensorBox, torch.dtype]] = []
    works = [_JobCode(source, job) for job in source.jobs]
    shape = tile.rows, tile.columns
    for index, (job, work) in enumerate(zip(source.jobs, works, strict=True)):
        before, calls, after = work.before, work.calls, work.after
        so_far, bits = f"so_far{index}", f"_magnitude_bits({work.value})"
        if job.op == "sum":
            # Each row of programs has sums of its own, since atomics would add them in any order.
            parts = inductor.empty(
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
            calls.append(f"_raise_amaxes({amax}, tl.max({bits}, 1), row, n_rows)")
            continue
        before.append(f"{so_far} = tl.zeros({shape}, tl.int32)")
        calls.append(f"{so_far} = tl.maximum({so_far}, {bits})")
        if job.extent == "columns":
            after.append(f"_raise_amaxes({amax}, tl.max({so_far}, 0), column, n_columns)")
        else:
            after.append(f"_raise_amax({amax}, tl.max({so_far}), None)")
            results[index] = inductor.lowerings[aten.view](results[index], [1])
    # Last tile first: the producer's last writes are still in L2, and what this kernel reads last
    # is what the cast reads first.
    corner = _corner("tl.num_programs(0) - 1 - tl.program_id(0)", tile)
    lines = [corner, *_walk(source, tile, works)]
    source.launch("fp8_amax", lines, source.count(tile), tile.warps)
    return [*results, *(inductor_ir.column_sums(*pair) for pair in sums)]


def _casts(source: Source) -> list[TensorBox]:
    facts, jobs, is_heavy = source.facts, source.jobs, source.is_heavy
    shapes = [job.block[:: -1 if job.transpose else 1] or (1, 1) for job in jobs]
    least = [max(sides) for sides in zip(*shapes, strict=True)]
    strip, is_split = facts.block_strips[is_heavy], False
    if max(least) == 1:
        tile = facts.cast_tiles[is_heavy]
    elif min(least) == 1:
        tile = strip if least[0] == 1 else _transposed(strip)
    else:
        tile, is_split = facts.block_tiles[is_heavy], all(min(shape) == 1 for shape in shapes)
    casts = [_CASTS[job.op](source, job, tile) for job in jobs]
    name = "fp8_cast_blocks" if any(job.block for job in jobs) else "fp8_cast"
    if is_split:
        # A square tile would take too many registers. So half of the programs take strips along its
        # rows, and their neighbours, whose loads then hit L2, take strips along its columns.
        if source.has_several and not source.has_vectors:
            strip = facts.shared_strip
        each = tile.rows // strip.rows
        lines = [
            _corner(f"tl.program_id(0) // {2 * each}", tile),
            f"part = tl.program_id(0) % {2 * each}",
        ]
        for way, (corner, own) in enumerate([("top", strip), ("column", _transposed(strip))]):
            chosen = [x for x, job in zip(casts, jobs, strict=True) if job.transpose == way]
            start = f"{corner} += part % {each} * {strip.rows}"
            lines += [
                f"if part // {each} == {way}:",
                *indented([start, *_walk(source, own, chosen)]),
            ]
        source.launch(name, lines, source.count(tile) * 2 * each, strip.warps)
    else:
        lines = [_corner("tl.program_id(0)", tile), *_walk(source, tile, casts)]
        source.launch(name, lines, source.count(tile), tile.warps)
    return [x for cast in casts for x in cast.results]


class _ByRows(_JobCode):
    """A cast whose amaxes are known. They are loaded first, so that both loads overlap."""

    def __init__(self, source: Source, job: Job, tile: Tile) -> None:
        super().__init__(source, job)
        amax, given = source.vectors[job.amax], source.vector(job.amax)
        scales = inductor.empty(amax.get_size(), torch.float32, source.device)
        self.results = source.data(job), scales
        data, scale = map(source.result, self.results)
        if is_rowwise(amax):
            own, spread = self.load(job.amax, not job.transpose), _SPREAD[not job.transpose]
            is_first, span = "column == 0", f"top + tl.arange(0, {tile.rows * tile.steps}), n_rows"
            if job.transpose:
                is_first, span = "top == 0", "columns, n_columns"
        else:
            own, spread = f"{given}_all", ""
            self.before.append(f"{own} = tl.load({given})")
            is_first, span = "top + column == 0", "tl.arange(0, 1), 1"
        scaled = f"{self.value} * _scale_and_inverse({own}, {arithmetic(job)})[1]{spread}"
        self.calls = [
            f"_store_data({scaled}, {data}, {PLACE}, {source.facts.truncates}, {job.transpose})"
        ]
        self.after = [
            f"if {is_first}:",
            f"    _store_scales({given}, {scale}, {span}, {arithmetic(job)})",
        ]


class _Transposed(_JobCode):
    """The transpose of a copy by rows: from its bytes, or from the values and the rows' scales."""

    def __init__(self, source: Source, job: Job, tile: Tile) -> None:
        super().__init__(source, job)
        ones = inductor.empty([source.n_columns, 1], torch.float32, source.device)
        self.results = source.data(job), ones
        data, scale = map(source.result, self.results)
        if job.amax >= 0:
            self.multiply(f"_inverse({self.load(job.amax, True)}, {job.power_of_two})", True)
        self.calls = [f"_store_data({self.value}, {data}, {PLACE}, {source.facts.truncates}, True)"]
        self.after = ["if top == 0:", f"    tl.store({scale} + columns, 1.0, columns < n_columns)"]


class _ByBlocks(_JobCode):
    def __init__(self, source: Source, job: Job, tile: Tile) -> None:
        super().__init__(source, job)
        data, format = source.data(job), Format.parse(job.format)
        size = list(map(inductor.ceil_div, source.sides(job), job.block))
        column_major = reference.has_column_major_scales(format)
        scale = inductor.empty(
            size[::-1] if column_major else size, format.scale_dtype, source.device
        )
        self.results = (
            data,
            inductor.lowerings[aten.permute](scale, [1, 0]) if column_major else scale,
        )
        settings = (
            source.facts.truncates,
            *job.block,
            format.scale == "e8m0",
            column_major,
            job.transpose,
        )
        arguments = *map(source.result, (data, scale)), PLACE, "row, column", arithmetic(job)
        self.calls = [
            f"_store_blocks({self.value}, {', '.join([*arguments, *map(repr, settings)])})"
        ]


_CASTS = {"quantize": _ByRows, "quantize_transposed": _Transposed, "quantize_blocks": _ByBlocks}


def _walk(source: Source, tile: Tile, works: Sequence[_JobCode]) -> list[str]:
    """Statements that run the jobs on the tiles from row `top` and `column` downwards."""
    # Jobs that share a vector load it once.
    before, early = (
        dict.fromkeys(line for work in works for line in getattr(work, part))
        for part in ("before", "early")
    )
    calls, after = (
        [line for work in works for line in getattr(work, part)] for part in ("calls", "after")
    )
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
    return [*source.columns(columns), *before, *step, *after]


def _corner(index: str, tile: Tile) -> str:
    return f"top, column = _corner({index}, n_columns, {tile.rows * tile.steps}, {tile.columns})"


def _transposed(tile: Tile) -> Tile:
    return tile._replace(rows=tile.columns, columns=tile.rows)
