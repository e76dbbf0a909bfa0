"""The threads behind a call: our own workers, or the OpenMP team of the host that it comes from.

PyTorch's idle workers spin, so between its operations a second pool would fight them for the cores.
Other work leaves them alone: libgomp starts a pool for each calling thread, and a fork breaks it.
"""

from __future__ import annotations

import ctypes
import os
import threading
from pathlib import Path

from faltung.jit import runner
from faltung.jit.compiler import compile_function
from faltung.jit.memory import AlignedBuffer
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.records import SeatField, TeamField
from faltung.jit.target import host_target
from faltung.problem.options import MAX_THREADS
from faltung.problem.thread_limit import openmp_host, thread_limit
from faltung.system.cores import unbound

ANY_RECORD = Pointer(None, None, WORDS)  # type: ignore[arg-type]  # an example, for its type only
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_libc = ctypes.CDLL(None)


class Team:
    def __init__(self) -> None:
        self._start_afresh(forked=_is_forked_child())

    def address_for(self, threads: int) -> int:
        """A team's record, ready for a program that wants this many threads."""
        if (host := openmp_host.get()) and (borrowed := self._borrowed_from(host)):
            return borrowed.address
        if threads > self._size and thread_limit.value > self._size:
            self._grow(min(threads, thread_limit.value))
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

    def _grow(self, threads: int) -> None:
        serve = ctypes.c_void_p(compile_function(runner.serve, host_target(), ANY_RECORD))
        with self._lock, unbound():
            while self._size < threads:
                seat = TeamField.SEATS + self._size * SeatField.END
                _libc.pthread_mutex_init(self._field(seat + SeatField.MUTEX), None)
                _libc.pthread_cond_init(self._field(seat + SeatField.CONDITION), None)
                # If the system refuses a thread, the others take its tasks.
                _libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, serve, self._field(0))
                self._size += 1

    def _field(self, field: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(self._own.address + 8 * field)


def _record(seats: int) -> AlignedBuffer:
    record = AlignedBuffer(8 * (TeamField.SEATS + seats * SeatField.END))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(record))  # workers outlive the module
    record.array[:] = 0
    record.array.view(WORDS)[TeamField.LIMIT] = ctypes.addressof(thread_limit)
    return record


def _openmp_record(host: str) -> AlignedBuffer | None:
    """Resolve libgomp through the host's own library: other packages bundle a second one."""
    library = ctypes.CDLL(host, mode=os.RTLD_NOLOAD)
    if not hasattr(library, "GOMP_parallel"):  # a build without OpenMP
        return None
    record = _record(seats=0)
    for field, function in (
        (TeamField.OPENMP_PARALLEL, library.GOMP_parallel),
        (TeamField.OPENMP_THREAD_NUMBER, library.omp_get_thread_num),
    ):
        record.array.view(WORDS)[field] = ctypes.cast(function, ctypes.c_void_p).value or 0
    return record


def _is_forked_child() -> bool:
    """True also in a child that first imports faltung after the fork."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


team = Team()
os.register_at_fork(after_in_child=lambda: team._start_afresh(forked=True))
