"""Launch an attention kernel as the call runs, when all sizes are known."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_compile.compat import inductor
from fp8_compile.compat.inductor import TensorBox
from fp8_compile.compat.modules import tree_map_only
from fp8_compile.config import devices
from fp8_compile.lowerings.common.launch import kernels
from fp8_compile.lowerings.matmul.blockwise import aligned, tiles_of
from fp8_compile.ops.attention import operands, reference
from fp8_compile.ops.library import define, shapes_of
from fp8_compile.ops.linear_reference import unit_exponent

_HOPPER_STAGES = 4


def lower(query: TensorBox, *args: Any) -> Any:
    args = tree_map_only(TensorBox, lambda x: inductor.in_memory(inductor.contiguous(x)), args)
    return inductor.fallback_handler(by_kernel, add_to_fallback_set=False)(query, *args)


def _run(query: Tensor, *args: Any) -> Tensor:
    *tensors, n_keys, is_causal, order = tree_map_only(Tensor, aligned, args)
    query = query if query.stride(3) == 1 else query.contiguous()
    out, key, facts = reference.empty_result(query, order), tensors[1], devices.facts(query.device)
    arguments = {
        "query_strides": query.stride()[:3],
        "out_strides": out.stride()[:3],
        "n_heads": query.size(1),
        "n_queries": query.size(2),
        "n_keys": n_keys,
        "GROUP": query.size(1) // key.size(1),
        "IS_CAUSAL": is_causal,
        "WIDTH": query.size(3),
        "KEYS": reference.KEYS,
        "FP8_MAX": torch.finfo(key.dtype).max,
        "UNIT": unit_exponent(key.dtype),
        "REACH": reference.REACH,
    }
    if out.numel():
        with torch.cuda.device_of(query):
            launch = _launch_on_hopper if facts.wgmma else _launch_anywhere
            launch([query, *tensors, out], arguments, facts)
    return out


by_kernel = define("attention_by_kernel", operands.SCHEMA, _run, shapes_of.attention)


def _programs(query: Tensor, rows: int) -> tuple[int]:
    return (query.size(0) * query.size(1) * -(-query.size(2) // rows),)


def _launch_anywhere(
    tensors: Sequence[Any], arguments: dict[str, Any], facts: devices.Device
) -> None:
    tile = facts.attention_tile
    kernels("attention.attention_kernels").fp8_attention[_programs(tensors[0], tile.rows)](
        *tensors,
        **arguments,
        ROWS=tile.rows,
        ALONG_WIDTH=reference.ALONG_WIDTH,
        TRUNCATES=facts.truncates,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _launch_on_hopper(
    tensors: Sequence[Any], arguments: dict[str, Any], facts: devices.Device
) -> None:
    query, direction, key, key_scale, along, value, *rest = tensors
    sm90, keys, width = kernels("attention.attention_sm90_kernels"), reference.KEYS, query.size(3)
    sm90.fp8_hopper_attention[_programs(query, sm90.GROUPS.value * sm90.WAVE.value)](
        *(query, direction, tiles_of(key.flatten(0, 2), keys, width), key_scale),
        tiles_of(along.flatten(0, 2), keys, reference.ALONG_WIDTH),
        *(tiles_of(value.flatten(0, 2), width, keys), *rest),
        **arguments,
        STAGES=_HOPPER_STAGES,
        num_warps=4,
    )
