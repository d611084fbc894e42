"""Each patch is still needed: without it, the other library still behaves as the patch says.

A failure here is good news. Delete the patch, once no supported version of the library needs it.
The tests of what each patch achieves are with the feature that it serves.
"""

import ast
import inspect
import tomllib
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import compiles, fp8, mlp, randn
from torch import nn
from torch._functorch._aot_autograd import runtime_wrappers
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import run_and_get_code
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import CheckpointError, checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fp8_compile import quantize_
from fp8_compile.compat import patches

ROOT = Path(__file__).parents[2]


class OtherBackend:
    """A backend that is not ours, so that Dynamo treats it as if there were no patch."""

    def __init__(self):
        self.options, self.calls = [], 0

    def __call__(self, graph, inputs, options=None):
        self.options.append(options and dict(options))

        def run(*args):
            self.calls += 1
            return graph(*args)

        return run


def test_dynamo_reads_options_only_at_the_first_call():
    backend, options = OtherBackend(), {"recipe": "rowwise"}
    compiled = torch.compile(lambda x: x + 1, backend=backend, options=options)
    options["recipe"] = "tensorwise"
    compiled(torch.ones(1))
    assert backend.options == [{"recipe": "tensorwise"}]


def test_dynamo_breaks_the_graph_at_a_warning_that_is_given_once(monkeypatch):
    logger = pytest.importorskip("transformers").logging.get_logger("users")
    monkeypatch.setattr(logger, "handle", (records := []).append)

    def function(x):
        y = x + 1
        logger.warning_once("Said once.")
        return y + 1

    fp8_graphs, backend = compiles(), OtherBackend()
    assert fp8(function)(torch.ones(1)) == 3 and compiles() == fp8_graphs + 1
    assert [record.msg for record in records] == ["Said once."]
    torch.compile(function, backend=backend)(torch.ones(1))
    assert backend.calls == 2


def test_dynamo_breaks_the_graph_at_a_tensor_subclass_that_it_cannot_flatten():
    class Opaque(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    x = torch.Tensor._make_wrapper_subclass(Opaque, (2,))
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda x: x.sin(), backend=OtherBackend(), fullgraph=True)(x)


def test_dynamo_shares_code_between_options_in_another_order():
    backend, model = OtherBackend(), mlp(2, 2)
    for overrides in ({"a": 1, "b": 2}, {"b": 2, "a": 1}):
        torch.compile(model, backend=backend, options={"overrides": overrides})(torch.ones(2))
    assert len(backend.options) == 1 and backend.calls == 2


def test_dynamo_counts_recompiles_over_all_modules_of_a_class():
    class Block(nn.Module):
        def forward(self, x):
            return x + self.layer_idx

    backend, limit = OtherBackend(), torch._dynamo.config.recompile_limit
    for index in range(limit + 1):
        block = Block()
        block.layer_idx = index
        torch.compile(block, backend=backend)(torch.ones(1))
    assert backend.calls == limit


def test_dynamo_does_not_trace_a_checkpoint_that_writes_outside_state():
    state = []

    def block(x):
        state.append(1)
        return x.sin()

    def model(x):
        return checkpoint(block, x, use_reentrant=False)

    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match=r"(?i)side.?effect"):
        torch.compile(model, backend="eager", fullgraph=True)(randn(2))


def test_dynamo_recomputes_a_checkpoint_with_a_later_version():
    # The version for dynamic sizes saves a tensor of another shape for backward.
    graphs = iter([lambda x: (x.sin(),), lambda _, x: (x[:1].sin(),)])
    block = torch.compile(lambda x: x.sin(), backend=lambda *_: next(graphs))
    first, _ = (checkpoint(block, randn(size), use_reentrant=False) for size in (4, 5))
    with pytest.raises(CheckpointError):
        first.sum().backward()


def test_dynamo_gives_a_hooked_block_the_code_of_one_with_no_hook():
    def call(block, x):
        return block(x)

    plain, hooked = (nn.Sequential(nn.Tanh()) for _ in range(2))
    hooked[0].register_forward_hook(lambda _, __, output: output + 1)
    compiled, x = torch.compile(call, backend=OtherBackend()), torch.zeros(1)
    assert torch.equal(compiled(plain, x), compiled(hooked, x))


def test_dynamo_gives_up_on_a_function_after_one_error_of_its_own():
    def function(x):
        if x.size(0) % 2:
            raise ValueError("It needs an even size.")
        return x + 1

    backend = OtherBackend()
    compiled = torch.compile(function, backend=backend)
    with pytest.raises(ValueError, match="even"):
        compiled(torch.ones(1))
    compiled(torch.ones(2))
    assert backend.calls == 0


def test_only_torch_2_11_inspects_subclass_inputs_on_each_call(no_codegen, monkeypatch):
    """The patch serves torch 2.11 only, so this also fails when that version is dropped."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert any(x.startswith("torch>=2.11") for x in project["dependencies"])
    monkeypatch.setattr(patches, "patch_subclass_unwrapping", lambda _: nullcontext())
    model, x = mlp(32, 32, bias=False), torch.randn(16, 32)
    quantize_(model)
    compiled = fp8(model)
    compiled(x)
    name = "runtime_unwrap_tensor_subclasses"
    with mock.patch.object(runtime_wrappers, name, wraps=getattr(runtime_wrappers, name)) as unwrap:
        compiled(x)
    assert unwrap.called == (torch.__version__ < "2.12.0.dev0")


@pytest.fixture
def sm90():
    pytest.importorskip("triton")
    from simulator import simulate

    with simulate("sm90", run=False) as gpu:
        yield gpu


def test_inductor_holds_a_large_buffer_for_the_next_layer(sm90, monkeypatch):
    monkeypatch.setattr(patches, "_reuses_unless_large_copy", patches._should_reuse_buffer)
    tokens = patches._LARGE_COPY_BYTES // 64
    output = fp8(mlp(64, 64, 64, 64, bias=False).bfloat16(), recipe="blockwise")(randn(tokens, 64))
    _, (code,) = run_and_get_code(output.backward, output)
    made = [x for x in code.splitlines() if "= empty_strided" in x and "float8" in x]
    large = [x for x in made if f"(({tokens}, 64)" in x or f"((64, {tokens})" in x]
    # With no reuse, each of the three layers would allocate two FP8 copies of its gradient.
    assert 0 < len(large) < 3 * 2


def test_inductor_gives_a_users_kernel_no_static_launcher(sm90, monkeypatch):
    monkeypatch.setattr(patches, "_define_for_static_launch", patches._define_kernel)
    fp8(mlp(128, 128).bfloat16(), recipe="blockwise")(randn(128, 128))
    assert {x.kind for x in sm90.kernels() if x.name == "fp8_cast_blocks"} == {"user_autotune"}
    assert not torch._inductor.config.static_launch_user_defined_triton_kernels


def test_inductor_loads_a_long_row_again_to_quantize_it(sm90, monkeypatch):
    monkeypatch.setattr(patches, "_holds_rows", patches._is_persistent)
    with torch.no_grad():
        fp8(mlp(2048, 16).bfloat16())(randn(512, 2048))
    assert {x.kind for x in sm90.kernels() if x.name == "reduction"} == {"reduction"}


@pytest.mark.parametrize("is_patched", [True, False])
def test_inductor_counts_each_rounding_as_two_ops(sm90, monkeypatch, is_patched):
    if not is_patched:
        monkeypatch.setattr(patches, "_count_unless_rounding", patches._count_cast)
    model = mlp(16, 16).bfloat16()

    def function(x, y):
        for _ in range(6):
            y = y * y - y
        return model(x), y.sum(0), y.sum(1)

    _, (code,) = run_and_get_code(fp8(function), randn(16, 16), randn(48, 48).detach())
    is_written = any("= empty_strided" in x and "((48, 48)" in x for x in code.splitlines())
    assert is_written != is_patched


def test_inductor_overlaps_the_launch_of_no_hand_written_kernel(sm90, monkeypatch):
    monkeypatch.setattr(patches, "_overlapping", lambda _, body: body)
    monkeypatch.setattr(TritonKernel, "_enable_pdl_codegen", staticmethod(lambda: True))
    with torch.no_grad():
        fp8(mlp(64, 16).bfloat16())(randn(2, 64))
    overlaps = {x.name: bool(x.triton_meta.get("launch_pdl")) for x in sm90.kernels()}
    assert overlaps == {"reduction": True, "fp8_few_token_mm": False}


def test_inductor_can_launch_a_kernel_before_it_sets_the_allocator():
    """Torch 2.11 does not need the patch. Only a GPU runs this method, so its source is read."""
    source = inspect.getsource(CachingAutotuner.run).strip()
    (setting,) = (i for i, line in enumerate(source.splitlines(), 1) if "set_allocator(" in line)
    (run,) = ast.parse(source).body
    branches = (x for x in run.body if isinstance(x, ast.If) and x.end_lineno < setting)
    returns_early = any(isinstance(x.body[-1], ast.Return) for x in branches)
    if not returns_early and torch.__version__ < "2.14.0.dev0":
        pytest.skip("this version of torch sets the allocator before every launch")
    assert returns_early


def test_inductor_runs_tritons_front_end_for_every_launch(sm90, monkeypatch):
    monkeypatch.setattr(patches, "patch_write_analysis", lambda _: nullcontext())
    module = patches.triton_kernel_wrap
    model = mlp(128, 128, 128, 128, bias=False).bfloat16()
    with mock.patch.object(module, "generate_ttir", wraps=module.generate_ttir) as front_end:
        fp8(model, recipe="blockwise")(randn(128, 128))
    assert front_end.call_count >= sm90.names().count("fp8_cast_blocks") >= 6


def test_accelerate_refuses_a_backend_that_it_does_not_list(monkeypatch):
    names = pytest.importorskip("accelerate.utils.dataclasses").DynamoBackend
    monkeypatch.delitem(names._value2member_map_, "FP8")
    assert "FP8" not in names.__members__
    with pytest.raises(ValueError, match="FP8"):
        names("FP8")


@pytest.mark.parametrize("mode", [BaseTorchFunctionMode, lambda: FlopCounterMode(display=False)])
def test_a_mode_that_watches_matmuls_keeps_compiled_code_from_running(mode):
    backend = OtherBackend()
    compiled = torch.compile(lambda x: x @ x, backend=backend)
    compiled(torch.eye(2))
    with mode():
        compiled(torch.eye(2))
    is_recompiled, is_eager = len(backend.options) == 2, backend.calls == 1
    assert is_recompiled or is_eager


def test_the_product_does_not_import_unittest():
    files = (
        x for top in ("fp8_compile", "passes", "lowerings") for x in (ROOT / top).rglob("*.py")
    )
    assert not [file for file in files if "unittest" in file.read_text()]
