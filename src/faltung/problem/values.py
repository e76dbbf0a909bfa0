"""Quick forms of two standard tools for frozen dataclasses, on which planning spends its time."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    """`functools.cached_property` without the lock that Python 3.11 shares among all instances.

    That lock would also make one plan wait while another compiles, and hang a forked child.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


def changed(value: T, **changes: object) -> T:
    """`dataclasses.replace`, without running `__init__` again."""
    kind = type(value)
    copy, old = object.__new__(kind), vars(value)
    names = _field_names(kind)  # type: ignore[arg-type]
    vars(copy).update(old if len(old) == len(names) else {n: old[n] for n in names}, **changes)
    return copy


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(kind.__dataclass_fields__)
