"""Inductor's private APIs: its entry points, its IR and its launches of Triton kernels."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import config as inductor_config
from torch._inductor import ir, list_mode_options
from torch._inductor.codecache import PyCodeCache, write_atomic
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.ir import Pointwise, TensorBox
from torch._inductor.kernel.mm import aten__fp8_mm as vendor_scaled_mm
from torch._inductor.lowering import empty_strided, fallback_handler, lowerings, register_lowering
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.select_algorithm import (
    SymbolicGridFn,
    TritonTemplate,
    autotune_select_algorithm,
)
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch._inductor.virtualized import ops as scalar_ops
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._sympy.functions import FloorDiv, Max

from fp8_compile.compat import patches

__all__ = [
    "CustomGraphPass",
    "FloorDiv",
    "Pointwise",
    "SymbolicGridFn",
    "TensorBox",
    "TritonTemplate",
    "cache_dir",
    "compile_fx",
    "fallback_handler",
    "inductor_config",
    "list_mode_options",
    "lowerings",
    "register_lowering",
    "scalar_ops",
    "select_decomp_table",
    "stable_topological_sort",
    "vendor_scaled_mm",
    "write_atomic",
]


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def custom_passes(setting: Any) -> Iterable[Any]:
    """The passes in one of Inductor's custom pass settings: none, one or a list."""
    return setting if isinstance(setting, list | tuple) else filter(None, [setting])


def trace(function: Callable[..., Any], values: Sequence[Any]) -> fx.Graph:
    """The graph of a function on a graph's fake tensors, in the ops that Inductor lowers."""
    fake_mode: Any = detect_fake_mode(values)
    with fake_mode, enable_python_dispatcher(), torch.no_grad():
        traced = make_fx(lambda *args: function(*args), select_decomp_table())(*values)
    traced.graph.eliminate_dead_code()
    return traced.graph


def generate_code(graph: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
    """Compile one partitioned graph with Inductor."""
    # Torch 2.14 passes our decompositions here. It cannot hash them, and would cache nothing.
    kwargs.pop("get_decomp_fn", None)
    with patches.patch_codegen():
        return compile_fx_inner(graph, inputs, **kwargs)


# This `meta` key makes Inductor round a node's operands and result under `emulate_precision_casts`.
ROUNDS = "low_precision_pointwise_barrier"


def write_out(node: fx.Node) -> None:
    """Have Inductor store a node's result, and not compute it again for each reader."""
    node.meta["inductor_realize_to_strides"] = True


def never_written(x: TensorBox) -> TensorBox:
    """Keep Inductor from using an op's result for anything else once it has been read."""
    V.graph.never_reuse_buffers.add(x.get_name())
    return x


def current_node() -> fx.Node:
    return V.graph.current_node


def graph_state() -> dict[str, Any]:
    """A dict that all the lowerings of one graph share."""
    return patches.graph_state()


def overlap_launches() -> None:
    """Have each Triton kernel of this graph launched while the one before it still runs."""
    graph_state()[patches.OVERLAPS] = True


def known(claim: Any) -> bool:
    """Whether a claim about sizes holds for all of their values."""
    return V.graph.sizevars.statically_known_true(claim)


def size_expressions(sizes: Sequence[int | torch.SymInt]) -> list[Any]:
    return convert_shape_to_inductor(sizes)


def ceil_div(size: Any, divisor: int) -> Any:
    return FloorDiv(size + divisor - 1, divisor)


def at_least_one(size: Any) -> Any:
    return size if known(size >= 1) else Max(size, 1)


def empty(size: Sequence[Any], dtype: torch.dtype, device: torch.device) -> TensorBox:
    strides = ir.FlexibleLayout.contiguous_strides(size)
    return empty_strided(size, strides, dtype=dtype, device=device)


def in_memory(x: TensorBox) -> TensorBox:
    """Have `x` stored in a buffer, if it is not yet, and fix its strides."""
    stored = ir.ExternKernel.realize_input(x)
    ir.as_storage_and_layout(stored, freeze=True)
    return TensorBox(stored)


def contiguous(x: TensorBox) -> Any:
    """Make `x` fit to be a matmul's input: in a contiguous buffer, at an aligned address."""
    stored = ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(x))
    if not V.graph.sizevars.statically_known_multiple_of(stored.get_layout().offset, 16):
        stored = ir.ExternKernel.require_contiguous(ir.ExternKernel.copy_input(stored))
    return ir.ExternKernel.realize_input(stored)


def rows_of(x: TensorBox, start: Any, count: Any) -> TensorBox:
    return TensorBox(ir.SliceView.create(x.data, 0, start, start + count, clamp=False))


def transposed(x: Any) -> Any:
    return ir.PermuteView.create(x, [1, 0])


def contiguous_layout(size: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Any:
    return ir.FixedLayout(device, dtype, size)


def fastest(name: str, choices: list[Any], inputs: list[Any], layout: Any) -> TensorBox:
    result = autotune_select_algorithm(name, choices, inputs, layout)
    return result[0] if isinstance(result, tuple) else result


def load_source(source: str) -> Any:
    """Import source code from a file in Inductor's cache, since Triton reads kernels from files.

    Do not keep the module for another compile, because the cache's folder may be gone by then.
    """
    return PyCodeCache.load(source)


def launch(
    kernel: Any, programs: Any, warps: int, written: Sequence[str] = (), /, **arguments: Any
) -> None:
    """Add a launch of a hand-written Triton kernel to the code that Inductor is generating.

    `written` names all the arguments that it stores to. If it is empty, Inductor finds them.
    """
    table = triton_kernel_wrap.kernel_side_table
    with patches.patch_write_analysis(written):
        lowerings[triton_kernel_wrap.triton_kernel_wrapper_mutation](
            kernel_idx=table.add_kernel(_with_warps(kernel, warps)),
            constant_args_idx=table.add_constant_args({}),
            grid=[(programs, 1, 1)],
            tma_descriptor_metadata={},
            kwargs=arguments,
        )


@functools.cache
def _with_warps(kernel: Any, warps: int) -> Any:
    import triton

    # Inductor compiles a kernel with a config once per shape, and one without it once for all.
    if warps == triton.Config({}).num_warps:
        return kernel
    return triton.autotune([triton.Config({}, num_warps=warps)], key=[])(kernel)
