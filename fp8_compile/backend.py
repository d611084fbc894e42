"""The `fp8` backend of `torch.compile`: Inductor, with our passes and lowerings."""

import functools
import hashlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fp8_compile import (
    _torch,
    capturing,
    devices,
    graph_entries,
    lowerings,
    missed,
    patches,
    weight_cache,
)
from fp8_compile.graph_entries import GraphOp
from fp8_compile.names import Names
from fp8_compile.options import Options, parse_options
from fp8_compile.parts import PartCompiler
from fp8_compile.passes import (
    compare,
    experts,
    expose,
    gains,
    look_ups,
    match,
    reuse,
    rewrite,
    rounding,
    select,
    select_experts,
    siblings,
    weights,
)
from fp8_compile.wrappers import StoredTensor


class Backend(patches.TracedBackend):
    """What Dynamo calls with each graph that it captures."""

    __name__ = "fp8"

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Callable[..., Any]:
        return compile_graph(module, inputs, parse_options(options, mode))

    def reset(self) -> None:
        if torch.cuda.is_initialized():
            _torch.reset_cuda_graphs()


backend = Backend()


def register() -> None:
    """Make the name known to Accelerate, and to torch where the package is not installed."""
    patches.patch_dynamo()
    patches.patch_accelerate()
    if "fp8" not in torch.compiler.list_backends(exclude_tags=()):
        _torch.register_backend(backend, name="fp8")  # type: ignore[arg-type]


# Is shown the rewritten joint graph, and the report's entries for it.
Inspect = Callable[[fx.Graph, Sequence[GraphOp]], None]


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    *,
    in_region: bool = False,
    warned: set[str] | None = None,
    inspect: Inspect | None = None,
    compares: bool = False,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs.

    `in_region` says that `enable` has named its modules. `warned` holds the warnings that were
    already given, and is by default shared by one `torch.compile` call. `compares` is for accuracy.
    """
    real = _torch.real_inputs(module, inputs)
    names = Names(_torch.frame_modules(), _torch.running_modules(), real, in_region)
    if names.is_in_ddp and not in_region:
        options = options.relative_to("module")
    if warned is None:
        warned = _torch.compile_call_state().setdefault("warnings", set())
    _warn_once(_caveats(inputs, options, names), warned)
    if not in_region:
        # `enable` has checked the patterns against the whole model, and leaves no linear eager.
        _warn_once(_idle_patterns(inputs, options, names), warned)
        _warn_of_eager_linears(missed.eager_linears(real, options))
    reports = capturing.open_reports()
    if names.weights and not torch.is_grad_enabled():
        _torch.guard_on_autograd_function()
    if names.lasting and options.cache_weights is True:
        _torch.guard_on_sharding()
    lowerings.register()
    expose.spell_out(module)

    rounds = rounding.is_for_fp8(options)
    compile_part = PartCompiler(reports, options.cache_weights is True, rounds)

    settings = {rounding.SETTING: True} if rounds else {}
    settings.update(options.inductor, freezing=False)
    with _torch.inductor_config.patch(settings):
        if not _torch.inductor_config.use_joint_graph_passes:
            raise ValueError(
                "The fp8 backend rewrites the joint graph, and Inductor's use_joint_graph_passes "
                "is off, as it is in mode 'lite'. Turn it on or choose another mode."
            )
        theirs = list(_torch.custom_passes(_torch.inductor_config.joint_custom_pre_pass))
        decompositions = expose.keep_matmuls(_torch.select_decomp_table())
    key = _cache_key(module, inputs, options, names, rounds)
    ours = _JointPass(options, names, theirs, key, inspect, compares, rounds)

    def compile_with_passes(always: bool) -> Any:
        """A hit in the cache of whole compiles skips the passes, unless `always` is set."""
        with (
            _torch.rerun_joint_passes() if always else nullcontext(),
            _torch.quick_unwrapping(StoredTensor),
        ):
            return _torch.compile_fx(
                module,
                inputs,
                inner_compile=compile_part,
                config_patches={**settings, "joint_custom_pre_pass": ours},
                decompositions=decompositions,
            )

    entries_file = graph_entries.file_for(module, inputs, (ours.uuid(), sorted(settings.items())))
    # An open report gets the rewritten graphs, which only the passes make.
    compiled = compile_with_passes(always=bool(reports))
    entries = graph_entries.load(entries_file) if ours.entries is None else None
    if entries is None:
        if ours.entries is None:
            compiled = compile_with_passes(always=True)
        entries = ours.entries or []
        graph_entries.save(entries_file, entries)
    _warn_once(_advice(entries), warned)
    compiled = capturing.reported(compiled, entries)
    has_gradients = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in inputs)
    if has_gradients and names.lasting and not compile_part.reads_cache:
        return _dropping_copies(compiled, sorted(names.lasting))
    return compiled


def _dropping_copies(compiled: Callable[..., Any], positions: Sequence[int]) -> Callable[..., Any]:
    """A training step, which first frees the FP8 copies that an evaluation has left."""

    @functools.wraps(compiled)
    def step(*inputs: Any) -> Any:
        weight_cache.drop([inputs[position] for position in positions], frozen_tables=False)
        return compiled(*inputs)

    return step


class _JointPass(_torch.CustomGraphPass):
    """The user's own joint passes, then match, select and rewrite."""

    def __init__(
        self,
        options: Options,
        names: Names,
        theirs: Sequence[Any],
        key: str,
        inspect: Inspect | None,
        compares: bool,
        rounds: bool,
    ) -> None:
        self.options, self.names = options, names
        self.theirs, self.key, self.inspect, self.compares = theirs, key, inspect, compares
        self.in_function = _torch.in_autograd_function()
        self.rounds = rounds
        # None until the pass has run.
        self.entries: list[GraphOp] | None = None

    def __call__(self, graph: fx.Graph) -> None:
        for their_pass in self.theirs:
            their_pass(graph)
        if _torch.is_subgraph(graph):
            return
        names, options = self.names, self.options
        # A reentrant checkpoint runs forward without gradients, and is training all the same.
        serving = not (self.in_function or any(map(_torch.is_tangent, graph.nodes)))
        cached = weights.cacheable_inputs(graph, names) if options.cache_weights is True else set()
        weights.share_dequantizes(graph)
        linears = match.find_linears(graph, names, cached, serving)
        choices = [
            select.choose(x, options, names.is_stored, names.roles.get(x.fqn)) for x in linears
        ]
        choices = [select_experts.review(choice, options) for choice in choices]
        choices = gains.review(choices, options)
        entries = graph_entries.of_linears(choices, names)
        comparisons = compare.Comparisons(graph, choices) if self.compares else None
        if not comparisons:
            choices = siblings.merge(choices)
        dense = [x for x in choices if not x.linear.experts]
        rewrite.rewrite_linears(graph, dense, cached, weights.steady_inputs(graph, names))
        experts.rewrite_experts(graph, [x for x in choices if x.linear.experts], cached)
        tables = look_ups.rewrite_look_ups(graph, names, options, serving)
        if comparisons:
            comparisons.insert([x.op for x in entries], tables)
        reuse.reuse_stored_bytes(graph)
        if self.rounds:
            rounding.drop_if_idle(graph)
        self.entries = [*graph_entries.of_tables(tables.values(), names), *entries]
        if self.inspect:
            self.inspect(graph, self.entries)

    def uuid(self) -> Any:
        """None turns the caches off, as a pass of the user's with no uuid would by itself."""
        keys = [getattr(their_pass, "uuid", lambda: None)() for their_pass in self.theirs]
        return None if None in keys else (self.key, *keys)

    def __deepcopy__(self, memo: object) -> "_JointPass":
        # Inductor copies its settings, and this one refers to the user's model.
        return self


def _cache_key(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options, names: Names, rounds: bool
) -> str:
    """All that decides the generated code and that torch's own cache keys leave out."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    callers = [names.caller(_torch.module_ids(node)) for graph in graphs for node in graph.nodes]
    ranges = [
        _torch.promised_range(size)
        for size in inputs
        if isinstance(size, torch.SymInt) and _torch.size_symbols(size)
    ]
    facts = (
        _source_hash(),
        options,
        rounds,
        callers,
        names.weights,
        sorted(names.activations),
        sorted(names.computed),
        sorted(names.lasting),
        sorted(names.trained),
        names.is_stored,
        names.roles,
        _torch.in_autograd_function(),
        _devices(inputs),
        # torch 2.11 hashes whether autocast is on, but not its dtype.
        [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")],
        None if options.force else (ranges, _torch.is_split_by_ddp()),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()


@functools.cache
def _source_hash() -> str:
    folders = [Path(file).parent for file in (__file__, match.__file__, lowerings.__file__)]
    files = [file for folder in folders for file in sorted(folder.rglob("*.py*"))]
    files = [file for file in files if "__pycache__" not in file.parts]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _devices(inputs: Sequence[Any]) -> list[devices.Device]:
    """The devices of the matrices among the inputs."""
    used = {x.device for x in inputs if isinstance(x, torch.Tensor) and x.dim() >= 2}
    return sorted({devices.facts(device) for device in used}, key=lambda device: device.name)


def _caveats(inputs: Sequence[Any], options: Options, names: Names) -> Iterator[str]:
    """What to warn of. It is worked out apart from the passes, which a cache hit skips."""
    if options.inductor.get("freezing", _torch.inductor_config.freezing):
        yield (
            "Inductor's freezing is off under the fp8 backend, which keeps quantized weights "
            "itself, and keeps them fresh."
        )
    matrices = [inputs[index] for index in names.weights]
    for device in _devices(matrices or inputs):
        if caveat := select.device_caveat(device, options):
            yield caveat
    if options.quantizes():
        yield from expose.hidden_experts([*_torch.frame_modules(), *_torch.running_modules()[:1]])


def _idle_patterns(inputs: Sequence[Any], options: Options, names: Names) -> Iterator[str]:
    matrices = [inputs[index] for index in names.weights]
    if names.holders or (not names.roots and _devices(matrices)):
        yield from select.idle_patterns(options, names)


def _advice(entries: Sequence[GraphOp]) -> Iterator[str]:
    if any(gains.QUANTIZE_FIRST in (entry.op.reason or "") for entry in entries):
        yield (
            "Some linears or tables stay in high precision, since quantizing their weights in "
            "every call would cost more than FP8 saves. To serve them in FP8, call "
            "fp8_compile.quantize_(model) first, which also frees the float weights."
        )


def _warn_once(messages: Iterator[str], given: set[str]) -> None:
    for message in messages:
        if message not in given:
            given.add(message)
            warnings.warn(message, stacklevel=1)


def _warn_of_eager_linears(names: Sequence[str]) -> None:
    """Each of a call's later graphs finds the same ones again."""
    known = _torch.compile_call_state().setdefault("eager", set())
    if new := [name for name in dict.fromkeys(names) if name not in known]:
        known.update(new)
        warnings.warn(missed.message(new), stacklevel=1)
