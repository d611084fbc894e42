"""Inductor lowerings of the `fp8` ops, and their Triton kernels.

Inductor copies the source of a kernel that it launches into the code that it generates. Such a
kernel can therefore name only `tl` and other Triton functions, and no constant of its module.
"""

import functools
from typing import Any

from fp8_compile.compat import inductor
from fp8_compile.config import devices
from fp8_compile.lowerings import attention, embedding, experts, head, matmul, quantize
from fp8_compile.lowerings.common.launch import Lowering

LOWERINGS = {
    op: lowering
    for folder in (quantize, matmul, experts, head, attention, embedding)
    for op, lowering in folder.LOWERINGS.items()
}


@functools.cache
def register() -> None:
    for op, lowering in LOWERINGS.items():
        _register(op, lowering)


def _register(op: Any, lowering: Lowering) -> None:
    """Lower to Triton on a device that can run it, and to the op's reference elsewhere."""
    call_reference = inductor.fallback_handler(op, add_to_fallback_set=False)

    @inductor.register_lowering(op, type_promotion_kind=None)
    def lower(x: Any, *args: Any) -> Any:
        facts = devices.facts((x[0] if isinstance(x, list) else x).get_device())
        can_run = facts.native if lowering.needs_fp8 else facts.runs_triton
        return (lowering.lower if can_run else call_reference)(x, *args)
