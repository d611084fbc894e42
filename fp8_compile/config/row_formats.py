"""The byte formats of packed embedding rows: what a row holds, and where."""

from dataclasses import dataclass
from typing import NamedTuple

from fp8_compile.config.errors import unknown

# Kernels read rows in words of this many bytes.
WORD = 4


# Not a named tuple, whose names Triton would drop.
@dataclass(frozen=True)
class Codec:
    """How the codes of a row become values. Kernels are compiled once for each."""

    # The size of one code. Codes of 16 and 32 bits are IEEE floats.
    bits: int
    # 0 where codes are unsigned integers, whose rows have a bias after the scale.
    exponent_bits: int = 0
    exponent_bias: int = 0
    # Whether 0x7F and 0xFF are NaN, as in e4m3fn. All of FBGEMM's 8-bit floats are finite.
    has_nan: bool = False
    # 0 where rows have no scale.
    scale_bits: int = 0
    # value = code / scale, against the rule everywhere else in the package.
    divides: bool = False

    @property
    def is_integer(self) -> bool:
        return self.exponent_bits == 0

    @property
    def scale_bytes(self) -> int:
        """Of the scale and what goes with it: a bias, or a word of zeros after a divisor."""
        return self.scale_bits // 8 * (2 if self.is_integer or self.divides else 1)

    @property
    def dim_multiple(self) -> int:
        """Codes do not share a byte with anything else."""
        return max(8 // self.bits, 1)

    @property
    def pads_codes(self) -> bool:
        return bool(self.scale_bits) and not self.is_integer


class RowLayout(NamedTuple):
    """A row of `dim` values in `width` bytes. The last two fields are byte offsets into it."""

    codec: Codec
    dim: int
    width: int
    codes_at: int
    scale_at: int


_E4M3 = Codec(8, exponent_bits=4, exponent_bias=7, has_nan=True, scale_bits=32)
_INT4 = Codec(4, scale_bits=16)
_INT2 = Codec(2, scale_bits=16)

FLOAT16 = Codec(16, exponent_bits=5, exponent_bias=15)
FLOAT32 = Codec(32, exponent_bits=8, exponent_bias=127)

# By layout, then by format.
CODECS = {
    "fused": {
        "fp8": _E4M3,
        "int8": Codec(8, scale_bits=32),
        "int4": _INT4,
        "int2": _INT2,
        "fbgemm_fp8": Codec(8, exponent_bits=4, exponent_bias=15, scale_bits=32, divides=True),
        "fbgemm_fp8_backward": Codec(
            8, exponent_bits=5, exponent_bias=31, scale_bits=32, divides=True
        ),
    },
    "tbe": {"fp8": _E4M3, "int8": Codec(8, scale_bits=16), "int4": _INT4, "int2": _INT2},
}


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def codec_of(format: str, layout: str) -> Codec:
    if not isinstance(layout, str) or layout not in CODECS:
        raise unknown("layout", layout, CODECS)
    if not isinstance(format, str) or format not in CODECS["fused"]:
        raise unknown("format", format, CODECS["fused"])
    if format not in CODECS[layout]:
        raise ValueError(
            f"A TBE stores no {format!r} rows. Use layout='fused', or one of the formats "
            f"{list(CODECS[layout])}."
        )
    return CODECS[layout][format]


def layout_for_dim(codec: Codec, layout: str, dim: int) -> RowLayout:
    """The row that holds `dim` values, a multiple of `codec.dim_multiple`."""
    code_bytes = round_up(dim * codec.bits // 8, WORD if codec.pads_codes else 1)
    return _place(codec, layout, dim, code_bytes)


def layout_for_width(format: str, layout: str, width: int, dim: int | None) -> RowLayout:
    """The row that is `width` bytes long. With no `dim`, its padding counts as values."""
    codec = codec_of(format, layout)
    code_bytes = width - codec.scale_bytes
    # Only a TBE pads rows at will. In a fused row, a word too many means another format.
    is_fused = layout == "fused"
    in_words = is_fused and codec.pads_codes
    if code_bytes <= 0 or (in_words and code_bytes % WORD):
        raise ValueError(
            f"A row of {width} bytes fits no dimension: a {layout} {format!r} row has "
            f"{f'a positive multiple of {WORD} bytes' if in_words else 'at least one byte'} of "
            f"codes and {codec.scale_bytes} more. Pass the format and layout it was packed with."
        )
    most = code_bytes * 8 // codec.bits
    least = max(code_bytes - WORD, 0) * 8 // codec.bits + 1 if is_fused else 1
    if dim is not None and not least <= dim <= most:
        raise ValueError(
            f"dim={dim} does not fit a {layout} {format!r} row of {width} bytes, which holds "
            f"{least} to {most} values. Pass the format, layout and dim it was packed with."
        )
    return _place(codec, layout, most if dim is None else dim, code_bytes)


def _place(codec: Codec, layout: str, dim: int, code_bytes: int) -> RowLayout:
    width = code_bytes + codec.scale_bytes
    if layout == "tbe":
        return RowLayout(codec, dim, width, codes_at=codec.scale_bytes, scale_at=0)
    return RowLayout(codec, dim, width, codes_at=0, scale_at=code_bytes)


def is_aligned(layout: RowLayout, address: int, stride: int) -> bool:
    """Whether the codes and the scale of every row start on a word."""
    return not any(at % WORD for at in (address, stride, layout.codes_at, layout.scale_at))


FORMATS = ("fp8", "int8", "int4", "int2")


def layout_of(format: str, dim: int) -> RowLayout:
    return layout_for_dim(codec_of(format, "fused"), "fused", dim)
