"""Warn of the linears that Dynamo has run eagerly before the graph that is being compiled.

The backend is never shown such code, but an eager matmul stays in autograd's history of the graph's
inputs. That finds only some of them. `capture` lists them all.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from fp8_compile import _torch
from fp8_compile.layers import slots_by_parameter
from fp8_compile.names import VIEW_STEPS, bare, without_ddp
from fp8_compile.options import Options
from fp8_compile.passes import select
from fp8_compile.roles import find_roles

NAMES_SHOWN = 4

_MATMULS = ("MmBackward0", "AddmmBackward0")


def eager_linears(inputs: Sequence[object], options: Options) -> list[str]:
    """Those that the options select, named under the outermost module of this compiled call."""
    running = _torch.running_modules()
    if not running or not options.quantizes():
        return []
    if not (weights := set(_multiplied_eagerly(inputs))):
        return []
    model = without_ddp(running[0])
    places = {(module, name) for module, name, x in _torch.gathered_weights(model) if x in weights}
    roles = find_roles(model)
    return [
        bare(slot.fqn) or "(root)"
        for slots in slots_by_parameter(model)
        for slot in slots
        if slot.is_linear() and (slot.get() in weights or (slot.module, slot.name) in places)
        if select.wanted(bare(slot.fqn), options, roles.get(id(slot.module)))[0]
    ]


def message(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return (
        f"Dynamo runs these linears eagerly, in high precision: {', '.join(names[:NAMES_SHOWN])}"
        f"{more}. It skips a forward with a graph break in a loop, and a checkpointed block with "
        "any. Use fp8_compile.enable(model), or remove the breaks that TORCH_LOGS=graph_breaks "
        "shows."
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
