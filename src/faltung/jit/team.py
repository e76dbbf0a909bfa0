"""The threads behind a call: PyTorch's OpenMP team where it is loaded, otherwise our own.

PyTorch's idle workers spin, so a second pool beside them would fight them for the cores.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from pathlib import Path

from faltung.jit import runner
from faltung.jit.compiler import compile_function
from faltung.jit.memory import AlignedBuffer
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.records import TeamField
from faltung.jit.target import host_target
from faltung.problem.thread_limit import thread_limit

ANY_RECORD = Pointer(None, None, WORDS)  # type: ignore[arg-type]  # an example, for its type only
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_libc = ctypes.CDLL(None)


class Team:
    def __init__(self) -> None:
        self._start_afresh(forked=_is_forked_child())

    def address_for(self, threads: int) -> int:
        """The team's record, ready for a program that wants this many threads."""
        too_few = threads > self._size and thread_limit.value > self._size
        if too_few or (self._awaits_torch and "torch" in sys.modules):
            self._grow(min(threads, thread_limit.value))
        return self._record.address

    @property
    def on_openmp(self) -> bool:
        return bool(self._words[TeamField.OPENMP_PARALLEL])

    def _start_afresh(self, forked: bool) -> None:
        self._lock = threading.Lock()
        self._record = AlignedBuffer(8 * TeamField.END)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._record))  # workers outlive the module
        self._words = self._record.array.view(WORDS)
        self._words[:] = 0
        self._words[TeamField.LIMIT] = ctypes.addressof(thread_limit)
        _libc.pthread_mutex_init(self._field(TeamField.MUTEX), None)
        _libc.pthread_cond_init(self._field(TeamField.CONDITION), None)
        self._size = 1
        self._awaits_torch = not forked  # libgomp hangs in a forked child

    def _grow(self, threads: int) -> None:
        serve = compile_function(runner.serve, host_target(), ANY_RECORD)
        with self._lock:
            if self._awaits_torch and "torch" in sys.modules:
                self._join_openmp()
            while self._size < threads and not self.on_openmp:
                # If the system refuses a thread, the others take its tasks.
                handle = ctypes.c_void_p()
                _libc.pthread_create(
                    ctypes.byref(handle), None, ctypes.c_void_p(serve), self._field(0)
                )
                self._size += 1
            self._size = max(self._size, threads)

    def _join_openmp(self) -> None:
        """Resolve libgomp through PyTorch's own library: other packages bundle a second one."""
        path = getattr(sys.modules.get("torch._C"), "__file__", None)
        self._awaits_torch = False
        if path is None:
            return
        try:
            library = ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
            functions = {
                TeamField.OPENMP_THREAD_NUMBER: library.omp_get_thread_num,
                TeamField.OPENMP_THREADS: library.omp_get_max_threads,
                TeamField.OPENMP_PARALLEL: library.GOMP_parallel,  # last: it is the switch
            }
        except (OSError, AttributeError):
            return
        for field, function in functions.items():
            self._words[field] = ctypes.cast(function, ctypes.c_void_p).value or 0

    def _field(self, field: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(self._record.address + 8 * field)


def _is_forked_child() -> bool:
    """True also in a child that first imports faltung after the fork."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


team = Team()
os.register_at_fork(after_in_child=lambda: team._start_afresh(forked=True))
