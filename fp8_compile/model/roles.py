"""Find a model's vocabulary heads, its routers and the linears of its latents.

A graph shows a router by its top-k, and a tied head by its table. These rules serve where there
is no graph, as in `quantize_`, or where the graph holds only that one linear.
"""

from collections.abc import Iterator

from torch import nn

from fp8_compile.compat.hugging_face import is_instance
from fp8_compile.config.selection import HEAD, LATENT, ROUTER, bare
from fp8_compile.model.parameters import TABLES, Slot, slots_by_parameter

# A diffusion model is at least so many times as wide as a patch of its latents.
_LEAST_WIDENING = 8


def find_roles(model: nn.Module) -> dict[int, str]:
    """The role of each module that has one, or that lies inside such a module, by its `id`."""
    roles = {id(part): LATENT for linear in _of_latents(model) for part in linear.modules()}
    roles |= {id(part): ROUTER for router in _routers(model) for part in router.modules()}
    return roles | {id(part): HEAD for head in _heads(model) for part in head.modules()}


def _of_latents(model: nn.Module) -> Iterator[nn.Module]:
    """The linears between the latents of a diffusers model and its blocks."""
    kind = "diffusers.models.modeling_utils", "ModelMixin"
    owners = (module for module in model.modules() if is_instance(module, *kind))
    for child in (child for owner in owners for child in owner.children()):
        # An adapter's wrapper has these attributes too.
        sides = [getattr(child, name, 0) for name in ("in_features", "out_features")]
        if all(type(x) is int for x in sides) and 0 < _LEAST_WIDENING * min(sides) <= max(sides):
            yield child


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        # Every model of transformers has this method.
        declares = getattr(type(module), "get_output_embeddings", None)
        if declares and isinstance(head := declares(module), nn.Module):
            yield head
    # A model that is cut out of a larger one may hold nothing else that tells.
    for path, module in model.named_modules():
        parts = bare(path).split(".")
        if parts[-1] == "lm_head" or (parts == ["output"] and isinstance(module, nn.Linear)):
            yield module
    slots = [slot for tied in slots_by_parameter(model) for slot in tied]
    tables = [slot.get() for slot in slots if slot.is_table()]
    linears = [slot for slot in slots if slot.is_linear()]
    tied = set(map(id, tables))
    yield from (slot.module for slot in linears if id(slot.get()) in tied)
    # An untied head gives a score for each row of the largest table. A table of positions can have
    # as many rows as the model is wide, but then other linears have that width too.
    vocabulary = max((table.size(0) for table in tables), default=None)
    fitting = [slot for slot in linears if vocabulary in slot.get().shape]
    if len(fitting) == 1 and _features(fitting[0])[0] == vocabulary != _features(fitting[0])[1]:
        yield fitting[0].module


def _routers(model: nn.Module) -> Iterator[nn.Module]:
    """The linears beside a set of experts that give one score for each expert."""
    for layer in model.modules():
        children = dict(layer.named_children())
        if hasattr(layer, "experts"):
            yield from (children[name] for name in ("gate", "router") if name in children)
        counts = set(_expert_counts(layer))
        if not counts or any(isinstance(part, TABLES) for part in layer.modules()):
            continue
        for child in (x for x in children.values() if not isinstance(x, nn.ModuleList)):
            linears = [tied[0] for tied in slots_by_parameter(child) if tied[0].is_linear()]
            if len(linears) == 1:
                out_features, in_features = _features(linears[0])
                if out_features in counts and out_features < in_features:
                    yield child


def _expert_counts(layer: nn.Module) -> Iterator[int]:
    """The sizes of what may be the layer's experts: stacked matrices, or a list of modules.

    A stack of blocks is such a list too, so one counts only in a layer that says how many it picks.
    """
    near = [layer, *layer.children()]
    picks = any(hasattr(part, name) for part in near for name in ("top_k", "topk", "num_experts"))
    for part in near:
        if isinstance(part, nn.ModuleList) and picks:
            yield len(part)
        elif not hasattr(part, "kernel_size"):
            stacks = (x for x in part.parameters(recurse=False) if x.dim() == 3)
            yield from (stack.size(0) for stack in stacks if min(stack.shape) > 1)


def _features(slot: Slot) -> tuple[int, ...]:
    """A linear's output and input features."""
    return tuple(slot.get().shape)[:: -1 if slot.is_transposed() else 1]
