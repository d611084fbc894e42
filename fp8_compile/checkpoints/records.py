"""What `save_checkpoint` adds for `load_checkpoint` alone. docs/checkpoints.md gives the format.

Every later release must read what is written here: add to it only under a new version.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from fp8_compile.checkpoints.files import File, Folder, parse_object
from fp8_compile.checkpoints.layouts import Form, parse_block, parse_bound
from fp8_compile.errors import check_bool
from fp8_compile.recipes import parse_recipe
from fp8_compile.schemes import Scheme

KEY = "fp8_compile"
VERSION = 1
_FLAGS = ("in_extras", "transposed", "fnuz")


@dataclass(frozen=True)
class Record:
    form: Form
    # The shard has float values, for other readers. The FP8 data and scales are in the extras.
    in_extras: bool
    # The parameter is the transpose of the data.
    transposed: bool
    # The data was rounded from a fnuz type, and the extras have the bytes that this changed.
    fnuz: bool


def to_metadata(records: Mapping[str, Record], extras: str | None) -> dict[str, str]:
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
    ours = {"version": VERSION, "extras": extras, "weights": weights}
    return {"format": "pt", KEY: json.dumps(ours)}


def read_records(folder: Folder, shard: File) -> dict[str, tuple[Record, File]]:
    """For each weight of a shard, its record and the file with its extras."""
    if KEY not in shard.metadata:
        return {}
    where = f"The {KEY!r} metadata of {shard.path}"
    ours = parse_object(shard.metadata[KEY], where)
    if ours.get("version") != VERSION:
        raise ValueError(
            f"{where} has version {ours.get('version')!r}, and this release reads version "
            f"{VERSION}. Upgrade fp8_compile."
        )
    weights, name = ours.get("weights"), ours.get("extras")
    if not (isinstance(weights, dict) and isinstance(name, str | None)):
        raise ValueError(f"{where} is damaged. Save the checkpoint again.")
    records = {}
    for key, fields in weights.items():
        try:
            records[key] = _record(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{where} is damaged at {key!r} ({error!r}). Save the checkpoint again."
            ) from None
    needy = next((key for key, x in records.items() if x.in_extras or x.fnuz), None)
    extras = shard if name is None else folder.open(name, needy)
    return {key: (record, extras) for key, record in records.items()}


def _record(fields: Any) -> Record:
    recipe = parse_recipe(fields["recipe"])
    if recipe is None or recipe.output is None or recipe.output.right is None:
        raise ValueError("the recipe quantizes no weight")
    scheme = Scheme(
        recipe=recipe,
        block=None if fields["block"] is None else parse_block(fields["block"], "block"),
        block_inputs=check_bool("block_inputs", fields["block_inputs"]),
        input_bound=parse_bound(fields["input_bound"], "input_bound"),
    )
    form = Form(scheme, check_bool("has_input_scale", fields["has_input_scale"]))
    return Record(form, *(check_bool(flag, fields[flag]) for flag in _FLAGS))
