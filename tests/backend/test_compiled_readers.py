"""Generated code reads deferred logits, which have no memory of their own."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Model, fp8, sqnr
from torch import nn

READERS = {
    "whole": (lambda z: z, {"fullgraph": True}),
    "a view": (lambda z: z[:, 1:], {"fullgraph": True}),
    "dynamic": (lambda z: z.flatten(0, 1), {"dynamic": True}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", READERS)
def test_inductor_reads_their_values_and_gives_them_a_gradient(name, device):
    def function(m, x):
        logits = m.lm_head(x)
        return F.cross_entropy(logits[0], torch.arange(9, device=device)), logits

    def penalty(z):
        return z.logsumexp(-1).square().mean()

    model, (view, settings) = Model(function, lm_head=nn.Linear(32, 203)).to(device), READERS[name]
    compiled, reader = fp8(model), torch.compile(penalty, **settings)
    for x in torch.randn(2, 2, 9, 32, device=device).requires_grad_():
        wanted, got = penalty(view(model(x)[1])), reader(view(compiled(x)[1]))
        assert sqnr(*(torch.autograd.grad(y, x)[0] for y in (wanted, got))) > 100
    with torch.compiler.set_stance("fail_on_recompile"):
        assert sqnr(wanted, reader(view(compiled(x)[1]))) > 100
