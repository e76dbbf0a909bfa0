"""Functions of integers, casts, and all else that float32 could not compute exactly.

Every lane has 64 bits: an int64 for any integer or boolean, and a float64 for any float. Kernels
take both for float64, which they only load, shuffle and store.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from faltung.jit.storage import Storage
from faltung.jit.vectors import Code, Mask, Vector
from faltung.problem.formula import Typed
from faltung.problem.frozen import dataclass

LANE, _WHOLE = np.dtype(np.float64), np.dtype(np.int64)
_EXACT = 1 << 53  # float64 has every integer up to this
_SPARE = (1 << 11) - 1  # the bits that it may lack of a larger one


@dataclass(frozen=True)
class _Integers(Storage):
    def decode(self, code: Code, stored: Any, dtype: np.dtype[Any]) -> Vector:
        return super().decode(code, stored, _WHOLE).as_bits_of(dtype)

    def encode(self, *vectors: Vector) -> Any:
        return super().encode(*(vector.as_bits_of(_WHOLE) for vector in vectors))


def lane_storage(dtype: np.dtype[Any]) -> Storage | None:
    if dtype.itemsize == LANE.itemsize:
        return None
    return (Storage if dtype.kind == "f" else _Integers)(dtype.name)


def apply(function: Typed, *arguments: Vector) -> Vector:
    source, target = np.dtype(function.source), np.dtype(function.target)
    first, *rest = (each.as_bits_of(LANE if source.kind == "f" else _WHOLE) for each in arguments)
    value = (
        _cast(first, target) if function.name == "cast" else _FUNCTIONS[function.name](first, *rest)
    )
    if isinstance(value, Mask):
        value = Vector.zero(first.code, _WHOLE).where(value, 1)
    value, storage = value.as_bits_of(LANE), lane_storage(target)
    return storage.decode(first.code, storage.encode(value), LANE) if storage else value


def _cast(x: Vector, target: np.dtype[Any]) -> Vector | Mask:
    if target.kind == "b":
        return ~x.equals(0)
    if (x.dtype.kind == "f") == (target.kind == "f"):
        return x
    if x.dtype.kind == "f":  # What does not fit becomes the least integer, as on x86.
        least = np.iinfo(np.int32 if np.can_cast(target, np.int32) else np.int64).min
        misfit = ~(abs(x) < -float(least))
        return x.where(misfit, 0.0).converted(_WHOLE).where(misfit, least)
    if target != LANE:  # Rounded to odd at first, it is rounded only once.
        odd = (x | (x & _SPARE) + _SPARE) & ~_SPARE
        x = x.where((x > _EXACT) | (x < -_EXACT), odd)
    return x.converted(LANE)


def _quotient(a: Vector, b: Vector) -> Vector:
    """Towards zero, and 0 for a divisor of 0. The CPU would trap on that, and may on -1."""
    divisor = b.where(b.equals(0) | b.equals(-1), 1)
    quotient = a.holding(a.code.sdiv(a.value, divisor.value))
    return quotient.where(b.equals(0) | b.equals(-1), a * b)


def _remainder(a: Vector, b: Vector) -> Vector:
    return a - _quotient(a, b) * b


def _modulo(a: Vector, b: Vector) -> Vector:
    """With the sign of b."""
    rest = _remainder(a, b)
    return rest.where((rest < 0) & (b > 0) | (rest > 0) & (b < 0), rest + b)


COMPARISONS: dict[str, Callable[[Vector, Vector], Mask]] = {
    "equal": Vector.equals,
    "less": operator.lt,
    "less_equal": lambda a, b: (a < b) | a.equals(b),
}
_FUNCTIONS: dict[str, Callable[..., Vector | Mask]] = {
    **COMPARISONS,
    "outside": lambda index, size: (index < 0 - size) | ~(index < size),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _quotient,
    "fmod": _remainder,
    "mod": _modulo,
    "neg": lambda x: 0 - x,
    "abs": lambda x: x.where(x < 0, 0 - x),
    "maximum": Vector.at_least,
    "minimum": Vector.at_most,
    "where": lambda condition, a, b: a.where(condition.as_bits_of(_WHOLE).equals(0), b),
}
