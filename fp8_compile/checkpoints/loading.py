"""`load_checkpoint`: check a folder against a model, then fill the model one tensor at a time."""

import os
import warnings
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from fp8_compile.backend.weight_cache import invalidate
from fp8_compile.checkpoints.configs import read_configs
from fp8_compile.checkpoints.dtypes import dtypes_after_load
from fp8_compile.checkpoints.files import Entry, Folder, first_few, folder_path
from fp8_compile.checkpoints.key_mapping import Converted, keys_for, loading_steps, to_model
from fp8_compile.checkpoints.meta_buffers import rebuild_buffers
from fp8_compile.checkpoints.model_state import Held, declared_ties, held_tensors, without_wrappers
from fp8_compile.checkpoints.reader import Reader, Saved, same
from fp8_compile.checkpoints.saved_table import SavedTable
from fp8_compile.checkpoints.saved_tbe import SavedModule, is_batched, take_modules
from fp8_compile.checkpoints.saved_weight import SavedWeight
from fp8_compile.embeddings.stored_tables import PackedTable
from fp8_compile.model import freezing, tied_tables
from fp8_compile.model.graph_inputs import mark_if_stored
from fp8_compile.model.parameters import Slot
from fp8_compile.model.projections import lay_out_projections
from fp8_compile.stored.base import FLOATS, StoredTensor
from fp8_compile.stored.quantized_weight import QuantizedWeight

Source = Saved | Converted

# Rounding to e4m3 changes no value by more than 1/16.
_FP8_ERROR = 0.0625


def load_checkpoint(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Load a folder of safetensors into `model`, which may be on the meta device.

    FP8 weights keep their bytes and scales, and a later compile follows their scheme. Packed tables
    stay packed. The whole checkpoint is checked before the model is changed.
    """
    model = without_wrappers(model, "load_checkpoint")
    default = torch.get_default_device()
    # Tensors that are on the meta device move to this one.
    fallback = torch.device("cpu") if default.type == "meta" else default
    with (
        Folder(folder_path(folder)) as files,
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        state = held_tensors(model)
        with files.one_save():
            reader = Reader(files, files.shards())
            plan, modules, notes = _plan(model, [held for held in state if held.names], reader)
            has_fp8 = any(isinstance(_first_saved(x), SavedWeight) for _, x in plan)
            apply_configs = read_configs(model, files, has_fp8, notes)
        saved = [reader.float_dtype(_first_saved(source)) for _, source in plan]
        dtypes = dtypes_after_load(model, [held for held, _ in plan], saved, reader.is_ours)
        buffers = rebuild_buffers(model, [held for held in state if not is_batched(held)])
        # A warning may be set to raise, so these too come before the first change.
        for note in notes:
            warnings.warn(note, stacklevel=2)
        is_frozen = freezing.is_frozen(model)
        for (held, source), dtype in zip(plan, dtypes, strict=True):
            _load(held, source, dtype, fallback, is_frozen)
            tied_tables.mark(held.slots, isinstance(source, SavedWeight) and source.is_table)
        for module in modules:
            module.load(fallback)
        for held, values in buffers:
            held.put(values.to(fallback if held.get().is_meta else held.get().device))
        apply_configs()
    mark_if_stored(model)
    lay_out_projections(model)
    invalidate(model)


def _plan(
    model: nn.Module, state: Sequence[Held], reader: Reader
) -> tuple[list[tuple[Held, Source]], list[SavedModule], list[str]]:
    """The source of each tensor, the modules that load themselves, and the warnings to give."""
    slots = {name: slot for held in state for name, slot in held.names.items()}
    steps = loading_steps(model) if reader.has_original_keys else []
    routes = to_model(model, steps, reader.entries)
    inputs = reader.take_all({key: None for x in routes.conversions for key in x.inputs})
    sources: dict[str, Source] = {}
    for conversion in routes.conversions:
        sources |= conversion.results(inputs)
    plain = reader.entries.keys() - inputs.keys()
    wanted = keys_for(model, slots, plain, routes.renamed)
    keys = {name: key for name, key in wanted.items() if key in plain and name not in sources}
    batched = [held for held in state if is_batched(held)]
    _check_found(batched, keys, wanted, reader)
    own = {keys.pop(name): slots[name] for held in batched for name in held.names if name in keys}
    modules, state = take_modules(own, reader), [x for x in state if not is_batched(x)]
    saved = reader.take_all({key: slots[name] for name, key in keys.items()})
    sources |= {name: saved[key] for name, key in keys.items()}
    for name, source in sources.items():
        _check_fit(source, slots[name])
    state = _with_declared_ties(model, state, sources)
    _check_found(state, sources, wanted, reader)
    notes = reader.check_unused({*wanted.values(), *inputs})
    if unplaced := reader.unplaced():
        notes.append(
            f"{first_few(unplaced)} in {reader.path} have no place in the model and are not "
            "loaded. Check that the model was built from the checkpoint's own config."
        )
    plan = [(x, _tied_source([sources[n] for n in x.names if n in sources], notes)) for x in state]
    for held, source in plan:
        if isinstance(source, SavedTable | SavedWeight):
            _check_modules_can_read(source, held, notes)
    return plan, modules, notes


def _check_modules_can_read(table: SavedTable | SavedWeight, held: Held, notes: list[str]) -> None:
    for slot in held.slots:
        fqn = slot.fqn or "the model"
        if slot.has_max_norm():
            raise ValueError(
                f"{table} is quantized, and the max_norm of {fqn} would write to it. Set "
                "max_norm to None, or use a checkpoint with a float table."
            )
        if slot.is_linear() and isinstance(table, SavedTable):
            notes.append(
                f"{table} is a packed table, and the linear {fqn} will dequantize all of it in "
                "each call. Save the model with its head, so that the table is not packed."
            )


def _check_found(
    state: Sequence[Held], found: Collection[str], keys: Mapping[str, str], reader: Reader
) -> None:
    missing = [keys[next(iter(x.names))] for x in state if not any(n in found for n in x.names)]
    if not missing:
        return
    files = {entry.path for entry in reader.entries.values()}
    message = f"The checkpoint {files.pop() if len(files) == 1 else reader.path} lacks "
    message += f"{first_few(missing)}."
    if reader.unused:
        message += f" It has {first_few(reader.unused)}, which the model lacks."
    raise ValueError(
        f"{message} Build the model from the checkpoint's own config, and add adapters after the "
        "load."
    )


def _check_fit(source: Source, slot: Slot) -> None:
    target, first = slot.get(), _first_saved(source)
    dtype = first.dtype if isinstance(first, Entry) else torch.float32
    if dtype == torch.uint8 and target.dtype in FLOATS and slot.is_table():
        raise ValueError(
            f"{source} is torch.uint8, and the file's metadata gives no format and dimension for "
            "it. Use the file as save_checkpoint wrote it: a tool that rewrites it may drop the "
            "metadata. For rows that were packed elsewhere, see unpack_rows."
        )
    if dtype != target.dtype and not (dtype in FLOATS and target.dtype in FLOATS):
        kind = {SavedWeight: "FP8", SavedTable: "a packed table"}.get(type(source), dtype)
        raise ValueError(
            f"{source} is {kind}, and the model's is {target.dtype}. Only FP8 and float weights "
            "and the tables that quantize_ packs can be read, not other integer or packed ones: "
            "use another checkpoint, or build the model from this one's config."
        )
    if source.shape != tuple(target.shape):
        raise ValueError(
            f"{source} has shape {list(source.shape)}, and the model's has {list(target.shape)}. "
            "Build the model from the checkpoint's own config."
        )


def _with_declared_ties(
    model: nn.Module, state: Sequence[Held], sources: Mapping[str, Source]
) -> list[Held]:
    """Restore the ties that `init_empty_weights` and `to_empty` break, where the file agrees."""
    by_name = {name: held for held in state for name in held.names}
    for pair in declared_ties(model).items():
        tied, kept = map(by_name.get, pair)
        if tied is None or kept is None or tied is kept or tied.get().shape != kept.get().shape:
            continue
        found = [sources[name] for name in (*tied.names, *kept.names) if name in sources]
        if all(_are_equal(found[0], other) for other in found[1:]):
            both = Held(kept.names | tied.names, kept.slots + tied.slots)
            by_name |= dict.fromkeys(both.names, both)
    return list({id(held): held for held in by_name.values()}.values())


def _tied_source(sources: Sequence[Source], notes: list[str]) -> Source:
    """Choose the source of a tied tensor, which the file may hold under several names."""
    chosen, *others = sorted(sources, key=lambda source: isinstance(source, SavedWeight))
    for other in others:
        if _are_equal(chosen, other):
            chosen = other
        elif isinstance(chosen, Entry) and _is_rounding_of(other, chosen):
            notes.append(
                f"{other} is an FP8 copy of {chosen}, to which it is tied. It is not used."
            )
        else:
            raise ValueError(
                f"{chosen} and {other} differ, and the model ties them. Untie them first, as "
                "tie_word_embeddings=False does in a Hugging Face config."
            )
    return chosen


def _are_equal(first: Source, second: Source) -> bool:
    if isinstance(first, Converted) or isinstance(second, Converted):
        return same(*(x.load(torch.device("cpu"), torch.float32) for x in (first, second)))
    if isinstance(first, SavedTable) and isinstance(second, SavedTable):
        return first.record == second.record and torch.equal(first.data.read(), second.data.read())
    if isinstance(first, SavedTable) or isinstance(second, SavedTable):
        return False
    if isinstance(first, Entry):
        values = first.read()
        other = second.read() if isinstance(second, Entry) else second.values(values.dtype)
        return same(values, other)
    if isinstance(second, Entry):
        return _are_equal(second, first)
    if (first.scheme, first.transposed) != (second.scheme, second.transposed):
        return False
    pairs = ((getattr(first, x), getattr(second, x)) for x in ("data", "scale", "input_scale"))
    return all(a is b or (a and b and _are_equal(a, b)) for a, b in pairs)


def _is_rounding_of(weight: Source, exact: Entry) -> bool:
    if not isinstance(weight, SavedWeight):
        return False
    values = exact.read()
    error = weight.values(values.dtype).sub_(values)
    return bool(error.norm(dtype=torch.float64) <= _FP8_ERROR * values.norm(dtype=torch.float64))


def _first_saved(source: Source) -> Saved:
    return source.first_input if isinstance(source, Converted) else source


def _load(
    held: Held, source: Source, dtype: torch.dtype, fallback: torch.device, is_frozen: bool
) -> None:
    """Give a tensor its values. `is_frozen` tells that the user has frozen the whole model."""
    old = held.get()
    device = fallback if old.is_meta else old.device
    new = source.read() if isinstance(source, Entry) else source.load(device, dtype)
    is_expanded = any(n > 1 and not step for n, step in zip(old.shape, old.stride(), strict=True))
    if not (old.is_meta or is_expanded) and _storage_kind(old) == _storage_kind(new):
        # In place, since optimizers and captured CUDA graphs refer to the old tensor.
        with torch.inference_mode(old.is_inference()), torch.no_grad():
            if old.dtype != dtype:
                old.data, old.grad = old.to(dtype), None
            old.copy_(new)
        held.put(old)
        return
    new = new.to(device, dtype)
    if isinstance(old, nn.Parameter):
        is_trained = old.requires_grad
        if isinstance(new, StoredTensor):
            freezing.remember(held.slots)
            is_trained = False
        elif isinstance(old, StoredTensor):
            is_trained = not is_frozen and freezing.was_trainable(held.slots[0])
            freezing.forget(held.slots)
        new = nn.Parameter(new, is_trained)
    held.put(new)


def _storage_kind(tensor: Tensor) -> object:
    if isinstance(tensor, QuantizedWeight):
        return tensor.scheme, tensor.stride(), tensor.qdata.shape, tensor.input_scale is None
    if isinstance(tensor, PackedTable):
        return tensor.format, tensor.stride(), tensor.packed.shape
    return None
