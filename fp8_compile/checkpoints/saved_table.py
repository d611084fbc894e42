"""Converts a packed table between its tensor in a file and its form in a model."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.checkpoints.files import Entry, cpu_copy
from fp8_compile.checkpoints.metadata import TableRecord
from fp8_compile.config.row_formats import layout_of
from fp8_compile.embeddings.stored_tables import PackedTable


@dataclass(frozen=True)
class SavedTable:
    data: Entry
    record: TableRecord

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape[0], self.record.dim

    def __str__(self) -> str:
        return str(self.data)

    def __post_init__(self) -> None:
        """Raise unless the tensor is what its record says."""
        format, dim = self.record.format, self.record.dim
        width = layout_of(format, dim).width
        if self.data.dtype != torch.uint8 or self.data.shape[1:] not in ((width,), (1, width)):
            raise ValueError(
                f"{self.data} is {self.data.dtype} of shape {list(self.data.shape)}, and the "
                f"metadata says {format!r} rows of dimension {dim}, which are torch.uint8 of shape "
                f"[rows, {width}]. The file was changed after the save: save the checkpoint again."
            )

    def load(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        rows = self.data.read().flatten(1).to(device)
        return PackedTable(rows, self.record.format, self.record.dim, dtype)

    def data_and_scale(self, rowwise: bool) -> tuple[Entry, Entry]:
        """Split "fp8" rows into a quantized weight's data and scale. This undoes `fused_rows`."""
        (count, dim), layout = self.shape, layout_of("fp8", self.record.dim)

        def field(columns: int, dtype: torch.dtype, at: int, rows: int = count) -> Entry:
            """The bytes of each packed row from `at` on, as a tensor of `dtype`."""

            def read() -> Tensor:
                values = torch.empty(rows, columns, dtype=dtype)
                raw = values.view(torch.uint8)
                raw.copy_(self.data.read().flatten(1)[:rows, at : at + raw.size(1)])
                return values

            return replace(self.data, shape=(rows, columns), dtype=dtype, read=read)

        scale = field(1, torch.float32, layout.scale_at)
        if self.record.format != "fp8" or not (rowwise or scale.read().unique().numel() == 1):
            raise ValueError(
                f"{self.data} does not have the FP8 rows and scales that the metadata says. The "
                "file was changed after the save: save the checkpoint again."
            )
        data = field(dim, torch.float8_e4m3fn, layout.codes_at)
        return data, scale if rowwise else field(1, torch.float32, layout.scale_at, rows=1)


def rows_to_write(table: PackedTable) -> Tensor:
    """A CPU copy of a table's bytes, in a shape that no other reader can mistake for its values."""
    rows = cpu_copy(table.packed)
    return rows[:, None] if rows.shape == table.shape else rows


def fused_rows(data: Tensor, scale: Tensor) -> Tensor:
    """Join e4m3fn data and its rowwise or tensorwise scale into packed "fp8" rows."""
    count, dim = data.shape
    codes = F.pad(data.view(torch.uint8), (0, layout_of("fp8", dim).scale_at - dim))
    return torch.cat([codes, scale.view(torch.uint8).view(-1, 4).expand(count, 4)], 1)
