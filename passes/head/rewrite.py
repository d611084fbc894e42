"""cross_entropy(linear(x, weight), target) -> head_loss(x, weight, target).

Where the graph returned the logits, it now returns x. The backend makes `DeferredLogits` of that.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fp8_compile.compat import aot
from fp8_compile.config.selection import FUSED_HEAD, unfused_head
from fp8_compile.ops import measure_error as error_ops
from fp8_compile.ops.head.loss import Settings, head_loss
from fp8_compile.passes.family import Choice, Context, Deferral
from fp8_compile.passes.graph.candidates import levels_up
from fp8_compile.passes.head.match import Head, example
from fp8_compile.report import GraphOp, OpReport

aten = torch.ops.aten


def rewrite_head(graph: fx.Graph, choice: Choice[Head], context: Context) -> None:
    head, inputs = choice.op, graph.find_nodes(op="placeholder")
    logits, index = head.sites[0].node, inputs.index(head.weight)
    dtype, settings = example(logits).dtype, _recipe_settings(choice)
    entry = GraphOp(_entry(choice, settings), index, levels_up(head, context.inputs.weights[index]))
    if context.measures_error:
        keys = (error_ops.watch(entry.op, role, []) for role in ("grad_input", "grad_weight"))
        settings = settings._replace(watched=(next(keys), next(keys)))
    # This copy is taken where the head read x, since Dynamo's graph may write to it later.
    with graph.inserting_before(min(x for x in head.x.users if x is logits or logits in x.users)):
        x = graph.call_function(aten.to.dtype, (head.x, dtype), {"copy": True})
    with example(head.x).fake_mode, torch.enable_grad():
        x.meta["example_value"] = example(head.x).to(dtype, copy=True)
    for node, found, loss in head.losses:
        with graph.inserting_before(node):
            rows = x
            for step in found.slices:
                op = "call_method" if isinstance(step.target, str) else "call_function"
                rows = graph.create_node(op, step.target, (rows, *step.args), dict(step.kwargs))
            weight = (
                graph.call_function(aten.t.default, (head.weight,))
                if head.is_transposed
                else head.weight
            )
            cast = (
                y and graph.call_function(aten.to.dtype, (y, dtype)) for y in (weight, head.bias)
            )
            text = loss.settings.with_recipe_of(settings).text()
            arguments = rows, *cast, loss.target, loss.class_weights, text
            result = graph.call_function(head_loss, arguments)
            result = graph.call_function(aten.to.dtype, (result, example(node).dtype))
        node.replace_all_uses_with(result, propagate_meta=True)
        graph.erase_node(node)
        context.head_entries.append(entry)
    if head.returned:
        results: Any = graph.output_node().args[0]
        unfused = replace(
            entry.op,
            rewritten=False,
            recipe=None,
            matmuls=(),
            reason=unfused_head(
                "its logits are read by something other than a cross-entropy with fixed settings"
            ),
        )
        deferral = Deferral(
            results={i: head.returned[y] for i, y in enumerate(results) if y in head.returned},
            weight=index,
            bias=inputs.index(head.bias) if head.bias else None,
            is_transposed=head.is_transposed,
            settings=settings,
            entries=None if head.losses else (entry, replace(entry, op=unfused)),
        )
        context.deferrals.append(deferral)
        graph.output_node().args = (tuple(x if y in head.returned else y for y in results),)
    if graph.owning_module:
        graph.owning_module.recompile()


def _recipe_settings(choice: Choice[Head]) -> Settings:
    assert choice.recipe and choice.recipe.grad_input and choice.recipe.grad_input.left
    by_weight = choice.recipe.grad_weight
    return Settings(
        gradient=choice.recipe.grad_input.left.dtype,
        quantizes_grad_weight=bool(by_weight and by_weight.left and by_weight.right),
    )


def _entry(choice: Choice[Head], settings: Settings) -> OpReport:
    head = choice.op
    is_quantized = {
        "grad_input": example(head.x).requires_grad,
        "grad_weight": example(head.weight).requires_grad and settings.quantizes_grad_weight,
    }
    return OpReport(
        fqn=head.fqn,
        kind="linear",
        rewritten=True,
        reason=FUSED_HEAD,
        input_shape=tuple(map(aot.size_hint, head.input_shape)),
        weight_shape=tuple(map(aot.size_hint, head.weight_shape)),
        recipe=choice.recipe,
        matmuls=tuple(role for role, is_so in is_quantized.items() if is_so),
        expected_speedup=choice.speedup,
    )
