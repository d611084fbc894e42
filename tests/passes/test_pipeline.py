"""The pipeline runs from plain data, tells of each step, and takes a new family as a list entry."""

import logging
from contextlib import ExitStack

import pytest
import torch
from helpers import Model, explain, mlp, reasons, sqnr
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors

from fp8_compile.config.options import parse_options
from fp8_compile.model.graph_inputs import GraphInputs
from fp8_compile.passes import pipeline
from fp8_compile.passes.family import Context, Family
from fp8_compile.passes.graph.candidates import Candidate, Site
from fp8_compile.passes.graph.nodes import operands, value
from fp8_compile.passes.pipeline import Stage

pytestmark = pytest.mark.usefixtures("no_codegen")


def test_it_rewrites_a_graph_that_dynamo_never_saw():
    model, x = mlp(32, 32, 32, bias=False), torch.randn(16, 32)
    with ExitStack() as stack, torch.no_grad():
        module = aot_export_joint_with_descriptors(stack, model, (x,)).graph_module
    arguments = [*model.parameters(), x]
    # Outside Dynamo, torch describes a parameter by its name and not by its position.
    for index, node in enumerate(module.graph.find_nodes(op="placeholder")):
        node.meta["desc"] = torch._functorch._aot_autograd.descriptors.PlainAOTInput(index)
    inputs = GraphInputs([model], [], arguments)
    context = Context(options=parse_options({"exclude": "1"}), inputs=inputs)
    pipeline.run(Stage.JOINT, module.graph, context)
    module.recompile()
    assert [(x.op.fqn, x.op.rewritten) for x in context.entries] == [("0", True), ("1", False)]
    with torch.no_grad():
        assert 25 < sqnr(model(x), module(*arguments)[0]) < 32


def test_each_step_logs_its_count_and_time_and_can_dump_its_graph(monkeypatch):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    monkeypatch.setattr(logging.getLogger("fp8_compile.passes"), "handlers", [handler])
    levels = {"fp8_compile.passes": logging.INFO, "fp8_compile.passes.rewrite": logging.DEBUG}
    with ExitStack() as undo:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
            undo.callback(logging.getLogger(name).setLevel, logging.NOTSET)
        explain(mlp(16, 16, 16), torch.ones(4, 16))
    told = {x.name.rpartition(".")[2]: x.getMessage() for x in records if x.levelno == logging.INFO}
    assert list(told) == [step.run.__name__ for step in pipeline.STEPS]
    assert told["rewrite"].startswith("2 rewrites of the joint graph in ")
    (dump,) = (x.getMessage() for x in records if x.levelno == logging.DEBUG)
    assert dump.count("fp8.scaled_mm") == 2


def test_a_new_family_gets_selection_and_the_report_and_claims_its_nodes_first(monkeypatch):
    def match(graph, context):
        node = graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)[0]
        left, right = operands(node)
        shapes = {"input_shape": value(left).shape, "weight_shape": value(right).shape}
        return [Candidate(fqn="first", sites=[Site("output", node)], weight=right, **shapes)]

    def profitability(choices, context):
        return [choice.declined(choice.recipe and "it is only a test") for choice in choices]

    family = Family("special", match, profitability, lambda *_: 0)
    monkeypatch.setattr(pipeline, "FAMILIES", (family, *pipeline.FAMILIES))
    first, second = mlp(16, 16, 16, bias=False)
    model = Model(lambda m, x: m.second(m.first(x)), first=first, second=second)
    report = explain(model, torch.ones(4, 16))
    assert [(op.fqn, op.kind) for op in report.ops] == [("first", "special"), ("second", "linear")]
    assert reasons(report) == {"first": "it is only a test"}
    excluded = explain(model, torch.ones(4, 16), exclude="first")
    assert reasons(excluded) == {"first": "excluded by 'first'"}
