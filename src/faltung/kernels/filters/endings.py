"""What becomes of a filter's sum on its way out of the registers."""

from __future__ import annotations

from dataclasses import replace

from faltung.jit.integers import ceil_div
from faltung.jit.pointers import Pointer
from faltung.jit.storage import Storage
from faltung.jit.vectors import Vector
from faltung.kernels.activations import activate
from faltung.problem.activation import Activation
from faltung.problem.frozen import dataclass

# With the same low bits, and with squares that stay in the range of the conversion.
_SIGNED = {"uint16": "int16", "uint32": "int64", "uint64": "int64"}


@dataclass(frozen=True)
class Reciprocal:
    """Divides 16-bit integers that are not negative, exactly."""

    factor: int
    shift: int

    @classmethod
    def of(cls, divisor: int) -> Reciprocal:
        """From 2 on."""
        shift = (divisor - 1).bit_length() - 1
        return cls(ceil_div(1 << 16 + shift, divisor), shift)


@dataclass(frozen=True)
class Ending:
    """With a `cast`, each step's result is an integer. A layer has only the last two."""

    divisor: float | Reciprocal | None = None
    cast: Storage | None = None
    squares: bool = False
    totals: int | None = None  # of the earlier chains, to add: so many elements after the source
    root: bool = False
    bias: float | None = None
    activation: Activation | None = None

    def applied(self, total: Vector, source: Pointer) -> Vector:
        if isinstance(self.divisor, Reciprocal):
            total = total.high_product(self.divisor.factor) >> self.divisor.shift
        elif self.divisor is not None:
            total /= self.divisor
        if self.bias is not None:
            total += self.bias
        if not self.squares and self.totals is None:
            return _through(self.cast, activate(total, self.activation))
        signed = self.cast and replace(self.cast, name=_SIGNED.get(self.cast.name, self.cast.name))
        total = _through(signed, total)
        if self.squares:
            total = _through(signed, total * total)
        if self.totals is not None:
            total = _through(signed, total + (source + self.totals).load())
        return _through(self.cast, total).sqrt() if self.root else total


def _through(storage: Storage | None, vector: Vector) -> Vector:
    return storage.round_trip(vector) if storage else vector
