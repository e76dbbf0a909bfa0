"""Naming a routine by all that its machine code depends on, without generating it.

Only the package's own functions and classes have names, and each name includes all of its source.
"""

from __future__ import annotations

import hashlib
import sys
from enum import Enum
from functools import cache
from types import FunctionType, NoneType

import numpy as np

from faltung.jit.arguments import INTEGER
from faltung.jit.host import described_host
from faltung.jit.integers import Const
from faltung.jit.target import Target
from faltung.system.source import source_digest

_LITERALS = (NoneType, bool, int, Const, float, str)


class _NamelessError(Exception):
    """A value would not mean the same in another process."""


def routine_key(generator: object, signature: object, target: Target) -> str | None:
    """None where the package's source does not determine the code."""
    try:
        return _digest(f"{_toolchain(target)} {_spell(generator)} {_spell(signature)}".encode())
    except _NamelessError:
        return None


@cache
def _toolchain(target: Target) -> str:
    if (source := source_digest()) is None:
        raise _NamelessError
    versions = described_host().versions, np.__version__, sys.version_info[:2]
    return _digest(f"{source} {versions} {target!r}".encode())


def _spell(value: object) -> str:
    if value is INTEGER:  # as most are
        return "i"
    kind: type = type(value)
    if isinstance(value, type):
        return _spell_class(value)
    if isinstance(value, tuple):
        return f"{_spell_class(kind)}({','.join(map(_spell, value))})"
    if kind in _LITERALS:
        return f"{kind.__name__}:{value!r}"
    if isinstance(value, np.dtype):
        return repr(value)
    if isinstance(value, FunctionType):
        # A wrapper may take the name of what it wraps, but not its code's.
        return _spell_name(value.__globals__.get("__name__", ""), value.__code__.co_qualname)
    if isinstance(value, Enum):
        return f"{_spell_class(kind)}:{value.value!r}"
    if (fields := getattr(kind, "__dataclass_fields__", None)) is not None:
        return _spell_class(kind) + _spell(tuple(getattr(value, name) for name in fields))
    raise _NamelessError


@cache
def _spell_class(kind: type) -> str:
    if kind is tuple or kind in _LITERALS or kind is FunctionType or issubclass(kind, np.dtype):
        return kind.__name__
    return _spell_name(kind.__module__, kind.__qualname__)


def _spell_name(module: str, name: str) -> str:
    if not module.startswith("faltung.") or "<" in name:  # a closure has no one meaning
        raise _NamelessError
    return f"{module}.{name}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
