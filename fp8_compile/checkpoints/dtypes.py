"""Chooses the dtype that each float tensor has after a load."""

from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from fp8_compile.checkpoints.model_state import Held, is_diffusers, is_hugging_face, without_peft
from fp8_compile.model.parameters import plain_name
from fp8_compile.stored.base import FLOATS


def dtypes_after_load(
    model: nn.Module, state: Sequence[Held], saved: Sequence[torch.dtype | None], is_ours: bool
) -> list[torch.dtype]:
    """The dtype for each tensor in `state`.

    `saved` has each tensor's dtype when it was saved, or None where the file does not say.
    `is_ours` means that `save_checkpoint` wrote the file, so those dtypes are a real model's.
    """
    floats = [
        (held.get(), dtype)
        for held, dtype in zip(state, saved, strict=True)
        if isinstance(held.get(), nn.Parameter) and held.get().dtype in FLOATS
    ]
    if not floats:
        return [held.get().dtype for held in state]
    # As in transformers, a model's dtype is that of its first float parameter.
    first, first_saved = floats[0]
    elements: Counter[torch.dtype | None] = Counter()
    for tensor, dtype in floats:
        elements[dtype] += tensor.numel()
    known = [dtype for dtype, _ in elements.most_common() if dtype is not None]
    base = without_peft(model)
    # A diffusers config has no dtype, so float32 there is not the user's choice.
    is_unchosen = is_diffusers(base) and first.dtype == torch.float32
    is_same_dtype = first.dtype in (first_saved, *known[:1])
    as_saved = is_ours and first.is_meta and (is_unchosen or is_same_dtype)
    is_from_config = is_diffusers(base) or is_hugging_face(base)
    patterns = _float32_patterns(model, first.dtype)

    def choose(held: Held, dtype: torch.dtype | None) -> torch.dtype:
        own = held.get().dtype
        if own not in FLOATS:
            return own
        # If the user's code gave a tensor another dtype than the model's, the tensor keeps it.
        if as_saved and dtype is not None and (is_from_config or own == first.dtype):
            return dtype
        is_listed = any(fnmatchcase(f".{name}.", x) for name in held.names for x in patterns)
        if is_listed and dtype in (torch.float32, None):
            return torch.promote_types(own, torch.float32)
        return known[0] if as_saved and is_unchosen and known else own

    return list(map(choose, state, saved))


def _float32_patterns(model: nn.Module, dtype: torch.dtype) -> list[str]:
    """Globs for the tensors that `from_pretrained` keeps in float32 in a model of `dtype`."""
    patterns = []
    for fqn, module in model.named_modules():
        lists = []
        if is_diffusers(module) or (is_hugging_face(module) and dtype == torch.float16):
            lists.append("_keep_in_fp32_modules")
        if is_hugging_face(module):
            lists.append("_keep_in_fp32_modules_strict")
        prefix = f".{plain_name(fqn)}" if plain_name(fqn) else ""
        for name in (name for each in lists for name in getattr(module, each, None) or ()):
            patterns += [f"{prefix}.{name}.*", f"{prefix}.*.{name}.*"]
    return patterns
