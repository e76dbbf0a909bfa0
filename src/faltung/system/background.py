"""Work for the next start, which is done on other threads once a result has been given."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context

_NAME = "faltung background"


def start(work: Callable[[], None]) -> None:
    """The process does not end before it. At a limit on threads, it is left undone."""
    with suppress(RuntimeError):
        threading.Thread(None, copy_context().run, _NAME, [work], daemon=False).start()


def wait() -> None:
    for thread in threading.enumerate():
        if thread.name == _NAME:
            thread.join()
