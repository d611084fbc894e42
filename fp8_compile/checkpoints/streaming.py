"""What `from_pretrained` and `convert` share: quantizing a model's tensors one by one."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fp8_compile.checkpoints.files import Folder
from fp8_compile.checkpoints.key_mapping import to_model
from fp8_compile.checkpoints.model_state import declared_ties, held_tensors
from fp8_compile.checkpoints.reader import Reader, Saved
from fp8_compile.checkpoints.saved_weight import SavedWeight
from fp8_compile.config.options import Options
from fp8_compile.model import freezing, quantize, tied_tables
from fp8_compile.model.graph_inputs import mark_if_stored
from fp8_compile.model.parameters import slots_by_parameter
from fp8_compile.model.projections import lay_out_projections
from fp8_compile.model.quantize import Step
from fp8_compile.stored.base import StoredTensor


class Load(ExitStack):
    """One model on its way through a library's loading. Its files stay open until it exits."""

    def __init__(self, options: Options | None, is_asked: bool, hub: Mapping[str, Any]) -> None:
        """Unless the user `is_asked` for the options, an FP8 checkpoint is loaded as it is."""
        super().__init__()
        self._given, self._is_asked, self._hub = options, is_asked, hub
        # It is None for a pickle, which the library reads.
        self.reader: Reader | None = None
        self._options: Options | None = options
        self._steps: dict[str, Step] = {}

    def open(self, files: Sequence[Any]) -> None:
        """Open the shards that the library has found."""
        self.reader, self._options = None, self._given
        if not str(files[0]).endswith(".safetensors"):
            return
        path = Path(files[0]).parent
        folder = self.enter_context(Folder(path, fetcher(path, self._hub)))
        with folder.one_save():
            self.reader = Reader(folder, [folder.open(Path(file).name) for file in files])
        if self.reader.is_quantized and not self._is_asked:
            self._options = None

    def plan(self, model: nn.Module) -> None:
        self._steps = {} if self._options is None else steps_by_name(model, self._options)

    def quantizes(self, name: str) -> bool:
        return name in self._steps and self._steps[name].form is not None

    def take_sources(self, model: nn.Module, steps: Sequence[Any]) -> dict[str, Saved]:
        """The checked tensor under each key that has a place in the model, after these steps."""
        if (reader := self.reader) is None:
            return {}
        routes, slots = to_model(model, steps, reader.entries), {}
        if reader.is_quantized:
            slots = {name: slot for x in held_tensors(model) for name, slot in x.names.items()}
        places = {key: slots.get(name) for key, name in routes.renamed.items()}
        sources = reader.take_all(places | {k: None for x in routes.conversions for k in x.inputs})
        for note in reader.check_unused(sources) if reader.is_quantized else ():
            warnings.warn(note, stacklevel=1)
        for key, source in sources.items():
            if isinstance(source, SavedWeight) and source.is_table and (slot := places.get(key)):
                tied_tables.mark([slot], True)
        return sources

    def apply(self, name: str, values: Tensor) -> Tensor:
        """What the model gets for values that have just been read."""
        if not self.quantizes(name) or isinstance(values, StoredTensor):
            return values
        step = self._steps[name]
        # Values of the wrong shape are passed on, for the caller's own error.
        if values.shape != step.slots[0].get().shape:
            return values
        quantize.check_values(step, values)
        return quantize.quantized(step, values)

    def finish(self, model: nn.Module) -> None:
        """Leave a model that the library has just loaded as `quantize_` would have left it."""
        self.close()
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(model).pop(name, None)
        parameters = slots_by_parameter(model)
        for slots in parameters:
            if isinstance(slots[0].get(), StoredTensor):
                freezing.remember(slots)
                slots[0].get().requires_grad_(False)
        mark_if_stored(model)
        lay_out_projections(model)
        if self._options is not None:
            # This quantizes what the checkpoint lacked. Offloaded weights are quantized already.
            in_memory = [slots for slots in parameters if not slots[0].get().is_meta]
            steps, _ = quantize.plan(model, self._options, in_memory)
            with warnings.catch_warnings():
                if any(map(self.quantizes, self._steps)):
                    warnings.filterwarnings("ignore", "quantize_ changed nothing")
                quantize.carry_out(model, self._options, steps)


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
