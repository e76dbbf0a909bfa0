"""The packed forms of one weight that a layer, a graph or a frozen module keeps."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from faltung.api.arrays import Array

_MOST_PACKINGS = 2


class Packings:
    """The most recently used. No lock: the tuple is replaced whole, and at worst two threads pack.

    On a GPU all are kept: its kernels read one of a few orders, and a CUDA graph may hold any.
    """

    def __init__(self, on_gpu: bool = False) -> None:
        self._on_gpu = on_gpu
        self._kept: tuple[tuple[Hashable, Array], ...] = ()
        self.evictions = 0

    def get(self, wanted: Hashable, pack: Callable[..., Array], *arguments: Any) -> Array:
        kept = self._kept
        for place, (packing, packed) in enumerate(kept):
            if packing is wanted or packing == wanted:
                if place and not self._on_gpu:
                    self._kept = (kept[place], *kept[:place], *kept[place + 1 :])
                return packed
        packed, kept = pack(*arguments), self._kept
        if len(kept) == _MOST_PACKINGS and not self._on_gpu:
            kept, self.evictions = kept[:-1], self.evictions + 1
        self._kept = ((wanted, packed), *kept)
        return packed

    @property
    def nbytes(self) -> int:
        return sum(packed.nbytes for _, packed in self._kept)

    def __len__(self) -> int:
        return len(self._kept)

    def __reduce__(self) -> tuple[type[Packings], tuple[bool]]:
        """A copy starts empty, since packings suit this machine only."""
        return Packings, (self._on_gpu,)
