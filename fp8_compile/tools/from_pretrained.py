"""`from_pretrained`: load a transformers or diffusers model with its weights in FP8."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fp8_compile.checkpoints import configs
from fp8_compile.checkpoints.files import STEM, Folder, index_name, single_name
from fp8_compile.checkpoints.streaming import Load
from fp8_compile.compat import hugging_face
from fp8_compile.config.options import parse_options

# The arguments that say how to reach the hub.
_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "token")
_REFUSED = {
    "quantization_config": "Give fp8_compile's options instead",
    "gguf_file": "Use a checkpoint in safetensors",
    "state_dict": "Load it without fp8_compile, and call quantize_",
    "use_flashpack": "Use a checkpoint in safetensors",
    **dict.fromkeys(
        ("tp_plan", "tp_size", "distributed_config", "parallel_config"),
        "Quantized weights cannot be sharded. Use device_map",
    ),
}


def from_pretrained(
    cls: Any,
    source: str | os.PathLike[str],
    options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """`cls.from_pretrained(source, **kwargs)`, with the weights that `quantize_` would give it.

    A float checkpoint is quantized tensor by tensor as it is read. An FP8 one keeps its bytes, and
    its float layers too unless `options` are given. `source` is a folder or a name on the hub.
    """
    bases = {(x.__module__.partition(".")[0], x.__name__) for x in getattr(cls, "__mro__", ())}
    if bases & {("transformers", "PreTrainedModel"), ("transformers", "_BaseAutoModelClass")}:
        load = _from_transformers
    elif bases & {("diffusers", "ModelMixin"), ("diffusers", "AutoModel")}:
        load = _from_diffusers
    else:
        raise ValueError(
            f"from_pretrained takes a model class of transformers or diffusers first, not {cls!r}. "
            "For a pipeline, load a component with subfolder= and pass it to the pipeline. For any "
            "other module, use load_checkpoint."
        )
    parsed, source = parse_options(options), os.path.expanduser(source)
    for name, advice in _REFUSED.items():
        if kwargs.get(name):
            raise ValueError(f"fp8_compile.from_pretrained does not take {name}. {advice}.")
    if not source:
        raise ValueError("The source is empty. Give a folder, or a model's name on the hub.")
    hub = {name: kwargs[name] for name in _HUB_ARGUMENTS if kwargs.get(name) is not None}
    if os.path.isdir(source):
        # The libraries' own error for a stopped save would not say how to mend it.
        Folder(Path(source)).refuse_notice()
    else:
        hub["repo_id"] = source
    with Load(parsed, options is not None, hub) as request:
        return load(cls, source, request, kwargs)


def _from_transformers(cls: Any, source: str, request: Load, kwargs: dict[str, Any]) -> Any:
    from fp8_compile.checkpoints.transformers_loader import TransformersLoader

    hugging_face.patch_transformers_loading()
    loader = TransformersLoader(request)
    return cls.from_pretrained(source, **kwargs | {"quantization_config": loader})


def _from_diffusers(cls: Any, source: str, request: Load, kwargs: dict[str, Any]) -> Any:
    import diffusers

    from fp8_compile.checkpoints import diffusers_loader

    folder = Path(source, kwargs.get("subfolder") or "")
    is_ours = any((folder / name(STEM)).exists() for name in (single_name, index_name))
    if is_ours and not configs.diffusers_files(folder):
        raise ValueError(
            f"save_checkpoint wrote {folder}, under names that diffusers does not look for. Read "
            "it with load_checkpoint. save_pretrained writes a folder for from_pretrained."
        )
    where = {name: kwargs.get(name) for name in (*_HUB_ARGUMENTS, "subfolder", "revision")}
    described = diffusers.UNet2DModel.load_config(source, **where).get("quantization_config")
    if described and (method := described.get("quant_method")) != configs.DIFFUSERS_METHOD:
        raise ValueError(
            f"diffusers would load {folder} with its quantizer {method!r}. "
            "Read an FP8 checkpoint with load_checkpoint, or start from the float one."
        )
    kwargs = kwargs | {"quantization_config": None if described else diffusers_loader.Config()}
    token = diffusers_loader.REQUEST.set(request)
    try:
        return cls.from_pretrained(source, **kwargs)
    finally:
        diffusers_loader.REQUEST.reset(token)
