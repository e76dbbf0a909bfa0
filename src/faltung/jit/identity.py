"""Naming a routine by all that its machine code depends on, without generating it.

Only the package's own functions and classes have names, and each name includes all of its source.
"""

from __future__ import annotations

import hashlib
import os
import sys
import time
from enum import Enum
from functools import cache, lru_cache
from pathlib import Path
from types import FunctionType, NoneType

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from faltung.jit.integers import Const
from faltung.jit.target import Target
from faltung.system import IMPORTED_AT

_PACKAGE = Path(__file__).parents[1]
_LITERALS = (NoneType, bool, int, Const, float, str)
_CLOCK_LAG_SECONDS = 0.01  # files are stamped by a coarser clock


class _NamelessError(Exception):
    """A value would not mean the same in another process."""


def routine_key(generator: object, signature: object, target: Target) -> str | None:
    """None where the package's source does not determine the code."""
    try:
        return _digest(f"{_toolchain(target)} {_spell(generator)} {_spell(signature)}".encode())
    except _NamelessError:
        return None


def source_is_unchanged() -> bool:
    """False after an upgrade under a running process, whose modules may be of either release."""
    return _was_unchanged(len(sys.modules))


@lru_cache(maxsize=1)
def _was_unchanged(modules: int) -> bool:
    """Only an import can bring changed source into the process, so one look serves until then."""
    try:
        times = [os.stat(path).st_ctime for path in _sources()]  # noqa: PTH116
    except OSError:
        return False
    now = time.time()
    return not any(IMPORTED_AT - _CLOCK_LAG_SECONDS <= changed <= now for changed in times)


@cache
def _toolchain(target: Target) -> str:
    if (source := _source_digest()) is None:
        raise _NamelessError
    versions = llvmlite.__version__, llvm.llvm_version_info, np.__version__, sys.version_info[:2]
    return _digest(f"{source} {versions} {target!r}".encode())


@cache
def _source_digest() -> str | None:
    try:
        digests = [_digest(Path(path).read_bytes()) for path in _sources()]
    except OSError:
        return None
    # An archive or a frozen application has no source to vouch for its code.
    vouched = str(Path(__file__)) in _sources() and source_is_unchanged()
    return _digest("".join(digests).encode()) if vouched else None


@cache
def _sources() -> list[str]:
    return sorted(
        f"{parent}{os.sep}{name}"
        for parent, _, names in os.walk(_PACKAGE)
        for name in names
        if name.endswith(".py")
    )


def _spell(value: object) -> str:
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
