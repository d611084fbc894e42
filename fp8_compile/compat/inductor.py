"""Inductor's private APIs: its entry points, its IR and its launches of Triton kernels."""

import functools
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import config as inductor_config
from torch._inductor import ir, list_mode_options
from torch._inductor.codecache import PyCodeCache, write_atomic
from torch._inductor.codegen.wrapper import AllocateLine, PythonWrapperCodegen
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.dependencies import Dep, ReadWrites, StarDep
from torch._inductor.ir import Pointwise, TensorBox
from torch._inductor.kernel.mm import aten__fp8_mm as vendor_scaled_mm
from torch._inductor.lowering import empty_strided, fallback_handler, lowerings, register_lowering
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.select_algorithm import (
    SymbolicGridFn,
    TritonTemplate,
    autotune_select_algorithm,
)
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch._inductor.virtualized import ops as scalar_ops
from torch.utils._ordered_set import OrderedSet
from torch.utils._sympy.functions import FloorDiv, Max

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
    "vendor_scaled_mm",
    "write_atomic",
]


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


# Inductor's IR.


def generate_code(graph: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
    # torch 2.14 passes our decompositions on, cannot hash them, and would then cache nothing.
    kwargs.pop("get_decomp_fn", None)
    with (
        mock.patch.object(PythonWrapperCodegen, "define_kernel", _define_for_static_launch),
        mock.patch.object(PythonWrapperCodegen, "generate_kernel_call", _call_with_allocator),
        mock.patch.object(AllocateLine, "should_reuse_buffer", _reuses_unless_large_copy),
    ):
        return compile_fx_inner(graph, inputs, **kwargs)


_should_reuse_buffer = AllocateLine.should_reuse_buffer
_LARGE_COPY_BYTES = 2**24


def _reuses_unless_large_copy(allocation: Any, freed: Any, size: int) -> bool:
    """Inductor holds a dead buffer for the next layer, even through attention's backward, whose own
    memory it does not see. That spares the host an allocation, which counts only for a small one.
    """
    dtype = allocation.node.get_dtype()
    is_large_copy = dtype.is_floating_point and dtype.itemsize == 1 and size >= _LARGE_COPY_BYTES
    return not is_large_copy and _should_reuse_buffer(allocation, freed, size)


_define_kernel = PythonWrapperCodegen.define_kernel
_QUANTIZE_KERNEL = re.compile(
    r"fp8_(amax|cast|cast_blocks|quantize_rows|row_leans|redo_leaning_mm)_\d+"
)
_AS_USER_KERNEL = re.compile(
    r"user_autotune\((\s+)configs=\[(\{[^{}]*\})?\],(.*?)\s+custom_kernel=True,", re.DOTALL
)


def _define_for_static_launch(wrapper: Any, name: str, body: str, *args: Any, **kwargs: Any) -> Any:
    """Declare a quantize kernel as Inductor declares one of its own that has a single config.

    For a user's kernel, Triton builds a launcher with the C compiler, which takes as long as the
    kernel itself and is slower to call. Inductor's setting against that does not reach its workers.
    """
    if _QUANTIZE_KERNEL.fullmatch(name):
        body = _AS_USER_KERNEL.sub(
            lambda x: f"fixed_config({x[1]}config={x[2] or {}},{x[3]}", body, count=1
        )
    if "make_tensor_descriptor" in body:
        graph_state().setdefault("with descriptors", set()).add(name)
    return _define_kernel(wrapper, name, body, *args, **kwargs)


_generate_kernel_call = PythonWrapperCodegen.generate_kernel_call


def _call_with_allocator(wrapper: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Give Triton its allocator before each launch of a kernel that builds TMA descriptors.

    Each thread and each asyncio task has an allocator of its own. Torch 2.11 sets it before every
    launch, and torch 2.14 only before a kernel's first.
    """
    is_python = not (V.graph.cpp_wrapper or V.graph.fx_wrapper)
    if is_python and name in graph_state().get("with descriptors", ()):
        device = V.graph.get_current_device_or_throw().type
        allocate = f"lambda size, *_: torch.empty(size, dtype=torch.int8, device={device!r})"
        wrapper.writeline(f"triton.set_allocator({allocate})")
    return _generate_kernel_call(wrapper, name, *args, **kwargs)


# In the `meta` of a node whose operands and result Inductor rounds under `emulate_precision_casts`.
ROUNDS = "low_precision_pointwise_barrier"


def write_out(node: fx.Node) -> None:
    """Have Inductor store a node's result, and not compute it again for each reader."""
    node.meta["inductor_realize_to_strides"] = True


def current_node() -> fx.Node:
    return V.graph.current_node


def graph_state() -> dict[str, Any]:
    """A dict that all the lowerings of one graph share."""
    return vars(V.graph).setdefault("_fp8_compile_state", {})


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
    """`x` written out, if it is not yet, with strides that no longer change."""
    stored = ir.ExternKernel.realize_input(x)
    ir.as_storage_and_layout(stored, freeze=True)
    return TensorBox(stored)


def contiguous(x: TensorBox) -> Any:
    """`x` as a matmul's input: written out, contiguous, and at an aligned address."""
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
    """A module with a file in Inductor's cache, since Triton reads its functions from files.

    Do not keep it for another compile: the cache's folder may be gone by then.
    """
    return PyCodeCache.load(source)


def launch(
    kernel: Any, programs: Any, warps: int, written: Sequence[str] = (), /, **arguments: Any
) -> None:
    """Add a launch of a hand-written Triton kernel to the code that Inductor is generating.

    `written` names all the arguments that it stores to. Without them, they are worked out.
    """
    table = triton_kernel_wrap.kernel_side_table
    analysis = functools.partial(_declared, written) if written else _analyze_once
    with mock.patch.object(triton_kernel_wrap, _ANALYSIS, analysis):
        lowerings[triton_kernel_wrap.triton_kernel_wrapper_mutation](
            kernel_idx=table.add_kernel(_with_warps(kernel, warps)),
            constant_args_idx=table.add_constant_args({}),
            grid=[(programs, 1, 1)],
            tma_descriptor_metadata={},
            kwargs=arguments,
        )


# To learn which arguments a kernel writes, Inductor runs Triton's front end for every launch. Even
# once for each quantize kernel, that is a fifth of a compile.
_ANALYSIS = next(
    name
    for name in ("identify_accessed_tensors", "identify_mutated_tensors")
    if hasattr(triton_kernel_wrap, name)
)
_analyze = getattr(triton_kernel_wrap, _ANALYSIS)
_analyses: dict[Hashable, Any] = {}


def _declared(written: Sequence[str], kernel: Any, arguments: dict[str, Any], *_: Any) -> Any:
    accesses = getattr(triton_kernel_wrap, "TensorAccesses", None)
    if accesses is None:
        return list(written)
    tensors = [name for name, value in arguments.items() if isinstance(value, TensorBox)]
    reads, writes = (OrderedSet[Dep](map(StarDep, names)) for names in (tensors, written))
    return accesses(ReadWrites(reads, writes, OrderedSet()), can_fuse_epilogue=False)


def _analyze_once(kernel: Any, arguments: dict[str, Any], *rest: Any) -> Any:
    """For our kernels, the answer depends only on which pointers are None."""
    source = getattr(kernel, "src", None) or kernel.fn.src
    key = source, frozenset(name for name, value in arguments.items() if value is None)
    if key not in _analyses:
        _analyses[key] = _analyze(kernel, arguments, *rest)
    return _analyses[key]


@functools.cache
def _with_warps(kernel: Any, warps: int) -> Any:
    import triton

    # Inductor compiles a kernel with a config once per shape, and one without it once for all.
    if warps == triton.Config({}).num_warps:
        return kernel
    return triton.autotune([triton.Config({}, num_warps=warps)], key=[])(kernel)


def custom_passes(setting: Any) -> Iterable[Any]:
    """The passes in one of Inductor's custom pass settings: none, one or a list."""
    return setting if isinstance(setting, list | tuple) else filter(None, [setting])
