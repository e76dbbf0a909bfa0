"""Calling Windows, and what it tells of the machine."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

assert sys.platform == "win32"

WORD = ctypes.c_ssize_t  # it carries a handle, an address or any integer
THIS_PROCESS = -1
_RELATION_CORE, _RELATION_CACHE, _INSTRUCTION_CACHE = 0, 2, 1
_PROCESSOR_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"


@cache
def library(name: str) -> ctypes.CDLL:
    """Our own object for it, since those of `ctypes.windll` are shared with everybody."""
    return ctypes.WinDLL(name, use_last_error=True)


def call(name: str, *arguments: Any, within: str = "kernel32", result: Any = ctypes.c_int) -> int:
    """A function whose failure is a result of 0. That becomes an OSError."""
    if not (outcome := attempt(name, *arguments, within=within, result=result)):
        raise last_error()
    return outcome


def attempt(
    name: str, *arguments: Any, within: str = "kernel32", result: Any = ctypes.c_int
) -> int:
    function = library(within)[name]
    function.restype = result
    return int(function(*[WORD(each) if isinstance(each, int) else each for each in arguments]))


def last_error() -> OSError:
    return ctypes.WinError(ctypes.get_last_error())


def processor_relations(kind: int) -> Iterator[bytes]:
    """The bodies of GetLogicalProcessorInformationEx's records of one kind."""
    size = ctypes.c_uint32()
    attempt("GetLogicalProcessorInformationEx", kind, None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    if attempt("GetLogicalProcessorInformationEx", kind, records, ctypes.byref(size)):
        rest = records.raw
        while rest:
            _, length = struct.unpack_from("<2I", rest)
            yield rest[8:length]
            rest = rest[length:]


def cache_sizes() -> dict[int, int]:
    """Those of the first core, which is a fast one where there are two kinds."""
    sizes: dict[int, int] = {}
    for record in processor_relations(_RELATION_CACHE):
        level, size, kind = struct.unpack_from("<B3x2I", record)
        if size and kind != _INSTRUCTION_CACHE:
            sizes.setdefault(level, size)
    return sizes


def cpu_model() -> str:
    import winreg

    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _PROCESSOR_KEY) as key:
        return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()


def physical_cores() -> int:
    """Within the process's affinity. A mask covers only one group of 64 processors."""
    own, whole = ctypes.c_size_t(), ctypes.c_size_t()
    call("GetProcessAffinityMask", THIS_PROCESS, ctypes.byref(own), ctypes.byref(whole))
    masks = [struct.unpack_from("<24xQ", core)[0] for core in processor_relations(_RELATION_CORE)]
    if own.value == whole.value:
        return len(masks)
    return len({mask for mask in masks if mask & own.value})


def memory_bytes() -> int:
    """The most that this process could commit: memory and page file, or its job's limit."""
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
    call("GlobalMemoryStatusEx", status)
    return int(status[3])  # ullTotalPageFile
