"""What follows the partitioner: the late passes on each graph, then Inductor's code for it."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import fx

from fp8_compile.backend import weight_cache
from fp8_compile.compat import aot, inductor
from fp8_compile.passes.common import (
    fuse_quantize,
    hoist_weights,
    precision_casts,
    realize_residuals,
)
from fp8_compile.passes.embedding import merge_bags
from fp8_compile.passes.linear import small_batch
from fp8_compile.report import Report


class PartCompiler:
    """Compiles a forward, backward or inference graph."""

    def __init__(self, reports: Sequence[Report], keeps: bool, rounds: bool) -> None:
        self.reports, self.keeps, self.rounds, self.reads_cache = reports, keeps, rounds, False

    def __call__(self, part: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        is_idle = self.rounds and precision_casts.is_dropped(part)
        with inductor.inductor_config.patch({precision_casts.SETTING: False} if is_idle else {}):
            return self._compile(part, inputs, **kwargs)

    def _compile(self, part: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        is_inference = kwargs.get("is_inference", False)
        groups = hoist_weights.hoist_weights(part, merge=is_inference) if self.keeps else []
        merge_bags.merge_bags(part)
        for report in self.reports:
            report.graphs.append(fx.GraphModule(part, copy.deepcopy(part.graph)))
        if is_inference:
            realize_residuals.store_residuals(part.graph)
        small_batch.choose_matmuls(part, is_inference)
        fuse_quantize.fuse_quantizes(part)
        if not groups:
            return inductor.generate_code(part, inputs, **kwargs)
        # Training leaves the copies of frozen tables alone.
        self.reads_cache |= is_inference or any(group[0].format is None for group in groups)
        added = [x.meta["val"] for x in part.graph.find_nodes(op="placeholder")[len(inputs) :]]
        # CUDA graphs read static inputs in place.
        static = range(len(inputs), len(inputs) + len(added))
        kwargs["static_input_idxs"] = [*kwargs["static_input_idxs"], *static]
        compiled = inductor.generate_code(part, [*inputs, *added], **kwargs)
        # AOTAutograd's cache stores only Inductor's own results, so no later hit can skip this.
        return aot.boxed(weight_cache.CachedWeights(compiled, groups))
