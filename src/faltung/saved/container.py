"""The file: a header, blocks of bytes, a manifest that says what they are, and checksums of it all.

docs/saved-models.md describes it. This frame is the same in every version of the format.
"""

from __future__ import annotations

import json
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from faltung.problem.options import current_options
from faltung.system.caches import CACHE_LINE
from faltung.system.mapped_files import CopiedFile, MappedFile
from faltung.system.memory import AlignedBuffer, Memory
from faltung.system.threads import together

VERSION = 1
MAGIC, SUFFIX = b"\x89faltung", ".faltung"
_HEADER = struct.Struct("<8s3Q")  # the magic, the version, and where the manifest starts and ends
_ROW = 4096  # bytes. All before the checksums is whole rows
_PIECE = 256 * _ROW  # what one checksum covers
_PIECES_A_THREAD = 8
_MOST_THREADS = 8

Block = tuple[int, int]  # its start and its end


def is_saved(path: str) -> bool:
    """By its name, or else by its first bytes."""
    if path.lower().endswith(SUFFIX):
        return True
    with suppress(OSError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def check_replaceable(path: str) -> None:
    """Any other file could be the ONNX model, its weights or a sample."""
    if Path(path).is_file() and Path(path).stat().st_size and not is_saved(path):
        raise ValueError(f"{path} exists and is not a saved model: name a new file, or remove it")


class Writer:
    """Equal blocks are stored once. They must not change until `finish`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._known: dict[tuple[int, int], list[tuple[Memory, Block]]] = {}
        file.write(bytes(_HEADER.size))

    def add(self, content: bytes | Memory) -> Block:
        array = np.frombuffer(content, np.uint8)
        sample = array[:: array.size // _ROW | 1].tobytes()
        alike = self._known.setdefault((array.size, hash(sample)), [])
        for other, block in alike:
            if np.array_equal(other, array):
                return block
        self._file.write(bytes(-self._file.tell() % CACHE_LINE))
        block = self._file.tell(), self._file.tell() + array.size
        self._file.write(array.data)
        alike.append((array, block))
        return block

    def finish(self, manifest: dict[str, Any]) -> None:
        file, (start, end) = self._file, self.add(json.dumps(manifest).encode())
        file.write(bytes(-end % _ROW))
        file.seek(0)
        file.write(_HEADER.pack(MAGIC, VERSION, start, end))
        file.seek(0)
        sums = [_checksum(file.read(_PIECE)) for _ in range(0, end, _PIECE)]
        file.write(np.array(sums, "<u4").tobytes())


class Container:
    """From a path or the content. All of it has been checked before anything is taken out."""

    def __init__(self, source: str | bytes | bytearray | memoryview) -> None:
        self.name = source if isinstance(source, str) else "the saved model"
        self._file = MappedFile(source) if isinstance(source, str) else CopiedFile(source)
        self.memory, self._stamp = self._file.memory, self._file.stamp()
        header = self._read(0, _HEADER.size)
        if not header.startswith(MAGIC):
            raise ValueError(f"{self.name} is not a saved model: `faltung compile` writes one")
        _, version, start, end = _HEADER.unpack(header.ljust(_HEADER.size, b"\xff"))
        self._end = end + -end % _ROW
        size = self._end + 4 * -(-self._end // _PIECE)
        if size != self.memory.size:
            raise ValueError(
                f"{self.name} is truncated or damaged: its {self.memory.size} bytes are not as "
                "many as its header states"
            )
        self._sums = np.frombuffer(self._read(self._end, size), "<u4").tolist()
        if (damaged := self._first_damage()) is not None:
            raise ValueError(
                f"{self.name} is damaged: bytes {damaged} to {min(damaged + _PIECE, self._end)} "
                "do not match their checksum"
            )
        if version > VERSION:
            raise ValueError(
                f"{self.name} is in version {version} of faltung's format, and this release reads "
                f"up to version {VERSION}: pip install --upgrade faltung"
            )
        self.manifest: dict[str, Any] = json.loads(self.read((start, end)))

    def read(self, block: Block) -> bytes:
        return self._read(*block)

    def check_unchanged(self) -> None:
        """Mapped pages follow a file that is written in place, and vanish if it shrinks."""
        if (stamp := self._file.stamp()) != self._stamp:
            if self._first_damage() is not None:
                raise RuntimeError(
                    f"{self.name} was overwritten after it was loaded: load it again, and in "
                    "future give a new file its name, as `save` and `mv` do"
                )
            self._stamp = stamp

    def _read(self, start: int, end: int) -> bytes:
        return self._file.read(start, np.empty(end - start, np.uint8)).tobytes()

    def _first_damage(self) -> int | None:
        """Where the first piece starts that does not match its checksum."""
        sound, starts = set[int](), range(0, self._end, _PIECE)
        waiting = iter(starts)

        def check() -> None:
            buffer = AlignedBuffer(_PIECE).array  # at other places, Zen 3 copies four times slower
            for start in waiting:
                piece = self._file.read(start, wanted := buffer[: self._end - start])
                if piece.size == wanted.size and _checksum(piece) == self._sums[start // _PIECE]:
                    sound.add(start)

        threads = min(current_options().threads, _MOST_THREADS, len(starts) // _PIECES_A_THREAD)
        together(check, threads)
        return next((start for start in starts if start not in sound), None)


def _checksum(piece: bytes | Memory) -> int:
    """The CRC-32 of its sums by row and by column, which take a quarter of the time of its own.

    Damage goes unseen only if it cancels in each row and in each column that it touches.
    """
    words = np.frombuffer(piece, "<u8").reshape(-1, _ROW // 8)
    sums = np.concatenate([np.add.reduce(words, 1), np.add.reduce(words, 0)], dtype="<u8")
    return zlib.crc32(sums.data)
