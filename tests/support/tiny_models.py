"""The zoo's architectures, with one layer and few experts so that tests of files are quick."""

import pytest
import torch

from benchmarks.zoo_models import ZOO
from fp8_compile.stored.base import StoredTensor

EXPERT_MODELS = ("mixtral", "qwen3-moe", "deepseek-v3", "gpt-oss", "llama4", "jetmoe")
_SMALLER = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def tiny(name, dtype=torch.bfloat16, **changes):
    """A model of the zoo, and its inputs."""
    pytest.importorskip(ZOO[name].library)
    model = ZOO[name].model()
    if name in EXPERT_MODELS or changes:
        given = model.config.to_dict()
        smaller = _SMALLER | dict.fromkeys(_EXPERT_COUNTS, 4)
        given |= {key: x for key, x in smaller.items() if key in given} | changes
        for key in ("layer_types", "no_rope_layers", "moe_layers", "mlp_layer_types"):
            given.pop(key, None)
        way = model.config._experts_implementation
        model = type(model)(type(model.config)(**given, experts_implementation=way))
    # Only the parameters are cast, as `from_pretrained` leaves rotary frequencies in float32.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    inputs = ZOO[name].inputs()
    is_float = {key for key, x in inputs.items() if torch.is_tensor(x) and x.is_floating_point()}
    return model.eval(), {key: x.to(dtype) if key in is_float else x for key, x in inputs.items()}


@torch.no_grad()
def output(model, inputs):
    return model(**inputs)[0]


def stored(model):
    return {name: x for name, x in model.named_parameters() if isinstance(x, StoredTensor)}


def stored_bytes(model):
    """Each quantized weight's layout and bytes, in a form that compares with `==`."""
    return {
        name: (
            x._context,
            x.stride(),
            [part.flatten().view(torch.uint8).numpy().tobytes() for part in x._parts()],
        )
        for name, x in stored(model).items()
    }
