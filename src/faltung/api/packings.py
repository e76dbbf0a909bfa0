"""Packing a weight, and the packed forms that a layer, a graph or a frozen module keeps."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from faltung.api.arrays import Array, address
from faltung.pickles import stored
from faltung.problem.derivation import Address, noted
from faltung.system.memory import AlignedBuffer

if TYPE_CHECKING:
    from faltung.planner.executable import Executable
    from faltung.runtime.program import Program

_MOST_PACKINGS = 2


def pack_weights(executable: Executable, w: int, table: Array | None) -> Array:
    """The weights at this address, as an executable on the CPU reads them.

    The gaps are zeros, or a saved model would carry whatever the memory held before.
    """
    packed = _zeros(executable.packed_bytes)
    executable.pack(w, address(packed), 0 if table is None else address(table))
    return noted(packed, pack_by, executable._packer, packed.size, Address(w), table)


def pack_by(packer: Program, size: int, w: int, table: Array | None) -> Array:
    """As `pack_weights`, by the program that has been compiled for it."""
    packed = _zeros(size)
    packer(0, 0, w, address(packed), 0, 0, 0 if table is None else address(table))
    return packed


def _zeros(size: int) -> Array:
    return AlignedBuffer(size, "a packed weight", zeroed=True).array


@stored("Packings")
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

    def _stored(self) -> dict[str, Any]:
        """A copy starts empty, since packings suit this machine only."""
        return {"on_gpu": self._on_gpu}

    _restore = __init__
