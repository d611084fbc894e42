"""Finds the weights of a model's linears and tables by module type, without a trace."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from fp8_compile.compat.modules import COMPILED

TABLES = (nn.Embedding, nn.EmbeddingBag)

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def plain_name(name: str) -> str:
    """A name without the parts that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != COMPILED)


def join(fqn: str, name: str) -> str:
    return f"{fqn}.{name}" if fqn else name


@dataclass(frozen=True)
class Slot:
    """A place where a module holds a parameter. A tied parameter has several."""

    fqn: str
    module: nn.Module
    name: str

    @property
    def path(self) -> str:
        return join(self.fqn, self.name)

    @property
    def plain_fqn(self) -> str:
        return plain_name(self.fqn)

    def get(self) -> Tensor:
        return getattr(self.module, self.name)

    def put(self, parameter: nn.Parameter) -> None:
        self.module.register_parameter(self.name, parameter)

    def is_linear(self) -> bool:
        if isinstance(self.module, nn.MultiheadAttention):
            return self.name in _ATTENTION_WEIGHTS
        is_weight = self.name == "weight" and self.get().dim() == 2
        return is_weight and (isinstance(self.module, nn.Linear) or self.is_transposed())

    def is_stack(self) -> bool:
        """Whether it holds a matrix for each expert, and it is known which way round those lie."""
        weight = self.get()
        is_stack = weight.dim() == 3 and min(weight.shape[1:]) > 1
        return is_stack and _stacks_are_transposed(self.module) is not None

    def matrix_rows(self) -> int:
        """The rows of one matrix of a stack. Checkpoints hold the gate and up projections apart."""
        rows = self.get().size(2 if self.is_transposed() else 1)
        is_pair = self.name == "gate_up_proj" and getattr(self.module, "is_concatenated", True)
        return rows // 2 if is_pair and rows % 2 == 0 else rows

    def is_table(self) -> bool:
        return self.name == "weight" and isinstance(self.module, TABLES)

    def has_max_norm(self) -> bool:
        """Whether it is a table that its look-ups write to."""
        return self.is_table() and self.module.max_norm is not None

    def is_transposed(self) -> bool:
        """Whether it is `[in_features, out_features]`, as in Hugging Face's Conv1D."""
        if self.get().dim() == 3:
            return bool(_stacks_are_transposed(self.module))
        classes = (kind.__name__ for kind in type(self.module).__mro__)
        return "Conv1D" in classes and hasattr(self.module, "nf")


def _stacks_are_transposed(module: nn.Module) -> bool | None:
    """Whether a module's experts are `[experts, in_features, out_features]`, if that is known."""
    if hasattr(module, "kernel_size"):
        return None
    # Most experts of transformers declare it, and a user's own module can do the same.
    if isinstance(declared := getattr(module, "is_transposed", None), bool):
        return declared
    if type(module).__name__.endswith("ParallelExperts"):
        return False
    own = dict(module.named_parameters(recurse=False))
    if not all(name in own and own[name].dim() == 3 for name in ("gate_up_proj", "down_proj")):
        return None
    _, rows, columns = own["down_proj"].shape
    fitting = {(2 * columns, rows): False, (columns, 2 * rows): True}
    return fitting.get((own["gate_up_proj"].size(1), own["gate_up_proj"].size(2)))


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
