"""The tensors of a model that belong in a checkpoint, with their names and ties."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fp8_compile.compat.hugging_face import is_instance
from fp8_compile.compat.modules import is_sharded
from fp8_compile.embeddings.stored_tables import PackedTable
from fp8_compile.model.parameters import Slot, join, plain_name, unwrapped
from fp8_compile.stored.head_weight import HeadWeight
from fp8_compile.stored.quantized_weight import QuantizedWeight


@dataclass
class Held:
    """A parameter or buffer, reached through its slots so that a replaced tensor can be freed."""

    # Its slot under each of its names in a checkpoint. A tied tensor has several.
    names: dict[str, Slot]
    slots: list[Slot]

    def get(self) -> Tensor:
        return self.slots[0].get()

    def put(self, tensor: Tensor) -> None:
        for slot in self.slots:
            setattr(slot.module, slot.name, tensor)


def held_tensors(model: nn.Module) -> list[Held]:
    """Every parameter and buffer. A non-persistent buffer has no names."""
    found: dict[int, Held] = {}
    by_name = {}
    for fqn, module in model.named_modules(remove_duplicate=False):
        for members in (module.named_parameters, module.named_buffers):
            for name, tensor in members(recurse=False, remove_duplicate=False):
                by_name[join(fqn, name)] = slot = Slot(fqn, module, name)
                found.setdefault(id(tensor), Held({}, [])).slots.append(slot)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in found:
            raise ValueError(
                f"{name!r} in the model's state_dict is neither a parameter nor a buffer, and a "
                "checkpoint holds only those. Register it as a buffer, or use torch.save."
            )
        held = found[id(tensor)]
        is_plain = type(tensor) in (Tensor, nn.Parameter, QuantizedWeight, HeadWeight, PackedTable)
        if not is_plain or any(is_sharded(slot.module) for slot in held.slots):
            raise ValueError(
                f"{name!r} is sharded or of a special kind ({type(tensor).__name__}). Load and "
                "save the model before it is sharded or converted."
            )
        held.names[plain_name(name)] = by_name.get(name, held.slots[0])
    return list(found.values())


def owner(name: str) -> str:
    return name.rpartition(".")[0]


def is_hugging_face(module: nn.Module) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_diffusers(module: nn.Module) -> bool:
    is_model = is_instance(module, "diffusers.models.modeling_utils", "ModelMixin")
    return is_model and is_instance(module, "diffusers.configuration_utils", "ConfigMixin")


def without_peft(model: Any) -> Any:
    """The model that a PEFT model adapts, or else the model itself."""
    return model.get_base_model() if is_instance(model, "peft.peft_model", "PeftModel") else model


def without_wrappers(model: object, caller: str) -> nn.Module:
    """The module inside any nesting of `torch.compile` and data parallelism."""
    module = unwrapped(model, caller)
    is_parallel = isinstance(module, DistributedDataParallel | nn.DataParallel)
    return without_wrappers(module.module, caller) if is_parallel else module


def declared_ties(model: nn.Module) -> dict[str, str]:
    """The names that a Hugging Face model's config ties, each to the name of its source."""
    return getattr(model, "all_tied_weights_keys", {}) if is_hugging_face(model) else {}
