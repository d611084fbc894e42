"""Which key in a checkpoint holds each of a model's tensors."""

import importlib
from collections.abc import Collection, Mapping

from torch import nn

from fp8_compile.checkpoints.model_state import is_hugging_face

# The keys of a model that was saved inside DistributedDataParallel may all start with this.
_PARALLEL = "module."


def keys_for(model: nn.Module, names: Collection[str], keys: Collection[str]) -> dict[str, str]:
    """The key of each name, or the key that it would have where the checkpoint lacks it."""
    if all(x.startswith(_PARALLEL) for x in keys) and not any(x in keys for x in names):
        inner = keys_for(model, names, {key.removeprefix(_PARALLEL) for key in keys})
        return {name: _PARALLEL + key for name, key in inner.items()}
    found = _match(model, names, {key: key for key in keys})
    if is_hugging_face(model) and not all(key in keys for key in found.values()):
        renamed = _match(model, names, _as_transformers_renames(model, keys))
        return max(found, renamed, key=lambda each: sum(key in keys for key in each.values()))
    return found


def _match(model: nn.Module, names: Collection[str], keys: Mapping[str, str]) -> dict[str, str]:
    """Pair names with keys, adding or removing the base model's prefix if only one side has it."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    in_model, in_file = (any(x.startswith(prefix) for x in each) for each in (names, keys))
    found = {}
    for name in names:
        key = name
        if in_model != in_file:
            key = prefix + name if in_file else name.removeprefix(prefix)
        found[name] = keys.get(key, key)
    return found


def _as_transformers_renames(model: nn.Module, keys: Collection[str]) -> dict[str, str]:
    """Map each name in transformers' classes to its key, as `lm_head` to GPT-NeoX's `embed_out`.

    A tensor that transformers also splits, merges or permutes is not renamed.
    """
    try:
        mapping = importlib.import_module("transformers.conversion_mapping")
        loading = importlib.import_module("transformers.core_model_loading")
    except ImportError:  # Before version 5, its classes use the checkpoints' own names.
        return {key: key for key in keys}
    steps = mapping.get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    renamed = {}
    for key in keys:
        name, conversion = loading.rename_source_key(key, renamings, converters)
        renamed[key if conversion else name] = key
    return renamed
