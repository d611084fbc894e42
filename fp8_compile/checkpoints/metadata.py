"""The metadata that a save adds to each shard, which only this package reads.

Every later release must read what is written here: change it only under a new version.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import torch

from fp8_compile.checkpoints.files import File, Folder, parse_object
from fp8_compile.checkpoints.quantization_config import Form, parse_block, parse_bound
from fp8_compile.checkpoints.saved_weight import FLOATS
from fp8_compile.config.errors import check_bool
from fp8_compile.config.recipes import parse_recipe
from fp8_compile.config.row_formats import FORMATS, layout_of
from fp8_compile.config.weight_format import Scheme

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


def to_metadata(
    records: Mapping[str, Record],
    tables: Mapping[str, TableRecord],
    dtypes: Mapping[str, torch.dtype],
    extras: str | None,
    has_original_keys: bool,
) -> dict[str, str]:
    weights = {
        name: {
            "recipe": asdict(record.form.scheme.recipe),
            "block": record.form.scheme.block,
            "block_inputs": record.form.scheme.block_inputs,
            "input_bound": record.form.scheme.input_bound,
            "has_input_scale": record.form.has_input_scale,
            **{flag: getattr(record, flag) for flag in _FLAGS},
        }
        for name, record in records.items()
    }
    stacks = {name: rows for name, x in records.items() if (rows := x.form.scheme.matrix_rows)}
    for name, rows in stacks.items():
        weights[name]["matrix_rows"] = rows
    ours = {
        "version": 2 if stacks or has_original_keys else 1,
        "extras": extras,
        "weights": weights,
    }
    if tables:
        ours["tables"] = {name: asdict(record) for name, record in tables.items()}
    names = {key: str(dtype).removeprefix("torch.") for key, dtype in dtypes.items()}
    return {"format": "pt", KEY: json.dumps(ours), DTYPES_KEY: json.dumps(names)}


def version_of(shard: File) -> int | None:
    """The version of our metadata, or None for a file of another tool."""
    if KEY not in shard.metadata:
        return None
    where = f"The {KEY!r} metadata of {shard.path}"
    if (version := parse_object(shard.metadata[KEY], where).get("version")) not in VERSIONS:
        raise ValueError(
            f"{where} has version {version!r}, and this release reads the versions "
            f"{list(VERSIONS)}. Upgrade fp8_compile."
        )
    return version


def read_dtypes(shard: File) -> dict[str, torch.dtype]:
    """The float dtype that each quantized weight and packed table of a shard stood for."""
    where = f"The {DTYPES_KEY!r} metadata of {shard.path}"
    names = parse_object(shard.metadata.get(DTYPES_KEY, "{}"), where)
    return _parse_each(_FLOATS.__getitem__, names, where)


def read_records(
    folder: Folder, shard: File
) -> tuple[dict[str, tuple[Record, File]], dict[str, TableRecord]]:
    """The record and the extras file of each weight in a shard, and the record of each table."""
    if version_of(shard) is None:
        return {}, {}
    where = f"The {KEY!r} metadata of {shard.path}"
    ours = parse_object(shard.metadata[KEY], where)
    weights, tables, name = ours.get("weights"), ours.get("tables", {}), ours.get("extras")
    if not (
        isinstance(weights, dict) and isinstance(tables, dict) and isinstance(name, str | None)
    ):
        raise ValueError(f"{where} is damaged. Save the checkpoint again.")
    records, packed = (
        _parse_each(_parse_weight, weights, where),
        _parse_each(_parse_table, tables, where),
    )
    in_extras = next((key for key, x in records.items() if x.in_extras or x.fnuz), None)
    extras = shard if name is None else folder.open(name, in_extras)
    return {key: (record, extras) for key, record in records.items()}, packed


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
