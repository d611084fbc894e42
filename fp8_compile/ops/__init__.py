"""The `torch.ops.fp8` ops: each family's schemas, shapes and references in plain torch."""
