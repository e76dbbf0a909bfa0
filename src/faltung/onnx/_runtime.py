"""ONNX Runtime's sessions, made safe to fork. The only module that loads it."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from inspect import unwrap
from math import prod
from typing import Any
from weakref import WeakSet

import numpy as np

from faltung.api.arrays import Array
from faltung.onnx._errors import InvalidModelError
from faltung.onnx._messages import numpy_dtype, package
from faltung.onnx._values import is_plain
from faltung.problem.checks import integer
from faltung.problem.errors import UnsupportedError
from faltung.problem.values import lazy
from faltung.system.fork import delaying_forks

_sessions = WeakSet["HostSession"]()


def is_installed() -> bool:
    return find_spec("onnxruntime") is not None


@cache
def onnxruntime() -> Any:
    if not is_installed():
        raise UnsupportedError("this needs ONNX Runtime: pip install onnxruntime")
    if "onnxruntime" not in sys.modules:  # A forked child would wait at exit for that thread.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with delaying_forks():  # a child would wait for ever on the half-done import
        import onnxruntime

    return onnxruntime


def session_class() -> Any:
    """From where it is defined, since a program may have put ours in its place."""
    return onnxruntime().capi.onnxruntime_inference_collection.InferenceSession


def has_method(name: str) -> bool:
    return is_installed() and hasattr(session_class(), name)


def initialize(session: Any, *arguments: Any, **keywords: Any) -> None:
    """By ONNX Runtime's own constructor, even under the patch."""
    unwrap(session_class().__init__)(session, *arguments, **keywords)


def open_session(source: str | bytes, options: Any, **keywords: Any) -> Any:
    keywords["enable_fallback"] = False  # it would only try the CPU again
    session = object.__new__(session_class())
    with delaying_forks():
        initialize(session, source, options, ["CPUExecutionProvider"], **keywords)
    return session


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


class HostSession:
    """A forked child lacks the session's threads, and opens it again if that is `repeatable`."""

    def __init__(self, name: str, opening: Callable[[], Any], repeatable: bool = True) -> None:
        self._opening, self._repeatable = opening, repeatable
        try:
            self._opened = opening()
        except Exception as error:  # its errors have no common base
            raise InvalidModelError(f"{name} is refused by ONNX Runtime: {error}") from error
        _sessions.add(self)

    @property
    def opened(self) -> Any:
        """ONNX Runtime's own object."""
        if self._opened is None:
            self._opened = self._opening()
        return self._opened

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Any of its methods. A fork waits for it."""
        with delaying_forks():
            return getattr(self.opened, method)(*arguments, **keywords)

    def run(self, names: Sequence[str], feed: Mapping[str, Any], run_options: Any) -> list[Any]:
        """Its own kinds of error become a `ValueError`."""
        try:
            if not self._has_bfloat16:
                return list(self.call("run", names, feed, run_options))
            values = {name: as_ort_value(np.asarray(feed[name], order="C")) for name in feed}
            results = self.call("run_with_ort_values", names, values, run_options)
            return [as_array(each).copy() for each in results]
        except Exception as error:
            if not type(error).__module__.startswith("onnxruntime"):
                raise
            raise ValueError(f"ONNX Runtime cannot run these inputs: {error}") from error

    @lazy
    def _has_bfloat16(self) -> bool:
        """Its `run` knows only NumPy's own types."""
        ends = *self.opened.get_inputs(), *self.opened.get_outputs()
        return any(each.type == "tensor(bfloat16)" for each in ends)

    def _forked(self) -> None:
        if self._opened and self._opened.get_session_options().intra_op_num_threads != 1:
            # It must never be closed, not even at exit: that waits for its threads.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._opened))
            if self._repeatable:
                self._opened = None


def _after_fork() -> None:
    for session in _sessions:
        session._forked()


os.register_at_fork(after_in_child=_after_fork)
