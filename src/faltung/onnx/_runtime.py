"""ONNX Runtime's sessions, made safe to fork. The only module that loads it."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from inspect import unwrap
from typing import Any
from weakref import WeakSet

from faltung.onnx._errors import InvalidModelError
from faltung.problem.errors import UnsupportedError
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
            return list(self.call("run", names, feed, run_options))
        except Exception as error:
            if not type(error).__module__.startswith("onnxruntime"):
                raise
            raise ValueError(f"ONNX Runtime cannot run these inputs: {error}") from error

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
