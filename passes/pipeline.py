"""The op families, and the order of all passes.

Each step logs how many rewrites it made and how long it took, under its own name. At the level
DEBUG it also logs the graph that it leaves:

    logging.basicConfig()
    logging.getLogger("fp8_compile.passes").setLevel(logging.INFO)
    logging.getLogger("fp8_compile.passes.rewrite").setLevel(logging.DEBUG)
"""

import copy
import logging
import time
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from torch import fx

from fp8_compile.compat import aot
from fp8_compile.passes import attention, embedding, experts, family, linear
from fp8_compile.passes.common.attention_gradients import separate_attention_plans
from fp8_compile.passes.common.causal_masks import drop_causal_masks
from fp8_compile.passes.common.decompose import decompose
from fp8_compile.passes.common.full_masks import drop_full_masks
from fp8_compile.passes.common.fuse_quantize import fuse_quantize
from fp8_compile.passes.common.grouped_queries import drop_repeated_heads
from fp8_compile.passes.common.hoist_weights import hoist_weights
from fp8_compile.passes.common.measure_error import hold_originals, measure_error
from fp8_compile.passes.common.precision_casts import drop_idle_precision_casts
from fp8_compile.passes.common.realize_residuals import realize_residuals
from fp8_compile.passes.common.realize_tables import realize_tables
from fp8_compile.passes.common.report_entries import list_ops
from fp8_compile.passes.common.stored_weights import reuse_stored_bytes, share_dequantizes
from fp8_compile.passes.embedding.merge_bags import merge_bags
from fp8_compile.passes.experts.fuse_producers import fuse_producers
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.weight_views import cacheable_inputs
from fp8_compile.passes.head import fuse_heads
from fp8_compile.passes.linear import head
from fp8_compile.passes.linear.merge_backward import merge_backward
from fp8_compile.passes.linear.merge_projections import merge_projections
from fp8_compile.passes.linear.small_batch import small_batch

# A node belongs to the first of these that claims it.
FAMILIES = (head.FAMILY, linear.FAMILY, experts.FAMILY, embedding.FAMILY, attention.FAMILY)


class Stage(Enum):
    DYNAMO = "Dynamo's graph"
    # Forward and backward in one graph of ATen ops, before it is settled what forward saves.
    JOINT = "the joint graph"
    # Each of forward and backward, or the one graph of inference. Inductor's lowerings follow.
    PARTITIONED = "a partitioned graph"


class Step(NamedTuple):
    stage: Stage
    # Returns how many ops or nodes it has found, kept or rewritten. Its name is the step's.
    run: Callable[[fx.Graph, Context], int]


def user_passes(graph: fx.Graph, context: Context) -> int:
    for user_pass in context.user_passes:
        user_pass(graph)
    return len(context.user_passes)


def match(graph: fx.Graph, context: Context) -> int:
    context.is_served = not (context.in_autograd_function or any(map(aot.is_tangent, graph.nodes)))
    if context.options.cache_weights is True:
        context.cached = cacheable_inputs(graph, context.inputs)
    claimed: set[fx.Node] = set()
    for kind in FAMILIES:
        found = [x for x in kind.match(graph, context) if x.sites[0].node not in claimed]
        claimed.update(site.node for op in found for site in op.sites)
        context.choices[kind] = list(map(family.Choice, found))
    return sum(map(len, context.choices.values()))


def select(graph: fx.Graph, context: Context) -> int:
    for kind, choices in context.choices.items():
        choices[:] = [(kind.select or family.select)(choice.op, context) for choice in choices]
    return _chosen(context)


def profitability(graph: fx.Graph, context: Context) -> int:
    for kind, choices in context.choices.items():
        choices[:] = kind.profitability(choices, context)
    return _chosen(context)


def rewrite(graph: fx.Graph, context: Context) -> int:
    return sum(kind.rewrite(graph, choices, context) for kind, choices in context.choices.items())


def record_graph(graph: fx.Graph, context: Context) -> int:
    """Give each open report the graph, while its ops are still those that the docs describe."""
    for graphs in context.graph_lists:
        graphs.append(fx.GraphModule(graph.owning_module, copy.deepcopy(graph)))  # type: ignore[arg-type]
    return 0


STEPS = (
    Step(Stage.DYNAMO, decompose),
    Step(Stage.DYNAMO, drop_full_masks),
    Step(Stage.DYNAMO, fuse_heads),
    Step(Stage.JOINT, user_passes),
    Step(Stage.JOINT, share_dequantizes),
    Step(Stage.JOINT, drop_causal_masks),
    Step(Stage.JOINT, match),
    Step(Stage.JOINT, select),
    Step(Stage.JOINT, profitability),
    Step(Stage.JOINT, list_ops),
    Step(Stage.JOINT, hold_originals),
    Step(Stage.JOINT, merge_backward),
    Step(Stage.JOINT, rewrite),
    Step(Stage.JOINT, measure_error),
    Step(Stage.JOINT, reuse_stored_bytes),
    Step(Stage.JOINT, drop_repeated_heads),
    Step(Stage.JOINT, drop_idle_precision_casts),
    Step(Stage.PARTITIONED, separate_attention_plans),
    Step(Stage.PARTITIONED, hoist_weights),
    Step(Stage.PARTITIONED, merge_projections),
    Step(Stage.PARTITIONED, merge_bags),
    Step(Stage.PARTITIONED, record_graph),
    Step(Stage.PARTITIONED, realize_residuals),
    Step(Stage.PARTITIONED, realize_tables),
    Step(Stage.PARTITIONED, small_batch),
    Step(Stage.PARTITIONED, fuse_producers),
    Step(Stage.PARTITIONED, fuse_quantize),
)


def run(stage: Stage, graph: fx.Graph, context: Context) -> int:
    """Run one stage's steps on a graph, and return how many rewrites they have made."""
    total = 0
    for step in (step for step in STEPS if step.stage is stage):
        log, start = logging.getLogger(f"{__package__}.{step.run.__name__}"), time.perf_counter()
        count = step.run(graph, context)
        milliseconds = 1000 * (time.perf_counter() - start)
        log.info("%d rewrites of %s in %.1f ms", count, stage.value, milliseconds)
        log.debug("%s", graph)
        total += count
    return total


def _chosen(context: Context) -> int:
    return sum(bool(x.sites()) for choices in context.choices.values() for x in choices)
