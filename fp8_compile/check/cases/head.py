"""The cases for the kernels of a head that is fused with its loss."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fp8_compile.check.cases.common import BF16, ROWS, Case, Outcome, compiled, quantized
from fp8_compile.config import devices
from fp8_compile.ops.head.loss import head_softmax

# A logit that is rounded the other way can move a probability by a whole step of e5m2.
_ONE_STEP = 2**-3


def cases(facts: devices.Device, thorough: bool) -> Iterator[tuple[str, Case]]:
    if facts.native:
        yield "head", partial(softmax, None)
    if facts.native and thorough:
        yield "head with a cap and a bias", partial(softmax, 5.0)


def softmax(cap: float | None, device: torch.device) -> Iterator[Outcome]:
    facts = devices.facts(device)
    x, weight = torch.randn(75, 48).to(device, BF16), (torch.randn(301, 48) / 8).to(device, BF16)
    bias = cap and torch.randn(301).to(device, BF16)
    offset, target = torch.randn(75).to(device, BF16), torch.randint(301, (75,), device=device)
    dither = 1 - torch.rand(75, device=device) / 2
    weight_t, input_t = (quantized(y.T, ROWS)[0] for y in (weight, x))

    def function(*operands: Tensor) -> tuple[Tensor, ...]:
        return head_softmax(*operands, 0.5, cap, weight_t, facts.e4m3, facts.e5m2, input_t)

    yield compiled(function, x, weight, bias, offset, target, dither, tolerance=_ONE_STEP)
