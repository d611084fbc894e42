"""`QuantizedWeight`: a weight that is stored as FP8 data and scales, and acts as a float tensor."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.compat import dynamo
from fp8_compile.compat.modules import hidden_from_module_conversion, make_wrapper_subclass
from fp8_compile.compat.plain_linears import PlainLinears
from fp8_compile.config import devices
from fp8_compile.config.recipes import parse_recipe
from fp8_compile.config.weight_format import Scheme
from fp8_compile.ops import linear as linear_ops
from fp8_compile.ops import linear_reference as reference
from fp8_compile.ops.stacked import place_of
from fp8_compile.stored import eager_linear
from fp8_compile.stored.base import StoredTensor, also_makes_parameters, geometry

aten = torch.ops.aten

_PICKLE_VERSION = 1


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return eager_linear.run(x, weight, bias, True) if type(weight) is QuantizedWeight else None


class QuantizedWeight(StoredTensor):
    """A view of an `[out_features, columns]` matrix with value = `qdata` * `scale`.

    Its views are lazy, so autograd saves the FP8 data and no float copy. In a compiled graph its
    values are a `dequantize_weight` node, which the passes look through.

    `qdata` is contiguous, with rows zero-padded to a multiple of 16. `scale` is
    `[out_features, 1]`, `[1]` or one per block, in the type of `scheme.format`. `input_scale`,
    float32 `[1]`, is a static scale for the linear's inputs.

    The weights of experts are a view `[experts, out_features, columns]`, or its transpose, of all
    their rows. Their `scale` is `[rows, blocks along a row]` and is column-major, as their kernels
    read it.
    """

    qdata: Tensor
    scale: Tensor
    input_scale: Tensor | None
    scheme: Scheme

    _FIELDS = ("qdata", "scale", "input_scale", "scheme", "columns")
    _WHAT = "weight that is stored in FP8"
    _INSTEAD = "Exclude a layer that is to be trained or edited"

    # The host's time limits eager decoding, and each op that Python dispatches adds to it.
    __torch_function__ = PlainLinears(_linear)

    @staticmethod
    @also_makes_parameters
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
        self: Any = make_wrapper_subclass(
            cls, size, stride, offset, dtype=dtype, device=qdata.device
        )
        self.qdata, self.scale, self.input_scale = qdata, scale, input_scale
        self.scheme, self.columns = scheme.shared(), columns
        self._context = self.scheme, columns, dtype, offset
        return self

    @classmethod
    def of(cls, matrix: Tensor, scheme: Scheme) -> "QuantizedWeight":
        """An `[out_features, in_features]` matrix, quantized, or a stack of them for experts."""
        if scheme.matrix_rows:
            return _quantize_stack(matrix, scheme)
        operand = scheme.weight
        data, scale = reference.quantize_matrix(
            matrix.detach(),
            devices.facts(matrix.device).dtype(operand.dtype),
            operand.granularity == "rowwise",
            operand.power_of_two,
            scheme.format,
        )
        return cls(data, scale, None, scheme, matrix.size(1), matrix.dtype)

    @property
    def is_transposed(self) -> bool:
        """Whether this view has the rows of `qdata` as its columns."""
        return (self.size(-1), self.stride()[-2:]) != (self.columns, (self.columns, 1))

    def row_scales(self) -> Tensor:
        """`scale` as `[rows, blocks along a row]`, where a shared scale is repeated in each row."""
        if self.scale.dim() == 1:
            return self.scale.expand(self._rows(), 1)
        return self.scale.repeat_interleave(self.scheme.format.block_rows, 0)[: self._rows()]

    def dequantize(self) -> Tensor:
        if _is_eager_stack(self) and self.numel() and not self._is_whole():
            return _dequantize_part(self)
        matrix = linear_ops.dequantize_weight(
            self.qdata, self.scale, self.columns, self.scheme.format.text, self.dtype
        )
        if geometry(self) == geometry(matrix):
            return matrix
        if geometry(self) == geometry(matrix, transposed=True):
            return matrix.permute(1, 0)
        return matrix.as_strided(*geometry(self))

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantizedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"device='{self.device}', scheme={self.scheme})"
        )

    def _is_whole(self) -> bool:
        if self.scheme.matrix_rows and self.dim() == 3 and self.numel():
            count, height = self.size(0), self._rows() // self.size(0)
            stack = (count, height, self.columns), (height * self.columns, self.columns, 1), 0
            return count * height == self._rows() and stack in (
                geometry(self),
                geometry(self, transposed=True),
            )
        whole = (self._rows(), self.columns), (self.columns, 1), 0
        return whole in (geometry(self), geometry(self, transposed=True))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        if self.input_scale is None:
            return ["qdata", "scale"], self._context
        return ["qdata", "scale", "input_scale"], self._context

    @hidden_from_module_conversion
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: Any, size: Sequence[int], stride: Sequence[int]
    ) -> "QuantizedWeight":
        scheme, columns, dtype, offset = context
        tensors = parts["qdata"], parts["scale"], parts.get("input_scale")
        return QuantizedWeight(*tensors, scheme, columns, dtype, (size, stride, offset))

    def _copy(self, device: Any, dtype: Any) -> "QuantizedWeight":
        parts: Any = (
            x if x is None else x.to(device or x.device, copy=True) for x in self._fields()[:3]
        )
        data, scale, input_scale = parts
        data, scale = for_device(data, scale, self.scheme)
        fields = data, scale, input_scale, self.scheme, self.columns
        return QuantizedWeight(*fields, dtype or self.dtype, geometry(self))

    def _overwrite(self, source: Tensor) -> None:
        if isinstance(source, QuantizedWeight):
            has_input_scale = (source.input_scale is None) == (self.input_scale is None)
            same = source.scheme == self.scheme and geometry(source) == geometry(self)
            if not (same and has_input_scale):
                raise self._stored_differently(source)
            new = source._copy(self.device, None)
        elif not self.scheme.has_recipes_block:
            raise self._read_only("Copying a float tensor")
        else:
            source = source.to(self.device, self.dtype)
            new = QuantizedWeight.of(source.mT if self.is_transposed else source, self.scheme)
        # Float values bring no input scale, so ours stays.
        for ours, theirs in zip(self._parts(), new._parts(), strict=False):
            ours.copy_(theirs)

    def _pickled(self) -> tuple[Any, dict[str, Any]]:
        state = dict(zip(self._FIELDS, self._fields(), strict=True), scheme=asdict(self.scheme))
        # The pickle module alone cannot load a tensor of an FP8 type.
        state |= {"qdata": self.qdata.view(torch.uint8), "fp8_dtype": self.qdata.dtype}
        return unpickle, state | {"version": _PICKLE_VERSION}

    @classmethod
    @dynamo.never_compile_within
    def __torch_dispatch__(
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Other spellings of a linear, and those that autograd or autocast has seen, come here.
        shortcut = _OF_LINEARS.get(id(op))
        result = shortcut(*args) if shortcut and not kwargs else None
        return super().__torch_dispatch__(op, types, args, kwargs) if result is None else result

    @classmethod
    def _dispatch(cls, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        table = args[0] if op is aten.embedding.default else None
        if isinstance(table, cls) and table._is_whole() and table.stride() == (table.columns, 1):
            return _look_up(table, args[1])
        stack = args[0] if op is aten.index.Tensor and len(args[1]) == 1 else None
        is_stack = isinstance(stack, cls) and stack.dim() == 3 and stack._is_whole()
        if is_stack and _is_eager_stack(args[0]) and args[1][0].dtype in (torch.int32, torch.int64):
            return _pick(args[0], args[1][0])
        return None


def _transposed(weight: Any) -> Any:
    """`weight.t()` for a matrix that is not being traced, and None for anything else."""
    if type(weight) is not QuantizedWeight or type(weight.qdata) is not Tensor or weight.dim() != 2:
        return None
    if weight.is_inference() != torch.is_inference_mode_enabled():
        with torch.inference_mode(weight.is_inference()):
            return _transposed(weight)
    (rows, columns), (down, across) = weight.shape, weight.stride()
    place = (columns, rows), (across, down), weight.storage_offset()
    view: Any = make_wrapper_subclass(
        QuantizedWeight, *place, dtype=weight.dtype, device=weight.device
    )
    view.qdata, view.scale, view.input_scale = weight.qdata, weight.scale, weight.input_scale
    view.scheme, view.columns, view._context = weight.scheme, weight.columns, weight._context
    return view


def _mm(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return eager_linear.run(x, weight, bias, False) if type(weight) is QuantizedWeight else None


# By `id`, since an op's hash is computed in Python.
_OF_LINEARS: dict[int, Callable[..., Tensor | None]] = {
    id(aten.t.default): _transposed,
    id(aten.mm.default): _mm,
    id(aten.addmm.default): lambda bias, x, weight: _mm(x, weight, bias),
    id(aten.linear.default): _linear,
}


def stack_of(
    qdata: Tensor, row_scales: Tensor, scheme: Scheme, shape: Sequence[int], dtype: torch.dtype
) -> QuantizedWeight:
    """The weights of experts, `[experts, out_features, in_features]`, from all of their rows."""
    scale = row_scales.new_empty_strided(row_scales.shape, (1, len(row_scales))).copy_(row_scales)
    view = shape, (shape[1] * shape[2], shape[2], 1), 0
    return QuantizedWeight(qdata, scale, None, scheme, shape[2], dtype, view)


def _quantize_stack(stack: Tensor, scheme: Scheme) -> QuantizedWeight:
    (count, height, columns), one = stack.shape, scheme.of_one_matrix
    dtype = devices.facts(stack.device).dtype(one.weight.dtype)
    qdata = stack.new_empty(count * height, reference.padded(columns), dtype=dtype)
    matrices = (x for expert in stack.detach() for x in expert.split(scheme.matrix_rows))
    scales = []
    for rows, matrix in zip(qdata.split(scheme.matrix_rows), matrices, strict=True):
        quantized = QuantizedWeight.of(matrix, one)
        rows.copy_(quantized.qdata)
        scales.append(quantized.row_scales())
    return stack_of(qdata, torch.cat(scales), scheme, stack.shape, stack.dtype)


def _is_eager_stack(weight: QuantizedWeight) -> bool:
    """Whether it belongs to experts and is not being traced. The passes expect whole weights."""
    return bool(weight.scheme.matrix_rows) and type(weight.qdata) is Tensor


def _dequantize_part(view: QuantizedWeight) -> Tensor:
    """Dequantize only the rows that a view covers, so that a loop over experts is not quadratic."""
    size, stride, offset = geometry(view)
    reach = sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    rows = slice(offset // view.columns, (offset + reach) // view.columns + 1)
    matrix = linear_ops.dequantize_weight(
        view.qdata[rows], view.scale[rows], view.columns, view.scheme.format.text, view.dtype
    )
    return matrix.as_strided(size, stride, offset % view.columns)


def _pick(stack: QuantizedWeight, picks: Tensor) -> Tensor:
    """`stack[picks]`, which dequantizes only the experts that are picked."""
    data, scale = (
        x.unflatten(0, (stack.size(0), -1))[picks]
        for x in (stack.qdata.view(torch.uint8), stack.scale)
    )
    rows = data.flatten(0, -2).view(stack.qdata.dtype), scale.flatten(0, -2)
    values = linear_ops.dequantize_weight(
        *rows, stack.columns, stack.scheme.format.text, stack.dtype
    ).view(*data.shape[:-1], stack.columns)
    return values.mT if stack.is_transposed else values


def unpickle(state: dict[str, Any]) -> Tensor:
    """Saved files name this function, so it keeps its name and reads every earlier version."""
    QuantizedWeight._check_version(state, _PICKLE_VERSION)
    scheme = Scheme(**{**state["scheme"], "recipe": parse_recipe(state["scheme"]["recipe"])})
    data, scale = for_device(state["qdata"].view(state["fp8_dtype"]), state["scale"], scheme)
    fields = data, scale, state["input_scale"], scheme, state["columns"]
    return QuantizedWeight._unpickled(state, *fields)


unpickle.__module__ = "fp8_compile.stored"
torch.serialization.add_safe_globals([unpickle])


def _for_another_process(weight: QuantizedWeight) -> Any:
    """CUDA shares only whole allocations, so bytes that lie with others' go as a view of those."""
    function, (state,) = weight.__reduce_ex__(2)
    if weight.is_cuda and (place := place_of(weight.qdata)):
        state["qdata"] = place.whole[place.start : place.stop].view(torch.uint8)
    return function, (state,)


ForkingPickler.register(QuantizedWeight, _for_another_process)


def for_device(data: Tensor, scale: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The same values, in the FP8 type of the device that `data` is on."""
    dtype = devices.facts(data.device).dtype(scheme.weight.dtype)
    if data.dtype == dtype:
        return data, scale
    if data.dtype != torch.float8_e4m3fn:
        return data.float().to(dtype), scale
    # A byte is worth half as much in fnuz, where 0x80 is NaN and not negative zero.
    return (data.float() / 2).to(dtype), scale + 1 if scheme.format.scale == "e8m0" else scale * 2


def _look_up(table: QuantizedWeight, indices: Tensor) -> Tensor:
    """Rows of a head's weight, for the embedding that it is tied to."""
    format, scale = table.scheme.format, table.scale
    if indices.dtype == torch.int32:
        # Inductor multiplies a row number in its own type, and a table may exceed 2^31 bytes.
        indices = indices.long()
    data = F.embedding(indices, table.qdata.view(torch.uint8)).view(table.qdata.dtype)
    if scale.dim() == 2:
        scale = scale.index_select(
            0, (indices // format.block_rows if format.block else indices).flatten()
        )
    found = linear_ops.dequantize_weight(
        data.view(-1, data.size(-1)),
        scale,
        table.columns,
        format.by_single_rows().text,
        table.dtype,
    )
    return found.view(*indices.shape, table.columns)
