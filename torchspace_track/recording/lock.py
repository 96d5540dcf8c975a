"""Lets one process at a time write to a folder."""

import errno
import sys
from pathlib import Path
from typing import BinaryIO

from . import layout

if sys.platform == "win32":
    import msvcrt

    def _lock(file: BinaryIO) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
else:
    import fcntl

    def _lock(file: BinaryIO) -> None:
        # Unlike flock, this kind of lock does not pass to forked workers, which can outlive their parent.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


class InUseError(RuntimeError):
    """Another live watcher writes to this folder."""


def acquire(folder: Path) -> BinaryIO:
    """The lock holds until the returned file is closed or the process dies."""
    path = folder / layout.LOCK
    if path.is_symlink():
        path.unlink()
    file = path.open("ab")
    try:
        _lock(file)
    except OSError as error:
        # Any other error is a file system without locks, as some clusters have.
        if error.errno in (errno.EACCES, errno.EAGAIN):
            file.close()
            raise InUseError(
                f"another process is already writing a recording to {folder}: "
                "stop it, or choose another folder or another name="
            ) from None
    return file
