"""`pack_rows` and `unpack_rows`."""

import math

import pytest
import torch
from embedding_helpers import EVERYWHERE, REFERENCE_AND_KERNEL, running_on
from helpers import ONE_OPERAND_DB, sqnr

from fp8_compile import pack_rows, unpack_rows
from fp8_compile.config import row_formats
from fp8_compile.ops.embedding import row_reference

FORMATS = list(row_formats.CODECS["fused"])
LAYOUTS = [(format, layout) for layout, codecs in row_formats.CODECS.items() for format in codecs]


@pytest.mark.parametrize(
    ("format", "layout", "expected"),
    [
        ("int8", "fused", "005580ff c1c0403c 000080bf"),
        ("int8", "tbe", "0622 00bc 005580ff"),
        ("int4", "fused", "50f8 6632 00bc"),
        ("int2", "tbe", "003c 00bc e4"),
        ("fbgemm_fp8", "fused", "ef006777 0000f03e 00000000"),
        ("fp8", "fused", "f6006e7e 2549923b"),
        ("fp8", "tbe", "2549923b f6006e7e"),
    ],
)
def test_the_bytes_of_a_row(device, format, layout, expected):
    packed = pack_rows(torch.tensor([[-1, 0, 0.5, 2]], device=device), format, layout=layout)
    assert bytes(packed[0].tolist()) == bytes.fromhex(expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "layout"), LAYOUTS)
def test_a_gpu_packs_the_bytes_that_the_cpu_does(format, layout):
    x = torch.randn(5000, 64) * torch.logspace(-30, 3, 5000)[:, None]
    on_gpu = pack_rows(x.cuda(), format, layout=layout)
    assert torch.equal(on_gpu.cpu(), pack_rows(x, format, layout=layout))


@pytest.mark.parametrize(("format", "bits"), [("int8", "byte"), ("int4", "4bit"), ("int2", "2bit")])
def test_rows_that_torch_prepacked(format, bits):
    x = torch.randn(300, 36) * torch.logspace(-3, 3, 300)[:, None]
    packed = getattr(torch.ops.quantized, f"embedding_bag_{bits}_prepack")(x)
    assert torch.equal(pack_rows(x, format), packed)
    expected = getattr(torch.ops.quantized, f"embedding_bag_{bits}_unpack")(packed)
    assert sqnr(expected, unpack_rows(packed, format)) > 130


@pytest.mark.parametrize("size", [1e-3, 1e-20, 1e20])
def test_fp8_rows_keep_their_accuracy_at_any_size(device, size):
    x = torch.randn(256, 128, device=device) * size
    assert abs(sqnr(x, unpack_rows(pack_rows(x, "fp8"), "fp8")) - ONE_OPERAND_DB) < 0.7


def test_fp8_rows_of_zeros_and_of_the_largest_float():
    x = torch.tensor([[0.0], [torch.finfo(torch.float32).max]]).expand(2, 5)
    packed = pack_rows(x, "fp8")
    assert packed.shape == (2, 12) and not packed[:, 5:8].any()
    torch.testing.assert_close(unpack_rows(packed, "fp8", dim=5), x)


@pytest.mark.parametrize("where", ["sm90", "sm80", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("format", "layout"), LAYOUTS)
def test_the_kernel_gives_the_values_of_the_reference(where, format, layout):
    for dim, dtype in ((128, torch.bfloat16), (20, torch.float32)):
        x = torch.randn(70, dim) * torch.logspace(-6, 3, 70)[:, None]
        packed = pack_rows(x, format, layout=layout)
        expected = unpack_rows(packed, format, layout=layout, dtype=dtype)
        with running_on(where) as device:
            got = unpack_rows(packed.to(device), format, layout=layout, dtype=dtype)
        assert torch.equal(got.cpu(), expected)


@EVERYWHERE
def test_every_e4m3_code(where):
    codes = torch.arange(256).byte()
    packed = torch.cat([codes, torch.tensor([2.0]).view(torch.uint8)])[None]
    with running_on(where) as device:
        got = unpack_rows(packed.to(device), "fp8").cpu()
    expected = 2 * codes.view(torch.float8_e4m3fn).float()[None]
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@REFERENCE_AND_KERNEL
def test_unpacking_views(where):
    packed = pack_rows(torch.randn(6, 16), "int4", layout="tbe")
    expected = unpack_rows(packed, "int4", layout="tbe")
    with running_on(where) as device:
        packed = packed.to(device)
        padded = torch.nn.functional.pad(packed, (1, 3), value=255)
        for view, dim, want in (
            (padded[:, 1:13], None, expected),
            (padded[:, 1:], 16, expected),
            (packed, 13, expected[:, :13]),
            (packed[::2], None, expected[::2]),
            (packed.T.contiguous().T, None, expected),
            (packed.view(2, 3, -1), None, expected.view(2, 3, -1)),
            (packed[:0], None, expected[:0]),
        ):
            assert torch.equal(unpack_rows(view, "int4", layout="tbe", dim=dim).cpu(), want)


@pytest.mark.parametrize("format", FORMATS)
def test_packing_does_not_depend_on_strides_chunks_or_torch_settings(monkeypatch, format):
    x = torch.arange(64.0).view(4, 16)[:, ::2]
    expected = pack_rows(x.contiguous(), format)
    monkeypatch.setattr(row_reference, "CPU_CHUNK", 24)
    with torch.autocast("cpu"):
        for same in (x, x.T.contiguous().T, x.double(), x.half(), torch.nn.Parameter(x.clone())):
            assert torch.equal(pack_rows(same, format), expected)
    assert torch.equal(x, torch.arange(64.0).view(4, 16)[:, ::2])
    assert pack_rows(x.to("meta"), format).shape == expected.shape


def test_unpacking_compiles_as_one_graph(device):
    def function(packed):
        return unpack_rows(packed, "int4", dtype=torch.bfloat16)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in ((5, 16), (9, 24)):
        packed = pack_rows(torch.randn(shape, device=device), "int4")
        assert torch.equal(compiled(packed), function(packed))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_non_finite_value_names_its_row(device, format, value):
    x = torch.randn(9, 8, device=device)
    x[5, 2] = x[7, 0] = value
    with pytest.raises(ValueError, match=rf"row 5 as '{format}': it holds {value}.*2 of 9"):
        pack_rows(x, format)


@pytest.mark.parametrize(
    ("format", "layout", "low", "high"),
    [
        ("int4", "fused", 0, 1e6),
        ("int2", "fused", -7e4, 0),
        ("int8", "tbe", 7e4, 7e4),
        ("int8", "fused", -3e38, 3e38),
    ],
)
def test_values_past_the_scale_name_their_row(format, layout, low, high):
    x = torch.zeros(2, 3, 4)
    x[1, 2] = torch.tensor([low, high, low, high])
    with pytest.raises(ValueError, match=r"row \(1, 2\).*past what a float.*use 'fp8'"):
        pack_rows(x, format, layout=layout)


def rows(width):
    return torch.zeros(2, width, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("function", "given", "format", "options", "message"),
    [
        (pack_rows, torch.ones(2, 4), "in8", {}, "Did you mean 'int8'"),
        (pack_rows, torch.ones(2, 4), "int8", {"layout": "TBE"}, "Did you mean 'tbe'"),
        (pack_rows, torch.ones(2, 4), "fbgemm_fp8", {"layout": "tbe"}, "A TBE stores no"),
        (pack_rows, torch.ones(2, 6), "int2", {}, "multiple of 4, not 6"),
        (pack_rows, torch.ones(2, 0), "int8", {}, "positive"),
        (pack_rows, torch.ones(4), "int8", {}, "at least two dimensions"),
        (pack_rows, rows(4), "int8", {}, "floating-point tensor, not a torch.uint8"),
        (unpack_rows, torch.ones(2, 12), "int8", {}, "uint8 tensor, not a torch.float32"),
        (unpack_rows, rows(8), "int8", {}, "row of 8 bytes fits no dimension"),
        (unpack_rows, rows(14), "fp8", {}, "row of 14 bytes fits no dimension"),
        (unpack_rows, rows(12), "int8", {"dim": 5}, "holds 1 to 4 values"),
        (unpack_rows, rows(136), "int4", {"dim": 128}, "holds 257 to 264 values"),
        (unpack_rows, rows(12), "int8", {"dim": 2.0}, "dim must be an int"),
        (unpack_rows, rows(12), "int8", {"dtype": torch.int8}, "cannot be unpacked to torch.int8"),
    ],
)
def test_bad_arguments(function, given, format, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(given, format, **options)


@pytest.mark.gpu
def test_a_table_of_over_two_billion_values():
    x = torch.zeros(2**21 + 1, 1024, device="cuda", dtype=torch.bfloat16)
    x[-1].normal_()
    packed, alone = pack_rows(x, "int4"), pack_rows(x[-1:], "int4")
    del x
    assert torch.equal(packed[-1:], alone)
    values = unpack_rows(packed, "int4", dtype=torch.bfloat16)
    assert torch.equal(values[-1:], unpack_rows(alone, "int4", dtype=torch.bfloat16))
