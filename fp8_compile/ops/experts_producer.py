"""A matrix that a kernel for experts works out as it goes, and that is never written.

Its inputs are matrices, single rows, single columns and scalars. The rows of a matrix may be
gathered. The first input is a matrix.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8_compile.ops.fused_quantize import Step, run_steps


class Producer(NamedTuple):
    # For each input, the position among the op's `picks` of the rows to gather, or -1.
    picks: Sequence[int] = (-1,)
    # The inputs are the first values, and each step adds one.
    steps: Sequence[Step] = ()
    # The values that make up the matrix, side by side.
    parts: Sequence[int] = (0,)

    def text(self) -> str:
        return json.dumps(self)

    @classmethod
    def parse(cls, text: str) -> "Producer":
        picks, steps, parts = json.loads(text)
        return cls(picks, [Step(*step) for step in steps], parts)

    def sides(self, inputs: Sequence[Any], picks: Sequence[Any]) -> tuple[Any, Any]:
        rows = inputs[0] if self.picks[0] < 0 else picks[self.picks[0]]
        return rows.shape[0], inputs[0].shape[1] * len(self.parts)

    def matrix(self, inputs: Sequence[Tensor], picks: Sequence[Tensor]) -> Tensor:
        """The matrix in float32."""
        loaded = [x if i < 0 else x[picks[i]] for x, i in zip(inputs, self.picks, strict=True)]
        values = run_steps(loaded, self.steps)
        return torch.cat([values[part].expand_as(loaded[0]) for part in self.parts], 1)
