"""Taking several vectors through a long formula in step.

Each instruction of a formula waits for the one before, and a core looks too few instructions ahead
to find the next vector's. Left alone, LLVM would finish one vector before it begins another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from faltung.jit.vectors import Vector
from faltung.problem.frozen import dataclass


def abreast(formula: Callable[[Vector], Vector], vectors: Sequence[Vector]) -> list[Vector]:
    return list(cast(_Abreast, formula(cast(Vector, _Abreast(tuple(vectors))))).parts)


def _forwarded(name: str) -> Callable[..., Any]:
    def apply(self: _Abreast, *arguments: Any) -> Any:
        results = []
        for i, part in enumerate(self.parts):
            own = (each.parts[i] if isinstance(each, _Abreast) else each for each in arguments)
            result = getattr(part, name)(*own)
            is_computed = isinstance(result, Vector) and name != "like"
            results.append(result.pinned() if is_computed else result)
        if isinstance(results[0], tuple):
            return tuple(map(_Abreast, zip(*results, strict=True)))
        return _Abreast(tuple(results))

    return apply


@dataclass(frozen=True, eq=False)
class _Abreast:
    """Stands in for a vector or a mask."""

    parts: tuple[Any, ...]

    __add__, __sub__, __mul__, __truediv__ = map(
        _forwarded, ("__add__", "__sub__", "__mul__", "__truediv__")
    )
    __radd__, __rsub__, __rmul__ = map(_forwarded, ("__radd__", "__rsub__", "__rmul__"))
    __neg__, __abs__, __lt__, __gt__ = map(_forwarded, ("__neg__", "__abs__", "__lt__", "__gt__"))
    __and__ = _forwarded("__and__")

    def __getattr__(self, name: str) -> Any:
        first = getattr(self.parts[0], name)
        return _forwarded(name).__get__(self) if callable(first) else first
