"""Aligned buffers, and a bounded pool of them: fresh memory costs a page fault every 4 KiB."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import numpy as np

from faltung.jit.integers import ceil_div, round_up
from faltung.jit.target import CACHE_LINE
from faltung.problem.limits import allocate

_POOL_BUFFERS = 16
_POOL_BYTES = 256 << 20


def lay_out(*sizes: int) -> tuple[tuple[int, ...], int]:
    """Place regions one after another, each on a line of its own: their offsets, and the total."""
    *offsets, total = accumulate((round_up(size, CACHE_LINE) for size in sizes), initial=0)
    return tuple(offsets), total


def odd_lines(count: int, dtype: np.dtype[Any]) -> int:
    """Pad a stride to an odd number of lines, so that its multiples visit every cache set."""
    line = CACHE_LINE // dtype.itemsize
    return (ceil_div(count, line) | 1) * line


class AlignedBuffer:
    def __init__(self, size: int) -> None:
        memory = allocate(size + CACHE_LINE, "the memory for intermediate results")
        skip = -memory.ctypes.data % CACHE_LINE
        self.array = memory[skip : skip + size]
        self.address: int = memory.ctypes.data + skip
        self.size = size


class BufferPool:
    """Shared by all threads, so it does not grow with them. List operations are atomic."""

    def __init__(self) -> None:
        self._idle: list[AlignedBuffer] = []

    def take(self, size: int) -> AlignedBuffer:
        try:
            buffer = self._idle.pop()
        except IndexError:
            return AlignedBuffer(size)
        return buffer if buffer.size >= size else AlignedBuffer(size)

    def give_back(self, buffer: AlignedBuffer) -> None:
        held = sum(other.size for other in self._idle) if self._idle else 0
        if len(self._idle) < _POOL_BUFFERS and held + buffer.size <= _POOL_BYTES:
            self._idle.append(buffer)

    def clear(self) -> None:
        self._idle.clear()


scratch_pool = BufferPool()
