"""Warn of the linears that Dynamo has run eagerly before the graph that is being compiled.

The backend is never shown such code, but an eager matmul stays in autograd's history of the graph's
inputs. That finds only some of them. `capture` lists them all.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from fp8_compile.backend.cache_key import devices_of
from fp8_compile.compat import dynamo, inductor
from fp8_compile.compat.modules import gathered_weights
from fp8_compile.config import selection
from fp8_compile.config.options import Options
from fp8_compile.config.selection import bare
from fp8_compile.model import caveats
from fp8_compile.model.graph_inputs import VIEW_STEPS, GraphInputs, without_ddp
from fp8_compile.model.parameters import slots_by_parameter
from fp8_compile.model.roles import find_roles
from fp8_compile.passes.cost_model import QUANTIZE_FIRST
from fp8_compile.report import GraphOp

NAMES_SHOWN = 4

_MATMULS = ("MmBackward0", "AddmmBackward0")


def eager_linears(inputs: Sequence[object], options: Options) -> list[str]:
    """Those that the options select, named under the outermost module of this compiled call."""
    running = dynamo.running_modules()
    if not running or not options.quantizes():
        return []
    if not (weights := set(_multiplied_eagerly(inputs))):
        return []
    model = without_ddp(running[0])
    places = {(module, name) for module, name, x in gathered_weights(model) if x in weights}
    roles = find_roles(model)
    return [
        bare(slot.fqn) or "(root)"
        for slots in slots_by_parameter(model)
        for slot in slots
        if slot.is_linear() and (slot.get() in weights or (slot.module, slot.name) in places)
        if selection.wanted(bare(slot.fqn), options, roles.get(id(slot.module)))[0]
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
    seen, pending = _last_steps(dynamo.compiled_call_arguments()), list(_last_steps(inputs))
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


def caveats_of(inputs: Sequence[Any], options: Options, names: GraphInputs) -> Iterator[str]:
    """What to warn of. It is worked out apart from the passes, which a cache hit skips."""
    if options.inductor.get("freezing", inductor.inductor_config.freezing):
        yield (
            "Inductor's freezing is off under the fp8 backend, which keeps quantized weights "
            "itself, and keeps them fresh."
        )
    matrices = [inputs[index] for index in names.weights]
    for device in devices_of(matrices or inputs):
        if caveat := caveats.device_caveat(device, options):
            yield caveat
    if options.quantizes():
        yield from caveats.hidden_experts([*dynamo.frame_modules(), *dynamo.running_modules()[:1]])


def idle_patterns_of(inputs: Sequence[Any], options: Options, names: GraphInputs) -> Iterator[str]:
    matrices = [inputs[index] for index in names.weights]
    if names.holders or (not names.roots and devices_of(matrices)):
        yield from caveats.idle_patterns(options, names)


def advice(entries: Sequence[GraphOp]) -> Iterator[str]:
    if any(QUANTIZE_FIRST in (entry.op.reason or "") for entry in entries):
        yield (
            "Some linears or tables stay in high precision, since quantizing their weights in "
            "every call would cost more than FP8 saves. To serve them in FP8, call "
            "fp8_compile.quantize_(model) first, which also frees the float weights."
        )


def warn_once(messages: Iterator[str], given: set[str]) -> None:
    for message in messages:
        if message not in given:
            given.add(message)
            warnings.warn(message, stacklevel=1)


def warn_of_eager_linears(names: Sequence[str]) -> None:
    """Each of a call's later graphs finds the same ones again."""
    known = dynamo.compile_call_state().setdefault("eager", set())
    if new := [name for name in dict.fromkeys(names) if name not in known]:
        known.update(new)
        warnings.warn(message(new), stacklevel=1)
