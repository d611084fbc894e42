import gc
import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch._functorch.aot_autograd import make_boxed_func

from fp8_compile.compat import aot, inductor
from fp8_compile.config import devices
from fp8_compile.passes.linear import profitability, small_batch

GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_collection_modifyitems(items):
    # These take minutes each. If they came last, the other workers would wait for them.
    items.sort(key=lambda item: not item.name.startswith("test_every_kernel_compiles"))


def pytest_collection_finish():
    # Or each collection of garbage would walk all that torch and transformers have imported.
    gc.collect()
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_sessionfinish():
    if ranks := sys.modules.get("ranks"):
        ranks.stop_all()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (
        torch.cuda.is_available() and devices.facts(torch.device("cuda")).native
    ):
        pytest.skip("needs a GPU with FP8 matrix instructions")


@pytest.fixture(autouse=True, scope="session")
def untimed_guards():
    """Dynamo flushes the processor's caches after each compile, to log what its guards take."""
    with mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0):
        yield


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", GPU])
def device(request):
    """Runs a test once per real device."""
    return request.param


@pytest.fixture(params=["sm90", "gfx942", GPU])
def kernel_device(request):
    """A device on which ops run as Triton: the CPU playing a card, or a real GPU."""
    if request.param == "cuda":
        context = nullcontext()
    else:
        pytest.importorskip("triton")
        from simulator import simulate

        context = simulate(request.param)
    with context:
        yield "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def no_codegen():
    """Runs the rewritten graphs op by op, which is quick, for tests of the passes alone."""
    with (
        mock.patch.object(
            inductor, "generate_code", lambda graph, *_, **__: make_boxed_func(graph)
        ),
        aot.rerun_joint_passes(),
    ):
        yield


@pytest.fixture(params=["cpu", GPU])
def quick_device(request):
    """As `device`, with no code generated for the CPU, where the C++ compiler takes seconds."""
    if request.param == "cpu":
        request.getfixturevalue("no_codegen")
    return request.param


@pytest.fixture(params=["cpu", GPU])
def sm90_device(request):
    """A real GPU, or the CPU with the facts of an H100 and no generated code."""
    if request.param == "cpu":
        request.getfixturevalue("pretend_to_be")("sm90")
    return request.param


@pytest.fixture
def as_many_tokens(monkeypatch):
    """Gives a small matmul the kernels that a large one gets."""
    monkeypatch.setattr(small_batch, "_may_have_few_tokens", lambda _: False)
    with aot.rerun_joint_passes():
        yield


@pytest.fixture
def always_pays(monkeypatch):
    """Has a small linear rewritten without `force`."""
    monkeypatch.setattr(profitability, "worthwhile", lambda groups, *_: {x: x for x in groups})
    with aot.rerun_joint_passes():
        yield


@pytest.fixture
def pretend_to_be(monkeypatch, no_codegen):
    """Gives the CPU another device's row in the table of facts."""
    return lambda name: monkeypatch.setattr(devices, "_architecture", lambda _: name)
