"""Calls a function when the process ends, without touching signal handlers."""

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit hook must be registered before ours, to run after it)
import threading
from collections.abc import Callable
from contextlib import suppress

_early: set[Callable[[], None]] = set()


def at_exit(callback: Callable[[], None]) -> None:
    """`callback` may be called twice."""
    # Last in, first out: registering again puts it ahead of the trackers' own handlers.
    atexit.unregister(callback)
    atexit.register(callback)

    def unless_threads_go_on() -> None:
        if all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate()):
            callback()

    # By the time of `atexit`, thread pools refuse work, and uploads to cloud storage need them. A forked
    # multiprocessing.Process never gets there at all. This private hook comes earlier, and runs in both.
    if callback not in _early:
        _early.add(callback)
        with suppress(AttributeError, RuntimeError):
            threading._register_atexit(unless_threads_go_on)  # type: ignore[attr-defined]
