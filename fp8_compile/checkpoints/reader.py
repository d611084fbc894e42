"""Looks up a checkpoint's tensors by key, and joins each quantized weight to its scales."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fp8_compile.checkpoints import bare_fp8
from fp8_compile.checkpoints.files import Entry, File, Folder, first_few
from fp8_compile.checkpoints.metadata import Metadata, read_metadata
from fp8_compile.checkpoints.model_state import owner
from fp8_compile.checkpoints.quantization_config import (
    QUANTIZATION_KEY,
    Form,
    are_described_alike,
    read_layout,
)
from fp8_compile.checkpoints.saved_table import SavedTable
from fp8_compile.checkpoints.saved_weight import SavedWeight
from fp8_compile.model.parameters import Slot, join, plain_name
from fp8_compile.stored.base import FLOATS

# A tensor of a checkpoint. Each kind has a `shape`, and a `load` that gives it to a model.
Saved = Entry | SavedWeight | SavedTable

_SCALES = ("weight_scale", "weight_scale_inv")
_INPUT_SCALES = ("input_scale", "activation_scale")
# These scales are for tensors that we keep in high precision or scale dynamically.
_IGNORED_SCALES = (
    *("k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale", "k_bias", "v_bias"),
    *("output_scale", "input_scale_ub", "scale_input", *_INPUT_SCALES),
)


class Reader:
    def __init__(self, folder: Folder, shards: Sequence[File]) -> None:
        self.path = folder.path
        self.entries: dict[str, Entry] = {}
        self._metadata, versions = Metadata(), set()
        # The file with the extras of each weight that has a record.
        self._extras: dict[str, File] = {}
        for shard in shards:
            for key, entry in shard.entries.items():
                if (first := self.entries.setdefault(plain_name(key), entry)) is not entry:
                    raise ValueError(
                        f"{first} is there again as {entry}. The files are not of one "
                        "checkpoint: download or save it again."
                    )
            metadata, version, extras = read_metadata(folder, shard)
            self._metadata.update(metadata)
            self._extras |= dict.fromkeys(metadata.records, extras)
            versions.add(version)
        # Whether this package wrote it.
        self.is_ours = None not in versions
        # Whether a transformers model's tensors are as its original checkpoints have them.
        self.has_original_keys = versions != {1}
        if not self.entries:
            raise ValueError(f"The checkpoint in {self.path} has no tensors. Save it again.")
        # The `take` methods remove an entry from here, which leaves those that the model lacks.
        self.unused = dict(self.entries)
        entries = self.entries.values()
        quantized = [x for x in entries if x.dtype not in FLOATS and len(x.shape) > 1]
        about = str(next(iter(quantized or entries))), bool(quantized)
        self.layout = read_layout(folder, shards[0], *about)
        # A shard that holds its own layout describes only its own weights.
        self._layouts = {
            shard.path: read_layout(folder, shard, *about)
            for shard in shards[1:]
            if QUANTIZATION_KEY in shard.metadata
        }
        # Scales such as `weight_scale` or `down_proj_scale` show that a config has been lost.
        scaled = (key.rpartition("_scale")[0] for key in self.entries)
        has_scales = any(key in self.entries and self.is_fp8(key) for key in scaled)
        self._is_bare = not (self.is_ours or self.layout.forms or has_scales)
        self._is_scaled = any(key.endswith(bare_fp8.SCALE) for key in self.entries)
        self.unused.pop(bare_fp8.MARK, None)

    @property
    def is_quantized(self) -> bool:
        is_described = self._metadata.records or self._metadata.tables or self.layout.forms
        return bool(is_described) or any(map(self.is_fp8, self.entries))

    def take(self, key: str) -> Entry:
        self.unused.pop(key, None)
        return self.entries[key]

    def is_fp8(self, key: str) -> bool:
        dtype = self.entries[key].dtype
        return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize == 1

    def float_dtype(self, saved: Saved) -> torch.dtype | None:
        """The dtype that a float tensor had in the model that was saved, if the file tells."""
        name = (saved if isinstance(saved, Entry) else saved.data).name
        # In the extras, a weight's data is under its key and ".data".
        key = plain_name(name.removesuffix(".data") if isinstance(saved, SavedWeight) else name)
        if key in self._metadata.dtypes:
            return self._metadata.dtypes[key]
        # With no record, a quantized weight is taken to have had the dtype of its bias.
        found = (self.entries.get(name) for name in (key, join(owner(key), "bias")))
        return next((dtype for x in found if x for dtype in FLOATS if dtype == x.dtype), None)

    def take_all(self, slots: Mapping[str, Slot | None]) -> dict[str, Saved]:
        """The tensors under these keys, each one checked and joined to its scales.

        A key's slot is its place in the model, or None if it is converted on the way there.
        """
        # A tensor that is FP8 in the model too is loaded as it is, with no scale.
        fp8 = {
            key: slot
            for key, slot in slots.items()
            if self.is_fp8(key) and (slot is None or slot.get().dtype in FLOATS)
        }
        weights = self._take_bare(fp8) if self._is_bare else self._take_weights(fp8)
        return {
            key: self._take_table(key) or weights.get(key) or self._take_unscaled(key)
            for key in slots
        }

    def check_unused(self, wanted: Collection[str]) -> list[str]:
        """Refuse a tensor that would change what a layer computes, and note the unused scales."""
        for key, entry in self.unused.items():
            fqn, _, last = key.rpartition(".")
            parts, own = key.split("."), join(fqn, "weight")
            layers = {join(".".join(parts[:depth]), "weight") for depth in range(1, len(parts))}
            if last in _IGNORED_SCALES or not any(x in wanted for x in (*layers, own)):
                continue
            dtype = self.entries[own].dtype if own in self.entries else None
            if last.endswith("zero_point"):
                if not isinstance(entry.dtype, str) and not entry.read().float().any():
                    continue
                fault = "is not zero, and zero points are not supported. Use a symmetric checkpoint"
            elif last.startswith("weight_scale") and dtype in FLOATS:
                fault = f"is the scale of a weight that is {dtype}. Export it compressed, as FP8"
            else:
                fault = (
                    "belongs to a layer of the model that has no place for it. Build the model "
                    "from the checkpoint's own config, or use a checkpoint with plain FP8 weights"
                )
            raise ValueError(f"{entry} {fault}.")
        scales = [key for key in self.unused if key.rpartition(".")[2] in _IGNORED_SCALES]
        if not (scales := scales + self.layout.notes):
            return []
        return [
            f"{first_few(scales)} in {self.path} are not applied: the KV cache and the linears' "
            "outputs stay in high precision, and inputs follow the config's scheme."
        ]

    def unplaced(self) -> list[str]:
        """The unused keys, apart from scales."""
        return sorted(key for key in self.unused if key.rpartition(".")[2] not in _IGNORED_SCALES)

    def _take_weights(self, slots: Mapping[str, Slot | None]) -> dict[str, Saved]:
        by_file: dict[Path | None, dict[str, Slot | None]] = {}
        for key, slot in slots.items():
            if slot and slot.is_linear() and slot.is_transposed():
                raise ValueError(
                    f"{self.entries[key]} is the FP8 weight of a Conv1D, and no layout says which "
                    "way round that is stored. Load the float model and call quantize_."
                )
            path = self.entries[key].path
            by_file.setdefault(path if path in self._layouts else None, {})[owner(key)] = slot
        forms: dict[str, Form | None] = {}
        for file, own in by_file.items():
            forms |= (self._layouts[file] if file else self.layout).forms_of(own)
        return {key: self._weight(key, forms[owner(key)]) for key in slots}

    def _take_bare(self, slots: Mapping[str, Slot | None]) -> dict[str, Saved]:
        found: dict[str, Saved] = {}
        for key, slot in slots.items():
            is_weight = key.rpartition(".")[2] == "weight"
            # In a file with scales, a matrix without one has lost it.
            needs_scale = self._is_scaled and len(self.entries[key].shape) == 2
            has_scale = join(owner(key), bare_fp8.SCALE) in self.entries
            is_scaled = is_weight and (needs_scale or has_scale)
            scale = self._take_scale(key, (bare_fp8.SCALE,)) if is_scaled else None
            is_linear = slot.is_linear() and not slot.is_transposed() if slot else is_weight
            found[key] = bare_fp8.bare_tensor(self.take(key), scale, is_linear)
        return found

    def _take_table(self, key: str) -> SavedTable | SavedWeight | None:
        """The packed table under a key, if the metadata says that it is one.

        One that was tied to an FP8 head comes back as that head's weight.
        """
        if key not in self._metadata.tables:
            return None
        table = SavedTable(self.take(key), self._metadata.tables[key])
        if (record := self._metadata.records.get(key)) is None:
            return table
        parts = table.data_and_scale(record.form.scheme.weight.granularity == "rowwise")
        return self._recorded(key, *parts, is_table=True)

    def _take_unscaled(self, key: str) -> SavedWeight | Entry:
        """A tensor as it is, or the quantized weight in the extras whose float values it holds."""
        record, entry = self._metadata.records.get(key), self.take(key)
        if record is None or not record.in_extras:
            return entry
        parts = self._extra(key, "data"), self._extra(key, "scale")
        weight = self._recorded(key, *parts, transposed=record.transposed)
        values = entry.read()
        if values.dtype not in FLOATS or not same(weight.values(values.dtype), values):
            raise ValueError(
                f"{entry} differs from its FP8 form, {weight}. One of the files was changed "
                "after the save: save the checkpoint again."
            )
        return weight

    def _recorded(self, key: str, data: Entry, scale: Entry, **flags: Any) -> SavedWeight:
        """A weight that no layout describes, so that any input scale is in the extras."""
        scheme, has_input_scale = self._metadata.records[key].form
        input_scale = self._extra(key, "input_scale") if has_input_scale else None
        return SavedWeight(data, scale, input_scale, scheme, fnuz=self._fnuz(key), **flags)

    def _weight(self, key: str, form: Form | None) -> SavedWeight:
        data = self.take(key)
        if key.rpartition(".")[2] != "weight":
            raise ValueError(
                f"{data} is {data.dtype}, and the layouts give scales only for a module's "
                "'weight'. Use a checkpoint that keeps it in high precision."
            )
        if form is None:
            raise ValueError(
                f"{data} is {data.dtype}, and {self.layout.path} gives no scheme for it. Use the "
                "config, with its quantization_config, that was saved with these tensors."
            )
        if record := self._metadata.records.get(key):
            if not are_described_alike(record.form, form):
                raise ValueError(
                    f"{data} was saved with another scheme ({record.form.scheme}) than "
                    f"{self.layout.path} gives. Use the config that was saved with it."
                )
            form = record.form
        scale = self._take_scale(key, _SCALES)
        input_scale = self._take_scale(key, _INPUT_SCALES) if form.has_input_scale else None
        return SavedWeight(data, scale, input_scale, form.scheme, fnuz=self._fnuz(key))

    def _take_scale(self, key: str, spellings: tuple[str, ...]) -> Entry:
        names = [join(owner(key), spelling) for spelling in spellings]
        for name in names:
            if name in self.entries:
                return self.take(name)
        raise ValueError(
            f"{self.entries[key]} has no scale: the checkpoint lacks "
            f"{' or '.join(map(repr, names))}. Download or export it again."
        )

    def _fnuz(self, key: str) -> tuple[Entry, Entry] | None:
        if (record := self._metadata.records.get(key)) and record.fnuz:
            return self._extra(key, "fnuz_positions"), self._extra(key, "fnuz_bytes")
        return None

    def _extra(self, key: str, part: str) -> Entry:
        file, name = self._extras[key], f"{key}.{part}"
        if name not in file.entries:
            raise ValueError(f"{file.path} lacks {name!r}. Save the checkpoint again.")
        return file.entries[name]


def same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Equal, where NaN equals NaN."""
    if first.shape != second.shape:
        return False
    return bool(((first == second) | ((first != first) & (second != second))).all())
