"""The ops that a family has found in a graph, as selection and the report need to know them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx

from fp8_compile.config.weight_format import Scheme
from fp8_compile.model.graph_inputs import Weight

Size = int | torch.SymInt


@dataclass(frozen=True)
class Site:
    """One node of an op. `role` is "output", "grad_input" or "grad_weight".

    In a matmul, `right` says which operand, 0 or 1, is the right one of the recipe's formula: the
    weight in `output` and `grad_input`, the input in `grad_weight`. A graph may compute the
    transpose.
    """

    role: str
    node: fx.Node
    right: int = 0


@dataclass(kw_only=True)
class Candidate:
    """An op that might be rewritten. Each family extends it with what its own rewrite needs."""

    fqn: str
    # The forward node comes first.
    sites: list[Site]
    weight: fx.Node
    input_shape: Sequence[Size]
    weight_shape: Sequence[Size]
    # Where the op is inside the body of a higher-order op such as `torch.cond`, that op's node.
    enclosing: fx.Node | None = None
    # Whether it runs without gradients.
    is_served: bool = False
    # HEAD or ROUTER, where the graph shows that it is one.
    role: str | None = None
    # Why it cannot be rewritten, whatever the options.
    obstacle: str | None = None
    # What stays in high precision even if it is rewritten.
    caveat: str | None = None
    # How its weight is quantized, if that was done before the compile.
    scheme: Scheme | None = None
    # Whether the options of `quantize_` select its weight, which is of a kind that it cannot take.
    escapes_quantize: bool = False
    # A table takes a row format from the option `embedding`, and any other op takes a recipe.
    is_table: bool = False
    # The format of a table that was packed before the compile.
    packed_as: str | None = None

    @property
    def device(self) -> torch.device:
        return self.weight.meta["val"].device


@dataclass(kw_only=True)
class WeightMatmul(Candidate):
    """Matmuls by a weight: [tokens, in_features] x [out_features, in_features]."""

    tokens: Size
    in_features: Size
    out_features: Size
    # The token count that its gain is estimated for.
    estimated_tokens: Size
    # Whether its weight is quantized ahead of the call.
    is_ready: bool = False
    # Whether it could be: its weight is a view of a tensor that lasts from call to call.
    could_be_ready: bool = False


def levels_up(op: Candidate, weight: Weight) -> int | None:
    """How many trailing parts the name of a weight's module has beyond the name of its op."""
    own = op.fqn.split(".") if op.fqn else []
    owners = [x.split(".") if x else [] for x in weight.owners]
    return min((len(x) - len(own) for x in owners if x[: len(own)] == own), default=None)
