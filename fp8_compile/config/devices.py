"""The table of device facts. Nothing else in the package branches on a vendor or a card."""

import functools
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fp8_compile.config.rates import Rates

Version = tuple[int, ...]
_ANY_LATER = (1000,)


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    # The tiles in flight, where a program takes many.
    stages: int = 1
    # The tiles that a program takes, one below the other.
    steps: int = 1

    def fitted(self, columns: int) -> "Tile":
        """A tile of as many elements that is no wider than a matrix with these columns needs."""
        width = min(self.columns, max(16, next_power_of_two(columns)))
        return self._replace(rows=self.rows * self.columns // width, columns=width)


def next_power_of_two(size: int) -> int:
    """The shortest side that a tile can have and still cover `size`."""
    return 1 << (size - 1).bit_length()


class MatmulTile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int


class UnpackTile(NamedTuple):
    warps: int = 4
    values: int = 4096


class BagTile(NamedTuple):
    warps: int = 4
    # Threads on each of the bags that a program pools at once.
    lanes: int = 8
    # A wider row is cut between programs.
    columns: int = 128
    # Rows of each bag that are loaded before the first is added: a power of two.
    ahead: int = 4
    # A longer bag is shared by all the threads of its program.
    long: int = 48
    # A thread's limit where codes take a byte or less. More programs then fit a processor.
    registers: int | None = None


@dataclass(frozen=True, kw_only=True)
class Device:
    name: str
    # Whether it has FP8 matrix instructions. Elsewhere only weight-only matmuls have kernels.
    native: bool = False
    e4m3: torch.dtype = torch.float8_e4m3fn
    e5m2: torch.dtype = torch.float8_e5m2
    # Whether Triton cuts a float32 short to float16 before it rounds that to FP8.
    truncates: bool = False
    # Whether the running sum of its FP8 matrix instructions is much shorter than a float32.
    drops_low_bits: bool = False
    # From which version of torch the vendor's matmul is safe with row scales.
    vendor_rows: Version = ()
    # Whether the matmul loads its tiles with the tensor memory accelerator.
    tma: bool = False
    # Whether it has Hopper's matrix instructions. The vendor has a block-scaled matmul only there.
    wgmma: bool = False
    # Whether a kernel can be launched while the one before it still runs.
    overlaps_launches: bool = False
    # If it has MXFP8 instructions, how the vendor's matmul takes the scales: "plain" or "swizzled".
    mx: str | None = None
    # The fewest rows of a left operand for which Triton uses the MXFP8 instructions.
    mx_rows: int = 32
    # From which version of CUDA or ROCm, and until which, the vendor's matmul takes block scales.
    vendor_blocks: tuple[Version, Version] | None = None
    # With row scales, the vendor's matmul runs so many square tiles at a time, of this side.
    row_scale_wave: tuple[int, int] | None = None
    # Bytes that one program may use.
    shared_memory: int = 64 * 1024
    # Each pair has a tile for light work on one matrix, and a tile for heavy work on several.
    amax_tiles: tuple[Tile, Tile] = (Tile(128, 64, 4), Tile(32, 64, 4, stages=3, steps=8))
    cast_tiles: tuple[Tile, Tile] = (Tile(64, 128, 4), Tile(64, 64, 8, steps=2))
    # For block scales: strips for a copy in one direction, and square tiles for both.
    block_strips: tuple[Tile, Tile] = (Tile(64, 128, 4), Tile(64, 128, 8))
    block_tiles: tuple[Tile, Tile] = (Tile(128, 128, 4), Tile(128, 128, 8))
    # For both copies of several matrices that come from the same inputs, as a gate's gradients do.
    shared_strip: Tile = Tile(32, 128, 4)
    # A program that holds whole rows takes several short ones, or a long one in such pieces.
    rows_tile: Tile = Tile(1, 4096, 16, 4)
    # For experts: pairs as above, then tiles to sweep whole rows, to gather bytes and to add up.
    group_amax_tiles: tuple[Tile, Tile] = (Tile(32, 64, 4), Tile(16, 64, 4, stages=3))
    group_cast_tiles: tuple[Tile, Tile] = (Tile(128, 64, 8), Tile(128, 64, 16))
    group_rows_tile: Tile = Tile(32, 256, 16)
    group_gather_tile: Tile = Tile(128, 256, 8)
    sum_runs_tile: Tile = Tile(1, 1024, 4)
    sum_columns_tile: Tile = Tile(1, 1024, 4)
    # For the block scales of experts' inputs. Its width becomes the block's.
    group_block_tile: Tile = Tile(32, 128, 4)
    fast_matmul_tile: MatmulTile = MatmulTile(128, 128, 64, 8, 3)
    # A precise sum needs registers for a second accumulator.
    precise_matmul_tile: MatmulTile = MatmulTile(128, 128, 64, 8, 3)
    block_matmul_tile: MatmulTile = MatmulTile(128, 128, 128, 8, 3)
    # For few tokens, ordered by `m`. The first that is tall enough is used, or else the last.
    few_token_tiles: tuple[MatmulTile, ...] = (
        MatmulTile(16, 32, 256, 4, 3),
        MatmulTile(64, 32, 128, 4, 3),
    )
    weight_only_tiles: tuple[MatmulTile, ...] = (
        MatmulTile(16, 32, 256, 4, 3),
        MatmulTile(32, 32, 128, 4, 3),
    )
    # Where given, a linear that is not MXFP8 takes these in place of the tiles above. The first of
    # a pair is for a program that has a processor to itself. Two or more of the second fit one.
    few_token_pairs: tuple[tuple[MatmulTile, MatmulTile], ...] = ()
    weight_only_pairs: tuple[tuple[MatmulTile, MatmulTile], ...] = ()
    # The queries of a program of attention, and a tile's keys.
    attention_tile: Tile = Tile(128, 128, 8, 2)
    bag_tile: BagTile = BagTile()
    unpack_tile: UnpackTile = UnpackTile()
    rates: Rates = Rates()

    def tiles(self, weight_only: bool) -> tuple[MatmulTile, ...]:
        return self.weight_only_tiles if weight_only else self.few_token_tiles

    def pairs(self, weight_only: bool) -> tuple[tuple[MatmulTile, MatmulTile], ...]:
        return self.weight_only_pairs if weight_only else self.few_token_pairs

    def few_tokens(self, weight_only: bool, out_features: int) -> int:
        """The most tokens for which our own matmul beats the vendor's.

        The vendor's needs a wide weight to fill the card, and a float copy to run weight-only.
        """
        tallest = self.tiles(weight_only)[-1].m
        if weight_only:
            return 2 * tallest
        return tallest if out_features <= 8192 else tallest // 2

    def own_tokens(self, weight_only: bool, out_features: int, by_blocks: bool) -> int:
        """The most tokens that our own matmul takes: `few_tokens`, or more with row scales.

        The vendor's tiles are twice as wide, and for a narrow weight leave half of the card idle.
        """
        if not self.row_scale_wave or weight_only or by_blocks:
            return self.few_tokens(weight_only, out_features)
        tile = self.few_token_tiles[-1]
        is_narrow = 2 * -(-out_features // tile.n) <= self.row_scale_wave[0]
        return tile.m * (2 if is_narrow else 1)

    @property
    def runs_triton(self) -> bool:
        return self.name in DEVICES and self.name != "cpu"

    @property
    def has_ptx(self) -> bool:
        return self.name.startswith("sm")

    @property
    def warp_size(self) -> int:
        return 64 if self.name.startswith("gfx") else 32

    @property
    def has_vendor_blocks(self) -> bool:
        versions = self.vendor_blocks
        return versions is not None and versions[0] <= platform_version() < versions[1]

    @property
    def has_vendor_rows(self) -> bool:
        return torch_version() >= self.vendor_rows

    def in_kernels(self, dtype: torch.dtype) -> torch.dtype:
        """The type that Triton is given for `dtype`. It has e4m3 only where the card does."""
        return torch.uint8 if dtype == self.e4m3 and not self.native else dtype

    def dtype(self, name: str) -> torch.dtype:
        return {"e4m3": self.e4m3, "e5m2": self.e5m2}[name]


_SM89 = Device(name="sm89", native=True, shared_memory=99 * 1024)
_SM90 = Device(
    name="sm90",
    native=True,
    drops_low_bits=True,
    tma=True,
    wgmma=True,
    overlaps_launches=True,
    vendor_blocks=((12, 9), _ANY_LATER),
    row_scale_wave=(132, 128),
    shared_memory=227 * 1024,
    fast_matmul_tile=MatmulTile(128, 256, 128, 8, 4),
    precise_matmul_tile=MatmulTile(128, 128, 128, 8, 4),
    few_token_tiles=(
        MatmulTile(16, 64, 256, 4, 6),
        MatmulTile(32, 64, 256, 4, 6),
        MatmulTile(64, 64, 256, 4, 4),
        MatmulTile(128, 64, 128, 4, 6),
    ),
    few_token_pairs=(
        (MatmulTile(16, 64, 256, 4, 6), MatmulTile(16, 64, 256, 4, 4)),
        (MatmulTile(32, 64, 256, 4, 6), MatmulTile(32, 64, 256, 4, 4)),
        (MatmulTile(64, 64, 256, 4, 6), MatmulTile(64, 64, 128, 4, 6)),
        (MatmulTile(128, 64, 256, 4, 4), MatmulTile(128, 64, 128, 4, 4)),
    ),
    weight_only_tiles=(
        MatmulTile(16, 32, 256, 4, 4),
        MatmulTile(32, 64, 256, 4, 4),
        MatmulTile(64, 64, 256, 4, 4),
    ),
    weight_only_pairs=(
        (MatmulTile(16, 32, 256, 4, 4), MatmulTile(16, 32, 256, 4, 4)),
        (MatmulTile(32, 64, 256, 4, 4), MatmulTile(32, 64, 128, 4, 4)),
        (MatmulTile(64, 64, 256, 4, 4), MatmulTile(64, 64, 128, 4, 4)),
    ),
    bag_tile=BagTile(warps=2, registers=96),
)
# AMD's cards. A wave has 64 threads, and two stages of a matmul fit 64 KB of shared memory.
_GFX90A = Device(
    name="gfx90a",
    amax_tiles=(Tile(128, 64, 4), Tile(32, 64, 4, steps=8)),
    cast_tiles=(Tile(64, 128, 4), Tile(64, 64, 4)),
    block_tiles=(Tile(128, 128, 8), Tile(128, 128, 8)),
    rows_tile=Tile(1, 4096, 8, 2),
    group_amax_tiles=(Tile(32, 64, 4), Tile(32, 64, 4)),
    group_cast_tiles=(Tile(128, 64, 4), Tile(64, 64, 4)),
    group_rows_tile=Tile(32, 256, 8),
    group_gather_tile=Tile(128, 128, 4),
    attention_tile=Tile(128, 128, 4, 1),
    fast_matmul_tile=MatmulTile(128, 128, 128, 8, 2),
    precise_matmul_tile=MatmulTile(128, 128, 128, 8, 2),
    block_matmul_tile=MatmulTile(128, 128, 128, 8, 2),
    few_token_tiles=(MatmulTile(16, 32, 256, 2, 2), MatmulTile(64, 32, 256, 4, 2)),
    weight_only_tiles=(MatmulTile(16, 32, 256, 2, 2), MatmulTile(32, 32, 256, 4, 2)),
    bag_tile=BagTile(warps=2),
    unpack_tile=UnpackTile(warps=2),
)

CPU = Device(name="cpu")

# Only sm90's tiles are measured. The other cards' are chosen to fit their shared memory.
# All have sm90's rates.
DEVICES = {
    device.name: device
    for device in (
        CPU,
        Device(name="sm80", shared_memory=99 * 1024),
        # Before torch 2.12, the vendor's row-scale kernel can stall on a side stream on sm89.
        replace(_SM89, truncates=True, drops_low_bits=True, vendor_rows=(2, 12)),
        _SM90,
        replace(
            _SM90,
            name="sm100",
            drops_low_bits=False,
            wgmma=False,
            row_scale_wave=None,
            mx="swizzled",
            vendor_blocks=((12, 8), _ANY_LATER),
            mx_rows=128,
        ),
        replace(_SM89, name="sm120", mx="swizzled", vendor_blocks=((12, 8), _ANY_LATER)),
        _GFX90A,
        replace(
            _GFX90A,
            name="gfx942",
            native=True,
            e4m3=torch.float8_e4m3fnuz,
            e5m2=torch.float8_e5m2fnuz,
        ),
        replace(
            _GFX90A,
            name="gfx950",
            native=True,
            shared_memory=160 * 1024,
            mx="plain",
            # Later builds of torch read as many scales in another order, and cannot tell.
            vendor_blocks=((7, 0), (7, 13)),
        ),
    )
}


def facts(device: torch.device) -> Device:
    """The table's row for a device. One that is not listed is taken to have no FP8."""
    name = _architecture(device)
    return DEVICES.get(name) or Device(name=name)


def processor_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def platform() -> str:
    """The CUDA or ROCm that torch was built for."""
    if torch.version.hip:
        return f"ROCm {torch.version.rocm or torch.version.hip}"
    return f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA or ROCm"


@functools.cache
def platform_version() -> Version:
    return tuple(map(int, re.findall(r"\d+", platform())[:2]))


def torch_version() -> Version:
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


def _architecture(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    return _gpu_architecture(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu_architecture(index: int) -> str:
    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return properties.gcnArchName.split(":")[0]
    exact, family = f"sm{properties.major}{properties.minor}", f"sm{properties.major}0"
    return family if exact not in DEVICES and family in DEVICES else exact


# The sizes at which a rowwise copy and the columns' amax are faster in one read than in two. A
# longer row does not fit in registers, and with fewer rows the atomics cost more than a read.
ONE_READ_COLUMNS = range(512, 20480 + 1)
ONE_READ_MIN_ROWS = 1024
_FEWER_WITHOUT_ATOMICS = 8


def fits_one_read(rows: int, columns: int, has_atomics: bool = True) -> bool:
    least = ONE_READ_MIN_ROWS // (1 if has_atomics else _FEWER_WITHOUT_ATOMICS)
    return columns in ONE_READ_COLUMNS and rows >= least
