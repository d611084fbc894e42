"""The report's entries for one compiled graph, and the file that keeps them.

A report may be opened long after a compile. Torch's cache of whole compiles skips the passes that
make the entries, so they are saved beside it.
"""

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fp8_compile.compat import aot, inductor
from fp8_compile.model.graph_inputs import GraphInputs
from fp8_compile.passes.family import Choice
from fp8_compile.passes.graph.nodes import matrix_key, operands
from fp8_compile.report import OpReport


@dataclass(eq=False)
class GraphOp:
    """An op of a graph. Equal blocks share the graph, so only a call shows whose op it is."""

    op: OpReport
    # Which of the graph's inputs its weight comes from.
    weight: int | None = None
    # How many levels above the weight's module lies the one that names the op, if it is above it.
    levels_up: int | None = None
    # Tells apart the linears that read different slices of one parameter.
    part: int = 0


def of_linears(choices: Sequence[Choice], names: GraphInputs) -> list[GraphOp]:
    """Call it before the rewrites, which take the matmuls out of the graph."""
    entries = []
    parts: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)
    for choice in choices:
        op, site = choice.entry(), choice.linear.sites[0]
        weight = operands(site.node)[site.right]
        index = _weight_input(weight, names)
        known = parts[op.fqn, index]
        part = known.setdefault(matrix_key(weight)[0], len(known))
        entries.append(GraphOp(op, index, _levels_up(op, index, names), part))
    return entries


def of_tables(ops: Iterable[OpReport], names: GraphInputs) -> list[GraphOp]:
    tables = {name: i for i, x in names.weights.items() if x.is_embedding for name in x.owners}
    return [GraphOp(op, tables.get(op.fqn), 0 if op.fqn in tables else None) for op in ops]


def _weight_input(weight: fx.Node, names: GraphInputs) -> int | None:
    """The nearest parameter that a weight is computed from."""
    nodes, seen = [weight], {weight}
    for node in nodes:
        if node.op == "placeholder" and (index := aot.input_index(node)) in names.weights:
            return index
        nodes += [x for x in node.all_input_nodes if x not in seen]
        seen.update(node.all_input_nodes)
    return None


def _levels_up(op: OpReport, index: int | None, names: GraphInputs) -> int | None:
    own = op.fqn.split(".") if op.fqn else []
    owners = [
        x.split(".") if x else [] for x in (() if index is None else names.weights[index].owners)
    ]
    return min((len(x) - len(own) for x in owners if x[: len(own)] == own), default=None)


def file_for(module: fx.GraphModule, inputs: Sequence[Any], facts: object) -> Path:
    """`facts` are what decides the entries besides the graph and its inputs."""
    graphs = [part.code for part in module.modules() if isinstance(part, fx.GraphModule)]
    values = [x.meta.get("example_value") for x in module.graph.find_nodes(op="placeholder")]
    layouts = [
        (type(x), x.dtype, x.device, x.shape, x.stride(), x.requires_grad)
        if isinstance(x, torch.Tensor) and x.layout is torch.strided
        else str(x)
        for x in values
    ]
    sizes = [aot.size_hint(x) for x in inputs if isinstance(x, torch.SymInt)]
    modes = torch.is_grad_enabled(), inductor.inductor_config.triton.cudagraphs, torch.__version__
    key = hashlib.sha256(repr((facts, graphs, layouts, sizes, modes)).encode()).hexdigest()
    return Path(inductor.cache_dir(), "fp8_compile", key)


def load(file: Path) -> list[GraphOp] | None:
    return pickle.loads(file.read_bytes()) if file.exists() else None


def save(file: Path, entries: list[GraphOp]) -> None:
    inductor.write_atomic(str(file), pickle.dumps(entries), make_dirs=True)
