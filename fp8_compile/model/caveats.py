"""Warnings about options that cannot do what they say for this model or device."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from fp8_compile.config import devices
from fp8_compile.config.options import Options
from fp8_compile.config.selection import HEAD, Globs, lacks, not_selected, override_for
from fp8_compile.model.graph_inputs import GraphInputs


def hidden_experts(modules: Iterable[nn.Module]) -> Iterator[str]:
    """A message for Hugging Face experts whose matmuls reach no graph."""
    for part in (part for module in modules for part in module.modules()):
        way = getattr(getattr(part, "config", None), "_experts_implementation", "auto") or "eager"
        if hasattr(part, "has_gate") and way not in ("auto", "grouped_mm", "batched_mm"):
            yield (
                f"{type(part).__name__} stays in high precision and out of the report: Dynamo "
                f"cannot trace the experts implementation {way!r}. Call "
                "model.set_experts_implementation('grouped_mm') before compiling."
            )


def device_caveat(device: devices.Device, options: Options) -> str | None:
    has_tables = any(format for _, format in options.embedding)
    if has_tables and not (device.runs_triton or device is devices.CPU):
        linears = " and linears" if options.quantizes() and not options.force else ""
        emulated = ", and the recipe is emulated" if options.quantizes() and options.force else ""
        return (
            f"There are no kernels for {device.name}, so its tables{linears} stay in high "
            f"precision{emulated}. {_known_gpus()}"
        )
    if device is devices.CPU and options.quantizes():
        return (
            "FP8 is emulated on the CPU: the same FP8 values go through a float32 matmul. "
            "That shows the accuracy of FP8, not its speed."
        )
    recipes = [options.recipe, *(recipe for _, recipe in options.overrides)]
    lack = next(filter(None, (lacks(device, recipe) for recipe in recipes)), None)
    if lack is None:
        return None
    lack = "T" + lack[1:]
    if options.force:
        return f"{lack}, so the recipe is emulated, which is slow."
    if not device.runs_triton:
        return (
            f"{lack}, so its linears stay in high precision. {_known_gpus()} "
            "The option force=True emulates FP8, for checking accuracy."
        )
    instead = "'blockwise' or 'rowwise'" if device.native else "'weight_only' for serving"
    return (
        f"{lack}, so its linears stay in high precision, and weights that are stored in FP8 run "
        f"weight-only. Choose {instead}, or emulate the recipe with force=True."
    )


def _known_gpus() -> str:
    known = ", ".join(name for name, row in devices.DEVICES.items() if row.runs_triton)
    return f"The known GPUs are {known}."


def idle_patterns(options: Options, names: GraphInputs) -> Iterator[str]:
    """A message for each pattern that can change nothing among the modules that a frame sees."""
    patterns = [
        *(("include", glob) for glob in options.include or ()),
        *(("exclude", glob) for glob in options.exclude),
        *(("overrides", glob) for glob, _ in options.overrides),
        *(("embedding", glob) for glob, _ in options.embedding if glob != "*"),
    ]
    globs, covered = Globs([glob for _, glob in patterns]), defaultdict(list)
    for fqn in names.holders:
        for index in globs.covering(fqn):
            covered[index].append(fqn)
    for index, (key, glob) in enumerate(patterns):
        if why := _why_idle(key, glob, covered[index], options, names):
            yield f"The {key} pattern {glob!r} has no effect: {why}"


def _why_idle(
    key: str, glob: str, covered: Sequence[str], options: Options, names: GraphInputs
) -> str | None:
    """`covered` are the modules with a weight matrix that the glob covers."""
    if not covered:
        seen = " or ".join(names.roots) or "this function"
        return (
            f"it names no module with a weight matrix in {seen}, whose names are like "
            f"{names.holders[:4]}. Where Dynamo compiles a block on its own, as it does after some "
            "graph breaks, names are relative to that block. Under fp8_compile.enable they are not."
        )
    if key == "exclude":
        return None
    covered = [fqn for fqn in covered if not not_selected(fqn, options)]
    if not covered:
        return "include and exclude leave out all that it names."
    if key == "embedding":
        return (
            None if set(covered) & names.tables else "it names no nn.Embedding or nn.EmbeddingBag."
        )
    if options.quantize_head is False and all(names.roles.get(fqn) == HEAD for fqn in covered):
        return "it names only the vocabulary head, which also needs quantize_head=True."
    if key == "overrides" and all(override_for(fqn, options) != glob for fqn in covered):
        return "earlier overrides cover all that it names, and the first match wins."
    return None
