"""Lowerings of the scaled matmuls."""
