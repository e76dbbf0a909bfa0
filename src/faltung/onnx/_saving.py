"""Saving a session: sample calls are followed through its parts, and what they do is recorded."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from faltung.graph.saving import MOST_CALLS, Recording, blank, require_fixed
from faltung.onnx._branches import _Staged, divide
from faltung.onnx._feeds import checked_feed
from faltung.onnx._host import HostPart
from faltung.onnx._model import Model
from faltung.onnx._native import NativePart
from faltung.onnx._partitions import Partitions
from faltung.onnx._runtime import HostSession
from faltung.onnx._whole import is_refusal
from faltung.ort.sessions import SessionRecord
from faltung.problem.options import options
from faltung.saved.routes import Action, Choice, Copy, Expect, Forget, GraphCall, SessionCall

_MOST_KEPT = 16  # elements. A smaller input may decide the graph, as sizes and scales do


class Calls:
    """Enough of a session's recent calls to make others like them."""

    def __init__(self) -> None:
        self._recent: dict[Any, dict[str, Any]] = {}

    def note(self, values: Mapping[str, Any]) -> None:
        arrays = [value for value in values.values() if type(value) is np.ndarray]
        key = tuple([(x.shape, _is_count(x) and x.tobytes()) for x in arrays])
        if key not in self._recent and len(arrays) == len(values):
            sample = {
                name: x.copy() if x.size <= _MOST_KEPT else (x.shape, x.strides, x.dtype)
                for name, x in values.items()
            }
            self._recent = dict([*self._recent.items()][1 - MOST_CALLS :]) | {key: sample}

    def note_forms(self, forms: Mapping[str, Any]) -> None:
        """A call of which only the dtypes, shapes and strides are known."""
        self.note({name: blank(shape, steps, kind) for name, (kind, shape, steps) in forms.items()})

    def feeds(self, model: Model) -> Iterator[dict[str, Any]]:
        """Before the first call, one of the sizes that the model declares."""
        recent = [each for each in self._recent.values() if each.keys() == model.inputs.keys()]
        for sample in recent:
            yield {name: blank(*x) if type(x) is tuple else x for name, x in sample.items()}
        if not recent:
            require_fixed({name: info.is_fixed for name, info in model.inputs.items()})
            shapes: dict[str, Any] = {name: info.shape for name, info in model.inputs.items()}
            yield {name: np.zeros(shapes[name], info.dtype) for name, info in model.inputs.items()}


def save_session(
    session: Any, path: Any, feeds: Sequence[Mapping[str, Any]], isa: str | Sequence[str]
) -> None:
    recording, partitions = Recording(path, isa), session._partitions
    model, built_under = partitions._model, partitions._options
    if isinstance(partitions, _Staged):  # whose stages change as the other branches are tried
        with options(**built_under._asdict()):
            partitions = divide(model, partitions._setup)
    tracer = _Tracer(recording, partitions)
    for feed in feeds or session._opened.calls.feeds(model):
        values, reason = checked_feed(model, feed)
        if values.keys() != model.inputs.keys():
            raise ValueError(f"a feed to save must have just the inputs {list(model.inputs)}")
        values = {n: np.array(x, order="K") if _is_array(x) else x for n, x in values.items()}
        try:
            recording.add_route(values, tracer.route(values, whole=bool(reason)))
        except Exception as error:
            if feeds or not is_refusal(error):
                raise
            message = f"{model.name} fails on zeros, so give `save` a real feed: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
    report = partitions.latest.report if partitions.latest else None
    interface = {
        "kind": "session",
        "inputs": session.get_inputs(),
        "outputs": session.get_outputs(),
        "overridable": session.get_overridable_initializers(),
        "single": len(model.outputs) == 1,
        "metadata": session.get_modelmeta()._asdict(),
        "report": str(replace(report, handed_over=partitions.fallback.reasons)) if report else "",
    }
    recording.write(session._bare(), built_under, interface)


class _Tracer:
    """Each method adds the outputs of what it follows to the `values`."""

    def __init__(self, recording: Recording, partitions: Partitions) -> None:
        self._recording, self._partitions = recording, partitions
        self._sessions: dict[HostSession, int] = {}

    def route(self, feed: dict[str, Any], whole: bool) -> list[Action]:
        """It leads to ONNX Runtime if the session would hand that the `whole` call."""
        partitions, model = self._partitions, self._partitions._model
        if not whole:
            partitions.run(model.outputs, feed)  # which settles how the model is divided
        if whole or partitions.fallback.has_rescued(feed):
            number = self._session(partitions.fallback.session)
            actions: list[Action] = [SessionCall(number, list(feed), model.outputs, "", {})]
        else:
            actions = self._divided(partitions, dict(feed))
        return [*_expectations(feed, model.used), *actions]

    def _divided(self, partitions: Partitions, values: dict[str, Any]) -> list[Action]:
        if isinstance(partitions, _Staged):
            return [self._choice(*choice, values) for choice in partitions.stages.choices]
        partition = partitions.find(values)
        deciding = () if partition is partitions._general else partitions.parameters
        actions: list[Action] = [Expect.like(name, values[name], True) for name in deciding]
        for part, spent in zip(partition._parts, partition._spent, strict=True):
            if isinstance(part, NativePart):
                actions += self._native(part, values)
            else:
                actions += self._host(part, values)
            actions += [Forget(spent)] * bool(spent)
        for name, constant in partition._copied.items():
            actions.append(Copy(name, constant))
            values[name] = values[name] if constant is None else constant
        return actions

    def _choice(self, condition: str | None, stages: Any, values: dict[str, Any]) -> Choice:
        """The branch that the call does not take is saved too, if it fits these sizes."""

        def branch(number: int, values: dict[str, Any]) -> list[Action]:
            stage = stages[number]
            feed = {name: values[name] for name in stage.inputs}
            stage.run(values, None)
            actions = [*_expectations(feed, feed), *self._divided(stage.find(feed), feed)]
            if condition is None:
                return actions
            flag = np.full_like(values[condition], number)
            return [Expect.like(condition, flag, True), *actions]

        taken, others = int(bool(values[condition])) if condition else 0, []
        if condition:
            try:
                others.append(branch(1 - taken, dict(values)))
            except Exception as error:
                if not is_refusal(error):
                    raise
        return Choice([branch(taken, values), *others], stages[taken]._model.outputs)

    def _native(self, part: NativePart, values: dict[str, Any]) -> list[Action]:
        actions: list[Action] = [
            Expect.like(feed.name, values[feed.name], feed.as_sizes) for feed in part.feeds
        ]
        arguments = part.arguments(values)
        names = [
            None if feed.as_sizes else feed.name
            for feed in part.feeds
            for _ in feed.arguments(values[feed.name])
        ]
        part.run(values)
        if part.graph:
            number = self._recording.graph(part.graph, arguments)
            actions.append(GraphCall(number, names, part._tensors, part._faults))
        return actions + [Copy(n, values[n]) for n in part.outputs if n not in part._tensors]

    def _host(self, part: HostPart, values: dict[str, Any]) -> list[Action]:
        part.run(values)
        placeholders = {
            name: (array.shape, array.dtype, name == part.prefix)
            for name, array in part.placeholders.items()
        }
        number = self._session(part.session)
        call = SessionCall(number, list(part.inputs), list(part.outputs), part.prefix, placeholders)
        assumed: dict[str, Any] = dict(part.assumed)
        return [call, *(Expect(name, *info) for name, info in assumed.items())]

    def _session(self, session: HostSession) -> int:
        if session not in self._sessions:
            assert session.content
            setup, sessions = self._partitions._setup, self._recording.sessions
            self._sessions[session] = len(sessions)
            sessions.append(SessionRecord(session.content, setup.plain_options, setup.keywords))
        return self._sessions[session]


def _expectations(values: Mapping[str, Any], names: Any) -> list[Action]:
    return [Expect.like(n, x) for n, x in values.items() if n in names and _is_array(x)]


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def _is_count(array: Any) -> bool:
    return bool(array.size <= _MOST_KEPT and array.dtype.kind in "biu")
