"""The logits that a fused head returns are computed only if they are read, and then are right."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import Model, compiles, fp8, profiled, reasons, rewritten, sqnr, unreported
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_compile
from fp8_compile.backend.deferred_logits import DeferredLogits

WORDS, WIDTH = 203, 32
pytestmark = pytest.mark.usefixtures("no_codegen")


def loss_of(logits, y):
    return F.cross_entropy(logits.float().view(-1, WORDS), y.view(-1))


def with_loss(m, x, y):
    logits = torch.tanh(m.lm_head(x) / 4) * 4
    return loss_of(logits, y), logits


@pytest.fixture
def given():
    model = Model(with_loss, lm_head=nn.Linear(WIDTH, WORDS))
    return model, torch.randn(2, 9, WIDTH, requires_grad=True), torch.randint(WORDS, (2, 9))


@pytest.fixture(params=["compile", "enable"])
def fused(request, given):
    """The model, with its loss in the same graph or after it."""
    if request.param == "compile":
        return fp8(given[0])
    given[0].blocks = stack().requires_grad_(False)
    return fp8_compile.enable(given[0], {"force": True})


def stack():
    """`enable` compiles the parts of a model with blocks one by one."""
    return nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH)) for _ in range(2))


def original(model):
    lm_head = nn.Linear(WIDTH, WORDS)
    lm_head.load_state_dict(model.lm_head.state_dict())
    return Model(model.function, lm_head=lm_head)


def test_logits_that_nobody_reads_are_not_computed(given, fused):
    model, x, y = given
    with fp8_compile.capture() as report:
        loss, logits = fused(x, y)
        loss.backward()
    assert type(logits) is DeferredLogits and logits.source.operands and len(rewritten(report)) == 1
    assert logits.shape == (2, 9, WORDS) and logits.requires_grad
    assert not profiled(lambda: fused(x, y)[0].backward())["aten::linear"]
    (wanted,) = torch.autograd.grad(original(model)(x, y)[0], x)
    assert 27 < sqnr(wanted, torch.autograd.grad(fused(x, y)[0], x)[0]) < 60


def test_later_writes_do_not_reach_the_logits(given, fused):
    model, x, y = given
    wanted, (loss, logits) = original(model)(x, y)[1], fused(x, y)
    loss.backward()
    for tensor in (x, *model.parameters()):
        tensor.data.zero_()
    assert sqnr(wanted, logits) > 100


def test_a_second_loss_on_the_logits_gets_its_gradient(given, fused):
    model, x, y = given

    def gradients(run, model):
        loss, logits = run(x, y)
        return torch.autograd.grad(loss + logits.square().mean(), [x, *model.lm_head.parameters()])

    plain = original(model)
    assert min(map(sqnr, gradients(plain, plain), gradients(fused, model))) > 27


def saved(z):
    torch.save(z, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def written_after_a_copy(z):
    doubled, first = z * 2, z[0]
    z.mul_(3)
    return doubled + first + z


def with_new_data(z):
    z.data = z.data / 4
    return z + 1


def as_anothers_data(z):
    other = torch.zeros(1)
    other.data = z.data
    return other


READERS = {
    "new data": with_new_data,
    "as another's data": as_anothers_data,
    "new shape": lambda z: torch.tensor(z.clone().unsqueeze_(0).shape),
    "elements": lambda z: torch.tensor([z[0, 0, 3].item(), z[0, 0][7].detach()]),
    "numpy": lambda z: torch.from_numpy(z.detach().numpy()),
    "tolist": lambda z: torch.tensor(z.tolist()),
    "save": saved,
    "deepcopy": lambda z: copy.deepcopy(z.detach()),
    "argmax": lambda z: z.argmax(-1),
    "cat": lambda z: torch.cat([z, z]),
    "data": lambda z: z.data + 1,
    "in place": written_after_a_copy,
    "inference mode": torch.inference_mode()(lambda z: z[0].softmax(1)),
    "compiled": lambda z: torch.compile(lambda z: z.sin(), backend="aot_eager", fullgraph=True)(z),
    "repr": lambda z: torch.tensor("DeferredLogits" in repr(z)),
}


@pytest.mark.parametrize("name", READERS)
def test_any_reader_gets_the_values(name, given):
    model, x, y = given
    torch.testing.assert_close(READERS[name](fp8(model)(x, y)[1]), READERS[name](model(x, y)[1]))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, z: z.view_as(z))
    backward = staticmethod(lambda ctx, grad: -grad)


def hooked(z):
    z.register_hook(lambda grad: -grad)
    return z


def masked(z):
    z[..., 5] = -9
    return z


BETWEEN = {
    "new data": lambda z: (with_new_data(z), z)[1],
    "function": Reversed.apply,
    "hook": hooked,
    "in place": masked,
    "detach": lambda z: z.detach() + 0 * z,
    "compiled": lambda z: torch.compile(lambda z: z * 2, backend="aot_eager")(z),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_enable_skips_nothing_between_the_head_and_its_loss(name, given):
    model = Model(lambda m, x: m.lm_head(x), lm_head=given[0].lm_head, blocks=stack())
    _, x, y = given
    with unreported():
        wanted = torch.autograd.grad(loss_of(BETWEEN[name](model(x)), y), x)
    with fp8_compile.capture() as report:
        logits = fp8_compile.enable(model, {"force": True})(x)
        got = torch.autograd.grad(loss_of(BETWEEN[name](logits), y), x)
    torch.testing.assert_close(got, wanted)
    assert "something other than a cross-entropy" in reasons(report)["lm_head"]


def enabled(given):
    model = Model(lambda m, x: m.lm_head(x), lm_head=given[0].lm_head, blocks=stack())
    return fp8_compile.enable(model, {"force": True})


def test_a_checkpointed_loss_runs_the_same_way_twice(given):
    def loss(z, y):
        return loss_of(z, y) + z.logsumexp(-1).square().mean()

    (model, x, y), logits = given, enabled(given)(given[1])
    got = torch.autograd.grad(checkpoint(loss, logits, y, use_reentrant=False), x)
    torch.testing.assert_close(got, torch.autograd.grad(loss(original(model).lm_head(x), y), x))


def test_a_temperature_on_a_schedule_stops_compiling(given):
    model, before = enabled(given), compiles()
    for step in range(9):
        loss_of(model(given[1]) / (1 + step), given[2]).backward()
    assert compiles() == before + 5


def test_detached_logits_hold_no_copy_of_the_weight(given, fused):
    assert type(fused(*given[1:])[1][:, -1].detach()) is torch.Tensor


def test_the_copy_of_the_weight_is_freed_without_a_collection(given, fused):
    gc.disable()
    try:
        fused(*given[1:])
        loss, logits = fused(*given[1:])
        source = weakref.ref(logits.source)
        del logits
        assert source() is None and loss.requires_grad
    finally:
        gc.enable()
