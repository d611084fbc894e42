"""Random programs against eager float64. A seed fixes a case, so a failure can be run again.

The CPU takes a few small cases, op by op. A GPU takes more, with sizes that cross every tile.
"""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import Model, fp8
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_compile

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
RECIPES = ("rowwise", "rowwise", "tensorwise", "blockwise", "rowwise_with_gw_hp", "weight_only")


def seeds(on_cpu, on_gpu):
    cases = [("cpu", seed) for seed in range(on_cpu)]
    cases += [pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(on_gpu)]
    return pytest.mark.parametrize(("quick_device", "seed"), cases, indirect=["quick_device"])


class Draw(random.Random):
    """The choices of one case."""

    def __init__(self, device, seed):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.device = device

    def size(self, small, large):
        return self.choice(small if self.device == "cpu" else large)

    def often(self, chance):
        return self.random() < chance

    def tokens(self, count, width, dtype):
        """Of different sizes, in one of the layouts that an input can have. NaN lies around it."""
        x = (torch.randn(count, width) * 2 ** torch.randn(count, 1).clamp(-1, 1)).to(
            self.device, dtype
        )
        layout = self.choice(["plain", "plain", "by columns", "padded", "unaligned"])
        if layout == "by columns":
            return x.T.contiguous().T
        if layout == "padded":
            return F.pad(x, (3, 4), value=math.nan)[:, 3:-4]
        if layout == "unaligned":
            return F.pad(x.flatten(), (1, 0), value=math.nan)[1:].view(x.shape)
        return x

    def linear(self, n_in, n_out):
        layer = nn.Linear(n_in, n_out, bias=self.often(0.5))
        layer.weight.data = torch.randn(n_out, n_in) * (0.5 + torch.rand(n_out, 1)) / n_in**0.5
        if self.often(0.2):
            layer.weight.data = layer.weight.data.T.contiguous().T
        return layer


def assert_near(got, expected, least_db, name):
    """As a whole, and in each row and column, where a wrong tile at an edge would hardly show.

    A line is judged against its own size or that of the typical line that is not zero. Where most
    are zeros, as in the gradients of experts with no tokens, the mean of all is no measure.
    """
    assert got.shape == expected.shape and got.isfinite().all(), name
    expected = expected.detach().double().reshape(-1, expected.size(-1))
    error = got.detach().double().reshape(expected.shape) - expected
    limit = 10 ** (-least_db / 20)
    assert error.norm() <= limit * expected.norm(), (name, error.norm() / expected.norm())
    for dim in (0, 1):
        sizes = expected.norm(dim=dim)
        typical = (sizes.square().sum() / sizes.count_nonzero().clamp_min(1)).sqrt()
        assert (error.norm(dim=dim) <= 4 * limit * (sizes + typical)).all(), (name, dim)


def assert_trains_alike(model, compiled, x, *others, least_db, autocast=None):
    exact, found = copy.deepcopy(model).double(), []
    for own, run, given in ((exact, exact, x.double()), (model, compiled, x)):
        given = given.detach().requires_grad_()
        with torch.autocast(x.device.type, autocast, enabled=bool(autocast) and own is model):
            output = run(given, *others)
        leaves = {"input": given} | {k: p for k, p in own.named_parameters() if p.requires_grad}
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
        gradients = torch.autograd.grad(output, list(leaves.values()), weights.to(output))
        found.append({"output": output, **dict(zip(leaves, gradients, strict=True))})
    for name, expected in found[0].items():
        assert_near(found[1][name], expected, least_db, name)


# Of two matrices and a vector with an entry for each column. All are smooth, since FP8's noise
# would move a value across a kink.
PRODUCERS = (
    lambda a, b, c: F.silu(a) * b * c,
    lambda a, b, c: F.gelu(a) + b * c,
    lambda a, b, c: F.gelu(a, approximate="tanh") * (b + c),
    lambda a, b, c: F.rms_norm(a + b, c.shape) * c,
    lambda a, b, c: F.layer_norm(a, c.shape) * c - b,
    lambda a, b, c: a.sigmoid() * b + c,
    lambda a, b, c: 8 * (a / 8).tanh() - b.flip(-1) * c,
    lambda a, b, c: a / (1 + c + b * b),
    lambda a, b, c: torch.cat([a[:, :5], b[:, 5:]], 1) * c,
)


@seeds(on_cpu=4, on_gpu=16)
def test_pointwise_ops_around_linears(quick_device, seed):
    draw = Draw(quick_device, seed)
    k, h, n = (draw.size([40, 64, 130], [100, 256, 520, 1031, 2050]) for _ in range(3))
    first, second = draw.choices(PRODUCERS, k=2)
    is_checkpointed, is_dynamic = draw.often(0.25), draw.often(0.3)

    def body(m, x):
        x = first(x, x.roll(1, 1), m.before)
        return m.out(second(m.a(x), m.b(x), m.between))

    model = Model(
        lambda m, x: checkpoint(body, m, x, use_reentrant=False) if is_checkpointed else body(m, x),
        **{"a": draw.linear(k, h), "b": draw.linear(k, h), "out": draw.linear(h, n)},
        **{"before": 0.5 + torch.rand(k), "between": 0.5 + torch.rand(h)},
    )
    model.b.weight.requires_grad_(draw.often(0.8))
    dtype, autocast = draw.choice([(BF16, None), (BF16, None), (F16, None), (F32, BF16)])
    model.to(quick_device, dtype)
    compiled = fp8(model, dynamic=is_dynamic, recipe=draw.choice(RECIPES))
    for _ in range(1 + is_dynamic):
        x = draw.tokens(draw.size([33, 70], [127, 500, 1025, 2051]), k, dtype)
        assert_trains_alike(model, compiled, x, least_db=17, autocast=autocast)


@seeds(on_cpu=4, on_gpu=16)
def test_served_projections(quick_device, seed):
    draw = Draw(quick_device, seed)
    k, dtype = draw.size([40, 72], [72, 250, 1031, 4096]), draw.choice([BF16, BF16, F16, F32])
    widths = [draw.size([24, 48], [40, 384, 1000, 8200]) for _ in range(draw.randint(1, 4))]
    layers = nn.ModuleList(draw.linear(k, width) for width in widths)
    model = Model(lambda m, x: [layer(x) for layer in m.layers], layers=layers)
    model.to(quick_device, dtype)
    route, recipe = draw.choice(["each call", "cached", "quantized"]), draw.choice(RECIPES)
    exact = copy.deepcopy(model).double()
    if route == "quantized":
        fp8_compile.quantize_(model, {"recipe": recipe})
    compiled = fp8(model, recipe=recipe, cache_weights=route == "cached")
    with torch.no_grad():
        for count in draw.sample([2, 7, 16, 17, 65, 129, 300], 2):
            x = draw.tokens(count, k, dtype)
            for got, expected in zip(compiled(x), exact(x.double()), strict=True):
                assert_near(got, expected, 25, count)
            if route != "quantized":
                for parameter in (*model.parameters(), *exact.parameters()):
                    parameter.data.neg_()


def two_layers_of_experts(m, x, picks):
    def product(x, stack):
        if x.dtype == BF16:
            ends = (picks <= torch.arange(len(stack), device=x.device)[:, None]).sum(1).int()
            return F.grouped_mm(x, stack.mT, offs=ends)
        if x.dtype == F32:
            return torch.bmm(stack[picks], x[:, :, None])[:, :, 0]
        return torch.cat([x[picks == index] @ weight.T for index, weight in enumerate(stack)])

    gate, up = product(x, m.first).chunk(2, 1)
    return product(F.silu(gate) * up, m.second)


@seeds(on_cpu=2, on_gpu=10)
def test_experts_with_any_share_of_the_tokens(quick_device, seed):
    draw = Draw(quick_device, seed)
    count, dtype = draw.size([3, 9], [2, 8, 33]), draw.choice([BF16, BF16, F32])
    k, h = (draw.size([32, 48], [64, 136, 520 if dtype == BF16 else 72]) for _ in range(2))
    first, second = torch.randn(count, 2 * h, k) / k**0.5, torch.randn(count, k, h) / h**0.5
    model = Model(two_layers_of_experts, first=first, second=second).to(quick_device, dtype)
    compiled, tokens = fp8(model, recipe=draw.choice(RECIPES)), draw.size([40], [40, 129, 1500])
    for shares in (torch.rand(count) ** 4, torch.eye(count)[-1]):
        picks = torch.multinomial(shares, tokens, True).sort().values.to(quick_device)
        x = torch.randn(tokens, k).to(quick_device, dtype)
        assert_trains_alike(model, compiled, x, picks, least_db=17)


@seeds(on_cpu=2, on_gpu=8)
def test_bags_of_any_length(quick_device, seed):
    draw = Draw(quick_device, seed)
    format, mode = draw.choice(["fp8", "int8", "int4", "int2"]), draw.choice(["sum", "mean", "max"])
    rows, dim = draw.choice([3, 500]), draw.choice([4, 64, 100, 260])
    bag = nn.EmbeddingBag(rows, dim, mode=mode, padding_idx=draw.choice([None, 0]))
    packed = fp8_compile.pack_rows(bag.weight.data, format)
    exact = copy.deepcopy(bag)
    exact.weight.data = fp8_compile.unpack_rows(packed, format, dim=dim).float()
    model = nn.ModuleDict({"bag": bag}).to(quick_device)
    fp8_compile.quantize_(model, {"embedding": format, "recipe": None})
    compiled = fp8(lambda *args: model["bag"](*args))
    lengths = torch.tensor([3, *draw.choices([0, 1, 5, 70], k=draw.size([9], [33, 500]))])
    dtype = draw.choice([torch.int32, torch.int64])
    offsets = (lengths.cumsum(0) - lengths).to(dtype)
    indices = torch.randint(rows, (int(lengths.sum()),), dtype=dtype)
    with torch.no_grad():
        got = compiled(indices.to(quick_device), offsets.to(quick_device))
        assert_near(got.cpu(), exact(indices, offsets), 80, format)
