"""Writes the steps of a `fused` program as Triton statements on float32 tiles.

The steps run in both the amax kernel and the cast kernel, and can take longer than the loads, so
they use fast approximations. `exp` is within 1e-5, and may differ from Inductor's in the last bit
of a bfloat16.
"""

import math
from collections.abc import Collection, Iterator, Mapping

from fp8_compile.ops.fused_quantize import Step

_FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "lt": "tl.where({0} < {1}, 1.0, 0.0)",
    "le": "tl.where({0} <= {1}, 1.0, 0.0)",
    "gt": "tl.where({0} > {1}, 1.0, 0.0)",
    "ge": "tl.where({0} >= {1}, 1.0, 0.0)",
    "exp": "libdevice.fast_expf({0})",
    "tanh": "libdevice.tanh({0})",
    "erf": "libdevice.erf({0})",
    "clone": "{0}",
    "neg": "{0} * -1.0",
    "abs": "tl.abs({0})",
    "reciprocal": "1.0 / {0}",
    "relu": "tl.where({0} < 0, 0.0, {0})",
    "sigmoid": "libdevice.fast_dividef(1.0, 1.0 + libdevice.fast_expf({0} * -1.0))",
    "where": "tl.where({0} != 0, {1}, {2})",
    "in_columns": "tl.where(((columns >= {2}) & (columns < {3}))[None, :], {0}, {1})",
}
# For a divisor of at least 1, these omit the guard against tiny divisors. A divisor above 2^126
# gives zero, which is close enough unless the dividend is an exponential too.
_BY_AT_LEAST_ONE = {
    "div": "{0} * libdevice.fast_dividef(1.0, {1})",
    "reciprocal": "libdevice.fast_dividef(1.0, {0})",
}
# These have an absolute error of 3e-7. That suffices for a result that is added to 1, as in GELU.
_BESIDE_ONE = {
    "tanh": "1.0 - libdevice.fast_dividef(2.0, 1.0 + libdevice.fast_expf(2.0 * {0}))",
    "erf": "_erf_beside_one({0})",
}


def statements(steps: Mapping[int, Step], results: Collection[int], has_ptx: bool) -> Iterator[str]:
    """Yield `v<number> = ...` for each step. `results` are the values that the jobs read."""
    # A lower bound for each value, where one is known.
    least: dict[int, float] = {}
    are_divisors = all(_only_divides(x, steps) for x, step in steps.items() if step.op == "exp")
    for index, (op, dtype, args) in steps.items():
        bounds = [least.get(x, -math.inf) if isinstance(x, int) else x for x in args]
        least[index] = {"exp": 0.0, "add": sum(bounds)}.get(op, -math.inf)
        formula = _FORMULAS[op]
        if (
            op in _BY_AT_LEAST_ONE
            and are_divisors
            and bounds[-1] == 1
            and isinstance(args[-1], int)
        ):
            formula = _BY_AT_LEAST_ONE[op]
        elif op in _BESIDE_ONE and _is_beside_one(index, steps, results):
            formula = _BESIDE_ONE[op]
        names = (f"v{x}" if isinstance(x, int) else f"tl.full((), {x!r}, tl.float32)" for x in args)
        value = formula.format(*names)
        if dtype == "bfloat16" and has_ptx:
            value = f"_round_to_bfloat16({value})"
        elif dtype not in ("bool", "float32"):
            value = f"({value}).to(tl.{dtype}).to(tl.float32)"
        yield f"v{index} = {value}"


def _only_divides(value: int, steps: Mapping[int, Step]) -> bool:
    """Whether a value, and any sum that includes it, is read only as a divisor."""
    for index, (op, _, args) in steps.items():
        places = [place for place, x in enumerate(args) if isinstance(x, int) and x == value]
        is_divisor = op in _BY_AT_LEAST_ONE and places == [len(args) - 1]
        if places and not is_divisor and not (op == "add" and _only_divides(index, steps)):
            return False
    return True


def _is_beside_one(value: int, steps: Mapping[int, Step], results: Collection[int]) -> bool:
    """Whether a value, or its square, is only added to 1 or subtracted from 1."""
    if value in results:
        return False
    for index, (op, _, args) in steps.items():
        values = [x for x in args if isinstance(x, int)]
        if value not in values:
            continue
        if op == "clone" or (op == "mul" and values == [value, value]):
            if not _is_beside_one(index, steps, results):
                return False
        elif op not in ("add", "sub") or not any(isinstance(x, float) and x == 1 for x in args):
            return False
    return True
