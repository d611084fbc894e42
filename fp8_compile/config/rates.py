"""The speeds of a card, from which `passes/cost_model.py` estimates the time of an op."""

from typing import NamedTuple


class Rates(NamedTuple):
    """These are an H100's. `python -m benchmarks.fit` measures them on another card."""

    # Multiplications in a microsecond: of 16-bit floats, and of FP8 in each kind of matmul.
    plain: float = 3.75e8
    fp8: float = 8.53e8
    blocks: float = 5.71e8
    few_tokens: float = 2.09e8
    weight_only: float = 1.28e8
    # The same for attention with heads of 128, in 16-bit floats and in FP8.
    attention: float = 3.3e8
    fp8_attention: float = 4.9e8
    # A matmul with fewer results, or a weight with fewer rows, leaves a part of the card idle and
    # takes as long as with these.
    plain_results: float = 4.15e5
    fp8_results: float = 8.89e5
    blocks_results: float = 1.18e6
    few_token_rows: float = 1690
    # Scaling and storing an FP8 result takes as long as adding this much to K.
    fp8_terms: float = 407
    # Bytes in a microsecond.
    bytes: float = 2.58e6
    # Measured in passes over a tensor: the cost of a separate amax kernel, the saving of a fused
    # quantize, and the saving for each part of a merged grad_input.
    again: float = 0.834
    fused: float = 1.42
    added: float = 3.38
    # The GPU's fixed microseconds for a quantize kernel, for each kind of matmul, and for checking
    # a graph's cached FP8 copies.
    launch: float = 0.777
    plain_launch: float = 3.01
    fp8_launch: float = 4.73
    few_token_launch: float = 3.5
    refresh: float = 5.08
    # The host's microseconds in training: for a step of one graph, for each kind of matmul, for a
    # quantize kernel and for any other op.
    host_call: float = 418
    host_plain: float = 52.8
    host_fp8: float = 60
    host_blocks: float = 227
    host_kernel: float = 33.1
    host_other: float = 49
