"""Keep only the rewrites that are expected to pay on the card, and say what each should gain."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor, fx

from fp8_compile import _torch, devices
from fp8_compile.devices import Device
from fp8_compile.options import Options
from fp8_compile.passes import costs, siblings
from fp8_compile.passes.costs import Rest, Time, Work, total
from fp8_compile.passes.nodes import is_derivative, is_view, matrix_key, operands, value
from fp8_compile.passes.producers import Producers, is_pointwise
from fp8_compile.passes.projections import MOST_MERGED, may_take_any_strides
from fp8_compile.passes.select import Choice

# Stand-ins for a size that depends on data, and for the fewest tokens of a server's later calls.
_LARGE, _FEW = 8192, 16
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
    producers = Producers({site.node for x in choices for site, _ in x.matmuls()})
    by_card: dict[Device, dict[Hashable, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, choice in enumerate(choices):
        facts = devices.facts(choice.linear.device)
        if choice.recipe and not choice.linear.experts and facts.runs_triton:
            by_card[facts][matrix_key(_operand(choice, "output"))].append(index)
    merged = {
        id(choice): sum(int(x.linear.out_features) for x in run)
        for run in (siblings.find(choices) if by_card else ())
        for choice in run
    }
    for facts, readers in by_card.items():
        works = {}
        for indices in readers.values():
            joined = _joined([choices[index] for index in indices])
            for index in indices:
                key = id(choices[index])
                together = merged.get(key, 0), joined.get(key, 0)
                works[index] = _work(choices[index], producers, *together, facts)
        groups = [tuple(works[index] for index in group) for group in readers.values()]
        # A small served model is bound by the host in any precision, unless it is in a CUDA graph.
        is_captured = options.inductor.get(
            "triton.cudagraphs", _torch.inductor_config.triton.cudagraphs
        ) or all(work.is_served for work in works.values())
        chosen = worthwhile(groups, facts, is_captured, _rest([choices[index] for index in works]))
        for indices, group in zip(readers.values(), groups, strict=True):
            for index, work in zip(indices, group, strict=True):
                choice = replace(choices[index], speedup=_speedup(work, group, facts))
                if not (options.force or choice.linear.stored or work in chosen.get(group, ())):
                    choice = replace(choice, recipe=None, reason=_reason(work, choice.speedup))
                result[index] = choice
    return result


def worthwhile(
    groups: Sequence[Group], facts: Device, is_captured: bool, rest: Rest
) -> Mapping[Group, Group]:
    """The members of each group that are to be rewritten. Equal groups get the same answer."""

    def length(time: Time) -> float:
        return time.gpu if is_captured else max(time)

    plain = (costs.plain(work, facts) for group in groups for work in group)
    before = now = total([costs.beside(rest, facts), *plain])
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
    margin = Time(_LEAST_GAIN * sum(costs.plain(work, facts).gpu for work in works))
    after = total([now, costs.overhead(works, facts), margin])
    return chosen if length(after) < length(before) else {}


def _saving(work: Work, facts: Device) -> float:
    return costs.plain(work, facts).gpu - costs.own(work, facts).gpu


def _paying(group: Group, facts: Device) -> Group:
    """Those that gain if their input is quantized anyway."""
    return tuple(work for work in group if _saving(work, facts) > 0 and not _is_narrow(work))


def _is_narrow(work: Work) -> bool:
    """In training, as a low-rank adapter is. Linears that run backward as one count together."""
    return (
        not work.is_served and min(work.in_features, work.merged or work.out_features) < _NARROWEST
    )


def _change(works: Group, facts: Device) -> Time:
    before = total(costs.plain(work, facts) for work in works)
    after = total([costs.shared(works, facts), *(costs.own(work, facts) for work in works)])
    return Time(after.gpu - before.gpu, after.host - before.host)


def _speedup(work: Work, group: Group, facts: Device) -> float:
    """On the GPU. Those that gain share their input's cost, in proportion to their gains."""
    paying = _paying(group, facts)
    if work in paying:
        share = _saving(work, facts) / sum(_saving(x, facts) for x in paying)
        extra = share * costs.shared(paying, facts).gpu
    else:
        extra = 0 if paying else costs.shared(group, facts).gpu / len(group)
    return costs.plain(work, facts).gpu / (costs.own(work, facts).gpu + extra)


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


def _rest(choices: Sequence[Choice]) -> Rest:
    """Pointwise ops are taken to be a part of some other op's kernel."""
    matmuls = {site.node for choice in choices for site in choice.linear.sites}
    kernels = moved = products = 0
    for node in choices[0].linear.sites[0].node.graph.nodes:
        is_op = isinstance(node.target, _torch.OpOverload) and node not in matmuls
        if is_op and not is_view(node) and not is_pointwise(node) and _elements(node):
            kernels += 1
            # Of 16-bit floats: a reduction's float32 input is seldom written.
            moved += 2 * sum(map(_elements, (node, *node.all_input_nodes)))
            if str(node.target).startswith("aten._scaled_dot_product"):
                given = _torch.named_arguments(node)
                keys = _torch.size_hint(value(given["key"]).size(-2)) or 0
                products += _elements(given["query"]) * keys * (5 if is_derivative(node) else 2)
    return Rest(kernels, moved, products)


def _elements(node: fx.Node) -> int:
    tensors = (x for x in _torch.tree_leaves(node.meta.get("val")) if isinstance(x, Tensor))
    return sum(_torch.size_hint(x.numel()) or 0 for x in tensors)


def _joined(group: Sequence[Choice]) -> dict[int, int]:
    """`Work.joined` by a choice's `id`, as `hoist` will have it if all of these are rewritten."""
    kept = [x for x in group if x.linear.is_served and x.linear.is_ready and not x.linear.stored]
    found = {}
    for start in range(0, len(kept) - 1, MOST_MERGED):
        run = kept[start : start + MOST_MERGED]
        widths = [_torch.size_hint(x.linear.out_features) or _LARGE for x in run]
        is_one = all(may_take_any_strides(x.linear.sites[0].node) for x in run)
        for choice, width in zip(run, widths, strict=True):
            found[id(choice)] = sum(widths) if is_one else width
    return found


def _work(choice: Choice, producers: Producers, merged: int, joined: int, facts: Device) -> Work:
    linear, recipes = choice.linear, {site.role: matmul for site, matmul in choice.matmuls()}
    sizes = linear.tokens, linear.in_features, linear.out_features
    tokens, in_features, out_features = (_torch.size_hint(size) or _LARGE for size in sizes)
    work = Work(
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
    if isinstance(linear.tokens, int) or not (work.is_served and work.is_ready):
        return work
    # The graph that a prompt compiles also serves the steps after it.
    return max(work, replace(work, tokens=_FEW), key=lambda x: _speedup(x, (x,), facts))


def _fused(choice: Choice, producers: Producers) -> Collection[str]:
    tensors = {"input": _operand(choice, "output")}
    if backward := [site.role for site in choice.linear.sites if site.role != "output"]:
        tensors["gradient"] = _operand(choice, backward[0])
    return [name for name, x in tensors.items() if not producers.is_in_memory(x)]


def _operand(choice: Choice, role: str) -> fx.Node:
    """The left one of the recipe's formula: the input in `output`, and else the gradient."""
    site = next(site for site in choice.linear.sites if site.role == role)
    return operands(site.node)[1 - site.right]
