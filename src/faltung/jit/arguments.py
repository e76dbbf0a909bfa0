"""Splitting a kernel's arguments into what it is specialised on and what it reads at run time.

Arguments are trees of tuples and dataclasses. Integers, floats and pointers are run-time leaves.
Everything else is part of the kernel's identity: `Const`, `Static`, booleans, strings and None.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from operator import attrgetter
from typing import Any

from faltung.jit.integers import Const, Int
from faltung.jit.pointers import Pointer
from faltung.jit.vectors import Real

Signature = tuple[Any, ...]


class Static:
    """Marks a hashable dataclass whose every field is known when the kernel is generated."""


INTEGER = (int,)


def flatten(tree: Any, leaves: list[Any]) -> Signature:
    """Append the run-time leaves to `leaves`, and return the rest."""
    kind = type(tree)
    if kind is not tuple:
        children = _fields_of(kind)  # type: ignore[arg-type]
        if children is None:
            return _leaf(tree, leaves)
        tree = children(tree)
    signature: list[Any] = [kind]
    for child in tree:
        if type(child) is int:  # most are, and every plan passes through here
            leaves.append(child)
            signature.append(INTEGER)
        else:
            signature.append(flatten(child, leaves))
    return tuple(signature)


def _leaf(value: Any, leaves: list[Any]) -> Signature:
    kind = type(value)
    if kind is Int or (isinstance(value, int) and kind not in (bool, Const)):
        signature: Signature = INTEGER
    elif kind is Real or value.__class__ is float:
        signature = (float,)
    elif kind is Pointer:
        signature = Pointer, value.dtype, flatten(value.storage, leaves)
    else:
        return Static, kind, value
    leaves.append(value)
    return signature


@cache
def _fields_of(kind: Any) -> Callable[[Any], tuple[Any, ...]] | None:
    if not is_dataclass(kind) or issubclass(kind, Static | Pointer | Real):  # type: ignore[arg-type]
        return None
    names = [field.name for field in fields(kind)]
    return attrgetter(*names) if len(names) > 1 else lambda tree: (getattr(tree, names[0]),)


def rebuild(signature: Any, next_leaf: Callable[..., Any]) -> Any:
    """The inverse of `flatten`: `next_leaf(kind, *details)` supplies each leaf in turn."""
    kind, *rest = signature
    if kind in (int, float):
        return next_leaf(kind)
    if kind is Pointer:
        return next_leaf(kind, rest[0], rebuild(rest[1], next_leaf))
    if kind is Static:
        return rest[1]
    children = [next_leaf(int) if each is INTEGER else rebuild(each, next_leaf) for each in rest]
    return tuple(children) if kind is tuple else kind(*children)
