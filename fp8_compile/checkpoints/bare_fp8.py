"""FP8 files with no `quantization_config`, as they are passed around for diffusion models.

Either each tensor was simply cast to FP8, or each weight has one `scale_weight` beside it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fp8_compile.checkpoints.files import Entry
from fp8_compile.checkpoints.saved_weight import SavedWeight, check_scale
from fp8_compile.config.recipes import RECIPES, Matmul, Operand, Recipe
from fp8_compile.config.weight_format import Scheme

SCALE = "scale_weight"
# An empty tensor under this key marks a file with such scales.
MARK = "scaled_fp8"

_E5M2 = Matmul(left=Operand(), right=Operand(dtype="e5m2"))
_SCHEMES: dict[object, Scheme] = {
    torch.float8_e4m3fn: Scheme(recipe=RECIPES["rowwise"]),
    torch.float8_e5m2: Scheme(recipe=Recipe(output=_E5M2, grad_input=None, grad_weight=None)),
}


def bare_tensor(data: Entry, scale: Entry | None, is_linear: bool) -> SavedWeight | Entry:
    """A linear's weight keeps its bytes, with the scale in each row. Others become float32."""
    if scale is not None:
        check_scale(scale, (1,), _SCHEMES[torch.float8_e4m3fn])

    def factor() -> Tensor:
        return torch.ones(()) if scale is None else scale.read().float().reshape(())

    if not (is_linear and data.dtype in _SCHEMES and len(data.shape) == 2):
        return replace(data, dtype=torch.float32, read=lambda: data.read().float() * factor())
    shape = data.shape[0], 1
    scales = replace(data, shape=shape, dtype=torch.float32, read=lambda: factor().repeat(shape))
    return SavedWeight(data, scales, None, _SCHEMES[data.dtype])
