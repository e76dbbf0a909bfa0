"""A model's parts, ready to run; and the choice among several, where inputs decide the graph."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from faltung.api.arrays import Array
from faltung.graph.report import Profile
from faltung.onnx._converters import OPERATORS
from faltung.onnx._model import Model
from faltung.onnx._native import NativePart
from faltung.onnx._parameters import parameters
from faltung.onnx._partitioner import Partitioner
from faltung.onnx._report import make_report
from faltung.onnx._settings import SessionOptions
from faltung.onnx._setup import Setup
from faltung.onnx._values import Info, is_plain
from faltung.onnx._whole import Fallback
from faltung.problem.errors import UnsupportedError
from faltung.problem.options import current_options, options
from faltung.problem.values import lazy

_MOST_SPECIALISED = 8  # each has its own packed weights


class Partition:
    outputs: Mapping[str, Info] = {}  # as far as faltung knows them
    rests_on_hints = False

    def __init__(self, partitioner: Partitioner, setup: Setup) -> None:
        self._parts = partitioner.parts(setup)
        self.report = make_report(partitioner, self._parts)
        outputs = partitioner.model.outputs
        self.outputs = {name: partitioner.info(name) for name in outputs}
        self.rests_on_hints = partitioner.trusts_hints and len(self._parts) > 1
        computed = {name for part in self._parts for name in part.outputs}
        self._copied = {
            name: partitioner.constants.get(name) for name in outputs if name not in computed
        }
        last = {name: number for number, part in enumerate(self._parts) for name in part.inputs}
        self._spent = [
            [name for name in part.inputs if last[name] == number and name not in outputs]
            for number, part in enumerate(self._parts)
        ]

    def run(self, values: dict[str, Any], run_options: Any = None) -> None:
        """Add the outputs to the inputs."""
        for part, spent in zip(self._parts, self._spent, strict=True):
            part.run(values, run_options)
            for name in spent:
                del values[name]
        for name, constant in self._copied.items():
            value = values[name] if constant is None else constant
            values[name] = None if value is None else value.copy()

    def profile(self, values: dict[str, Any], repeats: int) -> list[Profile]:
        profiles = []
        for part in self._parts:
            if isinstance(part, NativePart) and part.graph:
                profiles.append(part.graph.profile(*part.arguments(values), repeats=repeats))
            part.run(values)
        return profiles


class Partitions:
    """Usually one. Where only axes or scales that are inputs stand between a model and running
    natively, there is one for each of their recent values.
    """

    def __init__(self, model: Model, setup: Setup | None) -> None:
        self._model, self._options = model, current_options()
        self._setup = setup = setup or self._setup
        self._specialised: dict[Hashable, Partition] = {}
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may inherit one held
        partitioner = Partitioner(model, {})
        self.parameters = _parameters(model) if partitioner.refusals else []
        self._general = self.latest = None if self.parameters else Partition(partitioner, setup)

    @lazy
    def fallback(self) -> Fallback:
        return Fallback(self._model, self._setup, self._options.threads)

    @lazy
    def _setup(self) -> Setup:
        """The default."""
        return Setup(SessionOptions(), {}, self._model)

    def run(
        self, names: Sequence[str], feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs. A call that the parts cannot take goes to ONNX Runtime."""
        if self.fallback.has_rescued(feed):
            return self.fallback.run(names, feed, run_options)
        try:
            values = self._values(feed, run_options)
        except Exception as error:
            if self._options.algorithm and isinstance(error, UnsupportedError):
                raise  # the user wants that algorithm, and no other
            return self.fallback.rescue(error, names, feed, run_options)
        return [values[name] for name in names]

    def find(self, values: Mapping[str, Array]) -> Partition:
        if self._general:
            return self._general
        key = tuple(values[name].tobytes() for name in self.parameters)
        self.latest = partition = self._specialised.get(key) or self._make(key, values)
        return partition

    def _values(self, feed: Mapping[str, Any], run_options: Any) -> dict[str, Any]:
        partition, values = self.find(feed), dict(feed)
        try:
            partition.run(values, run_options)
        except ValueError:
            if not partition.rests_on_hints:
                raise
            with self._building():
                cautious, values = self._cautious, dict(feed)
            cautious.run(values, run_options)
            self._general = self.latest = cautious  # only now: the call might have been wrong
        return values

    @lazy
    def _cautious(self) -> Partition:
        return Partition(Partitioner(self._model, {}, Partitioner(self._model, {})), self._setup)

    @contextmanager
    def _building(self) -> Iterator[None]:
        lock = self._locks.setdefault(os.getpid(), threading.Lock())
        with lock, options(**self._options._asdict()):
            yield

    def _make(self, key: Hashable, values: Mapping[str, Array]) -> Partition:
        with self._building():
            if known := self._general or self._specialised.get(key):
                return known
            partitioner = Partitioner(
                self._model, {name: values[name].copy() for name in self.parameters}
            )
            if not partitioner.refusals:
                recent = list(self._specialised.items())[1 - _MOST_SPECIALISED :]
                self._specialised = dict(recent) | {key: Partition(partitioner, self._setup)}
                return self._specialised[key]
            partition = Partition(Partitioner(self._model, {}), self._setup)
            self._general = partition
            return partition


def _parameters(model: Model) -> list[str]:
    if any(node.operator not in OPERATORS for node in model.nodes):
        return []
    wanted = parameters(model)
    return [
        name
        for name, info in model.inputs.items()
        if name in wanted and info.is_small and is_plain(info.dtype)
    ]
