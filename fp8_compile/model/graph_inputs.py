"""The user's names for what a graph reads: modules as `named_modules()` gives them.

Torch's wrappers add nothing to a name, so that one set of options serves with and without them.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fp8_compile.compat.modules import in_sharded_module, is_sharded, local_part, modules_on_stack
from fp8_compile.config.selection import bare, lineage
from fp8_compile.config.weight_format import Scheme
from fp8_compile.model.parameters import TABLES
from fp8_compile.model.regions import region_of
from fp8_compile.model.roles import find_roles
from fp8_compile.ops.stacked import place_of
from fp8_compile.stored.head_weight import HeadWeight
from fp8_compile.stored.quantized_weight import QuantizedWeight

_IN_STORED_MODEL = "_fp8_compile_in_stored_model"
# On a module that the options of `quantize_` gave no recipe.
LEFT_OUT = "_fp8_compile_left_out"
_PARAMETRIZATION = re.compile(r"(^|\.)parametrizations\.[^.]+$")

VIEW_STEPS = ("ToCopyBackward", "TBackward", "TransposeBackward", "PermuteBackward")


@dataclass(frozen=True)
class Weight:
    """A graph input that is a parameter."""

    owners: tuple[str, ...]  # More than one where it is tied.
    is_embedding: bool
    # How it is stored, if in FP8.
    scheme: Scheme | None = None
    is_left_out: bool = False
    # If its bytes lie together with others': a number for that piece of memory, and its rows there.
    place: tuple[int, int, int] | None = None


class GraphInputs:
    """Names a graph's modules, and tells its weights from its other inputs.

    Names start at the outermost of `modules`, which are the ones that the frame can see.

    `running` are the modules around the frame, outermost first. With `in_region`, modules have the
    names that they had in the model that was given to `enable`.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        running: Sequence[nn.Module],
        inputs: Sequence[object],
        in_region: bool = False,
    ) -> None:
        widest = (without_ddp(_widest(module, running)) for module in modules)
        # Whether a pattern that starts with "module" can only mean DDP's attribute.
        self.is_in_ddp = any(
            isinstance(outer, DistributedDataParallel) and not hasattr(outer.module, "module")
            for outer in (*running[:1], *modules)
        )
        modules = list({id(module): module for module in widest}.values())
        inner = {id(part) for module in modules for part in list(module.modules())[1:]}
        roots = [module for module in modules if id(module) not in inner]
        # Their classes' names. Torch keeps this object for as long as the compiled code lives.
        self.roots = sorted({type(root).__name__ for root in roots})
        self.modules: dict[int, str] = {}
        # Modules with a matrix of their own, which is all that a pattern can take effect on.
        self.holders: list[str] = []
        self.tables: set[str] = set()
        owners: dict[int, list[str]] = {}
        embeddings, left_out = set(), set()
        sharded: set[int] = set()
        # Whether the model has weights that are stored in FP8.
        self.is_stored = False
        # The heads and routers, and the modules inside them.
        self.roles: dict[str, str] = {}
        roles = _roles(roots, in_region)
        for root in roots:
            for fqn, module in named_modules(root, in_region):
                self.modules.setdefault(id(module), fqn)
                if id(module) in roles:
                    self.roles[fqn] = roles[id(module)]
                owner = owner_name(fqn)
                for parameter in module.parameters(recurse=False):
                    owners.setdefault(id(parameter), []).append(owner)
                    if isinstance(module, TABLES):
                        embeddings.add(id(parameter))
                    if vars(module).get(LEFT_OUT):
                        left_out.add(id(parameter))
                tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
                self.is_stored |= _IN_STORED_MODEL in vars(module)
                self.is_stored |= any(map(_scheme, tensors))
                if isinstance(module, TABLES):
                    self.tables.add(owner)
                if is_sharded(module):
                    sharded.update(map(id, tensors))
                if any(tensor.dim() >= 2 for tensor in tensors):
                    self.holders.append(owner)
        pieces: dict[int, int] = {}
        self.weights = {
            index: Weight(
                tuple(owners.get(id(value), ())),
                id(value) in embeddings,
                _scheme(given),
                id(value) in left_out,
                _place(given, pieces),
            )
            for index, given in enumerate(inputs)
            for value in [_before_break(given)]
            if isinstance(value, nn.Parameter | QuantizedWeight | HeadWeight) or id(value) in owners
        }
        buffers = {id(buffer) for root in roots for buffer in root.buffers()}
        self.activations = frozenset(
            index
            for index, value in enumerate(inputs)
            if isinstance(value, Tensor) and index not in self.weights and id(value) not in buffers
        )
        if in_sharded_module():
            # A function's arguments, which no module in sight holds.
            sharded.update(id(value) for value in inputs if id(value) not in owners)
        # Tensors that are the same from call to call, so that an FP8 copy of them can be kept.
        self.lasting = frozenset(
            index
            for index, value in enumerate(inputs)
            if (isinstance(value, nn.Parameter) or id(value) in buffers)
            and type(value) in (Tensor, nn.Parameter)
            and id(value) not in sharded
        )
        self.trained = frozenset(i for i in self.weights if getattr(inputs[i], "requires_grad", 0))
        # Results of an earlier graph, which are no weights even where F.linear takes them as such.
        self.computed = frozenset(
            i for i in self.activations if getattr(inputs[i], "grad_fn", None)
        )

    def caller(self, module_ids: Sequence[int]) -> str:
        """The innermost module of a call stack that has a name."""
        return next((self.modules[i] for i in reversed(module_ids) if i in self.modules), "")

    def linear(self, module_ids: Sequence[int], weights: Sequence[Weight]) -> str:
        """The name of a linear: its weight's module where the caller holds that, else the caller.

        So `F.linear(x, self.proj.weight)` is `proj`, and a tied head is not its embedding.
        """
        caller = self.caller(module_ids)
        owners = {owner for weight in weights for owner in weight.owners}
        inside = [owner for owner in owners if caller in lineage(owner)]
        return inside[0] if len(inside) == 1 else caller


def named_modules(root: nn.Module, in_region: bool) -> Iterator[tuple[str, nn.Module]]:
    """As torch's method, less the attributes of its wrappers.

    With `in_region`, a module that `enable` has named keeps that name, and passes it on.
    """
    names = {"": ""}
    for path, module in root.named_modules():
        parent, _, last = path.rpartition(".")
        region = region_of(module) if in_region else None
        names[path] = region.name if region else bare(f"{names[parent]}.{last}").strip(".")
        yield names[path], module


def owner_name(fqn: str) -> str:
    """The name of a weight's layer, given that of the module which holds the parameter."""
    return _PARAMETRIZATION.sub("", fqn)


def _roles(roots: Sequence[nn.Module], in_region: bool) -> dict[int, str]:
    """A head that is compiled alone shows what it is only in the model that is calling it."""
    if not in_region:
        models = [*roots, *list(modules_on_stack())[-1:]]
        return {key: role for model in models for key, role in find_roles(model).items()}
    regions = ((module, region_of(module)) for root in roots for module in root.modules())
    return {
        id(x): own.role for module, own in regions if own and own.role for x in module.modules()
    }


def stored_marks(module: nn.Module) -> tuple[bool, bool]:
    """Whether `quantize_` has changed this module's model, and whether it left this one out."""
    return _IN_STORED_MODEL in vars(module), bool(vars(module).get(LEFT_OUT))


def mark_if_stored(model: nn.Module) -> None:
    """Let a block that is compiled alone know whether its model has weights stored in FP8."""
    is_stored = any(isinstance(x, QuantizedWeight | HeadWeight) for x in model.parameters())
    for module in model.modules():
        vars(module).pop(_IN_STORED_MODEL, None)
        if is_stored:
            vars(module)[_IN_STORED_MODEL] = True


def _scheme(value: object) -> Scheme | None:
    local = local_part(value)
    return local.scheme if isinstance(local, QuantizedWeight) else None


def _place(value: object, pieces: dict[int, int]) -> tuple[int, int, int] | None:
    place = place_of(value.qdata) if type(value) is QuantizedWeight else None
    return place and (pieces.setdefault(id(place.whole), len(pieces)), place.start, place.stop)


def without_ddp(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, DistributedDataParallel) else module


def _widest(module: nn.Module, running: Sequence[nn.Module]) -> nn.Module:
    """The outermost running module in which `module` is the only one of its class.

    Dynamo shares a frame's code among the modules of a class, so their names must be relative.
    """
    for outer in running:
        if [id(part) for part in outer.modules() if type(part) is type(module)] == [id(module)]:
            return outer
    return module


def _before_break(value: object) -> object:
    """The parameter that `value` was cast or transposed from before a graph break, or `value`.

    Autograd shows an earlier graph as one step, so the parameter is known by its sizes.
    """
    if not isinstance(value, Tensor) or value.dim() != 2:
        return value
    step: Any = value.grad_fn
    while step is not None:
        earlier = [before for before, _ in step.next_functions]
        for leaf in (getattr(before, "variable", None) for before in earlier):
            if isinstance(leaf, nn.Parameter) and sorted(leaf.shape) == sorted(value.shape):
                return leaf
        step = earlier[0] if step.name().startswith(VIEW_STEPS) else None
    return value
