"""Reading a model's file, and the external data beside it."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from faltung.api.arrays import Array
from faltung.onnx._errors import ForbiddenModelError
from faltung.system.files import read_bytes

_MOST_BYTES = 2 << 30  # protobuf's limit


class Piece(NamedTuple):
    """Of a file of external data, in bytes."""

    location: str
    offset: int
    length: int


class DataFolder:
    """Where external data lies: beside `model`, which need not exist. Each piece is read once."""

    def __init__(self, model: Path) -> None:
        self.pieces: dict[Piece, Array] = {}
        self._model = model
        self._paths: dict[str, Path] = {}

    def read(self, piece: Piece) -> Array:
        if piece not in self.pieces:
            self.pieces[piece] = self._read(*piece)
        return self.pieces[piece]

    def path(self, location: str) -> Path:
        if location not in self._paths:
            self._paths[location] = _within(self._model, location)
        return self._paths[location]

    def _read(self, location: str, offset: int, length: int) -> Array:
        path = self.path(location)
        try:
            size = path.stat().st_size
            if min(offset, length) < 0 or offset + length > size:
                raise ValueError(f"{path} has {size} bytes, and so not {length} from {offset} on")
            return np.fromfile(path, np.uint8, length, offset=offset)
        except OSError as error:
            raise ValueError(f"its external data {path} cannot be read: {error.strerror}") from None


class ModelFiles:
    """What a model is loaded from. External data lies in `data_folder`, or else beside it."""

    def __init__(self, source: str | bytes, data_folder: str | None = None) -> None:
        self.source, self.name = source, name_of(source)
        self.folder = DataFolder(Path(data_folder, "model")) if data_folder else None
        self._content = source if isinstance(source, bytes) else None
        if isinstance(source, str):
            self.folder = self.folder or DataFolder(Path(source))

    @property
    def content(self) -> bytes:
        if self._content is None:
            try:
                self._content = read_bytes(Path(self.name), _MOST_BYTES, "an ONNX model")
            except ValueError as error:
                raise ForbiddenModelError(str(error)) from None
        return self._content

    def take_content(self) -> bytes:
        """For the last time, so that its memory can go."""
        content, self._content = self.content, None
        return content


def as_source(given: Any) -> str | bytes:
    """A path or the content, from either or from a `ModelProto`."""
    if isinstance(given, str | os.PathLike):
        return os.fsdecode(given)
    if isinstance(given, bytes | bytearray | memoryview):
        return bytes(given)
    if (onnx := sys.modules.get("onnx")) and isinstance(given, onnx.ModelProto):
        return bytes(given.SerializeToString())
    raise TypeError(f"the model must be a path or bytes, got {type(given).__name__}")


def name_of(source: str | bytes) -> str:
    return source if isinstance(source, str) else "the model"


def _within(model: Path, location: str) -> Path:
    """A model that is a link, as in a download cache, may have links to files beside its target."""
    path = model.parent / location
    named_inside = location and not Path(location).anchor and ".." not in Path(location).parts
    # The name comes first: to resolve one that starts with a server's, Windows would log in there.
    if not named_inside or not (
        (target := path.resolve()).is_relative_to(model.parent.resolve())
        or target.parent == model.resolve().parent
    ):
        raise ForbiddenModelError(f"its external data {location!r} is outside the model's folder")
    if path.exists() and not path.is_file():
        raise ForbiddenModelError(f"its external data {path} is not a file")
    return path
