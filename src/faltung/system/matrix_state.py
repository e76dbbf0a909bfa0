"""Leave to use Intel's tile registers, which Linux gives only to a process that asks."""

from __future__ import annotations

import ctypes
import sys

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # on x86-64


def request_tile_state() -> bool:
    """For all threads, and for forked children. Old kernels and some sandboxes refuse."""
    if sys.platform != "linux":  # no Mac has them, and Windows is not known to keep them for us
        return False
    call = ctypes.CFUNCTYPE(*[ctypes.c_long] * 4)(("syscall", ctypes.CDLL(None)))
    return bool(call(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0)
