"""Makes `save_pretrained` refuse a model with quantized weights before it writes anything.

transformers and diffusers overwrite a folder's `config.json` first, and fail at the weights later.
That would leave the folder's weights beside a config that does not describe them. Neither has a
hook that runs before the write, and a quantized layer cannot reach the models that contain it. So
the check wraps the method of their base classes. For any other model it changes nothing.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from fp8_compile.compat.modules import is_sharded

_CLASSES = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
    "diffusers.pipelines.pipeline_utils": "DiffusionPipeline",
}
_guarded: set[str] = set()


def install(quantized: type[Tensor]) -> None:
    """Guard the libraries that are imported against tensors of this class. This is quick."""
    for module, name in _CLASSES.items():
        if module not in _guarded and (base := getattr(sys.modules.get(module), name, None)):
            _guarded.add(module)
            base.save_pretrained = _guard(base.save_pretrained, quantized)


def _guard(save: Callable[..., Any], quantized: type[Tensor]) -> Callable[..., Any]:
    def first_quantized(tensors: Iterator[tuple[str, Any]]) -> str | None:
        return next((name for name, tensor in tensors if isinstance(tensor, quantized)), None)

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if first_quantized(_parameters(self)) is not None:
            given = inspect.signature(save).bind(self, *args, **kwargs).arguments
            if (name := first_quantized(_to_write(self, given.get("state_dict")))) is not None:
                raise RuntimeError(
                    f"save_pretrained cannot write the quantized weight {name!r}, and has left "
                    "the folder as it was. Save the model that holds it with "
                    "fp8_compile.save_checkpoint(model, folder)."
                )
        return save(self, *args, **kwargs)

    return save_pretrained


def _parameters(owner: Any) -> Iterator[tuple[str, Any]]:
    """The parameters of a model, or of the models in a pipeline."""
    for prefix, model in ({"": owner} if isinstance(owner, nn.Module) else vars(owner)).items():
        if isinstance(model, nn.Module):
            for fqn, module in model.named_modules(prefix=prefix):
                # FSDP may hold a gathered FP8 weight here, and saves the float shards.
                if not is_sharded(module):
                    yield from module.named_parameters(prefix=fqn, recurse=False)


def _to_write(owner: Any, state: dict[str, Any] | None) -> Iterator[tuple[str, Any]]:
    # Of a model that has adapters, transformers saves only those.
    if hasattr(owner, "get_adapter_state_dict") and getattr(owner, "_hf_peft_config_loaded", False):
        state = owner.get_adapter_state_dict(state_dict=state)
    return _parameters(owner) if state is None else iter(state.items())
