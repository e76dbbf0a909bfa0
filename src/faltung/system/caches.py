"""The processor's caches: their sizes, and placing data on their lines."""

from __future__ import annotations

import sys
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

if sys.platform == "win32":
    from faltung.system import windows
elif sys.platform == "darwin":
    from faltung.system import macos

CACHE_LINE = 64


def cache_sizes() -> dict[int, int]:
    """The bytes of each level that holds data, as far as the system reports them."""
    if sys.platform == "win32":
        return windows.cache_sizes()
    if sys.platform == "darwin":
        return macos.cache_sizes()
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            level, kind, size = (
                (folder / file).read_text().strip() for file in ("level", "type", "size")
            )
            if kind != "Instruction" and (kibibytes := int(size.rstrip("K"))):
                sizes[int(level)] = kibibytes << 10
    return sizes


def lay_out(*sizes: int) -> tuple[tuple[int, ...], int]:
    """Place regions one after another, each on a line of its own: their offsets, and the total."""
    *offsets, total = accumulate((size + -size % CACHE_LINE for size in sizes), initial=0)
    return tuple(offsets), total


def odd_lines(count: int, dtype: np.dtype[Any]) -> int:
    """Pad a stride to an odd number of lines, so that its multiples visit every cache set."""
    line = CACHE_LINE // dtype.itemsize
    return (-(-count // line) | 1) * line
