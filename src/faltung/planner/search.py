"""The measured search: race what the cost model expects most of, then the winner's neighbours."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import inf
from operator import attrgetter
from statistics import median

from faltung.planner.executable import Choice
from faltung.planner.offers import Offers
from faltung.problem.errors import UnsupportedError

Race = Callable[[Sequence[Choice]], list[float]]

_FAMILIES_AN_ALGORITHM = 4  # each may be a kernel to compile
_SETTINGS_A_FAMILY = 3
_HOPELESS = 2.0  # times the best estimate
_CLOSE = 1.1  # times the best time
_FIELD_CYCLES = 1e9  # of one call each; long problems get a smaller field
_SMALLEST_FIELD = 4
_HEATS = 5  # of rivals whose losers' times matter too


def search(offers: Offers, race: Race, every_algorithm: bool = False) -> list[Choice]:
    """Timed choices, fastest first. With `every_algorithm`, hopeless ones get an entry too."""
    field = _affordable(_promising(offers))
    if every_algorithm:
        field += {choice.algorithm: choice for choice in reversed(offers.ranked)}.values()
    heat = _timed(_distinct(field), race)
    leaders = [choice for choice in heat[:3] if _seconds(choice) <= _CLOSE * _seconds(heat[0])]
    tried = set(map(_identity, heat))
    untried = (
        [c for c in offers.neighbours(each) if _identity(c) not in tried] for each in leaders
    )
    others = next(filter(None, untried), None)  # a library has no knobs, but its rival may
    if not others:
        return heat
    others = _affordable(sorted(_distinct(others), key=attrgetter("cycles")))
    final = _timed([*leaders, *others], race)
    # The winner of the heat ran in both races, and so relates their times.
    again = next(choice for choice in final if _identity(choice) == _identity(heat[0]))
    scale = _seconds(again) / _seconds(heat[0])
    losers = [replace(c, seconds=_seconds(c) * scale) for c in heat[len(leaders) :]]
    return sorted(final + losers, key=_seconds)


def time_rivals(offers: Offers, race: Race, count: int) -> list[Choice]:
    """The choices that the cost model has to tell apart."""
    likely = sorted(offers.likely(), key=attrgetter("cycles"))[: count // 2]

    def steadily(choices: Sequence[Choice]) -> list[float]:
        heats = [race(choices) for _ in range(_HEATS)]
        shares = (median(heat[i] / median(heat) for heat in heats) for i in range(len(choices)))
        return [share * min(map(median, heats)) for share in shares]

    return _timed(_distinct([*likely, *_promising(offers)])[:count], steadily)


def _promising(offers: Offers) -> list[Choice]:
    """The heuristic's choice, the best setting of each good family, then its second best, ..."""
    ranked, places = offers.ranked, Counter[tuple[str, str]]()
    rounds: list[list[Choice]] = [[offers.best()], *([] for _ in range(_SETTINGS_A_FAMILY))]
    for choice in ranked:
        family = choice.algorithm, choice.family
        rivals = sum(algorithm == choice.algorithm for algorithm, _ in places)
        if choice.cycles > _HOPELESS * ranked[0].cycles:
            break
        if (
            places[family] < _SETTINGS_A_FAMILY
            if family in places
            else rivals < _FAMILIES_AN_ALGORITHM
        ):
            places[family] += 1
            rounds[places[family]].append(choice)
    return _distinct([*(choice for choices in rounds for choice in choices), *offers.likely()])


def _affordable(choices: list[Choice]) -> list[Choice]:
    cheapest = min(choice.cycles for choice in choices)
    return choices[: max(_SMALLEST_FIELD, int(_FIELD_CYCLES / max(cheapest, 1.0)))]


def _timed(choices: list[Choice], race: Race) -> list[Choice]:
    timed = [(c, s) for c, s in zip(choices, race(choices), strict=True) if s < inf]
    if not timed:
        raise UnsupportedError("none of the candidates could run")
    return sorted((replace(c, origin="measured", seconds=s) for c, s in timed), key=_seconds)


def _distinct(choices: Iterable[Choice]) -> list[Choice]:
    return list({_identity(choice): choice for choice in choices}.values())


def _identity(choice: Choice) -> object:
    return choice.algorithm, choice.schedule.identity, choice.threads


def _seconds(choice: Choice) -> float:
    return choice.seconds or 0.0
