"""Packed embedding tables: their row formats, look-ups in them, and the table-batched module."""
