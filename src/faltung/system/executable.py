"""Memory that holds machine code, and the functions of the C library that such code calls."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from functools import cache

LOADS_ELF = sys.platform == "linux"  # whether `map_code` serves


def map_code(size: int, content_at: Callable[[int], bytearray]) -> int:
    """The address of pages that can run but not be written, and that stay for good.

    On Arm, Linux brings the instruction cache up to date as a fresh page becomes executable.
    """
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    memory.write(content_at(address))
    rights = mmap.PROT_READ | mmap.PROT_EXEC
    if _process().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), rights):
        number = ctypes.get_errno()
        raise OSError(number, f"cannot make memory executable: {os.strerror(number)}")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))  # workers outlive the interpreter
    return address


@cache
def c_function(name: str) -> int:
    """Its address in this process."""
    try:
        return ctypes.cast(_process()[name], ctypes.c_void_p).value or 0
    except AttributeError:
        raise OSError(f"the C library has no {name}") from None


@cache
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
