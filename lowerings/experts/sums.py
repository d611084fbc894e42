"""The lowerings that add up a produced matrix: each token's rows, or each row's columns."""

from collections.abc import Sequence

import torch

from fp8_compile.compat import inductor
from fp8_compile.compat.inductor import TensorBox
from fp8_compile.lowerings.experts.groups import empty_results
from fp8_compile.lowerings.experts.source_builder import Source
from fp8_compile.lowerings.quantize.source_builder import indented
from fp8_compile.ops.experts_producer import Producer


def sum_runs(
    inputs: Sequence[TensorBox],
    picks: Sequence[TensorBox],
    producer: str,
    run: int,
    dtype: torch.dtype,
) -> TensorBox:
    source, (out,) = Source(inputs, picks, Producer.parse(producer)), empty_results()
    tile = source.facts.sum_runs_tile.fitted(int(source.n_columns))
    across, tokens = -(-int(source.n_columns) // tile.columns), out.get_size()[0]
    place = f"tokens.to(tl.int64)[:, None] * {source.width} + columns[None, :]"
    lines = [
        f"end = {source.number(tokens * run)}",
        f"tokens = tl.program_id(0) // {across} * {tile.rows} + tl.arange(0, {tile.rows})",
        f"columns = tl.program_id(0) % {across} * {tile.columns} + tl.arange(0, {tile.columns})",
        f"total = tl.zeros({tile.rows, tile.columns}, tl.float32)",
        f"for step in tl.static_range({run}):",
        *indented([f"rows = tokens * {run} + step", *source.gathers(), *source.values(tile)]),
        "    total += x0",
        f"mask = (tokens * {run} < end)[:, None] & (columns < {source.width})[None, :]",
        f"tl.store({source.result(out)} + {place}, total, mask)",
    ]
    programs = inductor.at_least_one(inductor.ceil_div(tokens, tile.rows)) * across
    source.launch("fp8_sum_runs", lines, programs, tile.warps)
    return out


def sum_columns(
    inputs: Sequence[TensorBox], picks: Sequence[TensorBox], producer: str, dtype: torch.dtype
) -> TensorBox:
    source, (out,) = Source(inputs, picks, Producer.parse(producer)), empty_results()
    tile, n_rows = source.facts.sum_columns_tile.fitted(int(source.n_columns)), out.get_size()[0]
    lines = [
        f"end = {source.number(n_rows)}",
        f"rows = tl.program_id(0) * {tile.rows} + tl.arange(0, {tile.rows})",
        *source.gathers(),
        f"total = tl.zeros({tile.rows, tile.columns}, tl.float32)",
        f"for column in tl.range(0, {source.width}, {tile.columns}, num_stages={tile.stages}):",
        *indented([f"columns = column + tl.arange(0, {tile.columns})", *source.values(tile)]),
        "    total += x0",
        f"tl.store({source.result(out)} + rows, tl.sum(total, 1), rows < end)",
    ]
    programs = inductor.at_least_one(inductor.ceil_div(n_rows, tile.rows))
    source.launch("fp8_sum_columns", lines, programs, tile.warps)
    return out
