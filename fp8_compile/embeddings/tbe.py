"""`TableBatchedEmbedding`: FBGEMM's table-batched embedding (TBE) for inference, in Triton."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from fp8_compile.compat.modules import ModuleWithDerivedBuffers
from fp8_compile.config.errors import described
from fp8_compile.config.row_formats import round_up
from fp8_compile.embeddings import tbe_arguments, tbe_state
from fp8_compile.embeddings.tbe_arguments import (
    BoundsCheckMode,
    PoolingMode,
    SparseType,
    integer,
    member,
)
from fp8_compile.ops.embedding import row_reference, tbe_descriptors
from fp8_compile.ops.embedding import tbe as tbe_ops

INDEX_DTYPES = (torch.int32, torch.int64)
CACHE_LINE = 128


class TableBatchedEmbedding(ModuleWithDerivedBuffers):
    """Pooled look-ups in many packed tables at once, for inference.

    It takes the arguments of FBGEMM's `IntNBitTableBatchedEmbeddingBagsCodegen` and stores the
    same bytes. Each spec is `(name, rows, dim, SparseType, EmbeddingLocation)`, and each enum may
    be FBGEMM's, ours, or its name as a string. Unlike FBGEMM's, the `state_dict` holds the tables,
    and bad input is never written to.

    The options for caches and managed memory, such as `uvm_host_mapped`, concern only tables in
    managed locations, which are refused. As in FBGEMM, they have no effect on other tables.
    """

    weights: Tensor
    table_formats: Tensor
    index_remappings_array: Tensor
    index_remappings_array_offsets: Tensor
    bounds_check_warning: Tensor
    descriptors: Tensor

    def __init__(
        self,
        embedding_specs: Sequence[Sequence[Any]],
        feature_table_map: Sequence[int] | None = None,
        index_remapping: Sequence[Tensor | None] | None = None,
        pooling_mode: object = PoolingMode.SUM,
        device: str | int | torch.device | None = None,
        bounds_check_mode: object = BoundsCheckMode.WARNING,
        weight_lists: Sequence[tuple[Tensor, Tensor | None]] | None = None,
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
        output_dtype: object = SparseType.FP16,
        cache_algorithm: object = "lru",
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        enforce_hbm: bool = False,
        record_cache_metrics: object = None,
        gather_uvm_cache_stats: bool | None = False,
        row_alignment: int | None = None,
        fp8_exponent_bits: int | None = None,
        fp8_exponent_bias: int | None = None,
        cache_assoc: int = 32,
        scale_bias_size_in_bytes: int = 4,
        cacheline_alignment: bool = True,
        uvm_host_mapped: bool = False,
        reverse_qparam: bool = False,
        feature_names_per_table: Sequence[Sequence[str]] | None = None,
        indices_dtype: torch.dtype = torch.int32,
    ) -> None:
        super().__init__()
        specs = self.embedding_specs = tbe_arguments.table_specs(embedding_specs)
        if reverse_qparam or scale_bias_size_in_bytes != 4:
            option = "reverse_qparam" if reverse_qparam else "scale_bias_size_in_bytes"
            raise ValueError(
                f"{option} is not offered: a row starts with its scale and bias, in 4 bytes. "
                "Leave the option out, and make rows with pack_rows(..., layout='tbe')."
            )
        if indices_dtype not in INDEX_DTYPES:
            raise ValueError(f"indices_dtype must be one of {INDEX_DTYPES}, not {indices_dtype!r}.")

        self.feature_table_map = tbe_arguments.feature_table_map(feature_table_map, len(specs))
        self.feature_names_per_table = feature_names_per_table
        self.pooling_mode = member(PoolingMode, pooling_mode, "pooling_mode")
        self.bounds_check_mode = member(BoundsCheckMode, bounds_check_mode, "bounds_check_mode")
        self.output_dtype = tbe_arguments.output_dtype(output_dtype)
        self.indices_dtype = indices_dtype
        self._dims = tuple(specs[table].dim for table in self.feature_table_map)
        self.total_D = sum(self._dims)
        if self.pooling_mode is PoolingMode.NONE and len(set(self._dims)) > 1:
            raise ValueError(
                f"With no pooling all tables need one dimension, and these have "
                f"{sorted(set(self._dims))}. Use a module for each dimension."
            )

        device = tbe_arguments.device_for(device, specs)
        if row_alignment is None:
            row_alignment = 1 if device.type == "cpu" else 16
        self.row_alignment = integer("row_alignment", row_alignment, 1)
        bits = 4 if fp8_exponent_bits is None else fp8_exponent_bits
        bias = 7 if fp8_exponent_bias is None else fp8_exponent_bias
        self.fp8_exponent_bits = integer("fp8_exponent_bits", bits, 1, 7)
        # Past this, the smallest codes would be below float32's normal range.
        self.fp8_exponent_bias = integer("fp8_exponent_bias", bias, 0, 120)

        self._tables: list[tbe_descriptors.Table] = []
        size = 0
        for spec in specs:
            layout = tbe_arguments.row_layout(spec, self.fp8_exponent_bits, self.fp8_exponent_bias)
            stride = round_up(layout.width, self.row_alignment)
            table = tbe_descriptors.Table(
                layout=layout, rows=spec.rows, stride=stride, address=size
            )
            self._tables.append(table)
            size += round_up(spec.rows * stride, CACHE_LINE if cacheline_alignment else 1)

        self.weight_initialized = False
        self._counting_on: torch.device | None = None
        self._remapping_bounds = [0] * (len(specs) + 1)
        self.register_buffer("weights", torch.zeros(size, dtype=torch.uint8, device=device))
        self.register_buffer("index_remappings_array", self.weights.new_empty(0).to(indices_dtype))
        self.register_buffer("index_remappings_array_offsets", None)
        self.register_buffer("table_formats", None)
        self.register_buffer("descriptors", None, persistent=False)
        self.register_buffer("bounds_check_warning", None, persistent=False)
        self.register_load_state_dict_pre_hook(TableBatchedEmbedding._before_load)
        self.register_load_state_dict_post_hook(TableBatchedEmbedding._after_load)
        self.recompute_module_buffers()
        if weight_lists:
            self.assign_embedding_weights(weight_lists)
        if index_remapping:
            self.set_index_remappings_array(index_remapping)

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """`[batch, total_D]`, or with no pooling `[len(indices), dim]`.

        Bag b of feature f is `indices[offsets[f * batch + b] : offsets[f * batch + b + 1]]`.
        """
        self._require_weights()
        self._check_input(indices, offsets, per_sample_weights)
        weights, remappings = self.weights, self.index_remappings_array
        pooled, mode = self.pooling_mode != PoolingMode.NONE, self.bounds_check_mode
        if per_sample_weights is not None:
            per_sample_weights = per_sample_weights.detach().to(weights.device, torch.float32)
        arguments = (
            weights,
            self.descriptors,
            remappings if remappings.numel() else None,
            indices.to(weights.device),
            offsets.to(weights.device),
            per_sample_weights if pooled else None,
            self._variants,
            self._dims,
            pooled,
            mode != BoundsCheckMode.NONE,
            self.output_dtype,
        )
        if mode == BoundsCheckMode.WARNING:
            return tbe_ops.look_up_and_warn(*arguments, self.bounds_check_warning)
        if mode == BoundsCheckMode.FATAL:
            return tbe_ops.look_up_or_raise(*arguments)
        return tbe_ops.look_up(*arguments)

    def prefetch(self, indices: Tensor, offsets: Tensor) -> None:
        """Check the input's form. As in FBGEMM with no cache, there is nothing to fetch."""
        self._check_input(indices, offsets, None)

    def initialize_weights(self) -> None:
        """Allow look-ups. Tables that were not assigned hold zeros."""
        if not self.weight_initialized:
            self.weights.zero_()
        self.weight_initialized = True

    def fill_random_weights(self) -> None:
        """Fill each table with standard normal values, packed in its format."""
        self.initialize_weights()
        device = self.weights.device
        for table in self._tables:
            rows, layout = table.view(self.weights), table.layout
            for chunk in row_reference.chunks(table.rows, layout.dim, device):
                shape = chunk.stop - chunk.start, layout.dim
                values = torch.randn(shape, dtype=torch.float32, device=device)
                rows[chunk, : layout.width], _ = row_reference.encode(values, layout, table.rows)

    def split_embedding_weights(
        self, split_scale_shifts: bool = True
    ) -> list[tuple[Tensor, Tensor | None]]:
        """Writable bytes of each table: `(codes, scale and bias)`, or `(padded rows, None)`."""
        self._require_weights()
        if split_scale_shifts:
            return self._codes_and_scales()
        return [(table.view(self.weights), None) for table in self._tables]

    def split_embedding_weights_with_scale_bias(
        self, split_scale_bias_mode: int = 1
    ) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """Modes 0 and 1 are `split_embedding_weights`. Mode 2 gives scale and bias as floats."""
        mode = integer("split_scale_bias_mode", split_scale_bias_mode, 0, 2)
        splits: list[tuple[Tensor, Tensor | None, Tensor | None]] = []
        pairs = self.split_embedding_weights(mode > 0)
        for table, (codes, scale) in zip(self._tables, pairs, strict=True):
            if mode < 2 or scale is None:
                splits.append((codes, scale, None))
                continue
            size = table.layout.codec.scale_bits // 8
            if table.stride % size or table.address % size:
                raise ValueError(
                    f"The scales of table {len(splits)} are not aligned, so they cannot be viewed "
                    "as floats. Use split_scale_bias_mode=1, or row_alignment=4."
                )
            if table.layout.codec.is_integer:
                pair = scale.view(torch.float16)
                splits.append((codes, pair[:, :1], pair[:, 1:]))
            else:
                splits.append((codes, scale.view(torch.float32), None))
        return splits

    def assign_embedding_weights(
        self, q_weight_list: Sequence[tuple[Tensor, Tensor | None]]
    ) -> None:
        """Copy in a pair for each table, shaped as `split_embedding_weights` gives them."""
        self._check_one_for_each_table("weights", q_weight_list)
        copies: list[tuple[Tensor, Any]] = []
        for index, (own, given) in enumerate(
            zip(self._codes_and_scales(), q_weight_list, strict=True)
        ):
            if not isinstance(given, Sequence) or len(given) != 2:
                raise ValueError(
                    f"Table {index} needs a pair (codes, scale and bias), not {described(given)}. "
                    "Split rows from pack_rows(..., layout='tbe') as (rows[:, 4:], rows[:, :4])."
                )
            for part, target, source in zip(("codes", "scale and bias"), own, given, strict=True):
                if target is not None:
                    _check_bytes(f"The {part} of table {index}", source, *target.shape)
                    copies.append((target, source))
                elif source is not None:
                    raise ValueError(f"Table {index} has no scale or bias. Pass (codes, None).")
        for target, source in copies:
            target.copy_(source)
        self.weight_initialized = True

    def embedding_inplace_update(
        self,
        update_table_indices: Sequence[int],
        update_row_indices: Sequence[Sequence[int]],
        update_weights: Sequence[Tensor],
    ) -> None:
        """Overwrite stored rows of some tables with whole packed rows, padded or not."""
        self._require_weights()
        if not len(update_table_indices) == len(update_row_indices) == len(update_weights):
            raise ValueError("Give one list of rows and one tensor for each table to update.")
        updates = []
        for index, rows, packed in zip(
            update_table_indices, update_row_indices, update_weights, strict=True
        ):
            table = self._tables[integer("A table index", index, 0, len(self._tables) - 1)]
            # If a row is given twice, its last value is used.
            places = {
                integer(f"A row of table {index}", row, 0, table.rows - 1): place
                for place, row in enumerate(rows)
            }
            if places:
                is_padded = isinstance(packed, Tensor) and packed.shape[1:] == (table.stride,)
                width = table.stride if is_padded else table.layout.width
                _check_bytes(f"The new rows of table {index}", packed, len(rows), width)
                target = table.view(self.weights)[:, :width]
                updates.append((target, list(places), packed[list(places.values())]))
        for target, rows, packed in updates:
            target[rows] = packed.to(target.device)

    def set_index_remappings(
        self,
        index_remapping: Sequence[Tensor | None],
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
    ) -> None:
        """`set_index_remappings_array`. FBGEMM's hash table would give the same results."""
        self.set_index_remappings_array(index_remapping)

    def set_index_remappings_array(self, index_remapping: Sequence[Tensor | None]) -> None:
        """For each table, None or the stored row of each id, with -1 for one that was pruned."""
        if len(index_remapping):
            self._check_one_for_each_table("index_remapping", index_remapping)
        none = self.index_remappings_array.new_empty(0)
        parts = [none] * len(self._tables)
        for index, given in enumerate(index_remapping):
            if given is None:
                continue
            _check_integers(f"The remapping of table {index}", given)
            narrowed = given.to(none.dtype)
            if narrowed is not given and not given.is_meta and (narrowed != given).any():
                raise ValueError(
                    f"The remapping of table {index} has entries past {none.dtype}. "
                    "Pass indices_dtype=torch.int64."
                )
            parts[index] = narrowed.to(none.device)
        self.index_remappings_array = torch.cat(parts)
        self._remapping_bounds = [0, *accumulate(part.numel() for part in parts)]
        self.recompute_module_buffers()

    def recompute_module_buffers(self) -> None:
        """Rebuild the buffers that describe the tables. Moves and loads do this themselves."""
        remappings = [range(*bounds) for bounds in pairwise(self._remapping_bounds)]
        features = ((self._tables[index], remappings[index]) for index in self.feature_table_map)
        is_mean = self.pooling_mode is PoolingMode.MEAN
        descriptors, self._variants = tbe_descriptors.describe(features, is_mean)
        buffers: dict[str, Any] = {
            "descriptors": descriptors,
            "table_formats": tbe_state.formats(self._tables),
            "index_remappings_array_offsets": self._remapping_bounds,
        }
        if self._counting_on != self.weights.device:
            self._counting_on, buffers["bounds_check_warning"] = self.weights.device, [0]
        for name, values in buffers.items():
            # Each buffer is updated in place if possible, since a CUDA graph may hold its address.
            with torch.inference_mode(False):
                new = torch.tensor(values, dtype=torch.int64, device=self.weights.device)
            old = getattr(self, name)
            if old is not None and old.device == new.device and not old.is_inference():
                old.copy_(new)
            else:
                setattr(self, name, new)

    def extra_repr(self) -> str:
        return (
            f"tables={len(self._tables)}, features={len(self._dims)}, "
            f"pooling_mode={self.pooling_mode.name}, output_dtype={self.output_dtype}"
        )

    def _before_load(self, state: dict[str, Any], prefix: str, *_: object) -> None:
        """Fit a saved module's tensors to this one's, or refuse them before anything is copied."""
        saved = tbe_state.read(state, prefix, self._tables, self.weights.numel())
        if saved is None:
            return
        own, theirs = self.index_remappings_array, saved.remappings
        if (own.shape, own.dtype) != (theirs.shape, theirs.dtype):
            self.index_remappings_array = torch.empty_like(theirs, device=own.device)
        state[prefix + "weights"] = saved.weights
        # With assign=True these become our buffers, which are then written in place.
        for name in ("table_formats", "index_remappings_array_offsets"):
            state[prefix + name] = state[prefix + name].clone()
        self._remapping_bounds = saved.remapping_bounds
        self.weight_initialized = True

    def _after_load(self, _: object) -> None:
        self.recompute_module_buffers()

    def _codes_and_scales(self) -> list[tuple[Tensor, Tensor | None]]:
        pairs = []
        for table in self._tables:
            rows, at = table.view(self.weights), table.layout.codes_at
            pairs.append((rows[:, at : table.layout.width], rows[:, :at] if at else None))
        return pairs

    def _require_weights(self) -> None:
        if not self.weight_initialized:
            raise RuntimeError(
                "The tables have no values yet. Pass weight_lists, or call load_state_dict, "
                "assign_embedding_weights, initialize_weights or fill_random_weights."
            )

    def _check_one_for_each_table(self, what: str, given: Sequence[object]) -> None:
        if len(given) != len(self._tables):
            raise ValueError(
                f"Got {what} for {len(given)} tables, and the module has {len(self._tables)}. "
                "Give one entry for each table, not for each feature."
            )

    def _check_input(self, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> None:
        _check_integers("indices", indices)
        _check_integers("offsets", offsets)
        n_features = len(self._dims)
        if offsets.numel() == 0 or (offsets.numel() - 1) % n_features:
            raise ValueError(
                f"offsets has {offsets.numel()} entries, and needs {n_features} * batch + 1: the "
                f"start of each bag of the {n_features} features, then the number of indices."
            )
        if offsets.dtype == torch.int32 and indices.numel() > torch.iinfo(torch.int32).max:
            raise ValueError(f"int32 offsets cannot reach {indices.numel()} indices. Use int64.")
        if weights is not None and not (
            isinstance(weights, Tensor)
            and weights.is_floating_point()
            and weights.shape == indices.shape
        ):
            raise ValueError(
                f"per_sample_weights must be {indices.numel()} floats, one for each index, not "
                f"{described(weights)}."
            )


def _check_integers(what: str, given: object) -> None:
    if not (isinstance(given, Tensor) and given.dtype in INDEX_DTYPES and given.dim() == 1):
        raise ValueError(f"{what} must be a 1-D int32 or int64 tensor, not {described(given)}.")


def _check_bytes(what: str, given: object, *shape: int) -> None:
    if not (isinstance(given, Tensor) and given.dtype == torch.uint8 and given.shape == shape):
        raise ValueError(
            f"{what} must be a uint8 tensor of shape {shape}, not {described(given)}. Make the "
            "bytes with pack_rows(..., layout='tbe'), or for float rows with .view(torch.uint8)."
        )
