"""Where requests become absurd. Each limit is checked before the work or memory that it bounds."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from faltung.system.cores import memory_quotas

MOST_PARTS = 1 << 15  # of a problem, each planned apart: 32 x 32 x 32 stride phases
MOST_TERMS = 1 << 28  # of one output. They are summed in one task, which Ctrl-C cannot end
MOST_NODES = 200_000  # of a graph
_ALWAYS_TRIED = 128 << 20  # bytes


def allocate(size: int, what: str) -> np.ndarray[Any, np.dtype[np.uint8]]:
    """Uninitialised bytes, all of which will be written."""
    check_memory(size, what)
    try:
        return np.empty(size, np.uint8)
    except MemoryError:
        raise MemoryError(f"{what} needs {_bytes(size)}, which the system refuses") from None


def check_memory(size: int, what: str) -> None:
    """The system may grant what it does not have, and kill the process that then writes to it."""
    if size > _ALWAYS_TRIED and size > (most := usable_memory()):
        raise MemoryError(f"{what} needs {_bytes(size)}, but there are only {_bytes(most)}")


def usable_memory() -> int:
    """The machine's memory or the container's share of it, and the swap space, in bytes."""
    memory, swap = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 0
    with suppress(OSError, IndexError, ValueError):
        swap = int(Path("/proc/meminfo").read_text().split("SwapTotal:")[1].split()[0]) << 10
    return min([memory, *memory_quotas()]) + swap


def _bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 5)
    return f"{count / 1024**power:.1f} {['B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB'][power]}"
