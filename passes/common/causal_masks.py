"""attention(q, k, v, mask) -> attention(q, k, v, is_causal=True), if the mask is always causal.

transformers looks at a mask's values to choose the causal kernel. It cannot while it is traced, so
a model that is compiled whole builds a dense mask, and attention then takes about three times as
long. A mask that depends on no input of the graph is the same in every call, so we can look once.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx

from fp8_compile.compat import aot
from fp8_compile.config import devices
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.nodes import value

_MASKS = ("attn_bias", "attn_mask")
# For cuDNN, torch turns a boolean mask into this, whatever the dtype.
_HIDDEN = torch.finfo(torch.float16).min


def drop_causal_masks(graph: fx.Graph, context: Context) -> int:
    """Forward and backward of one attention read the same mask, so they change together."""
    count, is_causal = 0, functools.cache(_is_always_causal)
    for node in filter(aot.is_attention, graph.nodes if context.options.quantizes() else ()):
        given = aot.named_arguments(node)
        name = next((name for name in _MASKS if given.get(name)), None)
        n_queries, n_keys = (value(given[side]).size(-2) for side in ("query", "key"))
        is_square = isinstance(n_queries, int) and isinstance(n_keys, int) and n_queries == n_keys
        if name and is_square and is_causal(given[name], n_keys):
            aot.set_arguments(node, **{name: None, "is_causal": True})
            count += 1
    if count:
        graph.eliminate_dead_code()
    return count


def _is_always_causal(mask: fx.Node, length: int) -> bool:
    steps = _constant_steps(mask)
    if not steps or not devices.facts(value(mask).device).runs_triton:
        return False
    try:
        with aot.real_tensors():
            added = _run(steps)
            added = added[tuple(slice(None if stride else 1) for stride in added.stride())]
            is_seen = added.new_ones(length, length, dtype=torch.bool).tril_()
            is_hidden = added <= _HIDDEN
            return bool(torch.where(is_seen, added == 0, is_hidden).all())
    except torch.OutOfMemoryError:  # Inductor would not write each step to memory, as we do.
        return False


def _constant_steps(result: fx.Node) -> list[fx.Node]:
    """The nodes that lead to a result, in order. It is empty unless they are all constant."""
    found, waiting = {result}, [result]
    while waiting:
        if not _is_fixed_function(node := waiting.pop()):
            return []
        waiting += (x for x in node.all_input_nodes if x not in found)
        found.update(node.all_input_nodes)
    return sorted(found)


def _is_fixed_function(node: fx.Node) -> bool:
    """Whether a node's values depend on its arguments alone. An input of the graph has none."""
    if node.op == "get_attr":
        return str(node.target).startswith("_tensor_constant")
    return (
        getattr(node.target, "namespace", None) in ("aten", "prims")
        and isinstance(node.meta.get("val"), Tensor)
        and not node.is_impure()
        and torch.Tag.nondeterministic_seeded not in node.target.tags  # type: ignore[union-attr]
        and "empty" not in str(node.target)
    )


def _run(steps: list[fx.Node]) -> Tensor:
    """The last step's value. The others are freed after their last use."""
    values: dict[fx.Node, Any] = {}
    last_readers = {source: step for step in steps for source in step.all_input_nodes}
    for step in steps:
        if step.op == "get_attr":
            values[step] = operator.attrgetter(str(step.target))(step.graph.owning_module)
        else:
            args, kwargs = fx.map_arg((step.args, step.kwargs), values.__getitem__)
            values[step] = step.target(*args, **kwargs)  # type: ignore[operator]
        for source in (x for x in step.all_input_nodes if last_readers[x] is step):
            del values[source]
    return values[steps[-1]]
