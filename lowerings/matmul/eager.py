"""A linear by a quantized weight, in a call that is not compiled."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_compile.compat.modules import call_vendor_scaled_mm
from fp8_compile.config import devices
from fp8_compile.config.recipes import FAST_K
from fp8_compile.config.weight_format import Format
from fp8_compile.lowerings.common.launch import kernels
from fp8_compile.lowerings.matmul import small_batch
from fp8_compile.lowerings.matmul.blockwise import aligned
from fp8_compile.lowerings.matmul.scaled_mm import vendor_scales
from fp8_compile.ops.linear_reference import padded, scale_shape

# The columns that a program takes at a time, and the rows where a scale covers fewer columns.
_COLUMNS, _BLOCK_ROWS = 4096, 32
# With fewer multiplications, a fast sum saves the GPU less than its two launches cost the host.
_LEAST_FAST_PRODUCTS = 2**38

# Takes x, data, scale and bias, and gives x @ (data * scale).T + bias.
Linear = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def plan_linear(
    x: Tensor,
    data: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    format: Format,
    is_weight_only: bool,
) -> Linear:
    """The linear for any operands that have the sizes, types and device of these. It keeps none."""
    facts, size = devices.facts(x.device), (*x.shape[:-1], len(data))
    x = x.flatten(0, -2)

    def ready(x: Tensor, data: Tensor, scale: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
        data = aligned(data) if facts.native else aligned(data).view(torch.uint8)
        return aligned(x), data, aligned(scale), None if bias is None else aligned(bias)

    with torch.cuda.device_of(x):
        if is_weight_only and len(x) <= facts.few_tokens(True, len(data)):
            multiply = _few_tokens(*ready(x, data, scale, bias), format=format, size=size)
        else:
            of_matrix = _many_tokens(aligned(x), data, scale, bias, format, is_weight_only)

            def multiply(x: Tensor, *others: Any) -> Tensor:  # type: ignore[misc]
                # Autograd would refuse a later write to a view that was made under `no_grad`.
                return of_matrix(x.flatten(0, -2), *others).view(size).detach()

    def linear(*operands: Any) -> Tensor:
        return multiply(*ready(*operands))

    def on_own_device(*operands: Any) -> Tensor:
        with torch.cuda.device_of(operands[0]):
            return linear(*operands)

    return linear if torch.cuda.device_count() == 1 else on_own_device


def _few_tokens(*operands: Any, format: Format, size: Sequence[int]) -> Linear:
    """The kernel takes only addresses, so its input and its result need not be matrices."""
    x, data, scale, bias = operands
    out = x.new_empty(len(x), len(data))
    settings = None, format, devices.facts(x.device)
    plan = small_batch._plan(x, None, [data], [scale], [bias], [out], *settings)
    launch = _direct(
        kernels("matmul.small_batch_kernels").fp8_few_token_mm, *plan, [*operands, out]
    )

    def multiply(*operands: Any) -> Tensor:
        launch(*operands, out := operands[0].new_empty(size))
        return out

    return multiply


def _many_tokens(
    x: Tensor,
    data: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    format: Format,
    is_weight_only: bool,
) -> Linear:
    facts, dtype = devices.facts(x.device), x.dtype
    is_fast = x.size(1) <= FAST_K and x.numel() * len(data) >= _LEAST_FAST_PRODUCTS
    quantize: Callable[[Tensor], tuple[Tensor, Any]] = (
        (lambda x: (x, None)) if is_weight_only else _quantizer(x, format.by_single_rows())
    )

    def by_any_kernel(x: Tensor, data: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        settings = dtype, None if is_fast else False, format.text
        return small_batch.run_by_token_count(*quantize(x), [data], [scale], [bias], *settings)[0]

    def by_vendor(x: Tensor, data: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        left, left_scale = quantize(x)
        return call_vendor_scaled_mm(
            left, data.T, left_scale, scale.T, bias, out_dtype=dtype, use_fast_accum=False
        )

    # This is what `run_by_token_count` would find in each call, for a prompt under `rowwise`.
    is_usual = (
        not (is_weight_only or is_fast or format.block)
        and scale.dim() == 2
        and len(x) > facts.own_tokens(False, len(data), False)
        and vendor_scales(*quantize(x), data, scale, bias, dtype) == "rowwise"
    )
    return by_vendor if is_usual else by_any_kernel


def _quantizer(x: Tensor, format: Format) -> Callable[[Tensor], tuple[Tensor, Any]]:
    """With a scale for each token, or for each of the format's blocks."""
    (n_rows, n_columns), facts = x.shape, devices.facts(x.device)
    sizes = (n_rows, padded(n_columns)), scale_shape(x.shape, True, format)

    def empty(x: Tensor) -> tuple[Tensor, Tensor]:
        data = x.new_empty(sizes[0], dtype=facts.e4m3)
        return data, x.new_empty(sizes[1], dtype=format.scale_dtype)

    own, tensors = kernels("matmul.eager_kernels"), (x, *empty(x))
    given = [*tensors, n_rows, n_columns, torch.finfo(facts.e4m3).max, facts.truncates]
    if format.block:
        kernel, programs, warps = own.fp8_quantize_runs, -(-n_rows // _BLOCK_ROWS) * sizes[1][1], 4
        given += format.scale == "e8m0", _BLOCK_ROWS, format.block[1]
    else:
        kernel, programs, warps = own.fp8_quantize_tokens, n_rows, 8
        given.append(_COLUMNS)
    arguments = dict(zip(kernel.arg_names, given, strict=True))
    launch = _direct(kernel, programs, warps, arguments, tensors)

    def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
        launch(x, *(results := empty(x)))
        return results

    return quantize


def _direct(
    kernel: Any, programs: int, warps: int, arguments: Mapping[str, Any], tensors: Sequence[Any]
) -> Callable[..., None]:
    """This launch as a function of other aligned tensors, which take the places of `tensors`.

    It skips Triton's search for the compiled kernel, which takes longer than the launch itself.
    """
    run = kernel.warmup(**arguments, grid=(programs,), num_warps=warps)[programs, 1, 1]
    values, ids = [arguments[name] for name in kernel.arg_names], list(map(id, tensors))
    places = [(i, ids.index(id(x))) for i, x in enumerate(values) if isinstance(x, Tensor)]
    constants = [None if isinstance(x, Tensor) else x for x in values]

    def launch(*tensors: Any) -> None:
        values = constants.copy()
        for place, index in places:
            values[place] = tensors[index]
        run(*values)

    return launch
