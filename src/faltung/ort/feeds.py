"""The checks of a call's arguments. They refuse only what ONNX Runtime refuses too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.api.arrays import readable


def check_output_names(given: Sequence[str] | None, outputs: list[str]) -> Sequence[str]:
    """Those that are wanted."""
    names = given or outputs
    if isinstance(names, str) or any(name not in outputs for name in names):
        raise ValueError(f"output_names must be None or a list of some of {outputs}, got {given!r}")
    return names


def checked_input(
    name: str, dtype: np.dtype[Any] | None, shape: Sequence[Any] | None, value: Any
) -> Any:
    if dtype is None:  # no tensor, and so ONNX Runtime's to check
        return value
    if type(value) is not np.ndarray or dtype.hasobject:
        value = _as_array(value, dtype)
    array = readable(f"input {name!r}", value)
    if array.dtype != dtype:
        raise TypeError(f"input {name!r} must have dtype {dtype}, got {array.dtype}")
    if shape and not admits(shape, array.shape):
        raise ValueError(f"input {name!r} must have shape {shape}, got {array.shape}")
    return array


def admits(declared: Sequence[Any] | None, shape: tuple[int, ...]) -> bool:
    """Whatever is not a number stands for any size, and None for any shape."""
    if declared is None or declared == shape:
        return True
    pairs = zip(declared, shape, strict=False)
    return len(declared) == len(shape) and all(type(a) is not int or a == b for a, b in pairs)


def _as_array(value: Any, dtype: np.dtype[Any]) -> Any:
    if type(value).__name__ == "OrtValue":
        return value.numpy()
    if isinstance(value, list | tuple) or dtype.hasobject:
        return np.asarray(value, dtype)
    return np.asarray(value) if isinstance(value, np.generic) else value
