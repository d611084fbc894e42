"""The speeds of a card, from which `passes/cost_model.py` estimates the time of an op."""

from typing import NamedTuple


class Rates(NamedTuple):
    """What `passes/costs.py` reckons with. `python -m benchmarks.fit` finds them for a card."""

    # Multiplications in a microsecond: of 16-bit floats, and of FP8 in each kind of matmul.
    plain: float = 3.75e8
    fp8: float = 8.53e8
    blocks: float = 5.71e8
    few_tokens: float = 2.09e8
    weight_only: float = 1.28e8
    # A matmul with fewer results, or a weight with fewer rows, leaves a part of the card idle and
    # takes as long as with these.
    plain_results: float = 4.15e5
    fp8_results: float = 8.89e5
    blocks_results: float = 1.18e6
    few_token_rows: float = 1690
    # Scaling and storing an FP8 result takes as long as so many more terms of its sum.
    fp8_terms: float = 407
    # Bytes in a microsecond.
    bytes: float = 2.58e6
    # In passes over a tensor: what an amax apart costs, what a fused quantize spares, and what a
    # merged grad_input spares for each part.
    again: float = 0.834
    fused: float = 1.42
    added: float = 3.38
    # Microseconds that cost the GPU whatever the work: a quantize kernel, each kind of matmul, and
    # keeping a graph's weights fresh.
    launch: float = 0.777
    plain_launch: float = 3.01
    fp8_launch: float = 4.73
    few_token_launch: float = 3.5
    refresh: float = 5.08
    # And the host, in training: a step of one graph, each kind of matmul, a quantize kernel and
    # any other op.
    host_call: float = 418
    host_plain: float = 52.8
    host_fp8: float = 60
    host_blocks: float = 227
    host_kernel: float = 33.1
    host_other: float = 49
