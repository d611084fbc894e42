"""Tables that are the FP8 weight of the head that they are tied to."""

from collections.abc import Sequence

from fp8_compile.model.parameters import Slot
from fp8_compile.stored.quantized_weight import QuantizedWeight

# On the module, where it lasts through copies, moves and `load_state_dict`.
_ASKED = "_fp8_compile_quantized_table"


def mark(slots: Sequence[Slot], is_asked: bool) -> None:
    """Note whether `embedding` selects this parameter's table, or it only follows its head."""
    for slot in filter(Slot.is_table, slots):
        vars(slot.module).pop(_ASKED, None)
        if is_asked:
            vars(slot.module)[_ASKED] = True


def is_saved_as_rows(slots: Sequence[Slot]) -> bool:
    """Whether a checkpoint holds this parameter only as "fp8" rows, as it does a packed table."""
    weight = slots[0].get()
    return (
        isinstance(weight, QuantizedWeight)
        and weight.scheme.weight.dtype == "e4m3"
        and weight.scheme.block is None
        and weight.stride() == (weight.columns, 1)
        and any(slot.is_table() and _ASKED in vars(slot.module) for slot in slots)
    )
