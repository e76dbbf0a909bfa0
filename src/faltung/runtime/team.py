"""The threads behind a call: our own workers, or the OpenMP team of the host that it comes from.

PyTorch's idle workers spin, so between its operations a second pool would fight them for the cores.
Other work leaves them alone: libgomp starts a pool for each calling thread, and a fork breaks it.
"""

from __future__ import annotations

import ctypes
import threading

import numpy as np

from faltung.problem.options import MAX_THREADS
from faltung.runtime.records import SeatField, TeamField
from faltung.runtime.thread_limit import openmp_host, thread_limit
from faltung.system.cores import unbound
from faltung.system.fork import in_each_child, is_forked_child
from faltung.system.memory import AlignedBuffer
from faltung.system.threads import openmp_functions, start_thread


class Team:
    def __init__(self) -> None:
        self._start_afresh(forked=is_forked_child())

    def address_for(self, threads: int, serve: int) -> int:
        """A team's record, ready for this many threads. New workers start at `serve`."""
        if (host := openmp_host.get()) and (borrowed := self._borrowed_from(host)):
            return borrowed.address
        if threads > self._size and thread_limit.value > self._size:
            self._grow(min(threads, thread_limit.value), serve)
        return self._own.address

    def _start_afresh(self, forked: bool) -> None:
        self._lock = threading.Lock()
        self._own = _record(seats=MAX_THREADS)
        self._size = 1
        self._borrowed: dict[str, AlignedBuffer | None] = {}
        self._forked = forked  # libgomp hangs in a forked child

    def _borrowed_from(self, host: str) -> AlignedBuffer | None:
        if host not in self._borrowed:
            self._borrowed[host] = None if self._forked else _openmp_record(host)
        return self._borrowed[host]

    def _grow(self, threads: int, serve: int) -> None:
        record = self._own.address
        with self._lock, unbound():
            while self._size < threads:
                seat = record + 8 * (TeamField.SEATS + self._size * SeatField.END)
                mutex, condition = seat + 8 * SeatField.MUTEX, seat + 8 * SeatField.CONDITION
                start_thread(serve, record, mutex, condition)
                self._size += 1


def _record(seats: int) -> AlignedBuffer:
    record = AlignedBuffer(8 * (TeamField.SEATS + seats * SeatField.END))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(record))  # workers outlive the module
    record.array[:] = 0
    record.array.view(np.int64)[TeamField.LIMIT] = ctypes.addressof(thread_limit)
    return record


def _openmp_record(host: str) -> AlignedBuffer | None:
    if not (functions := openmp_functions(host)):
        return None
    record = _record(seats=0)
    words = record.array.view(np.int64)
    words[TeamField.OPENMP_PARALLEL], words[TeamField.OPENMP_THREAD_NUMBER] = functions
    return record


team = Team()
in_each_child(lambda: team._start_afresh(forked=True))
