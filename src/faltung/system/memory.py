"""How much memory there is, and allocating it."""

from __future__ import annotations

import ctypes
import gc
import mmap
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from faltung.system.caches import CACHE_LINE
from faltung.system.cgroups import memory_quotas

if sys.platform == "win32":
    from faltung.system import windows

Memory = np.ndarray[Any, np.dtype[np.uint8]]

_ALWAYS_TRIED = 128 << 20  # bytes
_CLEAN_MAPPING = r"(?ms)^(\w+)-(\w+) r-.p .*^Anonymous: +0 kB$.*^Swap: +0 kB$"
_PRIVATE = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY  # to this process


class AlignedBuffer:
    """Bytes that start on a cache line."""

    def __init__(self, size: int, what: str = "a buffer", zeroed: bool = False) -> None:
        memory = allocate(size + CACHE_LINE, what, zeroed)
        skip = -memory.ctypes.data % CACHE_LINE
        self.array = memory[skip : skip + size]
        self.address: int = memory.ctypes.data + skip
        self.size = size


def allocate(size: int, what: str, zeroed: bool = False) -> Memory:
    """Bytes, all of which will be written."""
    check_memory(size, what)
    try:
        return np.zeros(size, np.uint8) if zeroed else np.empty(size, np.uint8)
    except MemoryError:
        raise MemoryError(f"{what} needs {_bytes(size)}, which the system refuses") from None


def check_memory(size: int, what: str) -> None:
    """The system may grant what it does not have, and kill the process that then writes to it."""
    if size > _ALWAYS_TRIED and size > (most := usable_memory()):
        raise MemoryError(f"{what} needs {_bytes(size)}, but there are only {_bytes(most)}")


def usable_memory() -> int:
    """The machine's memory or the container's share of it, and the swap space, in bytes."""
    if sys.platform == "win32":
        return windows.memory_bytes()
    memory, swap = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 0
    with suppress(OSError, IndexError, ValueError):
        swap = int(Path("/proc/meminfo").read_text().split("SwapTotal:")[1].split()[0]) << 10
    return min([memory, *memory_quotas()]) + swap


def mapped(size: int, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """Not from the heap, which may keep what is freed."""
    try:
        memory = mmap.mmap(-1, size + -size % mmap.PAGESIZE or mmap.PAGESIZE, access=_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot map {size} bytes: {error}") from error
    if sys.platform == "linux" and size >= 4 << 20:  # as NumPy asks for its own arrays
        with suppress(OSError, AttributeError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype)


@contextmanager
def collector_paused() -> Iterator[None]:
    """For short work that makes many objects, most of which live on. Collecting is then in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def release_pages_of(library: str) -> None:
    """Unmap its pages that nobody has written to. Any that is used again comes back by itself."""
    if sys.platform != "linux":
        return
    advise = ctypes.CDLL(None).madvise
    with suppress(OSError):
        maps = Path("/proc/self/smaps").read_text(errors="replace")
        for mapping in maps.split("VmFlags:"):
            if library in mapping and (found := re.search(_CLEAN_MAPPING, mapping)):
                start, end = (int(address, 16) for address in found.groups())
                advise(ctypes.c_size_t(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 5)
    return f"{count / 1024**power:.1f} {['B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB'][power]}"
