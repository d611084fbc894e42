"""Keep only the rewrites that are expected to pay on the card, and say what each should gain."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import SymInt, Tensor, fx

from fp8_compile.compat import aot, inductor
from fp8_compile.compat.modules import tree_leaves
from fp8_compile.config import devices
from fp8_compile.config.devices import Device
from fp8_compile.config.options import Options
from fp8_compile.passes.experts import profitability
from fp8_compile.passes.family import Choice
from fp8_compile.passes.graph import token_counts
from fp8_compile.passes.graph.nodes import is_derivative, is_view, matrix_key, operands, value
from fp8_compile.passes.graph.pointwise_chain import Producers, is_pointwise
from fp8_compile.passes.graph.shared_input import MOST_MERGED, may_take_any_strides
from fp8_compile.passes.graph.token_counts import MANY, Sizes, Verdict
from fp8_compile.passes.linear import cost_model, merge_backward
from fp8_compile.passes.linear.cost_model import Rest, Time, Work, total

# Ends the reason of each op that stays in high precision only because `cache_weights="auto"` would
# quantize its weight or its table in every call.
QUANTIZE_FIRST = (
    "It would gain if its weight were quantized ahead of the call, by fp8_compile.quantize_ or "
    "under cache_weights=True."
)

# The rates are fitted to no weight with a shorter side.
_NARROWEST = 256
# Of the rewritten linears' time. A smaller gain is within the estimate's usual error.
_LEAST_GAIN = 0.05
# Microseconds. Hosts take from 1 to 3 ms to launch even one FP8 linear's training step. It is not
# one of the fitted rates, since a fit on a fast host would lower it.
_SHORTEST_STEP = 3000

# Linears that read one input.
Group = tuple[Work, ...]


def review(choices: Sequence[Choice], options: Options) -> list[Choice]:
    result = list(choices)
    dense: dict[Device, dict[int, Choice]] = defaultdict(dict)
    experts = {}
    for index, choice in enumerate(_with_known_tokens(choices)):
        facts = devices.facts(choice.linear.device)
        if choice.recipe and not choice.linear.experts and facts.runs_triton:
            dense[facts][index] = choice
        elif choice.recipe and choice.linear.experts and facts.native and not options.force:
            experts[index] = choice
    reviewed = _review_experts(experts, options)
    for facts, own in dense.items():
        reviewed |= _review_dense(own, facts, options)
    for index, choice in reviewed.items():
        result[index] = replace(choice, linear=choices[index].linear)
    return result


def _with_known_tokens(choices: Sequence[Choice]) -> Iterator[Choice]:
    """A served linear whose token count depends on data takes that of the linear before it.

    That one is usually its router. Judged as a long batch, an expert would have its weight
    quantized in every step of decoding.
    """
    known = None
    for choice in choices:
        linear = choice.linear
        if aot.size_hint(linear.tokens) is not None:
            known = linear.tokens
        elif known is not None and linear.is_served and not linear.is_ready:
            choice = replace(choice, linear=replace(linear, tokens=known))
        yield choice


def _review_dense(
    choices: Mapping[int, Choice], facts: Device, options: Options
) -> dict[int, Choice]:
    estimate = Estimate(choices, facts, options)
    speedups = estimate.speedups(aot.size_hint)
    result = {index: replace(choice, speedup=speedups[index]) for index, choice in choices.items()}
    if options.force:
        return result
    linears = [choice.linear for choice in choices.values()]
    verdict = token_counts.decide(linears, estimate.choose, estimate.may_switch, keeps_short=True)
    works, speedups = estimate.works(verdict.sizes), estimate.speedups(verdict.sizes)
    left = [index for index in choices if index not in verdict.chosen]
    gain_if_ready: Collection[int] = ()
    if any(_is_quantized_in_each_call(choices[index], options) for index in left):
        ready = {index: _as_ready(choice) for index, choice in choices.items()}
        gain_if_ready = Estimate(ready, facts, options).choose(aot.size_hint)
    for index in left:
        reason = _below_threshold(index, verdict) or _reason(works[index], speedups[index])
        if index in gain_if_ready and _is_quantized_in_each_call(choices[index], options):
            reason = f"{reason}. {QUANTIZE_FIRST}"
        result[index] = replace(result[index], recipe=None, reason=reason)
    return result


def _review_experts(choices: Mapping[int, Choice], options: Options) -> dict[int, Choice]:
    """Gives those that stay in high precision."""
    why_not = profitability.not_worthwhile

    def choose(sizes: Sizes) -> frozenset[int]:
        return frozenset(index for index, choice in choices.items() if not why_not(choice, sizes))

    linears = [choice.linear for choice in choices.values()]
    verdict = token_counts.decide(
        linears, choose, lambda sizes, _, long: choose(sizes) == long, keeps_short=False
    )
    result = {}
    for index in choices.keys() - verdict.chosen:
        choice = choices[index]
        reason = why_not(choice, verdict.sizes) or _below_threshold(index, verdict)
        would_gain = not why_not(_as_ready(choice), aot.size_hint)
        if would_gain and _is_quantized_in_each_call(choice, options):
            reason = f"{reason}. {QUANTIZE_FIRST} Experts need the latter: quantize_ skips them."
        result[index] = replace(choice, recipe=None, reason=reason)
    return result


def _is_quantized_in_each_call(choice: Choice, options: Options) -> bool:
    """Whether it is served from a float weight that the default gives no cached FP8 copy."""
    linear = choice.linear
    return options.cache_weights == "auto" and linear.is_served and linear.could_be_ready


def _as_ready(choice: Choice) -> Choice:
    linear = choice.linear
    return replace(
        choice, linear=replace(linear, is_ready=linear.is_ready or linear.could_be_ready)
    )


def _below_threshold(index: int, verdict: Verdict) -> str | None:
    if index not in verdict.elsewhere:
        return None
    return f"it is rewritten for batches of {verdict.threshold} tokens or more; see force"


class Estimate:
    """The times of a graph's linears on one card, for a batch of any size."""

    def __init__(self, choices: Mapping[int, Choice], facts: Device, options: Options) -> None:
        self.linears, self.facts = {i: choice.linear for i, choice in choices.items()}, facts
        readers: dict[Hashable, list[int]] = defaultdict(list)
        for index, choice in choices.items():
            readers[matrix_key(_operand(choice, "output"))].append(index)
        self.readers = list(readers.values())
        producers = Producers({site.node for x in choices.values() for site, _ in x.matmuls()})
        merged = {
            id(choice): sum(int(x.linear.out_features) for x in run)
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
            index: replace(work, tokens=sizes(self.linears[index].tokens) or MANY)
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
    # While the host keeps ahead, those first that save most for the launches that they add.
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
    """Those that gain if their input is quantized anyway."""
    return tuple(work for work in group if _saving(work, facts) > 0 and not _is_narrow(work))


def _is_narrow(work: Work) -> bool:
    """In training, as a low-rank adapter is. Linears that run backward as one count together."""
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
    """On the GPU. Those that gain share their input's cost, in proportion to their gains."""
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
        matmuls = {site.node for choice in choices for site in choice.linear.sites}
        self.kernels = 0
        # Sums of sizes, as how many times each size counts. `sizes` has the size for each key.
        self.moved, self.products = Counter[Hashable](), Counter[Hashable]()
        self.sizes: dict[Hashable, int | SymInt] = {}
        for node in choices[0].linear.sites[0].node.graph.nodes:
            is_op = isinstance(node.target, aot.OpOverload) and node not in matmuls
            if is_op and not is_view(node) and not is_pointwise(node) and _elements(node):
                self.kernels += 1
                # Of 16-bit floats: a reduction's float32 input is seldom written.
                for size in (size for x in (node, *node.all_input_nodes) for size in _elements(x)):
                    self.moved[self._key(size)] += 2
                if str(node.target).startswith("aten._scaled_dot_product"):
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
    """Of each of a node's results, but for those that are empty or whose size depends on data."""
    tensors = (x for x in tree_leaves(node.meta.get("val")) if isinstance(x, Tensor))
    return [size for x in tensors if aot.size_hint(size := x.numel())]


def _joined(group: Sequence[Choice]) -> dict[int, int]:
    """`Work.joined` by a choice's `id`, as `hoist` will have it if all of these are rewritten."""
    kept = [x for x in group if x.linear.is_served and x.linear.is_ready and not x.linear.stored]
    found = {}
    for start in range(0, len(kept) - 1, MOST_MERGED):
        run = kept[start : start + MOST_MERGED]
        widths = [aot.size_hint(x.linear.out_features) or MANY for x in run]
        is_one = all(may_take_any_strides(x.linear.sites[0].node) for x in run)
        for choice, width in zip(run, widths, strict=True):
            found[id(choice)] = sum(widths) if is_one else width
    return found


def _work(choice: Choice, producers: Producers, merged: int, joined: int) -> Work:
    linear, recipes = choice.linear, {site.role: matmul for site, matmul in choice.matmuls()}
    sizes = linear.tokens, linear.in_features, linear.out_features
    tokens, in_features, out_features = (aot.size_hint(size) or MANY for size in sizes)
    return Work(
        tokens=tokens,
        in_features=in_features,
        out_features=out_features,
        size=linear.dtype.itemsize,
        matmuls=tuple((site.role, recipes.get(site.role)) for site in linear.sites),
        is_served=linear.is_served,
        is_ready=linear.is_ready,
        fused=frozenset(_fused(choice, producers)),
        merged=merged,
        joined=joined,
    )


def _fused(choice: Choice, producers: Producers) -> Collection[str]:
    tensors = {"input": _operand(choice, "output")}
    if backward := [site.role for site in choice.linear.sites if site.role != "output"]:
        tensors["gradient"] = _operand(choice, backward[0])
    return [name for name, x in tensors.items() if not producers.is_in_memory(x)]


def _operand(choice: Choice, role: str) -> fx.Node:
    """The left one of the recipe's formula: the input in `output`, and else the gradient."""
    site = next(site for site in choice.linear.sites if site.role == role)
    return operands(site.node)[1 - site.right]
