"""Calls that return at once, and report to a function when they are done."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

Callback = Callable[[list[Any], Any, str], object]  # of the results, the user's data and an error
_MOST_AT_ONCE = 4  # each has buffers of its own, and uses all threads that are free


def start(run: Callable[[], list[Any]], callback: Callback, user_data: Any) -> None:
    def work() -> None:
        try:
            results, failure = run(), ""
        except Exception as error:
            results, failure = [], str(error) or repr(error)
        try:
            callback(results, user_data, failure)
        except Exception:  # which nobody would ever fetch from the future
            sys.excepthook(*sys.exc_info())

    if not callable(callback):
        raise TypeError(f"callback must be a function, got {callback!r}")
    _executor(os.getpid()).submit(work)


@cache
def _executor(process: int) -> Any:
    """A forked child lacks its parent's threads."""
    from concurrent.futures import ThreadPoolExecutor  # Only those who use it pay for the import.

    return ThreadPoolExecutor(_MOST_AT_ONCE, "faltung.onnx")
