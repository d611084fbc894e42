"""The quantizer through which diffusers loads a model.

It serves `from_pretrained`, and diffusers' own methods for a folder that `save_pretrained` wrote.
Importing this module imports diffusers.
"""

import enum
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor, nn

from fp8_compile.checkpoints import streaming
from fp8_compile.checkpoints.configs import DIFFUSERS_METHOD
from fp8_compile.checkpoints.files import Entry
from fp8_compile.checkpoints.reader import Saved
from fp8_compile.stored.base import FLOATS, StoredTensor

# The load that `from_pretrained` has begun. diffusers drops its config if the folder has one.
REQUEST: ContextVar[streaming.Load | None] = ContextVar("request", default=None)


class _Method(enum.StrEnum):
    OURS = DIFFUSERS_METHOD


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
        self._load = REQUEST.get() or streaming.Load(None, False, {})
        self._sources: dict[str, Saved] = {}

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError(
                "diffusers cannot load quantized weights straight to disk. Load the model on the "
                "CPU, and call enable_group_offload with offload_to_disk_path."
            )

    def maybe_update_loaded_keys(self, loaded_keys: list[str], files: Sequence[Any]) -> list[str]:
        self._load.open(files)
        # The scales are taken out once the model shows which ones belong to its weights.
        self._loaded_keys = list(loaded_keys)
        return self._loaded_keys

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self._sources = self._load.take_sources(model, [])
        if reader := self._load.reader:
            scales = reader.entries.keys() - self._sources.keys() - set(reader.unplaced())
            self._loaded_keys[:] = [key for key in self._loaded_keys if key not in scales]
        self._load.plan(model)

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
        saved = self._sources[name]
        values = self._load.apply(name, saved.load(torch.device(device), blank.dtype))
        path, _dot, last = name.rpartition(".")
        module = model.get_submodule(path)
        if isinstance(old := getattr(module, last), nn.Parameter):
            values = nn.Parameter(
                values, old.requires_grad and not isinstance(values, StoredTensor)
            )
        setattr(module, last, values)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self._load.finish(model)
        # diffusers leaves this object on the model, and models are copied and pickled.
        del self._load
        self._sources = {}
        kept = {key: x for key, x in model.config.items() if key != "quantization_config"}
        model._internal_dict = type(model.config)(kept)
