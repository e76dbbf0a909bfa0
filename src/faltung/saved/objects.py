"""Objects in a saved model: pickles whose arrays are blocks of their own, which are mapped."""

from __future__ import annotations

import ctypes
import io
import pickle
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from faltung.problem.options import Options
from faltung.saved.container import Block, Container, Writer

_PROTOCOL = 5


def write_object(writer: Writer, value: object) -> Block:
    """Its arrays keep their strides. Its `Options` are left out, since loading decides those."""
    pickled = io.BytesIO()
    _Pickler(pickled, writer).dump(value)
    return writer.add(pickled.getvalue())


def read_object(container: Container, block: Block, options: Options) -> Any:
    return _Unpickler(container, block, options).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, writer: Writer) -> None:
        super().__init__(file, _PROTOCOL)
        self._writer = writer

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if type(value) is Options:
            return ("options",)
        if type(value) is not np.ndarray or value.dtype.hasobject or not value.nbytes:
            return None
        low, high = byte_bounds(value)
        span: Any = (ctypes.c_ubyte * (high - low)).from_address(low)
        span.owner = value
        first = self._writer.add(span)[0] + value.ctypes.data - low
        return "array", first, value.dtype, value.shape, value.strides


class _Unpickler(pickle.Unpickler):
    def __init__(self, container: Container, block: Block, options: Options) -> None:
        super().__init__(io.BytesIO(container.read(block)))
        self._memory, self._options = container.memory, options

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        if reference == ("options",):
            return self._options
        _, first, dtype, shape, strides = reference
        return np.ndarray(shape, dtype, self._memory, first, strides)
