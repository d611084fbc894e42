"""The patches that let transformers, diffusers, PEFT and Accelerate take quantized weights.

Each is made when its library is imported, and changes nothing for a model without such weights.
Each has a test in tests/compat/test_hugging_face.py that shows the library's behaviour without it.
In every function, `kind` is the class of quantized tensors.
"""

import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile.compat.modules import is_sharded
from fp8_compile.compat.patches import after_import

_MODEL_CLASSES = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
}
# In Accelerate's index of offloaded tensors, this key marks a quantized one.
_QUANTIZED = "fp8_compile"


def is_instance(module: object, library: str, name: str) -> bool:
    """Whether it is of a library's class. It cannot be unless the library is imported already."""
    return isinstance(module, getattr(sys.modules.get(library), name, ()))


def _wraps(module: str, path: str) -> Callable[[Callable[..., Any]], None]:
    """Have the decorated function take the place of `path` in a module, once that is imported.

    It gets the original as its first argument.
    """

    def decorate(replacement: Callable[..., Any]) -> None:
        def patch(imported: ModuleType) -> None:
            *owners, name = path.split(".")
            owner: Any = getattr(imported, owners[0], None) if owners else imported
            # An error here would keep another release of the library from being imported at all.
            if (original := getattr(owner, name, None)) is None:
                return

            @functools.wraps(original)
            def patched(*args: Any, **kwargs: Any) -> Any:
                return replacement(original, *args, **kwargs)

            is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
            setattr(owner, name, staticmethod(patched) if is_static else patched)

        after_import(module, patch)

    return decorate


def _by_name(function: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a call gave, with those for `**kwargs` among them."""
    given = dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    return given.pop("kwargs", {}) | given


def _unsharded_parameters(model: nn.Module) -> Iterator[Tensor]:
    # FSDP may hold a gathered FP8 weight in a module, and saves the float shards.
    for module in model.modules():
        yield from () if is_sharded(module) else module.parameters(recurse=False)


def patch_save_pretrained(kind: type, save: Callable[[Any, dict[str, Any]], None]) -> None:
    """Have `save` do the work of `save_pretrained` whenever that would write a quantized tensor.

    The libraries overwrite `config.json` before the weights, so a save of theirs that fails leaves
    old weights beside a config that does not describe them. Their hook for quantizers does not
    change that, and a model whose part was quantized would not have one.
    """

    def save_pretrained(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        given = _by_name(original, (model, *args), kwargs)
        state = given.get("state_dict")
        tensors = _unsharded_parameters(model) if state is None else state.values()
        # Of a model that has adapters, transformers saves only those.
        saves_adapters = hasattr(model, "get_adapter_state_dict") and getattr(
            model, "_hf_peft_config_loaded", False
        )
        if saves_adapters or not any(isinstance(tensor, kind) for tensor in tensors):
            return original(model, *args, **kwargs)
        return save(model, given)

    for module, name in _MODEL_CLASSES.items():
        _wraps(module, f"{name}.save_pretrained")(save_pretrained)


def patch_memory_footprint(kind: type, bytes_of: Callable[[Tensor], int]) -> None:
    """Have `get_memory_footprint` count a quantized weight's own bytes, and not its dtype's."""

    def footprint(original: Any, model: Any, *args: Any, **kwargs: Any) -> int:
        weights: Iterator[Any] = (
            weight for weight in model.parameters() if isinstance(weight, kind)
        )
        saved = sum(weight.nbytes - bytes_of(weight) for weight in weights)
        return original(model, *args, **kwargs) - saved

    for module, name in _MODEL_CLASSES.items():
        _wraps(module, f"{name}.get_memory_footprint")(footprint)


class Loader:
    """A quantizer for transformers that is passed as the `quantization_config` of a load.

    The registry of quantizers cannot serve: a checkpoint's own method, such as "fp8", would win.
    Nor can a quantizer read the files, which transformers maps and so keeps in memory.
    """

    is_done = False

    def load(self, original: Callable[..., Any], model: Any, files: Any, settings: Any) -> Any:
        """Fill the model by calling `original(model, state_dict, files, settings)`."""
        raise NotImplementedError

    def __deepcopy__(self, memo: object) -> "Loader":
        # The Auto classes copy their arguments.
        return self


@functools.cache
def patch_transformers_loading() -> None:
    """Have `from_pretrained` use a `Loader` that it is given."""

    @_wraps("transformers.modeling_utils", "get_hf_quantizer")
    def choose(
        original: Any, config: Any, given: Any, device_map: Any, *args: Any, **kw: Any
    ) -> Any:
        if isinstance(given, Loader):
            return given, config, device_map
        return original(config, given, device_map, *args, **kw)

    @_wraps("transformers.modeling_utils", "PreTrainedModel._load_pretrained_model")
    def load(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = _by_name(original, args, kwargs)
        loader = given["load_config"].hf_quantizer
        # The adapters of a PEFT folder are loaded by a second call.
        if not isinstance(loader, Loader) or loader.is_done:
            return original(*args, **kwargs)
        loader.is_done = True
        return loader.load(
            original, given["model"], given["checkpoint_files"], given["load_config"]
        )


def patch_diffusers_registry(method: str, classes: Callable[[], tuple[type, type]]) -> None:
    """Add a quantizer and its config to diffusers' tables, which have no function for that."""

    def register(auto: ModuleType) -> None:
        quantizer, config = classes()
        auto.AUTO_QUANTIZER_MAPPING[method] = quantizer
        auto.AUTO_QUANTIZATION_CONFIG_MAPPING[method] = config

    after_import("diffusers.quantizers.auto", register)


def patch_trainer(check: Callable[[nn.Module], None]) -> None:
    """Have `Trainer.train` call `check` on its model first. Evaluating and saving do not."""

    @_wraps("transformers.trainer", "Trainer.train")
    def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        check(trainer.model)
        return original(trainer, *args, **kwargs)


def patch_modules_to_save(make_trainable: Callable[[nn.Module], None]) -> None:
    """Call `make_trainable` on the copies that PEFT makes of layers that it trains in full."""

    @_wraps("peft.utils.other", "ModulesToSaveWrapper.update")
    def update(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        make_trainable(wrapper.modules_to_save)


def patch_disk_offload(kind: type) -> None:
    """Have Accelerate keep a quantized weight on disk as it is. It knows only NumPy's arrays."""

    def write(original: Any, weight: Any, name: str, folder: Any, *args: Any, **kw: Any) -> Any:
        if not isinstance(weight, kind) or folder is None:
            return original(weight, name, folder, *args, **kw)
        (index,) = (*args, *kw.values()) or (None,)
        torch.save(weight.detach().cpu(), os.path.join(folder, f"{name}.dat"))  # type: ignore[attr-defined]
        if index is not None:
            index[name] = {_QUANTIZED: True}
        return index

    _wraps("accelerate.utils.offload", "offload_weight")(write)
    _wraps("transformers.core_model_loading", "offload_weight")(write)

    @_wraps("accelerate.utils.offload", "load_offloaded_weight")
    def read(original: Any, weight_file: str, weight_info: dict[str, Any]) -> Any:
        if _QUANTIZED in weight_info:
            return torch.load(weight_file, weights_only=True)
        return original(weight_file, weight_info)


def patch_tied_addresses(kind: type, parts_of: Callable[[Any], list[Tensor]]) -> None:
    """Have Accelerate forget the address of a tied weight once that memory is freed.

    It would take any weight that is later read from disk to the same address for the tied one.
    """

    @_wraps("accelerate.big_modeling", "attach_align_device_hook_on_blocks")
    def attach(original: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        tied = _by_name(original, (model, *args), kwargs).get("tied_params_map") or {}
        if any(isinstance(weight, kind) for weight in model.parameters()):
            for weight in (x for x in model.parameters() if x.data_ptr() in tied.keys() - {0}):
                data = parts_of(weight)[0] if isinstance(weight, kind) else weight
                weakref.finalize(data.untyped_storage(), tied.pop, data.data_ptr(), None)
        original(model, *args, **kwargs)


def patch_group_offload(kind: type, parts_of: Callable[[Any], list[Tensor]]) -> None:
    """Have diffusers offload the data and scales of a quantized weight to disk, in its place."""

    @_wraps("diffusers.hooks.group_offloading", "ModuleGroup.__init__")
    def initialize(original: Any, group: Any, *args: Any, **kwargs: Any) -> None:
        original(group, *args, **kwargs)
        for weight in [x for x in getattr(group, "tensor_to_key", ()) if isinstance(x, kind)]:
            key = group.tensor_to_key.pop(weight)
            del group.key_to_tensor[key]
            # The weight names the device that it runs on, wherever its parts are between calls.
            weight.data = weight.data.to(group.onload_device)  # type: ignore[attr-defined]
            for number, part in enumerate(parts_of(weight)):
                part.data = part.data.to(group.offload_device)
                group.tensor_to_key[part] = f"{key}.{number}"
                group.key_to_tensor[f"{key}.{number}"] = part


def patch_layerwise_casting(kind: type) -> None:
    """Have diffusers' casting to FP8 between calls skip the layers that are quantized already."""

    @_wraps("diffusers.hooks.layerwise_casting", "apply_layerwise_casting_hook")
    def apply(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        if any(isinstance(weight, kind) for weight in module.parameters()):
            module.to(_by_name(original, (module, *args), kwargs)["compute_dtype"])
        else:
            original(module, *args, **kwargs)
