"""`quantize_`: replace a model's linear weights by quantized weights, and pack its tables."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile.compat.modules import is_sharded
from fp8_compile.config import selection
from fp8_compile.config.options import Options, parse_options
from fp8_compile.config.recipes import Recipe
from fp8_compile.config.row_formats import layout_of
from fp8_compile.config.selection import HEAD, bare
from fp8_compile.config.weight_format import Scheme
from fp8_compile.embeddings.stored_tables import PackedTable
from fp8_compile.model import caveats, freezing, tied_tables
from fp8_compile.model.graph_inputs import LEFT_OUT, GraphInputs, mark_if_stored
from fp8_compile.model.parameters import TABLES, Slot, slots_by_parameter, unwrapped
from fp8_compile.model.roles import find_roles
from fp8_compile.ops.embedding.packing import check_rows_fit
from fp8_compile.stored.quantized_weight import QuantizedWeight


def quantize_(model: nn.Module, options: Mapping[str, Any] | None = None) -> None:
    """Quantize the selected linears' weights to FP8 and pack the selected tables, in place.

    Each float weight is freed as soon as it is replaced. `options` are those of the backend. The
    new weights are frozen, and a later compile follows their recipe or format.
    """
    model, parsed = unwrapped(model, "quantize_"), parse_options(options)
    for message in caveats.idle_patterns(parsed, GraphInputs([model], [], [])):
        warnings.warn(message, stacklevel=2)
    # All errors and warnings come before the first change, since a warning may be set to raise.
    notes = list(_notes_on_computed_tables(model, parsed))
    roles = find_roles(model)
    plan = [(x, _scheme_or_format(roles, x, parsed, notes)) for x in slots_by_parameter(model)]
    for note in notes:
        warnings.warn(note, stacklevel=2)
    for slots, form in plan:
        if form is not None:
            _replace_weight(slots, form)
        is_selected = any(slot.is_table() and _wanted_format(slot.fqn, parsed) for slot in slots)
        if isinstance(slots[0].get(), QuantizedWeight) and (form or is_selected):
            tied_tables.mark(slots, is_selected)
    mark_if_stored(model)
    for fqn, module in model.named_modules():
        # Stacked experts stay float. A later compile rewrites them if these options select them.
        if any(weight.dim() > 2 for weight in module.parameters(recurse=False)):
            vars(module)[LEFT_OUT] = selection.wanted(bare(fqn), parsed, None)[0] is None
    if not any(isinstance(weight, QuantizedWeight | PackedTable) for weight in model.parameters()):
        warnings.warn(
            "quantize_ changed nothing: the options select no weight of an nn.Linear, a Conv1D or "
            "an nn.MultiheadAttention, and no nn.Embedding or nn.EmbeddingBag that can be packed.",
            stacklevel=2,
        )


def _replace_weight(slots: Sequence[Slot], form: Scheme | str) -> None:
    freezing.remember(slots)
    first = next((slot for slot in slots if slot.is_linear()), slots[0])
    weight: Tensor
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(form, str):
            weight = PackedTable.of(first.get(), form)
        elif first.is_transposed():
            weight = QuantizedWeight.of(first.get().T, form).T
        else:
            weight = QuantizedWeight.of(first.get(), form)
        parameter = nn.Parameter(weight, requires_grad=False)
    for slot in slots:
        slot.put(parameter)


def _scheme_or_format(
    roles: Mapping[int, str], slots: Sequence[Slot], options: Options, notes: list[str]
) -> Scheme | str | None:
    """The scheme to quantize a parameter with, the format to pack it in, or None to leave it."""
    scheme, weight = _scheme(roles, slots, options), slots[0].get()
    tables = {slot.fqn: _wanted_format(slot.fqn, options) for slot in slots if slot.is_table()}
    formats = {fqn: format for fqn, format in tables.items() if format is not None}
    if isinstance(weight, PackedTable):
        _check_packed(weight, formats)
        return None
    if isinstance(weight, QuantizedWeight) or not (tables and (scheme or formats)):
        return scheme
    fqn = next(iter(formats or tables))
    if any(slot.has_max_norm() for slot in slots):
        notes.append(_stays_float(fqn, "max_norm writes to it. Set max_norm to None to store it"))
        return None
    if scheme is not None:
        return scheme
    if reason := _tie_that_prevents_packing(slots, formats):
        notes.append(_stays_float(fqn, reason))
        return None
    if len(set(formats.values())) > 1:
        raise ValueError(
            f"{list(formats)} share one table and have different formats. Give them one."
        )
    _check_weight(slots[0])
    if not weight.numel():
        return None
    _check_table(fqn, weight.detach(), formats[fqn])
    return formats[fqn]


def _wanted_format(fqn: str, options: Options) -> str | None:
    return None if _is_adapter(fqn) else selection.wanted_format(fqn, options)[0]


def _stays_float(fqn: str, reason: str) -> str:
    return f"The table of {fqn or 'the model'} stays in high precision: {reason}."


def _notes_on_computed_tables(model: nn.Module, options: Options) -> Iterator[str]:
    for fqn, module in model.named_modules():
        if isinstance(module, TABLES) and _wanted_format(fqn, options):
            own = module.named_parameters(recurse=False, remove_duplicate=False)
            if "weight" not in dict(own):
                reason = "its weight is not a parameter. Remove any parametrization or pruning hook"
                yield _stays_float(fqn, reason)


def _tie_that_prevents_packing(slots: Sequence[Slot], formats: Mapping[str, str]) -> str | None:
    """The reason why a table must stay float for another module that shares it, if there is one."""
    for slot in slots:
        name = slot.fqn or "the model"
        if slot.is_linear():
            return (
                f"it is tied to the head {name}, which stays in high precision. With a recipe for "
                "the head and quantize_head=True, one FP8 weight serves both"
            )
        if not slot.is_table():
            return f"it is also the parameter {slot.name!r} of {name}. Untie them to pack it"
        if slot.fqn not in formats:
            return f"it is tied to the table of {name}, which the options leave out. Select both"
    return None


def _check_packed(table: PackedTable, formats: Mapping[str, str]) -> None:
    for fqn, format in formats.items():
        if format != table.format:
            raise ValueError(
                f"The table of {fqn or 'the model'} is packed as {table.format!r}, which conflicts "
                f"with the format {format!r}. Leave it out, or start again from the float table."
            )


def _check_table(fqn: str, table: Tensor, format: str) -> None:
    """Raise the error that packing would, in a fraction of packing's time and memory."""
    what, dim = f"The table of {fqn or 'the model'}", table.size(1)
    if dim % (multiple := layout_of(format, dim).codec.dim_multiple):
        raise ValueError(
            f"{what} has dimension {dim}, and {format!r} rows need a multiple of {multiple}. Give "
            "it 'int8' or 'fp8', or exclude it."
        )
    try:
        check_rows_fit(table, format)
    except ValueError as error:
        raise ValueError(f"{what} cannot be stored. {error}") from None


def _scheme(roles: Mapping[int, str], slots: Sequence[Slot], options: Options) -> Scheme | None:
    """The scheme for a linear's weight. A tied weight gets one only if all its linears do."""
    linears = [slot for slot in slots if slot.is_linear()]
    is_table = any(slot.is_table() for slot in slots)
    recipes = {recipe_of(roles, slot, is_table, options) for slot in linears}
    if not recipes or None in recipes:
        return None
    recipe, fqn, weight = recipes.pop(), linears[0].fqn or "the model", linears[0].get()
    assert recipe is not None
    if recipes:
        names = [slot.fqn for slot in linears]
        raise ValueError(f"{names} share one weight and have different recipes. Give them one.")
    if isinstance(weight, QuantizedWeight):
        if options.has_recipe or selection.override_for(fqn, options) is not None:
            selection.check_stored(fqn, weight.scheme, recipe)
        return None
    if recipe.output is None or recipe.output.right is None:
        raise ValueError(
            f"The recipe for {fqn} keeps its weight in high precision, so there is nothing to "
            "store. Give output a right operand, or exclude it."
        )
    _check_weight(linears[0])
    return Scheme(recipe=recipe) if weight.numel() else None


def _check_weight(slot: Slot) -> None:
    fqn, weight = slot.fqn or "the model", slot.get()
    if weight.is_meta:
        raise ValueError(
            f"The weight of {fqn} is on the meta device and has no values. Load them first, or "
            "read an FP8 checkpoint with load_checkpoint."
        )
    if type(weight) is not nn.Parameter or is_sharded(slot.module):
        raise ValueError(
            f"The weight of {fqn} is sharded or of a special kind ({type(weight).__name__}). "
            "Quantize the model before it is converted, or exclude it."
        )
    check_dtype(fqn, weight)


def check_dtype(fqn: str, weight: Tensor) -> None:
    if weight.dtype not in selection.DTYPES:
        raise ValueError(
            f"The weight of {fqn} is {weight.dtype}. Convert the model to bfloat16, float16 or "
            "float32, or exclude it."
        )


def _is_adapter(fqn: str) -> bool:
    """Whether a module is one of PEFT's adapters, which stay float because they are trained."""
    return any(part.startswith(("lora_", "modules_to_save")) for part in fqn.split("."))


def recipe_of(
    roles: Mapping[int, str], slot: Slot, is_table: bool, options: Options
) -> Recipe | None:
    """The recipe that the options give a linear. `roles` is `find_roles` of the whole model."""
    role = HEAD if is_table else roles.get(id(slot.module))
    return None if _is_adapter(slot.fqn) else selection.wanted(bare(slot.fqn), options, role)[0]
