"""The `fp8` backend of `torch.compile`: Inductor, with our passes and lowerings."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx

from fp8_compile import lowerings
from fp8_compile.backend import capture, deferred_heads, diagnostics, graph_entries, weight_cache
from fp8_compile.backend.cache_key import cache_key
from fp8_compile.backend.inner_compile import InnerCompile
from fp8_compile.compat import aot, dynamo, inductor, patches
from fp8_compile.compat.modules import in_autograd_function, in_sharded_module
from fp8_compile.config.options import Options, parse_options
from fp8_compile.model.graph_inputs import GraphInputs
from fp8_compile.passes import pipeline
from fp8_compile.passes.common import decompose, precision_casts
from fp8_compile.passes.family import Context
from fp8_compile.passes.pipeline import Stage
from fp8_compile.report import GraphOp
from fp8_compile.stored.base import StoredTensor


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
            inductor.reset_cuda_graphs()


backend = Backend()


class _LossBackend(Backend):
    """For a loss that is fused with a head of an earlier graph, and has its recipe already."""

    # Each model's head and each kind of loss is a version of one function.
    least_versions = 64
    splits_for_ddp = False

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any], **_: Any) -> Any:
        return compile_graph(module, inputs, Options(recipe=None), in_region=True)


_loss_backend = _LossBackend()


def register() -> None:
    """Make the name known to Accelerate, and to torch where the package is not installed."""
    patches.patch_dynamo()
    patches.patch_logging_once()
    patches.patch_accelerate()
    if "fp8" not in torch.compiler.list_backends(exclude_tags=()):
        dynamo.register_backend(backend, name="fp8")  # type: ignore[arg-type]


# This callback receives the rewritten joint graph and the report's entries for it.
Inspect = Callable[[fx.Graph, Sequence[GraphOp]], None]


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    *,
    in_region: bool = False,
    warned: set[str] | None = None,
    inspect: Inspect | None = None,
    measures_error: bool = False,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs.

    `in_region` says that `enable` has named its modules. `warned` holds the warnings that were
    already given, and is by default shared by one `torch.compile` call.
    With `measures_error`, each rewritten op also runs in high precision, and the two are compared.
    """
    real = dynamo.real_inputs(module, inputs)
    names = GraphInputs(dynamo.frame_modules(), dynamo.running_modules(), real, in_region)
    if names.is_in_ddp and not in_region:
        options = options.relative_to("module")
    if warned is None:
        warned = dynamo.compile_call_state().setdefault("warnings", set())
    diagnostics.warn_of_options(real, options, names, warned)
    if not in_region:
        # `enable` has checked the patterns against the whole model, and leaves no linear eager.
        diagnostics.warn_of_missed_linears(real, options, names, warned)
    reports = capture.open_reports()
    if names.weights and not torch.is_grad_enabled():
        dynamo.guard_on_autograd_function()
    if names.lasting and options.cache_weights is True:
        dynamo.guard_on_sharding()
    lowerings.register()

    emulates_casts = precision_casts.is_for_fp8(options)
    settings = {precision_casts.SETTING: True} if emulates_casts else {}
    settings.update(options.inductor, freezing=False)
    with inductor.inductor_config.patch(settings):
        if not inductor.inductor_config.use_joint_graph_passes:
            raise ValueError(
                "The fp8 backend rewrites the joint graph, and Inductor's use_joint_graph_passes "
                "is off, as it is in mode 'lite'. Turn it on or choose another mode."
            )
        theirs = list(inductor.custom_passes(inductor.inductor_config.joint_custom_pre_pass))
        decompositions = decompose.keep_matmuls(inductor.select_decomp_table())
    context = Context(
        options=options,
        inputs=names,
        user_passes=theirs,
        in_autograd_function=in_autograd_function(),
        in_sharded_module=in_sharded_module(),
        is_split_by_ddp=dynamo.is_split_by_ddp(),
        defers_logits=in_region,
        is_serialized=dynamo.is_serialized(),
        emulates_casts=emulates_casts,
        measures_error=measures_error,
        graph_lists=[report.graphs for report in reports],
    )
    pipeline.run(Stage.DYNAMO, module.graph, context)
    ours = _JointPass(context, cache_key(module, inputs, options, names, emulates_casts), inspect)
    compile_part = InnerCompile(context)

    def compile_with_passes(always: bool) -> Any:
        """A hit in the cache of whole compiles skips the passes, unless `always` is set."""
        with (
            aot.rerun_joint_passes() if always else nullcontext(),
            patches.patch_subclass_unwrapping(StoredTensor),
        ):
            return inductor.compile_fx(
                module,
                inputs,
                inner_compile=compile_part,
                config_patches={**settings, "joint_custom_pre_pass": ours},
                decompositions=decompositions,
            )

    entries_file = graph_entries.file_for(module, inputs, (ours.uuid(), sorted(settings.items())))
    # An open report gets the rewritten graphs, which only the passes make.
    compiled = compile_with_passes(always=bool(reports))
    entries = graph_entries.load(entries_file) if context.entries is None else None
    if entries is None:
        if context.entries is None:
            compiled = compile_with_passes(always=True)
        entries = context.entries or []
        graph_entries.save(entries_file, entries)
    diagnostics.warn_of_float_weights(entries, warned)
    compiled = capture.reported(compiled, entries)
    if context.deferrals:
        compiled = deferred_heads.with_logits(compiled, context.deferrals, _loss_backend)
    if context.is_split_by_ddp:
        compiled = deferred_heads.with_plain_inputs(compiled)
    has_gradients = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in inputs)
    if has_gradients and names.lasting and not compile_part.reads_cache:
        compiled = _dropping_copies(compiled, sorted(names.lasting))
    return dynamo.as_backend_result(compiled)


def _dropping_copies(compiled: Callable[..., Any], positions: Sequence[int]) -> Callable[..., Any]:
    """A training step that first frees the cached FP8 copies which an evaluation has left."""

    @functools.wraps(compiled)
    def step(*inputs: Any) -> Any:
        weight_cache.CACHE.drop([inputs[position] for position in positions], frozen_tables=False)
        return compiled(*inputs)

    return step


class _JointPass(inductor.CustomGraphPass):
    """Inductor's hook for the pipeline's steps on the joint graph."""

    def __init__(self, context: Context, key: str, inspect: Inspect | None) -> None:
        self.context, self.key, self.inspect = context, key, inspect

    def __call__(self, graph: fx.Graph) -> None:
        if aot.is_subgraph(graph):
            pipeline.user_passes(graph, self.context)
            return
        pipeline.run(Stage.JOINT, graph, self.context)
        if self.inspect:
            self.inspect(graph, self.context.entries or [])
        # Torch keeps this pass for as long as the compiled code, and these hold the whole graph.
        self.context.choices, self.context.cached = {}, set()

    def uuid(self) -> Any:
        """The cache key, or None to turn the caches off if a pass of the user's has no key."""
        keys = [getattr(x, "uuid", lambda: None)() for x in self.context.user_passes]
        return None if None in keys else (self.key, *keys)

    def __deepcopy__(self, memo: object) -> "_JointPass":
        # Inductor copies its settings, and this one refers to the user's model.
        return self
