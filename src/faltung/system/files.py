"""Reading a file that a user names, which may be huge, endless, or no file at all."""

from __future__ import annotations

import stat
from pathlib import Path
from typing import BinaryIO

_PIECE = 1 << 20


def read_bytes(path: Path, most: int, what: str) -> bytes:
    """All of a file or a pipe. `what` it should be, as in "a model", has at `most` bytes."""
    refuse_device(path)
    if (size := path.stat().st_size) > most:
        raise _too_large(str(path), most, what)
    with path.open("rb") as file:
        return file.read(size) if size else read_stream(file, str(path), most, what)


def read_stream(stream: BinaryIO, name: str, most: int, what: str) -> bytes:
    content = bytearray()
    while piece := stream.read1(_PIECE):  # type: ignore[attr-defined]
        content += piece
        if len(content) > most:
            raise _too_large(name, most, what)
    return bytes(content)


def refuse_device(path: Path) -> None:
    mode = path.stat().st_mode
    if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
        raise ValueError(f"{path} is a device, not a file")


def _too_large(name: str, most: int, what: str) -> ValueError:
    return ValueError(f"{name} is too large: the limit for {what} is {most >> 20} MiB")
