"""Train and serve an unmodified model in FP8: `torch.compile(model, backend="fp8")`."""

from fp8_compile.backend.capture import capture
from fp8_compile.backend.entry import register as _register
from fp8_compile.backend.weight_cache import invalidate
from fp8_compile.checkpoints.loading import load_checkpoint
from fp8_compile.checkpoints.saving import save_checkpoint
from fp8_compile.config.recipes import Matmul, Operand, Recipe
from fp8_compile.embeddings.tbe import TableBatchedEmbedding
from fp8_compile.embeddings.tbe_arguments import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
    SparseType,
)
from fp8_compile.model.all_gather import enable_fp8_all_gather_
from fp8_compile.model.quantize import dequantize_, quantize_
from fp8_compile.ops.embedding.packing import pack_rows, unpack_rows
from fp8_compile.tools.enable import enable
from fp8_compile.tools.explain import explain
from fp8_compile.tools.export import export
from fp8_compile.tools.from_pretrained import from_pretrained
from fp8_compile.tools.libraries import register as _register_with_libraries
from fp8_compile.tools.summarize import summarize

# pyproject.toml reads the version from this line.
__version__ = "0.1.0"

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
    "dequantize_",
    "enable",
    "enable_fp8_all_gather_",
    "explain",
    "export",
    "from_pretrained",
    "invalidate",
    "load_checkpoint",
    "pack_rows",
    "quantize_",
    "save_checkpoint",
    "summarize",
    "unpack_rows",
]

_register()
_register_with_libraries()
