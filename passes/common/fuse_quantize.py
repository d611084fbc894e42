"""Merge quantize work, once the partitioner has settled which graph does what.

All the amaxes of a matrix become one `fused` node, and all its FP8 copies another. Where that is
faster, they take in the ops that produce the matrix, and the work on other matrices that are
produced from the same inputs. Work along rows alone is left to Inductor, which does it well unless
it has to work out an activation twice.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from fp8_compile.compat import aot
from fp8_compile.config import devices
from fp8_compile.config.devices import fits_one_read
from fp8_compile.ops import fused_quantize as fused_ops
from fp8_compile.ops import linear as linear_ops
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.nodes import (
    REPEATED,
    argument,
    arguments,
    dependents,
    emit,
    evaluate,
    is_always,
    is_column_sum,
    is_derivative,
    results,
    unpack,
    unpadded,
    value,
)
from fp8_compile.passes.graph.pointwise_chain import (
    Expression,
    Joined,
    Leaf,
    Op,
    Producers,
    follows_a_reduction,
    has_costly_step,
    in_order,
    is_written,
    leaves,
    matmuls_reading,
)
from fp8_compile.passes.graph.recompute import drop_unsaved_snapshots

aten = torch.ops.aten

# From this size on, our amax of a whole tensor beats Inductor's. It takes one launch, and reads
# the tensor from its end, which is still in the cache.
TILED_MIN_ELEMENTS = 2**20
# How many matrices a kernel has the registers to produce, and to load.
_MOST_MATRICES = 3
_MOST_LOADS = 3
# The instructions that each element needs, and how many an H100 runs while it moves a byte.
_INSTRUCTIONS = {"erf": 12, "tanh": 8, "exp": 3, "sigmoid": 6, "div": 5, "reciprocal": 4}
_JOB_INSTRUCTIONS = 5
_INSTRUCTIONS_PER_BYTE = 7.5
# Functions that our kernels run faster than Inductor's, and those that are worth running once.
_FASTER = ("erf", "tanh")
_COSTLY = (*_FASTER, "exp", "sigmoid")
_CASTS = (linear_ops.quantize, linear_ops.quantize_transposed, linear_ops.quantize_blocks)


class _Vectors(list[fx.Node]):
    """The amaxes, scales and factors that a `fused` node reads."""

    def position(self, node: fx.Node | None) -> int:
        if node is not None and node not in self:
            self.append(node)
        return -1 if node is None else self.index(node)


@dataclass(eq=False)
class _Source:
    """A matrix, and the nodes that quantize it."""

    matrix: fx.Node
    amaxes: list[fx.Node] = field(default_factory=list)
    casts: list[fx.Node] = field(default_factory=list)
    # A bias's gradient, which the amax's read gives for nothing.
    sums: list[fx.Node] = field(default_factory=list)
    producer: Op | None = None
    joined: Joined | None = None
    # Whether another source of the same matrix waits for this one's scales.
    is_awaited: bool = False

    @property
    def jobs(self) -> list[fx.Node]:
        return self.amaxes + self.casts + self.sums

    @property
    def root(self) -> Expression:
        return (
            self.producer
            or (self.joined and self.joined.activation)
            or Leaf(self.matrix, True, True)
        )

    @property
    def is_tiled(self) -> bool:
        return (
            self.is_read_twice
            or any("columns" in argument(node, "over") for node in self.amaxes)
            or any(not _is_plain(node) for node in self.casts)
            or self.is_slow_to_produce
            or self.is_better_read
            or self.activated_part() is not None
        )

    def activated_part(self) -> Joined | None:
        """For a `cat` with an activation in it, which Inductor would work out twice."""
        if not self.takes_one_read:
            return None
        return Producers(self.jobs).before_activation(self.matrix, _COSTLY)

    @property
    def is_better_read(self) -> bool:
        """Whether it is an activation's gradient that an adapter's matmuls need in memory anyway.

        Inductor would load all that it is made of, and work it out, a second time for the cast.
        """
        if not (self.takes_one_read and is_derivative(self.casts[0])):
            return False
        readers = matmuls_reading(self.matrix)
        return bool(readers) and has_costly_step(self.matrix, _COSTLY)

    @property
    def is_slow_to_produce(self) -> bool:
        """Whether it is a costly activation, which Inductor computes for amax and cast apart.

        Inductor's `exp` may also differ from ours in its last bit. So we take an activation of any
        size that backward works out again, and both passes then get the same bytes.
        """
        is_repeated = any(REPEATED in node.meta for node in self.casts)
        if not (self.amaxes and self.casts and (self.fits_one_read or is_repeated)):
            return False
        producer = Producers(self.jobs).of(self.matrix)
        if producer is None or follows_a_reduction(producer):
            return False
        slow = _COSTLY if self.takes_one_read or is_repeated else _FASTER
        return any(isinstance(x, Op) and x.name in slow for x in in_order([producer]))

    @property
    def fits_one_read(self) -> bool:
        rows, columns = value(self.matrix).shape
        has_atomics = any(argument(node, "over") != ["rows"] for node in self.amaxes)
        return isinstance(columns, int) and fits_one_read(
            aot.size_hint(rows) or 0, columns, has_atomics
        )

    @property
    def is_read_twice(self) -> bool:
        """Whether it is read from memory once for the tensor's amax and again for the cast."""
        return (
            any("tensor" in argument(node, "over") for node in self.amaxes)
            and (aot.size_hint(value(self.matrix).numel()) or 0) >= TILED_MIN_ELEMENTS
            and is_written(self.matrix)
        )

    @property
    def takes_one_read(self) -> bool:
        if len(self.amaxes) != 1 or len(self.casts) != 1 or not _is_plain(self.casts[0]):
            return False
        (amax,) = self.amaxes
        return (
            sorted(argument(amax, "over")) in (["columns", "rows"], ["rows"])
            and (len(argument(amax, "over")) == 1 or not any(_factors(amax)))
            and list(results(amax)[argument(amax, "over").index("rows")].users) == self.casts
            and self.fits_one_read
        )


def _is_plain(cast: fx.Node) -> bool:
    return cast.target is linear_ops.quantize and not argument(cast, "transpose")


def _factors(node: fx.Node) -> list[fx.Node | None]:
    """The factor of each extent of an `amax`, or the one factor of a cast."""
    named = aot.named_arguments(node)
    if node.target is linear_ops.amax:
        return list(named["factors"] or [None] * len(named["over"]))
    return [named.get("factor")]


def fuse_quantize(graph: fx.Graph, context: Context) -> int:
    drop_unsaved_snapshots(graph)
    _transpose_bytes(graph)
    _drop_unread_amaxes(graph)
    sources = [source for source in _sources(graph) if source.is_tiled]
    if not sources:
        return 0
    producers = Producers({node for source in sources for node in source.jobs})
    for source in sources:
        source.producer = producers.of(source.matrix)
        source.joined = source.activated_part() or producers.parts_of(source.matrix)
    # A fused node's results take the place of nodes that a later group may read.
    replaced: dict[fx.Node, fx.Node] = {}
    for related in _sharing_inputs(sources):
        groups = [related] if _can_run_together(related, replaced) else [[x] for x in related]
        for group in groups:
            if not _pays(group, producers, replaced):
                for source in group:
                    source.producer = None
            for part in [group] if group[0].producer else [[x] for x in group]:
                _fuse(part, replaced)
    graph.eliminate_dead_code()
    return len(sources)


def _transpose_bytes(graph: fx.Graph) -> None:
    """quantize_transposed(x, scale) -> quantize_transposed(data), if this graph makes `data`."""
    changed = False
    for node in graph.find_nodes(op="call_function", target=linear_ops.quantize_transposed):
        scale = argument(node, "scale")
        is_native = devices.facts(value(argument(node, 0)).device).native
        if is_native and scale is not None and scale.target is operator.getitem:
            cast = argument(scale, 0)
            with graph.inserting_after(cast):
                data = emit(cast, operator.getitem, cast, 0)
            for other in [x for x in cast.users if x.args == data.args and x is not data]:
                other.replace_all_uses_with(data)
            with graph.inserting_before(node):
                node.args = arguments(node, x=unpadded(node, data, argument(node, "x")), scale=None)
            changed = True
    if changed:
        graph.eliminate_dead_code()


def _drop_unread_amaxes(graph: fx.Graph) -> None:
    """amax(x, [rows, columns]) -> amax(x, [rows]), where backward takes the other for itself."""
    for node in graph.find_nodes(op="call_function", target=linear_ops.amax):
        read = sorted(results(node).items())
        node.args = node.args[0], *([entries[i] for i, _ in read] for entries in node.args[1:])
        evaluate(node)
        for index, (_, result) in enumerate(read):
            result.update_arg(1, index)
            node.append(result)


def _sources(graph: fx.Graph) -> Iterable[_Source]:
    found: dict[tuple[fx.Node, bool], _Source] = {}
    for node in graph.nodes:
        if node.target in (linear_ops.amax, *_CASTS):
            matrix = argument(node, 0)
            if devices.facts(value(matrix).device).native:
                source = found.setdefault((matrix, _waits_for_own_scales(node)), _Source(matrix))
                (source.amaxes if node.target is linear_ops.amax else source.casts).append(node)
    for (matrix, waits), source in found.items():
        source.is_awaited = not waits and (matrix, True) in found
        # Inductor cannot add up the tiles' sums if their number depends on data.
        is_counted = aot.size_hint(value(matrix).size(0)) is not None
        if source.amaxes and is_counted and not source.takes_one_read:
            source.sums = [x for x in matrix.users if is_column_sum(x)]
    return found.values()


def _waits_for_own_scales(node: fx.Node) -> bool:
    """Whether its factor is worked out from the scales of another copy of the same matrix."""
    step = _factors(node)[0]
    while step is not None and step.all_input_nodes and step.target not in _CASTS:
        step = step.all_input_nodes[0]
    return step is not None and step.target in _CASTS and step.args[0] is node.args[0]


def _loads(group: Iterable[_Source]) -> set[fx.Node]:
    return {leaf.node for leaf in leaves([source.root for source in group]) if leaf.is_whole}


def _sharing_inputs(sources: Sequence[_Source]) -> Iterator[list[_Source]]:
    groups: list[list[_Source]] = []
    by_load: dict[tuple[fx.Node, int], list[_Source]] = defaultdict(list)
    for source in sources:
        group: list[_Source] = []
        if source.producer and not source.takes_one_read and not source.is_awaited:
            keys = [(node, value(source.matrix).size(1)) for node in sorted(_loads([source]))]
            shared = (by_load[key] for key in keys if 0 < len(by_load[key]) < _MOST_MATRICES)
            group = next((x for x in shared if len(_loads([*x, source])) <= _MOST_LOADS), [])
            by_load.update(dict.fromkeys(keys, group))
        if not group:
            groups.append(group)
        group.append(source)
    return iter(groups)


def _can_run_together(group: Sequence[_Source], replaced: dict[fx.Node, fx.Node]) -> bool:
    """Whether one kernel can do them all. It cannot if one is made from another's FP8 copy."""
    if len(group) == 1:
        return True
    rows = value(group[0].matrix).size(0)
    jobs = [node for source in group for node in source.jobs]
    own = {result for source in group for node in source.amaxes for result in node.users}
    inputs = [replaced.get(leaf.node, leaf.node) for leaf in leaves([x.root for x in group])]
    inputs += [x for node in jobs for x in node.all_input_nodes[1:] if x not in own]
    waiting = dependents(jobs, max([*inputs, *jobs]))
    return (
        all(is_always(value(source.matrix).size(0) == rows) for source in group)
        and not any(node in waiting for node in inputs)
        and not any(node.is_impure() for node in waiting)
    )


def _pays(group: Sequence[_Source], producers: Producers, replaced: Collection[fx.Node]) -> bool:
    """Whether producing the matrices in each pass takes no longer than writing them once."""

    def size(nodes: Iterable[fx.Node]) -> int:
        return sum(value(node).element_size() for node in nodes)

    def arithmetic(part: Sequence[_Source], jobs: int) -> float:
        steps = (x for x in in_order([source.root for source in part]) if isinstance(x, Op))
        count = sum(_INSTRUCTIONS.get(step.name, 1) for step in steps) + jobs * _JOB_INSTRUCTIONS
        return count / _INSTRUCTIONS_PER_BYTE

    loads = _loads(group)
    lazy = {node for node in loads if node not in replaced and not producers.is_in_memory(node)}
    # Both times are in bytes moved for each element of the matrix.
    fused_time: float = size(lazy)
    written_time: float = size(x.matrix for x in group)
    if not any(follows_a_reduction(source.root) for source in group):
        written_time = max(written_time + size(loads - lazy), arithmetic(group, 0))
    finding = [x for x in group if x.amaxes and not x.takes_one_read]
    casting = [x for x in group if x.casts]
    for part, stored in ((finding, 0), (casting, sum(len(x.casts) for x in casting))):
        fused_time += max(size(_loads(part)) + stored, arithmetic(part, stored or 2 * len(part)))
        written_time += size(x.matrix for x in part) + stored
    return len(loads) <= _MOST_LOADS and fused_time <= written_time


def _fuse(group: Sequence[_Source], replaced: dict[fx.Node, fx.Node]) -> None:
    if group[0].takes_one_read:
        ((amax,), (cast,)) = group[0].amaxes, group[0].casts
        extent = "columns" if "columns" in argument(amax, "over") else ""
        vectors = _Vectors()
        job = _cast_job(cast, vectors, has_amax=False)._replace(op="quantize_rows", extent=extent)
        found = _emit([amax, cast], [(group[0], job)], vectors, replaced)
        _replace(cast, found[:2], replaced)
        # Only the cast read the rows' amax.
        _replace(amax, found[-1:] * 2, replaced)
        return
    _fuse_amaxes(group, replaced)
    if pairs := [(x, node) for x in group for node in x.casts]:
        casts = [node for _, node in pairs]
        vectors = _Vectors()
        jobs = [(x, _cast_job(node, vectors)) for x, node in pairs]
        parts = iter(_emit(casts, jobs, vectors, replaced))
        for node in casts:
            _replace(node, [next(parts), next(parts)], replaced)


def _fuse_amaxes(group: Sequence[_Source], replaced: dict[fx.Node, fx.Node]) -> None:
    # Inductor takes the amax of rows, or of a tensor, in the kernel that writes it.
    pairs = [
        (x, node)
        for x in group
        for node in x.amaxes
        if x.producer
        or x.joined
        or x.sums
        or x.is_read_twice
        or "columns" in argument(node, "over")
    ]
    if not pairs:
        return
    sums = [(x, node) for x in group for node in x.sums]
    vectors = _Vectors()
    jobs = [
        (x, fused_ops.Job("amax", 0, extent, factor=vectors.position(factor)))
        for x, node in pairs
        for extent, factor in zip(argument(node, "over"), _factors(node), strict=True)
    ]
    jobs += [
        (x, fused_ops.Job("sum", 0, dtype=fused_ops.type_name(value(node).dtype)))
        for x, node in sums
    ]
    parts = iter(_emit([node for _, node in pairs + sums], jobs, vectors, replaced))
    for _, node in pairs:
        _replace(node, [next(parts) for _ in argument(node, 1)], replaced)
    for _, node in sums:
        replaced[node] = next(parts)
        node.replace_all_uses_with(replaced[node])
        node.graph.erase_node(node)


def _cast_job(node: fx.Node, vectors: _Vectors, has_amax: bool = True) -> fused_ops.Job:
    named = aot.named_arguments(node)
    return fused_ops.Job(
        node.target.overloadpacket.__name__,  # type: ignore[union-attr]
        0,
        dtype=fused_ops.type_name(named["dtype"]),
        power_of_two=named["power_of_two"],
        transpose=named.get("transpose", True),
        amax=vectors.position(named.get("amax") or named.get("scale")) if has_amax else -1,
        format=named.get("format"),
        factor=vectors.position(named.get("factor")),
    )


def _emit(
    nodes: Sequence[fx.Node],
    jobs: Sequence[tuple[_Source, fused_ops.Job]],
    vectors: Sequence[fx.Node],
    replaced: dict[fx.Node, fx.Node],
) -> list[fx.Node]:
    """The results of a `fused` node that stands in for `nodes`, placed before all their readers."""
    roots, joined = [source.root for source, _ in jobs], jobs[0][0].joined
    loaded, steps = leaves(roots), [x for x in in_order(roots) if isinstance(x, Op)]
    values = {x: index for index, x in enumerate([*loaded, *steps])}
    program = fused_ops.Program(
        [
            fused_ops.Step(
                x.name,
                fused_ops.type_name(x.dtype),
                [a if isinstance(a, float) else values[a] for a in x.args],
            )
            for x in steps
        ],
        [job._replace(value=values[source.root]) for source, job in jobs],
        joined.dim if joined else None,
    )
    inputs = [replaced.get(x, x) for x in (joined.parts if joined else [x.node for x in loaded])]
    first = min(nodes)
    last_input = max(first.prev, *inputs, *vectors)
    place = last_input.next
    waiting = dependents(nodes, last_input)
    with first.graph.inserting_before(place):
        if joined:
            inputs = [emit(first, aten.view.default, x, [-1, value(x).size(-1)]) for x in inputs]
        elif steps:
            columns = value(argument(first, 0)).size(1)
            shapes = ([-1 if x.has_rows else 1, columns if x.has_columns else 1] for x in loaded)
            inputs = [
                emit(first, aten.view.default, *pair) for pair in zip(inputs, shapes, strict=True)
            ]
        parts = unpack(emit(first, fused_ops.fused, inputs, list(vectors), program.text()))
    for node in waiting:
        place.prepend(node)
    return parts


def _replace(node: fx.Node, parts: Sequence[fx.Node], replaced: dict[fx.Node, fx.Node]) -> None:
    """Erase an op with several results, giving their readers `parts` instead."""
    for result in list(node.users):
        replaced[result] = parts[argument(result, 1)]
        result.replace_all_uses_with(replaced[result])
        node.graph.erase_node(result)
    node.graph.erase_node(node)
