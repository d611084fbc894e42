"""The lowering of scaled_mm: the vendor's kernel or our Triton template."""

import functools
from pathlib import Path
from typing import Any

import sympy
import torch

from fp8_compile import _torch, devices
from fp8_compile._torch import TensorBox
from fp8_compile.lowerings.pointwise import is_rowwise
from fp8_compile.reference import ALIGNMENT


def scaled_mm(
    left: TensorBox,
    left_scale: TensorBox,
    right: TensorBox,
    right_scale: TensorBox,
    bias: TensorBox | None,
    dtype: torch.dtype,
    fast_accum: bool,
) -> TensorBox:
    device = left.get_device_or_error()
    layout = _torch.contiguous_layout([left.get_size()[0], right.get_size()[0]], dtype, device)
    # Both kernels take the arguments of torch._scaled_mm, whose right operand is [K, N].
    inputs = [_torch.contiguous(x) for x in (left, right, left_scale, right_scale)]
    inputs[1] = _torch.transposed(inputs[1])
    if is_rowwise(right_scale):
        inputs[3] = _torch.transposed(inputs[3])
    if bias is not None:
        inputs.append(_torch.contiguous(bias))

    # The vendor's kernel is the faster one on large shapes, so only autotuning tries both.
    config = _torch.inductor_config
    is_tuning = config.max_autotune or config.max_autotune_gemm
    allowed = config.max_autotune_gemm_backends.upper() if is_tuning else "ATEN"
    choices = []
    if "ATEN" in allowed and _vendor_takes(inputs, dtype):
        choices.append(
            _torch.vendor_scaled_mm.bind(inputs, layout, out_dtype=dtype, use_fast_accum=fast_accum)
        )
    if "TRITON" in allowed or not choices:
        choices.append(_template_choice(inputs, layout, fast_accum))
    if len(choices) == 1:
        return choices[0].output_node()
    return _torch.fastest("scaled_mm", choices, inputs, layout)


def _vendor_takes(inputs: list[Any], dtype: torch.dtype) -> bool:
    """Whether torch._scaled_mm is right for these arguments, on every card that has FP8."""
    left, right, left_scale, right_scale, *bias = inputs
    e4m3 = devices.facts(left.get_device()).e4m3
    columns = right.get_size()[1]
    if not _torch.known(sympy.Eq(columns % ALIGNMENT, 0)):
        return False
    if is_rowwise(left_scale) != is_rowwise(right_scale):
        return False
    if is_rowwise(left_scale):
        # Some builds refuse another result type for row scales, and some write bfloat16 into it.
        return dtype == torch.bfloat16 and left.get_dtype() == right.get_dtype() == e4m3
    return e4m3 in (left.get_dtype(), right.get_dtype()) and not (bias and dtype == torch.float32)


def _template_choice(inputs: list[Any], layout: Any, fast_accum: bool) -> Any:
    facts = devices.facts(layout.device)
    tile = facts.fast_matmul_tile if fast_accum else facts.precise_matmul_tile
    return _template().generate(
        input_nodes=tuple(inputs),
        layout=layout,
        num_stages=tile.stages,
        num_warps=tile.warps,
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        BLOCK_K=tile.k,
        GROUP_M=8,
        TMA=facts.tma,
        RESULT_TYPE=str(layout.dtype).replace("torch.", "tl."),
        PROGRAMS=devices.processor_count(layout.device) if facts.tma else 2**31 - 1,
        FAST_ACCUM=fast_accum,
        LEFT_ROWWISE=is_rowwise(inputs[2]),
        RIGHT_ROWWISE=is_rowwise(inputs[3]),
        HAS_BIAS=len(inputs) == 5,
        ONE_RESULT=all(size == 1 for size in layout.size),
    )


@functools.cache
def _template() -> Any:
    @_torch.SymbolicGridFn
    def grid(m: Any, n: Any, meta: dict[str, Any], *, cdiv: Any, min: Any) -> tuple[Any, Any, Any]:
        return min(meta["PROGRAMS"], cdiv(m, meta["BLOCK_M"]) * cdiv(n, meta["BLOCK_N"])), 1, 1

    source = (Path(__file__).parent / "scaled_mm.py.jinja").read_text()
    return _torch.TritonTemplate(name="fp8_scaled_mm", grid=grid, source=source)
