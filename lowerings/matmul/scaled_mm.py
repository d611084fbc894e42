"""The lowering of scaled_mm: the vendor's kernel or our Triton template."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8_compile.compat import inductor
from fp8_compile.compat.inductor import TensorBox
from fp8_compile.config import devices
from fp8_compile.lowerings.matmul import blockwise, long_sums
from fp8_compile.lowerings.quantize.inductor_ir import is_rowwise
from fp8_compile.ops.linear_reference import ALIGNMENT
from fp8_compile.ops.stacked import stacked


def scaled_mm(
    left: TensorBox,
    left_scale: TensorBox,
    right: TensorBox,
    right_scale: TensorBox,
    bias: TensorBox | None,
    dtype: torch.dtype,
    fast_accum: bool | None,
    format: str | None = None,
) -> TensorBox:
    if format:
        call = inductor.fallback_handler(blockwise.block_mm, add_to_fallback_set=False)
        return call(left, left_scale, right, right_scale, bias, dtype, format)
    device = left.get_device_or_error()
    layout = inductor.contiguous_layout([left.get_size()[0], right.get_size()[0]], dtype, device)
    vendor = vendor_scales(left, left_scale, right, right_scale, bias, dtype)
    if vendor == "rowwise":
        left_scale, right_scale = _per_row(left_scale, left), _per_row(right_scale, right)
    # Both kernels take the arguments of torch._scaled_mm, whose right operand is [K, N].
    operands = [inductor.contiguous(x) for x in (left, right, left_scale, right_scale)]
    inputs = list(operands)
    inputs[1] = inductor.transposed(inputs[1])
    if is_rowwise(right_scale):
        inputs[3] = inductor.transposed(inputs[3])
    if bias is not None:
        inputs.append(inductor.contiguous(bias))

    fast_accum = long_sums.choose_for_node(fast_accum)
    result = _product(inputs, layout, bool(vendor), fast_accum is not False)
    if fast_accum is None:
        left, right, left_scale, right_scale = map(inductor.in_memory, operands)
        bias = None if bias is None else inductor.in_memory(inputs[4])
        long_sums.correct(left, left_scale, right, right_scale, bias, result)
    return result


def stacked_weights(matrices: list[TensorBox]) -> TensorBox:
    """The result is the weights' own memory, so Inductor must not reuse it."""
    call = inductor.fallback_handler(stacked, add_to_fallback_set=False)
    return inductor.never_written(call(matrices))


def _product(inputs: list[Any], layout: Any, suits_vendor: bool, fast_accum: bool) -> TensorBox:
    # The vendor's kernel is the faster one on large shapes, so only autotuning tries both.
    config = inductor.inductor_config
    is_tuning = config.max_autotune or config.max_autotune_gemm
    allowed = config.max_autotune_gemm_backends.upper() if is_tuning else "ATEN"
    choices = []
    if "ATEN" in allowed and suits_vendor:
        settings = {"out_dtype": layout.dtype, "use_fast_accum": fast_accum}
        choices.append(inductor.vendor_scaled_mm.bind(inputs, layout, **settings))
    if "TRITON" in allowed or not choices:
        choices.append(_template_choice(inputs, layout, fast_accum))
    if len(choices) == 1:
        return choices[0].output_node()
    return inductor.fastest("scaled_mm", choices, inputs, layout)


def vendor_scales(
    left: Any, left_scale: Any, right: Any, right_scale: Any, bias: Any, dtype: torch.dtype
) -> str | None:
    """The kind of scales to give torch._scaled_mm, or None where a build of it may be wrong.

    The arguments are tensors or Inductor buffers. For "rowwise", the caller must repeat a
    tensorwise scale for every row.
    """
    facts = devices.facts(left.device if isinstance(left, Tensor) else left.get_device())
    e4m3, columns = facts.e4m3, right.shape[0]
    if columns % ALIGNMENT != 0:  # Also where it is symbolic, and may be anything.
        return None
    if is_rowwise(left_scale) or is_rowwise(right_scale):
        # Some builds refuse another result type for row scales, and some write bfloat16 into it.
        has_types = dtype == torch.bfloat16 and left.dtype == right.dtype == e4m3
        return "rowwise" if has_types and facts.has_vendor_rows else None
    has_float32_bias = bias is not None and dtype == torch.float32
    return "tensorwise" if e4m3 in (left.dtype, right.dtype) and not has_float32_bias else None


def _per_row(scale: TensorBox, matrix: TensorBox) -> TensorBox:
    return inductor.lowerings[torch.ops.aten.expand](scale, [matrix.get_size()[0], 1])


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
    @inductor.SymbolicGridFn
    def grid(m: Any, n: Any, meta: dict[str, Any], *, cdiv: Any, min: Any) -> tuple[Any, Any, Any]:
        return min(meta["PROGRAMS"], cdiv(m, meta["BLOCK_M"]) * cdiv(n, meta["BLOCK_N"])), 1, 1

    source = (Path(__file__).parent / "scaled_mm.py.jinja").read_text()
    return inductor.TritonTemplate(name="fp8_scaled_mm", grid=grid, source=source)
