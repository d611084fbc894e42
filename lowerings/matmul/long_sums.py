"""Fast accumulation that stays accurate where the products along K have one sign.

Two small launches follow a fast matmul and redo its biased results. With ordinary operands, the
second exits at once. Equal blocks share compiled code and weights change, so the device decides
from the values in each call. The weight alone cannot decide: 4 to 19% of the first MLP weight's
columns lean in GPT-2, BERT and BART, while their gradients seldom do. Summing in fast runs of 512
or 1024 products was no faster than the vendor's precise kernel.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8_compile.compat import aot, inductor
from fp8_compile.config import devices
from fp8_compile.config.recipes import SHORT_K
from fp8_compile.lowerings.common.launch import kernels

# With fewer multiplications, precise sums cost less than the two launches.
LEAST_PRODUCTS = 2**35
# The rows that one program of `fp8_row_leans` takes, and the samples that it loads ahead.
_ROWS, _STAGES = 16, 5
_TILE = devices.MatmulTile(m=128, n=64, k=128, warps=4, stages=3)
# `fp8_redo_leaning_mm` splits its rows until each processor has this many programs.
_PROGRAMS = 2


def choose(
    fast_accum: bool | None, facts: devices.Device, products: int | None, k_size: Any
) -> bool | None:
    """True for a fast sum, False for a precise one, and None for a fast one that needs `correct`.

    `fast_accum` is the op's argument. `products` counts the multiplications, if that is known.
    """
    if fast_accum is not None:
        return fast_accum
    if not facts.drops_low_bits or (isinstance(k_size, int) and k_size <= SHORT_K):
        return True
    return None if products is None or products >= LEAST_PRODUCTS else False


def fast_run(fast_accum: bool | None, facts: devices.Device, k_size: Any) -> int:
    """The RUN argument of a kernel that has the registers to add up short fast sums itself."""
    return {True: -1, False: 0, None: SHORT_K}[choose(fast_accum, facts, None, k_size)]


def correct(
    left: Any,
    left_scale: Any,
    right: Any,
    right_scale: Any,
    bias: Any,
    out: Any,
    starts: Any = None,
) -> None:
    """Redo the biased results in `out`. The arguments are contiguous tensors or Inductor buffers.

    `right` may be a stack. `left` is then a stack too, or `starts` is the plan of its groups.
    """
    (group_rows, k_size), (n_groups, n_columns) = left.shape[-2:], (1, *right.shape)[-3:-1]
    launch: Callable[..., None]
    if isinstance(left, Tensor):
        device, launch = left.device, _launch_now
        leans = _leans(left, partial(left.new_empty, dtype=torch.float32), launch)
    else:
        device, launch = left.get_device_or_error(), inductor.launch
        # Matmuls that read one input share its leans.
        known, key = inductor.graph_state().setdefault("leans", {}), inductor.current_node().args[0]
        if key not in known:
            empty = partial(inductor.empty, dtype=torch.float32, device=device)
            known[key] = _leans(left, empty, launch)
        leans = known[key]
    blocks = n_groups * ((n_columns + _TILE.n - 1) // _TILE.n)
    shares = max(1, _PROGRAMS * devices.processor_count(device) // max(1, _static_or(blocks, 64)))
    shares = min(shares, max(1, -(-_static_or(group_rows, 2**20) // _TILE.m)))
    launch(
        kernels("matmul.long_sum_kernels").fp8_redo_leaning_mm,
        blocks * shares,
        _TILE.warps,
        ["out_ptr"],
        left_ptr=left,
        left_scale_ptr=left_scale,
        right_ptr=right,
        right_scale_ptr=right_scale,
        bias_ptr=bias,
        lean_ptr=leans,
        starts_ptr=starts,
        out_ptr=out,
        group_rows=group_rows,
        n_columns=n_columns,
        k_size=k_size,
        n_shares=shares,
        LEFT_ROWWISE=len(left_scale.shape) - 1,
        RIGHT_ROWWISE=len(right_scale.shape) - 1,
        LIMIT=SHORT_K,
        M=_TILE.m,
        N=_TILE.n,
        K=_TILE.k,
        STAGES=min(_TILE.stages, devices.facts(device).precise_matmul_tile.stages),
    )


def choose_for_node(fast_accum: bool | None) -> bool | None:
    """`choose` for the matmul that is being lowered, by the sizes that it was first seen with."""
    node: Any = inductor.current_node()
    result, k_size = node.meta["val"], node.args[0].meta["val"].size(-1)
    products = aot.size_hint(result.numel() * k_size)
    return choose(fast_accum, devices.facts(result.device), products, k_size)


def _leans(left: Any, empty: Callable[..., Any], launch: Callable[..., None]) -> Any:
    n_rows, k_size = math.prod(left.shape[:-1]), left.shape[-1]
    leans = empty([n_rows])
    launch(
        kernels("matmul.long_sum_kernels").fp8_row_leans,
        (n_rows + _ROWS - 1) // _ROWS,
        4,
        ["lean_ptr"],
        data_ptr=left,
        lean_ptr=leans,
        n_rows=n_rows,
        k_size=k_size,
        ROWS=_ROWS,
        STAGES=_STAGES,
    )
    return leans


def _static_or(size: Any, otherwise: int) -> int:
    return int(size) if isinstance(size, int) or size.is_number else otherwise


def _launch_now(kernel: Any, programs: int, warps: int, _: Any, /, **arguments: Any) -> None:
    kernel[(programs,)](**arguments, num_warps=warps)
