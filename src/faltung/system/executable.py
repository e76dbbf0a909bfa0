"""Memory that holds machine code, and the functions of the C library that such code calls."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from functools import cache


def map_code(size: int, content_at: Callable[[int], bytearray]) -> int:
    """The address of pages that can run but not be written, and that stay for good.

    They never allow both at once, so Apple silicon needs no MAP_JIT.
    """
    address = _writable_pages(size)
    ctypes.memmove(address, bytes(content_at(address)), size)
    try:
        _make_executable(address, size)
    except OSError as error:
        message = f"this process may not run generated machine code: {error.strerror}"
        raise OSError(error.errno, message) from None
    return address


@cache
def c_function(name: str) -> int:
    """Its address in this process."""
    for library in _libraries():
        if hasattr(library, name):
            return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    raise OSError(f"the C library has no {name}")


if sys.platform == "win32":
    from faltung.system import windows

    _COMMIT_AND_RESERVE, _READ_AND_WRITE, _READ_AND_EXECUTE = 0x3000, 0x04, 0x20

    def _libraries() -> list[ctypes.CDLL]:
        """The last has the probe for large frames."""
        return list(map(windows.library, ["ucrtbase", "kernel32", "ntdll"]))

    def _writable_pages(size: int) -> int:
        arguments = None, size, _COMMIT_AND_RESERVE, _READ_AND_WRITE
        return windows.call("VirtualAlloc", *arguments, result=windows.WORD)

    def _make_executable(address: int, size: int) -> None:
        former = ctypes.byref(ctypes.c_uint32())
        windows.call("VirtualProtect", address, size, _READ_AND_EXECUTE, former)
        windows.call("FlushInstructionCache", windows.THIS_PROCESS, address, size)

else:

    @cache
    def _libraries() -> list[ctypes.CDLL]:
        return [ctypes.CDLL(None, use_errno=True)]

    def _writable_pages(size: int) -> int:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))  # workers outlive the interpreter
        return ctypes.addressof(ctypes.c_char.from_buffer(memory))

    def _make_executable(address: int, size: int) -> None:
        """Linux itself brings the instruction cache up to date for a fresh page."""
        (process,), pages = _libraries(), (ctypes.c_void_p(address), ctypes.c_size_t(size))
        if process.mprotect(*pages, mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
        if sys.platform == "darwin":
            process.sys_icache_invalidate(*pages)
