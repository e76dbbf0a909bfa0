"""Memory for results. Large blocks are recycled once their last view is gone.

The system allocator hands them back to the kernel, and the page faults of a fresh one can take
longer than the convolution that fills it.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from faltung.problem.limits import allocate

Memory = np.ndarray[Any, np.dtype[np.uint8]]

_SMALLEST_RECYCLED = 1 << 20
_MOST_IDLE = 128 << 20
# Oldest first. Finalisers run on any thread at any time, so this relies on atomic operations alone.
_idle: dict[int, Memory] = {}


def output_memory(size: int) -> Memory:
    """At least so many uninitialised bytes."""
    if size < _SMALLEST_RECYCLED:
        return np.empty(size, np.uint8)
    if size > _MOST_IDLE:
        return allocate(size, "the result")
    block = _take(size)
    # Views of views refer to the first array, so a memoryview must come between it and the block.
    lease = np.frombuffer(block.data, np.uint8)
    weakref.finalize(lease, _give_back, block).atexit = False
    return lease


def free_idle_outputs() -> None:
    _idle.clear()


def _take(size: int) -> Memory:
    for key, block in reversed(_idle.copy().items()):
        if size <= block.size <= size + size // 8 and _idle.pop(key, None) is block:
            return block
    return allocate(size, "the result")


def _give_back(block: Memory) -> None:
    _idle[id(block)] = block
    held = 0
    for key, other in reversed(_idle.copy().items()):
        held += other.size
        if held > _MOST_IDLE:
            with suppress(KeyError):
                del _idle[key]
