"""What macOS tells of the machine. Of its levels of performance, 0 has the fastest cores."""

from __future__ import annotations

import ctypes

from faltung.system.executable import c_function

_SIZE, _BUFFER = ctypes.c_size_t, ctypes.c_char_p
_SYSCTL = ctypes.CFUNCTYPE(ctypes.c_int, _BUFFER, _BUFFER, ctypes.POINTER(_SIZE), _BUFFER, _SIZE)


def number(name: str) -> int:
    """0 where this Mac has no such value."""
    return int.from_bytes(_sysctl(name), "little")


def cpu_model() -> str:
    return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()


def cache_sizes() -> dict[int, int]:
    """Apple silicon's cores share their L2 in clusters, and it is the last level that counts.

    There the values without a level of performance describe the efficiency cores.
    """
    if number("hw.optional.arm64") and (sharers := number("hw.perflevel0.cpusperl2")):
        shared = number("hw.perflevel0.l2cachesize")
        sizes = number("hw.perflevel0.l1dcachesize"), shared // sharers, shared
    else:
        sizes = number("hw.l1dcachesize"), number("hw.l2cachesize"), number("hw.l3cachesize")
    return {level: size for level, size in enumerate(sizes, 1) if size}


def fast_cores() -> int | None:
    """All but the efficiency cores, for which each step would have to wait."""
    levels = [f"hw.perflevel{level}" for level in range(number("hw.nperflevels"))]
    fast = [level for level in levels if not _sysctl(f"{level}.name").startswith(b"Efficiency")]
    return sum(number(f"{level}.physicalcpu") for level in fast) or None


def _sysctl(name: str) -> bytes:
    value, size = ctypes.create_string_buffer(256), _SIZE(256)
    failed = _SYSCTL(c_function("sysctlbyname"))(name.encode(), value, size, None, 0)
    return b"" if failed else value.raw[: size.value]
