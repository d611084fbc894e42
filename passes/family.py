"""What an op family provides, and the selection that all families share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from torch import fx

from fp8_compile.config import devices, selection
from fp8_compile.config.options import Options
from fp8_compile.config.recipes import RECIPES, Matmul, Recipe, for_inference
from fp8_compile.config.weight_format import Part
from fp8_compile.model.graph_inputs import GraphInputs
from fp8_compile.model.logits import Step
from fp8_compile.ops.head.loss import Settings
from fp8_compile.passes.graph.candidates import Candidate, Site
from fp8_compile.report import GraphOp

C = TypeVar("C", bound=Candidate)


@dataclass(frozen=True)
class Choice(Generic[C]):
    """An op with its recipe or its row format, or with the reason that it has neither."""

    op: C
    recipe: Recipe | None = None
    reason: str | None = None
    format: str | None = None
    speedup: float | None = None

    def matmuls(self) -> list[tuple[Site, Matmul]]:
        """The op's matmuls that the recipe quantizes."""
        recipe = for_inference(self.recipe) if self.recipe and self.op.is_served else self.recipe
        pairs = ((site, getattr(recipe, site.role, None)) for site in self.op.sites)
        return [(site, matmul) for site, matmul in pairs if matmul is not None]

    def sites(self) -> list[Site]:
        """The nodes that the rewrite replaces."""
        if self.format and not self.op.packed_as:
            return self.op.sites
        return [site for site, _ in self.matmuls()]

    def declined(self, reason: str | None) -> "Choice[C]":
        """The op in high precision, if there is a reason for that."""
        return replace(self, recipe=None, format=None, reason=reason) if reason else self


@dataclass(frozen=True)
class Family:
    """A kind of op, and the three things that the pipeline does with it."""

    # Its name in the report.
    kind: str
    # Finds its ops in a joint graph.
    match: Callable[[fx.Graph, "Context"], Sequence[Candidate]]
    # Declines the selected ops that have no kernel, or are not expected to be faster.
    profitability: Callable[[Sequence[Choice[Any]], "Context"], list[Choice[Any]]]
    # Replaces the nodes of the ops that are left, and returns how many it has replaced.
    rewrite: Callable[[fx.Graph, Sequence[Choice[Any]], "Context"], int]
    # Applies the options to one op, where that is not by the recipe or the row format for its name.
    select: Callable[[Any, "Context"], Choice[Any]] | None = None


@dataclass(frozen=True, kw_only=True)
class Deferral:
    """A head whose logits a graph no longer returns. It returns the head's input in their place."""

    # By position among the graph's results, the steps that make that result out of the logits.
    results: Mapping[int, Sequence[Step]]
    # Positions among the graph's inputs.
    weight: int
    bias: int | None
    is_transposed: bool
    settings: Settings
    # Where the loss is yet to come, the report's entries for a head that is fused and is not.
    entries: tuple[GraphOp, GraphOp] | None


@dataclass(kw_only=True)
class Context:
    """All that the passes know besides the graph. It is plain data, and one compile shares it."""

    options: Options
    inputs: GraphInputs
    user_passes: Sequence[Callable[[fx.Graph], None]] = ()
    # A reentrant checkpoint runs forward inside such a function without gradients, and is training.
    in_autograd_function: bool = False
    # Whether FSDP frees the graph's weights after forward.
    in_sharded_module: bool = False
    # Whether the graph is one of the pieces into which DDP has cut a frame.
    is_split_by_ddp: bool = False
    # Whether a head may wait for a loss that follows the graph, as it does under `enable`.
    defers_logits: bool = False
    # Whether the compiled graph may be saved, and run without the backend's wrappers.
    is_serialized: bool = False
    # Whether the backend has turned on Inductor's `emulate_precision_casts`.
    emulates_casts: bool = False
    # Whether each rewritten op also runs in high precision, for `explain(accuracy=True)`.
    measures_error: bool = False
    # Each of these lists gets a copy of each partitioned graph.
    graph_lists: Sequence[list[fx.GraphModule]] = ()

    # The steps on Dynamo's graph fill in these. `unfused_heads` has a reason for each name.
    head_entries: list[GraphOp] = field(default_factory=list)
    unfused_heads: dict[str, str] = field(default_factory=dict)
    deferrals: list[Deferral] = field(default_factory=list)

    # The steps on the joint graph fill in the following.
    is_served: bool = False
    # Whether `emulates_casts` has turned out to be needless.
    drops_casts: bool = False
    # The inputs that get cached FP8 copies.
    cached: set[fx.Node] = field(default_factory=set)
    choices: dict[Family, list[Choice[Any]]] = field(default_factory=dict)
    # None until the joint graph has been through the pipeline.
    entries: list[GraphOp] | None = None
    # For measuring errors: each op that is rewritten, and the node that keeps its arguments alive.
    originals: dict[fx.Node, tuple[GraphOp, str, fx.Node]] = field(default_factory=dict)
    nodes_before_rewrite: set[fx.Node] = field(default_factory=set)

    # These describe the partitioned graph that is being worked on.
    is_inference: bool = False
    # The cached copies that it takes after its own inputs.
    hoisted: list[tuple[Part, ...]] = field(default_factory=list)


def select(op: C, context: Context) -> Choice[C]:
    """Give an op the recipe or the format that the options and its weight call for."""
    return _select_format(op, context.options) if op.is_table else _select_recipe(op, context)


def _select_format(op: C, options: Options) -> Choice[C]:
    format, reason = selection.wanted_format(op.fqn, options)
    if op.packed_as and op.scheme is None and format not in (None, op.packed_as):
        raise ValueError(
            f"The table of {op.fqn or 'the model'} is stored as {op.packed_as!r}, which conflicts "
            "with the embedding option. Leave that out, or start again from the float table."
        )
    if op.packed_as:
        return Choice(op, format=op.packed_as)
    return Choice(op, format=format).declined(op.caveat or reason or op.obstacle)


def _select_recipe(op: C, context: Context) -> Choice[C]:
    recipe, reason = _wanted_recipe(op, context)
    reason, device = reason or op.obstacle, devices.facts(op.device)
    if not reason and not context.options.force and (lack := selection.lacks(device, recipe)):
        if op.scheme is not None and device.runs_triton:
            return Choice(op, RECIPES["weight_only"], f"it runs weight-only: {lack}")
        reason = f"{lack}; force emulates its recipe"
    choice = Choice(op, recipe, op.caveat)
    if not reason and not choice.matmuls():
        reason = "its recipe quantizes none of the matmuls in this graph"
    return choice.declined(reason)


def _wanted_recipe(op: Candidate, context: Context) -> tuple[Recipe | None, str | None]:
    options, inputs = context.options, context.inputs
    is_asked = options.has_recipe or selection.override_for(op.fqn, options) is not None
    if op.scheme is not None:
        # Whoever has quantized a head or a router has asked for it.
        recipe, reason = selection.wanted(op.fqn, options, None)
        if recipe is not None and is_asked:
            selection.check_stored(op.fqn, op.scheme, recipe)
        return recipe if is_asked else op.scheme.recipe, reason
    if op.escapes_quantize and not options.has_recipe:
        beside = {x.scheme.recipe for x in inputs.weights.values() if x.scheme}
        options = replace(options, recipe=beside.pop()) if len(beside) == 1 else options
    role = op.role if op.role == selection.HEAD else inputs.roles.get(op.fqn, op.role)
    recipe, reason = selection.wanted(op.fqn, options, role)
    if reason == selection.IS_HEAD and op.fqn in context.unfused_heads:
        reason = selection.unfused_head(context.unfused_heads[op.fqn])
    elif reason == selection.IS_HEAD and options.quantize_head is True:
        reason = selection.HEAD_WITHOUT_COPY
    if inputs.is_stored and not (is_asked or op.escapes_quantize or role == selection.HEAD):
        reason = reason or "it was left out when the model was stored in FP8; see recipe"
    return recipe, reason
