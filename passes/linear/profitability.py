"""Keep only the rewrites that are expected to pay on the card, and say what each should gain."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from torch import SymInt, Tensor, fx

from fp8_compile.compat import aot, inductor
from fp8_compile.compat.modules import tree_leaves
from fp8_compile.config import devices
from fp8_compile.config.devices import Device
from fp8_compile.config.options import Options
from fp8_compile.passes import cost_model, token_counts
from fp8_compile.passes.cost_model import (
    QUANTIZE_FIRST,
    Rest,
    Time,
    Work,
    as_ready,
    is_quantized_in_each_call,
    total,
)
from fp8_compile.passes.family import Context
from fp8_compile.passes.graph.nodes import is_derivative, is_view, matrix_key, operands, value
from fp8_compile.passes.graph.pointwise_chain import Producers, is_pointwise
from fp8_compile.passes.graph.shared_input import MOST_MERGED, may_take_any_strides
from fp8_compile.passes.linear import merge_backward
from fp8_compile.passes.linear.match import Choice
from fp8_compile.passes.token_counts import MANY, Sizes

# The rates are fitted to no weight with a shorter side.
_NARROWEST = 256
# As a share of the rewritten linears' time. A smaller gain is within the estimate's usual error.
_LEAST_GAIN = 0.05
# Microseconds. Hosts take from 1 to 3 ms to launch even one FP8 linear's training step. It is not
# one of the fitted rates, since a fit on a fast host would lower it.
_SHORTEST_STEP = 3000

# Linears that read one input.
Group = tuple[Work, ...]


def review(choices: Sequence[Choice], context: Context) -> list[Choice]:
    result = dict(enumerate(choices))
    by_card: dict[Device, dict[int, Choice]] = defaultdict(dict)
    for index, choice in result.items():
        if choice.recipe and (facts := devices.facts(choice.op.device)).runs_triton:
            by_card[facts][index] = choice
    for facts, own in by_card.items():
        result |= _review_card(own, facts, context)
    return list(result.values())


def _review_card(
    choices: Mapping[int, Choice], facts: Device, context: Context
) -> dict[int, Choice]:
    options = context.options
    estimate = Estimate(choices, facts, options)
    speedups = estimate.speedups(aot.size_hint)
    result = {index: replace(choice, speedup=speedups[index]) for index, choice in choices.items()}
    if options.force:
        return result
    linears = [choice.op for choice in choices.values()]
    verdict = token_counts.decide(
        linears, estimate.choose, estimate.may_switch, context, keeps_short=True
    )
    works, speedups = estimate.works(verdict.sizes), estimate.speedups(verdict.sizes)
    left = [index for index in choices if index not in verdict.chosen]
    gain_if_ready: Collection[int] = ()
    if any(is_quantized_in_each_call(choices[index].op, options) for index in left):
        ready = {index: as_ready(choice) for index, choice in choices.items()}
        gain_if_ready = Estimate(ready, facts, options).choose(aot.size_hint)
    for index in left:
        reason = verdict.below_threshold(index) or _reason(works[index], speedups[index])
        if index in gain_if_ready and is_quantized_in_each_call(choices[index].op, options):
            reason = f"{reason}. {QUANTIZE_FIRST}"
        result[index] = result[index].declined(reason)
    return result


class Estimate:
    """The times of a graph's linears on one card, for a batch of any size."""

    def __init__(self, choices: Mapping[int, Choice], facts: Device, options: Options) -> None:
        self.linears, self.facts = {i: choice.op for i, choice in choices.items()}, facts
        readers: dict[Hashable, list[int]] = defaultdict(list)
        for index, choice in choices.items():
            readers[matrix_key(_operand(choice, "output"))].append(index)
        self.readers = list(readers.values())
        producers = Producers({site.node for x in choices.values() for site, _ in x.matmuls()})
        merged = {
            id(choice): sum(int(x.op.out_features) for x in run)
            for run in merge_backward.find(list(choices.values()))
            for choice in run
        }
        self.first_seen = {}
        for indices in self.readers:
            joined = _joined([choices[index] for index in indices])
            for index in indices:
                key = id(choices[index])
                together = merged.get(key, 0), joined.get(key, 0)
                self.first_seen[index] = _work(choices[index], producers, *together)
        self.rest = _OtherOps(list(choices.values()))
        # A small served model is bound by the host in any precision, unless it is in a CUDA graph.
        self.is_captured = options.inductor.get(
            "triton.cudagraphs", inductor.inductor_config.triton.cudagraphs
        ) or all(linear.is_served for linear in self.linears.values())

    def works(self, sizes: Sizes) -> dict[int, Work]:
        return {
            index: replace(work, tokens=sizes(self.linears[index].estimated_tokens) or MANY)
            for index, work in self.first_seen.items()
        }

    def groups(self, sizes: Sizes) -> list[Group]:
        works = self.works(sizes)
        return [tuple(works[index] for index in indices) for indices in self.readers]

    def speedups(self, sizes: Sizes) -> dict[int, float]:
        return {
            index: _speedup(work, group, self.facts)
            for indices, group in zip(self.readers, self.groups(sizes), strict=True)
            for index, work in zip(indices, group, strict=True)
        }

    def choose(self, sizes: Sizes) -> frozenset[int]:
        groups = self.groups(sizes)
        chosen = worthwhile(groups, self.facts, self.is_captured, self.rest.at(sizes))
        return frozenset(
            index
            for indices, group in zip(self.readers, groups, strict=True)
            for index, work in zip(indices, group, strict=True)
            if self.linears[index].stored or work in chosen.get(group, ())
        )

    def may_switch(self, sizes: Sizes, short: frozenset[int], long: frozenset[int]) -> bool:
        works, rest = self.works(sizes), cost_model.beside(self.rest.at(sizes), self.facts)
        plain = total([rest, *(cost_model.plain(work, self.facts) for work in works.values())])

        def length(chosen: frozenset[int]) -> float:
            groups = [tuple(works[i] for i in indices if i in chosen) for indices in self.readers]
            overhead = cost_model.overhead([works[index] for index in chosen], self.facts)
            time = total([plain, overhead, *(_change(x, self.facts) for x in groups if x)])
            return time.gpu if self.is_captured else max(time)

        return length(long) <= length(short)


def worthwhile(
    groups: Sequence[Group], facts: Device, is_captured: bool, rest: Rest
) -> Mapping[Group, Group]:
    """The members of each group that are to be rewritten. Equal groups get the same answer."""

    def length(time: Time) -> float:
        return time.gpu if is_captured else max(time)

    plain = (cost_model.plain(work, facts) for group in groups for work in group)
    before = now = total([cost_model.beside(rest, facts), *plain])
    if not is_captured and before.gpu < _SHORTEST_STEP:
        return {}
    changes = {}
    for group in dict.fromkeys(groups):
        if paying := _paying(group, facts):
            changes[group] = total([_change(paying, facts)] * groups.count(group))
    chosen = {}
    # Groups are taken in order of the GPU time that they save for each extra launch, as long as
    # launching stays quicker than the GPU's work.
    for group in sorted(changes, key=lambda x: changes[x].gpu / max(changes[x].host, 1)):
        if length(after := total([now, changes[group]])) < length(now):
            now, chosen[group] = after, _paying(group, facts)
    works = [work for group in groups for work in chosen.get(group, ())]
    margin = Time(_LEAST_GAIN * sum(cost_model.plain(work, facts).gpu for work in works))
    after = total([now, cost_model.overhead(works, facts), margin])
    return chosen if length(after) < length(before) else {}


def _saving(work: Work, facts: Device) -> float:
    return cost_model.plain(work, facts).gpu - cost_model.own(work, facts).gpu


def _paying(group: Group, facts: Device) -> Group:
    """The linears that gain if their input is quantized anyway."""
    return tuple(work for work in group if _saving(work, facts) > 0 and not _is_narrow(work))


def _is_narrow(work: Work) -> bool:
    """Whether it is trained and as narrow as a low-rank adapter. Merged linears count together."""
    return (
        not work.is_served and min(work.in_features, work.merged or work.out_features) < _NARROWEST
    )


def _change(works: Group, facts: Device) -> Time:
    before = total(cost_model.plain(work, facts) for work in works)
    after = total(
        [cost_model.shared(works, facts), *(cost_model.own(work, facts) for work in works)]
    )
    return Time(after.gpu - before.gpu, after.host - before.host)


def _speedup(work: Work, group: Group, facts: Device) -> float:
    """The gain in GPU time. The linears that gain pay for their input in proportion to that."""
    paying = _paying(group, facts)
    if work in paying:
        share = _saving(work, facts) / sum(_saving(x, facts) for x in paying)
        extra = share * cost_model.shared(paying, facts).gpu
    else:
        extra = 0 if paying else cost_model.shared(group, facts).gpu / len(group)
    return cost_model.plain(work, facts).gpu / (cost_model.own(work, facts).gpu + extra)


def _reason(work: Work, speedup: float | None) -> str:
    shape = f"{work.tokens} tokens by a {work.out_features} x {work.in_features} weight"
    if speedup is not None and speedup <= 1:
        return f"FP8 is not expected to be faster for {shape}; see force"
    if _is_narrow(work):
        return f"the estimate does not hold for a weight with a side under {_NARROWEST}; see force"
    if speedup is not None and speedup * (1 - _LEAST_GAIN) <= 1:
        return f"the gain expected for {shape} is within the estimate's error; see force"
    way = "force" if work.is_served else "mode='reduce-overhead', or force"
    return f"more launches would cost what FP8 saves on {shape}; see {way}"


class _OtherOps:
    """A graph's ops beside the linears. Pointwise ones are taken to be a part of another kernel."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        matmuls = {site.node for choice in choices for site in choice.op.sites}
        self.kernels = 0
        # Sums of sizes, as how many times each size counts. `sizes` has the size for each key.
        self.moved, self.products = Counter[Hashable](), Counter[Hashable]()
        self.sizes: dict[Hashable, int | SymInt] = {}
        for node in choices[0].op.sites[0].node.graph.nodes:
            is_op = isinstance(node.target, aot.OpOverload) and node not in matmuls
            if is_op and not is_view(node) and not is_pointwise(node) and _elements(node):
                self.kernels += 1
                # Each element counts as 2 bytes: a reduction's float32 input is seldom written.
                for size in (size for x in (node, *node.all_input_nodes) for size in _elements(x)):
                    self.moved[self._key(size)] += 2
                if aot.is_attention(node):
                    given = aot.named_arguments(node)
                    size = value(given["query"]).numel() * value(given["key"]).size(-2)
                    self.products[self._key(size)] += 5 if is_derivative(node) else 2

    def _key(self, size: int | SymInt) -> Hashable:
        self.sizes[key := aot.size_key(size)] = size
        return key

    def at(self, sizes: Sizes) -> Rest:
        moved, products = (
            sum(count * (sizes(self.sizes[key]) or 0) for key, count in terms.items())
            for terms in (self.moved, self.products)
        )
        return Rest(self.kernels, moved, products)


def _elements(node: fx.Node) -> list[int | SymInt]:
    """The size of each of a node's results, unless it is empty or depends on data."""
    tensors = (x for x in tree_leaves(node.meta.get("val")) if isinstance(x, Tensor))
    return [size for x in tensors if aot.size_hint(size := x.numel())]


def _joined(group: Sequence[Choice]) -> dict[int, int]:
    """`Work.joined` by a choice's `id`, as `hoist_weights` makes it if all are rewritten."""
    cached = [x for x in group if x.op.is_served and x.op.is_ready and not x.op.stored]
    found = {}
    for start in range(0, len(cached) - 1, MOST_MERGED):
        run = cached[start : start + MOST_MERGED]
        widths = [aot.size_hint(x.op.out_features) or MANY for x in run]
        is_one = all(may_take_any_strides(x.op.sites[0].node) for x in run)
        for choice, width in zip(run, widths, strict=True):
            found[id(choice)] = sum(widths) if is_one else width
    return found


def _work(choice: Choice, producers: Producers, merged: int, joined: int) -> Work:
    linear, recipes = choice.op, {site.role: matmul for site, matmul in choice.matmuls()}
    sizes = linear.estimated_tokens, linear.in_features, linear.out_features
    tokens, in_features, out_features = (aot.size_hint(size) or MANY for size in sizes)
    return Work(
        tokens=tokens,
        in_features=in_features,
        out_features=out_features,
        size=value(linear.weight).element_size(),
        matmuls=tuple((site.role, recipes.get(site.role)) for site in linear.sites),
        is_served=linear.is_served,
        is_ready=linear.is_ready,
        fused=frozenset(_fused(choice, producers)),
        merged=merged,
        joined=joined,
    )


def _fused(choice: Choice, producers: Producers) -> Collection[str]:
    tensors = {"input": _operand(choice, "output")}
    if backward := [site.role for site in choice.op.sites if site.role != "output"]:
        tensors["gradient"] = _operand(choice, backward[0])
    return [name for name, x in tensors.items() if not producers.is_in_memory(x)]


def _operand(choice: Choice, role: str) -> fx.Node:
    """The left operand of the recipe's formula: the input in `output`, else the gradient."""
    site = next(site for site in choice.op.sites if site.role == role)
    return operands(site.node)[1 - site.right]
