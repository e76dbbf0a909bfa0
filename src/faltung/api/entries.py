"""The public calls that do arithmetic, for a tracer that must stay out of them.

They cannot mark themselves, since only `faltung.torch` imports PyTorch. Either side may load first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_entries: list[Callable[..., Any]] = []
_marks: list[Callable[[Any], object]] = []


def entry_point(function: Function) -> Function:
    _entries.append(function)
    for mark in _marks:
        mark(function)
    return function


def mark_entries(mark: Callable[[Any], object]) -> None:
    """Apply `mark` to every entry, now and as more are defined."""
    _marks.append(mark)
    for function in _entries:
        mark(function)
