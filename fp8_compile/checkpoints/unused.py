"""Errors and warnings for the tensors of a checkpoint that the model has no place for."""

from collections.abc import Collection

from fp8_compile.checkpoints.model_state import owner
from fp8_compile.checkpoints.reader import Reader
from fp8_compile.checkpoints.saved_weight import FLOATS
from fp8_compile.model.parameters import join

# These scales are for tensors that we keep in high precision or scale dynamically.
_IGNORED_SCALES = (
    *("k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale", "k_bias", "v_bias"),
    *("output_scale", "input_scale", "activation_scale", "input_scale_ub", "scale_input"),
)


def check_unused(reader: Reader, wanted: Collection[str]) -> list[str]:
    """Refuse a tensor that would change what a layer computes, and note the unused scales."""
    for key, entry in reader.unused.items():
        fqn, _, last = key.rpartition(".")
        parts = key.split(".")
        layers = {join(".".join(parts[:depth]), "weight") for depth in range(1, len(parts))}
        if not any(x in wanted for x in (*layers, join(fqn, "weight"))) or last in _IGNORED_SCALES:
            continue
        weight = reader.entries.get(join(owner(key), "weight"))
        if last.endswith("zero_point"):
            if not isinstance(entry.dtype, str) and not entry.read().float().any():
                continue
            fault = "is not zero, and zero points are not supported. Use a symmetric checkpoint"
        elif last.startswith("weight_scale") and weight is not None and weight.dtype in FLOATS:
            fault = f"is the scale of a weight that is {weight.dtype}. Export it compressed, as FP8"
        else:
            fault = (
                "belongs to a layer of the model that has no place for it. Build the model from "
                "the checkpoint's own config, or use a checkpoint with plain FP8 weights"
            )
        raise ValueError(f"{entry} {fault}.")
    scales = [key for key in reader.unused if key.rpartition(".")[2] in _IGNORED_SCALES]
    if not (scales := scales + reader.layout.notes):
        return []
    return [
        f"{first_few(scales)} in {reader.path} are not applied: the KV cache and the linears' "
        "outputs stay in high precision, and inputs follow the config's scheme."
    ]


def unplaced(reader: Reader) -> list[str]:
    """The unused keys, apart from scales."""
    return sorted(key for key in reader.unused if key.rpartition(".")[2] not in _IGNORED_SCALES)


def unplaced_note(reader: Reader) -> list[str]:
    if not (keys := unplaced(reader)):
        return []
    return [
        f"{first_few(keys)} in {reader.path} have no place in the model and are not loaded. "
        "Check that the model was built from the checkpoint's own config."
    ]


def first_few(names: Collection[str]) -> str:
    return f"{list(names)[:4]}" + (f" and {len(names) - 4} more" if len(names) > 4 else "")
