"""One packed table, between its tensor in a file and a `PackedTable` or a tied head's weight."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.checkpoints.files import Entry
from fp8_compile.checkpoints.metadata import TableRecord
from fp8_compile.config.row_formats import layout_of
from fp8_compile.embeddings.stored_tables import PackedTable


@dataclass(frozen=True)
class SavedTable:
    rows: Entry
    record: TableRecord

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape[0], self.record.dim

    def __str__(self) -> str:
        return str(self.rows)

    def check(self) -> None:
        """Raise unless the tensor is what its record says."""
        format, dim = self.record.format, self.record.dim
        width = layout_of(format, dim).width
        if self.rows.dtype != torch.uint8 or self.rows.shape[1:] not in ((width,), (1, width)):
            raise ValueError(
                f"{self.rows} is {self.rows.dtype} of shape {list(self.rows.shape)}, and the "
                f"metadata says {format!r} rows of dimension {dim}, which are torch.uint8 of shape "
                f"[rows, {width}]. The file was changed after the save: save the checkpoint again."
            )

    def read(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        rows = self.rows.read().flatten(1).to(device)
        return PackedTable(rows, self.record.format, self.record.dim, dtype)

    def data_and_scale(self, rowwise: bool) -> tuple[Entry, Entry]:
        """The parts that `fused_rows` joined."""
        (count, dim), layout = self.shape, layout_of("fp8", self.record.dim)

        def field(columns: int, dtype: torch.dtype, at: int, rows: int = count) -> Entry:
            entry = self.rows
            return _Field(entry.path, entry.name, (rows, columns), dtype, entry.handle, at)

        scale = field(1, torch.float32, layout.scale_at)
        if self.record.format != "fp8" or not (rowwise or scale.read().unique().numel() == 1):
            raise ValueError(
                f"{self.rows} does not have the FP8 rows and scales that the metadata says. The "
                "file was changed after the save: save the checkpoint again."
            )
        data = field(dim, torch.float8_e4m3fn, layout.codes_at)
        return data, scale if rowwise else field(1, torch.float32, layout.scale_at, rows=1)


@dataclass(frozen=True)
class _Field(Entry):
    """The values that start at one byte of each packed row."""

    at: int

    def read(self) -> Tensor:
        assert isinstance(self.dtype, torch.dtype)
        values = torch.empty(self.shape, dtype=self.dtype)
        raw = values.view(torch.uint8)
        raw.copy_(super().read().flatten(1)[: raw.size(0), self.at : self.at + raw.size(1)])
        return values


def rows_to_write(table: PackedTable) -> Tensor:
    """A copy of its bytes on the CPU, in a shape that no other reader takes for its values."""
    rows = table.packed.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return rows[:, None] if rows.shape == table.shape else rows


def fused_rows(data: Tensor, scale: Tensor) -> Tensor:
    """e4m3fn data with a scale for each row or for all, as "fp8" rows of the same values."""
    count, dim = data.shape
    codes = F.pad(data.view(torch.uint8), (0, layout_of("fp8", dim).scale_at - dim))
    return torch.cat([codes, scale.view(torch.uint8).view(-1, 4).expand(count, 4)], 1)
