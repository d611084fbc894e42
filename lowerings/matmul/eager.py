"""A linear by a quantized weight, in a call that is not compiled."""

import torch
from torch import Tensor

from fp8_compile.config import devices
from fp8_compile.config.recipes import FAST_K
from fp8_compile.config.weight_format import Format
from fp8_compile.lowerings.common.launch import kernels
from fp8_compile.lowerings.matmul import small_batch
from fp8_compile.lowerings.matmul.blockwise import aligned
from fp8_compile.ops.linear_reference import padded, scale_shape

# The columns that a program takes at a time, and the rows where a scale covers fewer columns.
_COLUMNS, _BLOCK_ROWS = 4096, 32


def linear(
    x: Tensor,
    data: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    format: Format,
    is_weight_only: bool,
) -> Tensor:
    """x @ (data * scale).T + bias."""
    facts = devices.facts(x.device)
    x, data = aligned(x), aligned(data)
    weight = [data if facts.native else data.view(torch.uint8)], [aligned(scale)]
    rest = [None if bias is None else aligned(bias)], x.dtype
    with torch.cuda.device_of(x):
        if is_weight_only and len(x) <= facts.few_tokens(True, len(data)):
            return small_batch.launch(x, None, *weight, *rest, None, format, facts)[0]
        left = (x, None) if is_weight_only else _quantized(x, format.by_single_rows(), facts)
    fast_accum = None if x.size(1) <= FAST_K else False
    return small_batch.run_by_token_count(*left, *weight, *rest, fast_accum, format.text)[0]


def _quantized(x: Tensor, format: Format, facts: devices.Device) -> tuple[Tensor, Tensor]:
    """With a scale for each token, or for each of the format's blocks."""
    (n_rows, n_columns), own = x.shape, kernels("matmul.eager_kernels")
    data = x.new_empty(n_rows, padded(n_columns), dtype=facts.e4m3)
    scale = x.new_empty(scale_shape(x.shape, True, format), dtype=format.scale_dtype)
    given = x, data, scale, n_rows, n_columns, torch.finfo(facts.e4m3).max, facts.truncates
    if format.block:
        programs = -(-n_rows // _BLOCK_ROWS) * scale.size(1)
        own.fp8_quantize_runs[(programs,)](
            *given, format.scale == "e8m0", _BLOCK_ROWS, format.block[1]
        )
    else:
        own.fp8_quantize_tokens[(n_rows,)](*given, _COLUMNS, num_warps=8)
    return data, scale
