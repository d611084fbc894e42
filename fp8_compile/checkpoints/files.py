"""Reading a checkpoint's folder: JSON and safetensors only, and nothing from outside it."""

import json
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fp8_compile.stored.base import FLOATS

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
# The names of the files with weights start with one of these.
STEM = "model"
DIFFUSERS_STEM = "diffusion_pytorch_model"
# While a save moves files, the config is a notice that starts with this.
NOTICE_START = "A save by fp8_compile was stopped, or is still running."
# The same as safetensors' limit on a header.
MAX_JSON_BYTES = 100_000_000

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def single_name(stem: str) -> str:
    return f"{stem}.safetensors"


def index_name(stem: str) -> str:
    return f"{stem}.safetensors.index.json"


@dataclass(frozen=True)
class Entry:
    """A tensor in an open file. Only its header has been read."""

    path: Path
    name: str
    shape: tuple[int, ...]
    # A type that `_DTYPES` does not list is kept as the string in the file.
    dtype: torch.dtype | str
    # Gives its values on the CPU, in memory of their own.
    read: Callable[[], Tensor]

    def load(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Its values for a model. As for a quantized weight, only float ones get `dtype`."""
        return self.read().to(device, dtype if self.dtype in FLOATS else None)

    def __str__(self) -> str:
        return f"{self.name!r} in {self.path}"


@dataclass(frozen=True)
class File:
    path: Path
    entries: dict[str, Entry]
    metadata: dict[str, str]


class Folder(ExitStack):
    """A checkpoint's folder. Files stay open until it exits, so what is read was checked.

    For a snapshot of the hub, `fetch` downloads a file by its name if the repository has it.
    """

    def __init__(self, path: Path, fetch: Callable[[str], None] | None = None) -> None:
        super().__init__()
        if not path.is_dir():
            kind = NotADirectoryError if path.exists() else FileNotFoundError
            raise kind(
                f"{path} is not a folder. Give the local folder that holds {CONFIG} and the "
                "safetensors files. fp8_compile.from_pretrained takes a name on the hub."
            )
        self.path, self._fetch = path, fetch

    def has(self, name: str) -> bool:
        if self._fetch and not (self.path / name).exists():
            self._fetch(name)
        return (self.path / name).exists() or (self.path / name).is_symlink()

    def has_notice(self) -> bool:
        """Whether a save has begun to move its files in, and has not finished."""
        if not (self.path / CONFIG).is_file():
            return False
        with (self.path / CONFIG).open("rb") as file:
            return file.read(len(NOTICE_START)) == NOTICE_START.encode()

    def refuse_notice(self) -> None:
        if self.has_notice():
            raise ValueError(
                f"A save to {self.path} was stopped, or is still running, so its files may be of "
                f"two checkpoints. Save again, or follow the notice in {self.path / CONFIG}."
            )

    @contextmanager
    def one_save(self) -> Iterator[None]:
        """Raise unless the files that are opened in this block all come from one whole save."""
        # Every save replaces the config before it moves any other file.
        before = self._config_identity()
        self.refuse_notice()
        yield
        if self._config_identity() != before:
            raise ValueError(f"A save changed {self.path} while it was being read. Load again.")

    def _config_identity(self) -> tuple[int, int] | None:
        status = (self.path / CONFIG).lstat() if self.has(CONFIG) else None
        return status and (status.st_ino, status.st_mtime_ns)

    def json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one where there is no such file."""
        if not self.has(name):
            return {}
        path = self.locate(name)
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"{path} is over the limit of {MAX_JSON_BYTES} bytes for JSON.")
        return parse_object(path.read_bytes(), str(path))

    def open(self, name: str, holding: str | None = None) -> File:
        """A safetensors file. `holding` is a tensor that it should have, for errors to name."""
        path = self.locate(name, holding)
        try:
            # A mapped file would stay in the process's memory beside the model.
            handle: Any = self.enter_context(safe_open(path, framework="pt", backend="pread"))
        except SafetensorError as error:
            raise ValueError(
                f"{path}{_should_hold(_first_cut_off(path) or holding)} is truncated or is not a "
                f"safetensors file ({error}). Download or save it again."
            ) from None
        entries = {}
        for key in handle.offset_keys():
            header = handle.get_slice(key)
            dtype = _DTYPES.get(header.get_dtype(), header.get_dtype())
            read = partial(handle.get_tensor, key)
            entries[key] = Entry(path, key, tuple(header.get_shape()), dtype, read)
        return File(path, entries, handle.metadata() or {})

    def weight_map(self, stem: str) -> dict[str, str]:
        """The shard of each tensor, as the index gives it."""
        shards = self.json(index_name(stem)).get("weight_map")
        if not (isinstance(shards, dict) and all(isinstance(x, str) for x in shards.values())):
            raise ValueError(
                f"{self.path / index_name(stem)} needs a 'weight_map' from tensor names to file "
                "names. Download or save it again."
            )
        return shards

    def stem(self) -> str:
        """How the names of the files with the model's tensors start."""
        for stem in (STEM, DIFFUSERS_STEM):
            if self.has(single_name(stem)) or self.has(index_name(stem)):
                return stem
        advice = "Pickles such as pytorch_model.bin are never read: convert them to safetensors."
        if others := sorted(path.name for path in self.path.glob("*.safetensors")):
            advice = f"If {others[0]} holds the whole model, give it that name."
        raise FileNotFoundError(
            f"{self.path} has neither {single_name(STEM)} nor {index_name(STEM)}, nor diffusers' "
            f"{single_name(DIFFUSERS_STEM)} or its index. {advice}"
        )

    def shards(self) -> list[File]:
        """Open the files with the model's tensors. As in transformers, one file beats an index."""
        stem = self.stem()
        if self.has(single_name(stem)):
            return [self.open(single_name(stem))]
        files: dict[str, File] = {}
        for key, name in self.weight_map(stem).items():
            if name not in files:
                files[name] = self.open(name, key)
            if key not in files[name].entries:
                raise ValueError(
                    f"{files[name].path} lacks {key!r}, which {index_name(stem)} places there. "
                    "The files are not of one checkpoint: download or save it again."
                )
        return list(files.values())

    def locate(self, name: str, holding: str | None = None) -> Path:
        """The path of a file, which must be in the folder."""
        path, given = self.path / name, PurePosixPath(name)
        what = f"{name!r}{_should_hold(holding)}"
        if given.is_absolute() or ".." in given.parts or any(x in name for x in "\\:\0"):
            raise ValueError(
                f"The checkpoint in {self.path} names {what}, a path that may lead outside the "
                "folder. Put the file in the folder and name it plainly."
            )
        if not (self.has(name) and path.is_file()):
            raise FileNotFoundError(
                f"{path}{_should_hold(holding)} is missing or is not a file. Download or save the "
                "checkpoint again."
            )
        if not any(path.resolve().is_relative_to(root) for root in self._allowed_roots()):
            raise ValueError(
                f"{path}{_should_hold(holding)} is a link to {path.resolve()}, outside the folder. "
                "Copy the file into the folder, or make a hard link."
            )
        return path

    def _allowed_roots(self) -> list[Path]:
        """The folders that a link may lead to: this one, and a Hugging Face snapshot's blobs."""
        folder = self.path.resolve()
        repositories = [
            parent.parent
            for parent in folder.parents
            if parent.name == "snapshots" and parent.parent.name.startswith("models--")
        ]
        return [folder, *(x / "blobs" for repo in repositories for x in (repo, repo.parent))]


def folder_path(given: str | os.PathLike[str]) -> Path:
    """The folder that a user means, where a leading `~` is the home folder."""
    if not os.fspath(given):
        raise ValueError("The folder's name is empty. Give a path, or '.' for the current folder.")
    return Path(os.path.expanduser(given))


def cpu_copy(tensor: Tensor) -> Tensor:
    """A tensor as safetensors can write it: contiguous, on the CPU, and sharing no memory."""
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def parse_object(text: str | bytes, where: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not valid JSON ({error}). Mend or replace it.") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{where} must hold a JSON object. Mend or replace it.")
    return parsed


def first_few(names: Collection[str]) -> str:
    return f"{list(names)[:4]}" + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _should_hold(key: str | None) -> str:
    return "" if key is None else f", which should hold {key!r},"


def _first_cut_off(path: Path) -> str | None:
    """The first tensor that ends past the end of a file. safetensors' own error does not say."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = parse_object(file.read(min(length, MAX_JSON_BYTES)), str(path))
        header.pop("__metadata__", None)
        present = path.stat().st_size - 8 - length
        ends = ((value["data_offsets"][1], key) for key, value in header.items())
        return min((end, key) for end, key in ends if end > present)[1]
    except (ValueError, LookupError, TypeError):
        return None
