"""A model's parts, ready to run; and the choice among several, where inputs decide the graph."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from faltung.api.arrays import Array
from faltung.graph.report import Profile
from faltung.onnx._converters import OPERATORS
from faltung.onnx._coverage import coverage
from faltung.onnx._model import Model
from faltung.onnx._native import NativePart
from faltung.onnx._observation import observe
from faltung.onnx._parameters import parameters
from faltung.onnx._partitioner import Lessons, Partitioner
from faltung.onnx._report import Report, make_report
from faltung.onnx._settings import SessionOptions
from faltung.onnx._setup import Setup
from faltung.onnx._values import Info
from faltung.onnx._whole import Fallback
from faltung.ort.element_types import is_plain
from faltung.problem.errors import UnsupportedError
from faltung.problem.options import current_options, options
from faltung.problem.values import lazy

_FAIR_SHARE = 0.9  # of the convolution work. Less is worth a warning
_MOST_SPECIALISED = 8  # each has its own packed weights


class Partition:
    outputs: Mapping[str, Info] = {}  # as far as faltung knows them
    rests_on_hints = False

    def __init__(self, partitioner: Partitioner, setup: Setup) -> None:
        self._parts, self.lessons = partitioner.parts(setup), partitioner.lessons
        self.coverage = covered = coverage(partitioner)
        self.report = make_report(partitioner, self._parts, covered)
        infos = map(partitioner.info, partitioner.model.used)
        is_guessing = bool(covered.cause) and not all(info.is_fixed for info in infos)
        self.could_learn = is_guessing or partitioner.is_blind
        self._ranks = {
            name: partitioner.info(name)
            for name, info in partitioner.model.inputs.items()
            if info.shape is None and name in self.lessons.assumed
        }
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
        for name, info in self._ranks.items():
            if not info.admits(values[name].shape):
                raise ValueError(f"input {name!r} has another rank than in the first call")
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
        self._is_settled = False

    @property
    def is_provisional(self) -> bool:
        """Whether the next call will be observed, and the model divided again."""
        return not self._is_settled and bool(self._general and self._general.could_learn)

    def warn_of_share(self, report: Report) -> None:
        if (share := report.convolution_share) is not None and share < _FAIR_SHARE:
            self.fallback.warn(f"{1 - share:.0%} of its convolution work", report.cause)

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
        if self.is_provisional:
            self._learn(feed)
            partition = self.find(feed)
        try:
            partition.run(values, run_options)
        except ValueError:
            if not partition.rests_on_hints:
                raise
            with self._building():
                cautious, values = self._cautious, dict(feed)
            cautious.run(values, run_options)
            self._general = self.latest = partition = cautious  # the call was not wrong after all
        self._is_settled = True
        self.warn_of_share(partition.report)
        return values

    def _learn(self, feed: Mapping[str, Any]) -> None:
        """Divide the model again, unless ONNX Runtime refuses the call. So will the parts then."""
        with self._building(), suppress(ValueError):
            if self.is_provisional:
                first, threads = Partitioner(self._model, {}), self._options.threads
                observed = observe(self._model, first.info, feed, self._setup, threads)
                taught = self._taught(first.lessons_from(observed))
                self._general = self.latest = Partition(taught, self._setup)
                self._is_settled = True

    def _taught(self, lessons: Lessons) -> Partitioner:
        """The call's sizes may only add work: it could be a small warm-up."""
        typical = Partitioner(self._model, {}, None, lessons)
        if self._options.deterministic or not coverage(typical).cause:
            return typical
        actual = Partitioner(self._model, {}, None, lessons._replace(in_costs=True))
        return max(typical, actual, key=lambda each: coverage(each).share or 0)

    @lazy
    def _cautious(self) -> Partition:
        assert self._general
        doubted = Partitioner(self._model, {}, None, self._general.lessons)
        return Partition(doubted.doubting(), self._setup)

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
