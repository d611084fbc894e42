"""The enums and constructor arguments of `TableBatchedEmbedding`, in any of their spellings."""

import operator
from collections.abc import Sequence
from enum import Enum, IntEnum
from typing import Any, NamedTuple, TypeVar

import torch

from fp8_compile.config import row_formats
from fp8_compile.config.errors import unknown
from fp8_compile.config.row_formats import Codec, RowLayout

E = TypeVar("E", bound=Enum)


class SparseType(Enum):
    FP32 = "fp32"
    FP16 = "fp16"
    # FBGEMM's 8-bit floats, with no scale.
    FP8 = "fp8"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    # Only the output can have this type.
    BF16 = "bf16"
    # e4m3 with a scale for each row: the "fp8" of `pack_rows`.
    FP8_ROWWISE = "fp8_rowwise"


class EmbeddingLocation(IntEnum):
    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4


class PoolingMode(IntEnum):
    SUM = 0
    MEAN = 1
    NONE = 2


class BoundsCheckMode(IntEnum):
    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    # In FBGEMM these pick another kernel for the same checks.
    V2_IGNORE = IGNORE
    V2_WARNING = WARNING
    V2_FATAL = FATAL


class TableSpec(NamedTuple):
    name: str
    rows: int
    dim: int
    type: SparseType
    location: EmbeddingLocation


_OUTPUT_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def member(enum: type[E], given: object, what: str) -> E:
    """The member of `enum` that `given` names. It may be our member, FBGEMM's, or a string."""
    members = {name.lower(): value for name, value in enum.__members__.items()}
    is_other_enum = isinstance(given, Enum) and type(given).__name__ != enum.__name__
    if is_other_enum or _name(given) not in members:
        raise unknown(what, given, members)
    return members[_name(given)]


def output_dtype(given: object) -> torch.dtype:
    if isinstance(given, torch.dtype) and given in _OUTPUT_DTYPES.values():
        return given
    if _name(given) not in _OUTPUT_DTYPES:
        raise ValueError(
            f"output_dtype={given!r} is not offered. Use one of {list(_OUTPUT_DTYPES)}, or its "
            "SparseType or torch.dtype."
        )
    return _OUTPUT_DTYPES[_name(given)]


def integer(what: str, given: Any, least: int, most: int | None = None) -> int:
    value = operator.index(given) if hasattr(given, "__index__") else None
    if value is None or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{what} must be an integer {bounds}, not {given!r}.")
    return value


def table_specs(given: Sequence[Sequence[Any]]) -> list[TableSpec]:
    if not given:
        raise ValueError("embedding_specs is empty. Describe at least one table.")
    return [_table_spec(index, spec) for index, spec in enumerate(given)]


def feature_table_map(given: Sequence[int] | None, n_tables: int) -> list[int]:
    if given is None:
        return list(range(n_tables))
    tables = [integer("An entry of feature_table_map", t, 0, n_tables - 1) for t in given]
    if unread := sorted(set(range(n_tables)) - set(tables)):
        raise ValueError(
            f"feature_table_map has no feature for the tables {unread}. Add one for each, or "
            "take them out of embedding_specs."
        )
    return tables


def device_for(given: str | int | torch.device | None, specs: Sequence[TableSpec]) -> torch.device:
    on_host = [spec.name for spec in specs if spec.location is EmbeddingLocation.HOST]
    if given is None:
        if len(on_host) == len(specs):
            given = "cpu"
        elif torch.cuda.is_available():
            given = "cuda"
        else:
            raise ValueError("The default device is a GPU, and there is none. Pass device='cpu'.")
    device = torch.device(given)
    if on_host and device.type not in ("cpu", "meta"):
        raise ValueError(
            f"Table {on_host[0]!r} has the location HOST, but a module on {device} reads no host "
            "memory. Use the location DEVICE, or device='cpu'."
        )
    return device


def row_layout(spec: TableSpec, exponent_bits: int, exponent_bias: int) -> RowLayout:
    scaled = row_formats.CODECS["tbe"]
    codec = {
        SparseType.FP32: row_formats.FLOAT32,
        SparseType.FP16: row_formats.FLOAT16,
        SparseType.FP8: Codec(8, exponent_bits, exponent_bias),
        SparseType.FP8_ROWWISE: scaled["fp8"],
    }.get(spec.type) or scaled[spec.type.value]
    if spec.dim % codec.dim_multiple:
        raise ValueError(
            f"Table {spec.name!r} has dimension {spec.dim}, but {spec.type.value} rows need a "
            f"multiple of {codec.dim_multiple}. Pad the table."
        )
    return row_formats.layout_for_dim(codec, "tbe", spec.dim)


def _table_spec(index: int, given: Sequence[Any]) -> TableSpec:
    if not isinstance(given, Sequence) or len(given) != len(TableSpec._fields):
        raise ValueError(f"embedding_specs[{index}] must be {TableSpec._fields}, not {given!r}.")
    name, rows, dim, row_type, location = given
    table = f"table {name or index!r}"
    spec = TableSpec(
        name,
        integer(f"The row count of {table}", rows, 0),
        integer(f"The dimension of {table}", dim, 1),
        member(SparseType, row_type, "row type"),
        member(EmbeddingLocation, location, "location"),
    )
    if spec.type is SparseType.BF16:
        raise ValueError(f"BF16 is an output type. Store {table} as FP16 or FP32.")
    if spec.location not in (EmbeddingLocation.DEVICE, EmbeddingLocation.HOST):
        raise ValueError(
            f"The location {spec.location.name} of {table} is not offered: there is no managed "
            "memory and no host-memory cache. Use DEVICE, or HOST with device='cpu'."
        )
    return spec


def _name(given: object) -> str:
    name = given.name if isinstance(given, Enum) else given
    return name.lower() if isinstance(name, str) else ""
