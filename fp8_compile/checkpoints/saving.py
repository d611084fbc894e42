"""`save_checkpoint`: write a model in the compressed-tensors layout."""

import json
import os
import shutil
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from fp8_compile.checkpoints import atomic_write, configs
from fp8_compile.checkpoints.files import CONFIG, INDEX, SINGLE, cpu_copy, folder_path, write_json
from fp8_compile.checkpoints.metadata import Record, TableRecord, to_metadata
from fp8_compile.checkpoints.model_state import (
    Held,
    declared_ties,
    held_tensors,
    is_hugging_face,
    join,
    owner,
    without_wrappers,
)
from fp8_compile.checkpoints.quantization_config import QUANTIZATION_KEY, Form, quantization_config
from fp8_compile.checkpoints.saved_table import fused_rows, rows_to_write
from fp8_compile.checkpoints.saved_tbe import is_batched
from fp8_compile.checkpoints.saved_weight import tensors_of
from fp8_compile.embeddings.stored_tables import PackedTable
from fp8_compile.model.tied_tables import is_saved_as_rows
from fp8_compile.ops import linear_reference as reference
from fp8_compile.stored.base import StoredTensor
from fp8_compile.stored.quantized_weight import QuantizedWeight

# One shard at a time is held in the CPU's memory.
SHARD_BYTES = 4 * 10**9

_LAYOUT_NAMES = {"data": "weight", "scale": "weight_scale", "input_scale": "input_scale"}


@dataclass
class _Shard:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    extras: dict[str, Tensor] = field(default_factory=dict)
    records: dict[str, Record] = field(default_factory=dict)
    tables: dict[str, TableRecord] = field(default_factory=dict)
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)


def save_checkpoint(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write `model` to `folder`, for `load_checkpoint`, transformers and vLLM to read.

    It replaces an earlier checkpoint there, which stays whole if the save fails. The folder's other
    files are kept. If the process is killed, a reader gets the earlier model, the new one or an
    error.
    """
    model, path = without_wrappers(model, "save_checkpoint"), folder_path(folder)
    with torch.device("cpu"), torch.no_grad():
        state = [held for held in held_tensors(model) if held.names]
        _check(state)
        taken = {name for held in state for name in held.names}
        in_layout = {name for held in state if _fits_layout(held, taken) for name in held.names}
        quantization, metadata = _quantization_config(state, in_layout), {}
        with atomic_write.stage(path) as stage:
            if not configs.can_describe_weights(model, path):
                quantization, metadata = {}, {QUANTIZATION_KEY: json.dumps(quantization)}
            configs.write_configs(model, quantization, path, stage)
            _write_shards(_shards(model, state, in_layout), metadata, stage, path)
            for file in stage.iterdir():
                # safetensors makes files that only their owner can read, whatever the umask.
                with suppress(OSError):
                    shutil.copymode(stage / CONFIG, file)
            atomic_write.commit(path, stage)


def _check(state: Sequence[Held]) -> None:
    if not state:
        raise ValueError("The model has no parameters or buffers, so there is nothing to save.")
    for held in state:
        name, tensor = next(iter(held.names)), held.get()
        if tensor.is_meta:
            raise ValueError(f"{name!r} is on the meta device and has no values. Load them first.")
        if isinstance(tensor, PackedTable) and not tensor._is_whole():
            raise ValueError(
                f"{name!r} is a view of a packed table, which a checkpoint cannot hold. Replace it "
                "with nn.Parameter(weight.dequantize()) and call quantize_."
            )
        if not isinstance(tensor, QuantizedWeight):
            continue
        if not tensor._is_whole():
            raise ValueError(
                f"{name!r} is a part of an FP8 weight, which no layout can hold. Replace it with "
                "nn.Parameter(weight.dequantize()) and call quantize_."
            )
        if not all(x is None or x.isfinite().all() for x in (tensor.scale, tensor.input_scale)):
            raise ValueError(
                f"{name!r} has a scale that is not finite: the weight held a NaN or an infinity "
                "when it was quantized. Mend the float weight and quantize it again."
            )
    if not any(isinstance(held.get(), StoredTensor) or is_batched(held) for held in state):
        warnings.warn(
            "The model has no weight that is stored in FP8, so this is a checkpoint in high "
            "precision. Call quantize_ first for an FP8 one.",
            stacklevel=3,
        )


def _fits_layout(held: Held, taken: Collection[str]) -> bool:
    """Whether other readers would apply a weight's scale, as they do only for an e4m3 linear."""
    weight = held.get()
    return (
        isinstance(weight, QuantizedWeight)
        and weight.scheme.weight.dtype == "e4m3"
        and not _is_transposed(weight)
        and all(isinstance(x.module, nn.Linear) and x.name == "weight" for x in held.slots)
        and not any(
            join(owner(name), scale) in taken
            for name in held.names
            for scale in ("weight_scale", "input_scale")
        )
    )


def _is_transposed(weight: QuantizedWeight) -> bool:
    return (weight.size(1), weight.stride()) != (weight.columns, (weight.columns, 1))


def _form(weight: Any) -> Form:
    return Form(weight.scheme, weight.input_scale is not None)


def _quantization_config(state: Sequence[Held], in_layout: Collection[str]) -> dict[str, Any]:
    """What other readers need to know of the FP8 linears. It is empty if there are none."""
    slots = {name: slot for held in state for name, slot in held.names.items()}
    forms = {owner(name): _form(slot.get()) for name, slot in slots.items() if name in in_layout}
    # This lists more than each nn.Linear, since a server may build a router or Conv1D as a linear.
    floats = {
        owner(name)
        for name, slot in slots.items()
        if slot.get().dim() > 1 and not isinstance(slot.module, nn.Embedding)
    }
    return quantization_config(forms, sorted(floats - forms.keys())) if forms else {}


def _shards(
    model: nn.Module, state: Sequence[Held], in_layout: Collection[str]
) -> Iterator[_Shard]:
    shard, size = _Shard(), 0
    for held in state:
        for name in _names_to_write(model, held, in_layout):
            part = _shard_of_one(name, held, name in in_layout)
            added = sum(x.nbytes for x in (*part.tensors.values(), *part.extras.values()))
            if size and size + added > SHARD_BYTES:
                yield shard
                shard.tensors.clear()
                shard.extras.clear()
                shard, size = _Shard(), 0
            shard.tensors |= part.tensors
            shard.extras |= part.extras
            shard.records |= part.records
            shard.tables |= part.tables
            if isinstance(held.get(), StoredTensor):
                shard.dtypes[name] = held.get().dtype
            size += added
    yield shard


def _names_to_write(model: nn.Module, held: Held, in_layout: Collection[str]) -> list[str]:
    """A tied tensor is written once, unless another reader would then miss it."""
    names, ties = list(held.names), declared_ties(model)
    if names[0] in in_layout:
        return names
    if is_hugging_face(model):
        return [name for name in names if ties.get(name) not in names] or names[:1]
    return names[:1]


def _shard_of_one(name: str, held: Held, is_in_layout: bool) -> _Shard:
    tensor = held.get()
    if isinstance(tensor, PackedTable):
        table = TableRecord(tensor.format, tensor.columns)
        return _Shard({name: rows_to_write(tensor)}, tables={name: table})
    if not isinstance(tensor, QuantizedWeight):
        return _Shard({name: cpu_copy(tensor)})
    parts, is_table = tensors_of(tensor), is_saved_as_rows(held.slots)
    in_extras = not (is_in_layout or is_table)
    record = Record(_form(tensor), in_extras, _is_transposed(tensor), "fnuz_bytes" in parts)
    tables = {name: TableRecord("fp8", tensor.columns)} if is_table else {}
    if is_in_layout:
        tensors = {
            join(owner(name), theirs): parts.pop(ours)
            for ours, theirs in _LAYOUT_NAMES.items()
            if ours in parts
        }
    elif is_table:
        tensors = {name: fused_rows(parts.pop("data"), parts.pop("scale"))}
    else:
        format = replace(tensor.scheme.format, scale="float32")
        values = reference.dequantize_weight(
            parts["data"], parts["scale"], tensor.columns, format.text, tensor.dtype
        )
        tensors = {name: values.T.contiguous() if record.transposed else values}
    extras = {f"{name}.{part}": x for part, x in parts.items()}
    return _Shard(tensors, extras, {name: record}, tables)


def _write_shards(
    shards: Iterator[_Shard], metadata: dict[str, str], stage: Path, folder: Path
) -> None:
    """Write the shards in `stage`, under the names that they will have in `folder`."""
    written, size = [], 0
    for number, shard in enumerate(shards, 1):
        extras = None
        if shard.extras:
            # vLLM reads every *.safetensors file, and fails on a name that it does not know.
            extras = atomic_write.free_name(folder, f"fp8_compile-{number:05}", ".extras")
            _write(stage / extras, shard.extras, {"format": "pt"})
        own = to_metadata(shard.records, shard.tables, shard.dtypes, extras)
        path = _write(stage / str(number), shard.tensors, own | metadata)
        written.append((path, list(shard.tensors)))
        size += sum(tensor.nbytes for tensor in shard.tensors.values())
    if len(written) == 1:
        written[0][0].rename(stage / SINGLE)
        return
    weight_map: dict[str, str] = {}
    for number, (path, keys) in enumerate(written, 1):
        name = atomic_write.free_name(
            folder, f"model-{number:05}-of-{len(written):05}", ".safetensors"
        )
        path.rename(stage / name)
        weight_map |= dict.fromkeys(keys, name)
    write_json(stage / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})


def _write(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> Path:
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(
            f"Cannot write the checkpoint in {path.parent.parent} ({error}). The folder is as it "
            "was, and needs room for the new checkpoint beside an earlier one."
        ) from error
    return path
