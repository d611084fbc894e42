"""What follows the partitioner: the late passes on each graph, then Inductor's code for it."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from fp8_compile.backend import weight_cache
from fp8_compile.compat import aot, inductor
from fp8_compile.passes import pipeline
from fp8_compile.passes.common import precision_casts
from fp8_compile.passes.family import Context


class InnerCompile:
    """Compiles a forward, backward or inference graph."""

    def __init__(self, context: Context) -> None:
        self.context, self.reads_cache = context, False

    def __call__(self, part: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        settings = {precision_casts.SETTING: False} if self.context.drops_casts else {}
        with inductor.inductor_config.patch(settings):
            return self._compile(part, inputs, **kwargs)

    def _compile(self, part: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        is_inference = self.context.is_inference = kwargs.get("is_inference", False)
        pipeline.run(pipeline.Stage.PARTITIONED, part.graph, self.context)
        part.graph.lint()
        part.recompile()
        if not (groups := self.context.hoisted):
            return inductor.generate_code(part, inputs, **kwargs)
        # In training, copies of tables do not count, since `drop` keeps frozen ones anyway.
        self.reads_cache |= is_inference or any(not group[0].row_format for group in groups)
        added = [x.meta["val"] for x in part.graph.find_nodes(op="placeholder")[len(inputs) :]]
        # CUDA graphs read static inputs in place.
        static = range(len(inputs), len(inputs) + len(added))
        kwargs["static_input_idxs"] = [*kwargs["static_input_idxs"], *static]
        compiled = inductor.generate_code(part, [*inputs, *added], **kwargs)
        # AOTAutograd's cache stores only Inductor's own results, so no later hit can skip this.
        return aot.boxed(weight_cache.CachedWeights(compiled, groups))
