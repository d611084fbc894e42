"""`QuantizedWeight`: a weight that is stored as FP8 data and scales, and acts as a float tensor."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile import _torch, devices, ops, reference
from fp8_compile.recipes import parse_recipe
from fp8_compile.schemes import Scheme
from fp8_compile.wrappers import Geometry, geometry, lazy_view, stays_quantized

aten = torch.ops.aten

_PICKLE_VERSION = 1


class QuantizedWeight(Tensor):
    """A view of an `[out_features, columns]` matrix with value = `qdata` * `scale`.

    Its own sizes, strides and offset say which view, so a transpose or a slice costs nothing and
    autograd keeps no float copy. Any other op gets the dequantized values. In a compiled graph that
    is a `dequantize_weight` node, which the passes look through.

    `qdata` is contiguous, with rows zero-padded to a multiple of 16. `scale` is float32, of shape
    `[out_features, 1]`, `[1]` or one per block. `input_scale`, float32 `[1]`, is a static scale for
    the linear's inputs.
    """

    qdata: Tensor
    scale: Tensor
    input_scale: Tensor | None
    scheme: Scheme
    columns: int
    _context: tuple[Scheme, int, torch.dtype, int]

    __torch_function__ = _torch.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(
        cls,
        qdata: Tensor,
        scale: Tensor,
        input_scale: Tensor | None,
        scheme: Scheme,
        columns: int,
        dtype: torch.dtype,
        view: tuple[Sequence[int], Sequence[int], int] | None = None,
    ) -> "QuantizedWeight":
        size, stride, offset = view or ((qdata.size(0), columns), (columns, 1), 0)
        self: Any = _torch.make_wrapper_subclass(
            cls, size, stride, offset, dtype=dtype, device=qdata.device
        )
        self.qdata, self.scale, self.input_scale = qdata, scale, input_scale
        self.scheme, self.columns = scheme.shared(), columns
        self._context = self.scheme, columns, dtype, offset
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def of(cls, matrix: Tensor, scheme: Scheme) -> "QuantizedWeight":
        """An `[out_features, in_features]` matrix, quantized."""
        operand = scheme.weight
        data, scale = reference.quantize_matrix(
            matrix.detach(),
            devices.facts(matrix.device).dtype(operand.dtype),
            operand.granularity == "rowwise",
            operand.power_of_two,
        )
        return cls(data, scale, None, scheme, matrix.size(1), matrix.dtype)

    def dequantize(self) -> Tensor:
        """Its values, as a plain tensor."""
        matrix = ops.dequantize_weight(
            self.qdata, self.scale, self.columns, self.scheme.block, self.dtype
        )
        if geometry(self) == geometry(matrix):
            return matrix
        if geometry(self) == geometry(matrix, transposed=True):
            return matrix.permute(1, 0)
        return matrix.as_strided(*geometry(self))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        # Tensor's own setter would keep the old FP8 data, and say nothing.
        if not isinstance(values, QuantizedWeight):
            raise _read_only("Assigning a float tensor to its .data")
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        vars(self).update(zip(_FIELDS, values._fields(), strict=True), _context=values._context)

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def share_memory_(self) -> "QuantizedWeight":
        for part in self.__tensor_flatten__()[0]:
            getattr(self, part).share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.qdata.is_shared()

    def storage(self) -> Any:
        # What safetensors and `save_pretrained` ask for first.
        raise RuntimeError(
            "A weight that is stored in FP8 has no float storage. Save the model with "
            "fp8_compile.save_checkpoint, or take the values with weight.dequantize()."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantizedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"device='{self.device}', scheme={self.scheme})"
        )

    def _fields(self) -> list[Any]:
        return [getattr(self, name) for name in _FIELDS]

    def _viewed(self, view: Geometry) -> Tensor:
        return QuantizedWeight(*self._fields(), self.dtype, view)

    def _is_whole(self) -> bool:
        rows = self.qdata.size(0)
        whole = ((rows, self.columns), (self.columns, 1), 0)
        return geometry(self) in (whole, (whole[0][::-1], whole[1][::-1], 0))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        # A compiled call comes here three times for each weight, which a step of decoding feels.
        if self.input_scale is None:
            return ["qdata", "scale"], self._context
        return ["qdata", "scale", "input_scale"], self._context

    @_torch.hidden_from_module_conversion
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: Any, size: Sequence[int], stride: Sequence[int]
    ) -> "QuantizedWeight":
        scheme, columns, dtype, offset = context
        tensors: Any = map(parts.get, _FIELDS[:3])
        return QuantizedWeight(*tensors, scheme, columns, dtype, (size, stride, offset))

    def _stable_hash_for_caching(self) -> str:
        parts = [x if x is None else (x.shape, x.dtype, x.device) for x in self._fields()[:3]]
        return repr((parts, self.__tensor_flatten__(), geometry(self), self.requires_grad))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:  # type: ignore[override]
        tensors = (x if x is None else x.clone() for x in self._fields()[:3])
        copy: Any = QuantizedWeight(*tensors, *self._fields()[3:], self.dtype, geometry(self))
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = dict(zip(_FIELDS, self._fields(), strict=True), scheme=asdict(self.scheme))
        # The pickle module alone cannot load a tensor of an FP8 type.
        state |= {"qdata": self.qdata.view(torch.uint8), "fp8_dtype": self.qdata.dtype}
        size, stride, offset = geometry(self)
        state |= {"dtype": self.dtype, "size": size, "stride": stride, "offset": offset}
        state |= {"is_parameter": isinstance(self, nn.Parameter), "version": _PICKLE_VERSION}
        return unpickle, (state,)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Under inference_mode, ops such as `to` and `reshape` come here whole.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        first = args[0] if args else None
        if isinstance(first, QuantizedWeight):
            if op is aten.copy_.default:
                return _overwrite(first, args[1])
            if op.is_view and op is not aten.view.dtype:
                return lazy_view(
                    op, args, kwargs, first.qdata.size(0) * first.columns, first._viewed
                )
            if op in (_torch.TO_COPY, aten.clone.default) and stays_quantized(first, kwargs):
                return _copy(first, kwargs.get("dtype"), kwargs.get("device"))
            if op is aten.embedding.default and first._is_whole() and first.is_contiguous():
                return _look_up(first, args[1])
        if any(isinstance(x, QuantizedWeight) for x in _torch.written_arguments(op, args, kwargs)):
            raise _read_only(f"The in-place op {op.overloadpacket}")
        args, kwargs = _torch.tree_map_only(QuantizedWeight, cls.dequantize, (args, kwargs))
        return op(*args, **kwargs)


_FIELDS = ("qdata", "scale", "input_scale", "scheme", "columns")


def unpickle(state: dict[str, Any]) -> Tensor:
    """Saved files name this function, so it stays here, and reads every earlier version."""
    if state["version"] > _PICKLE_VERSION:
        raise ValueError("This FP8 weight was saved by a newer fp8_compile. Upgrade to read it.")
    scheme = Scheme(**{**state["scheme"], "recipe": parse_recipe(state["scheme"]["recipe"])})
    view = state["size"], state["stride"], state["offset"]
    data = state["qdata"].view(state["fp8_dtype"])
    data, *scales = _for_device(data, state["scale"], scheme), state["input_scale"]
    weight = QuantizedWeight(*data, *scales, scheme, state["columns"], state["dtype"], view)
    return nn.Parameter(weight, requires_grad=False) if state["is_parameter"] else weight


torch.serialization.add_safe_globals([unpickle])


def _read_only(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} cannot change a weight that is stored in FP8: rounding would lose a small change. "
        "Merge adapters before quantize_, exclude a layer that is to be trained, or put a "
        "float parameter in its place, such as nn.Parameter(weight.dequantize())."
    )


def _copy(weight: QuantizedWeight, dtype: Any, device: Any) -> QuantizedWeight:
    parts: Any = (
        x if x is None else x.to(device or x.device, copy=True) for x in weight._fields()[:3]
    )
    data, scale, input_scale = parts
    return QuantizedWeight(
        *_for_device(data, scale, weight.scheme),
        input_scale,
        weight.scheme,
        weight.columns,
        dtype or weight.dtype,
        geometry(weight),
    )


def _for_device(data: Tensor, scale: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The same values, in the FP8 type of the device that `data` is on."""
    dtype = devices.facts(data.device).dtype(scheme.weight.dtype)
    if data.dtype == dtype:
        return data, scale
    if data.dtype != torch.float8_e4m3fn:
        return data.float().to(dtype), scale
    # A byte is worth half as much in fnuz, where 0x80 is NaN and not negative zero.
    return (data.float() / 2).to(dtype), scale * 2


def _overwrite(weight: QuantizedWeight, source: Tensor) -> Tensor:
    """`copy_`, as `load_state_dict` calls it."""
    is_transposed = geometry(weight)[1] != (weight.columns, 1)
    if not weight._is_whole():
        raise _read_only("Copying into a part")
    if isinstance(source, QuantizedWeight):
        has_input_scale = (source.input_scale is None) == (weight.input_scale is None)
        same = source.scheme == weight.scheme and geometry(source) == geometry(weight)
        if not (same and has_input_scale):
            raise RuntimeError(
                f"Cannot copy {source!r} into {weight!r}, which is stored differently. "
                "load_state_dict(..., assign=True) replaces the weight instead."
            )
        source = _copy(source, None, weight.device)
    elif _has_values(weight, source):
        # As when DDP sends every weight from the first rank. Quantizing again might change it.
        return weight
    elif weight.scheme.block:
        raise _read_only("Copying a float tensor")
    else:
        source = source.to(weight.device, weight.dtype).expand(weight.shape)
        source = QuantizedWeight.of(source.T if is_transposed else source, weight.scheme)
    for ours, theirs in zip(weight._fields()[:3], source._fields()[:3], strict=True):
        if theirs is not None:
            ours.copy_(theirs)
    return weight


def _has_values(weight: QuantizedWeight, values: Tensor) -> bool:
    if type(weight.qdata) is not Tensor or weight.is_meta or values.is_meta:
        return False
    return torch.equal(values.to(weight.device), weight.dequantize())


def _look_up(table: QuantizedWeight, indices: Tensor) -> Tensor:
    """Rows of a head's weight, for the embedding that it is tied to."""
    rows, block = indices.flatten(), table.scheme.block
    data = table.qdata.view(torch.uint8).index_select(0, rows).view(table.qdata.dtype)
    scale = table.scale
    if scale.dim() == 2:
        scale = scale.index_select(0, rows // block[0] if block else rows)
    found = ops.dequantize_weight(data, scale, table.columns, block and (1, block[1]), table.dtype)
    return found.view(*indices.shape, table.columns)
