"""Reads the `quantization_config` of each FP8 layout, and writes that of compressed-tensors."""

import json
import math
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from fp8_compile.checkpoints.files import CONFIG, MODELOPT_CONFIG, File, Folder, parse_object
from fp8_compile.config.recipes import MX_BLOCK, RECIPES, Matmul, Operand, Recipe
from fp8_compile.config.weight_format import Scheme
from fp8_compile.model.parameters import Slot

MAX_BLOCK_SIDE = 4096
REGEX_SECONDS = 10.0
# A shard's metadata has the `quantization_config` under this key if `config.json` cannot hold it.
QUANTIZATION_KEY = "fp8_compile.quantization_config"


class Form(NamedTuple):
    """How a config says that a weight is quantized, and whether its input has a static scale."""

    scheme: Scheme
    has_input_scale: bool


@dataclass(frozen=True)
class Layout:
    path: Path
    # Each key is a module's name, a class's name, or "re:" and a regex. A float config has none.
    forms: dict[str, Form]
    # The settings in the config that are ignored, for a warning.
    notes: list[str] = field(default_factory=list)

    def forms_of(self, slots: Mapping[str, Slot | None]) -> dict[str, Form | None]:
        """The form of each FP8 weight, by its module's name in the file. An expert has no slot."""
        if len(set(self.forms.values())) <= 1:
            return dict.fromkeys(slots, next(iter(self.forms.values()), None))
        # A target may use the file's name for a module, or the model's.
        names = {fqn: (fqn, slot.plain_fqn if slot else fqn) for fqn, slot in slots.items()}
        unnamed = {x for pair in names.values() if not self.forms.keys() & pair for x in pair}
        # compressed-tensors' order: names, then regexes and then classes, each of them sorted.
        regexes = sorted(target for target in self.forms if target.startswith("re:"))
        matches = _first_matches(regexes, sorted(unnamed), self.path)
        forms = {}
        for fqn, slot in slots.items():
            classes = sorted(x.__name__ for x in type(slot.module).__mro__) if slot else ["Linear"]
            targets = (*names[fqn], *map(matches.get, names[fqn]), *classes)
            forms[fqn] = next((self.forms[x] for x in targets if x in self.forms), None)
        return forms


class Unsupported(ValueError):
    """A config that cannot be read. The caller adds the file and a tensor to the message."""


def read_layout(folder: Folder, shard: File, example: str, is_quantized: bool) -> Layout:
    """The layout that a shard's metadata gives, or else the folder's config.

    `example` names a tensor that the layout is needed for. `is_quantized` tells that the files have
    a matrix that is not float. Only then is it worth asking the hub for another config.
    """
    path, whole = folder.path / CONFIG, folder.json(CONFIG)
    if QUANTIZATION_KEY in shard.metadata:
        where = f"The {QUANTIZATION_KEY!r} metadata of {shard.path}"
        own = parse_object(shard.metadata[QUANTIZATION_KEY], where)
        path, whole = shard.path, {"quantization_config": own}
    notes: list[str] = []
    try:
        config = _object(whole, "quantization_config") or _object(whole, "compression_config")
        config = config or _object(_object(whole, "text_config"), "quantization_config")
        if "quant_method" not in config and is_quantized and folder.has(MODELOPT_CONFIG):
            path = folder.path / MODELOPT_CONFIG
            config = folder.json(MODELOPT_CONFIG) | {"quant_method": "modelopt"}
        if not config:
            return Layout(path, {})
        reader = _READERS[_choice(config, "quant_method", list(_READERS))]
        return Layout(path, reader(config, notes), notes)
    except Unsupported as error:
        raise ValueError(
            f"Cannot read {example}: in {path}, {error}. Use a checkpoint with symmetric FP8 "
            "weights, or load the float model and call quantize_."
        ) from None


def _compressed_tensors(config: dict[str, Any], notes: list[str]) -> dict[str, Form]:
    for key in ("transform_config", "moe_sparsity_config"):
        if config.get(key):
            raise Unsupported(f"{key} is set, and is not supported")
    _choice(_object(config, "sparsity_config"), "format", ["dense"], "dense", "sparsity_config.")
    forms: dict[str, Form] = {}
    targets: Any
    for name, group in _object(config, "config_groups").items():
        if isinstance(group, list):
            preset = _choice({"preset": name}, "preset", list(_PRESETS))
            form, targets = _PRESETS[preset], group
        else:
            group = _object(config["config_groups"], name)
            if not group.get("weights"):
                # Such a group gives the scales of attention or of the KV cache.
                notes.append(name)
                continue
            form, targets = _group_form(group, f"{name}."), group.get("targets")
            if group.get("output_activations"):
                notes.append(f"{name}.output_activations")
        if not (isinstance(targets, list) and all(isinstance(x, str) for x in targets)):
            raise Unsupported(f"{name}.targets is {targets!r}, not a list of names")
        forms |= dict.fromkeys(targets, form)
    _choice(config, "format", _FORMATS, "dense")
    return forms


def _group_form(group: dict[str, Any], path: str) -> Form:
    weights, inputs = _object(group, "weights"), _object(group, "input_activations")
    at = f"{path}weights."
    strategy = _strategy(weights, ["tensor", "channel", "block", "group"], at)
    _choice(group, "format", _FORMATS, "dense", path)
    _choice(weights, "dynamic", [False], False, at)
    block = None
    if strategy == "group":
        if weights.get("group_size") != MX_BLOCK[1] or "uint8" not in str(
            weights.get("scale_dtype")
        ):
            raise Unsupported(f"{at}strategy is 'group', but not MXFP8's 32 with uint8 scales")
        block = MX_BLOCK
    elif strategy == "block":
        block = parse_block(weights.get("block_structure"), f"{at}block_structure")
    if not inputs:
        return _form(strategy, None, block)
    at = f"{path}input_activations."
    over = _strategy(inputs, ["group"] if block else ["tensor", "token"], at)
    is_dynamic = _choice(
        inputs, "dynamic", [True, False][: 2 if over == "tensor" else 1], False, at
    )
    if block:
        _choice(inputs, "group_size", [block[1]], None, at)
    return _form(strategy, over if is_dynamic else "static", block)


def _strategy(arguments: dict[str, Any], strategies: list[str], path: str) -> str:
    _choice(arguments, "num_bits", [8], 8, path)
    _choice(arguments, "type", ["float"], None, path)
    if arguments.get("symmetric", True) is not True:
        raise Unsupported(f"{path}symmetric is not true, and zero points are not supported")
    size = arguments.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    return _choice(arguments, "strategy", strategies, implied, path)


def _fp8(config: dict[str, Any], notes: list[str]) -> dict[str, Form]:
    _choice(config, "fmt", ["e4m3"], "e4m3")
    if config.get("weight_block_size") is not None:
        _choice(config, "activation_scheme", ["dynamic"], "dynamic")
        block = parse_block(config["weight_block_size"], "weight_block_size")
        return {"Linear": _form("block", "group", block)}
    inputs = _choice(config, "activation_scheme", ["dynamic", "static"], "dynamic")
    return {"Linear": _form("tensor", "static" if inputs == "static" else "tensor")}


def _fbgemm(config: dict[str, Any], notes: list[str]) -> dict[str, Form]:
    bound = parse_bound(config.get("activation_scale_ub", 1200.0), "activation_scale_ub")
    return {"Linear": Form(Scheme(recipe=RECIPES["rowwise"], input_bound=bound), False)}


def _modelopt(config: dict[str, Any], notes: list[str]) -> dict[str, Form]:
    config = _object(config, "quantization") or config
    algorithm = _choice(config, "quant_algo", [*_ALGORITHMS, "MIXED_PRECISION", None])
    if algorithm != "MIXED_PRECISION":
        return {"Linear": _ALGORITHMS[algorithm]} if algorithm else {}
    layers = _object(config, "quantized_layers")
    return {
        fqn: _ALGORITHMS[
            _choice(_object(layers, fqn), "quant_algo", [*_ALGORITHMS], None, f"{fqn}.")
        ]
        for fqn in layers
    }


def _form(weights: str, inputs: str | None, block: tuple[int, int] | None = None) -> Form:
    """The form for two of compressed-tensors' strategies. "static" means a saved input scale."""
    if weights == "group":
        mx: Any = RECIPES["mxfp8"].output
        only = Recipe(output=replace(mx, left=None), grad_input=None, grad_weight=None)
        return Form(Scheme(recipe=RECIPES["mxfp8"] if inputs else only), False)
    if inputs and block == (128, 128):
        return Form(Scheme(recipe=RECIPES["blockwise"]), False)
    if block:
        scheme = Scheme(recipe=RECIPES["weight_only"], block=block, block_inputs=bool(inputs))
        return Form(scheme, False)
    left = Operand(granularity="rowwise" if inputs == "token" else "tensorwise") if inputs else None
    right = Operand(granularity="rowwise" if weights == "channel" else "tensorwise")
    mix = Recipe(output=Matmul(left=left, right=right), grad_input=None, grad_weight=None)
    recipe = next((x for x in RECIPES.values() if Scheme(recipe=mix).agrees_with(x)), mix)
    return Form(Scheme(recipe=recipe), inputs == "static")


_READERS = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "modelopt": _modelopt,
}
_FORMATS = ["float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision", "dense"]
_PRESETS = {
    "FP8": _form("tensor", "static"),
    "FP8_DYNAMIC": _form("channel", "token"),
    "FP8_BLOCK": _form("block", "group", (128, 128)),
    "MXFP8": _form("group", "group"),
    "MXFP8A16": _form("group", None),
}
_ALGORITHMS = {
    "FP8": _form("tensor", "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": _form("channel", "token"),
    "FP8_PB_WO": _form("block", None, (128, 128)),
}


def parse_block(given: object, name: str) -> tuple[int, int]:
    is_pair = isinstance(given, list) and len(given) == 2
    sides: Any = given
    if not (is_pair and all(type(x) is int and 0 < x <= MAX_BLOCK_SIDE for x in sides)):
        raise Unsupported(f"{name} is {given!r}, not two sizes from 1 to {MAX_BLOCK_SIDE}")
    return sides[0], sides[1]


def parse_bound(given: Any, name: str) -> float | None:
    if given is None or given == math.inf:
        return None
    if type(given) not in (int, float) or not 0 < given <= sys.float_info.max:
        raise Unsupported(f"{name} is {given!r}, not a positive number")
    return float(given)


def _object(config: dict[str, Any], key: str) -> dict[str, Any]:
    value = config.get(key)
    if not isinstance(value, dict | None):
        raise Unsupported(f"{key} is {value!r}, not an object")
    return value or {}


def _choice(
    config: dict[str, Any], key: str, valid: Sequence[Any], default: Any = None, path: str = ""
) -> Any:
    """The one of `valid` that a key holds, in any letter case."""
    given = default if config.get(key) is None else config[key]
    for choice in valid:
        if type(choice) is type(given) and str(choice).lower() == str(given).lower():
            return choice
    raise Unsupported(f"{path}{key} is {given!r}, and only {list(valid)} can be read")


_MATCHER = """
import json, re, sys
targets, names = json.load(sys.stdin)
regexes = [(target, re.compile(target[3:])) for target in targets]
print(json.dumps([next((t for t, regex in regexes if regex.match(x)), None) for x in names]))
"""


def _first_matches(targets: list[str], names: list[str], path: Path) -> dict[str, str | None]:
    """The first regex that matches each name, found in a subprocess since `re` has no timeout."""
    if not (targets and names):
        return {}
    try:
        result = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _MATCHER],
            input=json.dumps([targets, names]),
            capture_output=True,
            text=True,
            timeout=REGEX_SECONDS,
            check=True,
        )
    except subprocess.TimeoutExpired:
        fault = f"took over {REGEX_SECONDS:g} seconds to match"
    except subprocess.CalledProcessError as error:
        fault = f"are not valid ({error.stderr.strip().rpartition(chr(10))[2]})"
    else:
        return dict(zip(names, json.loads(result.stdout), strict=True))
    raise ValueError(
        f"Cannot tell the scheme of {names[0]!r}: the targets {targets} in {path} {fault}. "
        "Simplify them, or list the modules by name."
    )


def are_described_alike(first: Form, second: Form) -> bool:
    """Whether one config fits both. Older files describe MXFP8 as blocks of 1 x 32."""
    if not first.scheme.block:
        return config_group(first) == config_group(second)
    return len({(form.scheme.block, form.scheme.block_inputs) for form in (first, second)}) == 1


def config_group(form: Form) -> dict[str, Any]:
    """The compressed-tensors group that is closest to `form`, without its targets."""

    def arguments(strategy: str, dynamic: bool, **more: Any) -> dict[str, Any]:
        fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
        return fp8 | {"strategy": strategy, "dynamic": dynamic, **more}

    scheme, inputs = form.scheme, None
    left = scheme.recipe.output and scheme.recipe.output.left
    if scheme.format.is_mxfp8:
        runs = {"group_size": MX_BLOCK[1], "scale_dtype": "torch.uint8"}
        inputs = arguments("group", True, **runs) if left else None
        weights = arguments("group", False, **runs)
        return {"weights": weights, "input_activations": inputs, "format": "mxfp8-quantized"}
    if scheme.block:
        weights = arguments("block", False, block_structure=list(scheme.block))
        if scheme.block_inputs:
            inputs = arguments("group", True, group_size=scheme.block[1])
    else:
        weights = arguments(
            "channel" if scheme.weight.granularity == "rowwise" else "tensor", False
        )
        if form.has_input_scale:
            inputs = arguments("tensor", False)
        elif left:
            inputs = arguments("token" if left.granularity == "rowwise" else "tensor", True)
    kind = "float-quantized" if inputs else "naive-quantized"
    return {"weights": weights, "input_activations": inputs, "format": kind}


def quantization_config(forms: Mapping[str, Form], ignore: Sequence[str]) -> dict[str, Any]:
    """The config for FP8 linears with these forms, by name. `ignore` lists the float modules."""
    groups: dict[str, dict[str, Any]] = {}
    for fqn, form in forms.items():
        group = config_group(form)
        groups.setdefault(json.dumps(group), group | {"targets": []})["targets"].append(fqn)
    first, *others = groups.values()
    if not others:
        # A server's head is not of a linear's class, so it has to be named.
        first["targets"] = ["Linear", *(fqn for fqn in forms if fqn.endswith("lm_head"))]
    is_uniform = all(group["format"] == first["format"] for group in others)
    return {
        "quant_method": "compressed-tensors",
        "format": first["format"] if is_uniform else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups.values())},
        "ignore": list(ignore),
    }
