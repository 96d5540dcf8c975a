"""Keeps our own errors out of the user's training, and on the record."""

import logging
import os
import re
import threading
from dataclasses import replace
from types import TracebackType

from .recording.findings import Note

logger = logging.getLogger("torchspace_track")

MAX_NOTES = 200
# Notes are published, and error messages like to quote paths and URLs with credentials.
_LOCATION = re.compile(r"\w+://\S+|(?:\b[A-Za-z]:|(?<![\w.]))[\\/][^\s'\"]+[\\/][^\s'\"]*")


def strict() -> bool:
    """Whether our errors raise. The tests set this, so that no guard hides a bug."""
    return os.environ.get("TORCHSPACE_STRICT") == "1"


class Notes:
    """Collects what is absent from a recording. Any thread may use it."""

    def __init__(self) -> None:
        self.step = 0  # the step in progress
        self._notes: dict[tuple[str, str], Note] = {}
        self._lock = threading.RLock()

    def add(self, subject: str, reason: str, *, fault: bool = False, loud: bool = False) -> None:
        """Note a gap, or extend it to this step. Faults and loud notes are logged, once."""
        key = (subject, "" if fault else reason)
        with self._lock:
            if key in self._notes:
                self._notes[key] = replace(self._notes[key], last_step=self.step)
                return
            if len(self._notes) >= MAX_NOTES and not (fault or loud):
                return
            public = _LOCATION.sub("<path>", reason)[:500]
            self._notes[key] = Note(subject, public, self.step, self.step, fault)
        if fault or loud:
            logger.warning("%s: %s", subject, reason)

    def guard(self, subject: str) -> "Guard":
        """A reusable `with` block in which an exception becomes one warning and a note."""
        return Guard(self, subject)

    def all(self) -> list[Note]:
        with self._lock:
            return list(self._notes.values())


class Guard:
    def __init__(self, notes: Notes, subject: str) -> None:
        self._notes, self._subject = notes, subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, _: TracebackType | None) -> bool:
        if not isinstance(error, Exception) or strict():
            return False
        self._notes.add(self._subject, f"{type(error).__name__}: {error} (training goes on)", fault=True)
        return True
