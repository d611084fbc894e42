"""Embedding tables that share the quantized weight of the head that they are tied to."""

from collections.abc import Sequence

from fp8_compile.model.parameters import Slot
from fp8_compile.stored.quantized_weight import QuantizedWeight

# The mark is on the module, so it survives copies, moves and `load_state_dict`.
_SELECTED = "_fp8_compile_quantized_table"


def mark(slots: Sequence[Slot], is_selected: bool) -> None:
    """Record whether the option `embedding` selects this table, or only its head was selected."""
    for slot in filter(Slot.is_table, slots):
        vars(slot.module).pop(_SELECTED, None)
        if is_selected:
            vars(slot.module)[_SELECTED] = True


def is_saved_as_rows(weight: QuantizedWeight, slots: Sequence[Slot]) -> bool:
    """Whether a checkpoint holds this parameter only as "fp8" rows, as it does a packed table."""
    return (
        weight.scheme.weight.dtype == "e4m3"
        and weight.scheme.block is None
        and weight.stride() == (weight.columns, 1)
        and any(slot.is_table() and _SELECTED in vars(slot.module) for slot in slots)
    )
