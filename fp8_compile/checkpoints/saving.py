"""`save_checkpoint`, and what `save_pretrained` does for a model with quantized weights."""

import importlib
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile.checkpoints import atomic_write, configs, key_mapping
from fp8_compile.checkpoints.files import DIFFUSERS_STEM, STEM, folder_path
from fp8_compile.checkpoints.model_state import (
    Held,
    declared_ties,
    held_tensors,
    is_diffusers,
    is_hugging_face,
    without_wrappers,
)
from fp8_compile.checkpoints.saved_tbe import is_batched
from fp8_compile.checkpoints.writer import Item, Writer
from fp8_compile.model.parameters import plain_name
from fp8_compile.stored.base import StoredTensor
from fp8_compile.stored.head_weight import HeadWeight
from fp8_compile.stored.quantized_weight import QuantizedWeight

# One shard at a time is held in the CPU's memory.
SHARD_BYTES = 4 * 10**9

# The arguments of `save_pretrained` that can have only these values for quantized weights.
_FIXED = {
    "variant": None,
    "safe_serialization": True,
    "save_original_format": True,
    "use_flashpack": False,
    "distributed_checkpoint": False,
}


def save_checkpoint(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write `model` to `folder`, for `load_checkpoint`, transformers and vLLM to read.

    It replaces an earlier checkpoint there, which stays whole if the save fails. The folder's other
    files are kept. If the process is killed, a reader gets the earlier model, the new one or an
    error.
    """
    _save(without_wrappers(model, "save_checkpoint"), folder_path(folder), STEM, SHARD_BYTES)


def save_pretrained(model: Any, arguments: Mapping[str, Any]) -> None:
    """Do what the method of transformers or diffusers was asked, given its arguments by name."""
    for name, value in _FIXED.items():
        if arguments.get(name, value) != value:
            raise ValueError(
                f"save_pretrained cannot write quantized weights with {name}={arguments[name]!r}. "
                "Leave that out and use a folder of their own, or call fp8_compile.dequantize_."
            )
    if not arguments.get("is_main_process", True):
        return
    folder, size = folder_path(arguments["save_directory"]), arguments.get("max_shard_size")
    if isinstance(size, str):
        library = "accelerate.utils" if is_diffusers(model) else "transformers.utils.hub"
        size = importlib.import_module(library).convert_file_size_to_int(size)
    stem = DIFFUSERS_STEM if is_diffusers(model) else STEM
    _save(model, folder, stem, size or SHARD_BYTES, arguments.get("state_dict"))
    if arguments.get("push_to_hub"):
        names = ("commit_message", "private", "token", "create_pr")
        settings = {name: arguments[name] for name in names if name in arguments}
        model.push_to_hub(arguments.get("repo_id", folder.name), **settings)


def _save(
    model: nn.Module,
    folder: Path,
    stem: str,
    shard_bytes: int,
    state_dict: Mapping[str, Tensor] | None = None,
) -> None:
    with torch.device("cpu"), torch.no_grad():
        state = [held for held in held_tensors(model) if held.names]
        by_name = {name: held for held in state for name in held.names}
        tensors = {name: held.get() for name, held in by_name.items()}
        if state_dict is not None:
            tensors = {plain_name(name): tensor for name, tensor in state_dict.items()}
        tensors |= {name: x._operand() for name, x in tensors.items() if isinstance(x, HeadWeight)}
        _check(state, tensors, by_name)
        every = [Item(name, tensor, by_name[name].slots) for name, tensor in tensors.items()]
        items = [x for x in every if _is_written(model, x, by_name[x.key].names, tensors)]
        steps = key_mapping.saving_steps(model)
        if any(map(_gives_fp8_linears, every)):
            steps = [*steps, *key_mapping.own_steps(model)]
        with atomic_write.stage(folder) as stage:
            writer = Writer(
                stage=stage,
                folder=folder,
                stem=stem,
                shard_bytes=shard_bytes,
                has_original_keys=bool(steps),
                describes_itself=not configs.can_describe_weights(model, folder),
            )
            # A fault in the configs shows before the time is spent on the shards.
            config = configs.stage_configs(model, folder, stage, stem)
            writer.save(under_original_keys(model, steps, items), config, is_hugging_face(model))


def _check(state: Sequence[Held], tensors: Mapping[str, Tensor], names: Collection[str]) -> None:
    if not tensors:
        raise ValueError("The model has no parameters or buffers, so there is nothing to save.")
    for name, tensor in tensors.items():
        if name not in names:
            raise ValueError(f"The state_dict has {name!r}, which the model lacks. Leave it out.")
        if tensor.is_meta:
            raise ValueError(
                f"{name!r} is on the meta device and has no values. Load them first, and save a "
                "model before it is offloaded."
            )
    is_stored = any(isinstance(tensor, StoredTensor) for tensor in tensors.values())
    if not (is_stored or any(map(is_batched, state))):
        warnings.warn(
            "The model has no weight that is stored in FP8, so this is a checkpoint in high "
            "precision. Call quantize_ first for an FP8 one.",
            stacklevel=4,
        )


def _gives_fp8_linears(item: Item) -> bool:
    """Whether the checkpoint will have a `quantization_config` because of this tensor."""
    is_stack = isinstance(item.tensor, QuantizedWeight) and item.tensor.dim() == 3
    one = item.tensor.mT[0] if is_stack and item.slots[0].is_transposed() else item.tensor
    return Item("weight", one, item.slots).fits_layout


def under_original_keys(
    model: nn.Module, steps: Sequence[Any], given: list[Item]
) -> Iterator[Item]:
    """Undo transformers' `steps`. Each conversion runs only when its results are needed."""
    if not steps:
        yield from given
        return
    items = {item.key: item for item in given}
    routes = key_mapping.to_checkpoint(model, steps, items)
    conversions = {next(iter(x.inputs)): x for x in routes.conversions}
    for name, item in items.items():
        if name in routes.renamed:
            yield Item(routes.renamed[name], item.tensor, item.slots)
        elif conversion := conversions.get(name):
            slots = [slot for source in conversion.inputs for slot in items[source].slots]
            for key, tensor in conversion.run(lambda source: items[source].tensor).items():
                yield Item(key, tensor, slots)


def _is_written(model: nn.Module, item: Item, tied: Iterable[str], saved: Collection[str]) -> bool:
    """A tensor with `tied` names is written once, unless another reader would then miss it."""
    names, ties = [x for x in tied if x in saved], declared_ties(model)
    needed = [x for x in names if ties.get(x) not in names] if is_hugging_face(model) else []
    return item.fits_layout or item.key in (needed or names[:1])
