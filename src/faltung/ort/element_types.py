"""ONNX's element types as NumPy's. Only rare ones load the onnx package."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np

from faltung.problem import dtypes

# In the order of their numbers, from 1 on.
_COMMON = (
    "float uint8 int8 uint16 int16 int32 int64 string bool float16 double uint32 uint64 complex64 "
    "complex128 bfloat16"
)
_NAMES = dict(enumerate(_COMMON.split(), 1))
_IN_NUMPY = {"float": "float32", "double": "float64", "string": "object"}
_NUMBERS = {_IN_NUMPY.get(name, name): number for number, name in _NAMES.items()}


def numpy_dtype(number: int) -> np.dtype[Any]:
    if name := _NAMES.get(number):
        return dtypes.numpy_dtype(_IN_NUMPY.get(name, name))
    try:
        rare: np.dtype[Any] = import_module("onnx").helper.tensor_dtype_to_np_dtype(number)
    except KeyError:
        raise ValueError(f"{number} is not an element type") from None
    return rare


def number_of(dtype: np.dtype[Any]) -> int:
    return _NUMBERS.get(dtype.name) or import_module("onnx").helper.np_dtype_to_tensor_dtype(dtype)


def tensor_type(dtype: np.dtype[Any]) -> str:
    """As in "tensor(float)". It must be a common one."""
    return f"tensor({_NAMES[_NUMBERS[dtype.name]]})"


def tensor_dtype(spelled: str) -> np.dtype[Any] | None:
    """The reverse of `tensor_type`. It is None for a sequence, a map or an optional."""
    kind, _, name = spelled[:-1].partition("(")
    if kind != "tensor":
        return None
    number = _NUMBERS.get(_IN_NUMPY.get(name, name))
    return numpy_dtype(number or import_module("onnx").TensorProto.DataType.Value(name.upper()))


def is_plain(dtype: np.dtype[Any] | None) -> bool:
    """Whether it is one of NumPy's own real types."""
    return dtype is not None and dtype.kind in "biuf" and dtype.type.__module__ == "numpy"
