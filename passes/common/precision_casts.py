"""Make the ops around FP8 round as they do eagerly, but only where that keeps gradients equal.

Where Inductor skips a bfloat16 rounding depends on what it fuses, and FP8 turns a change in the
last bit into a whole step. A checkpointed block would be recomputed with other values. A served
graph recomputes nothing, and the roundings can make its norms three times slower. The setting must
be on while the graph is traced, which is before anything is chosen.
"""

from torch import fx

from fp8_compile.compat import inductor
from fp8_compile.config.options import Options
from fp8_compile.passes.family import Context

SETTING = "emulate_precision_casts"


def is_for_fp8(options: Options) -> bool:
    """Whether the backend turns the setting on. The user's own choice stands."""
    is_theirs = SETTING in options.inductor or getattr(inductor.inductor_config, SETTING)
    return options.quantizes() and not is_theirs


def drop_idle_precision_casts(graph: fx.Graph, context: Context) -> int:
    """Take the marks for rounding off a joint graph that is served, or has no FP8 in forward."""
    choices = (choice for own in context.choices.values() for choice in own)
    is_at_stake = not context.is_served and any(x.recipe or x.format for x in choices)
    context.drops_casts = context.emulates_casts and not is_at_stake
    if not context.drops_casts:
        return 0
    return sum(bool(node.meta.pop(inductor.ROUNDS, None)) for node in graph.nodes)
