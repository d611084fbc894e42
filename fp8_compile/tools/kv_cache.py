"""Let equal blocks share compiled code although each reads its own layer of a KV cache.

A block of transformers reads `cache.layers[self.layer_idx]`. To index a list, Dynamo must know the
index, so it would compile each block apart. During a block's call the list is replaced by an object
that only compares the index with the block's own, and that holds for every block.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from fp8_compile.compat import dynamo

# The attributes of `_Layers` and `_Flags` that Dynamo must not take for constants.
DYNAMIC_ATTRIBUTES = ("layer_idx", "layer_count")


class _Layers:
    """Stands in for a cache's list of layers."""

    def __init__(self, layers: list[Any], layer_idx: int) -> None:
        self.layers, self.own = layers, layers[layer_idx]
        self.layer_idx, self.layer_count = layer_idx, len(layers)

    def __getitem__(self, index: Any) -> Any:
        return self.own if index == self.layer_idx else self.layers[index]

    def __setitem__(self, index: int, layer: Any) -> None:
        self.layers[index] = layer
        self.own = self.layers[self.layer_idx]

    def __len__(self) -> int:
        return self.layer_count

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def append(self, layer: Any) -> None:
        self.layers.append(layer)
        self.layer_count += 1


class _Flags:
    """Stands in for the dict that says which layers have cached their encoder's keys."""

    def __init__(self, flags: dict[int, bool], layer_idx: int) -> None:
        self.flags, self.layer_idx, self.own = flags, layer_idx, flags.get(layer_idx)

    def get(self, index: int, default: Any = None) -> Any:
        if index == self.layer_idx:
            return default if self.own is None else self.own
        return self.flags.get(index, default)

    def __getitem__(self, index: int) -> Any:
        return self.own if index == self.layer_idx else self.flags[index]

    def __setitem__(self, index: int, flag: bool) -> None:
        if index == self.layer_idx:
            self.own = flag
        else:
            self.flags[index] = flag


def layer_index(block: nn.Module) -> int | None:
    indices = (vars(x).get(name) for x in block.modules() for name in ("layer_idx", "layer_id"))
    return next((index for index in indices if type(index) is int), None)


def find_cache(arguments: Iterable[Any]) -> Any:
    """The cache of transformers among a call's arguments, or None."""
    if caches := sys.modules.get("transformers.cache_utils"):
        return next((x for x in arguments if isinstance(x, caches.Cache)), None)
    return None


@contextmanager
def seen_from_layer(cache: Any, index: int) -> Iterator[None]:
    """Put the stand-ins in place for the call of the block with this `layer_idx`."""
    own = vars(cache)
    if type(own.get("is_updated")) is dict:
        with ExitStack() as inner:
            inner.enter_context(seen_from_layer(cache.self_attention_cache, index))
            inner.enter_context(seen_from_layer(cache.cross_attention_cache, index))
            flags = own["is_updated"] = _Flags(own["is_updated"], index)
            try:
                yield
            finally:
                own["is_updated"] = flags.flags
                if flags.own is not None:
                    flags.flags[index] = flags.own
        return
    layers = own.get("layers")
    # A subclass may take its own length to mean that this layer has a state already.
    is_plain = type(cache) is sys.modules["transformers.cache_utils"].DynamicCache
    if is_plain and own.get("layer_class_to_replicate") and len(own["layers"]) == index:
        own["layers"].append(cache.layer_class_to_replicate())
    if type(layers) is not list or not 0 <= index < len(layers):
        yield
        return
    layer = layers[index]
    is_new = getattr(layer, "is_compileable", False) and not getattr(layer, "is_initialized", True)
    own["layers"] = _Layers(layers, index)
    try:
        yield
    finally:
        own["layers"] = layers
    if is_new:
        _mark_static(layer)


def _mark_static(layer: Any) -> None:
    """Mark a static layer's tensors as static, which it skips when compiled code fills it.

    Without the mark, the decoding step cannot run in a CUDA graph.
    """
    for value in vars(layer).values():
        if isinstance(value, torch.Tensor):
            dynamo.mark_static_address(value)
