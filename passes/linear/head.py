"""linear(x, weight) -> head_logits(x, weight, its FP8 copy), for a `HeadWeight` in inference."""

from collections.abc import Sequence
from dataclasses import replace

from torch import fx

from fp8_compile.compat import aot
from fp8_compile.config import devices, selection
from fp8_compile.config.recipes import RECIPES
from fp8_compile.passes.family import Context, Family
from fp8_compile.passes.graph.nodes import is_always, origin, value
from fp8_compile.passes.graph.weight_views import rows_read
from fp8_compile.passes.linear.match import Choice, Linear, find_linears
from fp8_compile.passes.linear.rewrite import rewrite_linears
from fp8_compile.stored.head_weight import HeadWeight

# Each token reads rows of the float weight, so with more tokens the copy saves nothing.
MOST_TOKENS = 16
# With fewer elements, reading half of the bytes saves less than the second launch takes.
_LEAST_ELEMENTS = 2**25


def find_heads(graph: fx.Graph, context: Context) -> list[Linear]:
    inputs = {
        (aot.input_index(x), aot.input_part(x)): x for x in graph.find_nodes(op="placeholder")
    }
    copies = {
        node: [inputs[index, name] for name in HeadWeight.PARTS]
        for (index, part), node in inputs.items()
        if part == HeadWeight.PARTS[0] and (index, "centre") in inputs
    }
    heads = []
    for linear in find_linears(graph, context) if copies and context.is_served else ():
        if parts := copies.get(origin(linear.weight)):
            is_whole = rows_read(linear.weight, linear.sites[0].right, None) == range(
                value(parts[0]).size(0)
            )
            if not is_whole or value(parts[0]).device != linear.device:
                linear.obstacle = "it reads only a part of a head, or a copy on another device"
            linear.head = parts, None if context.options.force else MOST_TOKENS
            heads.append(linear)
    return heads


def select(head: Linear, context: Context) -> Choice:
    recipe, options = RECIPES["weight_only"], context.options
    reason = selection.wanted(head.fqn, options, None)[1] or head.obstacle
    if options.quantize_head is False:
        reason = selection.IS_HEAD
    if not options.force:
        reason = reason or selection.lacks(devices.facts(head.device), recipe)
    return Choice(head, recipe, "its largest logits are exact").declined(reason)


def review(choices: Sequence[Choice], context: Context) -> list[Choice]:
    return [x if context.options.force or not x.recipe else _review(x) for x in choices]


def _review(choice: Choice) -> Choice:
    head, many = choice.op, f"its float weight is faster for over {MOST_TOKENS} tokens"
    if is_always(head.tokens > MOST_TOKENS):
        return choice.declined(f"{many}; see force")
    is_small = head.in_features * head.out_features < _LEAST_ELEMENTS
    if is_small and devices.facts(head.device).runs_triton:
        return choice.declined("FP8 is not expected to be faster for so small a head; see force")
    if is_always(head.tokens <= MOST_TOKENS):
        return choice
    return replace(choice, reason=f"{choice.reason}; {many}, and such a call reads that")


FAMILY = Family("linear", find_heads, review, rewrite_linears, select)
