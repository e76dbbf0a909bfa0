"""Environment variables. A bad one never stops a program: it warns once and the default holds."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_reported: set[tuple[str, str]] = set()


def read_variable(name: str, parse: Callable[[str], T], default: T) -> T:
    """The parsed variable, or `default` if it is unset, empty or `parse` raises ValueError."""
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    try:
        return parse(text)
    except ValueError as error:
        if (name, text) not in _reported:
            _reported.add((name, text))
            warnings.warn(f"ignoring {name}={text!r}: {error}", RuntimeWarning, stacklevel=2)
        return default


def parse_flag(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError("expected 1 or 0, true or false, yes or no, on or off")
