"""How arrays were made from others, so that a later process can make them again.

A session's recipe holds no weights: it names places in the model's file, and these calls. An array
that is made from weights in any other way does no harm, but leaves its model without a recipe.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

_Array = np.ndarray[Any, Any]


class Derivation(NamedTuple):
    """Without a function, the result owes nothing to any weight."""

    result: _Array
    function: Callable[..., Any] | None
    arguments: tuple[Any, ...]


class Address(int):
    """An argument that points into an array."""


Derivations = dict[int, Derivation]  # by the identity of the result's `owner`
_noted = ContextVar[Derivations | None]("derivations", default=None)


def derived(function: Callable[..., Any], *arguments: Any) -> _Array:
    """The array that one of NumPy's functions returns. Nobody may change it, or its arguments."""
    return noted(np.asarray(function(*arguments)), function, *arguments)


def noted(result: _Array, function: Callable[..., Any] | None, *arguments: Any) -> _Array:
    """As `derived`, for what has been computed already."""
    if (derivations := _noted.get()) is not None:
        memory = owner(result)
        if not any(type(each) is np.ndarray and owner(each) is memory for each in arguments):
            derivations[id(memory)] = Derivation(result, function, arguments)
    return result


@contextmanager
def noting(derivations: Derivations | None) -> Iterator[None]:
    token = _noted.set(derivations)
    try:
        yield
    finally:
        _noted.reset(token)


def owner(array: _Array) -> _Array:
    """The array that it is a view of, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
