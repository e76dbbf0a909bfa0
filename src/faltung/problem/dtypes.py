"""The element types of arrays, by name: NumPy knows bfloat16 only once ml_dtypes is imported."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np

WIDE_FLOATS = ("float32", "float64")
HALVES = ("float16", "bfloat16")
FLOATS = (*WIDE_FLOATS, *HALVES)
BYTES = ("uint8", "int8")
BYTE_RANGES = {"uint8": (0, 255), "int8": (-128, 127)}
FLOAT32, INT32 = np.dtype(np.float32), np.dtype(np.int32)


def dtype_among(name: str, value: Any, allowed: Sequence[str]) -> str:
    """The name of a dtype that must be one of these. PyTorch's dtypes are understood too."""
    try:
        text = "None" if value is None else np.dtype(value).type.__name__
    except (TypeError, ValueError):
        text = str(value).removeprefix("torch.")
    if text not in allowed:
        *others, last = allowed
        raise TypeError(
            f"{name} must be {', '.join(others)}{' or ' * bool(others)}{last}, got {text}"
        )
    return text


@lru_cache(maxsize=64)
def name_of(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, which NumPy works out anew each time, in Python."""
    return dtype.name


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # Only those who use it pay for the import.

        return cast("np.dtype[Any]", np.dtype(ml_dtypes.bfloat16))
    return np.dtype(name)


def bit_dtype(name: str) -> np.dtype[Any]:
    """One of NumPy's own that holds the same bits."""
    return np.dtype("uint16" if name in HALVES else name)


def summing_dtype(name: str) -> np.dtype[Any]:
    """What products of such elements are added up in."""
    return FLOAT32 if name in HALVES else INT32 if name in BYTES else np.dtype(name)
