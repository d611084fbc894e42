"""One linear of experts in each of its spellings, and the same as a loop."""

import copy
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from helpers import Model, randn, results, sqnr

# One expert gets no token, and one more than a tile of them.
SIZES = (37, 0, 150, 5)
K, N = 64, 96


def ends_of(sizes, device="cpu"):
    return torch.tensor(list(accumulate(sizes)), dtype=torch.int32, device=device)


def by_loop(m, x):
    runs = pairwise([0, *accumulate(m.sizes)])
    return torch.cat([F.linear(x[a:b], m.w[i]) for i, (a, b) in enumerate(runs)])


def stacked(function):
    return lambda m, x: function(x.view(4, -1, x.size(1)), m.w).flatten(0, 1)


def shuffled(function):
    """The rows reach `function` in no order, with each one's expert."""
    return lambda m, x: function(x[m.order], m.w[m.picks[m.order]])[m.order.argsort()]


GROUPED = {
    "F.grouped_mm": lambda m, x: F.grouped_mm(x, m.w.mT, offs=m.ends),
    "weight first": lambda m, x: torch._grouped_mm(m.w, x.T, m.ends).T.contiguous(),
    "picked": shuffled(lambda x, w: torch.bmm(w, x.unsqueeze(-1)).squeeze(-1)),
    "picked, weight last": shuffled(lambda x, w: torch.bmm(x.unsqueeze(1), w.mT).squeeze(1)),
    "picked by einsum": shuffled(lambda x, w: torch.einsum("ti,toi->to", x, w)),
}
STACKED = {
    "bmm": stacked(lambda x, w: torch.bmm(x, w.mT)),
    "bmm, weight first": stacked(lambda x, w: (w @ x.mT).mT),
    "baddbmm": stacked(lambda x, w: torch.baddbmm(w[:, None, :, 0], x, w.mT, beta=0, alpha=2) / 2),
    "einsum": stacked(lambda x, w: torch.einsum("eti,eoi->eto", x, w)),
    "grouped_mm of stacks": stacked(lambda x, w: F.grouped_mm(x, w.mT)),
}
SPELLINGS = GROUPED | STACKED


def experts(spelling, sizes=None, k=K, n=N, by_columns=False, dtype=torch.bfloat16, device="cpu"):
    """A model and its input. `by_columns` lays each weight out as [in, out]."""
    sizes = sizes or ((48,) * 4 if spelling in STACKED else SIZES)
    w = torch.randn(len(sizes), k, n).mT if by_columns else torch.randn(len(sizes), n, k)
    model = Model(SPELLINGS[spelling], w=w / 8, sizes=sizes)
    model.register_buffer("ends", ends_of(sizes))
    model.register_buffer("picks", torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)))
    model.register_buffer("order", torch.randperm(sum(sizes)))
    return model.to(device, dtype), randn(sum(sizes), k, device=device, dtype=dtype)


def as_loop(model):
    loop = copy.deepcopy(model)
    loop.function = by_loop
    return loop


def exact(model, x, grad_output=None):
    return results(as_loop(model).double(), x.detach().double().requires_grad_(), grad_output)


def decibels(expected, got):
    return {name: sqnr(expected[name], got[name]) for name in expected}
