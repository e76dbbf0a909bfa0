"""Files that belong to this user, and that nobody else can write. Any other is an OSError."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_HOUR = 3600


@contextmanager
def private_folder(path: Path) -> Iterator[int]:
    """A descriptor, so that the folder that was checked is the one that is used."""
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _require_private(os.fstat(folder), "the folder")
        yield folder
    finally:
        os.close(folder)


def read_private(folder: int, name: str, most_bytes: int) -> bytes:
    """It also marks the file as used, at most once an hour."""
    # Without O_NONBLOCK, a pipe in the file's place would hang.
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        status = os.fstat(descriptor)
        _require_private(status, name)
        if status.st_mtime < time.time() - _HOUR:
            with suppress(OSError):  # a read-only cache still serves
                os.utime(descriptor)
        return os.read(descriptor, min(status.st_size, most_bytes))
    finally:
        os.close(descriptor)


def write_private(folder: int, name: str, content: bytes) -> None:
    """All or nothing, but for a power cut: there is no fsync."""
    temporary = f"{name}.{os.urandom(8).hex()}.tmp"
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        with suppress(FileNotFoundError):  # another process has cleared the cache
            os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=folder)
        raise


def why_unwritable(path: Path) -> str | None:
    """What keeps this process from making a folder, or files in it, if anything."""
    nearest = next(each for each in (path, *path.parents) if each.exists())
    disk = os.statvfs(nearest)
    if disk.f_flag & os.ST_RDONLY:
        return f"{nearest} is on a read-only file system"
    if not os.access(nearest, os.W_OK | os.X_OK):
        return f"this user cannot write to {nearest}"
    return f"the disk of {nearest} is full" if disk.f_blocks and not disk.f_bavail else None


def _require_private(status: os.stat_result, what: str) -> None:
    if status.st_uid != os.geteuid():
        raise OSError(f"{what} belongs to another user")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise OSError(f"other users can write to {what}")
