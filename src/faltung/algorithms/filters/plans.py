"""A filter's whole plan: its stages, dealt to as few trips through memory as pays."""

from __future__ import annotations

from dataclasses import replace
from itertools import count
from operator import attrgetter
from typing import Any

import numpy as np

from faltung.algorithms.filters.arithmetic import Arithmetic, arithmetic_for
from faltung.algorithms.filters.factors import factors
from faltung.algorithms.filters.sums import Stage, merged, stage_of
from faltung.algorithms.filters.sweeps import Tables
from faltung.algorithms.filters.trips import Terms, Trip
from faltung.jit import steps
from faltung.jit.target import Target
from faltung.problem.filters import NEGLIGIBLE, Layout, Pass, Recipe, Weights
from faltung.problem.frozen import dataclass
from faltung.problem.options import Options
from faltung.runtime.program import Program

_SHORT_HALO = 8  # three passes with no more always gain from meeting
_MOST_CONDENSED = 9  # taps
_MOST_NUMBERED = 1 << 20  # taps, whose numbers float32 holds
_BYTES_A_PLAN = 4 << 10


@dataclass(frozen=True)
class FilterPlan:
    """The program takes x, the table in place of weights, and y."""

    program: Program
    arithmetic: Arithmetic
    table: Weights
    weight_places: Weights

    @property
    def nbytes(self) -> int:
        """With the weights in its key."""
        return _BYTES_A_PLAN + 3 * self.table.nbytes

    def weighted(self, recipe: Recipe) -> FilterPlan:
        """The plan of a recipe, from that of its `numbered` form."""
        table, places = self.table.copy(), self.weight_places
        numbers = table.view(self.arithmetic.dtype)
        weights = np.concatenate([each.weights for each in recipe.passes], axis=None)
        numbers[places] = weights[numbers[places].astype(np.intp) - 1]
        return FilterPlan(self.program, self.arithmetic, table, places)


def plan_filter(
    recipe: Recipe, x: Layout, y: Layout, options: Options, target: Target
) -> FilterPlan:
    plain = options.numerics == "strict"
    parts = {id(each): factors_of(each, y.dtype, plain) for each in recipe.passes}
    longest = max(factor.size for found in parts.values() for factor in found)
    arithmetic = arithmetic_for(recipe, x.dtype, y.dtype, longest, plain)

    def stage(each: Pass) -> Stage:
        found = [each.counted_weights()] if arithmetic.literal else parts[id(each)]
        return stage_of(each, found, len(x.shape), arithmetic, plain)

    chains = tuple(tuple(map(stage, chain)) for chain in recipe.chains)
    adds_singles = len(chains) == len(recipe.passes) > 1 and not recipe.magnitude
    if adds_singles and not arithmetic.literal and (total := merged([c[0] for c in chains])):
        chains = ((total,),)
    trips, tables = _trips(chains, x, y, Terms(recipe, arithmetic, options, target)), Tables()
    stages = [steps.Stage([trip.step(tables)], trip.blocking.threads) for trip in trips]
    program = steps.compile_program(stages, target)
    return FilterPlan(program, arithmetic, tables.words, np.array(tables.weights))


def condensed(recipe: Recipe, result: np.dtype[Any]) -> Recipe:
    """Two very short passes that give floats as one, which can read x in place."""
    if len(recipe.chains) > 1 or len(recipe.passes) != 2 or result.kind != "f":
        return recipe
    first, second = sorted(recipe.passes, key=attrgetter("axes"))
    alike = (
        first[3:] == second[3:] and first.kind != "footprint" and first.axes[-1] < second.axes[0]
    )
    repads = first.mode == "zeros" and recipe.cval != 0
    if not alike or repads or first.weights.size * second.weights.size > _MOST_CONDENSED:
        return recipe
    weights = np.multiply.outer(first.weights, second.weights, dtype=float)
    both = Pass(weights, first.axes + second.axes, first.before + second.before, *first[3:])
    return replace(recipe, chains=((both,),))


def is_ordinary(recipe: Recipe, result: np.dtype[Any]) -> bool:
    """Whether it gives floats, and has nothing in its weights for a plan to make use of."""
    if result.kind != "f" or sum(each.weights.size for each in recipe.passes) > _MOST_NUMBERED:
        return False
    for weights, *_ in recipe.passes:
        sizes = np.abs(weights, dtype=float)
        if not NEGLIGIBLE < sizes.min(initial=np.inf) < sizes.max(initial=0) < 1 / NEGLIGIBLE:
            return False
        if weights.item(0) == -weights.item(-1) or len(factors(weights, result)) > 1:
            return False
    return True


def numbered(recipe: Recipe) -> Recipe:
    """With each tap's number, from 1 on, as its weight."""
    counter = count(1.0)

    def renumbered(each: Pass) -> Pass:
        numbers = np.fromiter(counter, float, each.weights.size)
        return each._replace(weights=numbers.reshape(each.weights.shape))

    return replace(recipe, chains=tuple(tuple(map(renumbered, chain)) for chain in recipe.chains))


def factors_of(each: Pass, result: np.dtype[Any], plain: bool) -> list[Weights]:
    weights = each.counted_weights()
    return [weights] if plain else factors(weights, result)


def _trips(chains: tuple[tuple[Stage, ...], ...], x: Layout, y: Layout, terms: Terms) -> list[Trip]:
    """Where halos would outgrow the blocks, the later stages run one by one, in place."""
    whole, stages = [Trip(chains, x, y, terms)], chains[0]
    short = all(max(each.halo) <= _SHORT_HALO for stage in stages for each in stage.sums)
    always_meet = len(stages) == 1 or (short and len(stages) <= 3)
    if len(chains) > 1 or terms.recipe.magnitude or always_meet:
        return whole
    singles = [Trip(((stage,),), None, y, terms) for stage in stages]
    ways = [[Trip((stages[:n],), x, y, terms), *singles[n:]] for n in range(1, len(stages))]
    if terms.options.deterministic:  # The threads must not decide where results are rounded.
        return ways[0]
    return min([whole, *ways], key=lambda way: sum(trip.blocking.cycles for trip in way))
