"""The config files of a checkpoint: what a save writes, and what a load gives back to the model."""

import importlib
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from fp8_compile.checkpoints.files import CONFIG, DIFFUSERS_STEM, Folder, write_json
from fp8_compile.checkpoints.model_state import is_diffusers, is_hugging_face, without_peft
from fp8_compile.model.parameters import plain_name

GENERATION_CONFIG = "generation_config.json"
# With this, diffusers reads the shards through our quantizer, or refuses them if it has none.
DIFFUSERS_METHOD = "fp8_compile"
DIFFUSERS_QUANTIZATION = {"quant_method": DIFFUSERS_METHOD}

_QUANTIZATION = "quantization_config"
# These keys describe the files that a model was loaded from, so a save does not copy them.
_STORAGE_KEYS = (_QUANTIZATION, "compression_config", "transformers_weights")
# transformers looks for the weights under this name, and so fails with an error that shows it.
_NOT_FOR_TRANSFORMERS = "use-fp8_compile.load_checkpoint-with-the-saved-wrapper.safetensors"


def diffusers_files(folder: Path) -> list[str]:
    """The weight files that diffusers has saved in a folder. A save keeps them and their config."""
    return sorted(path.name for path in folder.glob(f"{DIFFUSERS_STEM}*"))


def can_describe_weights(model: nn.Module, folder: Path) -> bool:
    """Whether the config may have a `quantization_config`. diffusers refuses to read ours."""
    return not (is_diffusers(without_peft(model)) or diffusers_files(folder))


def stage_configs(model: nn.Module, folder: Path, staged: Path, stem: str) -> dict[str, Any]:
    """Write what goes beside the config of `model` in `staged`, and return that config.

    The checkpoint is to go in `folder`, in files whose names start with `stem`.
    """
    files, base = Folder(folder), without_peft(model)
    owns_config = (is_hugging_face(base) or is_diffusers(base)) and not diffusers_files(folder)
    is_replaced = stem == DIFFUSERS_STEM or files.has_notice() or owns_config
    present = {} if is_replaced else files.json(CONFIG)
    if is_hugging_face(base):
        config = _transformers_config(base, staged)
        if base.can_generate():
            write_json(staged / GENERATION_CONFIG, _generation_settings(base))
    else:
        config = json.loads(base.to_json_string()) if is_diffusers(base) else dict(present)
    for part in (config, config.get("text_config")):
        if isinstance(part, dict):
            for key in _STORAGE_KEYS:
                part.pop(key, None)
    if present and diffusers_files(folder):
        config = _shared_config(base, config, present, folder)
    if "model_type" in config and _has_renamed_keys(model, config):
        config["transformers_weights"] = _NOT_FOR_TRANSFORMERS
    return config


def drop_quantization(model: Any) -> None:
    """Keep a transformers model's config from describing the files that it was loaded from."""
    for config in (model.config, model.config.get_text_config()):
        vars(config).pop(_QUANTIZATION, None)


def _transformers_config(model: Any, staged: Path) -> dict[str, Any]:
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [type(model).__name__]
    config["dtype"] = str(model.dtype).removeprefix("torch.")
    for part in (model.config, model):
        # The config of a model that brings its own code names files that must lie beside it.
        if getattr(part, "_auto_class", None) is not None:
            code = importlib.import_module("transformers.dynamic_module_utils")
            code.custom_object_save(part, staged, config=config)
    return config


def _generation_settings(model: Any) -> dict[str, Any]:
    settings = json.loads(model.generation_config.to_json_string())
    try:
        _generation_config(model, settings)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"The model's generation_config could not be read back ({error}). Correct it, and "
            "save again."
        ) from None
    return _without_unreadable_keys(settings)


def _without_unreadable_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers fails on `compile_config`, and `_from_model_config` drops custom settings."""
    return {k: x for k, x in settings.items() if k not in ("compile_config", "_from_model_config")}


def _generation_config(model: Any, settings: dict[str, Any]) -> Any:
    return type(model.generation_config).from_dict(_without_unreadable_keys(settings))


def _shared_config(
    model: nn.Module, config: dict[str, Any], present: dict[str, Any], folder: Path
) -> dict[str, Any]:
    """The folder's config, which must describe both `model` and the diffusers weights there."""
    parameters = inspect.signature(type(model).__init__).parameters
    # A config that an older release of diffusers wrote lacks the newer arguments.
    defaults = {
        name: json.loads(json.dumps(x.default, default=str)) for name, x in parameters.items()
    }
    theirs = defaults | present
    compared = (key for key in config if not key.startswith("_"))
    if unlike := [key for key in compared if config[key] != theirs.get(key)]:
        raise ValueError(
            f"{folder} holds {diffusers_files(folder)[0]}, whose {CONFIG} differs from this "
            f"model's in {unlike[:4]}. One config cannot describe both: save to another folder."
        )
    quantization = present.get(_QUANTIZATION)
    if quantization == DIFFUSERS_QUANTIZATION:
        raise ValueError(
            f"{folder} holds FP8 weights that save_pretrained wrote. Replace them with "
            "save_pretrained, or save to another folder."
        )
    if isinstance(quantization, dict) and quantization.get("quant_method") == "compressed-tensors":
        # diffusers does not know this method, so it describes the checkpoint that is replaced.
        return {key: x for key, x in present.items() if key != _QUANTIZATION}
    return present


def _has_renamed_keys(model: nn.Module, config: dict[str, Any]) -> bool:
    """Whether a wrapper or adapters rename the tensors of the transformers model in `config`.

    transformers would not find them, and would give the model random weights.
    """
    if any(fqn.endswith(".base_layer") for fqn, _ in model.named_modules()):
        return True
    fqn, inner = next(((n, x) for n, x in model.named_modules() if is_hugging_face(x)), ("", model))
    # A module may hold a base model under the name that transformers' own heads use for it.
    is_whole = type(inner).__name__ in (config.get("architectures") or ())
    return bool(fqn) and (is_whole or plain_name(fqn) != inner.base_model_prefix)


def read_configs(
    model: nn.Module, files: Folder, has_fp8: bool, notes: list[str]
) -> Callable[[], None]:
    """Read the folder's configs, and return a function that applies them to `model`."""
    base, generation = without_peft(model), None
    if is_hugging_face(base) and base.can_generate() and files.has(GENERATION_CONFIG):
        settings = files.json(GENERATION_CONFIG)
        try:
            generation = _generation_config(base, settings)
        except (ValueError, TypeError) as error:
            notes.append(
                f"transformers refuses {files.path / GENERATION_CONFIG} ({error}), so the model "
                "keeps its own generation settings. Correct the file, and load again."
            )

    def apply() -> None:
        if generation is not None:
            generation.compile_config = getattr(base.generation_config, "compile_config", None)
            base.generation_config = generation
        if is_hugging_face(base) and not has_fp8:
            # Otherwise `save_pretrained` would describe the float weights as quantized.
            drop_quantization(base)

    return apply
