"""The cases for the kernels that pack, unpack and look up embedding tables."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fp8_compile
from fp8_compile.check.cases.common import BF16, F32, Case, Outcome, compiled, random_matrix
from fp8_compile.config import devices, row_formats
from fp8_compile.lowerings.weight_cache import requantize
from fp8_compile.ops.embedding import lookup as lookup_ops
from fp8_compile.ops.embedding import row_reference


def cases(facts: devices.Device, thorough: bool) -> Iterator[tuple[str, Case]]:
    if facts.runs_triton:
        for format in row_formats.FORMATS if thorough else row_formats.FORMATS[:1]:
            yield f"nn.Embedding and bags, {format}", partial(look_ups, format)
        for format in (*row_formats.FORMATS, "fbgemm_fp8") if thorough else ("int4",):
            yield f"unpack and table-batched bags, {format}", partial(batched_bags, format)


def _table(format: str, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """A table, its packed rows, and their values."""
    table = random_matrix(50, 128, device)
    packed = fp8_compile.pack_rows(table, format)
    layout = row_formats.layout_for_width(format, "fused", packed.size(1), 128)
    return table, packed, row_reference.decode(packed, layout, F32)


def _bags(device: torch.device) -> tuple[Tensor, Tensor]:
    """Indices, and offsets that include the last one. Some bags are empty, and one is long."""
    offsets = torch.tensor([0, 3, 0, 1, 20, 0, 130, 7]).cumsum(0)
    return torch.randint(50, (int(offsets[-1]),)).to(device), offsets.to(device)


def _pooled(values: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    return F.embedding_bag(indices, values, offsets, mode="sum", include_last_offset=True)


def look_ups(format: str, device: torch.device) -> Iterator[Outcome]:
    (table, packed, values), (indices, offsets) = _table(format, device), _bags(device)
    got, state = torch.zeros_like(packed), requantize.new_state(device)
    target = requantize.Target(got, got, state, BF16, True, False, row_format=format)
    for launch in requantize.launches([table], [target]):
        launch()
    yield Outcome(got, partial(torch.clone, packed))
    yield compiled(
        lambda *args: lookup_ops.embedding(*args, format, 128, F32), packed, indices, tolerance=1e-6
    )
    bag = lookup_ops.Bag(packed, indices, offsets, None, format, 128, 0, -1, True)
    pooled = lookup_ops.embedding_bags(*lookup_ops.as_arguments([bag]), [1], F32)
    yield Outcome(pooled, partial(_pooled, values, indices, offsets), 1e-5)


def batched_bags(format: str, device: torch.device) -> Iterator[Outcome]:
    (table, packed, values), (indices, offsets) = _table(format, device), _bags(device)
    got = fp8_compile.unpack_rows(packed, format, dim=128)
    yield Outcome(got, partial(torch.clone, values), 1e-6)
    if format in row_formats.FORMATS:
        specs = [("table", *table.shape, "fp8_rowwise" if format == "fp8" else format, "device")]
        module = fp8_compile.TableBatchedEmbedding(specs, device=device, output_dtype=F32)
        module.initialize_weights()
        rows = fp8_compile.pack_rows(table, format, layout="tbe")
        module.split_embedding_weights(False)[0][0][:, : rows.size(1)] = rows
        values = row_reference.decode(
            rows, row_formats.layout_for_width(format, "tbe", rows.size(1), 128), F32
        )
        yield Outcome(module(indices, offsets), partial(_pooled, values, indices, offsets), 1e-5)
