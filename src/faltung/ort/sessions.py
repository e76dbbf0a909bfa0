"""ONNX Runtime's sessions, made safe to fork."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from inspect import unwrap
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from faltung.ort.library import onnxruntime
from faltung.ort.values import as_array, lend
from faltung.problem.values import lazy
from faltung.system.fork import delaying_forks, in_each_child

_STOP_SPINNING = "session.force_spinning_stop"
_sessions = WeakSet["Session"]()


def session_class() -> Any:
    """From where it is defined, since a program may have put ours in its place."""
    return onnxruntime().capi.onnxruntime_inference_collection.InferenceSession


def initialize(session: Any, *arguments: Any, **keywords: Any) -> None:
    """By ONNX Runtime's own constructor, even under the patch."""
    unwrap(session_class().__init__)(session, *arguments, **keywords)


def open_session(source: str | bytes, options: Any, **keywords: Any) -> Any:
    keywords["enable_fallback"] = False  # it would only try the CPU again
    session = object.__new__(session_class())
    with delaying_forks():
        initialize(session, source, options, ["CPUExecutionProvider"], **keywords)
    return session


class PlainOptions(NamedTuple):
    """Its `SessionOptions` as data: attributes to set, and methods to call with arguments."""

    attributes: Mapping[str, Any]
    calls: Sequence[tuple[str, tuple[Any, ...]]]

    def made(self) -> Any:
        options = onnxruntime().SessionOptions()
        for name, value in self.attributes.items():
            if hasattr(options, name):
                setattr(options, name, type(getattr(options, name))(value))  # as its enumerations
        for method, arguments in self.calls:
            getattr(options, method)(*arguments)
        return options


def config_entry(settings: Any, key: str) -> str | None:
    with suppress(RuntimeError):  # as its class and ours both say that there is none
        return str(settings.get_session_config_entry(key))
    return None


def taking_turns(options: Any, threads: int) -> Any:
    """Its options, changed for a session that shares the cores with faltung."""
    options.intra_op_num_threads, options.optimized_model_filepath = threads, ""
    options.execution_mode = onnxruntime().ExecutionMode.ORT_SEQUENTIAL  # one pool of threads
    if config_entry(options, _STOP_SPINNING) is None:
        # Its workers wait actively between its own nodes, and must not while ours run.
        options.add_session_config_entry(_STOP_SPINNING, "1")
    return options


class Content(NamedTuple):
    """A serialised model, with the arrays that are `lent` to it as external initializers."""

    model: bytes
    lent: Mapping[str, Any]

    def opener(self, options: Callable[[], Any], keywords: Mapping[str, Any]) -> Callable[[], Any]:
        """What it returns must outlive the sessions that it opens."""
        values = list(map(onnxruntime().OrtValue.ortvalue_from_numpy, self.lent.values()))

        def opening() -> Any:
            made = options()
            if values:
                made.add_external_initializers(list(self.lent), values)
            return open_session(self.model, made, **keywords)

        return opening


class Session:
    """A forked child lacks the session's threads, and opens it again if that is `repeatable`."""

    def __init__(self, opening: Callable[[], Any], repeatable: bool = True) -> None:
        self._opening, self._repeatable, self._opened = opening, repeatable, opening()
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
            values = {name: lend(np.asarray(feed[name], order="C")) for name in feed}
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


class SessionRecord(NamedTuple):
    """All that it takes to open one in another process."""

    content: Content
    options: PlainOptions
    keywords: Mapping[str, Any]

    def open(self, threads: int) -> Session:
        def options() -> Any:
            return taking_turns(self.options.made(), threads)

        return Session(self.content.opener(options, self.keywords))


def _after_fork() -> None:
    for session in _sessions:
        session._forked()


in_each_child(_after_fork)
