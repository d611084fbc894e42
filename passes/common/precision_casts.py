"""Make the ops around FP8 round as they do eagerly, but only in graphs that use FP8.

Where Inductor skips a bfloat16 rounding depends on what it fuses, and FP8 turns a change in the
last bit into a whole step. A checkpointed block would be recomputed with other values. The setting
must be on while the graph is traced, which is before anything is chosen.
"""

from torch import fx

from fp8_compile.compat import inductor
from fp8_compile.config.options import Options
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.nodes import is_fp8_op

SETTING = "emulate_precision_casts"


def is_for_fp8(options: Options) -> bool:
    """Whether the backend turns the setting on. The user's own choice stands."""
    is_theirs = SETTING in options.inductor or getattr(inductor.inductor_config, SETTING)
    return options.quantizes() and not is_theirs


def drop_idle_precision_casts(graph: fx.Graph, context: Context) -> int:
    """Take the marks for rounding off a joint graph in which nothing was rewritten."""
    if not context.emulates_casts or any(map(is_fp8_op, graph.nodes)):
        return 0
    return sum(bool(node.meta.pop(inductor.ROUNDS, None)) for node in graph.nodes)


def is_dropped(part: fx.GraphModule) -> bool:
    return not any(is_fp8_op(node) or node.meta.get(inductor.ROUNDS) for node in part.graph.nodes)
