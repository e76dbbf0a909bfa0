"""Machine code on disk, one routine a file. Trouble costs one warning, and the time to compile.

A file is a checksum, a header line that lists the keys of the routine's callees, and object code.
The checksum covers the file's name too. It detects damage; what keeps out other people's code is
that the folder and the file must be this user's, and writable by nobody else.
"""

from __future__ import annotations

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from faltung.system.folders import NOWHERE, cache_folder, report_trouble
from faltung.system.private_files import (
    Folder,
    private_folder,
    read_private,
    why_unwritable,
    write_private,
)

MOST_BYTES = 64 << 20
MOST_FILES = 8192
_FORMAT = b"faltung-code-1"
_CHECKSUM_BYTES = 32
_OUR_FILE = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]+\.tmp)?")
_STORES_BETWEEN_TRIMS = 64
_HOUR = 3600


class Routine(NamedTuple):
    code: bytes
    callees: tuple[str, ...]


class CodeCache:
    """Without a folder of its own, it follows FALTUNG_CACHE_DIR. Keys are SHA-256 in hex."""

    def __init__(self, cache: Path | None = None) -> None:
        self._own_cache = cache
        self._stores = 0

    @property
    def folder(self) -> Path:
        return (self._own_cache or cache_folder()) / "code"

    @property
    def exists(self) -> bool:
        """If not, there is no need to work out a key before something is stored."""
        return os.access(self.folder, os.F_OK)

    def load(self, key: str) -> Routine | None:
        try:
            with private_folder(self.folder) as folder:
                return _decode(key, read_private(folder, key, MOST_BYTES))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            self._report("not using the machine code in", error)
            return None

    def store(self, key: str, routine: Routine) -> None:
        try:
            self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.folder.mkdir(0o700, exist_ok=True)
            with private_folder(self.folder) as folder:
                if self._stores % _STORES_BETWEEN_TRIMS == 0:
                    _trim(folder)
                self._stores += 1
                write_private(folder, key, _encode(key, routine))
        except OSError as error:
            self._report("cannot keep machine code in", error)

    def refusal(self) -> str | None:
        """Why no code can be kept, if so. It creates nothing."""
        if self.folder.parent == NOWHERE:
            return "there is no home folder; set FALTUNG_CACHE_DIR"
        try:
            with suppress(FileNotFoundError), private_folder(self.folder):
                pass
            why = why_unwritable(self.folder)
        except OSError as error:
            return f"{self.folder}: {error.strerror or error}, so every start compiles"
        return why and f"{why}, so only code that is there already serves"

    def usage(self) -> tuple[int, int]:
        """The number of files, and their bytes."""
        try:
            sizes = [status.st_size for _, status in _files(Folder(self.folder))]
        except OSError:
            return 0, 0
        return len(sizes), sum(sizes)

    def clear(self) -> None:
        """Remove the files, or raise OSError. Code that is loaded stays so."""
        try:
            with suppress(FileNotFoundError):
                for name, _ in _files(Folder(self.folder)):
                    (self.folder / name).unlink(missing_ok=True)
        except OSError as error:
            raise OSError(f"cannot clear {self.folder}: {error.strerror}") from error

    def _report(self, what: str, error: OSError) -> None:
        report_trouble(self.folder.parent, f"{what} {self.folder}: {error.strerror or error}")


def _encode(key: str, routine: Routine) -> bytes:
    body = b" ".join([_FORMAT, *map(str.encode, routine.callees)]) + b"\n" + routine.code
    return _checksum(key, body) + body


def _decode(key: str, content: bytes) -> Routine:
    checksum, body = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    header, _, code = body.partition(b"\n")
    form, *callees = header.split(b" ")
    if checksum != _checksum(key, body) or form != _FORMAT:
        raise OSError(f"{key} is corrupt")
    return Routine(code, tuple(map(bytes.decode, callees)))


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def _files(folder: Folder) -> list[tuple[str, os.stat_result]]:
    files = []
    for entry in folder.entries():
        if _OUR_FILE.fullmatch(entry.name) and not entry.is_dir(follow_symlinks=False):
            with suppress(FileNotFoundError):
                files.append((entry.name, entry.stat(follow_symlinks=False)))
    return files


def _trim(folder: Folder) -> None:
    """Drop the least recently used files, and what killed writers left."""
    held = 0
    newest_first = sorted(_files(folder), key=lambda file: -file[1].st_mtime_ns)
    for count, (name, status) in enumerate(newest_first, _STORES_BETWEEN_TRIMS + 1):
        held += status.st_size
        abandoned = name.endswith(".tmp") and status.st_mtime < time.time() - _HOUR
        if abandoned or count > MOST_FILES or held > MOST_BYTES:
            folder.remove(name)


code_cache = CodeCache()
