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


def sorted_by_expert(m, x):
    """The order that sorts each token's picks by expert, and where each expert's rows end."""
    picks, order = m.picks.flatten().sort()
    return order, (picks <= torch.arange(len(m.up), device=x.device)[:, None]).sum(1).int()


def swiglu(m, rows, ends, mask=lambda y: y):
    gate, up = mask(F.grouped_mm(mask(rows), m.up.mT, offs=ends)).chunk(2, -1)
    return mask(F.grouped_mm(F.silu(gate) * up, m.down.mT, offs=ends))


def by_inverse(m, x):
    """As transformers 5.17 writes it. A pick past the last expert belongs to another rank."""
    (order, ends), k = sorted_by_expert(m, x), m.picks.size(1)
    elsewhere = (m.picks.flatten()[order] >= len(m.up)).unsqueeze(-1)
    rows = swiglu(m, x[order // k], ends, lambda y: y.masked_fill(elsewhere, 0.0))
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(order.size(0), device=x.device)
    return (rows * m.gates.flatten()[order].unsqueeze(-1))[inverse].view(-1, k, x.size(1)).sum(1)


def by_index_copy(m, x):
    """As transformers 5.27 writes it."""
    (order, ends), k = sorted_by_expert(m, x), m.picks.size(1)
    rows = swiglu(m, x[order // k], ends)
    rows = torch.empty_like(rows).index_copy_(0, order, rows)
    return (rows.view(-1, k, x.size(1)) * m.gates.unsqueeze(-1)).sum(1)


def by_scatter_add(m, x):
    """With an index for every element, and onto the input, as for a shared expert's result."""
    order, ends = sorted_by_expert(m, x)
    index = (order // m.picks.size(1)).reshape(-1, 1).expand(-1, x.size(1))
    rows = swiglu(m, x.gather(0, index), ends) * m.gates.flatten()[order].unsqueeze(-1)
    return (x / 8).scatter_add(0, index, rows)


def by_index_add(m, x):
    """With a bias for each expert, and with the gate's columns between the others."""
    (order, ends), k = sorted_by_expert(m, x), m.picks.size(1)
    tokens = torch.arange(x.size(0), device=x.device).repeat_interleave(k)[order]
    both = F.grouped_mm(x.index_select(0, tokens), m.up.mT, offs=ends)
    both = both + m.up.detach()[:, :, 0].contiguous()[m.picks.flatten()[order]]
    rows = F.grouped_mm(F.gelu(both[:, ::2]) * both[:, 1::2], m.down.mT, offs=ends)
    return torch.zeros_like(x).index_add(0, tokens, rows * m.gates.view(-1, 1)[order])


ROUTINGS = {f.__name__: f for f in (by_inverse, by_index_copy, by_scatter_add, by_index_add)}


def routed(routing, tokens=70, width=K, hidden=48, count=4, k=2, device="cpu"):
    """A layer of experts with its routing, and its input. The second expert gets no token."""
    model = Model(
        ROUTINGS[routing],
        up=torch.randn(count, 2 * hidden, width) / width**0.5,
        down=torch.randn(count, width, hidden) / hidden**0.5,
        gates=torch.rand(tokens, k),
    )
    choices = torch.tensor([0, *range(2, count + (routing == "by_inverse"))])
    model.register_buffer("picks", choices[torch.rand(tokens, len(choices)).argsort()[:, :k]])
    return model.to(device, torch.bfloat16), randn(tokens, width, device=device)
