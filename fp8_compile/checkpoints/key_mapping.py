"""Which keys of a checkpoint hold which of a model's tensors.

transformers renames many tensors as it loads them, and converts some: it stacks the experts, for
one. Its own list of those steps is followed here, in both directions.
"""

import copy
import importlib
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile.checkpoints.carried_scales import Carried
from fp8_compile.checkpoints.model_state import is_hugging_face
from fp8_compile.checkpoints.reader import Saved
from fp8_compile.stored.quantized_weight import QuantizedWeight

# The keys of a model that was saved inside DistributedDataParallel may all start with this.
_PARALLEL = "module."


@dataclass
class Conversion:
    """A step of transformers that makes one or more tensors out of others."""

    model: Any
    converter: Any
    first_result: str
    # The name of each tensor that it takes, with the converter's pattern that the name matches.
    inputs: dict[str, str] = field(default_factory=dict)
    renamings: Sequence[Any] = ()

    def run(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The results by name. `read` gives each input."""
        converter = copy.deepcopy(self.converter)
        converter.operations = list(map(Carried, converter.operations))
        for name, pattern in self.inputs.items():
            converter.add_tensor(self.first_result, name, pattern, partial(read, name))
        results = converter.convert(self.first_result, model=self.model, config=self.model.config)
        return {
            _renamed(name, self.renamings): x[0] if isinstance(x, list) else x
            for name, x in results.items()
        }

    def results(self, saved: Mapping[str, Saved]) -> dict[str, "Converted"]:
        """Its results by name, given a checkpoint's tensors. No values are read."""
        inputs = {key: saved[key] for key in self.inputs}
        try:
            blanks = self.run(lambda key: torch.empty(inputs[key].shape, device="meta"))
        except RuntimeError as error:
            raise ValueError(
                f"{next(iter(inputs.values()))} and the like do not add up to "
                f"{self.first_result!r} ({error}). One is missing or has the wrong shape: "
                "download or save the checkpoint again."
            ) from None
        return {name: Converted(self, inputs, name, tuple(x.shape)) for name, x in blanks.items()}

    @property
    def only_stacks(self) -> bool:
        """Whether it stacks the matrices of experts, and at most joins two such stacks by rows."""
        ops = [(type(op).__name__, getattr(op, "dim", None)) for op in self.converter.operations]
        return ops == [("MergeModulelist", 0), ("Concatenate", 1)][: len(ops)]


@dataclass(frozen=True)
class Converted:
    """A model's tensor that a conversion makes out of several in a checkpoint."""

    conversion: Conversion
    inputs: Mapping[str, Saved]
    name: str
    shape: tuple[int, ...]

    def load(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        cpu = torch.device("cpu")
        results = self.conversion.run(lambda key: self.inputs[key].load(cpu, dtype))
        return results[self.name].to(device)

    @property
    def first_input(self) -> Saved:
        return next(iter(self.inputs.values()))

    def __str__(self) -> str:
        return f"{self.name!r}, as it is made from {self.first_input} and the like,"


@dataclass
class Routes:
    """Where tensors go: some keep their values under a new name, and the others are converted."""

    renamed: dict[str, str] = field(default_factory=dict)
    conversions: list[Conversion] = field(default_factory=list)


def _has_steps(model: nn.Module) -> bool:
    """Before version 5, the classes of transformers use the checkpoints' own keys."""
    return is_hugging_face(model) and "transformers.core_model_loading" in sys.modules


def loading_steps(model: nn.Module) -> list[Any]:
    if not _has_steps(model):
        return []
    return [*_library("conversion_mapping").get_model_conversion_mapping(model), *own_steps(model)]


def own_steps(model: nn.Module) -> list[Any]:
    """Llama 4's float checkpoints stack the experts, and its FP8 ones have a linear for each."""
    kinds = {type(module).__name__ for module in model.modules()}
    if not (_has_steps(model) and "Llama4TextExperts" in kinds):
        return []
    core = _library("core_model_loading")
    stack, join, turn = core.MergeModulelist(0), core.Concatenate(1), core.Transpose(1, 2)
    gate, up, down = (f"feed_forward.experts.*.{x}_proj.weight" for x in ("gate", "up", "down"))
    return [
        core.WeightConverter([gate, up], "feed_forward.experts.gate_up_proj", [stack, join, turn]),
        core.WeightConverter(down, "feed_forward.experts.down_proj", [stack, turn]),
    ]


def saving_steps(model: nn.Module) -> list[Any]:
    """The steps that `save_pretrained` would undo: those that loaded the model, if any did."""
    if not _has_steps(model):
        return []
    steps = getattr(model, "_weight_conversions", None)
    has_experts = any(isinstance(x, QuantizedWeight) and x.dim() == 3 for x in model.parameters())
    # Other readers take FP8 experts only one by one, however the float ones were saved.
    if steps is None or (has_experts and not split_steps(steps)[1]):
        find = _library("conversion_mapping").get_model_conversion_mapping
        steps = [x for x in find(model, add_legacy=False) if type(x).__name__ != "PrefixChange"]
    return steps


def split_steps(steps: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """The renamings and the converters."""
    sides: tuple[list[Any], list[Any]] = [], []
    for step in steps:
        sides[hasattr(step, "operations")].append(step)
    return sides


def to_model(model: Any, steps: Sequence[Any], keys: Iterable[str]) -> Routes:
    """Routes from a checkpoint's keys to the names in the model. Other keys are left out."""
    state = model.state_dict(keep_vars=True)
    if not _has_steps(model):
        return Routes({key: key for key in keys if key in state})
    rename = _library("core_model_loading").rename_source_key
    renamings, converters = split_steps(steps)
    found = []
    for key in _in_order(keys):
        name, pattern = rename(key, renamings, converters, model.base_model_prefix, state)
        if name not in state:
            name, pattern = rename(key, [], [], model.base_model_prefix, state)
        if name in state:
            found.append((key, name, pattern))
    return _routes(model, converters, found)


def to_checkpoint(model: nn.Module, steps: Sequence[Any], names: Iterable[str]) -> Routes:
    """Routes from the names in a model to the keys that its original checkpoints have."""
    rename = _library("core_model_loading").rename_source_key
    renamings, converters = split_steps(step.reverse_transform() for step in reversed(steps))
    found = []
    for name in _in_order(names):
        key, pattern = rename(name, [], converters)
        found.append((name, key if pattern else _renamed(name, renamings), pattern))
    return _routes(model, converters, found, renamings)


def _routes(
    model: nn.Module,
    converters: Sequence[Any],
    found: Iterable[tuple[str, str, str | None]],
    renamings: Sequence[Any] = (),
) -> Routes:
    by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}
    renamed, conversions = {}, dict[str, Conversion]()
    for source, target, pattern in found:
        if pattern is None:
            renamed[source] = target
        else:
            new = Conversion(model, by_pattern[pattern], target, renamings=renamings)
            conversions.setdefault(target, new).inputs[source] = pattern
    return Routes(renamed, list(conversions.values()))


def _renamed(name: str, renamings: Sequence[Any]) -> str:
    for renaming in renamings:
        name, _ = renaming.rename_source_key(name)
    return name


def _in_order(names: Iterable[str]) -> list[str]:
    """Experts are stacked in this order, in which 2 comes before 10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda x: x[0].zfill(12), name))


def _library(module: str) -> Any:
    return importlib.import_module(f"transformers.{module}")


def keys_for(
    model: nn.Module, names: Collection[str], keys: Collection[str], renamed: Mapping[str, str]
) -> dict[str, str]:
    """The key of each name, or the key that it would have where the checkpoint lacks it.

    `renamed` has the names that transformers gives to some of the keys.
    """
    if all(x.startswith(_PARALLEL) for x in keys) and not any(x in keys for x in names):
        inner = keys_for(model, names, {key.removeprefix(_PARALLEL) for key in keys}, {})
        return {name: _PARALLEL + key for name, key in inner.items()}
    # The base model's prefix is added or removed if only one side has it.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    known = {name: key for key, name in renamed.items()}
    in_model, in_file = (any(x.startswith(prefix) for x in each) for each in (names, keys))
    found = {}
    for name in names:
        key = name
        if in_model != in_file:
            key = prefix + name if in_file else name.removeprefix(prefix)
        found[name] = known.get(name, key)
    return found
