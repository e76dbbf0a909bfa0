"""A model as some calls see it: with fewer outputs, or with initializers that are fed."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection

from faltung.onnx._branches import divide
from faltung.onnx._partitions import Partitions
from faltung.problem.options import options

_Key = tuple[frozenset[str], frozenset[str]]  # the outputs, and the initializers that are fed
_MOST_VARIANTS = 8  # each packs the weights that it uses


class Variants:
    """Each is divided and compiled for its first call."""

    def __init__(self, whole: Partitions) -> None:
        self._whole = self.latest = whole
        self._known: dict[_Key, Partitions] = {}
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may inherit one held

    def find(self, outputs: Collection[str], fed: Collection[str]) -> Partitions:
        """`fed` has the names of the inputs too."""
        variant, model = self._whole, self._whole._model
        if outputs != model.outputs or len(fed) != len(model.inputs):
            variant = self._find((frozenset(outputs), frozenset(fed).difference(model.inputs)))
        self.latest = variant
        return variant

    def _find(self, key: _Key) -> Partitions:
        if known := self._known.get(key):
            return known
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if key not in self._known:
                recent = list(self._known.items())[1 - _MOST_VARIANTS :]
                self._known = dict(recent) | {key: self._make(*key)}
            return self._known[key]

    def _make(self, outputs: frozenset[str], fed: frozenset[str]) -> Partitions:
        whole = self._whole
        model = whole._model.varied(outputs, fed)
        if not fed and len(model.nodes) == len(whole._model.nodes):
            return whole
        with options(**whole._options._asdict()):
            variant = divide(model, whole._setup)
        variant.fallback = whole.fallback
        return variant
