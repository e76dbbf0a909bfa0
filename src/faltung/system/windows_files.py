"""Windows' side of the cache folder: sharing open files, and who may write."""

from __future__ import annotations

import ctypes
import msvcrt
import os
import struct
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from faltung.system import windows

assert sys.platform == "win32"

_SECURITY = "advapi32"
_READ, _INVALID_HANDLE = 0x80000000, -1
_SHARE_READ_AND_WRITE, _SHARE_DELETE = 3, 4
_EXISTING, _ALWAYS = 3, 4
_NO_FOLLOWING, _FOLDERS_TOO, _DELETE_ON_CLOSE = 0x00200000, 0x02000000, 0x04000000
_SHARING_VIOLATION = 32
_OWNER_AND_ACCESS_LIST = 1 | 4
_TOKEN_QUERY, _TOKEN_USER = 8, 1
_DENYING_ENTRIES, _INHERIT_ONLY = (1, 6, 10, 12), 8
# Writing, appending, deleting it or its files, changing its list or its owner, and generic rights.
_WRITING = 0x2 | 0x4 | 0x40 | 0x10000 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000
# The system and the administrators, who can write anything, and two names for the owner.
_TRUSTED = {(5, 18), (5, 32, 544), (3, 0), (3, 4)}

Account = tuple[int, ...]  # the numbers of a SID, after its "S-1"


def open_folder(path: Path) -> int:
    """While the descriptor is open, the folder can be neither renamed nor removed."""
    if not path.is_dir():
        raise FileNotFoundError(f"{path} is no folder")
    return _open(path, _SHARE_READ_AND_WRITE, _EXISTING, _FOLDERS_TOO)


def open_file(path: Path) -> int:
    """For reading. Unlike `os.open`, it lets others rename or delete the file meanwhile."""
    return _open(path, _SHARE_READ_AND_WRITE | _SHARE_DELETE, _EXISTING, _NO_FOLLOWING)


def try_lock(path: Path) -> int | None:
    """A descriptor that keeps others out until it is closed, or until the process ends."""
    try:
        return _open(path, 0, _ALWAYS, _DELETE_ON_CLOSE)
    except PermissionError as error:
        if error.winerror == _SHARING_VIOLATION:
            return None
        raise


def rights(descriptor: int) -> tuple[bool, bool]:
    """Whether this user owns it, and whether others can write to it."""
    handle = msvcrt.get_osfhandle(descriptor)
    security = _filled("GetKernelObjectSecurity", handle, _OWNER_AND_ACCESS_LIST)
    owner, access_list = struct.unpack_from("<4xI8xI", security)
    trusted = _TRUSTED | {_this_user()}
    is_open = not access_list or not trusted.issuperset(_writers(security[access_list:]))
    return bool(owner) and _account(security[owner:]) in trusted, is_open


def _writers(access_list: bytes) -> Iterator[Account]:
    (count,), entries = struct.unpack_from("<4xH", access_list), access_list[8:]
    for _ in range(count):
        kind, flags, size, granted = struct.unpack_from("<2BHI", entries)
        if kind not in _DENYING_ENTRIES and granted & _WRITING and not flags & _INHERIT_ONLY:
            yield _account(entries[8:])
        entries = entries[size:]


def _account(sid: bytes) -> Account:
    return int.from_bytes(sid[2:8], "big"), *struct.unpack_from(f"<{sid[1]}I", sid, 8)


@cache
def _this_user() -> Account:
    token = windows.WORD()
    arguments = windows.THIS_PROCESS, _TOKEN_QUERY, ctypes.byref(token)
    windows.call("OpenProcessToken", *arguments, within=_SECURITY)
    try:
        user = _filled("GetTokenInformation", token, _TOKEN_USER)
    finally:
        windows.call("CloseHandle", token)
    return _account(user[16:])  # it follows its own address and its attributes


def _filled(name: str, *arguments: object) -> bytes:
    """Of a function that ends in a buffer, its size, and a place for the right size."""
    size = ctypes.c_uint32()
    windows.attempt(name, *arguments, None, 0, ctypes.byref(size), within=_SECURITY)
    buffer = ctypes.create_string_buffer(size.value)
    windows.call(name, *arguments, buffer, size.value, ctypes.byref(size), within=_SECURITY)
    return buffer.raw


def _open(path: Path, sharing: int, creation: int, flags: int) -> int:
    arguments = str(path), _READ, sharing, None, creation, flags, None
    handle = windows.attempt("CreateFileW", *arguments, result=windows.WORD)
    if handle == _INVALID_HANDLE:
        raise windows.last_error()
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)
