"""Noticing any change to a model's dictionaries, in a few microseconds.

CPython stamps a dictionary with a new version at each write. Asking for a thousand stamps one call
at a time takes as long as Dynamo's guards, so NumPy gathers them from the objects' memory.
"""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor, nn

_WORD = 8
_TYPE, _VERSION = 1, 3  # the words of `ob_type` and `ma_version_tag`


class Watch:
    """Some of a model's dictionaries, layers and weights, held for as long as the model lives."""

    def __init__(self, model: nn.Module) -> None:
        self.dictionaries: dict[int, Any] = {id(vars(model)): vars(model)}
        self.layers: dict[int, nn.Module] = {}
        self.weights: dict[str, Tensor] = {}
        self._model = weakref.ref(model, self._release)

    def start(self) -> Callable[[object], bool]:
        """A test of whether an object is the model, with all that is watched as it is now."""
        reference = self._model
        read = _reader(self.dictionaries, [id(reference()), *self.layers])
        seen = read()
        # Only while the model lives is that memory certain to be there.
        return lambda model: model is not None and model is reference() and read() == seen

    def _release(self, _: object) -> None:
        for held in self.dictionaries, self.layers, self.weights:
            held.clear()


@cache
def can_watch() -> bool:
    """Later interpreters keep attributes outside the dictionary, and then drop the stamp."""
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 13):
        return False
    if object.__basicsize__ != 2 * _WORD:
        return False
    module, stamps = nn.Module(), set()
    read = _reader([id(vars(module))], [id(module)])
    for value in range(3):
        module.value = value
        stamps.add(read())
    return len(stamps) == 3


def _reader(dictionaries: Iterable[int], objects: Iterable[int]) -> Callable[[], bytes]:
    """Of the versions of the first and the types of the second, which are given by address."""
    words = [address // _WORD + _VERSION for address in dictionaries]
    words += [address // _WORD + _TYPE for address in objects]
    first, indices = min(words), np.sort(words) - min(words)
    span = (ctypes.c_uint64 * (max(words) - first + 1)).from_address(first * _WORD)
    take = np.frombuffer(memoryview(span), np.uint64).take
    return lambda: take(indices).tobytes()
