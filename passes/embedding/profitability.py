"""Keep the look-ups whose rows fit their format, and whose table is packed ahead of the call."""

from collections.abc import Sequence

from fp8_compile.config import devices, row_formats
from fp8_compile.config.options import Options
from fp8_compile.passes.cost_model import QUANTIZE_FIRST
from fp8_compile.passes.family import Choice, Context
from fp8_compile.passes.graph.candidates import Candidate


def review(choices: Sequence[Choice[Candidate]], context: Context) -> list[Choice[Candidate]]:
    return [x.declined(_reason(x, context.options) if x.sites() else None) for x in choices]


def _reason(choice: Choice[Candidate], options: Options) -> str | None:
    assert choice.format is not None
    multiple = row_formats.layout_of(choice.format, 4).codec.dim_multiple
    if choice.op.weight_shape[1] % multiple:
        return f"{choice.format} rows need a dimension that is a multiple of {multiple}"
    # `force` and the CPU are there to show a format's accuracy.
    is_gpu = devices.facts(choice.op.device).runs_triton
    if options.cache_weights is True or options.force or not is_gpu:
        return None
    reason = "packing its rows in each call is slower than reading the float ones; see force"
    return f"{reason}. {QUANTIZE_FIRST}" if options.cache_weights == "auto" else reason
