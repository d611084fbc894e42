"""Keep the experts whose recipe has grouped kernels, and that get enough rows each."""

from collections.abc import Sequence

from fp8_compile.compat import aot
from fp8_compile.config import devices
from fp8_compile.config.recipes import block_of
from fp8_compile.passes import cost_model, token_counts
from fp8_compile.passes.experts.match import Experts
from fp8_compile.passes.family import Choice, Context
from fp8_compile.passes.graph.candidates import Size
from fp8_compile.passes.token_counts import Sizes

# Below these, FP8 saves less than its launches cost.
_FEWEST_TOKENS = 1024
_FEWEST_FEATURES = 512
_FEWEST_WEIGHT_ELEMENTS = 1024 * 1024
# Picking copies a weight for every row. From this many rows an expert, quantizing costs less.
_FEWEST_PICKS = 4


def rows_each(experts: Experts, tokens: Size, sizes: Sizes = aot.size_hint) -> float | None:
    """The mean number of rows that an expert gets, where that is known."""
    rows, count = sizes(tokens), aot.size_hint(experts.count)
    return None if rows is None or not count else rows / count


def review(choices: Sequence[Choice[Experts]], context: Context) -> list[Choice[Experts]]:
    force = context.options.force
    result = [x.declined(_missing_kernel(x, force) if x.recipe else None) for x in choices]
    judged = {
        index: choice
        for index, choice in enumerate(result)
        if choice.recipe and devices.facts(choice.op.device).native and not force
    }

    def choose(sizes: Sizes) -> frozenset[int]:
        return frozenset(index for index, x in judged.items() if not _no_gain(x, sizes))

    ops = [choice.op for choice in judged.values()]
    verdict = token_counts.decide(
        ops, choose, lambda sizes, _, long: choose(sizes) == long, context, keeps_short=False
    )
    for index in judged.keys() - verdict.chosen:
        choice = judged[index]
        reason = _no_gain(choice, verdict.sizes) or verdict.below_threshold(index)
        would_gain = not _no_gain(cost_model.as_ready(choice), aot.size_hint)
        if would_gain and cost_model.is_quantized_in_each_call(choice.op, context.options):
            way = "Experts need the latter: quantize_ skips them."
            reason = f"{reason}. {cost_model.QUANTIZE_FIRST} {way}"
        result[index] = choice.declined(reason)
    return result


def _missing_kernel(choice: Choice[Experts], force: bool) -> str | None:
    device = devices.facts(choice.op.device)
    if not (force or device.native or device is devices.CPU):
        return f"there are no kernels for experts on {device.name}; force emulates them"
    for site, matmul in choice.matmuls():
        role = site.role
        if matmul.right is None or (matmul.left is None and role == "grad_weight"):
            return f"experts have no {role} kernel that quantizes only an activation or a gradient"
        if matmul.left is None and block_of(matmul.right):
            return f"experts have no {role} kernel that quantizes only the weight, by blocks"
    return None


def _no_gain(choice: Choice[Experts], sizes: Sizes) -> str | None:
    """Why these experts would gain nothing in a batch of these sizes, on a card with FP8."""
    op, matmuls = choice.op, [matmul for _, matmul in choice.matmuls()]
    rows, facts = rows_each(op, op.estimated_tokens, sizes), devices.facts(op.device)
    n, k = aot.size_hint(op.out_features), aot.size_hint(op.in_features)
    tokens, is_cached = sizes(op.estimated_tokens), op.is_served and op.is_ready
    if n and k and (min(n, k) < _FEWEST_FEATURES or n * k < _FEWEST_WEIGHT_ELEMENTS):
        return f"a {n} x {k} weight is too small for FP8 to be faster; see force"
    if tokens is not None and tokens < _FEWEST_TOKENS and not is_cached:
        return f"{tokens} tokens are too few for FP8 to be faster; see force"
    if any(block_of(matmul.right) for matmul in matmuls):
        return "block scales are not expected to make experts faster; see force"
    if rows is None or not (n and k):
        return None
    if op.is_picked:
        pays = is_cached or rows >= _FEWEST_PICKS
    elif any(matmul.left is None for matmul in matmuls):
        # All that it saves is in reading the weights.
        if is_cached and rows <= facts.tiles(weight_only=True)[-1].m:
            return None
        return "weight-only experts are faster only when served to few tokens each; see force"
    else:
        roles = {site.role for site, _ in choice.matmuls()}
        pays = is_cached or cost_model.expert_saving(roles, rows, n, k, op.is_ready, facts) > 0
    if pays:
        return None
    each = f"{rows:.3g}" if rows < 100 else round(rows)
    return f"{each} tokens for each {n} x {k} expert do not repay its quantizing; see force"
