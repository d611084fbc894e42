"""What the benchmarks' command lines share."""

import argparse
import importlib.metadata
import importlib.util
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from fp8_compile.config import devices
from fp8_compile.config.recipes import RECIPES
from fp8_compile.config.selection import lacks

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


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def peer_runs(name: str, trial: Callable[[], object]) -> bool:
    """Whether a small `trial` of a peer works here. If not, it is left out by name."""
    try:
        trial()
    except Exception as error:  # Each library refuses a card in a way of its own.
        first_line = str(error).strip().partition("\n")[0]
        print(f"{name} is left out: {type(error).__name__}: {first_line}")
        return False
    return True


def recipe_runs(name: str, recipe: str, device: str = "cuda") -> bool:
    """Whether the card offers a recipe of ours. If not, `name` is left out."""
    if lack := lacks(devices.facts(torch.device(device)), RECIPES[recipe]):
        print(f"{name} is left out: {lack}")
    return not lack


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
    return {"gpu": gpu, "platform": devices.platform(), "torch": torch.__version__, **peers}
