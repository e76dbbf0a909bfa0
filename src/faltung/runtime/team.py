"""The threads behind a call: our own workers, or the OpenMP team of the host that it comes from.

PyTorch's idle workers spin, so between its operations a second pool would fight them for the cores.
Other work leaves them alone: libgomp starts a pool for each calling thread, and a fork breaks it.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Collection, Sequence

from faltung.problem.options import MAX_THREADS, process_threads
from faltung.runtime.records import MAX_GROUPS, CoresField, SeatField, TeamField
from faltung.runtime.thread_limit import openmp_host, thread_limit
from faltung.system.cores import topology, unbound
from faltung.system.executable import c_function
from faltung.system.fork import in_each_child, is_forked_child
from faltung.system.memory import AlignedBuffer
from faltung.system.threads import openmp_functions, start_thread


class Team:
    def __init__(self) -> None:
        self._start_afresh(forked=is_forked_child())

    def address_for(self, threads: int, serve: int) -> int:
        """A team's record, ready for this many threads. New workers start at `serve`."""
        own = self._own or self._open()
        if (host := openmp_host.get()) and (borrowed := self._borrowed_from(host)):
            return borrowed
        if threads > 1 and (threads > self._size or self._count > self._size):
            beside_others = min(threads + self._cores[CoresField.DEMAND], self._count)
            if (size := min(max(threads, beside_others), thread_limit.value)) > self._size:
                self._grow(size, serve)
        return own

    def _start_afresh(self, forked: bool) -> None:
        self._lock = threading.Lock()
        self._own, self._size = 0, 1
        self._borrowed: dict[str, int] = {}
        self._forked = forked  # libgomp hangs in a forked child

    def _open(self) -> int:
        """At the first call, since the environment may be set after the import."""
        count, groups = process_threads(), topology().groups
        with self._lock:
            if not self._own:
                self._count, self._cores = count, _cores_record(count, groups)
                self._own = self._record()
        return self._own

    def _borrowed_from(self, host: str) -> int:
        if host not in self._borrowed:
            functions = () if self._forked else openmp_functions(host)
            self._borrowed[host] = self._record(*functions) if functions else 0
        return self._borrowed[host]

    def _record(self, parallel: int = 0, thread_number: int = 0) -> int:
        record = _lasting_words(len(TeamField))
        record[TeamField.CORES] = ctypes.addressof(self._cores)
        record[TeamField.OPENMP_PARALLEL] = parallel
        record[TeamField.OPENMP_THREAD_NUMBER] = thread_number
        return ctypes.addressof(record)

    def _grow(self, threads: int, serve: int) -> None:
        cores = ctypes.addressof(self._cores)
        with self._lock, unbound():
            while self._size < threads:
                seat = cores + 8 * (CoresField.SEATS + (self._size - 1) * SeatField.END)
                mutex, condition = seat + 8 * SeatField.MUTEX, seat + 8 * SeatField.CONDITION
                start_thread(serve, cores, mutex, condition)
                self._cores[CoresField.WORKERS], self._size = self._size, self._size + 1


def _cores_record(count: int, groups: Sequence[Collection[int]]) -> ctypes.Array[ctypes.c_int64]:
    record = _lasting_words(CoresField.SEATS + MAX_THREADS * SeatField.END)
    record[CoresField.COUNT], record[CoresField.LIMIT] = count, ctypes.addressof(thread_limit)
    record[CoresField.GROUPS] = folded = min(max(len(groups), 1), MAX_GROUPS)
    if folded > 1:
        table = _lasting_words(max(map(max, groups)) + 1)
        for number, cpus in enumerate(groups):
            for cpu in cpus:
                table[cpu] = number * folded // len(groups)
        record[CoresField.CURRENT_CPU] = c_function("sched_getcpu")
        record[CoresField.GROUP_OF_CPU] = ctypes.addressof(table)
        record[CoresField.CPUS] = len(table)
    return record


def _lasting_words(count: int) -> ctypes.Array[ctypes.c_int64]:
    """Zeros, which start on a cache line."""
    buffer = AlignedBuffer(8 * count, zeroed=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(buffer))  # workers outlive the module
    return (ctypes.c_int64 * count).from_address(buffer.address)


team = Team()
in_each_child(lambda: team._start_afresh(forked=True))
