"""`enable` on plain modules: what it compiles, how often, and what it leaves as it was."""

import copy
import gc
import inspect
import pickle
import weakref
from functools import partial
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from helpers import Model, assert_close, compiles, decibels, mlp, profiled, reasons, rewritten
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fp8_compile
from fp8_compile import enable
from fp8_compile.backend import eager_linears

pytestmark = pytest.mark.usefixtures("no_codegen")

FORCE = {"force": True}


class Block(nn.Module):
    def __init__(self, index=0):
        super().__init__()
        self.up, self.down, self.index = nn.Linear(16, 32), nn.Linear(32, 16), index

    def forward(self, x, gain: float = 1.0):
        return x + self.down(self.up(x).relu()) * gain / (1 + self.index)


class Net(nn.Module):
    def __init__(self, depth=2, block=Block):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 24)
        self.layers = nn.ModuleList(map(block, range(depth)))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return self.last(x)


X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


def ran(function, *args):
    with fp8_compile.capture() as report, torch.no_grad():
        function(*args)
    return report


def test_results_have_the_noise_of_fp8_and_nothing_else_changes():
    model = mlp(64, 64)
    plain, parameters = copy.deepcopy(model), list(model.parameters())
    assert enable(model, FORCE) is model
    assert_close(decibels(plain, model, torch.randn(64, 64, requires_grad=True)))
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == list(plain.state_dict())
    assert inspect.signature(enable(Block()).forward) == inspect.signature(Block().forward)


def test_equal_blocks_compile_once_although_an_attribute_differs():
    model = Net(12)
    plain, before = copy.deepcopy(model), compiles()
    got = enable(model, {"recipe": None})(X)
    assert compiles() - before == 3
    torch.testing.assert_close(got, plain(X))
    assert profiled(lambda: model(X))["aten::linear"] == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.forward(X),
        lambda m: m.layers[1](m.first(X)),
        lambda m: m.layers[0].up.forward(m.first(X)),
        lambda m: torch.compile(m, backend="eager")(X),
        lambda m: torch.compile(m, backend="fp8", options={"recipe": None})(X),
    ],
    ids=["forward", "a block", "a linear", "another backend", "other options"],
)
def test_every_way_of_calling_runs_in_fp8(call):
    model = enable(Net(), FORCE)
    report = ran(call, model)
    assert rewritten(report) and not reasons(report)


def test_a_function_of_the_roots_own_weight():
    model = enable(Model(lambda m, x: F.linear(x, m.weight), weight=torch.randn(16, 8)), FORCE)
    assert rewritten(ran(model.forward, X)) == [""]


def test_a_weight_that_the_loop_over_blocks_reads_itself_is_reported():
    def forward(m, x):
        return m.layers[1](m.layers[0](x @ m.projection))

    model = Model(forward, projection=torch.randn(8, 16), layers=Net().layers)
    assert reasons(ran(enable(model, FORCE), X)) == {"": eager_linears.AROUND_BLOCKS}


def test_patterns_are_full_names_and_blocks_with_one_verdict_share_code():
    names = [f"layers.{index}.up" for index in (1, 3)]
    model, before = enable(Net(5), {**FORCE, "exclude": names}), compiles()
    assert reasons(ran(model, X)) == {name: f"excluded by {name!r}" for name in names}
    assert compiles() - before == 4


class Breaking(Block):
    def forward(self, x):
        for linear in (self.up, self.down):
            torch._dynamo.graph_break()
            x = linear(x)
        return x


def test_patterns_hold_after_a_graph_break_in_a_loop():
    report = ran(enable(Net(3, Breaking), {**FORCE, "exclude": "layers.1.down"}), X)
    assert list(reasons(report)) == ["layers.1.down"] and len(rewritten(report)) == 7


def test_patterns_hold_in_a_function_that_two_linears_go_through():
    def through(linear, x):
        torch._dynamo.graph_break()
        return linear(x)

    model = Model(lambda m, x: through(m.b, through(m.a, x)), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    assert rewritten(ran(enable(model, {**FORCE, "exclude": "b"}), X)) == ["a"]


def test_a_pattern_holds_for_a_module_that_is_added_after_the_first_call():
    model = enable(Net(3), {**FORCE, "exclude": "layers.1*.up"})
    ran(model, X)
    for layer in model.layers:
        layer.down = nn.Sequential()
        layer.down.up = nn.Linear(32, 16)
    assert list(reasons(ran(model, X))) == ["layers.1.up", "layers.1.down.up"]


def test_checkpoints_of_several_lengths_before_one_backward():
    """Backward must run each block again with the version that its forward had."""
    blocks = enable(Net(), FORCE).layers
    batches = [torch.randn(tokens, 16) for tokens in (4, 40, 32)]

    def gradient(call):
        loss = sum(call(blocks[1], call(blocks[0], x)).square().sum() for x in batches)
        return torch.autograd.grad(loss, blocks[0].up.weight)

    got = gradient(partial(checkpoint, use_reentrant=False))
    torch.testing.assert_close(got, gradient(nn.Module.__call__))


def test_a_second_call_replaces_the_options():
    model = enable(Net(), {**FORCE, "exclude": "layers.0"})
    first = model(X)
    enable(model, {**FORCE, "exclude": "last"})
    assert list(reasons(ran(model, X))) == ["last"]
    assert torch.equal(enable(model, {**FORCE, "exclude": "layers.0"})(X), first)


def test_a_part_may_have_options_of_its_own():
    model = enable(Net(), FORCE)
    enable(model.layers[1].up, {"recipe": None})
    assert len(reasons(ran(model, X))) == 1 and model.layers[1].up(X.repeat(1, 2)).shape == (4, 32)


def through_pickle(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize(
    "copied",
    [copy.deepcopy, lambda model: through_pickle(through_pickle(copy.deepcopy(model)))],
    ids=["deepcopy", "pickle"],
)
def test_a_copy_runs_its_own_weights_in_fp8_with_no_new_compile(copied):
    model = enable(Net(), FORCE)
    expected, before, twin = model(X), compiles(), copied(model)
    nn.init.zeros_(model.last.weight)
    assert torch.equal(twin(X), expected) and compiles() == before
    assert not torch.equal(model(X), expected)


def test_a_copy_of_one_block_holds_nothing_else_and_a_dropped_model_is_freed():
    model = enable(Net(), FORCE)
    ran(model, X)
    block, weight = copy.deepcopy(model.layers[0]), weakref.ref(model.layers[1].up.weight)
    assert b"last" not in pickle.dumps(block)
    del model
    gc.collect()
    assert weight() is None


def test_hooks_and_an_earlier_forward_still_run():
    model = Net(1)
    model.last.forward = lambda x: nn.Linear.forward(model.last, x) + 100
    enable(model, FORCE).layers[0].up.register_forward_hook(lambda _, __, output: output * 0)
    assert (model(X) > 90).all()
    x = model.first(X)
    torch.testing.assert_close(model.layers[0](x), x + model.layers[0].down.bias)


def test_a_hook_on_a_module_with_no_weight_in_a_later_block():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)))
    plain = copy.deepcopy(model)
    enable(model, {"recipe": None})
    for index in (1, 2):
        for x in (model, plain):
            x[index][1].register_forward_hook(lambda _, __, output: output + 1)
        torch.testing.assert_close(model(X), plain(X))


def test_a_forward_of_its_own_in_one_of_equal_blocks():
    model = Net(3)
    model.layers[0].forward = torch.compiler.disable(model.layers[0].forward)
    assert len(rewritten(ran(enable(model, FORCE), X))) == 8


def test_a_second_call_after_another_library_has_restored_forward():
    model = enable(Net(1), FORCE)
    model.last.forward = MethodType(nn.Linear.forward, model.last)
    assert not reasons(ran(enable(model, FORCE), X))


def test_a_shallow_copy_computes_with_its_own_weights():
    twin = copy.copy(enable(nn.Linear(8, 8, bias=False), FORCE))
    twin._parameters = {"weight": nn.Parameter(torch.eye(8)), "bias": None}
    assert torch.equal(twin(X), X)


def test_padding_in_torchs_own_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    padding, x = torch.arange(4) >= torch.tensor([[4], [2]]), torch.randn(2, 4, 16)
    enable(model, FORCE)
    report = ran(lambda: (model(x), model(x, src_key_padding_mask=padding)))
    assert len(rewritten(report)) == 8 and all(op.reason is None for op in report.ops)


def counting_flops(model):
    with FlopCounterMode(display=False):
        model(X)


def failing(model):
    with pytest.raises(ValueError, match="rows"):
        model(X[:3])


@pytest.mark.parametrize(
    "unusual",
    [counting_flops, failing, lambda model: torch.func.grad(lambda x: model(x).sum())(X)],
    ids=["a FLOP counter", "an error", "torch.func"],
)
def test_one_unusual_call_does_not_end_fp8(unusual):
    def forward(m, x):
        if x.size(0) % 2:
            raise ValueError("It needs an even number of rows.")
        return m.layer(x) @ m.weight

    model = enable(Model(forward, layer=nn.Linear(8, 8), weight=torch.randn(8, 8)), FORCE)
    unusual(model)
    assert rewritten(ran(model, X)) == ["layer", ""]


def test_bad_input_leaves_the_model_as_it_was():
    model = Net()
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(ValueError, match="Unknown recipe"):
        enable(model, {"recipe": "rowise"})
    assert [vars(module) for module in model.modules()] == before
    with pytest.raises(ValueError, match="a diffusers pipeline, not a function"):
        enable(lambda x: x)
    with pytest.warns(UserWarning, match="'layer.0' has no effect"):
        enable(model, {"exclude": "layer.0"})


def test_data_parallel_is_refused_with_the_way_out():
    with pytest.raises(RuntimeError, match="torchrun"):
        enable(Net()).first._replicate_for_data_parallel()


def test_explain_follows_the_options_of_enable_unless_it_is_given_others():
    model = enable(Net(), {**FORCE, "exclude": "layers.1"})
    assert list(reasons(fp8_compile.explain(model, X))) == ["layers.1.up", "layers.1.down"]
    assert list(reasons(fp8_compile.explain(model, X, options={"exclude": "last"}))) == ["last"]
    assert list(reasons(ran(model, X))) == ["layers.1.up", "layers.1.down"]


def test_export_gives_the_model_in_high_precision():
    model = Net(1)
    expected = model(X)
    torch.testing.assert_close(torch.export.export(enable(model), (X,)).module()(X), expected)


@pytest.mark.gpu
def test_cuda_graphs_cover_the_whole_model():
    model, x = Net(3).cuda(), X.cuda()
    graphed = enable(copy.deepcopy(model), {**FORCE, "mode": "reduce-overhead"})
    with torch.no_grad():
        for _ in range(4):
            torch.testing.assert_close(graphed(x), enable(model, FORCE)(x), atol=0.05, rtol=0)
