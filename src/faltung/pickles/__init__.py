"""What a pickle of ours holds: calls of `faltung.unpickle`, with a version, a kind and plain data.

A kind is the name that `stored` gives a class or function for good, so either may move or be
renamed. Its fields are stored by name. To change them, other than by adding one with a default to
a dataclass, raise `VERSION` and teach `migration.upgraded` the step.
"""

from __future__ import annotations

import copyreg
from collections.abc import Callable, Iterable
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from functools import partial, update_wrapper
from inspect import isfunction
from pickle import UnpicklingError
from typing import Any, TypeVar, cast

from faltung.pickles.kinds import KINDS, find
from faltung.pickles.migration import upgraded

T = TypeVar("T", bound=Callable[..., Any])

VERSION = 1
_VERSION_FIELD = "__version__"  # release 0.1.0 had none, which counts as 0


def unpickle(version: int, kind: str, *values: Any) -> Any:
    """What pickles of faltung's objects call as they load. There is no need to call it yourself."""
    _check(version)
    found = find(kind)
    if found is None:
        raise UnpicklingError(f"this release has no {kind!r}: pip install --upgrade faltung")
    if not isinstance(found, type):
        return found
    return found(*values) if issubclass(found, tuple | Enum) else object.__new__(found)


def stored(kind: str) -> Callable[[T], T]:
    """Let a class or function be pickled as this kind.

    An object's attributes are stored, unless `_stored()` gives other fields. They are set again,
    unless `_restore(**fields)` takes them.
    """

    def register(target: Any) -> Any:
        if not isinstance(target, type):
            target = _Function(kind, target)
        else:
            copyreg.pickle(target, partial(_reduced, kind))
            if not issubclass(target, tuple | Enum):
                cast(Any, target).__getstate__ = _state
                cast(Any, target).__setstate__ = lambda self, state: _set_state(self, kind, state)
        KINDS[kind] = target
        return target

    return register


def name_publicly(module: str, values: Iterable[object]) -> None:
    """Pickle finds functions and errors by `__module__`: make it the one that exports them."""
    for value in values:
        if isfunction(value) or (isinstance(value, type) and issubclass(value, Exception)):
            value.__module__ = module


class _Function:
    def __init__(self, kind: str, function: Callable[..., Any]) -> None:
        update_wrapper(self, function)
        self._kind, self._function = kind, function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle, (VERSION, self._kind)


def _reduced(kind: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, tuple):
        return unpickle, (VERSION, kind, *value)
    if isinstance(value, Enum):
        return unpickle, (VERSION, kind, value.value)
    return unpickle, (VERSION, kind), value.__getstate__()


def _state(self: Any) -> dict[str, Any]:
    """It has the version too, since pickle itself makes the objects of a user's subclass."""
    return {_VERSION_FIELD: VERSION, **(self._stored() if hasattr(self, "_stored") else vars(self))}


def _set_state(self: Any, kind: str, given: dict[str, Any]) -> None:
    state = dict(given)
    _check(version := state.pop(_VERSION_FIELD, 0))
    state = upgraded(version, kind, state)
    if hasattr(self, "_restore"):
        self._restore(**state)
    else:
        declared = fields(self) if is_dataclass(self) else ()
        vars(self).update({f.name: f.default for f in declared if f.default is not MISSING} | state)


def _check(version: int) -> None:
    if version > VERSION:
        raise UnpicklingError(
            f"this pickle is in version {version} of faltung's format, and this release reads up "
            f"to version {VERSION}: pip install --upgrade faltung"
        )
