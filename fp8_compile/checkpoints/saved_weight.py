"""Converts a quantized weight between its tensors in a file and a `QuantizedWeight`."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8_compile.checkpoints.files import Entry, cpu_copy
from fp8_compile.config import devices
from fp8_compile.config.weight_format import Format, Scheme
from fp8_compile.ops import linear_reference as reference
from fp8_compile.stored.base import FLOATS
from fp8_compile.stored.quantized_weight import QuantizedWeight, stack_of

_SCALE_DTYPES = (*FLOATS, torch.float8_e8m0fnu)


@dataclass(frozen=True)
class SavedWeight:
    data: Entry
    scale: Entry
    input_scale: Entry | None
    scheme: Scheme
    transposed: bool = False
    # If saving rounded the data from a fnuz type, these positions and bytes restore it exactly.
    fnuz: tuple[Entry, Entry] | None = None
    # Whether the file has it as the rows of a packed table.
    is_table: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, rows, columns = self.data.shape
        return (*stack, columns, rows) if self.transposed else self.data.shape

    def __str__(self) -> str:
        return str(self.data)

    def __post_init__(self) -> None:
        """Raise unless `load` would give the values that were meant."""
        _check_dtype(self.data, [devices.CPU.dtype(self.scheme.weight.dtype)])
        rows = self.scheme.matrix_rows
        if len(self.data.shape) != (3 if rows else 2) or (rows and self.data.shape[1] % rows):
            raise ValueError(
                f"{self.data} has shape {list(self.data.shape)}, and only matrices can be held in "
                "FP8. Use a checkpoint that keeps it in high precision."
            )
        check_scale(self.scale, self._scale_shape(), self.scheme)
        if self.input_scale is not None:
            check_scale(self.input_scale, (1,), self.scheme)
            if not self.input_scale.read().float().all():
                raise ValueError(
                    f"{self.input_scale} is zero, which would clip every input to zero. Calibrate "
                    "and export the checkpoint again."
                )
        if self.fnuz:
            positions, replacements = self.fnuz
            _check_dtype(positions, [torch.int64])
            _check_dtype(replacements, [torch.uint8])
            at = positions.read()
            is_within = ((at >= 0) & (at < math.prod(self.shape))).all()
            if positions.shape != replacements.shape or not is_within:
                raise ValueError(f"{positions} does not fit its weight. Save the checkpoint again.")

    def load(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        data, columns = self.data.read().flatten(0, -2), self.data.shape[-1]
        own = devices.facts(device).dtype(self.scheme.weight.dtype)
        if self.fnuz and own != data.dtype:
            data = data.float().to(own)
            data.view(torch.uint8).view(-1)[self.fnuz[0].read()] = self.fnuz[1].read()
        qdata = data
        if columns != reference.padded(columns):
            qdata = torch.zeros(len(data), reference.padded(columns), dtype=data.dtype)
            qdata[:, :columns] = data
        scale = _scale_values(self.scale).reshape(self._scale_shape())
        if self.scheme.format.scale == "e8m0":
            scale = exponents(scale)
        input_scale = None if self.input_scale is None else self.input_scale.read().float().view(1)
        if self.scheme.matrix_rows:
            weight = stack_of(qdata, scale, self.scheme, self.data.shape, dtype)
        else:
            weight = QuantizedWeight(qdata, scale, input_scale, self.scheme, columns, dtype)
        # Copying converts to the device's FP8 type. A needless copy would fragment host memory.
        moved = weight.to(device, copy=own != data.dtype)
        return moved.mT if self.transposed else moved

    def values(self, dtype: torch.dtype) -> Tensor:
        """The dequantized values on the CPU, as other readers would compute them."""
        scale = _scale_values(self.scale).reshape(self._scale_shape())
        values = float_values(self.data.read(), scale, self.scheme, dtype)
        return values.mT if self.transposed else values

    def _scale_shape(self) -> tuple[int, ...]:
        is_rowwise = self.scheme.weight.granularity == "rowwise" or bool(self.scheme.matrix_rows)
        size = math.prod(self.data.shape[:-1]), self.data.shape[-1]
        return reference.scale_shape(size, is_rowwise, self.scheme.format)


def float_values(data: Tensor, scale: Tensor, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    """Dequantize a matrix or a stack whose data is unpadded, and whose scales are float32."""
    format = replace(scheme.format, scale="float32").text
    values = reference.dequantize_weight(data.flatten(0, -2), scale, data.size(-1), format, dtype)
    return values.view(data.shape)


def exponents(scale: Tensor) -> Tensor:
    """Float32 scales that are powers of two, as e8m0."""
    return (scale.view(torch.int32) >> 23).to(torch.uint8)


def _scale_values(entry: Entry) -> Tensor:
    """A file's scales as float32. compressed-tensors holds those of MXFP8 as exponents."""
    scale = entry.read()
    format = Format(scale="e8m0" if scale.dtype == torch.uint8 else "float32")
    return reference.scale_values(scale, format).float()


def _check_dtype(entry: Entry, valid: Collection[torch.dtype]) -> None:
    if entry.dtype not in valid:
        raise ValueError(
            f"{entry} is {entry.dtype}, and must be one of {list(valid)}. Export the checkpoint "
            "again with that type."
        )


def check_scale(entry: Entry, shape: Sequence[int], scheme: Scheme) -> None:
    _check_dtype(entry, [*_SCALE_DTYPES, *[torch.uint8] * scheme.format.is_mxfp8])
    # The layouts differ in their dimensions of size one: [], [N] and [N / 128, 1, K / 128, 1].
    if [n for n in entry.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(
            f"{entry} has shape {list(entry.shape)}, and the scheme ({scheme}) needs "
            f"{list(shape)}. Use the config that was saved with these tensors."
        )
    scale = _scale_values(entry)
    if scheme.format.scale == "e8m0" and not set(scale.frexp()[0].unique().tolist()) <= {0, 0.5}:
        raise ValueError(
            f"{entry} holds a scale that is no power of two. Save the MXFP8 checkpoint again."
        )
    if (wrong := scale[~(scale.isfinite() & (scale >= 0))]).numel():
        raise ValueError(
            f"{entry} holds {wrong[0].item()}, and a scale must be finite and not negative. "
            "Download or export the checkpoint again."
        )


def tensors_of(weight: QuantizedWeight) -> dict[str, Tensor]:
    """CPU copies of a weight's data and scales, unpadded and in an FP8 type that is not fnuz."""
    data = cpu_copy(weight.qdata[:, : weight.columns])
    data = data.unflatten(0, (len(weight), -1)) if weight.dim() == 3 else data
    scale = cpu_copy(reference.scale_values(weight.scale, weight.scheme.format))
    tensors = {"data": data, "scale": scale}
    if weight.input_scale is not None:
        tensors["input_scale"] = cpu_copy(weight.input_scale)
    dtype = devices.CPU.dtype(weight.scheme.weight.dtype)
    if data.dtype == dtype:
        return tensors
    codes = data.view(torch.uint8)
    if dtype == torch.float8_e4m3fn:
        # A byte is worth twice as much in e4m3fn, except that 0x80 is not NaN and 0x7F is.
        is_special = (codes == 0x80) | ((codes & 0x7F) == 0x7F)
        if not is_special.any() and torch.equal(scale / 2 * 2, scale):
            return tensors | {"data": data.view(dtype), "scale": scale / 2}
    rounded = data.float().to(dtype)
    changed = rounded.float().to(data.dtype).view(torch.uint8) != codes
    positions = changed.flatten().nonzero().flatten()
    return tensors | {"data": rounded, "fnuz_positions": positions, "fnuz_bytes": codes[changed]}
