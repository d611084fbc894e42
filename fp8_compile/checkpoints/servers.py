"""Warnings about checkpoints that vLLM or SGLang would refuse or misread."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from fp8_compile.checkpoints.model_state import owner
from fp8_compile.checkpoints.quantization_config import Form, config_group

# The servers run each of these sets as one linear. The last one may end in a ragged block.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
_EXPERTS = ".experts."


def server_caveats(
    forms: Mapping[str, Form], rows: Mapping[str, int], floats: Collection[str]
) -> Iterator[str]:
    """One message for each kind of fault. The arguments describe the modules by their keys."""
    faults: dict[str, str] = {}
    for together in _run_together([*forms, *floats]):
        groups = [config_group(forms[name]) if name in forms else None for name in together]
        if any(group != groups[0] for group in groups):
            other = next(x for x, group in zip(together, groups, strict=True) if group != groups[0])
            faults.setdefault(
                "mixed",
                f"they run {together[0]!r} and {other!r} as one layer with one scheme, and these "
                "differ. Give them one recipe, or exclude both",
            )
    inner = {name for names in _FUSED for name in names[:-1]}
    for name, (scheme, _) in forms.items():
        last, block = name.rpartition(".")[2], scheme.block
        if block and block != (128, 128) and not scheme.format.is_mxfp8:
            faults.setdefault("block", f"{name!r} has blocks of {block}, and they take 128 x 128")
        elif block and last in inner and rows[name] % block[0]:
            faults.setdefault(
                "ragged",
                f"they join {name!r} to its siblings, and its {rows[name]} rows are no whole "
                "number of blocks. Use the recipe 'rowwise'",
            )
        if _EXPERTS in name and config_group(forms[name])["input_activations"] is None:
            faults.setdefault(
                "experts", f"they have no weight-only FP8 experts, such as {name!r}. Use 'rowwise'"
            )
        if last in ("gate", "router"):
            faults.setdefault(
                "router", f"they take the router {name!r} for a float one. Exclude it"
            )
        if scheme.input_bound is not None:
            faults.setdefault(
                "bound", f"the layout cannot tell them to clip the inputs of {name!r}"
            )
    for fault in faults.values():
        yield f"vLLM and SGLang will refuse or misread this checkpoint: {fault}."


def _run_together(names: Collection[str]) -> Iterator[list[str]]:
    """The sets of modules for which the servers take the scheme of the first."""
    fused = {name: each for each in _FUSED for name in each}
    sets = defaultdict(list)
    for name in names:
        if _EXPERTS in name:
            sets[name.partition(_EXPERTS)[0], _EXPERTS].append(name)
        elif siblings := fused.get(name.rpartition(".")[2]):
            sets[owner(name), siblings[0]].append(name)
    yield from sets.values()
