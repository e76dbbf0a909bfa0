"""What becomes of a filter's sum on its way out of the registers."""

from __future__ import annotations

from dataclasses import dataclass, replace

from faltung.jit.pointers import Pointer
from faltung.jit.storage import Storage
from faltung.jit.vectors import Vector
from faltung.kernels.activations import activate
from faltung.problem.activation import Activation

# With the same low bits, and with squares that stay in the range of the conversion.
_SIGNED = {"uint16": "int16", "uint32": "int64", "uint64": "int64"}


@dataclass(frozen=True)
class Ending:
    """With a `cast`, each step's result is an integer. A layer has only the last two."""

    divisor: float | None = None
    cast: Storage | None = None
    squares: bool = False
    totals: int | None = None  # of the earlier chains, to add: so many elements after the source
    root: bool = False
    bias: float | None = None
    activation: Activation | None = None

    def applied(self, total: Vector, source: Pointer) -> Vector:
        def through(storage: Storage | None, vector: Vector) -> Vector:
            return (
                storage.decode(total.code, storage.encode(vector), total.dtype)
                if storage
                else vector
            )

        if self.divisor is not None:
            total /= self.divisor
        if self.bias is not None:
            total += self.bias
        if not self.squares and self.totals is None:
            return through(self.cast, activate(total, self.activation))
        signed = self.cast and replace(self.cast, name=_SIGNED.get(self.cast.name, self.cast.name))
        total = through(signed, total)
        if self.squares:
            total = through(signed, total * total)
        if self.totals is not None:
            total = through(signed, total + (source + self.totals).load())
        return through(self.cast, total).sqrt() if self.root else total
