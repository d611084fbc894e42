"""Looks up a checkpoint's tensors by key, and joins each quantized weight to its scales."""

from collections.abc import Mapping

import torch

from fp8_compile.checkpoints.files import Entry, File, Folder
from fp8_compile.checkpoints.metadata import KEY, Record, TableRecord, read_dtypes, read_records
from fp8_compile.checkpoints.model_state import join, owner, plain_name
from fp8_compile.checkpoints.quantization_config import Form, config_group, read_layout
from fp8_compile.checkpoints.saved_table import SavedTable
from fp8_compile.checkpoints.saved_weight import FLOATS, SavedWeight
from fp8_compile.model.parameters import Slot

_SCALES = ("weight_scale", "weight_scale_inv")
_INPUT_SCALES = ("input_scale", "activation_scale")


class Reader:
    def __init__(self, folder: Folder) -> None:
        self.path = folder.path
        self.entries: dict[str, Entry] = {}
        self._records: dict[str, tuple[Record, File]] = {}
        self._tables: dict[str, TableRecord] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        shards = folder.shards()
        # Whether `save_checkpoint` wrote it.
        self.is_ours = all(KEY in shard.metadata for shard in shards)
        for shard in shards:
            for key, entry in shard.entries.items():
                if (first := self.entries.setdefault(plain_name(key), entry)) is not entry:
                    raise ValueError(
                        f"{first} is there again as {entry}. The files are not of one "
                        "checkpoint: download or save it again."
                    )
            records, tables = read_records(folder, shard)
            self._records |= records
            self._tables |= tables
            self._dtypes |= read_dtypes(shard)
        if not self.entries:
            raise ValueError(f"The checkpoint in {self.path} has no tensors. Save it again.")
        # The `take` methods remove an entry from here, which leaves those that the model lacks.
        self.unused = dict(self.entries)
        entries = self.entries.values()
        quantized = (x for x in entries if x.dtype not in FLOATS and len(x.shape) > 1)
        self.layout = read_layout(folder, shards[0], str(next(quantized, next(iter(entries)))))

    def take(self, key: str) -> Entry:
        self.unused.pop(key, None)
        return self.entries[key]

    def is_fp8(self, key: str) -> bool:
        dtype = self.entries[key].dtype
        return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize == 1

    def float_dtype(self, key: str) -> torch.dtype | None:
        """The dtype that a float tensor had in the model that was saved, if the file tells."""
        if key in self._dtypes:
            return self._dtypes[key]
        # With no record, a quantized weight is taken to have had the dtype of its bias.
        found = (self.entries.get(name) for name in (key, join(owner(key), "bias")))
        return next((dtype for x in found if x for dtype in FLOATS if dtype == x.dtype), None)

    def take_weights(self, slots: Mapping[str, Slot]) -> dict[str, SavedWeight]:
        """The FP8 weights under these keys, which are for these slots, each one checked."""
        forms = self.layout.forms_of({owner(key): slot for key, slot in slots.items()})
        return {key: self._weight(key, forms[owner(key)]) for key in slots}

    def take_table(self, key: str) -> SavedTable | SavedWeight | None:
        """The packed table under a key, if the metadata says that it is one.

        One that was tied to an FP8 head comes back as that head's weight.
        """
        if key not in self._tables:
            return None
        table = SavedTable(self.take(key), self._tables[key])
        table.check()
        if key not in self._records:
            return table
        form = self._records[key][0].form
        weight = SavedWeight(
            *table.data_and_scale(form.scheme.weight.granularity == "rowwise"),
            self._extra(key, "input_scale") if form.has_input_scale else None,
            form.scheme,
            fnuz=self._fnuz(key),
            is_table=True,
        )
        weight.check()
        return weight

    def take_copy(self, key: str) -> SavedWeight | None:
        """The quantized weight in the extras, if the shard has its float values instead."""
        if key not in self._records or not self._records[key][0].in_extras:
            return None
        record, entry = self._records[key][0], self.take(key)
        weight = SavedWeight(
            self._extra(key, "data"),
            self._extra(key, "scale"),
            self._extra(key, "input_scale") if record.form.has_input_scale else None,
            record.form.scheme,
            record.transposed,
            self._fnuz(key),
        )
        weight.check()
        values = entry.read()
        if values.dtype not in FLOATS or not same(weight.values(values.dtype), values):
            raise ValueError(
                f"{entry} differs from its FP8 form, {weight}. One of the files was changed "
                "after the save: save the checkpoint again."
            )
        return weight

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
        if key in self._records:
            recorded = self._records[key][0].form
            if config_group(recorded) != config_group(form):
                raise ValueError(
                    f"{data} was saved with another scheme ({recorded.scheme}) than "
                    f"{self.layout.path} gives. Use the config that was saved with it."
                )
            form = recorded
        scale = self._take_scale(key, _SCALES)
        input_scale = self._take_scale(key, _INPUT_SCALES) if form.has_input_scale else None
        weight = SavedWeight(data, scale, input_scale, form.scheme, fnuz=self._fnuz(key))
        weight.check()
        return weight

    def _take_scale(self, key: str, spellings: tuple[str, ...]) -> Entry:
        names = [join(owner(key), spelling) for spelling in spellings]
        for name in names:
            if name in self.entries:
                return self.take(name)
        raise ValueError(
            f"{self.entries[key]} has no scale: the checkpoint lacks {names[0]!r} (or "
            f"{names[1]!r}). Download or export it again."
        )

    def _fnuz(self, key: str) -> tuple[Entry, Entry] | None:
        if key in self._records and self._records[key][0].fnuz:
            return self._extra(key, "fnuz_positions"), self._extra(key, "fnuz_bytes")
        return None

    def _extra(self, key: str, part: str) -> Entry:
        file, name = self._records[key][1], f"{key}.{part}"
        if name not in file.entries:
            raise ValueError(f"{file.path} lacks {name!r}. Save the checkpoint again.")
        return file.entries[name]


def same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Equal, where NaN equals NaN."""
    if first.shape != second.shape:
        return False
    return bool(((first == second) | ((first != first) & (second != second))).all())
