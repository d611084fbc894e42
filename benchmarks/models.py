"""The work that the benchmarks time: Llama's transformer block in plain torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SEQUENCE_LENGTH = 2048


class Size(NamedTuple):
    width: int
    hidden: int
    heads: int
    kv_heads: int
    tokens: int


SIZES = {
    "llama3-8b": Size(width=4096, hidden=14336, heads=32, kv_heads=8, tokens=8192),
    "llama3.2-1b": Size(width=2048, hidden=8192, heads=32, kv_heads=8, tokens=16384),
}


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.head_width = size.width // size.heads
        kv_width = size.kv_heads * self.head_width
        self.attention_norm = nn.RMSNorm(size.width)
        self.mlp_norm = nn.RMSNorm(size.width)
        self.q = nn.Linear(size.width, size.width, bias=False)
        self.k = nn.Linear(size.width, kv_width, bias=False)
        self.v = nn.Linear(size.width, kv_width, bias=False)
        self.o = nn.Linear(size.width, size.width, bias=False)
        self.gate = nn.Linear(size.width, size.hidden, bias=False)
        self.up = nn.Linear(size.width, size.hidden, bias=False)
        self.down = nn.Linear(size.hidden, size.width, bias=False)

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_width)).transpose(1, 2)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = self.heads(self.q(normed)), self.heads(self.k(normed)), self.heads(self.v(normed))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def blocks(size: Size, count: int = 2) -> nn.Module:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return nn.Sequential(*(Block(size) for _ in range(count))).bfloat16()
