"""A `TableBatchedEmbedding` that was pickled in format version 1 names these classes here."""

from fp8_compile.config.row_formats import Codec, RowLayout

__all__ = ["Codec", "RowLayout"]
