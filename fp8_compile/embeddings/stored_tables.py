"""`PackedTable`: an embedding table that is stored as packed rows, and acts as a float tensor."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.compat import aot
from fp8_compile.compat.modules import hidden_from_module_conversion, make_wrapper_subclass
from fp8_compile.ops.embedding import lookup as lookup_ops
from fp8_compile.ops.embedding.packing import OUTPUT_DTYPES, pack_rows, unpack_rows
from fp8_compile.ops.embedding.row_reference import chunks
from fp8_compile.stored.base import StoredTensor, also_makes_parameters, geometry

aten = torch.ops.aten

_INDEX_DTYPES = (torch.int32, torch.int64)
_PICKLE_VERSION = 1


class PackedTable(StoredTensor):
    """A `[rows, columns]` table, or a view of one, whose values are the fused rows in `packed`.

    A look-up or a bag becomes an `fp8` op, which decodes only the rows that it reads.
    """

    packed: Tensor
    format: str

    _FIELDS = ("packed", "format", "columns")
    _WHAT = "packed table"
    _INSTEAD = "Edit, renormalize or train it before quantize_"

    @staticmethod
    @also_makes_parameters
    def __new__(
        cls,
        packed: Tensor,
        format: str,
        columns: int,
        dtype: torch.dtype,
        view: tuple[Sequence[int], Sequence[int], int] | None = None,
    ) -> "PackedTable":
        size, stride, offset = view or ((packed.size(0), columns), (columns, 1), 0)
        self: Any = make_wrapper_subclass(
            cls, size, stride, offset, dtype=dtype, device=packed.device
        )
        self.packed, self.format, self.columns = packed, format, columns
        self._context = format, columns, dtype, offset
        return self

    @classmethod
    def of(cls, table: Tensor, format: str) -> "PackedTable":
        """A float `[rows, dim]` table, packed."""
        return cls(pack_rows(table, format), format, table.size(1), table.dtype)

    def dequantize(self) -> Tensor:
        if self._is_whole():
            return self._decode(self.packed)
        size, stride, offset = geometry(self)
        # Decode only the rows that the view covers, since the table may be huge.
        reach = sum((count - 1) * step for count, step in zip(size, stride, strict=True))
        if not (isinstance(offset + reach, int) and self.numel()):
            return self._decode(self.packed).as_strided(size, stride, offset)
        rows = self.packed[offset // self.columns : (offset + reach) // self.columns + 1]
        return self._decode(rows).as_strided(size, stride, offset % self.columns)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"PackedTable(shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"device='{self.device}', format={self.format!r})"
        )

    def _decode(self, rows: Tensor) -> Tensor:
        dtype = self.dtype if self.dtype in OUTPUT_DTYPES else torch.float32
        return unpack_rows(rows, self.format, dim=self.columns, dtype=dtype).to(self.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["packed"], self._context

    @hidden_from_module_conversion
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: Any, size: Sequence[int], stride: Sequence[int]
    ) -> "PackedTable":
        format, columns, dtype, offset = context
        return PackedTable(parts["packed"], format, columns, dtype, (size, stride, offset))

    def _copy(self, device: Any, dtype: Any) -> "PackedTable":
        packed = self.packed.to(device or self.device, copy=True)
        return PackedTable(packed, self.format, self.columns, dtype or self.dtype, geometry(self))

    def _has_values(self, values: Tensor) -> bool:
        return all(
            torch.equal(values[rows].to(self.device), self._decode(self.packed[rows]))
            for rows in chunks(self.size(0), self.columns, self.device)
        )

    def _overwrite(self, source: Tensor) -> None:
        if not isinstance(source, PackedTable):
            self.packed.copy_(pack_rows(source.to(self.dtype), self.format))
        elif source._is_whole() and (source.format, source.shape) == (self.format, self.shape):
            self.packed.copy_(source.packed)
        else:
            raise self._stored_differently(source)

    def _pickled(self) -> tuple[Any, dict[str, Any]]:
        state = dict(zip(self._FIELDS, self._fields(), strict=True))
        return unpickle, state | {"version": _PICKLE_VERSION}

    @classmethod
    def _dispatch(cls, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is aot.PER_SAMPLE_WEIGHTS_BACKWARD and isinstance(args[1], cls):
            return _per_sample_weights_gradient(*args, **kwargs)
        table = args[0] if args else None
        if not (isinstance(table, cls) and table._is_whole()):
            return None
        if op is aten.embedding.default:
            return _look_up(table, args[1])
        if op is aten.index_select.default and args[1] in (0, -2):
            return _look_up(table, args[2].flatten()) if args[2].dim() < 2 else None
        if op is aten.index.Tensor and len(args[1]) == 1 and args[1][0].dtype in _INDEX_DTYPES:
            indices = args[1][0].to(table.device, torch.int64)
            return _look_up(table, torch.where(indices < 0, indices + table.size(0), indices))
        # A table's own gradient needs the results that only torch's kernel gives.
        is_trained = table.requires_grad and torch.is_grad_enabled()
        return _pool(*args, **kwargs) if op in aot.EMBEDDING_BAGS and not is_trained else None


def unpickle(state: dict[str, Any]) -> Tensor:
    """Load a pickled table of any version. Saved files name this function, so it must not move."""
    PackedTable._check_version(state, _PICKLE_VERSION)
    return PackedTable._unpickled(state, state["packed"], state["format"], state["columns"])


torch.serialization.add_safe_globals([unpickle])


def _check_indices(caller: str, table: PackedTable, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in _INDEX_DTYPES:
            raise RuntimeError(f"{caller}: expected {name} to be long or int, got {tensor.dtype}.")
        _check_device(caller, table, name, tensor)


def _check_device(caller: str, table: PackedTable, name: str, tensor: Tensor) -> None:
    if tensor.device != table.device:
        raise RuntimeError(
            f"{caller}: expected all tensors to be on the same device, but the table is on "
            f"{table.device} and {name} on {tensor.device}."
        )


def _look_up(table: PackedTable, indices: Tensor) -> Tensor:
    _check_indices("embedding", table, indices=indices)
    return lookup_ops.embedding(table.packed, indices, table.format, table.columns, table.dtype)


def _pool(
    table: PackedTable,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    """Implements `_embedding_bag`. The last three results, for the table's gradient, are empty."""
    # Torch casts these to one type. Our kernel takes any mix of int and long, which saves a launch.
    if not {indices.dtype, offsets.dtype} <= set(_INDEX_DTYPES):
        common = torch.promote_types(indices.dtype, offsets.dtype)
        indices, offsets = indices.to(common), offsets.to(common)
    bag = lookup_ops.Bag(
        table=table.packed,
        indices=indices,
        offsets=offsets,
        weights=per_sample_weights,
        format=table.format,
        dim=table.columns,
        mode=mode,
        padding_index=padding_idx,
        include_last_offset=include_last_offset,
    )
    _check_bag(table, bag)
    (output,) = lookup_ops.embedding_bags(*lookup_ops.as_arguments([bag]), [1], table.dtype)
    return output, *(bag.offsets.new_empty(0) for _ in range(3))


def _check_bag(table: PackedTable, bag: lookup_ops.Bag) -> None:
    """Make the checks that torch's kernel would, since that kernel does not run."""
    _check_indices("embedding_bag", table, indices=bag.indices, offsets=bag.offsets)
    fault = None
    if (bag.indices.dim(), bag.offsets.dim()) != (1, 1):
        fault = f"indices and offsets must be 1D, not {bag.indices.dim()}D and {bag.offsets.dim()}D"
    elif bag.mode not in range(len(lookup_ops.MODES)):
        fault = f"mode must be 0 (sum), 1 (mean) or 2 (max), not {bag.mode}"
    elif bag.include_last_offset and bag.offsets.size(0) < 1:
        fault = "with include_last_offset, the number of offsets should be at least 1"
    elif bag.weights is not None:
        _check_device("embedding_bag", table, "per_sample_weights", bag.weights)
        if lookup_ops.MODES[bag.mode] != "sum":
            fault = "per_sample_weights only supported with mode='sum'"
        elif bag.weights.dtype != table.dtype:
            fault = (
                f"expected per_sample_weights to have the same type as the table, {table.dtype}, "
                f"got {bag.weights.dtype}"
            )
        elif bag.weights.shape != bag.indices.shape:
            fault = (
                f"expected per_sample_weights to have the shape of indices, "
                f"{list(bag.indices.shape)}, got {list(bag.weights.shape)}"
            )
    if fault:
        raise RuntimeError(f"embedding_bag: {fault}.")


def _per_sample_weights_gradient(
    grad_output: Tensor,
    table: PackedTable,
    indices: Tensor,
    offsets: Tensor,
    offset2bag: Tensor,
    mode: int,
    padding_idx: int = -1,
) -> Tensor:
    """For each index, the dot product of its row and the gradient of its bag."""
    exact = torch.promote_types(table.dtype, torch.float32)
    rows = F.embedding(indices, table).to(exact)
    positions = torch.arange(indices.size(0), dtype=offsets.dtype, device=offsets.device)
    # Bags count from one here, and zero is for an index in none of them.
    bags = torch.searchsorted(offsets[: grad_output.size(0)].contiguous(), positions, right=True)
    gradients = F.pad(grad_output, (0, 0, 1, 0)).index_select(0, bags).to(exact)
    return (rows * gradients).sum(1).masked_fill(indices == padding_idx, 0).to(grad_output.dtype)
