"""Checks of single arguments. Each error names the argument, what was given and what fits."""

from __future__ import annotations

import operator
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from faltung.problem.dtypes import WIDE_FLOATS, dtype_among

_FLAGS = bool, np.bool_


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    try:
        if isinstance(value, _FLAGS):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    return number


def integers(name: str, values: Any, minimum: int | None = None) -> tuple[int, ...]:
    if not is_sequence(values):
        raise TypeError(f"{name} must be a sequence of integers, got {values!r}")
    name = f"each entry of {name}"
    return tuple([integer(name, value, minimum) for value in values])


def is_sequence(value: object) -> bool:
    if type(value) in (tuple, int):
        return type(value) is tuple
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, _FLAGS):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def device_name(value: object) -> str:
    """ "cpu", or a GPU with its index. PyTorch's devices are understood too."""
    if value == "cpu":
        return "cpu"
    if name := re.fullmatch(r"cpu|cuda(?::(\d{1,3}))?", str(value)):
        return "cpu" if name[0] == "cpu" else f"cuda:{int(name[1] or 0)}"
    raise ValueError(f"device must be 'cpu', 'cuda' or one such as 'cuda:1', got {value!r}")


def float_dtype(name: str, value: Any) -> str:
    return dtype_among(name, value, WIDE_FLOATS)
