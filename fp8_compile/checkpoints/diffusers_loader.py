"""The quantizer through which diffusers loads a model.

It serves `from_pretrained`, and diffusers' own methods for a folder that `save_pretrained` wrote.
Importing this module imports diffusers.
"""

import enum
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor, nn

from fp8_compile.checkpoints import key_mapping, streaming
from fp8_compile.checkpoints.configs import DIFFUSERS_QUANTIZATION
from fp8_compile.checkpoints.converted import Saved, read
from fp8_compile.checkpoints.files import Entry
from fp8_compile.checkpoints.reader import Reader
from fp8_compile.checkpoints.saved_weight import FLOATS
from fp8_compile.checkpoints.unused import unplaced
from fp8_compile.config.options import Options
from fp8_compile.model.quantize import Step
from fp8_compile.stored.base import StoredTensor


@dataclass(frozen=True)
class Request:
    """What `from_pretrained` was given. diffusers drops a config argument if the folder has one."""

    options: Options | None = None
    # Unless the user asked for the options, an FP8 checkpoint is loaded as it is.
    is_asked: bool = False
    hub: Mapping[str, Any] = field(default_factory=dict)


REQUEST: ContextVar[Request | None] = ContextVar("request", default=None)


class _Method(enum.StrEnum):
    OURS = DIFFUSERS_QUANTIZATION["quant_method"]


class Config(QuantizationConfigMixin):
    """It only selects the quantizer. The shards' metadata describes the weights."""

    def __init__(self, **_: Any) -> None:
        self.quant_method = _Method.OURS

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()


class DiffusersLoader(DiffusersQuantizer):
    is_serializable = is_trainable = use_keep_in_fp32_modules = True
    supports_parallel_loading = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._request = REQUEST.get() or Request()
        self._options, self._open_files = self._request.options, ExitStack()
        self._reader: Reader | None = None
        self._sources: dict[str, Saved] = {}
        self._steps: dict[str, Step] = {}

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError(
                "diffusers cannot load quantized weights straight to disk. Load the model on the "
                "CPU, and call enable_group_offload with offload_to_disk_path."
            )

    def maybe_update_loaded_keys(self, loaded_keys: list[str], files: Sequence[Any]) -> list[str]:
        if str(files[0]).endswith(".safetensors"):
            self._reader = streaming.open_files(files, self._request.hub, self._open_files)
        # The scales are taken out once the model shows which ones belong to its weights.
        self._loaded_keys = list(loaded_keys)
        return self._loaded_keys

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        if reader := self._reader:
            routes = key_mapping.to_model(model, [], reader.entries)
            self._sources = streaming.take_sources(model, reader, routes)
            scales = reader.entries.keys() - self._sources.keys() - set(unplaced(reader))
            self._loaded_keys[:] = [key for key in self._loaded_keys if key not in scales]
            if reader.is_quantized and not self._request.is_asked:
                self._options = None
        if self._options is not None:
            self._steps = streaming.steps_by_name(model, self._options)

    def maybe_update_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """Put blanks in the place of a shard's tensors, so that its mapped pages are never read."""
        blanks = {}
        for key, tensor in state_dict.items():
            if saved := self._sources.get(key):
                is_float = not isinstance(saved, Entry) or saved.dtype in FLOATS
                dtype = torch.float32 if is_float else tensor.dtype
                blanks[key] = torch.empty(saved.shape, dtype=dtype, device="meta")
        return state_dict | blanks

    def check_if_quantized_param(
        self, model: Any, value: Tensor, name: str, *_: Any, **__: Any
    ) -> bool:
        if name not in self._sources and value.is_floating_point() and value.dtype not in FLOATS:
            raise ValueError(
                f"{name!r} is {value.dtype} in a pickle or under an outdated key, so its scale "
                "cannot be found. Save the checkpoint as safetensors with today's diffusers."
            )
        return name in self._sources

    def check_quantized_param_shape(self, name: str, ours: Tensor, theirs: Tensor) -> None:
        raise ValueError(
            f"{self._sources[name]} has shape {list(theirs.shape)}, and the model's has "
            f"{list(ours.shape)}. Use the config that was saved with these tensors."
        )

    def create_quantized_param(
        self, model: Any, blank: Tensor, name: str, device: Any, *_: Any, **__: Any
    ) -> None:
        """diffusers has given `blank` the dtype that the tensor is to have."""
        values = read(self._sources[name], torch.device(device), blank.dtype)
        values = streaming.apply_step(self._steps.get(name), values)
        path, _dot, last = name.rpartition(".")
        module = model.get_submodule(path)
        if isinstance(old := getattr(module, last), nn.Parameter):
            values = nn.Parameter(
                values, old.requires_grad and not isinstance(values, StoredTensor)
            )
        setattr(module, last, values)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self._open_files.close()
        streaming.finish(model, self._options)
        # diffusers leaves this object on the model, and models are copied and pickled.
        self._reader, self._sources, self._steps = None, {}, {}
        self._request, self._options = Request(), None
        kept = {key: x for key, x in model.config.items() if key != "quantization_config"}
        model._internal_dict = type(model.config)(kept)
