"""`head_softmax` as a loop over chunks of tokens, which runs when all sizes are known.

A chunk's logits are written once and read twice, for their sums and for their FP8 copies. They are
transposed, so that the vendor's matmul adds each token's offset as a bias, and a vocabulary of any
size is aligned. Its FP8 matmuls get one scale, with which their precise sums are fastest.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.compat import inductor
from fp8_compile.compat.modules import call_vendor_scaled_mm, tree_map_only
from fp8_compile.config import devices
from fp8_compile.lowerings.common.launch import kernels
from fp8_compile.lowerings.matmul.blockwise import aligned
from fp8_compile.ops.head import loss, reference
from fp8_compile.ops.library import define, shapes_of
from fp8_compile.ops.linear_reference import padded

# The tokens of one matmul for the logits, and of one for grad_input, which needs more of them to
# fill the card. Each divides the next, and `reference.GROUP`.
CHUNK, SPAN = 2048, 4096
_PARTS_TILE = devices.Tile(rows=16, columns=128, warps=4)
_COPIES_TILE = devices.Tile(rows=64, columns=128, warps=4)
# `fp8_softmax_parts` has so many programs for each processor, and at most so many for a token.
_PROGRAMS, _MOST_PARTS = 4, 128
_LOSSES_TOKENS = 16


def lower(*args: Any) -> Any:
    return inductor.fallback_handler(in_chunks, add_to_fallback_set=False)(*args)


def _run(*args: Any) -> tuple[Tensor, ...]:
    call = _Call(*tree_map_only(Tensor, aligned, args))
    with torch.cuda.device_of(call.x), torch.autocast(call.x.device.type, enabled=False):
        return call.run()


in_chunks = define("head_softmax_in_chunks", loss.SOFTMAX_SCHEMA, _run, shapes_of.head_softmax)


def _pieces(whole: slice, step: int) -> Iterator[slice]:
    return (slice(x, min(x + step, whole.stop)) for x in range(whole.start, whole.stop, step))


def _width(tokens: slice) -> int:
    return padded(tokens.stop - tokens.start)


@dataclass
class _Call:
    """The arguments of `reference.head_softmax`, and its results as they fill up."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    offset: Tensor
    target: Tensor
    dither: Tensor
    scale: float
    cap: float | None
    weight_t: Tensor | None
    rows_dtype: torch.dtype
    kept_dtype: torch.dtype | None
    input_t: Tensor | None

    def run(self) -> tuple[Tensor, ...]:
        x, everything = self.x, slice(0, len(self.x))
        self.figures = [x.new_empty(len(x), dtype=torch.float32) for _ in range(4)]
        self.one = x.new_ones(1, dtype=torch.float32)
        n_rows = 0 if self.weight_t is None else _width(everything)
        self.product = x.new_empty(n_rows, x.size(1), dtype=torch.float32)
        if self.input_t is None:
            kept = self._probabilities(everything)
        else:
            groups = list(_pieces(everything, reference.GROUP))
            dtype = reference.sum_dtype(x.dtype)
            kept = self._sum(groups[0]) if groups else torch.zeros_like(self.weight, dtype=dtype)
            for group in groups[1:]:
                kept += self._sum(group)
        product = self.product.view(0) if self.weight_t is None else self.product[: len(x)]
        return *self.figures[:3], product, x.new_empty(0) if kept is None else kept

    def _sum(self, group: slice) -> Tensor:
        """These tokens' part of grad_weight."""
        kept, dtype = self._probabilities(group), reference.sum_dtype(self.x.dtype)
        assert kept is not None and self.input_t is not None
        right = aligned(self.input_t[:, group.start : group.start + _width(group)]).T
        if kept.element_size() > 1:
            return kept.to(dtype) @ right.to(dtype)
        scale = self.one / reference.unit(kept.dtype)
        return call_vendor_scaled_mm(kept, right, scale, self.one, out_dtype=dtype)

    def _probabilities(self, group: slice) -> Tensor | None:
        """Fill in these tokens' figures and product, and return their transposed probabilities."""
        kept = rows = None
        if self.kept_dtype is not None:
            kept = self.x.new_empty(len(self.weight), _width(group), dtype=self.kept_dtype)
        if self.weight_t is not None:
            size = min(SPAN, _width(group)), self.weight_t.size(1)
            rows = self.x.new_empty(size, dtype=self.rows_dtype)
        for span in _pieces(group, SPAN):
            for chunk in _pieces(span, CHUNK):
                self._softmax(
                    chunk,
                    None if rows is None else rows[chunk.start - span.start :],
                    None if kept is None else kept[:, chunk.start - group.start :],
                )
            if rows is not None and self.weight_t is not None:
                call_vendor_scaled_mm(
                    *(rows[: _width(span)], self.weight_t.T),
                    *(self.one / reference.unit(rows.dtype), self.one),
                    out_dtype=torch.float32,
                    out=self.product[span.start : span.start + _width(span)],
                )
        return kept

    def _softmax(self, chunk: slice, rows: Tensor | None, kept: Tensor | None) -> None:
        x, offset, own = self.x[chunk], self.offset[chunk], kernels("head.softmax_kernels")
        n_words, n_tokens, width = len(self.weight), len(x), _width(chunk)
        if width > n_tokens:
            x, offset = F.pad(x, (0, 0, 0, width - n_tokens)), F.pad(offset, (0, width - n_tokens))
        logits = torch.addmm(offset, self.weight, x.T), self.bias, self.target[chunk]
        figures, sizes = [x[chunk] for x in self.figures], (n_words, n_tokens, width)

        tile = _PARTS_TILE
        across = -(-width // tile.columns)
        n_parts = -(-_PROGRAMS * devices.processor_count(x.device) // across)
        n_parts = min(n_parts, _MOST_PARTS)
        parts = x.new_empty(n_parts, 2, width, dtype=torch.float32)
        own.fp8_softmax_parts[across, n_parts](
            *logits, parts, *sizes, self.scale, self.cap, *tile[:2], num_warps=tile.warps
        )
        own.fp8_softmax_losses[(width // _LOSSES_TOKENS,)](
            *logits, parts, *figures, *sizes, n_parts,
            self.scale, self.cap, _MOST_PARTS, _LOSSES_TOKENS,
        )  # fmt: skip
        tile, truncates = _COPIES_TILE, devices.facts(x.device).truncates
        units = (1.0 if copy is None else reference.unit(copy.dtype) for copy in (rows, kept))
        own.fp8_softmax_copies[(-(-n_words // tile.rows) * -(-width // tile.columns),)](
            *logits, self.dither[chunk], *figures[2:], rows, kept,
            *sizes, 0 if kept is None else kept.stride(0),
            self.scale, self.cap, *units, truncates, *tile[:2], num_warps=tile.warps,
        )  # fmt: skip
