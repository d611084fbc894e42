"""Tensor subclasses for quantized weights."""

from fp8_compile.stored.quantized_weight import unpickle

# Files that `torch.save` has written name `fp8_compile.stored.unpickle`.
__all__ = ["unpickle"]
