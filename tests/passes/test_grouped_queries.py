"""Served attention reads each head of keys and values where it lies, and not from copies."""

import pytest
import torch
import torch.nn.functional as F
from helpers import fp8, randn, sqnr
from torch.nn.attention import SDPBackend, sdpa_kernel

import fp8_compile
from fp8_compile.compat import aot


def repeated(x):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, 4, length, width).reshape(batch, -1, length, width)


def key_heads(report):
    nodes = (x for graph in report.graphs for x in graph.graph.nodes if aot.is_attention(x))
    return {aot.named_arguments(node)["key"].meta["val"].size(1) for node in nodes}


# How keys and values are made from what is stored, and how many heads attention then gets.
FORMS = {
    "repeated": (repeated, 2),
    "interleaved": (lambda x: x.repeat_interleave(4, 1), 2),
    "tiled": (lambda x: x.repeat(1, 4, 1, 1), 8),
    "not aligned": (lambda x: repeated(F.pad(x, (1, 0))[..., 1:]), 8),
}


@pytest.mark.parametrize("n_queries", [1, 20])
@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_a_step_that_writes_to_its_cache(sm90_device, form, n_queries):
    spread, heads = FORMS[form]

    def step(query, new, keys, values, is_seen):
        for cache in (keys, values):
            cache.index_copy_(2, torch.arange(n_queries, device=sm90_device), new)
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]):
            return F.scaled_dot_product_attention(query, spread(keys), spread(values), is_seen)

    query, new = (randn(2, n, n_queries, 64, device=sm90_device) for n in (8, 2))
    caches = [randn(2, 2, 301, 64, device=sm90_device) for _ in range(2)]
    is_seen = torch.rand(2, 1, n_queries, 301, device=sm90_device) < 0.5
    copies = [x.clone() for x in caches]
    with fp8_compile.capture() as report:
        got = fp8(step)(query, new, *caches, is_seen)
    assert key_heads(report) == {heads}
    assert sqnr(step(query, new, *copies, is_seen), got) > 40
    assert all(map(torch.equal, caches, copies))


def test_training_keeps_the_copies(sm90_device):
    def attend(query, key):
        return F.scaled_dot_product_attention(query, repeated(key), repeated(key))

    with fp8_compile.capture() as report:
        fp8(attend)(
            randn(1, 8, 16, 64, device=sm90_device), randn(1, 2, 16, 64, device=sm90_device)
        )
    assert key_heads(report) == {8}
