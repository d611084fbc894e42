"""Turns a float checkpoint into an FP8 one, with only a model's outline and one shard in memory."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8_compile.checkpoints import atomic_write, key_mapping, saving, source_folder, streaming
from fp8_compile.checkpoints.files import CONFIG, DIFFUSERS_STEM, STEM, first_few, folder_path
from fp8_compile.checkpoints.model_state import is_diffusers
from fp8_compile.checkpoints.reader import Reader
from fp8_compile.checkpoints.writer import Item, Writer
from fp8_compile.config.options import Options, parse_options
from fp8_compile.config.weight_format import Scheme
from fp8_compile.model import quantize, tied_tables
from fp8_compile.model.quantize import Step
from fp8_compile.model.quantize_report import QuantizeReport, WeightReport, weight_report

_UNKNOWN = "the model's class has no such tensor"


@dataclass(frozen=True)
class Result:
    report: QuantizeReport
    # The sizes of the files with weights.
    bytes_before: int
    bytes_after: int
    # The part of `bytes_after` that is in the files which only this package reads.
    bytes_in_extras: int
    # The source's files that hold the weights in other forms.
    left_out: list[str]


def convert(
    source: str,
    out: str | os.PathLike[str],
    options: Mapping[str, Any] | None = None,
    *,
    subfolder: str = "",
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Result:
    """Write to `out` what `from_pretrained` and `save_pretrained` would, and the other files."""
    from tqdm import tqdm

    parsed, target = parse_options(options), folder_path(out)
    if parsed.quantize_head is True:
        raise ValueError(
            "A checkpoint does not hold the head's FP8 copy. Give quantize_head=True to "
            "from_pretrained instead."
        )
    if not atomic_write.is_unused(target):
        raise ValueError(f"{target} is not an empty folder. Give a new one, or delete it first.")
    with source_folder.open_source(source, subfolder, revision) as folder, torch.no_grad():
        if target.resolve().is_relative_to(folder.path.resolve()):
            raise ValueError(f"{target} is inside the source. Give a folder outside it.")
        with folder.one_save():
            config = folder.json(CONFIG)
            model = source_folder.blank_model(folder, trust_remote_code)
            shards = folder.shards()
            reader = Reader(folder, shards)
        if reader.is_quantized:
            raise ValueError(
                f"{source} is quantized already. Load it with fp8_compile.from_pretrained, or "
                "convert the float model."
            )
        job, sizes = _Job(model, reader, parsed), [shard.path.stat().st_size for shard in shards]
        with atomic_write.stage(target) as stage:
            left_out = source_folder.copy_other_files(folder, {x.path for x in shards}, stage)
            writer = Writer(
                stage=stage,
                folder=target,
                stem=DIFFUSERS_STEM if is_diffusers(model) else STEM,
                shard_bytes=min(max(sizes), saving.SHARD_BYTES),
                has_original_keys=not is_diffusers(model),
                describes_itself=is_diffusers(model),
            )
            with tqdm(total=sum(sizes), unit="B", unit_scale=True, desc="Converting") as bar:
                writer.save(
                    job.items(bar.update), config, not is_diffusers(model), job.float_linears
                )
                bar.update(bar.total - bar.n)
    plain, extras = (
        sum(path.stat().st_size for path in target.glob(pattern))
        for pattern in ("*.safetensors", "fp8_compile-*.extras")
    )
    return Result(QuantizeReport.of(job.weights), sum(sizes), plain + extras, extras, left_out)


class _Job:
    """The plan for a checkpoint's tensors, which is checked before any of them is read."""

    def __init__(self, model: nn.Module, reader: Reader, options: Options) -> None:
        self.model, self.entries = model, reader.entries
        self.steps = streaming.steps_by_name(model, options)
        self.loading = key_mapping.loading_steps(model) if reader.has_original_keys else []
        self.routes = key_mapping.to_model(model, self.loading, self.entries)
        self.weights: list[WeightReport] = []
        sources: dict[str, Any] = {x: self.entries[key] for key, x in self.routes.renamed.items()}
        # The names of the tensors that each conversion gives, by the first of them.
        self.results: dict[str, list[str]] = {}
        for conversion in self.routes.conversions:
            results = conversion.results(self.entries)
            sources, self.results[conversion.first_result] = sources | results, list(results)
        self._check(sources, reader.path)
        for step in self.steps.values():
            tied_tables.mark(step.slots, quantize.selects_table(step.slots, options))
        # A reader takes any linear that the config does not list for an FP8 one.
        self.float_linears = [
            slot.fqn
            for name, step in self.steps.items()
            for slot in step.slots
            if slot.is_linear() and not (step.form and name in sources)
        ]

    def _check(self, sources: Mapping[str, Any], path: Path) -> None:
        for name, source in sources.items():
            shape = self.steps[name].slots[0].get().shape if name in self.steps else source.shape
            if source.shape != shape:
                raise ValueError(
                    f"{source} has shape {list(source.shape)}, and {CONFIG} gives {list(shape)}. "
                    "Use the config that was saved with these tensors."
                )
        if not any(step.form for name, step in self.steps.items() if name in sources):
            raise ValueError(
                f"The options select no weight that {path} has, so nothing would be quantized. "
                "Check include, exclude and the recipe, and that the config fits the tensors."
            )
        absent = (x for x in self.steps.values() if not any(y.path in sources for y in x.slots))
        if missing := {step.slots[0].path: None for step in absent}:
            warnings.warn(
                f"{path} lacks {first_few(missing)}, and so will the result.", stacklevel=1
            )

    def items(self, note_progress: Callable[[int], object]) -> Iterator[Item]:
        def read(key: str) -> Tensor:
            values = self.entries[key].read()
            note_progress(values.nbytes)
            return values

        by_key = {key: x for x in self.routes.conversions for key in x.inputs}
        by_expert = {x.first_result for x in self.routes.conversions if self._is_by_expert(x)}
        # Llama 4's experts get other keys than they have in a float checkpoint.
        splitting = key_mapping.own_steps(self.model)
        for key in self.entries:
            conversion, name = by_key.get(key), self.routes.renamed.get(key, key)
            if conversion is None:
                step = self.steps.get(name) if key in self.routes.renamed else None
                item = self._item(key, read(key), step)
                steps = splitting if step and step.slots[0].is_stack() else []
                yield from saving.under_original_keys(self.model, steps, [item])
                del item
            elif conversion.first_result in by_expert:
                slots, form, reason = self.steps[conversion.first_result]
                form = form.of_one_matrix if isinstance(form, Scheme) else form
                yield self._item(key, read(key), Step(slots, form, reason))
            elif key == next(iter(conversion.inputs)):
                yield from self._converted(conversion, read)

    def _is_by_expert(self, conversion: key_mapping.Conversion) -> bool:
        """Whether its inputs are the very matrices that are quantized, so no stack is needed."""
        step = self.steps.get(conversion.first_result)
        if not (conversion.only_stacks and step and step.slots[0].is_stack()):
            return False
        heights = {self.entries[key].shape[0] for key in conversion.inputs}
        return not step.slots[0].is_transposed() and heights == {step.slots[0].matrix_rows()}

    def _converted(
        self, conversion: key_mapping.Conversion, read: Callable[[str], Tensor]
    ) -> Iterator[Item]:
        """Quantize tensors as the model has them, and give them the checkpoint's layout again."""
        steps = [self.steps.get(name) for name in self.results[conversion.first_result]]
        if not any(step and step.form for step in steps):
            yield from (self._item(key, read(key), steps[0]) for key in conversion.inputs)
            return
        results = conversion.run(read).items()
        items = [self._item(name, values, self.steps.get(name)) for name, values in results]
        used = [step for step in self.loading if step.was_used()]
        yield from saving.under_original_keys(self.model, used, items)

    def _item(self, key: str, values: Tensor, step: Step | None) -> Item:
        tensor = values
        if step and step.form:
            quantize.check_dtype(key, values)
            quantize.check_values(step, values)
            tensor = quantize.quantized(step, values)
        self.weights.append(
            weight_report(key, tensor, values.nbytes, step.reason if step else _UNKNOWN)
        )
        return Item(key, tensor, step.slots if step else [], is_private=True)
