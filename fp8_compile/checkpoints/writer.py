"""Writes tensors as shards in the compressed-tensors layout, with one shard in memory at a time."""

import functools
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from fp8_compile.checkpoints import atomic_write
from fp8_compile.checkpoints.configs import DIFFUSERS_QUANTIZATION
from fp8_compile.checkpoints.files import (
    CONFIG,
    DIFFUSERS_STEM,
    cpu_copy,
    index_name,
    single_name,
    write_json,
)
from fp8_compile.checkpoints.metadata import Metadata, Record, TableRecord
from fp8_compile.checkpoints.model_state import owner
from fp8_compile.checkpoints.quantization_config import QUANTIZATION_KEY, Form, quantization_config
from fp8_compile.checkpoints.saved_table import fused_rows, rows_to_write
from fp8_compile.checkpoints.saved_weight import exponents, float_values, tensors_of
from fp8_compile.checkpoints.servers import server_caveats
from fp8_compile.embeddings.stored_tables import PackedTable
from fp8_compile.model.parameters import Slot, join
from fp8_compile.model.tied_tables import is_saved_as_rows
from fp8_compile.ops import linear_reference as reference
from fp8_compile.stored.base import StoredTensor
from fp8_compile.stored.quantized_weight import QuantizedWeight

_LAYOUT_NAMES = {"data": "weight", "scale": "weight_scale", "input_scale": "input_scale"}


@dataclass(frozen=True)
class Item:
    """A tensor to write, under its key in the checkpoint."""

    key: str
    tensor: Tensor
    # The places in the model of the tensor itself, or of those that it was converted from.
    slots: Sequence[Slot]
    # Whether it is on the CPU and shares its memory with no other, so that no copy is needed.
    is_private: bool = False

    @functools.cached_property
    def fits_layout(self) -> bool:
        """Whether other readers would apply its scale, as they do only for an e4m3 linear."""
        weight = self.tensor
        return (
            isinstance(weight, QuantizedWeight)
            and weight.scheme.weight.dtype == "e4m3"
            and (weight.dim(), weight.is_transposed) == (2, False)
            and self.key.rpartition(".")[2] == "weight"
            and all(map(_takes_scales, self.slots))
        )


def _takes_scales(slot: Slot) -> bool:
    own = dict(slot.module.named_parameters(recurse=False)) | dict(slot.module.named_buffers())
    is_linear = isinstance(slot.module, nn.Linear) and slot.name == "weight"
    return slot.is_stack() or (is_linear and not own.keys() & {"weight_scale", "input_scale"})


def _form(weight: Any) -> Form:
    return Form(weight.scheme, weight.input_scale is not None)


class Contents:
    """What the config must say about the items that have been written."""

    def __init__(self) -> None:
        # These three are by a module's name in the checkpoint.
        self.forms: dict[str, Form] = {}
        self.rows: dict[str, int] = {}
        self.floats: dict[str, None] = {}
        # transformers goes by the names in the model, and the servers by those in the checkpoint.
        self.targets: dict[str, Form] = {}
        self.ignored: set[str] = set()
        self.doubled_experts: list[str] = []

    def add(self, item: Item) -> None:
        name, tensor = owner(item.key), item.tensor
        if item.fits_layout:
            self.forms[name], self.rows[name] = _form(tensor), len(tensor)
            linears = (slot.plain_fqn for slot in item.slots if not slot.is_stack())
            self.targets |= dict.fromkeys([name, *linears], _form(tensor))
            return
        # This lists more than each nn.Linear, since a server may build a router or Conv1D as one.
        others = [x for x in item.slots if not isinstance(x.module, nn.Embedding)]
        if tensor.dim() > 1:
            self.ignored.update(slot.plain_fqn for slot in others)
        if tensor.dim() > 1 and (len(others) == len(item.slots)):
            self.floats[name] = None
            self.ignored.add(name)
        if tensor.dim() == 3 and any(slot.is_stack() for slot in item.slots):
            # vLLM looks for the first expert's projections by name, even in a stack.
            self.ignored.add(rf"re:{re.escape(name)}\..*")
            self.doubled_experts += [item.key] * isinstance(tensor, QuantizedWeight)

    def warn(self) -> None:
        """Name what the readers of a transformers model's folder will not get as it was meant."""
        for message in server_caveats(
            self.forms, self.rows, self.floats.keys() - self.forms.keys()
        ):
            warnings.warn(message, stacklevel=1)
        if self.doubled_experts:
            warnings.warn(
                f"compressed-tensors has no FP8 layout for a stack such as "
                f"{self.doubled_experts[0]!r}. Other readers get these experts in high precision, "
                "with their FP8 bytes in extra files. Exclude them for a smaller folder.",
                stacklevel=1,
            )


@dataclass
class _Shard:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    extras: dict[str, Tensor] = field(default_factory=dict)
    metadata: Metadata = field(default_factory=Metadata)


@dataclass(frozen=True, kw_only=True)
class Writer:
    """Writes shards in `stage`, under the names that they will have in `folder`."""

    stage: Path
    folder: Path
    # The start of the shards' names.
    stem: str
    shard_bytes: int
    # Whether the keys are those of a transformers model's original checkpoints, not the model's.
    has_original_keys: bool
    # Whether each shard holds the layout of its own weights, because `config.json` cannot.
    describes_itself: bool

    def save(
        self,
        items: Iterable[Item],
        config: dict[str, Any],
        is_served: bool,
        float_linears: Iterable[str] = (),
    ) -> None:
        """Write the shards and the config, and put the staged files in the folder.

        `is_served` tells that vLLM or SGLang may be given the folder. `float_linears` adds to the
        modules that the items show to be float.
        """
        contents = self._write_shards(items)
        contents.ignored.update(float_linears)
        if is_served:
            contents.warn()
        if self.stem == DIFFUSERS_STEM:
            config = config | {"quantization_config": DIFFUSERS_QUANTIZATION}
        elif contents.targets and not self.describes_itself:
            ignore = sorted(contents.ignored - contents.targets.keys())
            config = config | {"quantization_config": quantization_config(contents.targets, ignore)}
        write_json(self.stage / CONFIG, config)
        atomic_write.commit(self.folder, self.stage, self.stem)

    def _write_shards(self, items: Iterable[Item]) -> Contents:
        contents, written, size = Contents(), [], 0
        for number, shard in enumerate(self._shards(items, contents), 1):
            written.append((self._write_shard(number, shard), list(shard.tensors)))
            size += sum(tensor.nbytes for tensor in shard.tensors.values())
        if len(written) == 1:
            written[0][0].rename(self.stage / single_name(self.stem))
            return contents
        weight_map: dict[str, str] = {}
        for number, (path, keys) in enumerate(written, 1):
            stem = f"{self.stem}-{number:05}-of-{len(written):05}"
            name = atomic_write.free_name(self.folder, stem, ".safetensors")
            path.rename(self.stage / name)
            weight_map |= dict.fromkeys(keys, name)
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        write_json(self.stage / index_name(self.stem), index)
        return contents

    def _shards(self, items: Iterable[Item], contents: Contents) -> Iterator[_Shard]:
        shard, size = _Shard(), 0
        for item in items:
            _check(item)
            contents.add(item)
            part = _shard_of_one(item)
            added = sum(x.nbytes for x in (*part.tensors.values(), *part.extras.values()))
            if size and size + added > self.shard_bytes:
                yield shard
                shard.tensors.clear()
                shard.extras.clear()
                shard, size = _Shard(), 0
            shard.tensors |= part.tensors
            shard.extras |= part.extras
            shard.metadata.update(part.metadata)
            size += added
            # The next item is read while this loop waits for it.
            del item, part
        yield shard

    def _write_shard(self, number: int, shard: _Shard) -> Path:
        extras = None
        if shard.extras:
            # vLLM reads every *.safetensors file, and fails on a name that it does not know.
            extras = atomic_write.free_name(self.folder, f"fp8_compile-{number:05}", ".extras")
            _write(self.stage / extras, shard.extras, {"format": "pt"})
        own = shard.metadata
        metadata = own.to_header(extras, self.has_original_keys)
        if self.describes_itself:
            keys = (key for key, x in own.records.items() if not (x.in_extras or key in own.tables))
            forms = {owner(key): own.records[key].form for key in keys}
            layout = quantization_config(forms, []) if forms else {}
            metadata[QUANTIZATION_KEY] = json.dumps(layout)
        return _write(self.stage / str(number), shard.tensors, metadata)


def _check(item: Item) -> None:
    key, tensor = item.key, item.tensor
    if isinstance(tensor, StoredTensor) and not tensor._is_whole():
        what = (
            "view of a packed table" if isinstance(tensor, PackedTable) else "part of an FP8 weight"
        )
        raise ValueError(
            f"{key!r} is a {what}, which a checkpoint cannot hold. Replace it with "
            "nn.Parameter(weight.dequantize()) and call quantize_."
        )
    if isinstance(tensor, QuantizedWeight):
        scales = reference.scale_values(tensor.scale, tensor.scheme.format), tensor.input_scale
        if not all(x is None or x.isfinite().all() for x in scales):
            raise ValueError(
                f"{key!r} has a scale that is not finite: the weight held a NaN or an infinity "
                "when it was quantized. Mend the float weight and quantize it again."
            )


def _shard_of_one(item: Item) -> _Shard:
    name, tensor = item.key, item.tensor
    if not isinstance(tensor, QuantizedWeight | PackedTable):
        return _Shard({name: tensor if item.is_private else cpu_copy(tensor)})
    metadata = Metadata(dtypes={name: tensor.dtype})
    if isinstance(tensor, PackedTable):
        metadata.tables[name] = TableRecord(tensor.format, tensor.columns)
        return _Shard({name: rows_to_write(tensor)}, {}, metadata)
    parts, is_table = tensors_of(tensor), is_saved_as_rows(tensor, item.slots)
    flags = not (item.fits_layout or is_table), tensor.is_transposed, "fnuz_bytes" in parts
    metadata.records[name] = Record(_form(tensor), *flags)
    if is_table:
        metadata.tables[name] = TableRecord("fp8", tensor.columns)
    if item.fits_layout:
        if tensor.scheme.format.is_mxfp8:
            parts["scale"] = exponents(parts["scale"])
        tensors = {
            join(owner(name), theirs): parts.pop(ours)
            for ours, theirs in _LAYOUT_NAMES.items()
            if ours in parts
        }
    elif is_table:
        tensors = {name: fused_rows(parts.pop("data"), parts.pop("scale"))}
    else:
        values = float_values(parts["data"], parts["scale"], tensor.scheme, tensor.dtype)
        tensors = {name: values.mT.contiguous() if tensor.is_transposed else values}
    return _Shard(tensors, {f"{name}.{part}": x for part, x in parts.items()}, metadata)


def _write(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> Path:
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(
            f"Cannot write the checkpoint in {path.parent.parent} ({error}). The folder is as it "
            "was, and needs room for the new checkpoint beside an earlier one."
        ) from error
    return path
