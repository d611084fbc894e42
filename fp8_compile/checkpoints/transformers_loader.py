"""The quantizer through which transformers loads a model for `from_pretrained`.

Importing this module imports transformers.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer

from fp8_compile.checkpoints import configs, key_mapping, streaming
from fp8_compile.checkpoints.carried_scales import Carried
from fp8_compile.checkpoints.files import Entry
from fp8_compile.checkpoints.reader import Saved
from fp8_compile.compat.hugging_face import Loader


@dataclass(frozen=True)
class _Unread:
    """Stands in for a slice of a safetensors file, which transformers reads with `[...]`."""

    saved: Saved
    dtype: torch.dtype

    def __getitem__(self, _: object) -> Tensor:
        if isinstance(self.saved, Entry):
            return self.saved.read()
        return self.saved.load(torch.device("cpu"), self.dtype)


class TransformersLoader(Loader, HfQuantizer):
    is_trainable = True

    def __init__(self, request: streaming.Load) -> None:
        # With `pre_quantized` off, transformers reads one parameter at a time.
        super().__init__(SimpleNamespace(quant_method="fp8_compile"), pre_quantized=False)
        self._load = request
        # The names of the parameters that the checkpoint holds in FP8.
        self._fp8: set[str] = set()

    def is_serializable(self) -> bool:
        return True

    def preprocess_model(self, model: Any, checkpoint_files: Sequence[str], **_: Any) -> None:
        self._load.open(checkpoint_files)
        reader = self._load.reader
        if reader is None and getattr(model.config, "quantization_config", None):
            raise ValueError(
                f"{checkpoint_files[0]} is a quantized checkpoint in a pickle. Convert it to "
                "safetensors, or load the float model."
            )
        if reader and reader.is_quantized:
            fp8 = filter(reader.is_fp8, reader.entries)
            routes = key_mapping.to_model(model, key_mapping.loading_steps(model), fp8)
            self._fp8 = {*routes.renamed.values(), *(x.first_result for x in routes.conversions)}
        self._load.plan(model)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        is_small = param_name in self._fp8 or self._load.quantizes(param_name)
        return 1 if is_small else param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._load.quantizes(param_name)

    def get_quantize_ops(self) -> "TransformersLoader":
        return self

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, Tensor]:
        """transformers calls this with each parameter that it has read, converted and placed."""
        return {
            name: self._load.apply(name, x[0] if isinstance(x, list) else x)
            for name, x in tensors.items()
        }

    def load(self, original: Callable[..., Any], model: Any, files: Any, settings: Any) -> Any:
        steps, blanks = list(settings.weight_mapping or ()), model.state_dict(keep_vars=True)
        if (reader := self._load.reader) is None:
            info, offloaded = original(model, None, files, settings)
        else:
            used = key_mapping.split_steps(steps)[0]
            if reader.has_original_keys:
                used = steps + key_mapping.own_steps(model)
            sources = self._load.take_sources(model, used)
            # transformers reports the keys that have no place in the model.
            sources |= {key: reader.entries[key] for key in reader.unplaced()}
            state = {key: _Unread(saved, settings.dtype) for key, saved in sources.items()}
            converters = key_mapping.split_steps(used)[1]
            for step in converters:
                step.operations = list(map(Carried, step.operations))
            # Given the files, transformers would read weights that it offloads straight from them.
            info, offloaded = original(model, state, None, replace(settings, weight_mapping=used))
            for step in converters:
                step.operations = [carried.op for carried in step.operations]
            model._weight_conversions = [step for step in steps if step.was_used()]
            if not reader.has_original_keys:
                model._weight_conversions = None
        _note_wrong_shapes(model, blanks, info)
        return info, offloaded

    def postprocess_model(self, model: Any, **_: Any) -> None:
        configs.drop_quantization(model)
        self._load.finish(model)


def _note_wrong_shapes(model: Any, blanks: Mapping[str, Tensor], info: Any) -> None:
    """transformers skips this check under a quantizer, whose tensors are often packed."""
    for name, loaded in model.state_dict(keep_vars=True).items():
        if isinstance(loaded, Tensor) and loaded.shape != blanks[name].shape:
            info.mismatched_keys.add((name, loaded.shape, blanks[name].shape))
            path, _, last = name.rpartition(".")
            setattr(model.get_submodule(path), last, blanks[name])
