"""Chooses and opens the local folder of a recording."""

import os
import secrets
import shutil
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..faults import Notes, logger
from ..recording.journal import Journal
from ..trackers import Destinations


def chosen_folder(destinations: Destinations, dir: Any) -> Path | None:
    """The folder that the user named, as `run` or as `dir`."""
    if dir is not None and not (isinstance(dir, str | os.PathLike) and os.fspath(dir)):
        raise TypeError(f"dir must be the path of a folder, not {dir!r}")
    named = {Path(path).expanduser().resolve() for path in (*destinations.folders, dir) if path is not None}
    if len(named) > 1:
        raise ValueError(f"a recording has one folder, but run and dir name {len(named)}: keep one of them")
    for folder in named:
        existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if not existing.is_dir():
            raise ValueError(f"cannot record into {folder}: {existing} is a file, not a folder")
    return next(iter(named), None)


def default(destinations: Destinations) -> Path:
    if destinations.trackers:
        return destinations.trackers[0].home.resolve()
    folder = Path("torchspace", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}").resolve()
    logger.info("no tracker run is active, so the recording goes to %s", folder)
    return folder


def temporary_folder(owner: object) -> Path:
    """A folder that goes when `owner` does."""
    folder, pid = Path(tempfile.mkdtemp(prefix="torchspace-")), os.getpid()
    weakref.finalize(owner, lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == pid else None)
    return folder


def open_journal(folder: Path, name: str, notes: Notes) -> Journal:
    """A full or read-only disk is no reason not to train, nor to leave the trackers without data."""
    journal = Journal(folder, name)
    try:
        journal.open()
    except OSError as error:
        outcome = "steps wait in memory"
        with suppress(OSError):
            spare = Journal(Path(tempfile.mkdtemp(prefix="torchspace-")), name)
            spare.open()
            journal, outcome = spare, f"it goes to {spare.folder}"
        notes.add("recording", f"cannot be written to {folder} ({error.strerror}), so {outcome}", fault=True)
    return journal
