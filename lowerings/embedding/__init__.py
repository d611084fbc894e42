"""Lowerings and launchers of the look-ups in packed tables."""

from fp8_compile.lowerings.common.launch import Lowering
from fp8_compile.lowerings.embedding import bags, lookup, tbe
from fp8_compile.ops.embedding import lookup as lookup_ops
from fp8_compile.ops.library import launchers

LOWERINGS = {lookup_ops.embedding: Lowering(lookup.embedding, needs_fp8=False)}

launchers.embedding_bags = bags.launch
launchers.look_up = tbe.look_up
launchers.unpack_rows = tbe.unpack_rows
