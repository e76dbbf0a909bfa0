"""A limit on the time of work that holds the GIL but looks for signals, as a regex search does."""

from __future__ import annotations

import ctypes
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def time_limit(seconds: float, give_up: Callable[[], None]) -> Iterator[None]:
    """On the main thread. `give_up` is called there once the time has passed, and should raise."""
    previous = signal.signal(_SIGNAL, lambda *_: give_up())
    try:
        with _timer(seconds):
            yield
    finally:
        signal.signal(_SIGNAL, previous)


if sys.platform == "win32":
    from faltung.system import windows

    _SIGNAL, _AFTER_THE_CALLBACK = signal.SIGBREAK, -1

    @contextmanager
    def _timer(seconds: float) -> Iterator[None]:
        """A thread of the system's simulates the signal, which needs no GIL."""
        timer, callback = windows.WORD(), (ctypes.pythonapi.PyErr_SetInterruptEx, _SIGNAL)
        when = round(1000 * seconds), 0, 0  # once, and without flags
        windows.call("CreateTimerQueueTimer", ctypes.byref(timer), None, *callback, *when)
        try:
            yield
        finally:
            windows.call("DeleteTimerQueueTimer", None, timer, _AFTER_THE_CALLBACK)

else:
    _SIGNAL = signal.SIGVTALRM

    @contextmanager
    def _timer(seconds: float) -> Iterator[None]:
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
