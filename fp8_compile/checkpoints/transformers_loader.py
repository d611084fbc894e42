"""The quantizer through which transformers loads a model for `from_pretrained`.

Importing this module imports transformers.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer

from fp8_compile.checkpoints import configs, key_mapping, streaming
from fp8_compile.checkpoints.carried_scales import Carried
from fp8_compile.checkpoints.converted import Saved
from fp8_compile.checkpoints.files import Entry
from fp8_compile.checkpoints.reader import Reader
from fp8_compile.checkpoints.unused import unplaced
from fp8_compile.compat.hugging_face import Loader
from fp8_compile.config.options import Options
from fp8_compile.model.quantize import Step


@dataclass(frozen=True)
class _Unread:
    """Stands in for a slice of a safetensors file, which transformers reads with `[...]`."""

    saved: Saved
    dtype: torch.dtype

    def __getitem__(self, _: object) -> Tensor:
        if isinstance(self.saved, Entry):
            return self.saved.read()
        return self.saved.read(torch.device("cpu"), self.dtype)


class TransformersLoader(Loader, HfQuantizer):
    is_trainable = True

    def __init__(
        self, options: Options, is_asked: bool, hub: Mapping[str, Any], open_files: ExitStack
    ) -> None:
        """Unless the user `is_asked` for the options, an FP8 checkpoint is loaded as it is."""
        # With `pre_quantized` off, transformers reads one parameter at a time.
        super().__init__(SimpleNamespace(quant_method="fp8_compile"), pre_quantized=False)
        self.options: Options | None = options
        self._is_asked, self._hub, self._open_files = is_asked, hub, open_files
        self._reader: Reader | None = None
        self._steps: dict[str, Step] = {}
        # The names of the parameters that will take one byte for each element.
        self._small: set[str] = set()

    def is_serializable(self) -> bool:
        return True

    def preprocess_model(self, model: Any, checkpoint_files: Sequence[str], **_: Any) -> None:
        if checkpoint_files[0].endswith(".safetensors"):
            self._reader = streaming.open_files(checkpoint_files, self._hub, self._open_files)
        elif getattr(model.config, "quantization_config", None):
            raise ValueError(
                f"{checkpoint_files[0]} is a quantized checkpoint in a pickle. Convert it to "
                "safetensors, or load the float model."
            )
        if (reader := self._reader) and reader.is_quantized:
            self.options = self.options if self._is_asked else None
            fp8 = filter(reader.is_fp8, reader.entries)
            routes = key_mapping.to_model(model, key_mapping.loading_steps(model), fp8)
            self._small = {*routes.renamed.values(), *(x.first_result for x in routes.conversions)}
        if self.options is not None:
            self._steps = streaming.steps_by_name(model, self.options)
            self._small |= {name for name, step in self._steps.items() if step.form}

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 1 if param_name in self._small else param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._steps and self._steps[param_name].form is not None

    def get_quantize_ops(self) -> "TransformersLoader":
        return self

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, Tensor]:
        """transformers calls this with each parameter that it has read, converted and placed."""
        return {
            name: streaming.apply_step(self._steps.get(name), x[0] if isinstance(x, list) else x)
            for name, x in tensors.items()
        }

    def load(self, original: Callable[..., Any], model: Any, files: Any, settings: Any) -> Any:
        steps, blanks = list(settings.weight_mapping or ()), model.state_dict(keep_vars=True)
        if self._reader is None:
            info, offloaded = original(model, None, files, settings)
        else:
            own = key_mapping.own_steps(model)
            used = (
                steps + own if self._reader.has_original_keys else key_mapping.split_steps(steps)[0]
            )
            state = self._state_dict(model, self._reader, used, settings.dtype)
            converters = key_mapping.split_steps(used)[1]
            for step in converters:
                step.operations = list(map(Carried, step.operations))
            # Given the files, transformers would read weights that it offloads straight from them.
            info, offloaded = original(model, state, None, replace(settings, weight_mapping=used))
            for step in converters:
                step.operations = [carried.op for carried in step.operations]
            model._weight_conversions = [step for step in steps if step.was_used()]
            if not self._reader.has_original_keys:
                model._weight_conversions = None
        _note_wrong_shapes(model, blanks, info)
        return info, offloaded

    def _state_dict(
        self, model: Any, reader: Reader, steps: Sequence[Any], dtype: torch.dtype
    ) -> dict[str, _Unread]:
        routes = key_mapping.to_model(model, steps, reader.entries)
        sources = streaming.take_sources(model, reader, routes)
        # transformers reports the keys that have no place in the model.
        sources |= {key: reader.entries[key] for key in unplaced(reader)}
        return {key: _Unread(saved, dtype) for key, saved in sources.items()}

    def postprocess_model(self, model: Any, **_: Any) -> None:
        configs.drop_quantization(model)
        streaming.finish(model, self.options)


def _note_wrong_shapes(model: Any, blanks: Mapping[str, Tensor], info: Any) -> None:
    """transformers skips this check under a quantizer, whose tensors are often packed."""
    for name, loaded in model.state_dict(keep_vars=True).items():
        if isinstance(loaded, Tensor) and loaded.shape != blanks[name].shape:
            info.mismatched_keys.add((name, loaded.shape, blanks[name].shape))
            path, _, last = name.rpartition(".")
            setattr(model.get_submodule(path), last, blanks[name])
