"""Each lowering against its reference: in Triton's interpreter, and on the GPU."""

import math

import pytest
import torch
from helpers import block_format, fp8, mlp, randn, results, sqnr

from fp8_compile.check import runner
from fp8_compile.check.cases import all_cases
from fp8_compile.config import devices
from fp8_compile.ops import linear as linear_ops

# Smaller than a tile, across a tile's edge, whole tiles.
SHAPES = [(1, 5), (133, 200), (128, 256)]


def fp8_dtype(device, name):
    return devices.facts(torch.device(device)).dtype(name)


def hard_matrix(shape, dtype, device, finite=False):
    """Rows of very different sizes, with zeros, the dtype's extremes, an infinity and a NaN."""
    spread = 4 if dtype == torch.float16 else 25
    x = (torch.randn(shape) * torch.logspace(-spread, spread, shape[0])[:, None]).to(dtype)
    if shape[0] > 8:
        x[1], x[:, 1], x[2] = 0, 0, torch.finfo(dtype).tiny
        if not finite:
            x[3, 3], x[4, 4], x[5, -1] = torch.finfo(dtype).max, -math.inf, math.nan
    return x.to(device)


def assert_same_bytes(function, *args, dynamic=False):
    """Compiled, `function` gives the bytes that it gives eagerly, where its ops are references."""
    expected = function(*(x.cpu() for x in args))
    for got, want in zip(fp8(function, dynamic=dynamic)(*args), expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, is_number = got.cpu(), ~want.float().isnan()
        assert torch.equal(~got.float().isnan(), is_number)
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[want.itemsize]
        assert torch.equal(got.view(bits)[is_number], want.view(bits)[is_number])


def every_quantize(dtype, power_of_two, granularity):
    """Each path through the lowerings. An input of its own keeps each from being merged."""

    def amaxes(x):
        if granularity == "tensorwise":
            return linear_ops.amax(x, ["tensor"]) * 2
        return linear_ops.amax(x, ["rows", "columns"])

    def function(a, b, c):
        (rows,) = linear_ops.amax(a, ["tensor" if granularity == "tensorwise" else "rows"])
        (columns,) = linear_ops.amax(b, ["tensor" if granularity == "tensorwise" else "columns"])
        both = amaxes(c)
        return (
            *both,
            *linear_ops.quantize(a, rows, dtype, power_of_two, False),
            *linear_ops.quantize(b, columns, dtype, power_of_two, True),
            *linear_ops.quantize(c, both[0], dtype, power_of_two, False),
            *linear_ops.quantize(c, both[1], dtype, power_of_two, True),
        )

    return function


@pytest.mark.parametrize(
    ("shape", "dtype", "fp8_name", "power_of_two", "granularity"),
    [
        *((shape, torch.bfloat16, "e4m3", True, "rowwise") for shape in SHAPES),
        (SHAPES[1], torch.float16, "e5m2", True, "rowwise"),
        (SHAPES[1], torch.float32, "e4m3", False, "rowwise"),
        (SHAPES[1], torch.bfloat16, "e5m2", False, "tensorwise"),
        (SHAPES[2], torch.float32, "e4m3", True, "tensorwise"),
    ],
    ids=str,
)
def test_quantize(kernel_device, shape, dtype, fp8_name, power_of_two, granularity):
    function = every_quantize(fp8_dtype(kernel_device, fp8_name), power_of_two, granularity)
    for finite in (False, True):
        inputs = [hard_matrix(shape, dtype, kernel_device, finite) for _ in range(3)]
        assert_same_bytes(function, *inputs)


def test_quantize_rounds_every_bfloat16_as_torch_does(kernel_device):
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(256, 256).to(kernel_device)
    for name in ("e4m3", "e5m2"):
        dtype = fp8_dtype(kernel_device, name)
        largest = torch.finfo(dtype).max
        within = x.where(x.abs() <= largest, 0)
        assert_same_bytes(every_quantize(dtype, False, "tensorwise"), within, within + 0, -within)


def test_quantize_with_any_strides_and_dynamic_sizes(kernel_device):
    function = every_quantize(fp8_dtype(kernel_device, "e4m3"), True, "rowwise")
    for rows in (9, 150):
        x = hard_matrix((2 * rows, 2 * 70), torch.bfloat16, kernel_device)
        inputs = x[:rows, 1:71], x[:rows, :70].T.contiguous().T, x.clone()[::2, ::2]
        assert_same_bytes(function, *inputs, dynamic=True)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((140, 2050), torch.bfloat16), ((9, 14336), torch.float32), ((9, 40), torch.float16)],
    ids=str,
)
def test_quantize_rows(kernel_device, monkeypatch, shape, dtype):
    monkeypatch.setattr(devices, "ONE_READ_MIN_ROWS", 1)
    e4m3 = fp8_dtype(kernel_device, "e4m3")
    x = hard_matrix(shape, dtype, kernel_device)

    def function(x):
        rows, columns = linear_ops.amax(x, ["rows", "columns"])
        return *linear_ops.quantize(x, rows, e4m3, dtype != torch.float32, False), columns

    with torch._inductor.config.patch(fx_graph_cache=False):
        assert_same_bytes(function, x)


@pytest.mark.parametrize(
    ("shape", "dtype", "fp8_name", "block", "power_of_two"),
    [
        (SHAPES[0], torch.bfloat16, "e4m3", (1, 128), False),
        (SHAPES[1], torch.float32, "e5m2", (1, 128), True),
        (SHAPES[1], torch.bfloat16, "e4m3", (128, 128), False),
        (SHAPES[1], torch.bfloat16, "e4m3", (1, 32), True),
        (SHAPES[2], torch.float16, "e5m2", (1, 32), True),
    ],
    ids=str,
)
def test_quantize_blocks(kernel_device, shape, dtype, fp8_name, block, power_of_two):
    settings = block_format(block), fp8_dtype(kernel_device, fp8_name), power_of_two

    def function(a, b, c):
        ways = (a, False), (b, True), (c, False), (c, True)
        return [part for x, way in ways for part in linear_ops.quantize_blocks(x, *settings, way)]

    for finite in (False, True):
        inputs = [hard_matrix(shape, dtype, kernel_device, finite) for _ in range(3)]
        assert_same_bytes(function, *inputs)


@pytest.mark.usefixtures("as_many_tokens")
@pytest.mark.parametrize(
    ("m", "n", "k", "block", "name", "dtype", "has_bias"),
    [
        (132, 272, 500, (128, 128), "e4m3", torch.bfloat16, True),
        (261, 136, 272, (128, 128), "e4m3", torch.float16, True),
        (1, 576, 128, (128, 128), "e5m2", torch.bfloat16, False),
        (263, 136, 700, (1, 128), "e4m3", torch.bfloat16, False),
        (40, 3, 144, (1, 128), "e4m3", torch.float32, True),
        (48, 32, 128, (1, 32), "e4m3", torch.bfloat16, True),
        (130, 21, 48, (1, 32), "e5m2", torch.float32, False),
    ],
    ids=str,
)
def test_scaled_mm_by_blocks(kernel_device, m, n, k, block, name, dtype, has_bias):
    args = []
    for lines, own, own_name in ((m, (1, block[1]), name), (n, block, "e4m3")):
        x = torch.randn(lines, k) * (1 + 9 * torch.rand(lines, 1)) * torch.linspace(1, 9, k)
        args += linear_ops.quantize_blocks(
            x, block_format(own), fp8_dtype(kernel_device, own_name), True, False
        )
    args.append(100 * torch.randn(n).to(dtype) if has_bias else None)
    got = fp8(lambda *args: linear_ops.scaled_mm(*args, dtype, False, block_format(block)))(
        *(x if x is None else x.to(kernel_device) for x in args)
    )
    expected = linear_ops.scaled_mm(*args, dtype, False, block_format(block))
    tolerance = {"atol": 1e-3 * expected.abs().max().item(), "rtol": 2**-7}
    torch.testing.assert_close(got.cpu(), expected, **tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dequantize(kernel_device, dtype):
    e4m3 = fp8_dtype(kernel_device, "e4m3")

    def function(x):
        return [
            linear_ops.dequantize(
                *linear_ops.quantize(x, *linear_ops.amax(x, ["rows"]), e4m3, True, False), dtype
            )
        ]

    assert_same_bytes(function, hard_matrix((33, 100), dtype, kernel_device))


@pytest.mark.parametrize(
    ("m", "n", "k", "extents", "names", "dtype", "has_bias", "fast_accum"),
    [
        (1, 1, 32, ("rows", "rows"), ("e4m3", "e4m3"), torch.float32, False, True),
        (1, 3, 16, ("rows", "rows"), ("e4m3", "e4m3"), torch.bfloat16, True, True),
        (130, 272, 144, ("rows", "rows"), ("e4m3", "e4m3"), torch.bfloat16, True, True),
        (1200, 300, 32, ("rows", "rows"), ("e4m3", "e5m2"), torch.float32, True, False),
        (40, 48, 400, ("tensor", "rows"), ("e5m2", "e4m3"), torch.float16, False, False),
        (40, 48, 64, ("tensor", "tensor"), ("e5m2", "e5m2"), torch.float32, False, True),
        (1, 48, 64, ("tensor", "tensor"), ("e4m3", "e5m2"), torch.float16, True, False),
    ],
    ids=str,
)
@pytest.mark.usefixtures("as_many_tokens")
@pytest.mark.parametrize("backends", ["ATEN", "TRITON"])
def test_scaled_mm(kernel_device, m, n, k, extents, names, dtype, has_bias, fast_accum, backends):
    args = []
    for lines, extent, name in zip((m, n), extents, names, strict=True):
        x = torch.randn(lines, k) * (1 + 9 * torch.rand(lines, 1))
        args += linear_ops.quantize(
            x, *linear_ops.amax(x, [extent]), fp8_dtype(kernel_device, name), False, False
        )
    args.append(100 * torch.randn(n).to(dtype) if has_bias else None)

    def function(*args):
        return linear_ops.scaled_mm(*args, dtype, fast_accum).abs()

    options = {"max_autotune_gemm_backends": backends, "max_autotune_gemm": True}
    got = fp8(function, **options)(*(x if x is None else x.to(kernel_device) for x in args))
    expected = function(*args)
    tolerance = {"atol": 2e-3 * expected.max().item(), "rtol": 2**-7}
    torch.testing.assert_close(got.cpu(), expected, **tolerance)


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise", "mxfp8"])
def test_a_training_step_with_dynamic_shapes(kernel_device, recipe):
    model = mlp(100, 64, 3).bfloat16()
    compiled = fp8(model.to(kernel_device), dynamic=True, recipe=recipe)
    for tokens in (7, 140):
        x = randn(tokens, 100, device=kernel_device)
        got, exact = results(compiled, x), results(model, x)
        assert all(sqnr(exact[name], got[name]) > 19 for name in exact)


@pytest.mark.gpu
def test_autotuning_tries_both_matmuls():
    model, x = mlp(256, 512).cuda().bfloat16(), randn(200, 256, device="cuda")
    expected, got = results(fp8(model), x), results(fp8(model, max_autotune_gemm=True), x)
    assert all(sqnr(expected[name], got[name]) > 45 for name in expected)


@pytest.mark.gpu
def test_a_tensor_past_two_billion_elements():
    def one_read(x):
        rows, columns = linear_ops.amax(x, ["rows", "columns"])
        return linear_ops.quantize(x, rows, e4m3, True, False)[0], columns

    def function(x):
        amaxes = linear_ops.amax(x, ["rows", "columns"])
        by_lines = [linear_ops.quantize(x, amaxes[way], e4m3, True, bool(way)) for way in (0, 1)]
        by_blocks = [
            linear_ops.quantize_blocks(x, block_format((1, 128)), e4m3, True, way)
            for way in (False, True)
        ]
        return [data for data, _ in by_lines + by_blocks]

    e4m3 = fp8_dtype("cuda", "e4m3")
    x = torch.randn(2**19 + 16, 4096, device="cuda", dtype=torch.bfloat16)
    x[-1] = 9
    rows, columns, *blocks = fp8(function)(x)
    again, column_amax = fp8(one_read)(x)
    want_rows, want_columns, *want_blocks = function(x[-16:])
    assert torch.equal(blocks[0][-16:].view(torch.int8), want_blocks[0].view(torch.int8))
    assert torch.equal(blocks[1][:, -16:].view(torch.int8), want_blocks[1].view(torch.int8))
    assert torch.equal(rows[-16:].view(torch.int8), want_rows.view(torch.int8))
    assert torch.equal(again[-16:].view(torch.int8), want_rows.view(torch.int8))
    assert torch.equal(columns[:, -16:].view(torch.int8), want_columns.view(torch.int8))
    assert column_amax.eq(9).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        "few tokens by rows",
        "few tokens by blocks",
        "few tokens by MX blocks",
        "few tokens, weight-only",
        "few tokens, weight-only in float32",
    ],
)
def test_few_tokens_through_a_narrow_and_a_wide_weight(name):
    device = torch.device("cuda")
    runner.verify(all_cases(devices.facts(device))[f"{name}, narrow and wide"], device)
