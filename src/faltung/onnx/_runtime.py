"""ONNX Runtime's sessions and values, with the element types that only the onnx package knows."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.onnx._errors import InvalidModelError
from faltung.onnx._messages import numpy_dtype, package
from faltung.onnx._values import is_plain
from faltung.ort.sessions import Content, Session, session_class
from faltung.ort.sessions import is_installed as is_installed
from faltung.ort.sessions import onnxruntime as onnxruntime
from faltung.problem.checks import integer
from faltung.problem.values import lazy


def has_method(name: str) -> bool:
    return is_installed() and hasattr(session_class(), name)


def as_ort_value(value: Any) -> Any:
    """It shares the array's memory."""
    kind = onnxruntime().OrtValue
    if isinstance(value, kind):
        return value
    if not isinstance(value, np.ndarray):
        raise TypeError(f"only tensors can become an OrtValue, got {type(value).__name__}")
    if is_plain(value.dtype):
        return kind.ortvalue_from_numpy(value)
    code = package().helper.np_dtype_to_tensor_dtype(value.dtype)
    return kind.ortvalue_from_numpy_with_onnx_type(value.view(f"u{value.itemsize}"), code)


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


class HostSession(Session):
    content: Content | None = None  # if faltung has written its model

    def __init__(self, name: str, opening: Callable[[], Any], repeatable: bool = True) -> None:
        try:
            super().__init__(opening, repeatable)
        except Exception as error:  # its errors have no common base
            raise InvalidModelError(f"{name} is refused by ONNX Runtime: {error}") from error

    @lazy
    def has_bfloat16(self) -> bool:
        """Its `run` knows only NumPy's own types."""
        ends = *self.opened.get_inputs(), *self.opened.get_outputs()
        return any(each.type == "tensor(bfloat16)" for each in ends)

    def _results(self, names: Sequence[str], feed: Mapping[str, Any], options: Any) -> list[Any]:
        if not self.has_bfloat16:
            return super()._results(names, feed, options)
        values = {name: as_ort_value(np.asarray(feed[name], order="C")) for name in feed}
        results = self.call("run_with_ort_values", names, values, options)
        return [as_array(each).copy() for each in results]
