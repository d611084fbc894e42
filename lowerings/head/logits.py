"""The lowering of `head_logits`: the matmul for few tokens, and one kernel that corrects it."""

import torch
from torch import Tensor

from fp8_compile.compat import inductor
from fp8_compile.config import devices
from fp8_compile.config.weight_format import PLAIN_FP8
from fp8_compile.lowerings.common.launch import kernels
from fp8_compile.lowerings.matmul import small_batch
from fp8_compile.lowerings.matmul.blockwise import aligned
from fp8_compile.ops.head import logits
from fp8_compile.ops.library import define

# Eight float32 logits fill a sector of memory. A program then holds eight pieces of rows at a time.
_GROUPS_OF_PROGRAM, _COLUMNS, _WARPS = 8, 2048, 8


def _launch(
    x: Tensor,
    weight: Tensor,
    data: Tensor,
    scale: Tensor,
    centre: Tensor,
    bias: Tensor | None,
    most_tokens: int | None,
) -> Tensor:
    if not len(x) or (most_tokens is not None and len(x) > most_tokens):
        return logits.in_high_precision(x, weight, bias)
    (n_words, width), facts = weight.shape, devices.facts(x.device)
    x, bias = aligned(x), None if bias is None else aligned(bias)
    parts = [aligned(data).view(facts.in_kernels(data.dtype))], [aligned(scale)], [bias]
    groups, out = logits.group_count(n_words), x.new_empty(len(x), n_words)
    with torch.cuda.device_of(x):
        (rough,) = small_batch.launch(x, None, *parts, torch.float32, None, PLAIN_FP8, facts)
        programs = len(x) * groups // _GROUPS_OF_PROGRAM
        kernels("head.logits_kernels").fp8_correct_logits[(programs,)](
            *(x, aligned(weight), aligned(centre), bias, rough, out),
            N=n_words,
            K=width,
            GROUPS=groups,
            DEPTH=devices.next_power_of_two(-(-n_words // groups)),
            BLOCK_GROUPS=_GROUPS_OF_PROGRAM,
            BLOCK_K=min(_COLUMNS, devices.next_power_of_two(width)),
            num_warps=_WARPS,
        )
    return out


# The token count picks the way as the call runs, so that a new count costs no compile.
lower = inductor.fallback_handler(
    define("launch_head_logits", logits.SCHEMA, _launch, logits.shapes), add_to_fallback_set=False
)
