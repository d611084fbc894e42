"""A GPU target without a GPU.

Inside `simulate("sm90")`, CPU tensors take the passes and lowerings of that card. Inductor emits
Triton for them, and each launch runs in Triton's interpreter. The kernels can then be counted and
compiled ahead of time for the real card.

The interpreter's own float casts round wrongly, so torch's stand in for them. This checks indexing
and arithmetic; only the GPU tests check the card's casts and matrix instructions.
"""

import functools
import re
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from torch._inductor import async_compile, config, graph, scheduler, select_algorithm
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen import common
from torch._inductor.runtime import hints, triton_helpers, triton_heuristics
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import mangle_type

from fp8_compile import _torch, devices, reference
from fp8_compile.lowerings import block_matmul

TARGETS = {
    "sm80": GPUTarget("cuda", 80, 32),
    "sm90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}

_FLOATS = {
    tl.float64: torch.float64,
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
    tl.float8e4b8: torch.float8_e4m3fnuz,
    tl.float8e5b16: torch.float8_e5m2fnuz,
}


@dataclass
class Gpu:
    name: str
    run: bool
    # In launch order: a Kernel, or "vendor" for torch._scaled_mm.
    launches: list = field(default_factory=list)

    def names(self):
        return [getattr(launch, "name", launch) for launch in self.launches]

    def kernels(self):
        return list(dict.fromkeys(k for k in self.launches if isinstance(k, Kernel)))


class Kernel:
    """One kernel of the generated code, in place of Inductor's autotuner."""

    def __init__(self, gpu, kind, arguments, function):
        self.gpu, self.function = gpu, function
        self.triton_meta, self.meta = arguments["triton_meta"], arguments["inductor_meta"]
        ours = re.search(r"fp8_\w+", function.__name__) if kind == "user_autotune" else None
        self.name = ours[0] if ours else kind.removeprefix("persistent_")
        settings = (arguments.get("configs") or [arguments])[0]
        self.options = {k: settings[k] for k in ("num_warps", "num_stages") if k in settings}
        blocks = {"XBLOCK": 256 if kind == "pointwise" else 16, "YBLOCK": 16, "R0_BLOCK": 256}
        self.constants = {
            **{name: size for name, size in blocks.items() if name in function.arg_names},
            **self.triton_meta["constants"],
        }

    def run(self, *args, stream=None):
        self.gpu.launches.append(self)
        if not self.gpu.run:
            return
        names = [p.name for p in self.function.params if not p.is_constexpr]
        values = {**dict(zip(names, args, strict=False)), **self.constants}
        if self.meta["grid_type"] == "FixedGrid":
            grid = args[-3:]
        else:
            axes = [axis for axis in "xy" if f"{axis}numel" in values]
            grid = [
                triton.cdiv(values[f"{axis}numel"], values.get(f"{axis.upper()}BLOCK", 1))
                for axis in axes
            ]
        with _interpreting(), np.errstate(all="ignore"):
            _interpreted(self.function.fn)[tuple(grid)](**values)

    def compile(self):
        """Compile for the real card."""
        signature = {**self.triton_meta["signature"], **dict.fromkeys(self.constants, "constexpr")}
        source = ASTSource(self.function, signature, self.constants, self.triton_meta["configs"][0])
        return triton.compile(source, target=TARGETS[self.gpu.name], options=self.options)


class DirectLaunch(Kernel):
    """A kernel that is launched from Python, and not by generated code."""

    def __init__(self, gpu, function, values, options):
        self.gpu, self.function, self.name, self.options = gpu, function, function.__name__, options
        fixed = {p.name for p in function.params if p.is_constexpr or values[p.name] is None}
        self.constants = {name: values[name] for name in fixed}
        signature = {
            n: "constexpr" if n in fixed else mangle_type(values[n]) for n in function.arg_names
        }
        pointers = [i for i, kind in enumerate(signature.values()) if kind[0] == "*"]
        aligned = {(i,): [["tt.divisibility", 16]] for i in pointers}
        self.triton_meta = {"signature": signature, "configs": [aligned]}


def _launch_directly(gpu, function, *args, grid, warmup, **kwargs):
    options = {key: kwargs.pop(key) for key in list(kwargs) if key not in function.arg_names}
    values = dict(zip(function.arg_names, args, strict=False)) | kwargs
    gpu.launches.append(DirectLaunch(gpu, function, values, options))
    if gpu.run:
        with _interpreting(), np.errstate(all="ignore"):
            _interpreted(function.fn)[grid](**values)


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _to_torch(handle):
    data = np.ascontiguousarray(handle.data).copy()
    return torch.from_numpy(data).view(_FLOATS[handle.dtype.scalar]).reshape(handle.data.shape)


def _cast(builder, source, target, *_):
    if source.dtype.scalar not in _FLOATS or target.scalar not in _FLOATS:
        return _INTERPRETER_CAST(builder, source, target)
    x, dtype = _to_torch(source).double(), _FLOATS[target.scalar]
    if dtype.itemsize == 1:  # As the hardware does, even to an infinity.
        x = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    raw = x.to(dtype).reshape(-1).view(torch.uint8).numpy()
    data = raw.view(interpreter._get_np_dtype(target)).reshape(x.shape)
    return interpreter.TensorHandle(data, target.scalar)


_INTERPRETER_CAST = interpreter.InterpreterBuilder.cast_impl


def _dot(builder, a, b, acc, *_):
    product = _to_torch(a).float() @ _to_torch(b).float()
    return interpreter.TensorHandle(product.numpy() + acc.data, acc.dtype.scalar)


def _fused_multiply_add(builder, x, y, z):
    """The interpreter's own rounds twice."""
    exact = x.data.astype(np.float64) * y.data + z.data
    return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)


def _assert(builder, condition, message):
    assert condition.data.all(), message


@contextmanager
def _interpreting():
    builder = interpreter.InterpreterBuilder
    fnuz = ("fp8e4b8", "fp8e5b16")
    options = interpreter.InterpreterOptions(
        supported_fp8_dtypes=("fp8e4nv", "fp8e5", *fnuz),
        deprecated_fp8_dot_operand_dtypes=(),
        debug=True,
        sanitize_overflow=False,
    )

    def call(function, *args, **kwargs):
        # The launch has patched the language that our kernels' modules use, which is slow.
        if function.fn.__module__.startswith("fp8_compile"):
            return _interpreted(function.fn).rewrite()(*args, **kwargs)
        scope = interpreter._patch_lang(function.fn)
        try:
            return _interpreted(function.fn).rewrite()(*args, **kwargs)
        finally:
            scope.restore()

    def patch_language(function, original=interpreter._patch_lang):
        scope = original(function)
        # Triton 3.6 interprets no fnuz type, and NumPy 2.4 refuses its int() of an array.
        scope.set_attr(tl.dtype, "to_ir", lambda dtype, _: dtype)
        scope.set_attr(tl.tensor, "__index__", lambda x: int(x.handle.data.item()))
        return scope

    with _patched(
        (interpreter, "_patch_lang", patch_language),
        (triton.JITFunction, "__call__", call),
        (interpreter.interpreter_builder, "options", options),
        (builder, "cast_impl", _cast),
        (builder, "create_fp_to_fp", _cast),
        (builder, "create_dot", _dot),
        (builder, "create_fma", _fused_multiply_add),
        (builder, "create_assert", _assert),
        # The interpreter has no libdevice, and runs a custom reduction element by element.
        (libdevice, "exp", lambda x: tl.exp(x)),
        (libdevice, "tanh", lambda x: 2 / (1 + tl.exp(-2 * x)) - 1),
        (libdevice, "erf", lambda x: tl.erf(x)),
        (libdevice, "isinf", lambda x: tl.abs(x) == float("inf")),
        (libdevice, "isnan", lambda x: x != x),
        (libdevice, "rsqrt", lambda x: tl.rsqrt(x)),
        (triton_helpers, "max2", lambda x, dim: tl.max(x, dim)),
    ):
        yield


def _vendor_scaled_mm(
    gpu, a, b, a_scale, b_scale, bias=None, *, out_dtype, use_fast_accum=False, out=None
):
    """torch._scaled_mm, which here refuses all that some card's build of it refuses."""
    gpu.launches.append("vendor")
    e4m3 = devices.DEVICES[gpu.name].e4m3
    assert a.size(1) % 16 == 0 and b.size(1) % 16 == 0
    assert a.is_contiguous() and b.T.is_contiguous()
    assert e4m3 in (a.dtype, b.dtype)
    is_by_blocks = a_scale.dim() == 2 and a_scale.size(1) > 1
    if is_by_blocks:
        steps = -(-a.size(1) // 128)
        assert gpu.name == "sm90" and steps % 4 == a.size(0) % 4 == 0 and not use_fast_accum
        assert a_scale.shape == (a.size(0), steps) and a_scale.T.is_contiguous()
        assert b_scale.shape == (steps, -(-b.size(1) // 128)) and b_scale.T.is_contiguous()
    elif not a_scale.shape == b_scale.shape == (1,):
        assert a_scale.shape == (a.size(0), 1) and b_scale.shape == (1, b.size(1))
        assert a_scale.is_contiguous() and b_scale.is_contiguous()
        assert b.dtype == e4m3 and out_dtype == torch.bfloat16
    if bias is not None:
        assert bias.dtype == out_dtype != torch.float32
        assert bias.is_contiguous() and bias.data_ptr() % 16 == 0
    if out is None:
        out = torch.empty(a.size(0), b.size(1), dtype=out_dtype)
    if gpu.run and is_by_blocks:
        out.copy_(
            reference.scaled_mm(a, a_scale, b.T, b_scale.T, bias, out_dtype, False, (128, 128))
        )
    elif gpu.run:
        product = (a.float() @ b.float()) * (a_scale * b_scale)
        out.copy_(product if bias is None else product + bias)
    return out


def _hopper_block_mm(gpu, left, left_scale, right, right_scale, bias, out, block, _):
    """The interpreter does not run Gluon."""
    gpu.launches.append("fp8_hopper_block_mm")
    if gpu.run:
        operands = left, left_scale, right, right_scale, bias
        out.copy_(reference.scaled_mm(*operands, out.dtype, False, block))


@contextmanager
def _patched(*patches):
    with ExitStack() as stack:
        for owner, name, replacement in patches:
            stack.enter_context(mock.patch.object(owner, name, replacement, create=True))
        yield


@contextmanager
def simulate(name, run=True):
    """With `run=False` launches are only recorded, and results are garbage."""
    gpu, target = Gpu(name, run), TARGETS[name]

    def heuristic(kind):
        return lambda **arguments: functools.partial(Kernel, gpu, kind, arguments)

    def load(_, kernel_name, source, device_str=None):
        PyCodeCache.cache_clear()
        return getattr(PyCodeCache.load(source), kernel_name)

    properties = hints.DeviceProperties(
        type="cpu", index=None, multi_processor_count=1, cc=0, warp_size=target.warp_size
    )
    kinds = ("pointwise", "reduction", "persistent_reduction", "template", "user_autotune")
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: target))
    common.init_backend_registration()
    with (
        config.patch(
            {
                "cpu_backend": "triton",
                "fx_graph_cache": False,
                "compile_threads": 1,
                "triton.mix_order_reduction": False,
            }
        ),
        _patched(
            (devices, "_architecture", lambda _: name),
            (devices, "processor_count", lambda _: 3),
            (hints.DeviceProperties, "create", lambda _: properties),
            (triton.runtime, "driver", driver),
            (torch.utils._triton, "triton_hash_with_backend", lambda: name),
            (graph, "should_assume_input_aligned", lambda x: x.storage_offset() == 0),
            (scheduler, "has_triton", lambda: True),
            (triton_helpers, "set_driver_to_cpu", lambda: None),
            (triton_helpers, "set_driver_to_gpu", lambda: None),
            (async_compile.AsyncCompile, "triton", load),
            (
                select_algorithm.extern_kernels,
                "_scaled_mm",
                functools.partial(_vendor_scaled_mm, gpu),
            ),
            (_torch, "call_vendor_scaled_mm", functools.partial(_vendor_scaled_mm, gpu)),
            (block_matmul, "_launch_on_hopper", functools.partial(_hopper_block_mm, gpu)),
            (triton.JITFunction, "run", lambda *args, **kw: _launch_directly(gpu, *args, **kw)),
            *((triton_heuristics, kind, heuristic(kind)) for kind in kinds),
        ),
    ):
        torch.compiler.reset()
        yield gpu
    PyCodeCache.cache_clear()
