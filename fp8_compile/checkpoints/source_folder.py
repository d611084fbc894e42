"""The folder that `convert` reads: where it is, which model it describes, and its other files."""

import glob
import importlib
import os
import shutil
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fp8_compile.checkpoints.files import CONFIG, Folder
from fp8_compile.checkpoints.streaming import fetcher

# The weights in all their forms, by their paths in the model's folder. A subfolder may hold a small
# module of its own, as in sentence-transformers, and that is copied.
_WEIGHTS = (
    *(f"{stem}*.safetensors*" for stem in ("model", "diffusion_pytorch_model", "consolidated")),
    *("pytorch_model*.bin*", "diffusion_pytorch_model*.bin*", "tf_model*", "flax_model*"),
    *(f"*.{x}" for x in ("ckpt", "gguf", "onnx", "onnx_data", "ot", "pth", "tflite")),
    *(f"{x}/*" for x in ("checkpoint-*", "coreml", "metal", "onnx", "openvino", "original")),
    "optimizer.pt",
)


def open_source(source: str, subfolder: str, revision: str | None) -> Folder:
    """A local folder, or a snapshot of the hub whose shards are downloaded as they are opened."""
    path = Path(os.path.expanduser(source))
    if source and path.exists():
        if revision is not None:
            raise ValueError(f"{source} is a local path, and only the hub has revisions.")
        return Folder(path / subfolder if path.is_dir() else path)
    import huggingface_hub

    start = f"{glob.escape(subfolder.strip('/'))}/" if subfolder else ""
    try:
        # The config comes first, so that a whole pipeline is not downloaded by mistake.
        huggingface_hub.hf_hub_download(source, CONFIG, subfolder=subfolder, revision=revision)
        snapshot = huggingface_hub.snapshot_download(
            source,
            revision=revision,
            allow_patterns=f"{start}*",
            ignore_patterns=[start + pattern for pattern in _WEIGHTS],
        )
    except (ValueError, OSError, huggingface_hub.errors.EntryNotFoundError) as error:
        raise ValueError(
            f"{source!r} is not a folder here, and the hub gave no {start}{CONFIG} for it "
            f"({str(error).strip().splitlines()[0]}). Check the name, log in for a gated model, "
            "or give --subfolder for a part of a pipeline."
        ) from None
    path = Path(snapshot, subfolder)
    return Folder(path, fetcher(path, {"repo_id": source}))


def blank_model(folder: Folder, trust_remote_code: bool) -> nn.Module:
    """The model that the folder's config describes, on the meta device."""
    config = folder.json(CONFIG)
    if not config.keys() & {"_class_name", "model_type"}:
        if folder.has("model_index.json"):
            advice = "It is a pipeline: convert one of its models, as with --subfolder transformer."
        elif folder.has("adapter_config.json"):
            advice = "It holds adapters: merge them into their model first, or convert that model."
        else:
            advice = "Give a folder that save_pretrained wrote."
        raise ValueError(f"{folder.path} has no {CONFIG} that names a kind of model. {advice}")
    with torch.device("meta"):
        if "_class_name" in config:
            return _named_class("diffusers", config["_class_name"]).from_config(config)
        return _blank_transformers_model(folder.path, config, trust_remote_code)


def _blank_transformers_model(path: Path, given: dict[str, Any], trust_remote_code: bool) -> Any:
    import transformers

    own_classes = [name for name in given.get("auto_map", {}) if name.startswith("AutoModel")]
    if own_classes and not (
        trust_remote_code or given["model_type"] in transformers.CONFIG_MAPPING
    ):
        raise ValueError(
            f"The model in {path} is built by code that comes with it. Read that code, and give "
            "--trust-remote-code to run it."
        )
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
    if own_classes and trust_remote_code:
        # The longest name is that of the class with a head.
        auto = _named_class("transformers", max(own_classes, key=len))
        return auto.from_config(config, trust_remote_code=True)
    if not config.architectures:
        raise ValueError(
            f"{path / CONFIG} does not name the model's class. Add one, as in "
            '"architectures": ["LlamaForCausalLM"].'
        )
    return _named_class("transformers", config.architectures[0])(config)


def _named_class(library: str, name: object) -> Any:
    found = getattr(importlib.import_module(library), str(name), None)
    if not (isinstance(found, type) and (issubclass(found, nn.Module) or "AutoModel" in str(name))):
        raise ValueError(
            f"The installed {library} has no model class {name!r}. Upgrade it, or correct {CONFIG}."
        )
    return found


def copy_other_files(folder: Folder, read: set[Path], target: Path) -> list[str]:
    """Copy all but the weights and the config. Returns the names of unread weights' files."""
    left_out = []
    for parent, folders, names in os.walk(folder.path):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            name = path.relative_to(folder.path).as_posix()
            # vLLM reads every safetensors file beside the shards.
            is_beside = "/" not in name and name.endswith(".safetensors")
            if is_beside or any(fnmatchcase(name, pattern) for pattern in _WEIGHTS):
                is_read = path in read or name.endswith(".index.json")
                left_out += [] if is_read else [name.partition("/")[0]]
            elif name != CONFIG:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder.locate(name), target / name)
    return sorted(set(left_out))
