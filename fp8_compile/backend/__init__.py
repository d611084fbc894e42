"""The `fp8` backend of `torch.compile`, its caches and its record of what ran."""

from fp8_compile.backend.entry import backend

# The package's entry point names `fp8_compile.backend:backend`.
__all__ = ["backend"]
