"""From a nest to an executable: a choice for each part, remembered, measured or estimated."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from faltung.algorithms.base import ALONE, Surroundings
from faltung.planner.backends import AnyTarget, Backend, backend_of, target_of
from faltung.planner.executable import Choice, Executable
from faltung.planner.offers import Offers
from faltung.planner.search import search, time_rivals
from faltung.planner.shortages import shortages, within
from faltung.planner.tuning import recall, remember
from faltung.problem.errors import UnsupportedError
from faltung.problem.nest import Nest
from faltung.problem.options import Options
from faltung.problem.problem import Problem
from faltung.problem.values import lazy

_RETREAT = 4  # short of memory, the next plan books this many times less
_FEW_PARTS = 64  # up to so many, each is ranked on its own


class Planner:
    """For one nest, whose weights may come `packed`. The target is the host, unless it is given."""

    def __init__(
        self,
        nest: Nest,
        options: Options,
        packed: bool,
        target: AnyTarget = None,
        surroundings: Surroundings = ALONE,
    ) -> None:
        self._nest, self._packed = nest, packed
        self._target: AnyTarget = target or target_of("cpu")
        self._backend = backend = backend_of(self._target)
        check_known(options.algorithm, backend)
        if not backend.has_threads:
            options = options._replace(threads=1)
        self._around = around = surroundings._replace(cold=surroundings.cold and packed)
        self._options = options = shortages.restrict(nest, self._target, options)
        parts = backend.parts(nest, not options.deterministic)
        self.parts = [Offers(part, options, packed, self._target, around) for part in parts]
        self._exemplars: dict[Hashable, Choice] = {}
        served = self._unforce_refused_parts() if options.algorithm else range(len(parts))
        self._leading = max(served, key=lambda index: _size(parts[index]), default=None)

    @classmethod
    def of(cls, problem: Problem, options: Options) -> Planner:
        return cls(problem.nest(), options, problem.packed, target_of(problem.device))

    def choose(self) -> Executable:
        """What a call runs."""
        measures = self._options.search == "measure"
        return self._executable([self._choose(part, measures) for part in self.parts])

    def choose_like(self, earlier: Executable) -> Executable | None:
        """The configurations of another size, which share its packing and its kernels.

        Not for deterministic plans, which must not depend on what came before.
        """
        if len(earlier.choices) != len(self.parts):
            return None
        choices = list(map(Offers.adapt, self.parts, earlier.choices))
        return self._executable(list(filter(None, choices))) if all(choices) else None

    def estimate(self) -> Executable:
        """The cost model's choice, whatever has been measured."""
        return self._executable(list(map(self._best, self.parts)))

    def candidates(self) -> list[Executable]:
        """The most promising first. Every choice for every part is in one of them."""
        rankings = [part.ranked for part in self.parts]
        return [
            self._executable([ranking[place % len(ranking)] for ranking in rankings])
            for place in range(max(map(len, rankings), default=1))
        ]

    def find(self, store: bool) -> list[tuple[Executable, float]]:
        """Ways and their seconds, fastest first. They differ in the leading part alone."""
        if self._leading is None:
            return [(self._executable([]), 0.0)]
        choices = list(map(self._best, self.parts))
        for index in sorted(range(len(choices)), key=lambda index: index == self._leading):
            if index != self._leading and not self._is_worth_measuring(self.parts[index]):
                continue
            timed = self._search(self.parts[index], store, every_algorithm=index == self._leading)
            choices[index] = timed[0]
        before, after = choices[: self._leading], choices[self._leading + 1 :]
        ways = [self._executable([*before, choice, *after]) for choice in timed]
        rest = 0.0
        if others := before + after:
            rest = self._testbed.race([self._executable(others, named=False)], self._packed)[0]
        return [(way, rest + (c.seconds or 0.0)) for way, c in zip(ways, timed, strict=True)]

    def race_rivals(self, count: int) -> list[Choice]:
        """Timed choices for the first part, to calibrate by."""
        return time_rivals(self.parts[0], self._race, count)

    def _choose(self, part: Offers, measures: bool) -> Choice:
        if remembered := recall(part):
            return remembered
        if measures and self._is_worth_measuring(part):
            with suppress(MemoryError):
                return self._search(part, store=True)[0]
        return self._best(part)

    def _best(self, part: Offers) -> Choice:
        """Of many parts, those of one shape share a configuration, which is ranked only once."""
        if len(self.parts) <= _FEW_PARTS:
            return part.best()
        shape = part.nest.kind, part.nest.kernel, part.nest.pixels
        exemplar = self._exemplars.get(shape)
        choice = exemplar and part.recall(exemplar.algorithm, exemplar.configuration)
        if choice is None:
            choice = self._exemplars[shape] = part.best()
        return choice

    def _is_worth_measuring(self, part: Offers) -> bool:
        """Of many small parts, the search would cost more than it could ever save."""
        return _size(part.nest) * 16 >= self._total_size > 0

    @lazy
    def _total_size(self) -> int:
        return sum(_size(part.nest) for part in self.parts)

    def _search(self, part: Offers, store: bool, every_algorithm: bool = False) -> list[Choice]:
        timed = search(part, self._race, every_algorithm)
        if store:
            remember(part, timed[0])
        return timed

    def _race(self, choices: Sequence[Choice]) -> list[float]:
        alone = [self._executable([choice], named=False) for choice in choices]
        seconds: list[float] = self._testbed.race(alone, self._packed)
        return seconds

    @lazy
    def _testbed(self) -> Any:
        return self._backend.testbed(self._nest, self._around, self._target)

    def _executable(self, choices: list[Choice], named: bool = True) -> Executable:
        leading = choices[self._leading] if named and self._leading is not None else None
        itemsize = self._nest.dtype.itemsize
        return self._backend.executable(tuple(choices), leading, itemsize, self._target)

    def _unforce_refused_parts(self) -> Sequence[int]:
        """A forced algorithm must serve some part. The others get the best of the rest."""
        served, refusal = [], None
        for index, part in enumerate(self.parts):
            try:
                self._best(part)
                served.append(index)
            except UnsupportedError as error:
                refusal, unforced = str(error), self._options._replace(algorithm=None)
                self.parts[index] = Offers(
                    part.nest, unforced, self._packed, self._target, self._around
                )
        if refusal and not served:
            raise UnsupportedError(refusal)
        return served


def with_less_workspace(
    failed: Executable, nest: Nest, options: Options, packed: bool
) -> Executable | None:
    """What to run now that this executable's workspace cannot be allocated, if options allow it."""
    if options.deterministic:
        return None
    limit = failed.workspace_bytes // _RETREAT
    if packed:  # the raw weights are not at hand
        smaller = replace(failed, frugal=True)
        if options.algorithm not in (None, smaller.algorithm):
            return None
    else:
        try:
            smaller = Planner(nest, within(options, limit), packed, failed.target).choose()
        except UnsupportedError:
            return None
    shortages.note(nest, failed.target, options, limit)
    return smaller


def check_known(algorithm: str | None, backend: Backend) -> None:
    if algorithm is None:
        return
    if algorithm not in (names := sorted(each.name for each in backend.algorithms)):
        raise ValueError(
            f"algorithm={algorithm!r} is unknown on {backend.kind}: "
            f"expected None or one of {', '.join(map(repr, names))}"
        )


def _size(part: Nest) -> int:
    return 0 if part.kind == "fill" else part.multiplications
