"""Train and serve an unmodified model in FP8: `torch.compile(model, backend="fp8")`."""

from fp8_compile import backend as _backend
from fp8_compile.explaining import explain
from fp8_compile.packing import pack_rows, unpack_rows
from fp8_compile.recipes import Matmul, Operand, Recipe
from fp8_compile.report import capture
from fp8_compile.tbe import TableBatchedEmbedding
from fp8_compile.tbe_arguments import BoundsCheckMode, EmbeddingLocation, PoolingMode, SparseType

__all__ = [
    "BoundsCheckMode",
    "EmbeddingLocation",
    "Matmul",
    "Operand",
    "PoolingMode",
    "Recipe",
    "SparseType",
    "TableBatchedEmbedding",
    "capture",
    "explain",
    "pack_rows",
    "unpack_rows",
]

_backend.register()
