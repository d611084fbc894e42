"""Find the linears that Dynamo runs eagerly around the graph that is being compiled.

The backend is never shown such code. Two things give it away: an eager matmul in autograd's history
of the graph's inputs, and a `forward` on the stack that Dynamo has skipped.
"""

import dis
import inspect
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from fp8_compile import _torch
from fp8_compile.layers import Slot, slots_by_parameter
from fp8_compile.names import VIEW_STEPS, bare, without_ddp
from fp8_compile.options import Options
from fp8_compile.passes import select
from fp8_compile.report import SIDE_EFFECTS, Op

REASON = "Dynamo runs it eagerly"
NAMES_SHOWN = 4

_MATMULS = ("MmBackward0", "AddmmBackward0")


def eager_linears(inputs: Sequence[object], options: Options) -> list[Op]:
    """Those that the options select, named under the outermost module of this compiled call."""
    running = _torch.running_modules()
    if not running or not options.quantizes():
        return []
    weights = set(_multiplied_eagerly(inputs))
    layers = {layer for module in running for layer in _called_eagerly(module)}
    if not (weights or layers):
        return []
    model = without_ddp(running[0])
    places = {(module, name) for module, name, x in _torch.gathered_weights(model) if x in weights}
    places |= {(layer, "weight") for layer in layers}
    return [
        _entry(slot)
        for slots in slots_by_parameter(model)
        for slot in slots
        if slot.is_linear() and (slot.get() in weights or (slot.module, slot.name) in places)
        if select.wanted(bare(slot.fqn), options, any(x.is_table() for x in slots), False)[0]
    ]


def message(ops: Sequence[Op]) -> str:
    names = list(dict.fromkeys(op.fqn or "(root)" for op in ops))
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return (
        f"Dynamo runs these linears eagerly, in high precision: {', '.join(names[:NAMES_SHOWN])}"
        f"{more}. It skips a forward with a graph break in a loop, and a checkpointed block with "
        "any. Remove the breaks that TORCH_LOGS=graph_breaks shows, or give these linears to "
        f"torch.compile by themselves, or their blocks if those have no break. {SIDE_EFFECTS}"
    )


def _multiplied_eagerly(inputs: Sequence[object]) -> Iterator[Tensor]:
    """The matrices that an eager matmul has read since this compiled call began."""
    seen, pending = _last_steps(_torch.compiled_call_arguments()), list(_last_steps(inputs))
    while pending:
        if (step := pending.pop()) in seen:
            continue
        seen.add(step)
        earlier = [before for before, _ in step.next_functions]
        pending += filter(None, earlier)
        for operand in earlier[-2:] if step.name() in _MATMULS else ():
            while operand and operand.name().startswith(VIEW_STEPS):
                operand = operand.next_functions[0][0]
            if isinstance(getattr(operand, "variable", None), nn.Parameter):
                yield operand.variable


def _last_steps(values: Sequence[object]) -> set[Any]:
    return {x.grad_fn for x in values if isinstance(x, Tensor) and x.grad_fn}


def _called_eagerly(module: nn.Module) -> Iterator[nn.Module]:
    """The plain linears that a running module calls, if its `forward` was skipped."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or not _torch.runs_eagerly(code):
        return
    called = {
        load.argval
        for owner, load in pairwise(dis.get_instructions(code))
        # The spellings of `self.name(...)` in Python 3.11, and since.
        if owner.argval == "self" and (load.opname == "LOAD_METHOD" or "NULL|self" in load.argrepr)
    }
    yield from _plain_linears(module)
    for name, child in module.named_children():
        if name in called and not _torch.has_own_compile(child):
            yield from _plain_linears(child)


def _plain_linears(module: nn.Module) -> Iterator[nn.Module]:
    """Dynamo starts no graph at the `forward` of one of torch's own classes."""
    if type(module).forward is nn.Linear.forward:
        yield module
    elif type(module).forward is nn.Sequential.forward:
        for child in module.children():
            if not _torch.has_own_compile(child):
                yield from _plain_linears(child)


def _entry(slot: Slot) -> Op:
    shape = tuple(slot.get().shape)[:: -1 if slot.is_transposed() else 1]
    return Op(
        fqn=bare(slot.fqn),
        kind="linear",
        rewritten=False,
        reason=REASON,
        input_shape=(None, shape[1]),
        weight_shape=shape,
        recipe=None,
        matmuls=(),
    )
