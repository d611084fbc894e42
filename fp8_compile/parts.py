"""What follows the partitioner: the late passes on each graph, then Inductor's code for it."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import fx

from fp8_compile import _torch, weight_cache
from fp8_compile.passes import bags, few_tokens, fuse, hoist, residuals, rounding
from fp8_compile.report import Report


class PartCompiler:
    """Compiles a forward, backward or inference graph."""

    def __init__(self, reports: Sequence[Report], keeps: bool, rounds: bool) -> None:
        self.reports, self.keeps, self.rounds, self.reads_cache = reports, keeps, rounds, False

    def __call__(self, part: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        is_idle = self.rounds and rounding.is_dropped(part)
        with _torch.inductor_config.patch({rounding.SETTING: False} if is_idle else {}):
            return self._compile(part, inputs, **kwargs)

    def _compile(self, part: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        is_inference = kwargs.get("is_inference", False)
        groups = hoist.hoist_weights(part, merge=is_inference) if self.keeps else []
        bags.merge_bags(part)
        for report in self.reports:
            report.graphs.append(fx.GraphModule(part, copy.deepcopy(part.graph)))
        if is_inference:
            residuals.store_residuals(part.graph)
        few_tokens.choose_matmuls(part, is_inference)
        fuse.fuse_quantizes(part)
        if not groups:
            return _torch.generate_code(part, inputs, **kwargs)
        # Training leaves the copies of frozen tables alone.
        self.reads_cache |= is_inference or any(group[0].format is None for group in groups)
        added = [x.meta["val"] for x in part.graph.find_nodes(op="placeholder")[len(inputs) :]]
        # CUDA graphs read static inputs in place.
        static = range(len(inputs), len(inputs) + len(added))
        kwargs["static_input_idxs"] = [*kwargs["static_input_idxs"], *static]
        compiled = _torch.generate_code(part, [*inputs, *added], **kwargs)
        # AOTAutograd's cache stores only Inductor's own results, so no later hit can skip this.
        return _torch.boxed(weight_cache.CachedWeights(compiled, groups))
