"""ONNX Runtime's `OrtValue`s, to and from arrays."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.ort.element_types import is_plain, number_of, numpy_dtype
from faltung.ort.library import onnxruntime
from faltung.problem.checks import integer


def as_ort_value(value: Any) -> Any:
    """A copy that owns its memory, since its `numpy()` would not keep an array alive."""
    kind = onnxruntime().OrtValue
    if isinstance(value, kind):
        return value
    if not isinstance(value, np.ndarray):
        raise TypeError(f"only tensors can become an OrtValue, got {type(value).__name__}")
    copy = kind.ortvalue_from_shape_and_type(value.shape, number_of(value.dtype))
    as_array(copy)[...] = value
    return copy


def lend(array: Array) -> Any:
    """An `OrtValue` on the memory of a C-contiguous array, which must outlive it."""
    kind = onnxruntime().OrtValue
    if is_plain(array.dtype):
        return kind.ortvalue_from_numpy(array)
    bits = array.view(f"u{array.itemsize}")
    return kind.ortvalue_from_numpy_with_onnx_type(bits, number_of(array.dtype))


def as_array(value: Any) -> Any:
    """A view of an `OrtValue`, which must outlive it."""
    if type(value).__name__ != "OrtValue":
        return value
    return array_at(value.data_ptr(), value.element_type(), value.shape())


def array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    """The type is NumPy's, or ONNX's number for it."""
    dtype = numpy_dtype(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    if dtype.hasobject or dtype.kind in "SU":
        raise TypeError(f"a buffer must hold numbers, got {dtype}")
    sizes = [integer("each size", size, 0) for size in shape]
    if not (nbytes := prod(sizes) * dtype.itemsize):
        return np.empty(sizes, dtype)
    memory: Any = (ctypes.c_char * nbytes).from_address(integer("buffer_ptr", address, 1))
    return np.frombuffer(memory, dtype).reshape(sizes)
