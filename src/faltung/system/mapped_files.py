"""Files that are mapped into memory, and written so that those who have mapped them are safe."""

from __future__ import annotations

import mmap
import os
import stat
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from faltung.system.memory import AlignedBuffer, Memory


class CopiedFile:
    """The content of a file, in memory of its own."""

    def __init__(self, content: bytes | bytearray | memoryview) -> None:
        given = np.frombuffer(content, np.uint8)
        self.memory = AlignedBuffer(given.size, "the saved model").array
        self.memory[:] = given
        self.memory.flags.writeable = False

    def read(self, start: int, buffer: Memory) -> Memory:
        return self.memory[start : start + buffer.size]

    def stamp(self) -> None:
        return None


if sys.platform == "win32":

    class MappedFile(CopiedFile):
        """Windows would let nobody replace or delete a file for as long as it is mapped."""

        def __init__(self, path: str) -> None:
            if not stat.S_ISREG(Path(path).stat().st_mode):
                raise ValueError(f"{path} is not a regular file")
            super().__init__(Path(path).read_bytes())

else:

    class MappedFile:
        """It stays the file that was opened, even if another takes its name."""

        def __init__(self, path: str) -> None:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # or a pipe would hang
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            status = os.fstat(self._descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise ValueError(f"{path} is not a regular file")
            pages = status.st_size and mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
            self.memory: Memory = np.frombuffer(pages or b"", np.uint8)

        def read(self, start: int, buffer: Memory) -> Memory:
            """As much as fits. Unlike reading `memory`, it does not make the process larger."""
            return buffer[: os.preadv(self._descriptor, [buffer.data], start)]

        def stamp(self) -> tuple[int, int]:
            """It changes when the file is written in place."""
            status = os.fstat(self._descriptor)
            return status.st_size, status.st_ctime_ns


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A new file, which takes this name once it is whole and on disk. A link stays a link."""
    final = Path(path).resolve()
    if final.exists() and not final.is_file():
        raise ValueError(f"{path} is not a regular file")
    temporary = final.with_name(f".{final.name[:48]}.{os.urandom(6).hex()}.tmp")
    try:
        file = temporary.open("x+b")
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    try:
        with file:
            if final.exists():  # a private file stays so
                temporary.chmod(stat.S_IMODE(final.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(final)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
