"""Makes quantized models work with the everyday methods of the Hugging Face libraries."""

from torch import nn

from fp8_compile.checkpoints import configs, saving
from fp8_compile.compat import hugging_face
from fp8_compile.compat.modules import is_sharded
from fp8_compile.model import freezing
from fp8_compile.model.parameters import TABLES, slots_by_parameter
from fp8_compile.model.quantize import restore_float
from fp8_compile.stored.base import StoredTensor, bytes_of


def register() -> None:
    """Arrange the patches. No library is imported for them."""
    hugging_face.patch_save_pretrained(StoredTensor, saving.save_pretrained)
    hugging_face.patch_memory_footprint(StoredTensor, bytes_of)
    hugging_face.patch_diffusers_registry(configs.DIFFUSERS_METHOD, _diffusers_classes)
    hugging_face.patch_trainer(_check_trainable)
    hugging_face.patch_modules_to_save(_make_trainable)
    hugging_face.patch_disk_offload(StoredTensor)
    hugging_face.patch_tied_addresses(StoredTensor, StoredTensor._parts)
    hugging_face.patch_group_offload(StoredTensor, StoredTensor._parts)
    hugging_face.patch_layerwise_casting(StoredTensor)


def _diffusers_classes() -> tuple[type, type]:
    from fp8_compile.checkpoints.diffusers_loader import Config, DiffusersLoader

    return DiffusersLoader, Config


def _make_trainable(module: nn.Module) -> None:
    for slots in slots_by_parameter(module):
        if isinstance(weight := slots[0].get(), StoredTensor):
            restore_float(slots, weight.requires_grad)


def _check_trainable(model: nn.Module) -> None:
    """Refuse to train only what `quantize_` happened to leave, such as the norms."""
    # FSDP may hold a gathered FP8 weight in a module, and trains the float shards.
    slots = [tied[0] for tied in slots_by_parameter(model) if not is_sharded(tied[0].module)]
    stored = [slot for slot in slots if isinstance(slot.get(), StoredTensor)]
    floats = [slot for slot in slots if not isinstance(slot.get(), StoredTensor)]
    # A user who has added adapters or frozen a float layer has chosen what to train.
    has_chosen = any(hasattr(module, "peft_config") for module in model.modules()) or any(
        not (x.get().requires_grad or isinstance(x.module, TABLES)) for x in floats
    )
    for slot in stored:
        if slot.get().requires_grad or (freezing.was_trainable(slot) and not has_chosen):
            raise ValueError(
                f"The weight of {slot.fqn or 'the model'} is quantized and cannot be trained, nor "
                "can the others like it. Add adapters, such as LoRA, or call "
                "fp8_compile.dequantize_(model) to train every weight. To train only some float "
                "layers, freeze all the others with requires_grad_(False)."
            )
