"""The file that keeps the report's entries for one compiled graph.

A report may be opened long after a compile. Torch's cache of whole compiles skips the passes that
make the entries, so they are saved beside it.
"""

import hashlib
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fp8_compile.compat import aot, inductor
from fp8_compile.report import GraphOp


def file_for(module: fx.GraphModule, inputs: Sequence[Any], facts: object) -> Path:
    """`facts` are what decides the entries besides the graph and its inputs."""
    graphs = [part.code for part in module.modules() if isinstance(part, fx.GraphModule)]
    values = [x.meta.get("example_value") for x in module.graph.find_nodes(op="placeholder")]
    layouts = [
        (type(x), x.dtype, x.device, x.shape, x.stride(), x.requires_grad)
        if isinstance(x, torch.Tensor) and x.layout is torch.strided
        else str(x)
        for x in values
    ]
    sizes = [aot.size_hint(x) for x in inputs if isinstance(x, torch.SymInt)]
    modes = torch.is_grad_enabled(), inductor.inductor_config.triton.cudagraphs, torch.__version__
    key = hashlib.sha256(repr((facts, graphs, layouts, sizes, modes)).encode()).hexdigest()
    return Path(inductor.cache_dir(), "fp8_compile", key)


def load(file: Path) -> list[GraphOp] | None:
    return pickle.loads(file.read_bytes()) if file.exists() else None


def save(file: Path, entries: list[GraphOp]) -> None:
    inductor.write_atomic(str(file), pickle.dumps(entries), make_dirs=True)
