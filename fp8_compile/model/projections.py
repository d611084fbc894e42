"""Lay the quantized weights of sibling linears together, so that q, k and v can run as one."""

from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from fp8_compile.config import devices
from fp8_compile.ops.stacked import laid_together, place_of
from fp8_compile.stored.quantized_weight import QuantizedWeight

# A longer list of experts or layers is left alone, since it would be in memory twice meanwhile.
_MOST_SIBLINGS = 12


def lay_out_projections(model: nn.Module) -> None:
    """Only a graph shows which linears share an input, so this takes all of one width."""
    for module in model.modules():
        siblings: dict[Hashable, dict[int, QuantizedWeight]] = defaultdict(dict)
        for child in module.children():
            weight = dict(child.named_parameters(recurse=False)).get("weight")
            if isinstance(weight, QuantizedWeight) and _can_move(weight):
                siblings[weight.columns, weight.scheme, weight.device][id(weight)] = weight
        for group in (list(x.values()) for x in siblings.values() if 1 < len(x) <= _MOST_SIBLINGS):
            with torch.inference_mode(False):
                copies = laid_together([weight.qdata for weight in group])
            for member, copy in zip(group, copies, strict=True):
                member.qdata = copy


def _can_move(weight: QuantizedWeight) -> bool:
    data = weight.qdata
    is_usual = type(data) is Tensor and data.numel() > 0 and not data.is_meta and weight.dim() == 2
    return is_usual and devices.facts(data.device).native and place_of(data) is None
