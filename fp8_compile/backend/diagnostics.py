"""The warnings of a compile. They are worked out apart from the passes, which a cache hit skips."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from fp8_compile.backend.cache_key import devices_of
from fp8_compile.compat import dynamo, inductor
from fp8_compile.compat.modules import autograd_history, gathered_weights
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


def warn_of_options(
    inputs: Sequence[Any], options: Options, names: GraphInputs, given: set[str]
) -> None:
    """Warn of options that cannot work here, skipping the messages already in `given`."""
    messages = []
    if options.inductor.get("freezing", inductor.inductor_config.freezing):
        messages.append(
            "Inductor's freezing is off under the fp8 backend, since it would serve stale weights. "
            "fp8_compile.quantize_ and cache_weights=True quantize them ahead of the call."
        )
    matrices = [inputs[index] for index in names.weights]
    messages += filter(
        None, (caveats.device_caveat(x, options) for x in devices_of(matrices or inputs))
    )
    if options.quantizes():
        messages += caveats.hidden_experts([*dynamo.frame_modules(), *dynamo.running_modules()[:1]])
    _warn_once(messages, given)


def warn_of_missed_linears(
    inputs: Sequence[Any], options: Options, names: GraphInputs, given: set[str]
) -> None:
    """Warn of patterns that have no effect, and of linears that Dynamo has run eagerly."""
    if names.holders or (not names.roots and devices_of([inputs[i] for i in names.weights])):
        _warn_once(caveats.idle_patterns(options, names), given)
    # Each of a call's later graphs finds the same linears again.
    new = [name for name in dict.fromkeys(_eager_linears(inputs, options)) if name not in given]
    if new:
        given.update(new)
        more = f" and {len(new) - NAMES_SHOWN} more" if len(new) > NAMES_SHOWN else ""
        warnings.warn(
            f"Dynamo runs these linears eagerly, in high precision: {', '.join(new[:NAMES_SHOWN])}"
            f"{more}. It skips a forward with a graph break in a loop, and a checkpointed block "
            "with any. Use fp8_compile.enable(model), or remove the breaks that "
            "TORCH_LOGS=graph_breaks shows.",
            stacklevel=1,
        )


def warn_of_float_weights(entries: Sequence[GraphOp], given: set[str]) -> None:
    if any(QUANTIZE_FIRST in (entry.op.reason or "") for entry in entries):
        message = (
            "Some linears or tables stay in high precision, since quantizing their weights in "
            "every call would cost more than FP8 saves. To serve them in FP8, call "
            "fp8_compile.quantize_(model) first, which also frees the float weights."
        )
        _warn_once([message], given)


def _warn_once(messages: Iterable[str], given: set[str]) -> None:
    for message in messages:
        if message not in given:
            given.add(message)
            warnings.warn(message, stacklevel=1)


def _eager_linears(inputs: Sequence[object], options: Options) -> list[str]:
    """The selected linears that have run eagerly in this compiled call, before this graph.

    An eager matmul stays in autograd's history of the graph's inputs, so this finds only those that
    are trained. `capture` lists them all.
    """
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


def _multiplied_eagerly(inputs: Sequence[object]) -> Iterator[Tensor]:
    """The matrices that an eager matmul has read since this compiled call began."""
    known = _last_steps(dynamo.compiled_call_arguments())
    for step in autograd_history(_last_steps(inputs), known):
        earlier = [before for before, _ in step.next_functions]
        for operand in earlier[-2:] if step.name() in _MATMULS else ():
            while operand and operand.name().startswith(VIEW_STEPS):
                operand = operand.next_functions[0][0]
            if isinstance(getattr(operand, "variable", None), nn.Parameter):
                yield operand.variable


def _last_steps(values: Sequence[object]) -> set[Any]:
    return {x.grad_fn for x in values if isinstance(x, Tensor) and x.grad_fn}
