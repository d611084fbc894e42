"""The lowering of serving_mm: our kernel for few tokens, or a choice made as the call runs."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fp8_compile.compat import aot, inductor
from fp8_compile.compat.inductor import TensorBox
from fp8_compile.compat.modules import call_vendor_scaled_mm, tree_map_only
from fp8_compile.config import devices
from fp8_compile.config.devices import MatmulTile
from fp8_compile.config.recipes import SHORT_K
from fp8_compile.config.weight_format import Format
from fp8_compile.lowerings.common.launch import kernels
from fp8_compile.lowerings.matmul import blockwise, long_sums
from fp8_compile.lowerings.matmul.blockwise import aligned
from fp8_compile.lowerings.matmul.scaled_mm import vendor_scales
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops.library import define

_MOST_WEIGHTS = 3
_DEQUANTIZE_BLOCK = 2048
_ALL_ROWS = 2**30
_MOST_SPLITS = 4
# No tile takes more of K in a step.
_LONGEST_STEP = 256


def serving_mm(left: TensorBox, left_scale: TensorBox | None, *args: Any) -> Sequence[TensorBox]:
    tokens, device = left.get_size()[0], left.get_device_or_error()
    if not sympy.sympify(tokens).is_number:
        # A guard on the token count would cost a recompile, so the kernel is chosen at run time.
        return inductor.fallback_handler(by_token_count, add_to_fallback_set=False)(
            left, left_scale, *args
        )
    left, rights, scales, biases, dtype, fast_accum, format = tree_map_only(
        TensorBox, lambda x: inductor.in_memory(inductor.contiguous(x)), [left, *args]
    )
    left_scale = None if left_scale is None else inductor.in_memory(left_scale)
    facts, parsed = devices.facts(device), Format.parse(format)
    widths = [int(right.get_size()[0]) for right in rights]
    splits = _splits(left, widths, left_scale is None, parsed, facts)
    kind = dtype if splits == 1 else torch.float32
    outs = [inductor.empty([splits * tokens, width], kind, device) for width in widths]
    programs, warps, arguments = _plan(
        left, left_scale, rights, scales, biases, outs, fast_accum, parsed, facts, splits
    )
    if facts.overlaps_launches and _should_overlap(inductor.current_node().graph):
        inductor.overlap_launches()
        arguments["OVERLAPS"] = True
    kernel = kernels("matmul.small_batch_kernels").fp8_few_token_mm
    written = [f"out{index}_ptr" for index in range(len(outs))]
    inductor.launch(kernel, programs, warps, written, **arguments)
    return outs if splits == 1 else [_added_up(out, splits, dtype) for out in outs]


def _should_overlap(graph: fx.Graph) -> bool:
    """Whether our kernel runs all its FP8 matmuls, and has row or tensor scales for their inputs.

    We cannot see when the vendor's kernel reads scales. Weight-only and block-scaled matmuls have
    smaller tiles, and take longer with an early start.
    """
    own, others = (
        graph.find_nodes(op="call_function", target=op)
        for op in (linear_ops.serving_mm, linear_ops.scaled_mm)
    )
    for node in own:
        given, tokens = aot.named_arguments(node), node.meta["val"][0].size(0)
        if given["left_scale"] is None or given["format"] or not isinstance(tokens, int):
            return False
    return not others


def _splits(
    left: Any, widths: Sequence[int], is_weight_only: bool, format: Format, facts: devices.Device
) -> int:
    """Into how many parts to cut K, where a narrow weight would leave processors idle."""
    (tokens, k_size), splits = map(int, left.shape), 1
    tile = _tile(tokens, facts.tiles(is_weight_only))
    programs, places = _programs(tokens, widths, tile), devices.processor_count(left.get_device())
    # A program that decodes or scales in each step waits for that, so it takes several to keep a
    # processor busy. A tall tile has more sums to write, which leaves less to gain.
    waits = bool(facts.pairs(is_weight_only) and (is_weight_only or format.block))
    if waits:
        places *= 3 if tile.m <= 32 else 2
    while splits < _MOST_SPLITS and k_size % (2 * splits * _LONGEST_STEP) == 0:
        # Adding up the parts takes time too, so a short K is cut only if most processors idle.
        idle = places // max(1, programs * splits)
        if idle < 2 or k_size // splits <= (SHORT_K if waits or idle >= 4 else 4 * SHORT_K):
            break
        splits *= 2
    return splits


def _added_up(parts: TensorBox, splits: int, dtype: torch.dtype) -> TensorBox:
    """The sum of the splits' results. Inductor works it out in the kernel that reads it."""
    tokens = parts.get_size()[0] // splits
    each = (inductor.rows_of(parts, split * tokens, tokens) for split in range(splits))
    total = functools.reduce(inductor.lowerings[torch.ops.aten.add], each)
    return inductor.lowerings[torch.ops.prims.convert_element_type](total, dtype)


def _tile(tokens: int, tiles: Sequence[MatmulTile]) -> MatmulTile:
    return next((tile for tile in tiles if tokens <= tile.m), tiles[-1])


def _programs(tokens: int, widths: Sequence[int], tile: MatmulTile) -> int:
    return -(-tokens // tile.m) * sum(-(-width // tile.n) for width in widths)


def _plan(
    left: Any,
    left_scale: Any,
    rights: Sequence[Any],
    scales: Sequence[Any],
    biases: Sequence[Any],
    outs: Sequence[Any],
    fast_accum: bool | None,
    format: Format,
    facts: devices.Device,
    splits: int = 1,
) -> tuple[int, int, dict[str, Any]]:
    """Programs, warps and arguments of a launch, on tensors or on Inductor's buffers."""
    tokens, k_size = map(int, left.shape)
    widths = [int(right.shape[0]) for right in rights]
    tile = _tile(tokens, facts.tiles(weight_only=left_scale is None))
    if (pairs := facts.pairs(weight_only=left_scale is None)) and not format.is_mxfp8:
        device = left.device if isinstance(left, Tensor) else left.get_device()
        is_crowded = splits * _programs(tokens, widths, tile) > devices.processor_count(device)
        tile = _tile(tokens, [pair[is_crowded] for pair in pairs])
    if left.dtype == torch.float32:
        # Float32 is multiplied outside the tensor cores, with the whole tile in registers. With a
        # larger N, Triton 3.6 would round it to TF32 for the tensor cores of some cards.
        tile = tile._replace(n=min(tile.n, 32), k=min(tile.k, 64))
    step, block = tile.k, format.block
    if format.is_mxfp8 and facts.mx and left_scale is not None:
        rows = max(tile.n, facts.mx_rows)
        step, tile = max(128, step * tile.n // rows), tile._replace(n=rows)
    elif block:
        step = min(step, block[1] & -block[1])
    token_stride, step_stride = _strides(left_scale)
    arguments = {
        "x_ptr": left,
        "x_scale_ptr": left_scale,
        "n_tokens": tokens,
        "K": k_size,
        "x_scale_token_stride": token_stride,
        "x_scale_step_stride": step_stride,
        **_decoding(rights[0], scales[0], format),
        "RUN": -1 if left_scale is None or block else long_sums.fast_run(fast_accum, facts, k_size),
        "BLOCK_M": tile.m,
        "BLOCK_N": tile.n,
        "BLOCK_K": step,
        "STAGES": tile.stages,
        "SPLITS": splits,
        "OVERLAPS": False,
    }
    for index in range(_MOST_WEIGHTS):
        is_used = index < len(rights)
        for name, parts in (("weight", rights), ("scale", scales), ("bias", biases), ("out", outs)):
            arguments[f"{name}{index}_ptr"] = parts[index] if is_used else None
        arguments[f"N{index}"] = widths[index] if is_used else 0
    return splits * _programs(tokens, widths, tile), tile.warps, arguments


def _strides(scale: Any) -> Sequence[Any]:
    if scale is None or len(scale.shape) == 1:
        return 0, 0
    return scale.stride() if isinstance(scale, Tensor) else scale.get_stride()


def _decoding(data: Any, scale: Any, format: Format) -> dict[str, int]:
    """The kernels' arguments that say how to read a weight's data and scales."""
    rows, columns = format.block or (1 if len(scale.shape) == 2 else _ALL_ROWS, 0)
    return {
        "SCALE_ROWS": rows,
        "SCALE_COLUMNS": columns,
        "E8M0": format.scale == "e8m0",
        "E4M3_BYTES": format.is_e4m3_bytes(data.dtype),
    }


def run_by_token_count(left: Tensor, left_scale: Tensor | None, *args: Any) -> list[Tensor]:
    left, rights, scales, biases, dtype, fast_accum, format = tree_map_only(
        Tensor, aligned, [left, *args]
    )
    facts, weights = devices.facts(left.device), list(zip(rights, scales, biases, strict=True))
    with torch.cuda.device_of(left), torch.autocast(left.device.type, enabled=False):
        if left.size(0) > facts.own_tokens(left_scale is None, max(map(len, rights)), bool(format)):
            if left_scale is None:
                return [F.linear(left, dequantize(w, s, left, format), b) for w, s, b in weights]
            if format:
                return [blockwise.run(left, left_scale, *x, dtype, format) for x in weights]
            left_scale = aligned(left_scale)
            kinds = [vendor_scales(left, left_scale, *weight, dtype) for weight in weights]
            if all(kinds):
                return [
                    _vendor_mm(left, left_scale, *weight, dtype, fast_accum, kind)
                    for weight, kind in zip(weights, kinds, strict=True)
                ]
        given = rights, scales, biases, dtype, fast_accum, Format.parse(format), facts
        return launch(left, left_scale, *given)


def launch(left: Tensor, left_scale: Tensor | None, *args: Any) -> list[Tensor]:
    """Our kernel, on aligned tensors of the current device. `args` are as for `_plan`."""
    rights, scales, biases, dtype, *settings = args
    outs = [left.new_empty(left.size(0), right.size(0), dtype=dtype) for right in rights]
    programs, warps, arguments = _plan(left, left_scale, rights, scales, biases, outs, *settings)
    if programs:
        kernels("matmul.small_batch_kernels").fp8_few_token_mm[(programs,)](
            **arguments, num_warps=warps
        )
    return outs


by_token_count = define(
    "mm_by_token_count", linear_ops.SERVING_SCHEMA, run_by_token_count, linear_ops.serving_shapes
)


def _vendor_mm(*args: Any) -> Tensor:
    left, left_scale, right, right_scale, bias, dtype, fast_accum, kind = args
    scales = left_scale, right_scale
    if kind == "rowwise":
        scales = (
            left_scale.expand(left.size(0), 1).contiguous(),
            right_scale.expand(right.size(0), 1).contiguous().T,
        )
    products = left.numel() * right.size(0)
    fast_accum = long_sums.choose(fast_accum, devices.facts(left.device), products, left.size(1))
    out = call_vendor_scaled_mm(
        left, right.T, *scales, bias, out_dtype=dtype, use_fast_accum=fast_accum is not False
    )
    if fast_accum is None:
        long_sums.correct(left, left_scale, right, right_scale, bias, out)
    return out


def dequantize(data: Tensor, scale: Tensor, x: Tensor, format: str | None) -> Tensor:
    weight = x.new_empty(data.size(0), x.size(1))
    kernels("matmul.small_batch_kernels").fp8_dequantize[
        (data.size(0) * -(-x.size(1) // _DEQUANTIZE_BLOCK),)
    ](
        data,
        scale,
        weight,
        K=x.size(1),
        **_decoding(data, scale, Format.parse(format)),
        LARGEST=torch.finfo(x.dtype).max,
        BLOCK=_DEQUANTIZE_BLOCK,
    )
    return weight
