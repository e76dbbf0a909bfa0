"""Routes: what saved calls did, as actions on values by name, and what they took for granted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from faltung.api.arrays import Array
from faltung.ort.feeds import admits

if TYPE_CHECKING:
    from faltung.ort.sessions import Session

Values = dict[str, Any]


class NotSavedError(Exception):
    """A call has left the routes that were saved."""


class Means(NamedTuple):
    """What actions run on. They name graphs and sessions by number."""

    graphs: Sequence[Any]
    sessions: Sequence[Session]
    run_options: Any


class Action(Protocol):
    def run(self, values: Values, means: Means) -> None: ...


class Expect(NamedTuple):
    """A value's dtype, its shape with None for any size, and maybe its bytes."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    content: bytes | None = None

    @classmethod
    def like(cls, name: str, value: Array, is_exact: bool = False) -> Expect:
        return cls(name, value.dtype, value.shape, value.tobytes() if is_exact else None)

    def run(self, values: Values, means: Means) -> None:
        value = values[self.name]
        if not isinstance(value, np.ndarray):
            raise NotSavedError(f"{self.name!r} as {type(value).__name__}")
        if value.dtype != self.dtype or not admits(self.shape, value.shape):
            raise NotSavedError(f"{self.name!r} as {value.dtype}{list(value.shape)}")
        if self.content is not None and value.tobytes() != self.content:
            raise NotSavedError(f"this value of {self.name!r}")


class GraphCall(NamedTuple):
    """An input of None is an empty array. Each of the `faults` has a flag after the outputs."""

    graph: int
    inputs: Sequence[str | None]
    outputs: Sequence[str]
    faults: Sequence[str] = ()

    def run(self, values: Values, means: Means) -> None:
        arrays = [None if name is None else values[name] for name in self.inputs]
        results = means.graphs[self.graph](arrays)
        for message, flag in zip(self.faults, results[len(self.outputs) :], strict=True):
            if flag > 0:
                raise NotSavedError(f"this call ({message})")  # ONNX Runtime may yet take it
        values.update(zip(self.outputs, results, strict=False))


class SessionCall(NamedTuple):
    """Within ONNX Runtime's session, the names have a `prefix`."""

    session: int
    inputs: Sequence[str]
    outputs: Sequence[str]
    prefix: str
    placeholders: Mapping[str, tuple[tuple[int, ...], np.dtype[Any], bool]]  # shape, dtype, value

    def run(self, values: Values, means: Means) -> None:
        feed = {
            name: (np.ones if is_on else np.zeros)(shape, dtype)  # whose pages are never touched
            for name, (shape, dtype, is_on) in self.placeholders.items()
        }
        feed |= {self.prefix + name: values[name] for name in self.inputs}
        names = [self.prefix + name for name in self.outputs]
        results = means.sessions[self.session].run(names, feed, means.run_options)
        values.update(zip(self.outputs, results, strict=True))


class Copy(NamedTuple):
    """Of a constant, or else of the value that has this name."""

    name: str
    constant: Array | None = None

    def run(self, values: Values, means: Means) -> None:
        value = values[self.name] if self.constant is None else self.constant
        values[self.name] = None if value is None else value.copy()


class Forget(NamedTuple):
    names: Sequence[str]

    def run(self, values: Values, means: Means) -> None:
        for name in self.names:
            del values[name]


class Choice(NamedTuple):
    """The first of the routes that a call can follow to its end."""

    routes: Sequence[Sequence[Action]]
    outputs: Sequence[str]

    def run(self, values: Values, means: Means) -> None:
        furthest = -1, "this call"
        for route in self.routes:
            own, done = dict(values), 0
            try:
                for action in route:
                    action.run(own, means)
                    done += 1
            except NotSavedError as error:
                furthest = max(furthest, (done, str(error)))
            else:
                values.update((name, own[name]) for name in self.outputs)
                return
        raise NotSavedError(furthest[1])
