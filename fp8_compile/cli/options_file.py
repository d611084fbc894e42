"""Reads the options of `quantize_` from a JSON or YAML file."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fp8_compile.config.options import parse_options

MAX_BYTES = 10_000_000


def read_options(path: Path) -> dict[str, Any]:
    """The checked options. A file whose name ends in `.json` is JSON, and any other is YAML."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"It is over the limit of {MAX_BYTES} bytes.")
        is_json = path.suffix.lower() == ".json"
        options = json.loads(data, object_pairs_hook=_without_repeats) if is_json else _yaml(data)
        if not isinstance(options, dict):
            raise ValueError('It must map names to values, as in {"recipe": "rowwise"}.')
        parse_options(options)
    except (ValueError, OSError, RecursionError) as error:
        raise ValueError(f"Cannot use the options in {path}: {error}") from None
    return options


def _without_repeats(pairs: Sequence[tuple[Any, Any]]) -> dict[Any, Any]:
    """Both parsers would keep the last value of a repeated key, and say nothing."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key!r} is given more than once. Keep one, with a list if need be.")
    return dict(pairs)


def _yaml(data: bytes) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            _without_repeats([(str(key.value), value) for key, value in node.value])
            return super().construct_mapping(node, deep)

    try:
        return yaml.load(data, Loader)
    except yaml.YAMLError as error:
        advice = " Put quotes around a pattern that starts with *." if "alias" in str(error) else ""
        raise ValueError(f"It is not valid YAML ({error}).{advice}") from None
