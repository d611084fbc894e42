"""What experts need beyond `select`: a recipe that has grouped kernels, and enough rows each."""

from dataclasses import replace

from fp8_compile.compat import aot
from fp8_compile.config import devices
from fp8_compile.config.options import Options
from fp8_compile.config.recipes import Matmul, block_of
from fp8_compile.passes import family
from fp8_compile.passes.family import Choice
from fp8_compile.passes.graph.matmuls import Linear
from fp8_compile.passes.graph.token_counts import Sizes

# Below these, FP8 saves less than its launches cost.
MIN_TOKENS = 1024
MIN_FEATURES = 512
MIN_WEIGHT_ELEMENTS = 1024 * 1024
# Moving one byte takes as long as FP8 saves on this many multiply-adds.
MULTIPLIES_PER_BYTE = 300
# Bytes moved per element to make one FP8 copy, amax included.
COPY_BYTES = 3
# Picking copies a weight for every row. From this many rows an expert, quantizing costs less.
MIN_PICKS = 4


def rows_each(linear: Linear, sizes: Sizes = aot.size_hint) -> float | None:
    """The mean number of rows that an expert gets, where that is known."""
    assert linear.experts is not None
    rows, count = sizes(linear.tokens), aot.size_hint(linear.experts.count)
    return None if rows is None or not count else rows / count


def review(choice: Choice, options: Options) -> Choice:
    linear = choice.linear
    if linear.reads_stack and choice.recipe is None:
        # `quantize_` cannot take a stack, so one that is still float was not left out on purpose.
        if linear.recipe_beside and not options.has_recipe:
            options = replace(options, recipe=linear.recipe_beside)
        choice = family.choose(linear, options, False)
    if linear.experts is None or choice.recipe is None:
        return choice
    reason = next(filter(None, (_no_kernel(s.role, m) for s, m in choice.matmuls())), None)
    return replace(choice, recipe=None, reason=reason) if reason else choice


def _no_kernel(role: str, matmul: Matmul) -> str | None:
    if matmul.right is None or (matmul.left is None and role == "grad_weight"):
        return f"experts have no {role} kernel that quantizes only an activation or a gradient"
    if matmul.left is None and block_of(matmul.right):
        return f"experts have no {role} kernel that quantizes only the weight, by blocks"
    return None


def not_worthwhile(choice: Choice, sizes: Sizes) -> str | None:
    """Why these experts would gain nothing in a batch of these sizes, on a card with FP8."""
    linear, matmuls = choice.linear, [matmul for _, matmul in choice.matmuls()]
    rows, facts = rows_each(linear, sizes), devices.facts(linear.device)
    n, k = aot.size_hint(linear.out_features), aot.size_hint(linear.in_features)
    tokens, is_kept = sizes(linear.tokens), linear.is_served and linear.is_ready
    if n and k and (min(n, k) < MIN_FEATURES or n * k < MIN_WEIGHT_ELEMENTS):
        return f"a {n} x {k} weight is too small for FP8 to be faster; see force"
    if tokens is not None and tokens < MIN_TOKENS and not is_kept:
        return f"{tokens} tokens are too few for FP8 to be faster; see force"
    if any(block_of(matmul.right) for matmul in matmuls):
        return "block scales are not expected to make experts faster; see force"
    if rows is None or not (n and k):
        return None
    each = f"{rows:.3g}" if rows < 100 else round(rows)
    if linear.experts and linear.experts.is_picked:
        pays = is_kept or rows >= MIN_PICKS
    elif any(matmul.left is None for matmul in matmuls):
        # All that it saves is in reading the weights.
        if is_kept and rows <= facts.tiles(weight_only=True)[-1].m:
            return None
        return "weight-only experts are faster only when served to few tokens each; see force"
    else:
        roles = {site.role for site, _ in choice.matmuls()}
        weights = 0 if linear.is_ready else len(roles - {"grad_weight"}) * n * k
        lengths = {"output": k, "grad_input": n, "grad_weight": n + k}
        copied = weights + rows * sum(lengths[role] for role in roles)
        pays = is_kept or len(roles) * rows * n * k > copied * COPY_BYTES * MULTIPLIES_PER_BYTE
    if pays:
        return None
    return f"{each} tokens for each {n} x {k} expert do not repay its quantizing; see force"
