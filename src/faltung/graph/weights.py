"""What a convolution node keeps from one size to the next: its plans and its packed weights."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from faltung.api.arrays import Allocator, Array, address
from faltung.api.packings import Packings
from faltung.planner.executable import Executable
from faltung.problem.nest import Nest

_NEARBY = 5.0  # times the work


class _Precedent(NamedTuple):
    multiplications: int
    executable: Executable


class Weights:
    """Packing takes longer than a call, so a nearby size keeps the configuration it finds."""

    def __init__(self) -> None:
        self._precedents: list[_Precedent] = []
        self.packings = Packings()

    def precedent(self, nest: Nest) -> Executable | None:
        work = nest.multiplications
        nearby = (e for done, e in self._precedents if done / _NEARBY <= work <= done * _NEARBY)
        return next(nearby, None)

    def note(self, nest: Nest, executable: Executable) -> None:
        self._precedents = [_Precedent(nest.multiplications, executable), *self._precedents[:3]]

    def packed(
        self, packing: Hashable, executable: Executable, raw: int, table: Array | None
    ) -> Array:
        return self.packings.get(packing, _pack, executable, raw, table)


def _pack(executable: Executable, raw: int, table: Array | None) -> Array:
    packed = Allocator((executable.packed_bytes,), (1,), np.dtype(np.uint8)).empty()
    executable.pack(raw, address(packed), 0 if table is None else address(table))
    return packed
