"""Keep the experts whose recipe has grouped kernels, and that get enough rows each."""

from collections.abc import Sequence

from fp8_compile.compat import aot, inductor
from fp8_compile.config import devices
from fp8_compile.config.recipes import block_of
from fp8_compile.passes import cost_model, token_counts
from fp8_compile.passes.experts.match import Experts
from fp8_compile.passes.experts.producers import looks_traceable
from fp8_compile.passes.experts.routing import is_routed
from fp8_compile.passes.family import Choice, Context
from fp8_compile.passes.graph.candidates import Size
from fp8_compile.passes.graph.nodes import operands, value
from fp8_compile.passes.graph.stacked_weights import group_ends
from fp8_compile.passes.token_counts import Sizes

# Below these, FP8 saves less than its launches cost.
_FEWEST_TOKENS = 1024
_FEWEST_FEATURES = 512
_FEWEST_WEIGHT_ELEMENTS = 1024 * 1024
# Picking copies a weight for every row. From this many rows an expert, quantizing costs less.
_FEWEST_PICKS = 4
# A smaller gain is within the estimate's usual error.
_LEAST_SPEEDUP = 1.05
# The mean microseconds that a graph's matmuls by experts must take in training. A slow host needs
# 3 ms to launch the step of a layer with six.
_SHORTEST_MATMUL = 500
_TOO_SHORT = "more launches would cost what FP8 saves; see mode='reduce-overhead', or force"


class _Estimate:
    """What the cost model needs to know of the graph around some experts."""

    def __init__(self, choice: Choice[Experts]) -> None:
        sites, recipes = choice.op.sites, {site.role: x for site, x in choice.matmuls()}
        self.matmuls = tuple((site.role, recipes.get(site.role)) for site in sites)
        self.routed = [site.role for site in sites if site.role in recipes and is_routed(site.node)]
        tensors = {"output": "input", "grad_input": "gradient"}
        self.fused = frozenset(
            tensors[site.role]
            for site in sites
            if site.role in tensors and looks_traceable(operands(site.node)[1 - site.right])
        )

    def times(self, op: Experts, sizes: Sizes) -> tuple[float, float]:
        """In high precision and in FP8."""
        count, n, k = (aot.size_hint(x) or 1 for x in (op.count, op.out_features, op.in_features))
        work = cost_model.Work(
            tokens=sizes(op.estimated_tokens) or token_counts.MANY,
            in_features=k,
            out_features=n,
            size=value(op.sites[0].node).element_size(),
            matmuls=self.matmuls,
            is_served=op.is_served,
            is_ready=op.is_ready,
            fused=self.fused,
        )
        is_grouped, facts = group_ends(op.sites[0].node) is not None, devices.facts(op.device)
        return cost_model.experts(work, count, is_grouped, self.routed, facts)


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
        # Quantized experts are always rewritten, or every call would dequantize all of them.
        if choice.recipe
        and devices.facts(choice.op.device).native
        and not (force or choice.op.scheme)
    }

    estimates = {index: _Estimate(choice) for index, choice in judged.items()}
    is_captured = context.is_served or context.options.inductor.get(
        "triton.cudagraphs", inductor.inductor_config.triton.cudagraphs
    )

    def reasons(sizes: Sizes) -> dict[int, str | None]:
        found = {index: _no_gain(x, estimates[index], sizes) for index, x in judged.items()}
        # Picked experts copy their weights, which takes far longer than the estimate has it.
        timed = [index for index, x in judged.items() if not (is_captured or x.op.is_picked)]
        plain = [estimates[index].times(judged[index].op, sizes)[0] for index in timed]
        if sum(plain) < _SHORTEST_MATMUL * sum(len(estimates[index].matmuls) for index in timed):
            found |= {index: found[index] or _TOO_SHORT for index in timed}
        return found

    def choose(sizes: Sizes) -> frozenset[int]:
        return frozenset(index for index, reason in reasons(sizes).items() if not reason)

    ops = [choice.op for choice in judged.values()]
    verdict = token_counts.decide(
        ops, choose, lambda sizes, _, long: choose(sizes) == long, context, keeps_short=False
    )
    turned_down = reasons(verdict.sizes)
    for index in judged.keys() - verdict.chosen:
        choice = judged[index]
        reason = turned_down[index] or verdict.below_threshold(index)
        would_gain = not _no_gain(cost_model.as_ready(choice), estimates[index], aot.size_hint)
        if would_gain and cost_model.is_quantized_in_each_call(choice.op, context.options):
            reason = f"{reason}. {cost_model.QUANTIZE_FIRST}"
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
        scheme = choice.op.scheme
        if matmul.left is None and (block_of(matmul.right) or (scheme and scheme.block)):
            return f"experts have no {role} kernel that quantizes only the weight, by blocks"
    return None


def _no_gain(choice: Choice[Experts], estimate: _Estimate, sizes: Sizes) -> str | None:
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
        before, after = estimate.times(op, sizes)
        pays = is_cached or before >= _LEAST_SPEEDUP * after
    if pays:
        return None
    each = f"{rows:.3g}" if rows < 100 else round(rows)
    return f"{each} tokens for each {n} x {k} expert do not repay its quantizing; see force"
