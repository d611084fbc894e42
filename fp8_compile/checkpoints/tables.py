"""One packed table, between its tensor in a file and a `PackedTable`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp8_compile.checkpoints.files import Entry
from fp8_compile.checkpoints.records import TableRecord
from fp8_compile.embeddings.graph_ops import layout_of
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
        if self.rows.dtype != torch.uint8 or self.rows.shape[1:] != (width,):
            raise ValueError(
                f"{self.rows} is {self.rows.dtype} of shape {list(self.rows.shape)}, and the "
                f"metadata says {format!r} rows of dimension {dim}, which are torch.uint8 of shape "
                f"[rows, {width}]. The file was changed after the save: save the checkpoint again."
            )

    def read(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return PackedTable(self.rows.read().to(device), self.record.format, self.record.dim, dtype)
