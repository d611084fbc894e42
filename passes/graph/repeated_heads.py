"""Find the keys and values of grouped-query attention behind the copies that a model has made."""

import torch
from torch import fx

from fp8_compile.passes.graph.nodes import RESHAPES, argument, is_always, value

aten = torch.ops.aten


def unrepeated(attention: fx.Node) -> tuple[fx.Node, fx.Node]:
    """Its keys and values before each head was repeated for its group of queries."""
    given = argument(attention, "key"), argument(attention, "value")
    key, values = map(_before_repeat, given)
    return (key, values) if is_always(value(key).size(1) == value(values).size(1)) else given


def _before_repeat(node: fx.Node) -> fx.Node:
    inner = node
    while inner.target in (*RESHAPES, aten.clone.default):
        inner = argument(inner, 0)
    if inner.target is not aten.expand.default or value(inner).dim() != 5:
        return node
    if (single := argument(inner, 0)).target is not aten.unsqueeze.default:
        return node
    source, whole = argument(single, 0), value(node)
    is_same = all(is_always(value(source).size(dim) == whole.size(dim)) for dim in (0, 2, 3))
    return source if is_same and argument(single, "dim") == 2 else node
