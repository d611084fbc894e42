"""Count matmul FLOPs as a model runs, with no help from the passes that choose what to rewrite."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fp8_compile.compat import aot
from fp8_compile.compat.modules import TorchDispatchMode, tree_leaves

# The position of the left operand in each op that multiplies matrices.
_LEFT = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_grouped_mm", "grouped_mm_fallback"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), 1),
}
_GATHERS = ("index", "index_select")


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


class WeightFlops(TorchDispatchMode):
    """Watches an eager forward for matmuls by these weights, or by what is made of them alone.

    `total` includes the matmul that backward needs for each operand that takes a gradient.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.total = 0
        # By storage, so that views count. Holding the tensors keeps their addresses apart.
        self.weights = {x.untyped_storage().data_ptr(): x for x in weights}

    def _is_weight(self, x: Tensor) -> bool:
        return x.untyped_storage().data_ptr() in self.weights

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if name in _LEFT:
            left, right = args[_LEFT[name] :][:2]
            if self._is_weight(left) != self._is_weight(right):
                passes = 1 + left.requires_grad + right.requires_grad
                self.total += 2 * result.numel() * left.size(-1) * passes
        else:
            # Rows that indices pick from a table are activations, but whole matrices are weights.
            sources = args[:1] if name in _GATHERS and args[0].dim() > 2 else _tensors(args)
            if sources and all(map(self._is_weight, sources)):
                self.weights |= {x.untyped_storage().data_ptr(): x for x in _tensors(result)}
        return result


class Fp8Flops:
    """Runs graphs op by op, in place of generated code, and counts their FP8 matmuls."""

    def __init__(self) -> None:
        self.total = 0
        # By address, how many values an FP8 copy was made from. Its own size includes padding.
        self.values: dict[int, int] = {}

    def compile(self, graph: fx.GraphModule, *_: Any, **__: Any) -> Callable[..., Any]:
        flops = self

        class Counting(fx.Interpreter):
            def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
                result = target(*args, **kwargs)
                if getattr(target, "namespace", None) == "fp8":
                    flops.note(target.overloadpacket.__name__, args, result)
                return result

        return aot.boxed(lambda inputs: Counting(graph).run(*inputs))

    def note(self, name: str, args: Sequence[Any], result: Any) -> None:
        if name.endswith("_mm"):
            left, right = args[0], args[2]
            values = self.values[left.data_ptr()] if _is_fp8(left) else left.numel()
            self.total += 2 * values * right.size(-2) if left.numel() else 0
        else:
            for copy in filter(_is_fp8, _tensors(result)):
                # An op may compute what it quantizes from several tensors.
                shape = torch.broadcast_shapes(*(x.shape for x in _tensors(args[0])))
                self.values[copy.data_ptr()] = shape.numel()


def _is_fp8(x: Tensor) -> bool:
    return x.is_floating_point() and x.element_size() == 1 and torch.finfo(x.dtype).min < 0
