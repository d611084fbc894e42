"""A `TableBatchedEmbedding` that was pickled in format version 1 names this class here."""

from fp8_compile.ops.embedding.tbe_descriptors import Table

__all__ = ["Table"]
