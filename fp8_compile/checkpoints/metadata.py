"""The metadata that a save adds to each shard, which only this package reads.

Every later release must read what is written here: change it only under a new version.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

import torch

from fp8_compile.checkpoints.files import File, Folder, parse_object
from fp8_compile.checkpoints.quantization_config import Form, parse_block, parse_bound
from fp8_compile.config.errors import check_bool
from fp8_compile.config.recipes import parse_recipe
from fp8_compile.config.row_formats import FORMATS, layout_of
from fp8_compile.config.weight_format import Scheme
from fp8_compile.stored.base import FLOATS

KEY = "fp8_compile"
# Version 2 may have stacked experts in the extras, and has a transformers model's original keys. A
# file that has neither is written as version 1.
VERSIONS = (1, 2)
# This key is optional, since the first files of version 1 lack it.
DTYPES_KEY = "fp8_compile.dtypes"
_FLOATS = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}
_FLAGS = ("in_extras", "transposed", "fnuz")

T = TypeVar("T")


@dataclass(frozen=True)
class Record:
    """How one quantized weight was saved. Its extras are tensors in a file that others ignore."""

    form: Form
    # The shard has float values, for other readers. The FP8 data and scales are in the extras.
    in_extras: bool
    # The parameter is the transpose of the data.
    transposed: bool
    # The data was rounded from a fnuz type, and the extras have the bytes that this changed.
    fnuz: bool


@dataclass(frozen=True)
class TableRecord:
    """The format and dimension of a packed table, which its bytes do not show."""

    format: str
    dim: int


@dataclass
class Metadata:
    """What one shard or several say about their quantized tensors, by key."""

    records: dict[str, Record] = field(default_factory=dict)
    tables: dict[str, TableRecord] = field(default_factory=dict)
    # The float dtype that each quantized weight and packed table stood for.
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)

    def update(self, other: "Metadata") -> None:
        self.records |= other.records
        self.tables |= other.tables
        self.dtypes |= other.dtypes

    def to_header(self, extras: str | None, has_original_keys: bool) -> dict[str, str]:
        has_stacks = any(record.form.scheme.matrix_rows for record in self.records.values())
        ours = {
            "version": 2 if has_stacks or has_original_keys else 1,
            "extras": extras,
            "weights": {key: _weight_fields(record) for key, record in self.records.items()},
        }
        if self.tables:
            ours["tables"] = {key: asdict(record) for key, record in self.tables.items()}
        names = {key: str(dtype).removeprefix("torch.") for key, dtype in self.dtypes.items()}
        return {"format": "pt", KEY: json.dumps(ours), DTYPES_KEY: json.dumps(names)}


def read_metadata(folder: Folder, shard: File) -> tuple[Metadata, int | None, File]:
    """A shard's metadata, its version or None for another tool's file, and its file of extras."""
    if KEY not in shard.metadata:
        return Metadata(), None, shard
    where = f"The {KEY!r} metadata of {shard.path}"
    ours = parse_object(shard.metadata[KEY], where)
    if (version := ours.get("version")) not in VERSIONS:
        raise ValueError(
            f"{where} has version {version!r}, and this release reads the versions "
            f"{list(VERSIONS)}. Upgrade fp8_compile."
        )
    weights, tables, name = ours.get("weights"), ours.get("tables", {}), ours.get("extras")
    if not (
        isinstance(weights, dict) and isinstance(tables, dict) and isinstance(name, str | None)
    ):
        raise ValueError(f"{where} is damaged. Save the checkpoint again.")
    found = Metadata(
        _parse_each(_parse_weight, weights, where), _parse_each(_parse_table, tables, where)
    )
    where = f"The {DTYPES_KEY!r} metadata of {shard.path}"
    names = parse_object(shard.metadata.get(DTYPES_KEY, "{}"), where)
    found.dtypes = _parse_each(_FLOATS.__getitem__, names, where)
    in_extras = next((key for key, x in found.records.items() if x.in_extras or x.fnuz), None)
    return found, version, shard if name is None else folder.open(name, in_extras)


def _weight_fields(record: Record) -> dict[str, Any]:
    scheme = record.form.scheme
    return {
        "recipe": asdict(scheme.recipe),
        "block": scheme.block,
        "block_inputs": scheme.block_inputs,
        "input_bound": scheme.input_bound,
        "has_input_scale": record.form.has_input_scale,
        **{flag: getattr(record, flag) for flag in _FLAGS},
        **({"matrix_rows": scheme.matrix_rows} if scheme.matrix_rows else {}),
    }


def _parse_each(parse: Callable[[Any], T], given: Mapping[str, Any], where: str) -> dict[str, T]:
    records = {}
    for key, fields in given.items():
        try:
            records[key] = parse(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{where} is damaged at {key!r} ({error!r}). Save the checkpoint again."
            ) from None
    return records


def _parse_table(fields: Any) -> TableRecord:
    format, dim = fields["format"], fields["dim"]
    if format not in FORMATS:
        raise ValueError(f"the format {format!r} is none of {list(FORMATS)}")
    if type(dim) is not int or dim <= 0 or dim % layout_of(format, dim).codec.dim_multiple:
        raise ValueError(f"no {format!r} row has dimension {dim!r}")
    return TableRecord(format, dim)


def _parse_weight(fields: Any) -> Record:
    recipe = parse_recipe(fields["recipe"])
    if recipe is None or recipe.output is None or recipe.output.right is None:
        raise ValueError("the recipe quantizes no weight")
    rows = fields.get("matrix_rows")
    if rows is not None and (type(rows) is not int or rows < 1):
        raise ValueError(f"no matrix has {rows!r} rows")
    scheme = Scheme(
        matrix_rows=rows,
        recipe=recipe,
        block=None if fields["block"] is None else parse_block(fields["block"], "block"),
        block_inputs=check_bool("block_inputs", fields["block_inputs"]),
        input_bound=parse_bound(fields["input_bound"], "input_bound"),
    )
    form = Form(scheme, check_bool("has_input_scale", fields["has_input_scale"]))
    return Record(form, *(check_bool(flag, fields[flag]) for flag in _FLAGS))
