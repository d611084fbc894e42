"""Writes the kernels that quantize groups, from a `Source`'s tiles.

A program works within one tile of a plan, so all its rows belong to one group.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fp8_compile.compat import inductor
from fp8_compile.compat.inductor import TensorBox
from fp8_compile.config.devices import Tile
from fp8_compile.lowerings.experts.groups import contiguous_buffer, read_results, tile_count
from fp8_compile.lowerings.experts.source_builder import Source
from fp8_compile.lowerings.quantize.inductor_ir import padded, zeros
from fp8_compile.lowerings.quantize.source_builder import indented
from fp8_compile.ops.experts_reference import TILE

# A kernel that gathers rows goes down so many columns at a time, which then stay in L2.
GATHERED_COLUMNS = 512


@dataclass
class Work:
    """The plan and the last arguments of `quantize_groups`, and which of its results are read."""

    groups: dict[str, Any]
    dtype: torch.dtype
    power_of_two: bool
    tensorwise: bool
    block: Sequence[int] | None
    plain_factor: TensorBox | None = None
    transposed_factor: TensorBox | None = None
    unscaled: str | None = None

    def __post_init__(self) -> None:
        read = read_results()
        self.is_plain, self.is_transposed = bool(read & {0, 1}), bool(read & {2, 3})
        self.keeps_amax = 4 in read
        # Whether anything reads the rows' amax, and the columns'.
        rows = self.is_plain or self.keeps_amax or self.unscaled == "transposed"
        columns = self.is_transposed or self.keeps_amax or self.unscaled == "plain"
        self.by_rows = rows and self.unscaled != "plain" and not self.tensorwise
        self.by_columns = columns and self.unscaled != "transposed" and not self.tensorwise


def quantize(
    source: Callable[[], Source], work: Work, results: list[TensorBox], amax: TensorBox | None
) -> list[TensorBox]:
    """Fill `results`. `source` gives a new one for each kernel."""
    if work.block:
        _Kernel(source(), work, results).in_blocks(work.block[1])
        return results
    if amax is not None:
        results[4] = contiguous_buffer(amax)
    elif work.by_rows and not (work.by_columns or work.keeps_amax):
        _Kernel(source(), work, results).in_two_sweeps()
        return results
    else:
        results[4] = zeros(results[4].get_size(), results[4].get_device_or_error())
        _Kernel(source(), work, results).amax()
    if work.is_plain or work.is_transposed:
        _Kernel(source(), work, results).cast()
    return results


class _Kernel:
    """The statements of one kernel. Those for a part's columns name their values by its number."""

    def __init__(self, source: Source, work: Work, results: Sequence[TensorBox]) -> None:
        self.source, self.work, self.results = source, work, results
        self.parts = range(len(source.producer.parts))
        self.n_columns = source.n_columns * len(self.parts)
        self.is_heavy = len(self.parts) > 1
        self.is_stack = work.groups["tiles_ptr"] is None
        self.arithmetic = f"{torch.finfo(work.dtype).max!r}, {work.power_of_two}"
        names = ("tiles_ptr", "starts_ptr", "n_groups", "group_rows")
        self.tiles, self.starts, self.n_groups, self.group_rows = (
            "None" if work.groups[name] is None else source.argument(work.groups[name])
            for name in names
        )
        self.plain_factor, self.transposed_factor = (
            source.argument(contiguous_buffer(x)) if x is not None else None
            for x in (work.plain_factor, work.transposed_factor)
        )
        self.all_columns = source.number(self.n_columns)

    def amax(self) -> None:
        """Raise the amaxes, which start as zeros. It goes backwards, to hit L2."""
        source, work = self.source, self.work
        tile, amax = source.facts.group_amax_tiles[self.is_heavy], source.result(self.results[4])
        before, step, after = list(self._plain_factors()), [], []
        if work.by_rows:
            rows_amax = f"{amax} + {self.n_groups} * {self.all_columns}"
            step.append(f"_raise_amaxes({rows_amax}, _largest({self._row_bits()}, 1), row, end)")
        for part in self.parts if work.by_columns or work.tensorwise else ():
            most, factor = f"most{part}", "row_factor" if self.transposed_factor else "1.0"
            before.append(f"{most} = tl.zeros({tile.rows, tile.columns}, tl.uint32)")
            step.append(f"{most} = tl.maximum({most}, _size_bits(x{part}, {factor}))")
            own = f"{amax} + {self._first_column(part)}"
            after.append(
                f"_raise_amax({amax} + group, _largest({most}, None), None)"
                if work.tensorwise
                else f"_raise_amaxes({own}, _largest({most}, 0), column, {source.width})"
            )
        step = [*self._rows(tile), *source.values(tile), *step]
        lines = [*before, *self._down(tile, step, "end - start"), *after]
        self._launch("fp8_group_amax", "tl.num_programs(0) - 1 - tl.program_id(0)", tile, lines)

    def cast(self) -> None:
        """Write both copies from one read, with amaxes that are known."""
        source, work = self.source, self.work
        tile, amax = source.facts.group_cast_tiles[self.is_heavy], source.argument(self.results[4])
        before, early = list(self._plain_factors()), []
        if work.tensorwise:
            own = f"tl.load({amax} + group)"
            before.append(f"scale, inverse = _scale_and_inverse({own}, {self.arithmetic})")
        if work.by_rows:
            own = f"_load_vector({amax} + {self.n_groups} * {self.all_columns}, rows, end, 1)"
            early.append(f"scale, inverse = _scale_and_inverse({own}, {self.arithmetic})")
        for part in self.parts if work.by_columns else ():
            own = f"_load_vector({amax} + {self._first_column(part)}, columns, {source.width}, 1)"
            before.append(
                f"scale{part}, inverse{part} = _scale_and_inverse({own}, {self.arithmetic})"
            )
        step = [*self._rows(tile), *early, *source.values(tile, work.is_transposed)]
        step += [*self._stores(tile), *self._row_scales("column == 0")]
        lines = [*before, *self._down(tile, step, str(TILE)), *self._column_scales("True")]
        self._launch("fp8_group_cast", "tl.program_id(0)", tile, lines, self._padding(tile))

    def in_two_sweeps(self) -> None:
        """Where only rows have scales, a program finds a few rows' amax and then casts them.

        Its second sweep reads them from the cache.
        """
        source = self.source
        tile = source.facts.group_rows_tile
        sweep = (
            f"for column in tl.range(0, {source.width}, {tile.columns}, num_stages={tile.stages}):"
        )
        load = [self._columns(tile), *self._plain_factors()]
        amax = "_largest(most, 1).to(tl.float32, bitcast=True)"
        lines = [
            *self._rows(tile),
            f"most = tl.zeros({tile.rows, tile.columns}, tl.uint32)",
            sweep,
            *indented(
                [*load, *source.values(tile), f"most = tl.maximum(most, {self._row_bits()})"]
            ),
            f"scale, inverse = _scale_and_inverse({amax}, {self.arithmetic})",
            *self._row_scales("True"),
            sweep,
            *indented([*load, *source.values(tile, self.work.is_transposed), *self._stores(tile)]),
            *indented(self._column_scales("step == 0")),
        ]
        steps = TILE // tile.rows
        head = [f"tile, step = tl.program_id(0) // {steps}, tl.program_id(0) % {steps}"]
        padding = self._zeros(tile)
        padding = padding and [sweep, *indented([self._columns(tile), *padding])]
        programs = tile_count(self.work.groups, TILE) * steps
        lines = head + self._in_group(lines, padding)
        source.launch("fp8_group_quantize_rows", lines, programs, tile.warps)

    def in_blocks(self, width: int) -> None:
        """Write the plain copy of one group, with a scale for each `width` columns of a row."""
        source, work = self.source, self.work
        assert self.is_stack and not (self.is_heavy or work.is_transposed or self.plain_factor)
        tile = source.facts.group_block_tile.fitted(width)._replace(columns=width)
        across = inductor.ceil_div(source.n_columns, width)
        count, amax = source.number(across), f"_largest({self._row_bits()}, 1)"
        scales = f"{source.result(self.results[1])} + block.to(tl.int64) * end"
        lines = [
            f"step, block = tl.program_id(0) // {count}, tl.program_id(0) % {count}",
            f"start, end, column = 0, {self.group_rows}, block * {width}",
            self._columns(tile),
            *self._rows(tile),
            *source.values(tile),
            f"amax = {amax}.to(tl.float32, bitcast=True)",
            f"scale, inverse = _scale_and_inverse(amax, {self.arithmetic})",
            f"tl.store({scales} + rows, scale, rows < end)",
            *self._stores(tile),
        ]
        programs = tile_count(work.groups, tile.rows) * across
        source.launch("fp8_group_quantize_blocks", lines, programs, tile.warps)

    def _launch(
        self, name: str, program: str, tile: Tile, lines: list[str], unused: Sequence[str] = ()
    ) -> None:
        """Launch a program for each tile of the plan and each `tile.columns` of a part."""
        source, down = self.source, tile_count(self.work.groups, TILE)
        across = inductor.ceil_div(source.n_columns, tile.columns)
        count = source.number(across)
        place = f"program % {count}, program // {count}"
        if source.picks:
            band = max(1, GATHERED_COLUMNS // tile.columns)
            place = f"_in_bands(program, {count}, {source.argument(down)}, {band})"
        head = [
            f"program = {program}",
            f"across, tile = {place}",
            f"tile, column = tile.to(tl.int32), across.to(tl.int32) * {tile.columns}",
            self._columns(tile),
        ]
        source.launch(name, head + self._in_group(lines, unused), down * across, tile.warps)

    def _in_group(self, lines: Sequence[str], unused: Sequence[str]) -> list[str]:
        """Run `lines` for a tile that a group has, and `unused` for a spare one."""
        locate = f"group, start, end = _locate_tile(tile, {self.tiles}, {self.group_rows}, {TILE})"
        return [
            f"if tile < _tiles_used({self.starts}, {self.n_groups}, {self.group_rows}, {TILE}):",
            *indented([locate, *lines]),
            *(["else:", *indented(unused)] if unused else ()),
        ]

    def _down(self, tile: Tile, step: Sequence[str], height: str) -> list[str]:
        if tile.rows == TILE:
            return ["step = 0", *step]
        steps = f"({height} + {tile.rows - 1}) // {tile.rows}"
        return [f"for step in tl.range({steps}, num_stages={tile.stages}):", *indented(step)]

    def _rows(self, tile: Tile) -> Iterator[str]:
        yield f"row = start + step * {tile.rows}"
        yield f"rows = row + tl.arange(0, {tile.rows})"
        yield from self.source.gathers()
        if self.transposed_factor:
            yield f"row_factor = _load_vector({self.transposed_factor}, rows[:, None], end, 1)"

    def _columns(self, tile: Tile) -> str:
        return f"columns = column + tl.arange(0, {tile.columns})"

    def _first_column(self, part: int) -> str:
        """The position of a part's first column among the columns of all the groups."""
        return f"(group * {self.all_columns} + {part} * {self.source.width})"

    def _plain_factors(self) -> Iterator[str]:
        for part in self.parts if self.plain_factor else ():
            own = f"{self.plain_factor} + {self._first_column(part)}"
            yield f"factor{part} = _load_vector({own}, columns[None, :], {self.source.width}, 1)"

    def _plain(self, part: int) -> str:
        return f"x{part} * factor{part}" if self.plain_factor else f"x{part}"

    def _row_bits(self) -> str:
        factor = "factor{}" if self.plain_factor else "1.0"
        bits = (f"_size_bits(x{part}, {factor.format(part)})" for part in self.parts)
        return functools.reduce("tl.maximum({}, {})".format, bits)

    def _stores(self, tile: Tile) -> Iterator[str]:
        """Statements that cast the tile and store each copy of it."""
        source, work = self.source, self.work
        truncates, pitch = source.facts.truncates, source.number(padded(self.n_columns))
        data = source.result(self.results[0]) if work.is_plain else None
        for part in self.parts:
            by_rows, by_columns = "inverse[:, None]", f"inverse{part}[None, :]"
            if work.tensorwise:
                by_rows = by_columns = "inverse"
            elif work.unscaled:
                by_rows = by_columns = by_columns if work.unscaled == "plain" else by_rows
            plain, turned = f"{self._plain(part)} * {by_rows}", f"x{part}"
            if self.transposed_factor:
                turned = self._by_rows(part, "row_factor")
            if work.unscaled == "transposed" and not self.transposed_factor:
                turned = self._by_rows(part, by_rows)
                plain = plain if self.plain_factor or not work.is_transposed else turned
            else:
                turned = f"{turned} * {by_columns}"
            if work.is_plain:
                own = f"{data} + {part} * {source.width}"
                place = f"rows, columns, end, {source.width}, {pitch}"
                yield f"_store_part({plain}, {own}, {place}, {truncates})"
            if work.is_transposed:
                yield self._store_transposed(turned, part, tile)

    def _by_rows(self, part: int, vector: str) -> str:
        """A part times a vector for its rows, in bfloat16 where powers of two make that exact.

        Triton then multiplies before it transposes the tile, and works the tile out only once.
        """
        if self.work.power_of_two and self.source.is_bfloat16(self.source.producer.parts[part]):
            return f"(x{part}.to(tl.bfloat16) * {vector}.to(tl.bfloat16)).to(tl.float32)"
        return f"x{part} * {vector}"

    def _store_transposed(self, scaled: str, part: int, tile: Tile) -> str:
        source, ks = self.source, f"step * {tile.rows} + tl.arange(0, {tile.rows})"
        matrix, height, pitch = "tile", str(TILE), str(TILE)
        if self.is_stack:
            matrix, height = "group", self.group_rows
            ks += f" + (start - group * {height}) // {TILE} * {TILE}"
            pitch = f"(({height} + 15) // 16 * 16)"
        first = f"({matrix}.to(tl.int64) * {self.all_columns} + {part} * {source.width}) * {pitch}"
        place = f"{ks}, columns, {height}, {source.width}, {source.facts.truncates}"
        return f"_store_data({scaled}, {self._transposed_data} + {first}, {place}, True)"

    @functools.cached_property
    def _transposed_data(self) -> str:
        return self.source.result(self.results[2])

    def _row_scales(self, is_first: str) -> list[str]:
        if not self.work.is_plain:
            return []
        scale = "1.0" if self.work.unscaled == "plain" else "scale"
        scales = self.source.result(self.results[1])
        return [f"tl.store({scales} + rows, {scale}, (rows < end) & ({is_first}))"]

    def _column_scales(self, is_first: str) -> list[str]:
        """Statements by which a group's first tile stores the transposed copy's scales."""
        work, lines = self.work, []
        if not work.is_transposed:
            return []
        scales = self.source.result(self.results[3])
        first = f"group * {self.group_rows}"
        if not self.is_stack:
            first = f"tl.load({self.starts} + 2 * group + 1)"
        for part in self.parts:
            scale = "scale" if work.tensorwise else f"scale{part}" if work.by_columns else "1.0"
            own, mask = f"{scales} + {self._first_column(part)}", f"columns < {self.source.width}"
            lines.append(f"tl.store({own} + columns, {scale}, {mask})")
        return [f"if (start == {first}) & ({is_first}):", *indented(lines)]

    def _zeros(self, tile: Tile) -> list[str]:
        """Statements for a tile that no group needs. It is padding, and padding is zeros."""
        if self.is_stack or not self.work.is_transposed:
            return []
        nothing = f"tl.zeros({tile.rows, tile.columns}, tl.float32)"
        return [self._store_transposed(nothing, part, tile) for part in self.parts]

    def _padding(self, tile: Tile) -> list[str]:
        lines = self._zeros(tile)
        return lines and self._down(tile, lines, str(TILE))
