"""Files that belong to this user, and that nobody else can write. Any other is an OSError."""

from __future__ import annotations

import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

if sys.platform == "win32":
    import shutil

    from faltung.system import windows_files

_HOUR = 3600
# Another process has cleared the cache. On Windows, it may also be reading a file of that name.
_OVERTAKEN = [FileNotFoundError, *[PermissionError] * (sys.platform == "win32")]


class Folder(NamedTuple):
    """A file in it is at `path / name`, which counts from the `descriptor` if there is one."""

    path: Path
    descriptor: int | None = None

    def entries(self) -> list[os.DirEntry[str]]:
        with os.scandir(self.path if self.descriptor is None else self.descriptor) as entries:
            return list(entries)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path / name, dir_fd=self.descriptor)


@contextmanager
def private_folder(path: Path) -> Iterator[Folder]:
    """It is held open, so that the folder that was checked is the one that is used."""
    if sys.platform == "win32":
        descriptor, folder = windows_files.open_folder(path), Folder(path)
    else:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        folder = Folder(Path(), descriptor)
    try:
        _require_private(descriptor, "the folder")
        yield folder
    finally:
        os.close(descriptor)


def read_private(folder: Folder, name: str, most_bytes: int) -> bytes:
    """It also marks the file as used, at most once an hour."""
    if sys.platform == "win32":
        descriptor = windows_files.open_file(folder.path / name)
    else:  # Without O_NONBLOCK, a pipe in the file's place would hang.
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        descriptor = os.open(name, flags, dir_fd=folder.descriptor)
    try:
        _require_private(descriptor, name)
        if (status := os.fstat(descriptor)).st_mtime < time.time() - _HOUR:
            with suppress(OSError):  # a read-only cache still serves
                os.utime(folder.path / name, dir_fd=folder.descriptor)
        return os.read(descriptor, min(status.st_size, most_bytes))
    finally:
        os.close(descriptor)


def write_private(folder: Folder, name: str, content: bytes) -> None:
    """All or nothing, but for a power cut: there is no fsync."""
    temporary, within = folder.path / f"{name}.{os.urandom(8).hex()}.tmp", folder.descriptor
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=0o600, dir_fd=within)) as file:
            file.write(content)
        with suppress(*_OVERTAKEN):
            os.replace(temporary, folder.path / name, src_dir_fd=within, dst_dir_fd=within)
    finally:
        with suppress(OSError):
            folder.remove(temporary.name)


def why_unwritable(path: Path) -> str | None:
    """What keeps this process from making a folder, or files in it, if anything."""
    nearest = next(filter(Path.exists, (path, *path.parents)), None)
    if nearest is None:
        return f"there is no {path.anchor}"
    if sys.platform == "win32":  # where only an attempt tells more
        return None if shutil.disk_usage(nearest).free else f"the disk of {nearest} is full"
    disk = os.statvfs(nearest)
    if disk.f_flag & os.ST_RDONLY:
        return f"{nearest} is on a read-only file system"
    if not os.access(nearest, os.W_OK | os.X_OK):
        return f"this user cannot write to {nearest}"
    return f"the disk of {nearest} is full" if disk.f_blocks and not disk.f_bavail else None


def _require_private(descriptor: int, what: str) -> None:
    if sys.platform == "win32":
        is_ours, is_open = windows_files.rights(descriptor)
    else:
        status = os.fstat(descriptor)
        is_ours = status.st_uid == os.geteuid()
        is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if not is_ours:
        raise OSError(f"{what} belongs to another user")
    if is_open:
        raise OSError(f"other users can write to {what}")
