import copy
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import pytest
import torch
from torch import nn

import fp8_compile
from fp8_compile.backend import capture
from fp8_compile.compat import aot, inductor
from fp8_compile.config.weight_format import format_of
from fp8_compile.passes import pipeline
from fp8_compile.report import Report

# SQNR in dB of one matmul of Gaussian operands. More means that FP8 did not run.
E4M3_DB = 28.5
E5M2_DB = 24.6
ONE_OPERAND_DB = 31.5

# For a test of kernels that does not depend on the card's FP8 types or tiles.
ONE_CARD = pytest.mark.parametrize(
    "kernel_device", ["sm90", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


class Model(nn.Module):
    """A module from a function of (module, *args) and its parts. A tensor becomes a parameter."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def fp8(model, dynamic=None, **options):
    return torch.compile(model, backend="fp8", dynamic=dynamic, options={"force": True, **options})


def mlp(*widths, bias=True):
    return nn.Sequential(*(nn.Linear(a, b, bias=bias) for a, b in pairwise(widths)))


def randn(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype).requires_grad_()


def sqnr(exact, got):
    exact, got = exact.detach().double().cpu(), got.detach().double().cpu()
    return float(20 * torch.log10(exact.norm() / (exact - got).norm()))


def results(model, x, grad_output=None):
    """The output and each gradient, by name."""
    leaves = {"input": x}
    leaves |= {name.removeprefix("_orig_mod."): p for name, p in model.named_parameters()}
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    output = model(x)
    if grad_output is None:
        grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        grad_output = grad_output.bfloat16()
    gradients = torch.autograd.grad(output, list(leaves.values()), grad_output.to(output))
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def unreported():
    """Keeps a reference, which runs eagerly, out of any open report."""
    return mock.patch.object(capture, "_recorders", [])


def exact_results(model, x, grad_output=None):
    x = x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
    with unreported():
        return results(copy.deepcopy(model).double(), x, grad_output)


def decibels(model, compiled, x):
    exact, got = exact_results(model, x), results(compiled, x)
    return {name: sqnr(exact[name], got[name]) for name in exact}


def assert_close(found, expected=E4M3_DB, within=1.5):
    """Each result has FP8's noise, no more and no less. A bias's gradient is a plain sum."""
    for name, db in found.items():
        if name.endswith("bias"):
            assert db > expected - within, (name, found)
        else:
            assert abs(db - expected) < within, (name, found)


def explain(model, *args, backward=False, **options):
    return fp8_compile.explain(model, args, options=options, backward=backward)


@contextmanager
def planned():
    """The linears of a compile that stops after the passes, so that real sizes cost nothing."""
    found, run = [], pipeline.run

    def keep(stage, graph, context):
        run(stage, graph, context)
        found[:] = context.entries or []

    with (
        mock.patch.object(pipeline, "run", keep),
        mock.patch.object(inductor, "generate_code", side_effect=RuntimeError("far enough")),
        pytest.raises(Exception, match="far enough"),
    ):
        yield Report(lambda: [entry.op for entry in found])


def rewritten(report):
    return [op.fqn for op in report.ops if op.rewritten]


def reasons(report):
    return {op.fqn: op.reason for op in report.ops if not op.rewritten}


def profiled(job):
    """How often `job` calls each op, by torch's profiler, less the calls that trace a graph."""
    job()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        job()
    events = [
        (x.name(), x.start_ns(), x.end_ns()) for x in profile.profiler.kineto_results.events()
    ]
    tracing = [(start, end) for name, start, end in events if name.startswith("entire_frame_comp")]
    return Counter(name for name, at, _ in events if not any(a <= at <= b for a, b in tracing))


def compiles():
    """How many graphs Dynamo has handed to a backend in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def nodes(report, op):
    return [n for graph in report.graphs for n in graph.graph.nodes if n.target is op.default]


def saved_tensors(function, *args):
    """What a call keeps for backward, once per storage."""
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*args)
    return list(saved.values())


def saved_activations(model, *args):
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    return [t for t in saved_tensors(model, *args) if t.untyped_storage().data_ptr() not in weights]


def block_format(block):
    """The ops' `format` argument for a recipe's operand with this granularity."""
    return format_of(fp8_compile.Operand(granularity=block, power_of_two=True)).text


def masks_in(report):
    """For each fused attention in the report's graphs, whether it has a mask."""
    given = (
        aot.named_arguments(node)
        for graph in report.graphs
        for node in filter(aot.is_attention, graph.graph.nodes)
    )
    return [bool(x.get("attn_mask") or x.get("attn_bias")) for x in given]
