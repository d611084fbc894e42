"""`HeadWeight`: a vocabulary head's float weight, with the FP8 copy that decoding reads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_compile.compat.modules import hidden_from_module_conversion, make_wrapper_subclass
from fp8_compile.config import devices
from fp8_compile.config.recipes import RECIPES
from fp8_compile.config.weight_format import Scheme
from fp8_compile.ops.head.logits import centred_copy
from fp8_compile.stored.base import Geometry, StoredTensor, also_makes_parameters, geometry
from fp8_compile.stored.quantized_weight import for_device

_PICKLE_VERSION = 1
_SCHEME = Scheme(recipe=RECIPES["weight_only"])


class HeadWeight(StoredTensor):
    """A view of the contiguous matrix `exact`, `[words, columns]`, which is what every op reads.

    The other parts are its `centred_copy`. They are inputs of a compiled graph, where a pass gives
    them to `head_logits`. It is read-only, so they cannot go stale. Files do not hold them.
    """

    exact: Tensor
    qdata: Tensor
    scale: Tensor
    centre: Tensor

    PARTS = _FIELDS = ("exact", "qdata", "scale", "centre")
    _WHAT = "head that has an FP8 copy"
    _INSTEAD = "Leave quantize_head out for a head that is to be trained or edited"

    @staticmethod
    @also_makes_parameters
    def __new__(
        cls,
        exact: Tensor,
        qdata: Tensor,
        scale: Tensor,
        centre: Tensor,
        dtype: torch.dtype,
        view: Geometry,
    ) -> "HeadWeight":
        self: Any = make_wrapper_subclass(cls, *view, dtype=dtype, device=exact.device)
        self.exact, self.qdata, self.scale, self.centre = exact, qdata, scale, centre
        self.columns, self._context = exact.size(1), (dtype, view[2])
        return self

    @classmethod
    def of(cls, matrix: Tensor) -> "HeadWeight":
        # Whoever still holds the matrix could write to it.
        exact = matrix.new_empty(matrix.shape).copy_(matrix.detach())
        parts = centred_copy(exact, devices.facts(exact.device).e4m3)
        return cls(exact, *parts, exact.dtype, geometry(exact))

    @property
    def is_transposed(self) -> bool:
        return (self.size(-1), self.stride()) != (self.columns, (self.columns, 1))

    def dequantize(self) -> Tensor:
        return self._operand().clone()

    def _operand(self) -> Tensor:
        if geometry(self) == geometry(self.exact):
            return self.exact
        if geometry(self) == geometry(self.exact, transposed=True):
            return self.exact.permute(1, 0)
        return self.exact.as_strided(*geometry(self))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"HeadWeight(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def _is_whole(self) -> bool:
        return geometry(self.exact) in (geometry(self), geometry(self, transposed=True))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self.PARTS), self._context

    @hidden_from_module_conversion
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: Any, size: Sequence[int], stride: Sequence[int]
    ) -> "HeadWeight":
        tensors = parts["exact"], parts["qdata"], parts["scale"], parts["centre"]
        return HeadWeight(*tensors, context[0], (size, stride, context[1]))

    def _copy(self, device: Any, dtype: Any) -> "HeadWeight":
        device, dtype = device or self.device, dtype or self.dtype
        data, scale, centre = (x.to(device, copy=True) for x in self._fields()[1:])
        exact = self.exact.to(device, dtype, copy=True)
        return HeadWeight(exact, *for_device(data, scale, _SCHEME), centre, dtype, geometry(self))

    def _overwrite(self, source: Tensor) -> None:
        values = source.dequantize() if isinstance(source, HeadWeight) else source
        values = values.to(self.device, self.dtype).expand(self.shape)
        new = HeadWeight.of(values.mT if self.is_transposed else values)
        for ours, theirs in zip(self._parts(), new._parts(), strict=True):
            ours.copy_(theirs)

    def _pickled(self) -> tuple[Any, dict[str, Any]]:
        return unpickle, {"exact": self.exact, "version": _PICKLE_VERSION}

    @classmethod
    def _dispatch(cls, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return None


def unpickle(state: dict[str, Any]) -> Tensor:
    """Saved files name this function, so it keeps its name and reads every earlier version."""
    HeadWeight._check_version(state, _PICKLE_VERSION)
    return HeadWeight._unpickled(state, *HeadWeight.of(state["exact"])._parts())


torch.serialization.add_safe_globals([unpickle])
