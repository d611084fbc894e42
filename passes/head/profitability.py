"""Give a head its recipe, if fusing it with its loss is possible and is expected to pay."""

from dataclasses import replace

from fp8_compile.compat import aot
from fp8_compile.config import devices, selection
from fp8_compile.passes import cost_model, token_counts
from fp8_compile.passes.family import Choice, Context
from fp8_compile.passes.head.match import Head, example
from fp8_compile.passes.token_counts import MANY, Sizes

_LEAST_SPEEDUP = 1.05


def review(head: Head, context: Context) -> Choice[Head]:
    """A choice with no recipe and no reason is left to the linears, which give their own."""
    options, facts = context.options, devices.facts(head.device)
    recipe = selection.wanted(head.fqn, options, None)[0]
    if options.quantize_head in (False, "plain") or recipe is None:
        return Choice(head)
    choice = Choice(head, recipe)
    if not (recipe.grad_input and recipe.grad_input.left and recipe.grad_input.right):
        return choice.declined("its recipe has no FP8 grad_input")
    if head.obstacle or (not options.force and selection.lacks(facts, recipe)):
        return choice.declined(head.obstacle or selection.lacks(facts, recipe))
    if not facts.runs_triton:
        return choice
    size = example(head.sites[0].node).element_size()
    is_trained = example(head.weight).requires_grad

    def speedup(sizes: Sizes) -> float:
        shape = sizes(head.tokens) or MANY, int(head.out_features), int(head.in_features)
        grad_weight = (recipe.grad_weight is not None) if is_trained else None
        return cost_model.head_speedup(*shape, size, grad_weight, facts)

    def choose(sizes: Sizes) -> frozenset[int]:
        return frozenset([0] if speedup(sizes) >= _LEAST_SPEEDUP else [])

    choice = replace(choice, speedup=speedup(aot.size_hint))
    if options.force:
        return choice
    verdict = token_counts.decide([head], choose, lambda *_: True, context, keeps_short=True)
    if verdict.chosen:
        return choice
    reason = (
        verdict.below_threshold(0) or "that is not expected to be faster at its size; see force"
    )
    return choice.declined(reason)
