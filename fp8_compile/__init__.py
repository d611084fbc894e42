"""Train and serve an unmodified model in FP8: `torch.compile(model, backend="fp8")`."""

from fp8_compile import backend as _backend
from fp8_compile.all_gather import enable_fp8_all_gather_
from fp8_compile.capturing import capture
from fp8_compile.checkpoints.loading import load_checkpoint
from fp8_compile.checkpoints.saving import save_checkpoint
from fp8_compile.embeddings.packing import pack_rows, unpack_rows
from fp8_compile.embeddings.tbe import TableBatchedEmbedding
from fp8_compile.embeddings.tbe_arguments import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
    SparseType,
)
from fp8_compile.enabling import enable
from fp8_compile.explaining import explain
from fp8_compile.quantizing import quantize_
from fp8_compile.recipes import Matmul, Operand, Recipe
from fp8_compile.weight_cache import invalidate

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
    "enable",
    "enable_fp8_all_gather_",
    "explain",
    "invalidate",
    "load_checkpoint",
    "pack_rows",
    "quantize_",
    "save_checkpoint",
    "unpack_rows",
]

_backend.register()
