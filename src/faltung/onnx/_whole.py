"""The whole model on ONNX Runtime, for what faltung's division of it cannot serve."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from faltung.onnx import _runtime
from faltung.onnx._errors import ForbiddenModelError
from faltung.onnx._expansion import has_convolutions
from faltung.onnx._files import name_of
from faltung.onnx._model import Model
from faltung.onnx._runtime import HostSession
from faltung.onnx._setup import Setup, as_given
from faltung.ort.sessions import open_session
from faltung.problem.errors import UnsupportedError
from faltung.problem.text import plain
from faltung.problem.values import lazy

_MOST_REMEMBERED = 64  # sizes of call, and reasons


def own_session(
    source: str | bytes, settings: Any, keywords: Mapping[str, Any], threads: int
) -> HostSession:
    """The session that the user would have had from ONNX Runtime."""
    return HostSession(
        name_of(source),
        lambda: open_session(source, as_given(settings, threads), **keywords),
        repeatable=False,  # what the settings point to may be gone
    )


def is_refusal(error: Exception) -> bool:
    """As opposed to a shortage, a limit, or what a signal's handler raises to end a call."""
    if isinstance(error, ValueError | TypeError | LookupError | ArithmeticError | RecursionError):
        return not isinstance(error, ForbiddenModelError)
    return type(error).__module__.startswith(("onnx", "google.protobuf"))


def may_be_offered(source: str | bytes, error: Exception) -> bool:
    """Whether a model that faltung failed to load should be tried on ONNX Runtime."""
    is_readable = isinstance(source, bytes) or Path(source).is_file()
    return is_readable and is_refusal(error) and _runtime.is_installed()


def warn_of_host(model: Model | None, work: str, cause: str) -> None:
    if model and has_convolutions(node.proto for node in model.nodes):
        message = f"{model.name} leaves {work} to ONNX Runtime: {cause}"
        warnings.warn(
            f"{plain(message)}. The session's report() has more", RuntimeWarning, stacklevel=1
        )


class Fallback:
    """It takes single calls. Its session is opened for the first of them."""

    def __init__(self, model: Model, setup: Setup, threads: int) -> None:
        self._model, self._setup, self._threads = model, setup, threads
        self.reasons: tuple[str, ...] = ()
        self._has_warned = False
        self._sizes: frozenset[Hashable] = frozenset()

    @lazy
    def session(self) -> HostSession:
        return self.open()

    def open(self) -> HostSession:
        if not _runtime.is_installed():
            raise UnsupportedError("this call needs ONNX Runtime: pip install onnxruntime")
        from faltung.onnx._host_session import whole_session  # which loads all of onnx

        return whole_session(self._model, self._setup, self._threads)

    def run(
        self, names: Sequence[str], feed: Mapping[str, Any], run_options: Any, reason: str = ""
    ) -> list[Any]:
        results = self.session.run(names, feed, run_options)
        self.note(reason)
        return results

    def rescue(
        self, error: Exception, names: Sequence[str], feed: Mapping[str, Any], run_options: Any
    ) -> list[Any]:
        """The results of a call that raised. If ONNX Runtime fails too, the first error stands."""
        if not is_refusal(error) or getattr(run_options, "terminate", False):
            raise error
        with suppress(ValueError, TypeError, RuntimeError):
            results = self.run(names, feed, run_options, str(error))
            room = len(self._sizes) < _MOST_REMEMBERED
            self._sizes = (self._sizes if room else frozenset()) | {_sizes_of(feed)}
            return results
        raise error

    def has_rescued(self, feed: Mapping[str, Any]) -> bool:
        """Calls of these sizes are then spared the attempt."""
        return bool(self._sizes) and _sizes_of(feed) in self._sizes

    def note(self, reason: str) -> None:
        if reason and reason not in self.reasons:
            self.reasons = (*self.reasons, reason)[:_MOST_REMEMBERED]
            self.warn("the convolution work of some calls", reason)

    def warn(self, work: str, cause: str) -> None:
        """Once for each session."""
        if not self._has_warned:
            self._has_warned = True
            warn_of_host(self._model, work, cause)


def _sizes_of(feed: Mapping[str, Any]) -> Hashable:
    return tuple(getattr(value, "shape", None) for value in feed.values())
