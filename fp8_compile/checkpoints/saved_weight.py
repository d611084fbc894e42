"""Converts a quantized weight between its tensors in a file and a `QuantizedWeight`."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8_compile.checkpoints.files import Entry, cpu_copy
from fp8_compile.config import devices
from fp8_compile.config.weight_format import Scheme
from fp8_compile.ops import linear_reference as reference
from fp8_compile.stored.quantized_weight import QuantizedWeight

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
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
        return self.data.shape[::-1] if self.transposed else self.data.shape

    def __str__(self) -> str:
        return str(self.data)

    def check(self) -> None:
        """Raise unless `read` would give the values that were meant."""
        _check_dtype(self.data, [devices.CPU.dtype(self.scheme.weight.dtype)])
        if len(self.data.shape) != 2:
            raise ValueError(
                f"{self.data} has shape {list(self.data.shape)}, and only matrices can be held in "
                "FP8. Use a checkpoint that keeps it in high precision."
            )
        _check_scale(self.scale, self._scale_shape(), self.scheme)
        if self.input_scale is not None:
            _check_scale(self.input_scale, (1,), self.scheme)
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

    def read(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        data, (rows, columns) = self.data.read(), self.data.shape
        own = devices.facts(device).dtype(self.scheme.weight.dtype)
        if self.fnuz and own != data.dtype:
            data = data.float().to(own)
            data.view(torch.uint8).view(-1)[self.fnuz[0].read()] = self.fnuz[1].read()
        qdata = torch.zeros(rows, reference.padded(columns), dtype=data.dtype)
        qdata[:, :columns] = data
        scale = self.scale.read().float().reshape(self._scale_shape())
        if self.scheme.format.scale == "e8m0":
            scale = (scale.view(torch.int32) >> 23).to(torch.uint8)
        input_scale = None if self.input_scale is None else self.input_scale.read().float().view(1)
        weight = QuantizedWeight(qdata, scale, input_scale, self.scheme, columns, dtype)
        # Copying converts to the device's FP8 type. A needless copy would fragment host memory.
        moved = weight.to(device, copy=own != data.dtype)
        return moved.T if self.transposed else moved

    def values(self, dtype: torch.dtype) -> Tensor:
        """The dequantized values on the CPU, as other readers would compute them."""
        scale = self.scale.read().float().reshape(self._scale_shape())
        columns, format = self.data.shape[1], replace(self.scheme.format, scale="float32")
        matrix = reference.dequantize_weight(self.data.read(), scale, columns, format.text, dtype)
        return matrix.T if self.transposed else matrix

    def _scale_shape(self) -> tuple[int, ...]:
        is_rowwise = self.scheme.weight.granularity == "rowwise"
        return reference.scale_shape(self.data.shape, is_rowwise, self.scheme.format)


def _check_dtype(entry: Entry, valid: Collection[torch.dtype]) -> None:
    if entry.dtype not in valid:
        raise ValueError(
            f"{entry} is {entry.dtype}, and must be one of {list(valid)}. Export the checkpoint "
            "again with that type."
        )


def _check_scale(entry: Entry, shape: Sequence[int], scheme: Scheme) -> None:
    _check_dtype(entry, _SCALE_DTYPES)
    # The layouts differ in their dimensions of size one: [], [N] and [N / 128, 1, K / 128, 1].
    if [n for n in entry.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(
            f"{entry} has shape {list(entry.shape)}, and the scheme ({scheme}) needs "
            f"{list(shape)}. Use the config that was saved with these tensors."
        )
    scale = entry.read().float()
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
