"""Keeping forks out of work that a child could not finish: importing the engine, compiling, and
calls into libraries that hold locks of their own.

The handlers are registered when the package is imported. One that the engine registered as it
loaded would be missed by a fork that is already waiting for it.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

no_fork = threading.RLock()

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_entrance = threading.RLock()
_inside: dict[int, threading.RLock] = {}  # by thread, which holds it


@contextmanager
def delaying_forks() -> Iterator[None]:
    """As `no_fork`, but for any number of threads at once. Do not enter it while holding that."""
    if (thread := threading.get_ident()) in _inside:
        yield
        return
    with (own := threading.RLock()):
        try:
            with _entrance:
                _inside[thread] = own
            yield
        finally:
            _inside.pop(thread, None)


def in_each_child(action: Callable[[], object]) -> None:
    if sys.platform != "win32":  # which has no fork
        os.register_at_fork(after_in_child=action)


def is_forked_child() -> bool:
    """On Linux, true also in a child that first imports faltung after the fork."""
    if sys.platform != "linux":
        return False
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def _wait_for_those_inside() -> None:
    _entrance.acquire()
    for lock in list(_inside.values()):
        with lock:
            pass


if sys.platform != "win32":
    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
    )
    os.register_at_fork(  # It runs first, since those inside may yet need `no_fork`.
        before=_wait_for_those_inside,
        after_in_parent=_entrance.release,
        after_in_child=_entrance.release,
    )
