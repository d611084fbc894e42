"""Replacing the checkpoint in a folder, so that a failure leaves the earlier one whole."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from fp8_compile.checkpoints.files import INDEX, MODELOPT_CONFIG, SINGLE, Folder

_NUMBERED = re.compile(
    r"model-\d{5}-of-\d{5}(-\d+)?\.safetensors|fp8_compile-\d{5}(-\d+)?\.extras", re.ASCII
)


@contextmanager
def stage(folder: Path) -> Iterator[Path]:
    """A temporary folder inside `folder`, from which a rename is atomic."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give save_checkpoint a folder.")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
            yield Path(staging)
    except BaseException:
        with suppress(OSError):
            for path in made:
                path.rmdir()
        raise


def free_name(folder: Path, stem: str, suffix: str) -> str:
    """A name that the earlier checkpoint does not use, so that no reader can mix the two."""
    name, count = stem + suffix, 1
    while os.path.lexists(folder / name):
        count += 1
        name = f"{stem}-{count}{suffix}"
    return name


def commit(folder: Path, files: Mapping[str, Path]) -> None:
    """Move `files` to their names in `folder`, in order, and remove the earlier checkpoint."""
    stale = [name for name in _checkpoint_files(folder) if name not in files]
    for path in files.values():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    # These would be read in place of the new files, so the save fails if they cannot go.
    rivals = [name for name in stale if name in (SINGLE, MODELOPT_CONFIG)]
    backups = Path(tempfile.mkdtemp(prefix=".earlier-", dir=folder))
    touched: list[tuple[str, bool]] = []
    try:
        for name in (*files, *rivals):
            target = folder / name
            if target.is_dir():
                raise IsADirectoryError(f"{target} is a folder. Move it, or save elsewhere.")
            touched.append((name, os.path.lexists(target)))
            if os.path.lexists(target):
                _back_up(target, backups / name)
            if name in files:
                os.replace(files[name], target)
            else:
                target.unlink(missing_ok=True)
    except BaseException:
        _roll_back(folder, backups, touched)
        raise
    shutil.rmtree(backups, ignore_errors=True)
    for name in stale:
        with suppress(OSError):
            (folder / name).unlink()


def _back_up(path: Path, backup: Path) -> None:
    try:
        os.link(path, backup, follow_symlinks=False)
    except (OSError, NotImplementedError):  # Not every file system has hard links.
        os.replace(path, backup)


def _roll_back(folder: Path, backups: Path, touched: Sequence[tuple[str, bool]]) -> None:
    for name, existed in reversed(touched):
        target, backup = folder / name, backups / name
        try:
            if not existed:
                target.unlink(missing_ok=True)
            elif os.path.lexists(backup) and not _is_one_file(target, backup):
                os.replace(backup, target)
        except OSError as error:
            raise OSError(
                f"The save failed, and {target} could not be put back. Move the files in "
                f"{backups} to {folder} to restore the earlier checkpoint."
            ) from error
    shutil.rmtree(backups, ignore_errors=True)


def _is_one_file(path: Path, backup: Path) -> bool:
    return os.path.lexists(path) and os.path.samestat(path.lstat(), backup.lstat())


def _checkpoint_files(folder: Path) -> list[str]:
    """The files in a folder that belong to its checkpoint, the config apart."""
    try:
        shards = {x for x in Folder(folder).weight_map().values() if x.endswith(".safetensors")}
    except (ValueError, OSError):
        shards = set()
    names = {SINGLE, INDEX, MODELOPT_CONFIG, *shards}
    return [name for name in os.listdir(folder) if name in names or _NUMBERED.fullmatch(name)]
