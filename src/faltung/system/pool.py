"""Recycling buffers, for scratch and for results.

The system's allocator hands large ones back to the kernel, and the page faults of a fresh one can
take longer than the convolution that fills it.
"""

from __future__ import annotations

import weakref
from contextlib import suppress

import numpy as np

from faltung.system.memory import AlignedBuffer, Memory, allocate

_SMALLEST_RECYCLED_RESULT = 1 << 20


class BufferPool:
    """It keeps the latest buffers. A `snug` one lends none that is over an eighth too large.

    Finalisers run on any thread at any time, so it relies on atomic list operations alone.
    """

    def __init__(self, what: str, most_bytes: int, most_buffers: int, snug: bool = False) -> None:
        self.most_bytes, self._most_buffers = most_bytes, most_buffers
        self._what, self._snug = what, snug
        self._idle: list[AlignedBuffer] = []  # oldest first

    def take(self, size: int) -> AlignedBuffer:
        for buffer in self._idle[::-1]:
            if self._snug and abs(buffer.size - size) > size // 8:
                continue
            try:
                self._idle.remove(buffer)
            except ValueError:  # another thread was first
                continue
            if buffer.size >= size:
                return buffer
            break  # a larger one takes its place
        return AlignedBuffer(size, self._what)

    def give_back(self, buffer: AlignedBuffer) -> None:
        if buffer.size <= self.most_bytes:
            self._idle.append(buffer)
            if len(self._idle) > 1:
                self._trim()

    def clear(self) -> None:
        self._idle.clear()

    def _trim(self) -> None:
        held = 0
        for count, buffer in enumerate(self._idle[::-1]):
            held += buffer.size
            if held > self.most_bytes or count >= self._most_buffers:
                with suppress(ValueError):
                    self._idle.remove(buffer)


class PeakPool(BufferPool):
    """It empties whenever nothing fits, so it never holds more than was once in use together."""

    def take(self, size: int) -> AlignedBuffer:
        for buffer in sorted(self._idle, key=lambda buffer: buffer.size):
            if size <= buffer.size <= 2 * size:
                with suppress(ValueError):  # another thread may be first
                    self._idle.remove(buffer)
                    return buffer
        self.clear()
        return AlignedBuffer(size, self._what)


scratch_pool = BufferPool("the memory for intermediate results", 256 << 20, 16)
result_pool = BufferPool("the result", 128 << 20, 128, snug=True)
tape_pool = PeakPool("the memory of a training step", 4 << 30, 1024)


def result_memory(size: int) -> Memory:
    """At least so many uninitialised bytes, which are recycled once their last view is gone."""
    if not _SMALLEST_RECYCLED_RESULT <= size <= result_pool.most_bytes:
        return allocate(size, "the result")
    buffer = result_pool.take(size)
    # Views of views refer to the first array, so a memoryview must come between it and the buffer.
    lease = np.frombuffer(buffer.array.data, np.uint8)
    weakref.finalize(lease, result_pool.give_back, buffer).atexit = False
    return lease
