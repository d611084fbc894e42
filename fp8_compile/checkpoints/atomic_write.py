"""Replacing the checkpoint in a folder, so that no reader ever sees a mix of old and new files.

The new files are first written whole in a `.saving-*` folder inside it. Several files cannot be
renamed at once, so `commit` then works in this order:

1. A notice that is not JSON takes the place of `config.json`. Every reader now refuses the folder.
2. The earlier files move to an `.earlier-*` folder, and the new ones move in.
3. The new `config.json` takes the place of the notice.

After an error the moves are undone. After a kill, the notice says how to finish them, and the next
save does so.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from fp8_compile.checkpoints.files import (
    CONFIG,
    DIFFUSERS_STEM,
    MODELOPT_CONFIG,
    NOTICE_START,
    STEM,
    Folder,
    index_name,
    single_name,
)
from fp8_compile.checkpoints.locking import LOCK, locked

_NUMBERED = r"{}-\d{{5}}-of-\d{{5}}(-\d+)?\.safetensors|fp8_compile-\d{{5}}(-\d+)?\.extras"
_SINGLES = [single_name(stem) for stem in (STEM, DIFFUSERS_STEM)]
_INDEXES = [index_name(stem) for stem in (STEM, DIFFUSERS_STEM)]
# The names that `tempfile` gives the two folders.
_TEMPORARY = re.compile(r"\.(saving|earlier)-[a-z0-9_]{8}")
_NOTICE = (
    NOTICE_START + " The new checkpoint is complete, but not yet in place. Save to this folder "
    'again, or finish by hand: delete the files under "delete" below, where they exist, and then '
    'move all the files in the folder under "from" to this one, replacing those here.\n'
)


@contextmanager
def stage(folder: Path) -> Iterator[Path]:
    """Lock `folder`, and yield an empty folder inside it, from which a rename is atomic."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. A checkpoint needs a folder.")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with locked(folder):
            _finish_killed_save(folder)
            _clean_up(folder)
            try:
                yield Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
            finally:
                _clean_up(folder)
    except BaseException:
        with suppress(OSError):
            for path in made:
                path.rmdir()
        raise


def free_name(folder: Path, stem: str, suffix: str) -> str:
    """A file name that the earlier checkpoint does not use, since its index may be open."""
    name, count = stem + suffix, 1
    while os.path.lexists(folder / name):
        count += 1
        name = f"{stem}-{count}{suffix}"
    return name


def is_unused(folder: Path) -> bool:
    """Whether a folder is missing, or holds nothing but what killed saves have left."""
    if not folder.exists() or Folder(folder).has_notice():
        return True
    return all(_TEMPORARY.fullmatch(name) or name == LOCK for name in os.listdir(folder))


def commit(folder: Path, staged: Path, stem: str) -> None:
    """Put the files of `staged` in the place of the earlier checkpoint."""
    names = os.listdir(staged)
    stale = sorted({*_checkpoint_files(folder, STEM), *_checkpoint_files(folder, stem)} - {*names})
    for name in names:
        if (folder / name).is_dir() and not (staged / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder. Move it, or save elsewhere.")
    for path in filter(Path.is_file, staged.rglob("*")):
        # safetensors makes files that only their owner can read, whatever the umask.
        with suppress(OSError):
            shutil.copymode(staged / CONFIG, path)
        _flush(path)
    notice = (_NOTICE + json.dumps({"delete": stale, "from": staged.name}) + "\n").encode()
    earlier, config = Path(tempfile.mkdtemp(prefix=".earlier-", dir=folder)), folder / CONFIG
    if os.path.lexists(config):
        shutil.copy2(config, earlier / CONFIG, follow_symlinks=False)
        if not config.is_symlink():
            _flush(earlier / CONFIG)
    moves = _moves(folder, staged, stale, earlier)
    try:
        _put_config(folder, notice, earlier)
        for source, target in moves:
            os.replace(source, target)
        _put_config(folder, (staged / CONFIG).read_bytes(), earlier)
    except BaseException:
        try:
            _undo(folder, moves, notice, earlier)
        except OSError as error:
            raise OSError(
                f"The save failed, and the earlier checkpoint could not be put back ({error}). "
                f"Save again, or follow the notice in {config}."
            ) from error
        raise


def _moves(
    folder: Path, staged: Path, stale: Sequence[str], earlier: Path
) -> list[tuple[Path, Path]]:
    """The source and target of each rename, for all files but the config.

    A reader that was given a config starts at the single file or else at the index. So those two
    leave first and arrive last.
    """
    new = sorted(set(os.listdir(staged)) - {CONFIG}, key=lambda name: name in _SINGLES + _INDEXES)
    old = [name for name in os.listdir(folder) if name != CONFIG and name in (*stale, *new)]
    old.sort(key=lambda name: (name not in _INDEXES, name not in _SINGLES))
    return [(folder / x, earlier / x) for x in old] + [(staged / x, folder / x) for x in new]


def _undo(folder: Path, moves: Sequence[tuple[Path, Path]], notice: bytes, earlier: Path) -> None:
    def was_moved(source: Path, target: Path) -> bool:
        return os.path.lexists(target) and not os.path.lexists(source)

    if not Folder(folder).has_notice():
        if not was_moved(*moves[-1]):
            return
        # The interrupt came just after the new config was put in place.
        _put_config(folder, notice, earlier)
    for source, target in reversed(moves):
        if was_moved(source, target):
            os.replace(target, source)
    if os.path.lexists(earlier / CONFIG):
        os.replace(earlier / CONFIG, folder / CONFIG)
    else:
        (folder / CONFIG).unlink()


def _put_config(folder: Path, contents: bytes, scratch: Path) -> None:
    """Replace the config in one step, which a power cut cannot reorder with the other renames."""
    path = scratch / ".next-config"
    path.write_bytes(contents)
    _flush(path)
    _flush_names(folder)
    os.replace(path, folder / CONFIG)
    _flush_names(folder)


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _flush_names(folder: Path) -> None:
    # Not every system can flush a folder.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _finish_killed_save(folder: Path) -> None:
    """Do what the folder's notice says, if it has one and the new files are still there."""
    if not Folder(folder).has_notice():
        return
    try:
        plan = json.loads((folder / CONFIG).read_bytes().splitlines()[-1])
        staged, stale = folder / plan["from"], list(plan["delete"])
    except (ValueError, LookupError, TypeError):
        return
    if staged in _temporary_folders(folder) and (staged / CONFIG).is_file():
        earlier = Path(tempfile.mkdtemp(prefix=".earlier-", dir=folder))
        for source, target in _moves(folder, staged, stale, earlier):
            os.replace(source, target)
        _put_config(folder, (staged / CONFIG).read_bytes(), earlier)


def _clean_up(folder: Path) -> None:
    """Remove what this save and killed ones have left, unless a notice still refers to it."""
    if not Folder(folder).has_notice():
        for path in _temporary_folders(folder):
            shutil.rmtree(path, ignore_errors=True)


def _temporary_folders(folder: Path) -> list[Path]:
    found = (path for path in folder.iterdir() if _TEMPORARY.fullmatch(path.name))
    return [path for path in found if path.is_dir() and not path.is_symlink()]


def _checkpoint_files(folder: Path, stem: str) -> list[str]:
    """The files in a folder that belong to its checkpoint, except `config.json`."""
    try:
        shards = {x for x in Folder(folder).weight_map(stem).values() if x.endswith(".safetensors")}
    except (ValueError, OSError):
        shards = set()
    names = {single_name(stem), index_name(stem), MODELOPT_CONFIG, *shards}
    numbered = re.compile(_NUMBERED.format(stem), re.ASCII)
    found = (name for name in os.listdir(folder) if name in names or numbered.fullmatch(name))
    return sorted(name for name in found if not (folder / name).is_dir())
