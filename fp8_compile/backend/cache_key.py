"""The key under which torch's caches keep what the backend has compiled."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fp8_compile.compat import aot, dynamo
from fp8_compile.compat.modules import in_autograd_function
from fp8_compile.config import devices
from fp8_compile.config.options import Options
from fp8_compile.model.graph_inputs import GraphInputs


def cache_key(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    names: GraphInputs,
    emulates_casts: bool,
) -> str:
    """A hash of everything that affects the generated code and is not in torch's own cache keys."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    callers = [names.caller(aot.module_ids(node)) for graph in graphs for node in graph.nodes]
    ranges = [
        aot.promised_range(size)
        for size in inputs
        if isinstance(size, torch.SymInt) and aot.size_symbols(size)
    ]
    facts = (
        source_hash(Path(__file__).parents[1]),
        options,
        emulates_casts,
        callers,
        names.weights,
        sorted(names.activations),
        sorted(names.computed),
        sorted(names.lasting),
        sorted(names.trained),
        names.is_stored,
        names.roles,
        in_autograd_function(),
        devices_of(inputs),
        # torch 2.11 hashes whether autocast is on, but not its dtype.
        [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")],
        None if options.force else (ranges, dynamo.is_split_by_ddp()),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()


@functools.cache
def source_hash(package: Path) -> str:
    """A hash of the package's code, which is the same for a checkout and for its wheel."""
    # In a checkout the last two folders are symlinks, which `rglob` does not follow. In a wheel
    # they are real, and the set keeps their files from counting twice.
    folders = package, package / "passes", package / "lowerings"
    files = {x for folder in folders for glob in ("*.py", "*.jinja") for x in folder.rglob(glob)}
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def devices_of(inputs: Sequence[Any]) -> list[devices.Device]:
    """The devices of the matrices among the inputs."""
    used = {x.device for x in inputs if isinstance(x, torch.Tensor) and x.dim() >= 2}
    return sorted({devices.facts(device) for device in used}, key=lambda device: device.name)
