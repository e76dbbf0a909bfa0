"""Native threads: starting our own, and finding the OpenMP of another library."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable

_libc = ctypes.CDLL(None)


def start_thread(function: int, argument: int, mutex: int, condition: int) -> None:
    """All are addresses. The last two are made ready for the thread to sleep on.

    The system may refuse a thread. That is no error, since the others then take its tasks.
    """
    pointer = ctypes.c_void_p
    _libc.pthread_mutex_init(pointer(mutex), None)
    _libc.pthread_cond_init(pointer(condition), None)
    _libc.pthread_create(ctypes.byref(pointer()), None, pointer(function), pointer(argument))


def together(work: Callable[[], None], threads: int) -> None:
    """Call it on so many threads at once, this one among them."""
    others = []
    for _ in range(threads - 1):
        try:
            (other := threading.Thread(target=work)).start()
        except RuntimeError:  # the system refuses a thread
            break
        others.append(other)
    work()
    for other in others:
        other.join()


def openmp_functions(host: str) -> tuple[int, ...]:
    """The addresses of GOMP_parallel and omp_get_thread_num, if the host was built with OpenMP.

    They are resolved through the host's own library: other packages bundle a second libgomp.
    """
    library = ctypes.CDLL(host, mode=os.RTLD_NOLOAD)
    if not hasattr(library, "GOMP_parallel"):
        return ()
    functions = library.GOMP_parallel, library.omp_get_thread_num
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
