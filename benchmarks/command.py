"""What the benchmarks' command lines share."""

import argparse
import importlib.metadata
import importlib.util
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

HAS_TORCHAO = importlib.util.find_spec("torchao") is not None


def parse(
    parser: argparse.ArgumentParser, needs_gpu: bool = True, peer: str | None = "torchao"
) -> argparse.Namespace:
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    if needs_gpu and not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch sees none")
    if peer == "torchao" and not HAS_TORCHAO:
        print("torchao is left out: it is not installed. pip install '.[benchmarks]' brings it.")
    print(", ".join(f"{key} {value}" for key, value in _setup().items()))
    return args


def write_json(args: argparse.Namespace, results: Sequence[Any]) -> None:
    if args.json:
        content = {
            **_setup(),
            "results": [x if isinstance(x, dict) else asdict(x) for x in results],
        }
        args.json.write_text(json.dumps(content, indent=2))


def _setup() -> dict[str, str]:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    peers = {"torchao": importlib.metadata.version("torchao")} if HAS_TORCHAO else {}
    return {"gpu": gpu, "torch": torch.__version__, **peers}
