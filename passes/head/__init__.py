"""The family of vocabulary heads that feed a cross-entropy.

It works on Dynamo's graph. There a loss is still one call, and logits that the graph returns have
not yet been given a gradient of their own, which backward would have to fill with zeros and read.
"""

from torch import fx

from fp8_compile.passes.family import Context
from fp8_compile.passes.head import match, profitability, rewrite


def fuse_heads(graph: fx.Graph, context: Context) -> int:
    count = 0
    for head in list(match.find_heads(graph, context)):
        choice = profitability.review(head, context)
        if choice.recipe:
            rewrite.rewrite_head(graph, choice, context)
            count += 1
        elif choice.reason:
            context.unfused_heads[head.fqn] = choice.reason
    return count
