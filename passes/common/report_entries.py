"""Write the report's entry for each op, before the rewrites take its nodes out of the graph."""

from collections import defaultdict
from collections.abc import Hashable

from torch import fx

from fp8_compile.compat import aot
from fp8_compile.config.recipes import ROLES
from fp8_compile.model.graph_inputs import GraphInputs
from fp8_compile.passes.family import Choice, Context
from fp8_compile.passes.graph.candidates import Candidate, levels_up
from fp8_compile.passes.graph.nodes import matrix_key
from fp8_compile.report import GraphOp, OpReport


def list_ops(graph: fx.Graph, context: Context) -> int:
    context.entries = []
    parts: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)
    for kind, choice in in_report_order(context):
        op = choice.op
        index = _weight_input(op.weight, context.inputs)
        known = parts[kind, op.fqn, index]
        part = known.setdefault(matrix_key(op.weight)[0], len(known))
        levels = None if index is None else levels_up(op, context.inputs.weights[index])
        context.entries.append(GraphOp(_entry(kind, choice), index, levels, part))
    context.entries += context.head_entries
    return 0


def in_report_order(context: Context) -> list[tuple[str, Choice[Candidate]]]:
    """Each choice with its family's kind: the tables first, and each part in the graph's order."""
    found = [(family.kind, x) for family, choices in context.choices.items() for x in choices]
    return sorted(found, key=lambda x: (not x[1].op.is_table, _place(x[1].op)))


def _place(op: Candidate) -> fx.Node:
    return op.enclosing or op.sites[0].node


def _entry(kind: str, choice: Choice[Candidate]) -> OpReport:
    roles = {site.role for site, _ in choice.matmuls()}
    return OpReport(
        fqn=choice.op.fqn,
        kind=kind,
        rewritten=bool(choice.recipe or choice.format),
        reason=choice.reason,
        input_shape=tuple(map(aot.size_hint, choice.op.input_shape)),
        weight_shape=tuple(map(aot.size_hint, choice.op.weight_shape)),
        recipe=choice.recipe,
        matmuls=tuple(role for role in ROLES if role in roles),
        format=choice.format,
        expected_speedup=choice.speedup,
    )


def _weight_input(weight: fx.Node, inputs: GraphInputs) -> int | None:
    """The position of the nearest parameter that a weight is computed from."""
    nodes, seen = [weight], {weight}
    for node in nodes:
        if node.op == "placeholder" and (index := aot.input_index(node)) in inputs.weights:
            return index
        nodes += [x for x in node.all_input_nodes if x not in seen]
        seen.update(node.all_input_nodes)
    return None
