"""Finds the weights of a model's linears and tables by module type, without a trace."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from fp8_compile.compat.modules import COMPILED

TABLES = (nn.Embedding, nn.EmbeddingBag)

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


@dataclass(frozen=True)
class Slot:
    """A place where a module holds a parameter. A tied parameter has several."""

    fqn: str
    module: nn.Module
    name: str

    def get(self) -> Tensor:
        return getattr(self.module, self.name)

    def put(self, parameter: nn.Parameter) -> None:
        self.module.register_parameter(self.name, parameter)

    def is_linear(self) -> bool:
        if isinstance(self.module, nn.MultiheadAttention):
            return self.name in _ATTENTION_WEIGHTS
        is_weight = self.name == "weight" and self.get().dim() == 2
        return is_weight and (isinstance(self.module, nn.Linear) or self.is_transposed())

    def is_table(self) -> bool:
        return self.name == "weight" and isinstance(self.module, TABLES)

    def has_max_norm(self) -> bool:
        """Whether it is a table that its look-ups write to."""
        return self.is_table() and self.module.max_norm is not None

    def is_transposed(self) -> bool:
        """Whether it is `[in_features, out_features]`, as in Hugging Face's Conv1D."""
        classes = (kind.__name__ for kind in type(self.module).__mro__)
        return "Conv1D" in classes and hasattr(self.module, "nf")


def slots_by_parameter(model: nn.Module) -> list[list[Slot]]:
    """The slots of each parameter. A slot does not keep a replaced parameter alive."""
    found: dict[int, list[Slot]] = {}
    for slot in _slots(model):
        found.setdefault(id(slot.get()), []).append(slot)
    return list(found.values())


def _slots(model: nn.Module) -> Iterator[Slot]:
    for fqn, module in model.named_modules():
        for name, _ in module.named_parameters(recurse=False, remove_duplicate=False):
            yield Slot(fqn, module, name)


def unwrapped(model: object, caller: str) -> nn.Module:
    """`model` without the wrapper of `torch.compile`. `caller` names the function for an error."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"{caller} takes an nn.Module, not a {type(model).__name__}.")
    return getattr(model, COMPILED, model)
