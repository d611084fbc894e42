"""`enable`: compile a model in place, so that every way of calling it runs in FP8.

Each module that holds a weight matrix becomes a region: its `forward` is compiled when code that
is not compiled calls it, and is a part of the caller's graph otherwise. The modules around a stack
of blocks stay eager, so each block is compiled by itself and equal blocks share the result.
"""

import sys
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from fp8_compile.backend.deferred_logits import DeferredLogits
from fp8_compile.checkpoints.model_state import is_hugging_face
from fp8_compile.compat.modules import COMPILED, drop_own_compile
from fp8_compile.config.options import Options, parse_options
from fp8_compile.model import caveats, regions
from fp8_compile.model.blocks import Stacks, has_matrix
from fp8_compile.model.graph_inputs import GraphInputs, named_modules, without_ddp
from fp8_compile.model.parameters import TABLES, unwrapped
from fp8_compile.model.projections import lay_out_projections
from fp8_compile.model.roles import find_roles
from fp8_compile.tools import decoding
from fp8_compile.tools.region_compiler import Compiler, install

Model = TypeVar("Model")


def enable(model: Model, options: Mapping[str, Any] | None = None) -> Model:
    """Have `model` run in FP8 however it is called, and return it.

    It may be any module, or a diffusers pipeline. `options` are those of the backend, and patterns
    match full names. A second call replaces the options of the first.
    """
    root, parsed = _as_module(model), parse_options(options)
    # Every refusal comes before the first change, and so do warnings, which may be set to raise.
    for message in caveats.idle_patterns(parsed, GraphInputs([root], [], [])):
        warnings.warn(message, stacklevel=2)
    parts = [root] if isinstance(model, nn.Module) else list(root.children())
    # A model that was quantized on the CPU and then moved has its projections apart.
    lay_out_projections(root)
    stacks = Stacks(parts)
    roles = {key: role for part in parts for key, role in find_roles(part).items()}
    compiler = Compiler(parsed, stacks.varying_integers())
    for name, module in named_modules(root, in_region=False):
        drop_own_compile(module)
        if not (_is_worth_compiling(module, parsed) or regions.region_of(module)):
            continue
        is_block, holds_blocks = id(module) in stacks.blocks, id(module) in stacks.holders
        install(
            module, regions.Region(name, compiler, roles.get(id(module)), is_block, holds_blocks)
        )
        if isinstance(module, nn.TransformerEncoder):
            # As under any compile: its layers could not be compiled for nested tensors.
            module.use_nested_tensor = False
        if is_hugging_face(module):
            _enable_transformers_model(module)
    return model


def _as_module(model: object) -> nn.Module:
    if isinstance(model, nn.Module):
        return without_ddp(unwrapped(model, "enable"))
    components = getattr(model, "components", None)
    if not isinstance(components, Mapping):
        raise ValueError(
            f"enable takes an nn.Module or a diffusers pipeline, not a {type(model).__name__}. "
            "For a trainer or a pipeline of transformers, give it the attribute `model`."
        )
    return nn.ModuleDict({name: x for name, x in components.items() if isinstance(x, nn.Module)})


def _is_worth_compiling(module: nn.Module, options: Options) -> bool:
    if type(module).forward is nn.Module.forward or hasattr(module, COMPILED):
        return False
    if isinstance(module, TABLES) and not options.embedding:
        return type(getattr(module, "weight", None)) is not nn.Parameter
    return has_matrix(module)


def _enable_transformers_model(model: Any) -> None:
    """Take over the two things that such a model runs outside the `forward` of any module."""
    vars(model)["get_compiled_call"] = partial(_compiled_step, model)
    if model.can_generate() and "_loss_function" not in vars(model):
        model.loss_function = partial(_compiled_loss, model)


def _compiled_step(model: Any, config: Any) -> Callable[..., Any]:
    """What `generate` calls for each token where a static cache allows CUDA graphs."""
    region, config = regions.region_of(model), config or sys.modules["transformers"].CompileConfig()
    if region is None or config.backend not in ("inductor", "fp8"):
        return type(model).get_compiled_call(model, config)
    step = region.compiler.decoding_step(model, config.to_dict())
    if decoding.runs_only_transformers(sys._getframe(1)):
        return decoding.Steps(step, model)
    return partial(step.compiled, model)


def _compiled_loss(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Run eagerly, the loss writes the logits out several times in float32, unless it is fused."""
    losses = sys.modules["transformers.loss.loss_utils"].LOSS_MAPPING
    loss = losses.get(getattr(model, "loss_type", None), losses["ForCausalLM"])
    region = None if torch.compiler.is_compiling() else regions.region_of(model)
    if not region or loss is not losses["ForCausalLM"]:
        return loss(*args, **kwargs)
    if any(isinstance(x, DeferredLogits) and x.can_fuse for x in (*args, *kwargs.values())):
        return loss(*args, **kwargs)
    return region.compiler.function(loss)(*args, **kwargs)
