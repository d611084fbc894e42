"""A GPU target without a GPU.

Inside `simulate("sm90")`, CPU tensors take the passes and lowerings of that card. Inductor emits
Triton for them, and each launch runs in Triton's interpreter. The kernels can then be counted and
compiled ahead of time for the real card.

The interpreter's own float casts round wrongly, so torch's stand in for them. This checks indexing
and arithmetic; only the GPU tests check the card's casts and matrix instructions.
"""

import functools
import os
import re
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.experimental.gluon.language  # Before the interpreter patches what this one wraps.
import triton.language as tl
from torch._inductor import async_compile, config, graph, lowering, scheduler, select_algorithm
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen import common
from torch._inductor.runtime import hints, triton_helpers, triton_heuristics
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice
from triton.runtime import interpreter

from fp8_compile.config import devices
from fp8_compile.config.weight_format import PLAIN_FP8, Format
from fp8_compile.lowerings.attention import launcher
from fp8_compile.lowerings.experts import blockwise as grouped
from fp8_compile.lowerings.head import softmax
from fp8_compile.lowerings.matmul import blockwise, eager, small_batch
from fp8_compile.ops import experts_reference
from fp8_compile.ops import linear_reference as reference

TARGETS = {
    **{f"sm{number}": GPUTarget("cuda", number, 32) for number in (80, 89, 90, 100, 120)},
    **{name: GPUTarget("hip", name, 64) for name in ("gfx90a", "gfx942", "gfx950")},
}
# Of CUDA and of ROCm.
VERSIONS = {"cuda": (13, 0), "hip": (7, 1)}

_HAND_WRITTEN = "user_autotune", "fixed_config"
_HEURISTICS = {
    kind: getattr(triton_heuristics, kind)
    for kind in ("pointwise", "reduction", "persistent_reduction", "template", *_HAND_WRITTEN)
}
_RUN = triton.JITFunction.run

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
        self.gpu, self.function, self.kind = gpu, function, kind
        self.triton_meta, self.meta = arguments["triton_meta"], arguments["inductor_meta"]
        ours = re.search(r"fp8_\w+", function.__name__) if kind in _HAND_WRITTEN else None
        self.name = ours[0] if ours else kind.removeprefix("persistent_")
        self.heuristic = functools.partial(_HEURISTICS[kind], **arguments)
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
        """Compile for the real card, with each launch config that Inductor would try there."""
        found = []
        for launch in self._launch_configs():
            sizes = {k: v for k, v in launch.kwargs.items() if k in self.function.arg_names}
            constants = {**self.triton_meta["constants"], **sizes}
            signature = {**self.triton_meta["signature"], **dict.fromkeys(constants, "constexpr")}
            options = {
                **{k: v for k, v in launch.kwargs.items() if k not in sizes},
                "num_warps": launch.num_warps,
                "num_stages": launch.num_stages,
                "sanitize_overflow": False,
            }
            source = ASTSource(self.function, signature, constants, self.triton_meta["configs"][0])
            with _quick_builds():
                found.append(triton.compile(source, TARGETS[self.gpu.name], options))
        return found

    def _launch_configs(self):
        target = TARGETS[self.gpu.name]
        is_rocm = target.backend == "hip"
        card = hints.DeviceProperties(
            type=target.backend,
            index=0,
            multi_processor_count=128,
            cc=target.arch,
            major=9 if is_rocm else target.arch // 10,
            regs_per_multiprocessor=2**16,
            max_threads_per_multi_processor=2048,
            max_threads_per_block=1024,
            warp_size=target.warp_size,
        )
        with _patched(
            (triton_heuristics, "cached_autotune", lambda _, configs, *__, **___: configs),
            (torch.version, "hip", "7.1" if is_rocm else None),
            *_rocm_heuristics(),
        ):
            configs = self.heuristic(
                triton_meta={**self.triton_meta, "device": card},
                inductor_meta={**self.meta, "is_hip": is_rocm},
            )
        return triton_heuristics.unique_configs(configs)


def _quick_builds():
    """Source lines in a binary cost a fifth of its build, and no test reads them."""
    return mock.patch.dict(os.environ, TRITON_DISABLE_LINE_INFO="1")


def _rocm_heuristics():
    """From torch 2.14 they are classes, which only a build for ROCm registers."""
    try:
        from torch._inductor.heuristics import registry
        from torch._inductor.heuristics.triton_codegen import pointwise, reduction
    except ImportError:
        return []
    ours = {
        ("pointwise", "hip", None): pointwise.ROCmPointwiseHeuristic,
        ("reduction", "hip", None): reduction.ROCmReductionHeuristic,
    }
    return [(registry, "_HEURISTIC_REGISTRY", registry._HEURISTIC_REGISTRY | ours)]


class DirectLaunch(Kernel):
    """A kernel that is launched from Python, and not by generated code."""

    def __init__(self, gpu, function, values, options):
        self.gpu, self.function, self.name = gpu, function, function.__name__
        self.constants = {p.name: values[p.name] for p in function.params if p.is_constexpr}
        # Only where nothing runs, since it keeps the tensors alive.
        self.arguments = None if gpu.run else values | options

    def compile(self):
        return [compile_launch(self.gpu.name, self.function, **self.arguments)]


def compile_launch(card, function, *args, **kwargs):
    """The kernel that a launch would run on the card, specialized for its arguments."""
    active = SimpleNamespace(
        get_current_device=lambda: card,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: TARGETS[card],
    )
    with _patched((triton.runtime.jit, "driver", SimpleNamespace(active=active))), _quick_builds():
        return _RUN(function, *args, grid=None, warmup=True, **kwargs)


class _Compiled:
    """What `warmup` gives. It runs on the card that is simulated when it is launched."""

    def __init__(self, function, options):
        self.function, self.options = function, options

    def __getitem__(self, grid):
        assert len(grid) == 3
        return functools.partial(self.function[grid], **self.options)


def _launch_directly(gpu, function, *args, grid, warmup, **kwargs):
    options = {key: kwargs.pop(key) for key in list(kwargs) if key not in function.arg_names}
    if warmup:
        return _Compiled(function, options)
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
    if source.data.dtype == bool:  # The interpreter gives a comparison the type of its operands.
        source = interpreter.TensorHandle(source.data, tl.int1)
    if source.dtype.scalar not in _FLOATS or target.scalar not in _FLOATS:
        return _INTERPRETER_CAST(builder, source, target)
    x, dtype = _to_torch(source).double(), _FLOATS[target.scalar]
    if dtype.itemsize == 1 and devices.facts(x.device).name == "sm89":
        # Triton goes by way of float16 there, and rounds toward zero on the way.
        step = 2 ** (x.abs().log2().floor().clamp(-14, 15) - 10)
        x = (x / step).trunc() * step
    if dtype.itemsize == 1:  # As the hardware does, even to an infinity.
        x = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    raw = x.to(dtype).reshape(-1).view(torch.uint8).numpy()
    data = raw.view(interpreter._get_np_dtype(target)).reshape(x.shape)
    return interpreter.TensorHandle(data, target.scalar)


_INTERPRETER_CAST = interpreter.InterpreterBuilder.cast_impl


def _dot(builder, a, b, acc, *_):
    product = _to_torch(a).float() @ _to_torch(b).float()
    return interpreter.TensorHandle(product.numpy() + acc.data, acc.dtype.scalar)


def _mx_dot(a, a_scale, a_type, b, b_scale, b_type, acc):
    assert (a_type, b_type) == tuple("e5m2" if x.dtype == tl.float8e5 else "e4m3" for x in (a, b))
    a_scale, b_scale = (_mx_scales(torch.from_numpy(x.handle.data)) for x in (a_scale, b_scale))
    product = (_to_torch(a.handle).float() * a_scale) @ (_to_torch(b.handle).float() * b_scale.T)
    total = interpreter.TensorHandle(product.numpy() + acc.handle.data, tl.float32)
    return tl.tensor(total, acc.type)


def _mx_scales(exponents):
    return exponents.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)


def _tanh(x):
    return tl.tensor(interpreter.TensorHandle(np.tanh(x.handle.data), tl.float32), x.type)


def _inline_asm(asm, constraints, args, *_, **__):
    if asm.startswith("prefetch"):
        return None
    assert asm == "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
    return args[0].to(tl.bfloat16).to(tl.float32).to(tl.int32, bitcast=True)


def _fused_multiply_add(builder, x, y, z):
    """The interpreter's own rounds twice."""
    exact = x.data.astype(np.float64) * y.data + z.data
    return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)


def _multiply(builder, x, y, original=interpreter.InterpreterBuilder.create_fmul):
    """The interpreter's own takes a bfloat16 for an integer."""
    if x.dtype.scalar != tl.bfloat16:
        return original(builder, x, y)
    product = (_to_torch(x) * _to_torch(y)).view(torch.uint16)
    return interpreter.TensorHandle(product.numpy(), tl.bfloat16)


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
        scope.set_attr(tl, "dot_scaled", _mx_dot)
        scope.set_attr(tl, "inline_asm_elementwise", _inline_asm)
        scope.set_attr(tl.tensor, "__index__", lambda x: int(x.handle.data.item()))
        return scope

    with _patched(
        (interpreter, "_patch_lang", patch_language),
        (triton.JITFunction, "__call__", call),
        (interpreter.interpreter_builder, "options", options),
        (builder, "cast_impl", _cast),
        (builder, "create_fp_to_fp", _cast),
        (builder, "create_dot", _dot),
        (builder, "create_fmul", _multiply),
        (builder, "create_fma", _fused_multiply_add),
        (builder, "create_assert", _assert),
        # The interpreter has no libdevice, and runs a custom reduction element by element.
        (libdevice, "exp", lambda x: tl.exp(x)),
        (libdevice, "exp2", lambda x: tl.exp2(x)),
        (libdevice, "floor", lambda x: tl.floor(x)),
        (libdevice, "log2", lambda x: tl.log2(x)),
        (libdevice, "fast_expf", lambda x: tl.exp(x)),
        (libdevice, "fast_dividef", lambda x, y: x / tl.where(y > 2.0**126, float("inf"), y)),
        (libdevice, "tanh", _tanh),
        (libdevice, "erf", lambda x: tl.erf(x)),
        (libdevice, "isinf", lambda x: tl.abs(x) == float("inf")),
        (libdevice, "isnan", lambda x: x != x),
        (libdevice, "rsqrt", lambda x: tl.rsqrt(x)),
        (tl.extra.cuda, "gdc_wait", lambda: None),
        (tl.extra.cuda, "gdc_launch_dependents", lambda: None),
        (triton_helpers, "max2", lambda x, dim: tl.max(x, dim)),
    ):
        yield


def _vendor_scaled_mm(
    gpu, a, b, a_scale, b_scale, bias=None, *, out_dtype, use_fast_accum=False, out=None
):
    """torch._scaled_mm. It refuses what its CUDA source refuses on the card, or gets wrong."""
    gpu.launches.append("vendor")
    (m, k), n, facts = a.shape, b.size(1), devices.DEVICES[gpu.name]
    is_rocm, format = TARGETS[gpu.name].backend == "hip", PLAIN_FP8
    assert gpu.name not in ("sm80", "gfx90a")
    assert k == b.size(0) and k % 16 == n % 16 == 0
    assert a.is_contiguous() and b.T.is_contiguous()
    assert {a.dtype, b.dtype} <= {facts.e4m3, facts.e5m2}
    assert is_rocm or facts.e4m3 in (a.dtype, b.dtype)
    if a_scale.dtype == torch.float8_e8m0fnu:
        assert gpu.name in ("sm100", "sm120", "gfx950") and b_scale.dtype == a_scale.dtype
        if is_rocm:
            assert (7, 0) <= devices.platform_version() < (7, 14)
            assert m % 32 == n % 32 == k % 128 == 0 and out_dtype != torch.float32
        format = Format(block=(1, 32), scale="e8m0")
        a_scale, b_scale = _read_mx(a_scale, m, k, is_rocm), _read_mx(b_scale, n, k, is_rocm).T
    elif a_scale.dim() == 2 and a_scale.size(1) > 1:
        format, steps = Format(block=(128, 128)), -(-k // 128)
        assert gpu.name == "sm90" and devices.platform_version() >= (12, 9)
        assert steps % 4 == m % 4 == 0 and not use_fast_accum
        assert a_scale.shape == (m, steps) and a_scale.T.is_contiguous()
        assert b_scale.shape == (steps, -(-n // 128)) and b_scale.T.is_contiguous()
    elif not a_scale.shape == b_scale.shape == (1,):
        assert a_scale.shape == (m, 1) and b_scale.shape == (1, n)
        assert a_scale.is_contiguous() and b_scale.is_contiguous()
        assert b.dtype == facts.e4m3 and out_dtype == torch.bfloat16
    assert a_scale.dtype == b_scale.dtype == format.scale_dtype
    if bias is not None:
        assert bias.dtype == out_dtype != torch.float32 and bias.numel() == n
        assert bias.is_contiguous() and bias.data_ptr() % 16 == 0
    if out is None:
        out = torch.empty(m, n, dtype=out_dtype)
    if gpu.run and format.block:
        operands = a, a_scale, b.T, b_scale.T, bias
        out.copy_(reference.scaled_mm(*operands, out_dtype, False, format.text))
    elif gpu.run:
        product = (a.float() @ b.float()) * (a_scale * b_scale)
        out.copy_(product if bias is None else product + bias)
    return out


def _read_mx(scale, lines, terms, is_plain):
    """Each line's exponents, from where the vendor's library looks for them."""
    steps = -(-terms // 32)
    across = -(-steps // 4)
    assert scale.is_contiguous() and scale.numel() == -(-lines // 128) * across * 512
    line, step = torch.arange(lines)[:, None], torch.arange(steps)
    at = (line // 128 * across + step // 4) * 512 + line % 32 * 16 + line % 128 // 32 * 4 + step % 4
    return scale.view(torch.uint8).flatten()[line * steps + step if is_plain else at]


def _hopper_block_mm(gpu, operands, out, format, _):
    """The interpreter does not run Gluon."""
    gpu.launches.append("fp8_hopper_block_mm")
    out.copy_(reference.scaled_mm(*operands, out.dtype, False, format.text))


def _hopper_grouped_mm(gpu, operands, out):
    gpu.launches.append("fp8_hopper_grouped_mm")
    out.copy_(experts_reference.grouped_mm(*operands, 128, out.dtype, 0, (128, 128)))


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
    hopper = functools.partial(_hopper_block_mm, gpu) if run else blockwise._launch_on_hopper
    # From torch 2.14, Inductor calls any op on an FP8 type that the card lacks, and lowers none.
    has_type = getattr(lowering, "is_triton_fp8_dtype_supported", None)
    card = {"triton_backend": target.backend, "triton_arch": target.arch}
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
            (devices, "platform_version", lambda: VERSIONS[target.backend]),
            (lowering, "is_triton_fp8_dtype_supported", lambda dtype, _: has_type(dtype, **card)),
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
            *(
                (caller, "call_vendor_scaled_mm", functools.partial(_vendor_scaled_mm, gpu))
                for caller in (blockwise, eager, small_batch, softmax)
            ),
            (blockwise, "_launch_on_hopper", hopper),
            *[(grouped, "_launch_on_hopper", functools.partial(_hopper_grouped_mm, gpu))] * run,
            *[(launcher, "_launch_on_hopper", launcher._launch_anywhere)] * run,
            (triton.JITFunction, "run", lambda *args, **kw: _launch_directly(gpu, *args, **kw)),
            *((triton_heuristics, kind, heuristic(kind)) for kind in _HEURISTICS),
        ),
    ):
        torch.compiler.reset()
        yield gpu
    PyCodeCache.cache_clear()
