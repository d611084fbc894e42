"""The models whose files are in tests/checkpoints/fixtures, and how their outputs are computed.

The commit that wrote those files ran this module too, so it uses public names only.
"""

import torch
from torch import nn

import fp8_compile

TBE_TYPES = ("fp8_rowwise", "fp8", "int8", "int4", "int2", "fp16", "fp32")


class Conv1D(nn.Module):
    """A linear whose weight is `[in_features, out_features]`, as in GPT-2."""

    def __init__(self, nf, nx):
        super().__init__()
        self.nf, self.weight = nf, nn.Parameter(torch.randn(nx, nf))

    def forward(self, x):
        return x @ self.weight


class Layers(nn.Module):
    """No layer reads another's output, so a differing last bit cannot change a later rounding."""

    def __init__(self):
        super().__init__()
        # Each of these two has more than one block of 128, and its last block is ragged.
        self.wide, self.tall = nn.Linear(136, 4), nn.Linear(8, 132, bias=False)
        self.conv = Conv1D(4, 8)
        self.table, self.bag = nn.Embedding(12, 16), nn.EmbeddingBag(12, 8)
        self.lm_head = nn.Linear(16, 12, bias=False)

    def forward(self, x, ids):
        x = x.to(self.wide.bias.dtype)
        linears = self.wide(x), self.tall(x[:, :8]), self.conv(x[:, 8:16]), self.lm_head(x[:, :16])
        return torch.cat([*linears, self.table(ids).flatten(1), self.bag(ids)], 1)


def build(name):
    """The model for the file of this name, with random weights."""
    if name.startswith("tbe"):
        specs = [(kind, 12, 8, kind, "host") for kind in TBE_TYPES]
        return fp8_compile.TableBatchedEmbedding(specs, device="cpu", output_dtype=torch.float32)
    model = Layers().to(torch.bfloat16 if name.startswith("bfloat16") else torch.float32)
    if name.startswith("tied"):
        model.lm_head.weight = model.table.weight
    return model


def load(path):
    """The model in a checkpoint's folder, or in a `torch.save` file of its `state_dict`."""
    model = build(path.name)
    if path.is_dir():
        fp8_compile.load_checkpoint(model, path)
    else:
        model.load_state_dict(torch.load(path, weights_only=True), assign=True)
    return model


@torch.no_grad()
def outputs(model):
    """The eager output, and the compiled one, which also shows how inputs are quantized."""
    if isinstance(model, Layers):
        x = (torch.arange(2 * 136).view(2, 136) * 37 % 101 - 50) / 17
        args = x, torch.tensor([[0, 11], [5, 3]])
    else:
        args = torch.arange(4 * len(TBE_TYPES)) % 12, torch.arange(2 * len(TBE_TYPES) + 1) * 2
    torch.compiler.reset()
    return torch.stack([model(*args), torch.compile(model, backend="fp8")(*args)])
