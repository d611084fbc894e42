"""What `from_pretrained` and `convert` share: quantizing a model's tensors one by one."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fp8_compile.checkpoints.converted import Saved
from fp8_compile.checkpoints.files import Folder
from fp8_compile.checkpoints.key_mapping import Routes
from fp8_compile.checkpoints.model_state import declared_ties, held_tensors
from fp8_compile.checkpoints.reader import Reader
from fp8_compile.checkpoints.saved_weight import SavedWeight
from fp8_compile.checkpoints.unused import check_unused
from fp8_compile.config.options import Options
from fp8_compile.model import freezing, quantize, tied_tables
from fp8_compile.model.graph_inputs import mark_if_stored
from fp8_compile.model.parameters import Slot, slots_by_parameter
from fp8_compile.model.quantize import Step
from fp8_compile.stored.base import StoredTensor

# The arguments of `from_pretrained` that say how to reach the hub.
HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "token")


def steps_by_name(model: nn.Module, options: Options) -> dict[str, Step]:
    """The step for each name of each parameter of a model that is still on the meta device."""
    by_name = {slot.path: slots for slots in slots_by_parameter(model) for slot in slots}
    # transformers ties weights only after it has loaded them.
    for tied, kept in declared_ties(model).items():
        if tied in by_name and kept in by_name and by_name[tied] is not by_name[kept]:
            both = by_name[kept] + by_name[tied]
            by_name |= {slot.path: both for slot in both}
    steps, notes = quantize.plan(model, options, {id(x): x for x in by_name.values()}.values())
    for note in notes:
        warnings.warn(note, stacklevel=1)
    return {slot.path: step for step in steps for slot in step.slots}


def apply_step(step: Step | None, values: Tensor) -> Tensor:
    """What the model gets for values that have just been read."""
    if step is None or step.form is None or isinstance(values, StoredTensor):
        return values
    # Values of the wrong shape are passed on, for the caller's own error.
    if values.shape != step.slots[0].get().shape:
        return values
    quantize.check_values(step, values)
    return quantize.quantized(step, values)


def open_files(files: Sequence[Any], hub: Mapping[str, Any], until: ExitStack) -> Reader:
    """Open the shards that a library has found. They stay open `until` that stack is closed."""
    path = Path(files[0]).parent
    folder = until.enter_context(Folder(path, fetcher(path, hub)))
    with folder.one_save():
        return Reader(folder, [folder.open(Path(file).name) for file in files])


def fetcher(folder: Path, hub: Mapping[str, Any]) -> Callable[[str], None] | None:
    """The libraries download only the files that they know, and some layouts have others."""
    snapshot = next((x for x in (folder, *folder.parents) if x.parent.name == "snapshots"), None)
    if not hub.get("repo_id") or snapshot is None:
        return None

    def fetch(name: str) -> None:
        import huggingface_hub

        file = (folder / name).relative_to(snapshot).as_posix()
        with suppress(huggingface_hub.errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(filename=file, revision=snapshot.name, **hub)

    return fetch


def take_sources(model: nn.Module, reader: Reader, routes: Routes) -> dict[str, Saved]:
    """The checked tensor under each key that has a place in the model."""
    slots: dict[str, Slot] = {}
    if reader.is_quantized:
        slots = {name: slot for held in held_tensors(model) for name, slot in held.names.items()}
    places = {key: slots.get(name) for key, name in routes.renamed.items()}
    sources = reader.take_all(places | {key: None for x in routes.conversions for key in x.inputs})
    for note in check_unused(reader, sources) if reader.is_quantized else ():
        warnings.warn(note, stacklevel=1)
    for key, source in sources.items():
        if isinstance(source, SavedWeight) and source.is_table and (slot := places.get(key)):
            tied_tables.mark([slot], True)
    return sources


def finish(model: nn.Module, options: Options | None) -> None:
    """Leave a model that a library has just loaded as `quantize_` would have left it."""
    for name in ("hf_quantizer", "is_quantized", "quantization_method"):
        vars(model).pop(name, None)
    parameters = slots_by_parameter(model)
    for slots in parameters:
        if isinstance(slots[0].get(), StoredTensor):
            freezing.remember(slots)
            slots[0].get().requires_grad_(False)
    mark_if_stored(model)
    if options is not None:
        # This quantizes what the checkpoint lacked. Offloaded weights were quantized on their way.
        steps, _ = quantize.plan(model, options, [x for x in parameters if not x[0].get().is_meta])
        quantize.carry_out(model, options, steps)
