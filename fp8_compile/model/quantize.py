"""`quantize_` and `dequantize_`: swap a model's float weights for quantized ones, and back."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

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
from fp8_compile.model.projections import lay_out_projections
from fp8_compile.model.quantize_report import QuantizeReport, weight_report
from fp8_compile.model.roles import find_roles
from fp8_compile.ops.embedding.packing import check_rows_fit
from fp8_compile.stored.base import StoredTensor, bytes_of
from fp8_compile.stored.head_weight import HeadWeight
from fp8_compile.stored.quantized_weight import QuantizedWeight

_ADAPTER = "it belongs to an adapter, which is trained"
_EMPTY = "it is empty"


class Step(NamedTuple):
    """What `quantize_` does with one parameter."""

    slots: list[Slot]
    # The scheme to quantize it with, the format to pack it in, the class that adds an FP8 copy to
    # it, or None to leave it as it is.
    form: Scheme | str | type[HeadWeight] | None
    # Why it stays in high precision.
    reason: str | None = None


def quantize_(model: nn.Module, options: Mapping[str, Any] | None = None) -> QuantizeReport:
    """Quantize the selected linears and experts to FP8 and pack the selected tables, in place.

    Each float weight is freed as soon as it is replaced. `options` are those of the backend. The
    new weights are frozen, and a later compile follows their recipe or format. The report lists
    each weight with its bytes, and why it was left if it was.
    """
    model, parsed = unwrapped(model, "quantize_"), parse_options(options)
    # All errors and warnings come before the first change, since a warning may be set to raise.
    steps, notes = plan(model, parsed, slots_by_parameter(model))
    for step in steps:
        if step.form is not None:
            check_values(step, step.slots[0].get())
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return carry_out(model, parsed, steps)


def dequantize_(model: nn.Module) -> None:
    """Turn quantized weights and packed tables back into float parameters, in place.

    The values are the rounded ones. A weight is trainable again if it was before `quantize_`,
    unless the model has since been frozen or given adapters.
    """
    model = unwrapped(model, "dequantize_")
    stored = [x for x in slots_by_parameter(model) if isinstance(x[0].get(), StoredTensor)]
    for slot in (slots[0] for slots in stored):
        if slot.get().is_meta or is_sharded(slot.module):
            raise ValueError(
                f"The weight of {slot.fqn or 'the model'} is offloaded or sharded. Call "
                "dequantize_ before that is done, or load the model again on one device."
            )
    is_frozen = freezing.is_frozen(model)
    for slots in stored:
        restore_float(slots, not is_frozen and freezing.was_trainable(slots[0]))
    mark_if_stored(model)
    for module in model.modules():
        vars(module).pop(LEFT_OUT, None)


def restore_float(slots: Sequence[Slot], requires_grad: bool) -> None:
    with torch.inference_mode(False), torch.no_grad():
        parameter = nn.Parameter(slots[0].get().dequantize().contiguous(), requires_grad)
    for slot in slots:
        slot.put(parameter)
    freezing.forget(slots)
    tied_tables.mark(slots, False)


def plan(
    model: nn.Module, options: Options, parameters: Iterable[list[Slot]]
) -> tuple[list[Step], list[str]]:
    """A step for each parameter, and the warnings to give. The model may be on the meta device."""
    notes = list(caveats.idle_patterns(options, GraphInputs([model], [], [])))
    notes += _notes_on_computed_tables(model, options)
    roles = find_roles(model)
    return [_step(roles, slots, options, notes) for slots in parameters], notes


def carry_out(model: nn.Module, options: Options, steps: Sequence[Step]) -> QuantizeReport:
    """Replace the parameters that still have to be, and mark the model for later compiles."""
    weights = []
    for step in steps:
        slots, before = step.slots, bytes_of(step.slots[0].get())
        if step.form is not None and not isinstance(slots[0].get(), StoredTensor):
            freezing.remember(slots)
            parameter = quantized(step, slots[0].get())
            for slot in slots:
                slot.put(parameter)
        is_selected = selects_table(slots, options)
        if isinstance(slots[0].get(), QuantizedWeight) and (step.form or is_selected):
            tied_tables.mark(slots, is_selected)
        weights.append(weight_report(slots[0].path, slots[0].get(), before, step.reason))
    mark_if_stored(model)
    lay_out_projections(model)
    for fqn, module in model.named_modules():
        # A stack of unknown layout stays float. A compile rewrites it if these options select it.
        if any(weight.dim() > 2 for weight in module.parameters(recurse=False)):
            vars(module)[LEFT_OUT] = selection.wanted(bare(fqn), options, None)[0] is None
    if not any(weight.format for weight in weights):
        warnings.warn(
            "quantize_ changed nothing: the options select no weight of an nn.Linear, a Conv1D, an "
            "nn.MultiheadAttention or experts, and no nn.Embedding or nn.EmbeddingBag that can be "
            "packed.",
            stacklevel=3,
        )
    return QuantizeReport.of(weights)


def selects_table(slots: Sequence[Slot], options: Options) -> bool:
    return any(slot.is_table() and _wanted_format(slot.fqn, options) for slot in slots)


def quantized(step: Step, values: Tensor) -> nn.Parameter:
    """The frozen parameter that a step makes of these float values."""
    first, form = next((x for x in step.slots if x.is_linear()), step.slots[0]), step.form
    assert form is not None
    weight: Tensor
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(form, str):
            weight = PackedTable.of(values, form)
        else:
            of = partial(QuantizedWeight.of, scheme=form) if isinstance(form, Scheme) else form.of
            weight = of(values.mT).mT if first.is_transposed() else of(values)
        return nn.Parameter(weight, requires_grad=False)


def check_values(step: Step, values: Tensor) -> None:
    """Raise the error that a step would, in a fraction of its time and memory."""
    fqn = step.slots[0].fqn or "the model"
    if values.is_meta:
        raise ValueError(
            f"The weight of {fqn} is on the meta device and has no values. Load them first, or "
            "read a checkpoint with fp8_compile.from_pretrained."
        )
    if isinstance(step.form, str):
        try:
            check_rows_fit(values.detach(), step.form)
        except ValueError as error:
            raise ValueError(f"The table of {fqn} cannot be stored. {error}") from None


def _step(roles: Mapping[int, str], slots: list[Slot], options: Options, notes: list[str]) -> Step:
    step, weight = _linear_step(roles, slots, options), slots[0].get()
    tables = {slot.fqn: _wanted_format(slot.fqn, options) for slot in slots if slot.is_table()}
    formats = {fqn: format for fqn, format in tables.items() if format is not None}
    if isinstance(weight, PackedTable):
        _check_packed(weight, formats)
    if isinstance(weight, StoredTensor):
        return Step(slots, None)
    if not (tables and (step.form or formats)):
        return step
    fqn, reason = next(iter(formats or tables)), None
    if any(slot.has_max_norm() for slot in slots):
        reason = "max_norm writes to it. Set max_norm to None to store it"
    elif step.form is not None:
        if formats and step.form is HeadWeight:
            notes.append(_stays_float(fqn, str(_tie_that_prevents_packing(slots, formats))))
        return step
    if reason := reason or _tie_that_prevents_packing(slots, formats):
        notes.append(_stays_float(fqn, reason))
        return Step(slots, None, reason)
    if len(set(formats.values())) > 1:
        raise ValueError(
            f"{list(formats)} share one table and have different formats. Give them one."
        )
    _check_weight(slots[0])
    if not weight.numel():
        return Step(slots, None, _EMPTY)
    _check_dimension(fqn, weight.size(1), formats[fqn])
    return Step(slots, formats[fqn])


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
                f"it is tied to the head {name}, which keeps its float weight. With a recipe for "
                "the head and quantize_head='plain', one FP8 weight serves both"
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


def _check_dimension(fqn: str, dim: int, format: str) -> None:
    if dim % (multiple := layout_of(format, dim).codec.dim_multiple):
        raise ValueError(
            f"The table of {fqn or 'the model'} has dimension {dim}, and {format!r} rows need a "
            f"multiple of {multiple}. Give it 'int8' or 'fp8', or exclude it."
        )


def _linear_step(roles: Mapping[int, str], slots: list[Slot], options: Options) -> Step:
    """The step for a linear or for experts. A tied weight is quantized only if all of them are."""
    linears = [slot for slot in slots if slot.is_linear() or slot.is_stack()]
    if not linears:
        return Step(slots, None, _why_no_linear(slots[0], options))
    is_table = any(slot.is_table() for slot in slots)
    is_head = is_table or any(roles.get(id(slot.module)) == HEAD for slot in linears)
    gets_copy = is_head and options.quantize_head is True and not linears[0].is_stack()
    options = replace(options, quantize_head="plain") if gets_copy else options
    wanted = [_wanted(roles, slot, is_table, options) for slot in linears]
    if reason := next((reason for _, reason in wanted if reason), None):
        return Step(slots, None, reason)
    recipes, first = {recipe for recipe, _ in wanted}, linears[0]
    recipe, fqn, weight = recipes.pop(), first.fqn or "the model", first.get()
    assert recipe is not None
    if recipes:
        names = [slot.fqn for slot in linears]
        raise ValueError(f"{names} share one weight and have different recipes. Give them one.")
    if isinstance(weight, StoredTensor):
        is_asked = options.has_recipe or selection.override_for(fqn, options) is not None
        if is_asked and isinstance(weight, QuantizedWeight):
            selection.check_stored(fqn, weight.scheme, recipe)
        return Step(slots, None)
    if recipe.output is None or recipe.output.right is None:
        raise ValueError(
            f"The recipe for {fqn} keeps its weight in high precision, so there is nothing to "
            "store. Give output a right operand, or exclude it."
        )
    _check_weight(first)
    if not weight.numel():
        return Step(slots, None, _EMPTY)
    rows = first.matrix_rows() if first.is_stack() else None
    return Step(slots, HeadWeight if gets_copy else Scheme(recipe=recipe, matrix_rows=rows))


def _why_no_linear(slot: Slot, options: Options) -> str | None:
    if slot.is_table():
        return _ADAPTER if _is_adapter(slot.fqn) else selection.wanted_format(slot.fqn, options)[1]
    if slot.get().dim() == 3 and "expert" in f"{slot.fqn} {type(slot.module).__name__}".lower():
        return (
            "it is not known which way round its matrices lie; set is_transposed on its module, "
            "to True for [experts, in_features, out_features]"
        )
    return f"it is a parameter of {type(slot.module).__name__}, and not a linear's weight"


def _check_weight(slot: Slot) -> None:
    fqn, weight = slot.fqn or "the model", slot.get()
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
    return _wanted(roles, slot, is_table, options)[0]


def _wanted(
    roles: Mapping[int, str], slot: Slot, is_table: bool, options: Options
) -> tuple[Recipe | None, str | None]:
    if _is_adapter(slot.fqn):
        return None, _ADAPTER
    role = HEAD if is_table else roles.get(id(slot.module))
    return selection.wanted(bare(slot.fqn), options, role)
