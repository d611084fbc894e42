"""Find the heads in Dynamo's graph, and follow their logits to a loss and to its results."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fp8_compile.compat import aot
from fp8_compile.compat.modules import version
from fp8_compile.config.selection import DTYPES, HEAD
from fp8_compile.model.logits import LOSSES, Logits, Loss, Step, name_of
from fp8_compile.ops.linear_reference import ALIGNMENT
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.candidates import Site, WeightMatmul

# A linear with so many results is a head if it feeds a cross-entropy, whatever its name.
_LEAST_WORDS = 8192
_NO_LOSS = "no cross-entropy follows it in its graph; fp8_compile.enable also fuses a later one"
_SIZES = ("size", "sym_size", "dim", "numel")


@dataclass(kw_only=True)
class Head(WeightMatmul):
    """Its one site is the node that gives the logits. `weight` and `bias` are graph inputs."""

    x: fx.Node
    bias: fx.Node | None
    # Whether the weight has a column for each word, and not a row.
    is_transposed: bool
    # The call of each loss, with what it reads and its arguments.
    losses: list[tuple[fx.Node, Logits, Loss]] = field(default_factory=list)
    # Each result of the graph that is made of the logits, with the steps that make it.
    returned: dict[fx.Node, tuple[Step, ...]] = field(default_factory=dict)
    feeds_a_loss: bool = False

    @property
    def device(self) -> torch.device:
        return example(self.weight).device


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def find_heads(graph: fx.Graph, context: Context) -> Iterator[Head]:
    """The trained heads whose logits go to a loss, or may go to one after the graph."""
    inputs = graph.find_nodes(op="placeholder")
    for node in graph.nodes:
        if (found := _as_linear(node)) is None or not example(node).requires_grad:
            continue
        result, x, weight, bias, is_transposed = found
        if (known := context.inputs.weights.get(inputs.index(weight))) is None:
            continue
        fqn = context.inputs.linear(aot.module_ids(node), [known])
        n_words, width = example(weight).shape[:: -1 if is_transposed else 1]
        tokens = math.prod(example(result).shape[:-1])
        head = Head(
            fqn=fqn,
            sites=[Site("output", result)],
            weight=weight,
            input_shape=(tokens, width),
            weight_shape=(n_words, width),
            tokens=tokens,
            in_features=width,
            out_features=n_words,
            estimated_tokens=tokens,
            x=x,
            bias=bias,
            is_transposed=is_transposed,
        )
        is_named = known.is_embedding or context.inputs.roles.get(fqn) == HEAD
        if not (is_named or aot.statically_known_true(n_words >= _LEAST_WORDS)):
            continue
        _follow(head, result, Logits(example(result).shape, head.device), ())
        head.obstacle = _obstacle(head, context) or head.obstacle
        if not (head.feeds_a_loss or context.defers_logits):
            head.obstacle = _NO_LOSS
        if head.feeds_a_loss or (is_named and head.returned):
            yield head


def _as_linear(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node, Any, bool] | None:
    """The result, input, weight and bias of a linear by a graph input, and `is_transposed`."""
    name = name_of(node.target) if node.op in ("call_function", "call_method") else None
    if name not in ("linear", "matmul", "mm") or not isinstance(example(node), Tensor):
        return None
    given = dict(zip(("input", "weight", "bias"), node.args, strict=False)) | node.kwargs
    x, weight, bias = (given.get(key) for key in ("input", "weight", "bias"))
    is_transposed = name != "linear"
    while isinstance(weight, fx.Node) and _is_transpose(weight):
        weight, is_transposed = weight.args[0], not is_transposed
    if not (isinstance(x, fx.Node) and isinstance(weight, fx.Node) and weight.op == "placeholder"):
        return None
    if example(weight).dim() != 2 or example(x).dim() < 2:
        return None
    if bias is None and [user.target for user in node.users] == [operator.add]:
        (added,) = node.users
        other: Any = added.args[1]
        is_input = isinstance(other, fx.Node) and other.op == "placeholder"
        if is_input and getattr(example(other), "shape", None) == example(node).shape[-1:]:
            return added, x, weight, other, is_transposed
    return node, x, weight, bias, is_transposed


def _is_transpose(node: fx.Node) -> bool:
    name = node.args[1] if node.target is getattr else name_of(node.target)
    is_swap = name == "transpose" and set(node.args[1:]) in ({0, 1}, {-1, -2})
    return node.op != "placeholder" and (is_swap or name in ("t", "T", "mT", "numpy_T"))


def _follow(head: Head, node: fx.Node, logits: Logits, steps: tuple[Step, ...]) -> None:
    for user in node.users:
        if user.op == "output":
            head.returned[node] = steps
        elif name_of(user.target) in _SIZES or (user.target is getattr and user.args[1] == "shape"):
            continue
        elif user.target in LOSSES and (step := _step(user, node)) and example(user).requires_grad:
            head.feeds_a_loss = True
            if isinstance(loss := logits.into(step, example), str):
                head.obstacle = loss
            else:
                head.losses.append((user, logits, loss))
        elif (step := _step(user, node)) and (after := logits.after(step, example(user))):
            _follow(head, user, after, (*steps, step))
        else:
            head.obstacle = f"its logits are also read by {name_of(user.target)}"


def _step(user: fx.Node, node: fx.Node) -> Step | None:
    """`user` as a call that takes `node` first and nowhere else, and that passes a gradient on."""
    args, kwargs = list(user.args), dict(user.kwargs)
    if user.target is operator.mul and args[1] is node:
        args.reverse()
    first = args.pop(0) if args else kwargs.pop("input", None)
    result = example(user)
    if first is not node or node in _nodes((args, kwargs)) or not isinstance(result, Tensor):
        return None
    return Step(user.target, args, kwargs) if result.requires_grad else None


def _nodes(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, found.append)
    return found


def _obstacle(head: Head, context: Context) -> str | None:
    tensors = [example(x) for x in (head.weight, head.bias, head.x) if x is not None]
    if not all(map(aot.is_plain, tensors)):
        return "its weight or its input is a tensor subclass, such as a quantized or a sharded one"
    if head.bias is not None and (head.bias.op != "placeholder" or example(head.bias).dim() != 1):
        return "its bias is not a parameter with an entry for each word"
    has_data = any(name_of(x.target) == "get_data_attr" for x in head.weight.users)
    if has_data or any(version(x) for x in tensors[:-1]):
        return "the same call may change its weight in place"
    if example(head.sites[0].node).dtype not in DTYPES:
        return "its dtype is none of bfloat16, float16 and float32"
    if not all(type(x) is int and x for x in head.weight_shape) or head.in_features % ALIGNMENT:
        return f"its width is not a fixed multiple of {ALIGNMENT}"
    if not (tensors[0].requires_grad or tensors[-1].requires_grad):
        return "only its bias is trained"
    if aot.size_hint(head.tokens) == 0:
        return "it has no tokens"
    if len(head.losses) > 1:
        return "its logits feed several losses"
    steps = [step[1:] for steps in head.returned.values() for step in steps]
    if head.returned and (context.is_serialized or _nodes(steps)):
        return "the graph returns its logits, and cannot leave them to be computed later"
    return None
