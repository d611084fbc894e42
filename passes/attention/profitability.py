"""Select attention where it is asked for and is expected to pay, and point to it where it would."""

from collections.abc import Sequence
from dataclasses import replace

from fp8_compile.compat import aot
from fp8_compile.config import devices, selection
from fp8_compile.config.recipes import RECIPES
from fp8_compile.passes import cost_model, token_counts
from fp8_compile.passes.attention.match import Attention
from fp8_compile.passes.family import Choice, Context
from fp8_compile.passes.token_counts import MANY, Sizes

IS_OFF = 'it would gain from FP8; see the option "attention"'
# Queries are scaled by rows, and the report has a name for that.
_RECIPE = RECIPES["rowwise"]
_LEAST_SPEEDUP = 1.05
# With the option off, attention is in the report only if it would gain this much.
_WORTH_A_MENTION = 1.2


def select(op: Attention, context: Context) -> Choice[Attention]:
    options = context.options
    lack = None if options.force else selection.lacks(devices.facts(op.device), _RECIPE)
    reason = selection.not_selected(op.fqn, options) or op.obstacle or lack
    return Choice(op, _RECIPE).declined(reason)


def review(choices: Sequence[Choice[Attention]], context: Context) -> list[Choice[Attention]]:
    estimated = [
        replace(choice, speedup=_speedup(choice.op, aot.size_hint))
        if choice.recipe and devices.facts(choice.op.device).runs_triton
        else choice
        for choice in choices
    ]
    if not context.options.attention:
        return [x.declined(IS_OFF) for x in estimated if (x.speedup or 0) >= _WORTH_A_MENTION]
    return [_checked(x, context) if x.speedup else x for x in estimated]


def _checked(choice: Choice[Attention], context: Context) -> Choice[Attention]:
    def choose(sizes: Sizes) -> frozenset[int]:
        return frozenset([0] if _speedup(choice.op, sizes) >= _LEAST_SPEEDUP else [])

    if context.options.force:
        return choice
    verdict = token_counts.decide([choice.op], choose, lambda *_: True, context, keeps_short=True)
    reason = verdict.below_threshold(0) or "FP8 is not expected to be faster at its size; see force"
    return choice.declined(None if verdict.chosen else reason)


def _speedup(op: Attention, sizes: Sizes) -> float:
    query, key = ([sizes(x) or MANY for x in shape] for shape in (op.input_shape, op.weight_shape))
    return cost_model.attention_speedup(query, key, op.is_causal, devices.facts(op.device))
