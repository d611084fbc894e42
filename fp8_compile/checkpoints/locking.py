"""A lock on a folder, so that saves from several processes or threads take turns."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK = ".saving.lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait for the folder's lock. The system frees it when its holder is killed.

    The filelock package is not used because it leaves its file among the checkpoint's.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    path = folder / LOCK
    while True:
        with path.open("ab") as file:
            # Some network file systems have no locks.
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            # The holder that we waited for has deleted the file, so a new one must be locked.
            if not _is_at(path, file.fileno()):
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
                # A process that was forked meanwhile shares the file, so closing is not enough.
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_UN)
            return


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
