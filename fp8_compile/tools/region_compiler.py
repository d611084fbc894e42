"""Compile and run the regions of a model that was given to `enable`."""

import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import fx, nn
from torch.compiler import is_compiling

from fp8_compile.backend.entry import Backend, compile_graph
from fp8_compile.compat import dynamo, patches
from fp8_compile.compat.modules import called_modules, refuse_replicas
from fp8_compile.config import selection
from fp8_compile.config.options import Options, parse_options
from fp8_compile.model import regions
from fp8_compile.model.blocks import structure
from fp8_compile.model.graph_inputs import named_modules, stored_marks
from fp8_compile.model.regions import Region, region_of
from fp8_compile.tools import decoding, kv_cache

_CUDA_GRAPHS = "triton.cudagraphs"
# Where a module keeps a `forward` that another library had put on it. That is a tuple of one or
# none, since Dynamo guards on a tuple's length and not on whether a function is None.
_EARLIER_FORWARD = "_fp8_compile_earlier_forward"
_BINDER = "_fp8_compile_binder"


class _RegionBackend(Backend):
    """Two of these are equal, and so share compiled code, if their options are."""

    # Training, evaluation, prompts and single tokens each compile for fixed and dynamic sizes.
    least_versions = 64

    def __init__(self, compiler: "Compiler", options: Options, is_block: bool) -> None:
        self.options, self.name, self.warned = options, compiler.name, compiler.warned
        self.dynamic_attributes = compiler.dynamic_attributes
        # DDP need not split a block: its gradients are sent during the next block's backward.
        self.splits_for_ddp = not is_block
        self.identity = self.name, options, is_block

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any], **_: Any) -> Any:
        for seen in dynamo.frame_modules():
            if region := region_of(seen):
                region.compiler.update_keys(seen)
        dynamo.guard_on_attribute(regions.ATTRIBUTE, "key")
        return compile_graph(module, inputs, self.options, in_region=True, warned=self.warned)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _RegionBackend) and other.identity == self.identity

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True)
class _Prepared:
    """What a region's calls need, worked out at the first of them."""

    compiled: Callable[..., Any]
    in_cuda_graph: Callable[..., Any] | None
    layer_index: int | None


class Compiler:
    """What the regions of one `enable` call share. It holds no module, so each can be copied."""

    def __init__(self, options: Options, varying_integers: Collection[str]) -> None:
        self.options, self.varying_integers = options, varying_integers
        self.dynamic_attributes = sorted({*varying_integers, *kv_cache.DYNAMIC_ATTRIBUTES})
        self.name = _digest((options, sorted(options.inductor.items())))
        self.warned: set[str] = set()
        self._prepared: weakref.WeakKeyDictionary[Region, _Prepared] = weakref.WeakKeyDictionary()
        self._steps: weakref.WeakKeyDictionary[Region, Any] = weakref.WeakKeyDictionary()
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        # A CUDA graph reuses the memory of its results, so one that other code calls in a loop
        # would overwrite what that code still needs.
        self._without_graphs = replace(options, inductor={**options.inductor, _CUDA_GRAPHS: False})

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiler, (self.options, self.varying_integers)

    def run(self, module: nn.Module, region: Region, args: Any, kwargs: dict[str, Any]) -> Any:
        given = *args, *kwargs.values()
        if dynamo.cannot_compile(given):
            return _plain_forward(module, *args, **kwargs)
        prepared = self._prepared.get(region) or self._prepare(module, region)
        cache = kv_cache.find_cache(given)
        try:
            if prepared.in_cuda_graph and cache is None and not _is_in_region(module):
                return prepared.in_cuda_graph(module, *args, **kwargs)
            if cache is None or prepared.layer_index is None:
                return prepared.compiled(module, *args, **kwargs)
            with kv_cache.seen_from_layer(cache, prepared.layer_index):
                return prepared.compiled(module, *args, **kwargs)
        except Exception:
            # Dynamo gives up for good on a function whose trace has ended in the model's own error.
            patches.retry_skipped_frames()
            raise

    def _prepare(self, module: nn.Module, region: Region) -> _Prepared:
        """This waits for the first call, since a trainer may yet add adapters to the model."""
        if region.holds_blocks:
            compiled, index = _plain_forward, None
        else:
            compiled = self._compile(_starter(module, self), self._without_graphs, region.is_block)
            index = kv_cache.layer_index(module)
        wants_graph = self.options.inductor.get(_CUDA_GRAPHS) and not region.is_block
        whole = self._compile(_starter(module, self), self.options) if wants_graph else None
        if whole or not region.holds_blocks:
            self._set_keys(module)
        self._prepared[region] = _Prepared(compiled, whole, index)
        return self._prepared[region]

    def decoding_step(self, model: nn.Module, config: Mapping[str, Any]) -> decoding.Step:
        """The whole model as one graph. `config` holds arguments of `torch.compile`."""
        theirs = parse_options(config["options"], config["mode"]).inductor
        options = replace(self.options, inductor={**theirs, **self.options.inductor})
        arguments = {name: config[name] for name in ("fullgraph", "dynamic")}
        # Walking the whole model in each call of `generate` would delay its first token.
        if (region := vars(model)[regions.ATTRIBUTE]) not in self._steps:
            self._set_keys(model)
            self._steps[region] = _starter(model, self, _call)
        return decoding.Step(
            function=self._steps[region],
            backend=_RegionBackend(self, options, False),
            compiled=self._compile(self._steps[region], options, **arguments),
            as_it_is=self._compile(decoding.run_as_it_is, options),
        )

    def function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function not in self._compiled:
            self._compiled[function] = self._compile(function, self._without_graphs)
        return self._compiled[function]

    def _compile(
        self, function: Callable[..., Any], options: Options, is_block: bool = False, **kwargs: Any
    ) -> Callable[..., Any]:
        key = function, is_block, repr((options.inductor, kwargs))
        if key not in self._compiled:
            backend = _RegionBackend(self, options, is_block)
            self._compiled[key] = torch.compile(function, backend=backend, **kwargs)
        return self._compiled[key]

    def update_keys(self, module: nn.Module) -> None:
        """Work out this module's key again, and prepare every region again if it has changed."""
        before = vars(module)[regions.ATTRIBUTE].key
        self._set_keys(module)
        if vars(module)[regions.ATTRIBUTE].key != before:
            self._prepared.clear()
            self._steps.clear()

    def _set_keys(self, root: nn.Module) -> None:
        """Give each region in `root` a key that says what the options make of its modules."""
        names = {id(module): name for name, module in named_modules(root, in_region=True)}

        def key(module: nn.Module, role: str | None) -> str:
            name, region = names[id(module)], region_of(module)
            role = region.role if region else role
            is_overridden = selection.override_for(name, self.options) is not None
            # A head that is fused with its loss has the recipe of any other linear.
            counted = None if role == selection.HEAD else role
            recipe = selection.wanted(name, self.options, counted)[0]
            format = selection.wanted_format(name, self.options)[0]
            own = role, recipe, format, is_overridden, stored_marks(module)
            has_weights = next(module.parameters(recurse=False), None) is not None
            inner = [(child, key(x, role)) for child, x in module.named_children()]
            attends = self.options.attention and not selection.not_selected(name, self.options)
            digest = _digest((own if has_weights else None, attends, inner))
            if region and region.compiler is self:
                region.key = digest
            return digest

        key(root, None)


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _is_in_region(module: nn.Module) -> bool:
    """Whether the call of another region is running around that of `module`."""
    running = (x for x in called_modules() if x is not module)
    return any(map(region_of, running))


def _plain_forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    # FSDP2 gives a module another class, so its `forward` is looked up at each call.
    for earlier in getattr(self, _EARLIER_FORWARD, ()):
        return earlier(*args, **kwargs)
    return type(self).forward(self, *args, **kwargs)


def _start(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return _plain_forward(self, *args, **kwargs)


def _call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return self(*args, **kwargs)


_starters: dict[Hashable, Callable[..., Any]] = {}
_numbers = itertools.count()


def _starter(module: nn.Module, compiler: Compiler, template: Any = _start) -> Callable[..., Any]:
    """A copy of `template` for the modules that are equal to this one.

    Dynamo keeps compiled versions, and learns which sizes vary, by a function's code.
    """
    key = template, structure(module), compiler.name
    if key not in _starters:
        code = template.__code__.replace(co_name=f"region_{next(_numbers)}")
        _starters[key] = FunctionType(code, template.__globals__)
    return _starters[key]


@torch.compiler.assume_constant_result
def _joins_trace(compiler_name: str) -> bool:
    """Whether a region of this compiler becomes a part of the graph that is being traced.

    In the graph of any other compile it would lose FP8, or its options.
    """
    is_own = getattr(patches.tracing_backend(), "name", None) == compiler_name
    return is_own or torch.compiler.is_exporting()


@torch.compiler.disable(
    reason="fp8_compile.enable has compiled this module already, so leave out torch.compile"
)
def _run(module: nn.Module, region: Region, args: Any, kwargs: dict[str, Any]) -> Any:
    return region.compiler.run(module, region, args, kwargs)


@functools.cache
def _forward_for(kind: type[nn.Module]) -> Callable[..., Any]:
    @functools.wraps(kind.forward, updated=())
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        region = getattr(self, regions.ATTRIBUTE, None)
        if region is None or (is_compiling() and _joins_trace(region.compiler.name)):
            return _plain_forward(self, *args, **kwargs)
        return _run(self, region, args, kwargs)

    forward.__name__ = "forward"
    dynamo.never_compile_alone(forward)
    return forward


def install(module: nn.Module, region: Region) -> None:
    """Make `module` a region, or give it a new one.

    Its `forward` becomes a bound method, which `deepcopy` and other libraries know how to rebind.
    """
    own = vars(module)
    if _EARLIER_FORWARD not in own:
        _bind(module, (own["forward"],) if "forward" in own else ())
    elif getattr(module.forward, "__func__", None) is type(module).forward:
        # Another library has removed its own `forward`, and ours with it.
        _bind(module, ())
    own[regions.ATTRIBUTE] = region


def _bind(module: nn.Module, earlier: tuple[Any, ...]) -> None:
    kind: Any = type(module)
    vars(module)[_EARLIER_FORWARD] = earlier
    vars(module)["forward"] = MethodType(_forward_for(kind), module)
    vars(module)["__getstate__"] = MethodType(_state_for_copy, module)
    refuse_replicas(module, _refuse_data_parallel)


def _state_for_copy(module: nn.Module) -> dict[str, Any]:
    """The module's attributes for `copy` and `pickle`, with no method that is bound to it.

    A shallow copy would otherwise compute with the original's weights. It is no region.
    """
    state = dict(type(module).__getstate__(module))
    for name in ("__getstate__", _BINDER):
        state.pop(name, None)
    if getattr(state.get("forward"), "__code__", None) is _forward_for(nn.Module).__code__:
        del state["forward"]
    return {_BINDER: _Binder(module, state.pop(_EARLIER_FORWARD)), **state}


@dataclass
class _Binder:
    """Gives a deep copy, or a module that is being unpickled, its methods back."""

    module: nn.Module
    earlier: tuple[Any, ...]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.module, self.earlier = state["module"], state["earlier"]
        _bind(self.module, self.earlier)


def _refuse_data_parallel() -> None:
    raise RuntimeError(
        "A model that was given to fp8_compile.enable cannot run under nn.DataParallel, which "
        "Trainer uses when one process sees several GPUs. Start the job with torchrun or "
        "accelerate launch, or show it one GPU with CUDA_VISIBLE_DEVICES."
    )
