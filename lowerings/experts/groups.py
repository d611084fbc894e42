"""Kernel arguments that the quantize and matmul launchers for experts both need."""

from collections.abc import Sequence
from typing import Any

from fp8_compile.compat import inductor
from fp8_compile.compat.inductor import TensorBox
from fp8_compile.compat.modules import tree_leaves


def group_arguments(
    shape: Sequence[Any], tiles: TensorBox | None, starts: TensorBox | None
) -> dict[str, Any]:
    """`shape` is that of a stack, or of a matrix with a plan."""
    return {
        "tiles_ptr": contiguous_buffer(tiles),
        "starts_ptr": contiguous_buffer(starts),
        "n_groups": shape[0] if starts is None else starts.get_size()[0] - 1,
        "group_rows": shape[1] if tiles is None else 0,
    }


def tile_count(groups: dict[str, Any], height: int) -> Any:
    if groups.get("tiles_ptr") is not None:
        return groups["tiles_ptr"].get_size()[0]
    return groups["n_groups"] * inductor.at_least_one(
        inductor.ceil_div(groups["group_rows"], height)
    )


def contiguous_buffer(x: TensorBox | None) -> Any:
    return None if x is None else inductor.in_memory(inductor.contiguous(x))


def empty_results() -> list[TensorBox]:
    """A buffer for each result of the node that is being lowered."""
    results = tree_leaves(inductor.current_node().meta["val"])
    return [inductor.empty(inductor.size_expressions(x.shape), x.dtype, x.device) for x in results]


def read_results() -> set[Any]:
    """The positions of the results that the graph reads, of the node that is being lowered."""
    return {user.args[1] for user in inductor.current_node().users if user.users}
