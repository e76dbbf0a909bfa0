"""The operating system's clock, waiting and OpenMP, as generated code calls them.

`system/threads.py` makes ready what they are given.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from faltung.jit.builder import Builder
from faltung.jit.pointers import Pointer

_SECOND = 1_000_000_000
_MONOTONIC_CLOCKS = {"linux": 1, "darwin": 6}
_FOR_EVER = 0xFFFFFFFF
_ON_WINDOWS = {
    "sched_yield": "SwitchToThread",
    "pthread_mutex_lock": "AcquireSRWLockExclusive",
    "pthread_mutex_unlock": "ReleaseSRWLockExclusive",
    "pthread_cond_signal": "WakeConditionVariable",
}


def now(builder: Builder) -> int:
    """In nanoseconds."""
    words = builder.stack(2)
    if builder.target.system != "windows":
        builder.call_c("clock_gettime", _MONOTONIC_CLOCKS[builder.target.system], words.address)
        return words[0] * _SECOND + words[1]
    builder.call_c("QueryPerformanceCounter", words.address)
    builder.call_c("QueryPerformanceFrequency", (words + 1).address)
    ticks, rate = words[0], words[1]
    return ticks // rate * _SECOND + ticks % rate * _SECOND // rate


def yield_core(builder: Builder) -> None:
    _call(builder, "sched_yield")


@contextmanager
def locked(builder: Builder, mutex: Pointer) -> Iterator[None]:
    _call(builder, "pthread_mutex_lock", mutex)
    yield
    _call(builder, "pthread_mutex_unlock", mutex)


def sleep(builder: Builder, condition: Pointer, mutex: Pointer) -> None:
    """Within `locked`, until `wake`. It may end early."""
    if builder.target.system == "windows":
        builder.call_c("SleepConditionVariableSRW", condition.address, mutex.address, _FOR_EVER, 0)
    else:
        _call(builder, "pthread_cond_wait", condition, mutex)


def wake(builder: Builder, condition: Pointer) -> None:
    _call(builder, "pthread_cond_signal", condition)


def in_parallel(builder: Builder, entry: int, member: int, argument: int) -> None:
    """Have each thread of the host's OpenMP team call `member(argument)`, and wait for them.

    A smaller team than the host's would make libgomp end threads, only to start them again.
    """
    if builder.target.system == "windows":
        builder.call_address(entry, 1, 1, member, argument)  # _vcomp_fork: do fork, one argument
    else:
        builder.call_address(entry, member, argument, 0, 0)  # GOMP_parallel, with the usual size


def _call(builder: Builder, name: str, *places: Pointer) -> None:
    name = _ON_WINDOWS[name] if builder.target.system == "windows" else name
    builder.call_c(name, *(place.address for place in places))
