"""Native threads: starting our own, and finding the OpenMP of another library."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

if sys.platform == "win32":
    from faltung.system import windows


def start_thread(function: int, argument: int, mutex: int, condition: int) -> None:
    """All are addresses. The last two are made ready for the thread to sleep on.

    The system may refuse a thread. That is no error, since the others then take its tasks.
    """
    if sys.platform == "win32":  # where zeros are ready as they are
        arguments = None, 0, function, argument, 0, None
        if thread := windows.attempt("CreateThread", *arguments, result=windows.WORD):
            windows.call("CloseHandle", thread)
        return
    libc, pointer = ctypes.CDLL(None), ctypes.c_void_p
    libc.pthread_mutex_init(pointer(mutex), None)
    libc.pthread_cond_init(pointer(condition), None)
    libc.pthread_create(ctypes.byref(pointer()), None, pointer(function), pointer(argument))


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
    """The addresses of what starts a team, and of omp_get_thread_num, if the host has OpenMP.

    They are resolved through the host's own library: other packages bundle a second libgomp. LLVM's
    runtime, on macOS, has GNU's entry too. Intel's, PyTorch's on Windows, has Microsoft's.
    """
    if sys.platform == "win32":
        if not (path := Path(host).with_name("lib") / "libiomp5md.dll").exists():
            return ()
        library, entry = windows.library(str(path)), "_vcomp_fork"
    else:
        library, entry = ctypes.CDLL(host, mode=os.RTLD_NOLOAD), "GOMP_parallel"
    if not hasattr(library, entry):
        return ()
    functions = library[entry], library.omp_get_thread_num
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
