"""What the algorithms offer for one part of a problem, priced and filtered by the options."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product
from operator import attrgetter, contains, itemgetter

from faltung.algorithms.base import (
    ALONE,
    FEW_THREADS,
    USUAL,
    Family,
    Request,
    Schedule,
    Setting,
    Surroundings,
)
from faltung.algorithms.costs import fastest_team, launch_cycles
from faltung.jit.integers import ceil_div
from faltung.jit.steps import threads_within
from faltung.jit.tracing import settled, unbranched
from faltung.planner.backends import AnyTarget, backend_of
from faltung.planner.executable import Choice, shared_bytes, works_of
from faltung.planner.pricing import prices_for
from faltung.planner.trials import is_trusted
from faltung.problem.errors import UnsupportedError
from faltung.problem.nest import Nest
from faltung.problem.options import Options
from faltung.problem.values import changed, lazy

_NOMINAL_THREADS = 4  # what a deterministic choice is made for
_REFINED, _GAIN = 8, 0.98  # so many choices are refined, while each turn leaves under this
_SERVER_THREADS, _SERVER_TOLL = 64, 1.02  # what one thread may pay for a weight gradient's shares
_CACHED_LAYERS = 32  # a layer's weights stay in L3 if so many like it would
_by_cycles = attrgetter("cycles")


class Offers:
    """A configuration is a family's name and then its knobs, as in "sliding rows=4 vectors=32"."""

    def __init__(
        self,
        nest: Nest,
        options: Options,
        packed: bool,
        target: AnyTarget,
        surroundings: Surroundings = ALONE,
    ) -> None:
        self.nest, self.options, self.packed, self.target = nest, options, packed, target
        self.surroundings, self._backend = surroundings, backend_of(target)
        self._prices = prices_for(target, options)
        self._refusals: dict[str, str] = {}

    def best(self) -> Choice:
        """By the cost model. It looks further only where no likely schedule passes the options."""
        for choices in (self.likely, lambda: self.ranked):
            if choice := next(filter(self._is_sound, sorted(choices(), key=_by_cycles)), None):
                return choice
        raise self._refusal()

    def likely(self) -> list[Choice]:
        choices: list[Choice] = []
        for algorithm, family in sorted(self._families(thorough=False), key=lambda f: f[1].floor):
            if choices and family.floor > self.options.threads * min(map(_by_cycles, choices)):
                break
            choices += self._priced((algorithm, family, setting) for setting in family.likely)
        if self.nest.kind == "wgrad" and (model := self._model):
            choices += filter(None, [self.recall(model.algorithm, model.configuration)])
        return choices + self._refined(choices) if self.options.threads > FEW_THREADS else choices

    @lazy
    def ranked(self) -> list[Choice]:
        """Every distinct schedule. Raises UnsupportedError, with the reasons, if there is none."""
        choices = self._priced(
            (algorithm, family, setting)
            for algorithm, family in self._all_families
            for setting in product(*family.knobs.values())
        )
        if not choices:
            raise self._refusal()
        return sorted(choices, key=_by_cycles)

    def refusals(self) -> dict[str, str]:
        """Why each algorithm that has no candidate has none."""
        return self._reasons(self.ranked)

    def recall(
        self, algorithm: str, configuration: str, threads: int | None = None
    ) -> Choice | None:
        """The choice that goes by these names, if it is on offer here."""
        with suppress(LookupError):
            family, setting = self._parse(algorithm, configuration)
            choices = self._priced([(algorithm, family, setting)], threads)
            return next(filter(self._is_sound, choices), None)
        return None

    def adapt(self, choice: Choice) -> Choice | None:
        """As `recall`, for a choice that was made at another size. It is priced only if need be."""
        if choice.threads < self.options.threads or self.options.workspace_limit is not None:
            if (nest := settled(self.nest)) is self.nest:
                return self.recall(choice.algorithm, choice.configuration)
            now = Offers(nest, self.options, self.packed, self.target, self.surroundings)
            if not (priced := now.adapt(choice)):  # its threads then serve a range of sizes
                return None
            choice = priced
        with suppress(LookupError):
            family, setting = self._parse(choice.algorithm, choice.configuration)
            schedule = family.build(*setting)
            if schedule and self._is_bounded(schedule):
                return changed(choice, schedule=schedule)
        return None

    def neighbours(self, choice: Choice) -> list[Choice]:
        """What one knob, or the thread count, changes it into."""
        most, own = self.options.threads, choice.threads
        family, setting = self._parse(choice.algorithm, choice.configuration)
        teams = sorted({1, ceil_div(own, 2), min(2 * own, most), most} - {own} or {1})
        same = [(choice.algorithm, family, setting)]
        return self._turned(choice) + [c for team in teams for c in self._priced(same, team)]

    def _turned(self, choice: Choice, sizes_only: bool = False) -> list[Choice]:
        family, setting = self._parse(choice.algorithm, choice.configuration)
        return self._priced(
            (choice.algorithm, family, (*setting[:knob], value, *setting[knob + 1 :]))
            for knob, values in enumerate(family.knobs.values())
            if not sizes_only or all(isinstance(value, int) or value == USUAL for value in values)
            for value in values
        )

    def _refined(self, choices: list[Choice]) -> list[Choice]:
        """Many threads need other blocks. Knobs are turned for those that could gain enough."""
        threads, refined = self.options.threads, list[Choice]()
        ideals = [(self._cycles(choice, 1) / threads, choice) for choice in choices]
        for ideal, choice in sorted(ideals, key=itemgetter(0))[:_REFINED]:
            least = min(map(_by_cycles, choices + refined))
            while ideal + launch_cycles(threads, self._prices) < _GAIN * least:
                turned = min([choice, *self._turned(choice, sizes_only=True)], key=_by_cycles)
                if turned.cycles >= _GAIN * choice.cycles:
                    break
                refined.append(choice := turned)
        return refined

    def _cycles(self, choice: Choice, threads: int) -> float:
        works = works_of(choice.schedule, choice.packs_ahead, self.target)
        return sum(work.cycles(min(threads, work.tasks) or 1, self._prices) for work in works)

    @lazy
    def _all_families(self) -> list[tuple[str, Family]]:
        return list(self._families(thorough=True))

    def _families(
        self, thorough: bool, only: str | None = None, family: str | None = None
    ) -> Iterator[tuple[str, Family]]:
        options, forced = self.options, self.options.algorithm
        strict = options.numerics == "strict"
        request = Request(
            self.target,
            options.threads,
            not self.packed,
            strict,
            options.deterministic,
            bool(forced),
            thorough,
            family,
            options.allow_tf32 and not strict,
            options.workspace_limit is not None,
            options.allows_bfloat16,
            self.surroundings,
            partial(is_trusted, self.target),
        )
        for algorithm in self._backend.algorithms:
            name = algorithm.name
            if forced not in (None, name):
                self._refusals[name] = f"algorithm={forced!r} is forced"
            elif self.nest.kind not in algorithm.kinds:
                self._refusals[name] = "there is nothing to multiply"
            elif only in (None, name):
                try:
                    yield from ((name, each) for each in algorithm.families(self.nest, request))
                except UnsupportedError as refusal:
                    self._refusals[name] = str(refusal)

    def _parse(self, algorithm: str, configuration: str) -> tuple[Family, Setting]:
        name, given = _read(configuration)
        for _, family in self._families(thorough=True, only=algorithm, family=name):
            if family.name == name and family.knobs.keys() >= given.keys():
                setting = tuple(given.get(knob, USUAL) for knob in family.knobs)
                if all(map(contains, family.knobs.values(), setting)):
                    return family, setting
        raise LookupError(configuration)

    def _priced(
        self, wanted: Iterable[tuple[str, Family, Setting]], threads: int | None = None
    ) -> list[Choice]:
        choices, seen = [], set()
        for algorithm, family, setting in wanted:
            schedule = family.build(*setting)
            if schedule is None or (identity := (algorithm, schedule.identity)) in seen:
                continue
            seen.add(identity)
            if self.options.deterministic and not self._sums_as_required(algorithm, schedule):
                continue
            named = zip(family.knobs, setting, strict=True)
            knobs = (f"{knob}={value}" for knob, value in named if value != USUAL)
            if choice := self._price(algorithm, " ".join((family.name, *knobs)), schedule, threads):
                choices.append(choice)
        return choices

    def _price(
        self, algorithm: str, configuration: str, schedule: Schedule, threads: int | None
    ) -> Choice | None:
        """If it fits the workspace: on the given threads, or else on one or as many as help."""
        scratch, ahead = schedule.scratch_bytes, not self.packed and schedule.reads_packing
        if not self._is_bounded(schedule):
            return None
        costs = [work.at(self._prices) for work in works_of(schedule, ahead, self.target)]
        shared = shared_bytes(schedule, ahead)
        useful = min(self.options.threads, costs[0].work.tasks, threads or self.options.threads)
        most = threads_within(self.options.workspace_limit, shared, scratch, useful)
        if not most:
            return None

        def on(team: int) -> float:
            return sum(cost.cycles(team) for cost in costs)

        cycles, threads = (on(most), most) if threads else fastest_team(on, most)
        if self.surroundings.cold or self._is_pushed_out(schedule):
            cycles += costs[0].cold_cycles(threads)
        return Choice(algorithm, configuration, schedule, threads, ahead, cycles)

    def _is_sound(self, choice: Choice) -> bool:
        if fault := self._backend.fault_in(choice):
            self._refusals[choice.algorithm] = fault
        return not fault

    def _refusal(self) -> UnsupportedError:
        reasons, wanted = self._reasons([]).items(), self.options.algorithm
        named = ((name, reason) for name, reason in reasons if wanted in (None, name))
        return UnsupportedError("; ".join(f"algorithm={n!r} does not apply: {r}" for n, r in named))

    def _is_pushed_out(self, schedule: Schedule) -> bool:
        """Transformed weights may leave the caches where raw ones would stay. That shows once
        many threads have too little else to do."""
        is_crowded = self.surroundings.in_graph and self.options.threads > FEW_THREADS
        return is_crowded and bool(schedule.packed_bytes > self.target.l3_bytes // _CACHED_LAYERS)

    def _is_bounded(self, schedule: Schedule) -> bool:
        largest = unbranched(max, schedule.scratch_bytes, schedule.shared_bytes)
        return schedule.grows_with_kernel or largest <= self._backend.largest_workspace

    def _sums_as_required(self, algorithm: str, schedule: Schedule) -> bool:
        return self._arithmetic in (None, (algorithm, schedule.arithmetic))

    @lazy
    def _model(self) -> Choice | None:
        """The choice whose order of summation all must have."""
        options = self.options
        return (
            _deterministic_choice(self.nest, options, self.target)
            if options.deterministic
            else None
        )

    @lazy
    def _arithmetic(self) -> object:
        return self._model and (self._model.algorithm, self._model.schedule.arithmetic)

    def _reasons(self, choices: list[Choice]) -> dict[str, str]:
        options, served = self.options, {choice.algorithm for choice in choices}
        if options.deterministic and choices:
            other = "deterministic=True fixes another order of summation"
        else:
            other = f"it needs too much workspace, with workspace_limit={options.workspace_limit}"
        names = (each.name for each in self._backend.algorithms if each.name not in served)
        return {name: self._refusals.get(name, other) for name in names}


@lru_cache(maxsize=1024)
def _read(configuration: str) -> tuple[str, dict[str, int | str]]:
    name, *words = configuration.split(" ")
    pairs = (word.partition("=")[::2] for word in words)
    return name, {
        knob: int(text) if text.isdecimal() and len(text) < 10 else text for knob, text in pairs
    }


def _deterministic_choice(nest: Nest, options: Options, target: AnyTarget) -> Choice:
    """Decided on a problem that knows nothing of batch, strides, threads, caches or tuning."""
    nominal = options._replace(threads=_NOMINAL_THREADS, deterministic=True)
    offers = Offers(nest.plain(), nominal, False, target.with_usual_caches())
    offers._model = None
    model = offers.best()
    if nest.kind == "wgrad":  # Its tasks are parts of its sums, so a server's must be cut now.
        toll = _SERVER_TOLL * offers._cycles(model, 1)
        cheap = (c for c in offers._turned(model, sizes_only=True) if offers._cycles(c, 1) <= toll)
        model = min([model, *cheap], key=lambda choice: offers._cycles(choice, _SERVER_THREADS))
    return model
