"""The cases for the kernels of a head: fused with its loss, and read from its FP8 copy."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fp8_compile.check.cases.common import BF16, ROWS, Case, Outcome, compiled, quantized
from fp8_compile.config import devices
from fp8_compile.ops.head.logits import centred_copy, head_logits
from fp8_compile.ops.head.loss import head_softmax

# A logit that is rounded the other way can move a probability by a whole step of e5m2.
_ONE_STEP = 2**-3


def cases(facts: devices.Device, thorough: bool) -> Iterator[tuple[str, Case]]:
    yield "head's logits", partial(logits, BF16, False)
    if thorough:
        yield "head's logits with a bias", partial(logits, torch.float16, True)
    if facts.native:
        yield "head", partial(softmax, None)
    if facts.native and thorough:
        yield "head with a cap and a bias", partial(softmax, 5.0)


def logits(dtype: torch.dtype, has_bias: bool, device: torch.device) -> Iterator[Outcome]:
    x, weight = torch.randn(2, 72).to(device, dtype), torch.randn(601, 72) + torch.randn(72) / 2
    weight, bias = (
        weight.to(device, dtype),
        torch.randn(601).to(device, dtype) if has_bias else None,
    )
    copy = centred_copy(weight, devices.facts(device).e4m3)

    def function(*operands: Tensor) -> Tensor:
        return head_logits(*operands, bias, None)

    yield compiled(function, x, weight, *copy, tolerance=torch.finfo(dtype).eps)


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
