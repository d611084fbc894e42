"""`ShardedWeight`: a float weight that FSDP2 quantizes before it gathers the shards."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.compat import aot, dynamo
from fp8_compile.compat.modules import (
    NO_TORCH_FUNCTION,
    in_backward,
    local_part,
    make_wrapper_subclass,
    return_and_correct_aliasing,
    tree_map_only,
)
from fp8_compile.config import devices
from fp8_compile.config.weight_format import Scheme
from fp8_compile.ops import linear_reference as reference
from fp8_compile.stored.quantized_weight import QuantizedWeight

aten = torch.ops.aten

# Beside views, the ops by which a parameter is cut into shards, padded, converted and given memory.
# Any other result, such as an optimizer's state, is a plain tensor.
_REMAKES = (
    aten.clone,
    aten.constant_pad_nd,
    aten.empty_like,
    aten.new_zeros,
    aot.PIN_MEMORY.overloadpacket,
    aot.TO_COPY.overloadpacket,
)


class ShardedWeight(Tensor):
    """Acts as the float tensor `floats`, and has the two hooks that FSDP2 looks for on a shard.

    The ranks agree on the scales first, so the gathered weight has the bytes that it would have if
    it were quantized whole. It is a `QuantizedWeight`, whose gradient is a plain float tensor.
    """

    floats: Tensor
    scheme: Scheme
    # The whole weight's scales at the last gather.
    _scale: Tensor | None = None

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls, floats: Tensor, scheme: Scheme) -> "ShardedWeight":
        view = floats.shape, floats.stride(), floats.storage_offset()
        self: Any = make_wrapper_subclass(cls, *view, dtype=floats.dtype, device=floats.device)
        self.floats, self.scheme = floats, scheme.shared()
        return self

    def __init__(self, *_: Any) -> None:
        pass

    def fsdp_pre_all_gather(
        self, mesh: Any, size: Sequence[int], stride: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor], Any]:
        """This rank's bytes. The scales stay here, as FSDP sends only tensors of a shard's size."""
        shard, start = _placed(self.floats.to(policy.param_dtype or self.dtype), size, mesh)
        block = self.scheme.block
        blocks, inside, own = _in_blocks(shard, start, block)
        # Scales round as in training. `scheme.weight` would leave them unrounded, for inference.
        matmul: Any = self.scheme.recipe.output
        dtype = devices.facts(shard.device).dtype(matmul.right.dtype)
        # Backward gathers the weight that forward did, which spares it the all-reduce.
        if self._scale is None or not in_backward():
            amax = _amax(blocks, own, _grid(size, block), mesh)
            self._scale = reference.scale_of(amax, dtype, matmul.right.power_of_two)
        # Rows of padding may lie past the last block.
        inverse = _to_size(self._scale[own].reciprocal(), blocks.shape[::2])
        data = reference.saturating_cast(blocks * inverse[:, None, :, None], dtype)
        data = data.flatten(2).flatten(0, 1)[inside].contiguous()
        # Not every backend of torch.distributed knows the FP8 types.
        return (data.view(torch.uint8),), (self._scale if block else self._scale[0], dtype, size)

    def fsdp_post_all_gather(
        self, gathered: Sequence[Tensor], metadata: Any, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, list[Tensor]] | None:
        """The whole weight, and those of its parts that FSDP is to free beside `gathered`."""
        scale, fp8, (rows, columns) = metadata
        if scale.is_cuda:
            # It was made on FSDP's own stream.
            scale.record_stream(torch.cuda.current_stream(scale.device))
        data, padding = gathered[0].view(-1, columns)[:rows], reference.padded(columns) - columns
        if padding:
            data = F.pad(data, (0, padding))
        if out is None:
            qdata = data.view(fp8).detach()
            weight = QuantizedWeight(qdata, scale.clone(), None, self.scheme, columns, dtype)
            return weight, [qdata] if padding else []
        # Through `.data`, as autograd would take these writes for a change to what it has saved.
        weight = local_part(out)
        weight.scale.data.copy_(scale)
        if padding:
            weight.qdata.data.copy_(data.view(fp8))
        return None

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        # Tensor's own setter would keep the old values, and say nothing.
        floats = unwrapped(values).detach()
        Tensor.data.__set__(self, ShardedWeight(floats, self.scheme))  # type: ignore[attr-defined]
        self.floats = floats

    def numpy(self, *, force: bool = False) -> Any:
        return self.floats.numpy(force=force)

    def tolist(self) -> Any:
        return self.floats.tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedWeight({self.floats!r}, scheme={self.scheme})"

    def __tensor_flatten__(self) -> tuple[list[str], Scheme]:
        return ["floats"], self.scheme

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], scheme: Scheme, *_: Any) -> "ShardedWeight":
        return ShardedWeight(parts["floats"], scheme)

    def _stable_hash_for_caching(self) -> str:
        return repr((self.shape, self.stride(), self.dtype, self.device, self.requires_grad))

    @classmethod
    @dynamo.never_compile_within
    def __torch_dispatch__(
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        # Under inference_mode, `to` comes here whole, and claims to be a view.
        if op.is_view and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        plain_args, plain_kwargs = tree_map_only(cls, unwrapped, (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        if not isinstance(first, cls):
            return result
        if result is first.floats:
            return first
        if not (op.is_view or op.overloadpacket in _REMAKES):
            return result
        is_inference = first.is_inference() if op.is_view else torch.is_inference_mode_enabled()
        with torch.inference_mode(is_inference):
            result = tree_map_only(Tensor, lambda x: cls(x, first.scheme), result)
        return return_and_correct_aliasing(op, args, kwargs, result)


def unwrapped(x: Tensor) -> Tensor:
    return x.floats if isinstance(x, ShardedWeight) else x


def _placed(shard: Tensor, size: Sequence[int], mesh: Any) -> tuple[Tensor, list[int]]:
    """A shard, padded to the size of the first rank's, and the row and column where it starts."""
    full, start = list(size), [0, 0]
    for dim in (0, 1):
        if shard.size(dim) != size[dim]:
            full[dim] = -(-size[dim] // mesh.size())
            start[dim] = mesh.get_local_rank() * full[dim]
    return _to_size(shard, full), start


def _to_size(matrix: Tensor, size: Sequence[int]) -> Tensor:
    rows, columns = (full - own for full, own in zip(size, matrix.shape, strict=True))
    return F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix


def _grid(size: Sequence[int], block: Sequence[int] | None) -> tuple[int, int]:
    """How many scales the whole weight has."""
    return (-(-size[0] // block[0]), -(-size[1] // block[1])) if block else (1, 1)


def _in_blocks(
    shard: Tensor, start: Sequence[int], block: Sequence[int] | None
) -> tuple[Tensor, tuple[slice, slice], tuple[slice, slice]]:
    """A shard as `[blocks, rows, blocks, columns]`, with zeros for what other ranks hold of them.

    With it come the shard's place in those blocks, and their place among the whole weight's.
    """
    if block is None:
        return shard[None, :, None], (slice(None), slice(None)), (slice(None), slice(None))
    (rows, columns), (height, width) = shard.shape, block
    (row, top), (column, left) = divmod(start[0], height), divmod(start[1], width)
    down, across = _grid((top + rows, left + columns), block)
    padding = left, across * width - left - columns, top, down * height - top - rows
    blocks = (F.pad(shard, padding) if any(padding) else shard).view(down, height, across, width)
    inside = slice(top, top + rows), slice(left, left + columns)
    return blocks, inside, (slice(row, row + down), slice(column, column + across))


def _amax(blocks: Tensor, own: tuple[slice, slice], grid: tuple[int, int], mesh: Any) -> Tensor:
    """The amax of each block of the whole weight, reduced over all ranks."""
    amax = blocks.new_zeros(grid, dtype=torch.float32)
    down, across = amax[own].shape
    amax[own] = blocks[:down, :, :across].abs().amax((1, 3))
    if mesh.size() > 1:
        # As integers, since a maximum of floats may drop a NaN.
        bits = amax.view(torch.int32).bitwise_and_(reference.MAGNITUDE_MASK)
        dist.all_reduce(bits, dist.ReduceOp.MAX, mesh.get_group())
    return amax
