"""What the cases of every family share: an outcome to verify, and inputs to compute it from."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8_compile.compat.modules import tree_leaves
from fp8_compile.config import devices
from fp8_compile.config.weight_format import PLAIN_FP8, Format
from fp8_compile.ops import linear_reference as reference

BF16, F32 = torch.bfloat16, torch.float32
ROWS, BLOCKS, RUNS = PLAIN_FP8, Format(block=(128, 128)), Format(block=(1, 128))
MX = Format(block=(1, 32), scale="e8m0")
# The tolerance for a matmul, whose sums differ in their order and lose low bits in tensor cores.
SUMS = 2**-6


class Outcome(NamedTuple):
    got: Any
    expected: Callable[[], Any]
    # The allowed error, as a fraction of the largest expected value.
    tolerance: float = 0

    def verify(self) -> None:
        pairs = zip(tree_leaves(self.got), tree_leaves(self.expected()), strict=True)
        for index, (got, expected) in enumerate(pairs):
            assert got.dtype == expected.dtype, f"Result {index} is {got.dtype}."
            got, expected = got.cpu().double(), expected.cpu().double()
            torch.testing.assert_close(
                got,
                expected,
                rtol=0,
                atol=self.tolerance and self.tolerance * expected.abs().max().item(),
                equal_nan=True,
                msg=lambda text, index=index: f"Result {index}: {text}",  # type: ignore[misc]
            )


Case = Callable[[torch.device], Iterator[Outcome]]


def compiled(function: Callable[..., Any], *args: Any, tolerance: float = 0) -> Outcome:
    torch.compiler.reset()
    options: dict[str, Any] = {"recipe": None}
    got = torch.compile(function, backend="fp8", dynamic=False, options=options)(*args)
    return Outcome(got, partial(function, *args), tolerance)


def random_matrix(
    rows: int, columns: int, device: torch.device, dtype: torch.dtype = BF16
) -> Tensor:
    """A matrix whose rows differ in magnitude, so that a misplaced scale shows."""
    return (torch.randn(rows, columns) * 4 ** torch.rand(rows, 1)).to(device, dtype)


def quantized(
    x: Tensor, format: Format, name: str = "e4m3", rowwise: bool = True
) -> tuple[Tensor, Tensor]:
    dtype = devices.facts(x.device).dtype(name)
    return reference.quantize_matrix(x, dtype, rowwise, False, format)
