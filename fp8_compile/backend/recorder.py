"""Gather the calls that one report sees into one entry for each linear or look-up."""

import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fp8_compile.compat.modules import COMPILED, modules_on_stack, own_parameter
from fp8_compile.config import selection
from fp8_compile.config.recipes import ROLES
from fp8_compile.model.graph_inputs import named_modules, owner_name, without_ddp
from fp8_compile.model.parameters import Slot, slots_by_parameter
from fp8_compile.model.regions import region_of
from fp8_compile.report import SOME_CALLS, GraphOp, OpReport, Report, least_sqnr


@dataclass
class _Calls:
    """The ways in which the ops that read one weight have run."""

    # Where the weight is held, if a module holds it.
    slot: Slot | None
    # For each slice of the weight, its entries in the graphs. A dict keeps them in order.
    compiled: dict[int, dict[GraphOp, None]] = field(default_factory=dict)
    # One entry for each reason that the op has run eagerly.
    eager: dict[str | None, GraphOp] = field(default_factory=dict)


class Recorder:
    def __init__(self) -> None:
        self.report = Report(self._list_ops)
        self._calls: dict[Hashable, _Calls] = {}
        # The outermost modules that were seen running. The largest that holds an op names it.
        self._models: dict[int, nn.Module] = {}
        self._slots = WeakIdKeyDictionary()
        self._lock = threading.RLock()

    def know(self, models: Iterable[nn.Module]) -> None:
        for model in models:
            inner = without_ddp(dict(model.named_children()).get(COMPILED, model))
            self._models[id(inner)] = inner

    def note(self, entry: GraphOp, weight: Tensor | None) -> None:
        """Record that an op of a compiled graph has run with this weight."""
        with self._lock:
            self._calls_of(entry.op, weight).compiled.setdefault(entry.part, {})[entry] = None

    def note_eager(self, op: OpReport, weight: Tensor) -> None:
        with self._lock:
            self._calls_of(op, weight).eager.setdefault(op.reason, GraphOp(op, levels_up=0))

    def _calls_of(self, op: OpReport, weight: Tensor | None) -> _Calls:
        slot = None if weight is None else _choose(self._slots_of(weight), op)
        # A weight that is no parameter may be another object in each call.
        nameless = op.fqn, id(weight) if isinstance(weight, nn.Parameter) else op.weight_shape
        key = (id(slot.module), slot.name) if slot else nameless
        return self._calls.setdefault((key, op.kind), _Calls(slot))

    def close(self) -> None:
        """Work out the final entries now, so that the report keeps no model alive."""
        self.report.list_ops = self._list_ops().copy

    def _slots_of(self, weight: Tensor) -> Sequence[Slot]:
        if weight not in self._slots:
            running = list(dict.fromkeys(modules_on_stack()))
            self.know(running[-1:])
            for module in (*running, *self._models.values()):
                self._slots.update((x[0].get(), x) for x in slots_by_parameter(module))
                if weight in self._slots:
                    break
        slots = self._slots.setdefault(weight, [])
        # Of the modules that share a weight, one that is running is the one that uses it.
        innermost = next(modules_on_stack(), None) if slots else None
        if isinstance(innermost, nn.Linear) and own_parameter(innermost, "weight") is weight:
            return [Slot("", innermost, "weight")]
        return slots

    def _list_ops(self) -> list[OpReport]:
        with self._lock:
            names: dict[int, str] = {}
            for model in sorted(self._models.values(), key=lambda x: -len(list(x.modules()))):
                for name, module in named_modules(model, in_region=True):
                    names.setdefault(id(module), name)
            return [
                _entry([*part, *calls.eager.values()], calls.slot, names)
                for calls in self._calls.values()
                for part in calls.compiled.values() or [{}]
            ]


def _choose(slots: Sequence[Slot], op: OpReport) -> Slot | None:
    """Which of the modules that share a weight an op belongs to."""

    def fit(slot: Slot) -> tuple[bool, int]:
        pairs = zip(reversed(slot.fqn.split(".")), reversed(op.fqn.split(".")), strict=False)
        return slot.is_table() == (op.kind == "embedding"), sum(a == b for a, b in pairs)

    return max(slots, key=fit, default=None)


def _entry(ways: Sequence[GraphOp], slot: Slot | None, names: Mapping[int, str]) -> OpReport:
    op, levels_up = _merged([way.op for way in ways]), ways[0].levels_up
    if slot is None or levels_up is None:
        return op
    parts = owner_name(names.get(id(slot.module), slot.fqn)).split(".")
    op = replace(op, fqn=".".join(parts[: len(parts) - levels_up]))
    region = region_of(slot.module)
    if region and not op.rewritten and op.kind == "linear":
        # Blocks that different patterns exclude share a graph, whose entry names only the first.
        reason = selection.wanted(op.fqn, region.compiler.options, region.role)[1]
        return op if reason in (None, selection.IS_HEAD) else replace(op, reason=reason)
    return op


def _merged(ops: Sequence[OpReport]) -> OpReport:
    """One entry for a linear that has run in training and evaluation, or at several sizes."""
    rewritten = [op for op in ops if op.rewritten]
    if not rewritten:
        return ops[0]
    reasons = [op.reason for op in rewritten if op.reason]
    reasons += [f"{SOME_CALLS}: {op.reason}" for op in ops if not op.rewritten][:1]
    if len({(op.recipe, op.format) for op in rewritten}) > 1:
        reasons.append("other calls have other options")
    roles = [role for role in ROLES if any(role in op.sqnr for op in rewritten)]
    return replace(
        rewritten[0],
        matmuls=tuple(role for role in ROLES if any(role in op.matmuls for op in rewritten)),
        reason="; ".join(dict.fromkeys(reasons)) or None,
        sqnr={x: least_sqnr(op.sqnr[x] for op in rewritten if x in op.sqnr) for x in roles},
        flushed={x: max(op.flushed.get(x, 0.0) for op in rewritten) for x in roles},
    )
