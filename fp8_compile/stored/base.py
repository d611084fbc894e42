"""`StoredTensor`: what the tensor subclasses for FP8 weights and packed tables have in common."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fp8_compile.compat import aot, dynamo
from fp8_compile.compat.modules import (
    NO_TORCH_FUNCTION,
    return_and_correct_aliasing,
    tree_map_only,
    untraced,
    written_arguments,
)

aten = torch.ops.aten

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

Geometry = tuple[Any, Any, Any]


def geometry(x: Tensor, transposed: bool = False) -> Geometry:
    """A tensor's sizes, strides and offset, or those that it has with its matrices transposed."""
    size, stride = tuple(x.shape), x.stride()
    if transposed:
        size, stride = (each[:-2] + each[-2:][::-1] for each in (size, stride))
    return size, stride, x.storage_offset()


def also_makes_parameters(new: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates `__new__`, so that `kind(tensor, requires_grad=...)` acts as `nn.Parameter` does.

    That is how Accelerate rebuilds a parameter that it has moved.
    """

    @functools.wraps(new)
    def either(cls: type, *fields: Any, requires_grad: bool | None = None) -> Any:
        return (
            new(cls, *fields) if requires_grad is None else nn.Parameter(fields[0], requires_grad)
        )

    return either


# Its sizes are static like a parameter's, since torch cannot trace a view at a dynamic offset.
@dynamo.with_static_sizes
class StoredTensor(Tensor):
    """A view of a matrix that is held in fewer bits, and acts as a read-only float tensor.

    Its own sizes, strides and offset say which view, so a transpose or a slice costs nothing and a
    write to one is refused too. An op that a subclass does not take gets the dequantized values.

    A subclass is built from its `_FIELDS`, a dtype and a geometry. It writes out `__new__`,
    `__tensor_flatten__` and `__tensor_unflatten__` itself: a compiled call flattens each weight
    twice, which a step of decoding feels.
    """

    # The names of the constructor's fields. The first is a tensor with the matrix's rows.
    _FIELDS: ClassVar[tuple[str, ...]]
    # For errors: what it is, and what to do instead of writing to it.
    _WHAT: ClassVar[str]
    _INSTEAD: ClassVar[str]

    columns: int
    _context: Any

    __torch_function__ = NO_TORCH_FUNCTION

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def dequantize(self) -> Tensor:
        """Its values, as a plain tensor."""
        raise NotImplementedError

    def _operand(self) -> Tensor:
        """Its values for an op that only reads them, so they may be a view of a part."""
        return self.dequantize()

    def _copy(self, device: Any, dtype: Any) -> Self:
        """The same view of a copy of its data."""
        raise NotImplementedError

    def _overwrite(self, source: Tensor) -> None:
        """Take other values: a float tensor's of the same shape, or those of one of its class."""
        raise NotImplementedError

    def _pickled(self) -> tuple[Any, dict[str, Any]]:
        """The function that reads it back, and the state for that, apart from the view."""
        raise NotImplementedError

    @classmethod
    def _dispatch(cls, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of an op that needs no dequantized copy, or None for any other."""
        raise NotImplementedError

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        # Tensor's own setter would keep the old bytes, and say nothing.
        if not isinstance(values, type(self)):
            raise self._read_only("Assigning a float tensor to its .data")
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        vars(self).update(zip(self._FIELDS, values._fields(), strict=True))
        self._context = values._context

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def share_memory_(self) -> Self:
        for part in self._parts():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._parts()[0].is_shared()

    def data_ptr(self) -> int:
        # Accelerate tells tied weights apart by this, and a wrapper's own is always zero.
        return self._parts()[0].data_ptr()

    def pin_memory(self, *args: Any) -> Self:  # type: ignore[override]
        return self._with_parts(lambda part: part.pin_memory(*args))

    def is_pinned(self, *args: Any) -> bool:  # type: ignore[override]
        return all(part.is_pinned(*args) for part in self._parts())

    def record_stream(self, stream: Any) -> None:
        for part in self._parts():
            part.record_stream(stream)

    def storage(self) -> Any:
        # Safetensors calls this first, so its users see this error.
        raise RuntimeError(
            f"A {self._WHAT} has no float storage. Save the model with save_pretrained or "
            "fp8_compile.save_checkpoint, or take the values with weight.dequantize()."
        )

    @property
    def stored_bytes(self) -> int:
        """The memory that its data and scales take. `nbytes` is that of its float values."""
        return sum(part.nbytes for part in self._parts())

    def _fields(self) -> list[Any]:
        return [getattr(self, name) for name in self._FIELDS]

    def _parts(self) -> list[Tensor]:
        return [x for x in self._fields() if isinstance(x, Tensor)]

    def _with_parts(self, change: Callable[[Tensor], Tensor]) -> Self:
        fields = (change(x) if isinstance(x, Tensor) else x for x in self._fields())
        return type(self)(*fields, self.dtype, geometry(self))

    def _rows(self) -> int:
        """The number of rows in the whole matrix, whichever part this view covers."""
        return getattr(self, self._FIELDS[0]).size(0)

    def _is_whole(self) -> bool:
        return geometry(self) == ((self._rows(), self.columns), (self.columns, 1), 0)

    def _has_values(self, values: Tensor) -> bool:
        return torch.equal(values.to(self.device), self._operand())

    @classmethod
    def _read_only(cls, what: str) -> RuntimeError:
        return RuntimeError(
            f"{what} cannot change a {cls._WHAT}: rounding would lose a small change. "
            f"{cls._INSTEAD}, or call fp8_compile.dequantize_(model) first."
        )

    def _stored_differently(self, source: Tensor) -> RuntimeError:
        return RuntimeError(
            f"Cannot copy {source!r} into {self!r}, which is stored differently. "
            "load_state_dict(..., assign=True) replaces it instead."
        )

    def _stable_hash_for_caching(self) -> str:
        parts = [(x.shape, x.dtype, x.device) for x in self._parts()]
        return repr((parts, self._context, geometry(self), self.requires_grad))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:  # type: ignore[override]
        copy = self._copy(None, None)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        unpickle, state = self._pickled()
        size, stride, offset = geometry(self)
        state |= {"dtype": self.dtype, "size": size, "stride": stride, "offset": offset}
        return unpickle, (state | {"is_parameter": isinstance(self, nn.Parameter)},)

    @classmethod
    def _check_version(cls, state: dict[str, Any], newest: int) -> None:
        if state["version"] > newest:
            raise ValueError(
                f"This {cls._WHAT} was saved by a newer fp8_compile. Upgrade to read it."
            )

    @classmethod
    def _unpickled(cls, state: dict[str, Any], *fields: Any) -> Tensor:
        tensor = cls(*fields, state["dtype"], (state["size"], state["stride"], state["offset"]))
        return nn.Parameter(tensor, requires_grad=False) if state["is_parameter"] else tensor

    @classmethod
    @dynamo.never_compile_within
    def __torch_dispatch__(
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Under inference_mode, ops such as `to` and `embedding_bag` come here whole.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        first = args[0] if args else None
        if isinstance(first, cls):
            if op is aten.copy_.default:
                return _copy_into(first, args[1])
            if op is aten.view.dtype:
                raise RuntimeError(
                    f"A {cls._WHAT} has no float storage to view as another dtype. Its bytes are "
                    f"weight.{cls._FIELDS[0]}, and its values weight.dequantize()."
                )
            if op.is_view:
                return _lazy_view(op, args, kwargs)
            if op in (aot.TO_COPY, aten.clone.default) and _stays_stored(first, kwargs):
                device = kwargs.get("device")
                if kwargs.get("non_blocking") and first.is_cpu:
                    # Offloading with streams relies on this to fetch weights while others run.
                    first = first._with_parts(lambda part: part.to(device, non_blocking=True))
                return first._copy(device, kwargs.get("dtype"))
            if op is aten.embedding.default and args[1].is_nested:
                # A nested tensor calls again with its values.
                return NotImplemented
        if (result := cls._dispatch(op, args, kwargs)) is not None:
            return result
        for written in written_arguments(op, args, kwargs):
            if isinstance(written, StoredTensor):
                raise written._read_only(f"The in-place op {op.overloadpacket}")
        args, kwargs = tree_map_only(StoredTensor, lambda x: x._operand(), (args, kwargs))
        return op(*args, **kwargs)


def bytes_of(tensor: Tensor) -> int:
    """The memory that any tensor takes, whether it is quantized or not."""
    return tensor.stored_bytes if isinstance(tensor, StoredTensor) else tensor.nbytes


def _lazy_view(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A view op, whose results are the same data with another geometry."""
    stored = args[0]

    def wrap(view: Tensor) -> Tensor:
        return type(stored)(*stored._fields(), stored.dtype, geometry(view))

    with untraced(), torch.inference_mode(stored.is_inference()):
        values = torch.empty(stored._rows() * stored.columns, device="meta")
        views = op(values.as_strided(*geometry(stored)), *args[1:], **kwargs)
        views = tree_map_only(Tensor, wrap, views)
    return return_and_correct_aliasing(op, args, kwargs, views)


def _stays_stored(stored: StoredTensor, kwargs: dict[str, Any]) -> bool:
    """Whether a copy with these arguments can stay quantized."""
    same_layout = kwargs.get("memory_format") in (None, torch.preserve_format)
    return (
        stored._is_whole()
        and (same_layout or stored.is_contiguous())
        and (kwargs.get("dtype") or stored.dtype) in FLOATS
    )


def _copy_into(stored: StoredTensor, source: Tensor) -> Tensor:
    """`copy_`, as `load_state_dict` calls it."""
    if not stored._is_whole():
        raise stored._read_only("Copying into a part")
    if source.is_floating_point() and source.itemsize == 1:
        return _copy_bytes(stored, source)
    if not isinstance(source, type(stored)):
        source = source.dequantize() if isinstance(source, StoredTensor) else source
        source = source.expand(stored.shape)
        is_real = type(stored._parts()[0]) is Tensor and not (stored.is_meta or source.is_meta)
        # DDP broadcasts every weight's own values. Quantizing those again might change them.
        if is_real and stored._has_values(source):
            return stored
    stored._overwrite(source)
    return stored


def _copy_bytes(stored: StoredTensor, source: Tensor) -> Tensor:
    """`Trainer` resumes by loading a file's FP8 data without the scales. Only ours is right."""
    own = stored._parts()[0][:, : stored.columns]
    if own.dtype != source.dtype or not torch.equal(
        own.view(torch.uint8), source.to(own.device).view(torch.uint8)
    ):
        raise RuntimeError(
            f"Cannot copy FP8 data into a {stored._WHAT} without its scales. Read the checkpoint "
            "with fp8_compile.load_checkpoint or fp8_compile.from_pretrained."
        )
    return stored
