"""The cases for the kernels of attention."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from fp8_compile.check.cases.common import BF16, Case, Outcome, compiled
from fp8_compile.config import devices
from fp8_compile.ops.attention.operands import attention, operands

# A score that differs in its last bits can move a weight by a whole step of e4m3.
_ONE_STEP = 2**-5


def cases(facts: devices.Device, thorough: bool) -> Iterator[tuple[str, Case]]:
    if facts.native:
        yield "attention", partial(attend, 128, False)
    if facts.native and thorough:
        yield "attention with a mask", partial(attend, 64, True)


def attend(width: int, is_masked: bool, device: torch.device) -> Iterator[Outcome]:
    """Two heads of queries share their keys. Attention is causal unless it has a mask."""
    sizes = (2, 140), (1, 270), (1, 270)
    query, key, value = ((torch.randn(1, *size, width) + 0.5).to(device, BF16) for size in sizes)
    mask = torch.zeros(270).masked_fill(torch.rand(270) < 0.3, -math.inf).to(device, BF16)
    settings: Any = {"scale": width**-0.5, "is_causal": not is_masked, "order": [0, 2, 1, 3]}

    given = operands(query, key, value, mask if is_masked else None, **settings)
    yield compiled(lambda *args: attention(*args), *given, tolerance=_ONE_STEP)
