"""`pack_rows` and `unpack_rows`: a float table to and from rows of bytes."""

import torch
from torch import Tensor

from fp8_compile.config import row_formats
from fp8_compile.config.errors import described
from fp8_compile.ops.embedding import row_reference
from fp8_compile.ops.embedding import tbe as tbe_ops

OUTPUT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


# Compiled, the arithmetic would be fused and round differently.
@torch.compiler.disable
def pack_rows(table: Tensor, format: str, *, layout: str = "fused") -> Tensor:
    """A float `[..., rows, dim]` table as `uint8` rows, with the same bytes on every device.

    `format` is "fp8", "int8", "int4", "int2", "fbgemm_fp8" or "fbgemm_fp8_backward". The "fused"
    layout has a row's scale and bias after its codes, and "tbe" has them in front.
    """
    codec = row_formats.codec_of(format, layout)
    if not (isinstance(table, Tensor) and table.is_floating_point()):
        raise TypeError(f"pack_rows takes a floating-point tensor, not {described(table)}.")
    _check_has_rows(table)
    dim = table.size(-1)
    if dim == 0 or dim % codec.dim_multiple:
        raise ValueError(
            f"The dimension of {format!r} rows must be a positive multiple of "
            f"{codec.dim_multiple}, not {dim}. Pad the table, and pass dim= to unpack_rows."
        )

    row = row_formats.layout_for_dim(codec, layout, dim)
    rows = table.detach().flatten(0, -2)
    n_rows = rows.size(0)
    packed = rows.new_empty(n_rows, row.width, dtype=torch.uint8)
    if not table.is_meta:
        fits = rows.new_empty(n_rows, dtype=torch.bool)
        with torch.autocast(table.device.type, enabled=False):
            for chunk in row_reference.chunks(n_rows, dim, rows.device):
                packed[chunk], fits[chunk] = row_reference.encode(rows[chunk].float(), row, n_rows)
        if not fits.all():
            raise _does_not_fit(table, fits.view(table.shape[:-1]), format, codec)
    return packed.view(*table.shape[:-1], row.width)


def check_rows_fit(table: Tensor, format: str) -> None:
    """Raise what `pack_rows` would for a table's values, in a fraction of its time and memory."""
    # Whether a row fits depends on its extremes alone. Four values make a row of any format.
    pack_rows(torch.stack([table.amin(1), table.amax(1)] * 2, 1), format)


def unpack_rows(
    packed: Tensor,
    format: str,
    *,
    layout: str = "fused",
    dim: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`uint8` rows as a `[..., rows, dim]` table in float32, float16 or bfloat16.

    The bytes do not say which `format` and `layout` they have, nor whether they end in padding.
    `dim` cuts that off.
    """
    if not (isinstance(packed, Tensor) and packed.dtype == torch.uint8):
        raise TypeError(f"unpack_rows takes a uint8 tensor, not {described(packed)}.")
    _check_has_rows(packed)
    if dtype not in OUTPUT_DTYPES:
        raise ValueError(f"Rows cannot be unpacked to {dtype!r}. Use one of {OUTPUT_DTYPES}.")
    if isinstance(dim, bool) or not isinstance(dim, int | torch.SymInt | None):
        raise TypeError(f"dim must be an int or None, not {dim!r}.")
    dim = row_formats.layout_for_width(format, layout, packed.size(-1), dim).dim
    values = tbe_ops.unpack_rows(packed.flatten(0, -2), format, layout, dim, dtype)
    return values.view(*packed.shape[:-1], dim)


def _check_has_rows(table: Tensor) -> None:
    if table.dim() < 2:
        raise ValueError(
            f"A table has at least two dimensions, and this one has shape {tuple(table.shape)}. "
            "For a single row, pass row[None]."
        )


def _does_not_fit(table: Tensor, fits: Tensor, format: str, codec: row_formats.Codec) -> ValueError:
    misfits = (~fits).nonzero()
    place = tuple(misfits[0].tolist())
    values = table.detach()[place].double()
    if not values.isfinite().all():
        cause = f"it holds {values[~values.isfinite()][0].item()}. Replace such values first"
    else:
        cause = (
            f"its values run from {values.min().item():g} to {values.max().item():g}, past what a "
            f"float{codec.scale_bits} scale{' and bias' if codec.is_integer else ''} can span. "
            "Scale the table down"
        )
        if codec.is_integer:
            cause += ", or use 'fp8'"
    return ValueError(
        f"Cannot pack row {place[0] if len(place) == 1 else place} as {format!r}: {cause}. "
        f"Rows that do not fit: {len(misfits)} of {fits.numel()}."
    )
